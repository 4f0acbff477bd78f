"""Diagnostics of a proposal file."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from deltastats.diagnostics.finding import MAX_LISTED_FILE_NAMES, Finding, FindingType
from deltastats.matching.run import Run
from deltastats.stats.measurement import StageMeasurement

UNKNOWN_PROPOSAL_IMAGE = FindingType(
    "unknown-proposal-image",
    "warning",
    "not in the ground truth; excluded",
    "The proposals are for another split, or its ids differ.",
    "Dump proposals for this ground-truth file.",
    unit="unknown image",
)
IMAGES_WITHOUT_PROPOSALS = FindingType(
    "images-without-proposals",
    "warning",
    "absent from the proposal file; excluded",
    "The dump covers part of the dataset.",
    "Dump the rest, unless this is a random part.",
    unit="training image",
)
NON_FINITE_PROPOSAL = FindingType(
    "non-finite-proposal",
    "warning",
    "NaN or infinite; excluded",
    "The model that made them had diverged.",
    "Dump proposals from a checkpoint that has not diverged.",
    unit="proposal",
)
FINAL_DETECTIONS = FindingType(
    "final-detections",
    "warning",
    "likely final detections, not proposals",
    "They are class-labelled, or about one per object, as after NMS and a score threshold.",
    "Dump the boxes that enter the stage, or use deltastats.record.",
    "σ is biased low, so no change is recommended.",
    unit="box",
)
NO_REGRESSION = FindingType(
    "no-regression",
    "warning",
    "features, but no regressor was fitted",
    "Fewer than two images have positives, so none can be held out.",
    "Save features for more images.",
)
UNRELATED_PROPOSALS = FindingType(
    "unrelated-proposals",
    "error",
    "proposals that fit other images as well as their own",
    "They belong to other images, as when ids are shifted, or the model was not trained.",
    "Dump a trained model's proposals for this ground-truth file, with its image ids.",
    "Their statistics do not describe the stage, so it gets no verdict.",
)
NO_USABLE_PROPOSAL = FindingType(
    "no-usable-proposal",
    "error",
    "no proposal is a positive",
    "They are all NaN, empty or far from every box.",
    "Dump proposals from a checkpoint that has not diverged, in the original image's pixels.",
    "Only appended ground truth is left to measure, so the stage gets no verdict.",
)
UNSAMPLED_STAGE = FindingType(
    "unsampled-stage",
    "warning",
    "rows that are not aligned with the first RoI stage's file",
    "This cascade samples once, in its first RoI stage. Which of these boxes it kept is unknown.",
    "Save each stage's boxes in the same rows, or only those that were sampled.",
    "All the boxes are counted, so σ is biased high.",
)
FINDING_TYPES = (
    UNKNOWN_PROPOSAL_IMAGE,
    IMAGES_WITHOUT_PROPOSALS,
    NON_FINITE_PROPOSAL,
    FINAL_DETECTIONS,
    NO_REGRESSION,
    UNRELATED_PROPOSALS,
    NO_USABLE_PROPOSAL,
    UNSAMPLED_STAGE,
)
_CHECKPOINT_ADVICE: dict[str, Any] = {
    "cause": "The model was not trained on such images, or its anchors or weights are other ones.",
    "fix": "Pass a trained checkpoint, with the config that it was trained with.",
}


def diagnose_proposals(
    run: Run, stage_name: str, measurement: StageMeasurement
) -> Iterator[Finding]:
    """Yield the findings for the proposal file of the stage `stage_name`, if it has one."""
    if not (summary := measurement.proposal_summary):
        return
    stream, file, images = summary.stream, summary.stream.file, run.dataset.images

    def create_finding(finding_type: FindingType, count: int = 1, **fields: Any) -> Finding:
        return finding_type.create_finding(
            run.recipe, int(count), stage=stage_name, file=file.name, **fields
        )

    if summary.error:
        yield create_finding(
            UNRELATED_PROPOSALS if summary.error == "unrelated" else NO_USABLE_PROPOSAL,
            **(_CHECKPOINT_ADVICE if file.is_from_checkpoint else {}),
        )
    if file.is_from_checkpoint:
        return
    if file.unknown_image_ids:
        yield create_finding(
            UNKNOWN_PROPOSAL_IMAGE, len(file.unknown_image_ids), image_ids=file.unknown_image_ids
        )
    if missing_indices := np.sort(
        run.training_set.image_indices[stream.missing_image_indices]
    ).tolist():
        yield create_finding(
            IMAGES_WITHOUT_PROPOSALS,
            len(missing_indices),
            image_ids=[images.ids[index] for index in missing_indices],
            file_names=[images.names[index] for index in missing_indices[:MAX_LISTED_FILE_NAMES]],
        )
    if summary.non_finite_count:
        yield create_finding(NON_FINITE_PROPOSAL, summary.non_finite_count)
    if not summary.error and stream.sample.resembles_detections(file.has_class_labels):
        yield create_finding(FINAL_DETECTIONS, file.row_counts.sum())
    if stream.has_unsampled_rows:
        yield create_finding(UNSAMPLED_STAGE)
    if file.read_features and not measurement.regression:
        yield create_finding(NO_REGRESSION)
