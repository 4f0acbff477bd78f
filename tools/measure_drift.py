"""Measure the drift test's false-alarm and detection rates, for docs/method.md.

    python tools/measure_drift.py instances_val2017.json [PRESET [PAIRS]]

The file is in annotations_trainval2017.zip, from https://cocodataset.org/#download.
"""

import sys
from collections import Counter
from dataclasses import replace
from itertools import count, islice

import numpy as np

import deltastats
from deltastats.api.measure import open_run
from deltastats.report.build import build_report
from deltastats.report.compare import compare_reports, pair_annotations

SUBSET_SIZES = (100, 250, 500, 2500)
EDITED_IMAGE_COUNT = 250
JITTER_STD = 0.1
"""The σ of the noise added to each box's log width and log height."""


def measure_run(run, image_indices=None):
    """Return (run, report), restricted to `image_indices` if they are given."""
    if image_indices is not None:
        run = run.select_annotations(
            run.selection.kept_mask & np.isin(run.dataset.annotations.image_indices, image_indices)
        )
    report = build_report(run)
    if image_indices is not None:
        report.data.images = len(image_indices)
    return run, report


def detect_drift(before, after, paired=False):
    pairing = pair_annotations(before[0], after[0], max_changes=0) if paired else None
    return compare_reports(before[1], after[1], paired=pairing, is_baseline=True).drift


def replace_boxes(run, xywh):
    source = replace(
        run.source_dataset, annotations=replace(run.source_dataset.annotations, xywh=xywh)
    )
    return replace(run, source_dataset=source, selection_override=None)


def scale_boxes(run, factors):
    """Return `run` with each box scaled about its center by `factors` (2, N), (N,) or scalar."""
    corner, sides = np.split(run.source_dataset.annotations.xywh, 2)
    return replace_boxes(run, np.concatenate([corner + sides * (1 - factors) / 2, sides * factors]))


def shuffle_image_indices(run, *seed):
    return np.random.default_rng(seed).permutation(len(run.dataset.images.ids))


def generate_disjoint_subsets(run, size):
    """Yield pairs of measured disjoint subsets of `size` images, indefinitely.

    Consecutive pairs share a subset, so most measurements are used twice.
    """
    for seed in count():
        image_indices = shuffle_image_indices(run, size, seed)
        subsets = image_indices[: len(image_indices) // size * size].reshape(-1, size)
        previous = measure_run(run, subsets[0])
        for subset in subsets[1:]:
            current = measure_run(run, subset)
            yield previous, current
            previous = current


def generate_benign_edits(run, seed):
    """Yield (description, before, after) for edits that preserve the box distribution."""
    image_indices = shuffle_image_indices(run, seed)
    baseline_indices = image_indices[:EDITED_IMAGE_COUNT]
    before = measure_run(run, baseline_indices)
    yield (
        "a tenth of the images removed",
        before,
        measure_run(run, baseline_indices[EDITED_IMAGE_COUNT // 10 :]),
    )
    shifted_indices = image_indices[EDITED_IMAGE_COUNT // 10 :][:EDITED_IMAGE_COUNT]
    yield "a tenth of the images replaced", before, measure_run(run, shifted_indices)
    yield (
        "half as many images added",
        before,
        measure_run(run, image_indices[: EDITED_IMAGE_COUNT * 3 // 2]),
    )
    shape = 2, len(run.selection.kept_mask)
    jittered_run = scale_boxes(run, np.random.default_rng(seed).lognormal(0, JITTER_STD, shape))
    yield "every box redrawn", before, measure_run(jittered_run, baseline_indices)


def print_false_alarms(run, pair_count):
    for size in SUBSET_SIZES:
        shifts_by_pair = [
            detect_drift(*versions)
            for versions in islice(generate_disjoint_subsets(run, size), pair_count)
        ]
        tests = Counter(
            test for shifts in shifts_by_pair for test in {shift.stage for shift in shifts}
        )
        alarm_count = sum(map(bool, shifts_by_pair))
        print(f"{size} images per version: {alarm_count} false alarms in {pair_count}", dict(tests))
    alarms = Counter()
    for seed in range(pair_count // 2):
        for edit, before, after in generate_benign_edits(run, seed):
            alarms[edit] += bool(detect_drift(before, after, paired=True))
    for edit, total in alarms.items():
        print(f"{edit}: {total} false alarms in {pair_count // 2}")


def print_detections(run):
    baseline, annotations, kept_mask = (
        measure_run(run),
        run.source_dataset.annotations,
        run.selection.kept_mask,
    )
    corners = np.concatenate([annotations.xywh[:2], annotations.xywh[:2] + annotations.xywh[2:]])
    for name, changed in {
        "every box halved": scale_boxes(run, 0.5),
        "corners given as x, y, w, h": replace_boxes(run, corners),
        "half the boxes deleted": run.select_annotations(
            kept_mask & (np.arange(len(kept_mask)) % 2 == 0)
        ),
    }.items():
        print(f"{name}: {'detected' if detect_drift(baseline, measure_run(changed)) else 'missed'}")

    detection_counts = Counter()
    for category_index, category in enumerate(run.source_dataset.categories):
        category_mask = annotations.category_indices == category_index
        halved = measure_run(scale_boxes(run, np.where(category_mask, 0.5, 1)))
        for name, shifts in {
            "halved, against a report": detect_drift(baseline, halved),
            "halved, against the annotations": detect_drift(baseline, halved, paired=True),
            "deleted, against a report": detect_drift(
                baseline, measure_run(run.select_annotations(kept_mask & ~category_mask))
            ),
        }.items():
            detection_counts[name] += any(
                shift.group == f"category {category.name}" for shift in shifts
            )
    for name, total in detection_counts.items():
        print(
            f"one class {name}: detected and named for {total} of {len(run.source_dataset.categories)}"  # noqa: E501
        )


def main(path, preset="detectron2/cascade-rcnn", pair_count=200):
    # Estimated stages are never tested, so they need not be simulated.
    stages = dict.fromkeys(deltastats.Recipe.preset(preset).roi_stages, False)
    run = open_run(path, preset=preset, overrides={"stages": stages}, jobs=1)
    print_detections(run)
    print_false_alarms(run, int(pair_count))


if __name__ == "__main__":
    main(*sys.argv[1:])
