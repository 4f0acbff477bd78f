"""The verdicts and tables of a residuals report."""

from collections.abc import Iterator, Sequence
from string import Formatter

from deltastats.geometry.coder import DELTA_NAMES
from deltastats.render.content.elements import (
    TextTable,
    Tone,
    VerdictView,
    format_integer,
    format_number,
    format_percent,
    format_series,
)
from deltastats.report.residuals import BaseResiduals
from deltastats.stats.residuals.matching import MIN_IOU
from deltastats.stats.residuals.outliers import SUSPECT_SCORE
from deltastats.stats.residuals.results import (
    ListedDetection,
    ResidualGroupBy,
    SuspectLabel,
    Transform,
    TransformKind,
)
from deltastats.stats.results import Interval, Quad
from deltastats.utils.errors import InputError
from deltastats.utils.text import format_count, sanitize_id, sanitize_text

_RANKING_NOTE = (
    "Either the label or the detection may be wrong. A model hides the label errors of the images "
    "that it was trained on."
)
_NOT_MAPPED_BACK = "they were probably not mapped back from the input size"
_TRANSFORM_TEXTS: dict[TransformKind, tuple[str, str]] = {
    "offset": (
        "offset by {x:+.1f} px in x and {y:+.1f} px in y",
        "check for 1-based coordinates (VOC) and letterbox padding",
    ),
    "shift": ("shifted by {x:+.2f} of their width and {y:+.2f} of their height", ""),
    "box-size": ("{x:.2f} times as wide and {y:.2f} times as high as the labels", ""),
    "scale": ("scaled about the origin by {x:.3f} in x and {y:.3f} in y", _NOT_MAPPED_BACK),
    "scale-offset": (
        "scaled about the origin by {x:.3f} in x and {y:.3f} in y, then offset by "
        "{offset[0]:+.1f} and {offset[1]:+.1f} px",
        _NOT_MAPPED_BACK,
    ),
    "long-side": ("scaled to images with a long side of {x:.0f} px", _NOT_MAPPED_BACK),
    "short-side": ("scaled to images with a short side of {x:.0f} px", _NOT_MAPPED_BACK),
    "warp": ("scaled to images of {x:.0f}×{y:.0f} px", _NOT_MAPPED_BACK),
    "letterbox": ("scaled and padded to a letterbox of {x:.0f} px", _NOT_MAPPED_BACK),
}
"""For each kind: a phrase that follows "the detections are", and the likely reason."""
_MAX_UNBIASED_BOUND = 0.05
"""With a wider interval of a mean, the absence of a significant bias is not good news."""
_MIN_RANKING_IOU = 0.7
"""Below this mean IoU of the matches, the detector's own errors are as large as a bad label's."""


class _NumberFormatter(Formatter):
    def format_field(self, value: float, format_spec: str) -> str:
        """Format without a negative zero."""
        return format_number(value, format_spec)


def _describe_transform(transform: Transform) -> str:
    x, y = transform.x, transform.y
    text = _NumberFormatter().format(
        _TRANSFORM_TEXTS[transform.kind][0], x=x, y=y, offset=transform.offset
    )
    if transform.kind == "box-size":
        return f"{'looser' if x * y > 1 else 'tighter'}, {text}"
    return text


def _build_bias_verdict(result: BaseResiduals) -> VerdictView:
    if cause := result.cause:
        evidence = [f"the detections are {_describe_transform(cause)}"]
        evidence += filter(None, [_TRANSFORM_TEXTS[cause.kind][1]])
        gain = f"Undoing that would add {cause.iou_gain:.3f} to the mean IoU"
        return VerdictView("Biased", f"{'; '.join(evidence)}. {gain}", "warning")
    if result.biased:
        means = [f"{name} is {result.mean[DELTA_NAMES.index(name)]:+.3f}" for name in result.biased]
        text = f"mean {format_series(means)}. No single transform was found to explain it"
        return VerdictView("Biased", text, "warning")
    bounds = [bound for row in result.mean_interval for bound in row if bound is not None]
    if not bounds:
        return VerdictView("Bias was not tested", "that takes matches in two or more images")
    limit = max(map(abs, bounds))
    tone: Tone = "good" if limit < _MAX_UNBIASED_BOUND else "neutral"
    return VerdictView("No significant bias", f"each mean is within ±{limit:.3f} (95%)", tone)


def _build_label_verdict(result: BaseResiduals) -> VerdictView:
    counts = {
        "with an unusual residual": (result.suspect_count, "label"),
        "detected as another class": (result.class_mismatch_count, "label"),
        "without a label": (result.unlabelled_count, "confident detection"),
    }
    parts = [f"{format_count(n, noun)} {text}" for text, (n, noun) in counts.items() if n]
    if not parts:
        return VerdictView("No suspect labels were found")
    return VerdictView("To review", format_series(parts), "warning")


def build_residual_verdicts(result: BaseResiduals) -> list[VerdictView]:
    """Return the verdicts on bias and on the labels."""
    return [_build_bias_verdict(result), _build_label_verdict(result)]


def describe_sources(result: BaseResiduals) -> str:
    data = result.data
    names = [
        f"{name} ({split})" if split else name
        for name, split in zip(data.files, data.splits, strict=True)
    ]
    return sanitize_text(f"{data.detection_file} against {', '.join(names)}", 300)


def _describe_exclusions(result: BaseResiduals) -> Iterator[str]:
    data = result.data
    counts = {
        "invalid annotation": data.annotations - data.crowds - result.labels,
        "crowd or ignore region": data.crowds,
        "empty or non-finite detection": data.unusable_detections,
    }
    if parts := [format_count(count, noun) for noun, count in counts.items() if count]:
        yield f"Left out: {format_series(parts)}"
    if data.labels_in_undetected_images:
        yield (
            f"No detections in {data.images - data.detected_images:,} of {data.images:,} images, "
            f"with {format_count(data.labels_in_undetected_images, 'label')} counted as unmatched"
        )


def describe_residual_context(result: BaseResiduals) -> list[str]:
    """Return the lines on what was matched, and on each setting that affected the numbers."""
    data = result.data
    lines = [
        f"{format_count(data.images, 'image')}, {format_count(data.detections, 'detection')}; "
        f"{result.matched:,} of {format_count(result.labels, 'label')} matched "
        f"({format_percent(result.matched_fraction)}) at IoU {MIN_IOU}, "
        f"mean IoU {result.mean_iou:.3f}",
        *_describe_exclusions(result),
    ]
    if (data.image_key, data.class_key) != ("id", "category id"):
        lines.append(f"Images identified by {data.image_key}, classes by {data.class_key}")
    for subject, name in (("Labels", data.box_format), ("Detections", data.detection_format)):
        lines += [f"{subject} read as {name}"] if name != "xywh" else []
    if result.alignment:
        lines.append(
            "Matched and listed after undoing a transform: the detections are "
            f"{_describe_transform(result.alignment)}"
        )
    if data.project:
        lines.append(f"Settings from {data.project}")
    return [sanitize_text(line) for line in lines]


def _format_cells(values: Quad, spec: str) -> list[str]:
    return [format_number(value, spec) for value in values]


def _build_interval_rows(interval: Interval, spec: str) -> list[list[str]]:
    labels = "  95% from", "  to"
    return [[label, *_format_cells(row, spec)] for label, row in zip(labels, interval, strict=True)]


def build_moments_table(result: BaseResiduals, all_intervals: bool = True) -> TextTable:
    """Return the mean and σ. Without `all_intervals`, those in pixels have no intervals."""
    rows = []
    for moments, unit, digits in ((result, "", 3), (result.pixels, ", px", 2)):
        for name, values, interval, spec in (
            ("mean", moments.mean, moments.mean_interval, f"+.{digits}f"),
            ("σ", moments.std, moments.std_interval, f".{digits}f"),
        ):
            rows.append([name + unit, *_format_cells(values, spec)])
            rows += _build_interval_rows(interval, spec) if all_intervals or not unit else []
    return TextTable("Residuals, from each detection to its label", ["", *DELTA_NAMES], rows)


def validate_group_by(by: str | None) -> None:
    if by not in (None, "category", "size"):
        raise InputError(f"by must be category or size, got {by!r}")


def build_group_table(result: BaseResiduals, by: ResidualGroupBy) -> TextTable:
    validate_group_by(by)
    groups = result.groups[by]
    if by == "category":
        groups = sorted(groups, key=lambda group: -group.labels)
    header = [by, "labels", "matched", "IoU"]
    header += [f"{statistic} {name}" for statistic in ("mean", "σ") for name in DELTA_NAMES]
    rows = [
        [
            sanitize_text(group.name, 100),
            format_integer(group.labels),
            format_percent(group.matched_fraction),
            format_number(group.mean_iou, ".2f"),
            *_format_cells(group.mean, "+.3f"),
            *_format_cells(group.std, ".3f"),
        ]
        for group in groups
    ]
    return TextTable(f"By {by}", header, rows)


def format_detection_image(detection: ListedDetection) -> str:
    return sanitize_text(detection.file_name or f"image {detection.image_id}", 200)


def _format_label_cells(label: SuspectLabel) -> list[str]:
    image_name = format_detection_image(label.detection)
    return [sanitize_id(label.annotation_id, 80), image_name, sanitize_text(label.category, 100)]


def _format_match_cells(label: SuspectLabel) -> list[str]:
    return [format_number(label.iou, ".2f"), format_number(label.detection.score, ".2f")]


def _describe_truncation(listed: Sequence[object], count: int) -> str:
    return f"The first {len(listed):,} of {count:,}. " if count > len(listed) else ""


def build_suspect_table(result: BaseResiduals) -> TextTable:
    rows = [
        [*_format_label_cells(s), format_number(s.outlier_score, ".1f"), *_format_match_cells(s)]
        for s in result.suspects
    ]
    note = _describe_truncation(rows, result.suspect_count) + _RANKING_NOTE
    iou = (result.mean_iou or 0) + (result.cause.iou_gain if result.cause else 0)
    if iou < _MIN_RANKING_IOU:
        note += f" At a mean IoU of {iou:.2f}, the detector is too imprecise to rank labels well."
    header = ["annotation", "image", "category", "score", "IoU", "confidence"]
    return TextTable(
        f"Labels with an outlier score of {SUSPECT_SCORE:g} or more", header, rows, 3, note
    )


def build_mismatch_table(result: BaseResiduals) -> TextTable:
    rows = [
        [*_format_label_cells(s), sanitize_text(s.detection.category, 100), *_format_match_cells(s)]
        for s in result.class_mismatches
    ]
    header = ["annotation", "image", "category", "detected as", "IoU", "confidence"]
    note = _describe_truncation(rows, result.class_mismatch_count).strip()
    return TextTable("Labels detected as another class", header, rows, 4, note)


def build_unlabelled_table(result: BaseResiduals) -> TextTable:
    rows = [
        [
            format_detection_image(detection),
            sanitize_text(detection.category, 100),
            format_number(detection.score, ".2f"),
            *_format_cells(detection.bbox, ".0f"),
        ]
        for detection in result.unlabelled
    ]
    note = _describe_truncation(rows, result.unlabelled_count)
    note += (
        f"Confident means a score of at least {result.confident_score:.2f}, the matches' median."
    )
    header = ["image", "category", "confidence", *"xywh"]
    return TextTable("Confident detections without a label", header, rows, 2, note)


def build_review_tables(result: BaseResiduals) -> list[TextTable]:
    """Return those of the three lists to review that are not empty."""
    builders = build_suspect_table, build_mismatch_table, build_unlabelled_table
    return [table for build in builders if (table := build(result)).rows]
