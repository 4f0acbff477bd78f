"""Crop the boxes with the most severe findings from the images under `--images`."""

import base64
import io
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice, zip_longest
from pathlib import Path
from typing import get_args

import numpy as np
from PIL import Image, ImageOps

from deltastats.datasets.dataset import Dataset
from deltastats.datasets.image_header import DECODED_FORMATS
from deltastats.datasets.images import find_image
from deltastats.diagnostics.finding import Finding, Severity
from deltastats.diagnostics.loaders.profiles import get_loader_profile
from deltastats.matching.run import Run
from deltastats.render.content.findings import format_image_name
from deltastats.render.html.blocks import Crop
from deltastats.stats.results import ListedBox, Quad
from deltastats.stats.rows import collect_box_rows, list_boxes
from deltastats.utils.ragged import Array
from deltastats.utils.text import sanitize_id, sanitize_text

MAX_CROPS = 24
_CROP_SIDE = 224
"""In pixels. As JPEG, even pure noise is under 40 kB per crop, and under 1 MB in total."""
_MAX_ATTEMPTS = 4 * MAX_CROPS
"""Bounds the number of file lookups if the image directory is wrong."""
_WINDOW_SCALE = 1.5
"""The side of the cropped window, relative to the extent of the boxes in it."""
_MIN_WINDOW_SIDE = 48
"""In image pixels, so that a tiny box is shown with its surroundings."""
_MIN_VISIBLE_SIDE = 5
"""In crop pixels."""
_MAX_OVERSHOOT = 4
"""How far a window may extend beyond the image, in image sides. A box is clipped to that."""
_BACKGROUND_COLOR = "#808080"


@dataclass(frozen=True)
class _CropCandidate:
    finding: Finding
    box: ListedBox
    annotation_index: int


def _get_box_key(box: ListedBox) -> tuple[object, ...]:
    return box.file, box.image_id, box.annotation_id, *box.bbox


def _list_candidates(findings: Sequence[Finding], dataset: Dataset) -> list[list[_CropCandidate]]:
    """Return, for each finding, its boxes that have four finite values and a named image."""
    file_names = {box.file_name for finding in findings for box in finding.boxes} - {None}
    image_indices = [i for i, name in enumerate(dataset.images.names) if name in file_names]
    annotation_indices = np.flatnonzero(np.isin(dataset.annotations.image_indices, image_indices))
    keys = map(_get_box_key, list_boxes(dataset, annotation_indices))
    index_by_key = dict(zip(keys, annotation_indices.tolist(), strict=True))
    return [
        [
            _CropCandidate(finding, box, index_by_key[key])
            for box in finding.boxes
            if (key := _get_box_key(box)) in index_by_key and None not in box.bbox
        ]
        for finding in findings
    ]


def _rank_candidates(
    groups: list[list[_CropCandidate]], best_ious: Array
) -> Iterator[_CropCandidate]:
    """Yield each annotation once: by severity, round-robin over findings, lowest best IoU first."""
    seen_indices = set()
    for severity in get_args(Severity):
        queues = [
            sorted(group, key=lambda candidate: best_ious[candidate.annotation_index])
            for group in groups
            if group and group[0].finding.severity == severity
        ]
        for candidates in zip_longest(*queues):
            for candidate in filter(None, candidates):
                if candidate.annotation_index not in seen_indices:
                    seen_indices.add(candidate.annotation_index)
                    yield candidate


def _convert_to_rgb(image: Image.Image) -> Image.Image:
    """Rescale images of over 8 bits to their range. Pillow would clip them to white."""
    if not image.mode.startswith(("I", "F")):
        return image.convert("RGB")
    pixels = np.nan_to_num(np.asarray(image, np.float64), posinf=0, neginf=0)
    rescaled = np.interp(pixels, [pixels.min(), pixels.max()], [0, 255])
    return Image.fromarray(rescaled.astype(np.uint8)).convert("RGB")


def load_image(directory: Path, file_name: str, apply_exif: bool) -> Image.Image | None:
    """Return None if the file is missing, unreadable, or a link to outside `directory`."""
    if (path := find_image(directory, file_name)) is None:
        return None
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("error", Image.DecompressionBombWarning)
            with Image.open(path, formats=DECODED_FORMATS) as image:
                if apply_exif:
                    ImageOps.exif_transpose(image, in_place=True)
                return _convert_to_rgb(image)
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError, Warning):
        return None


def _compute_window(boxes: Array, image_size: tuple[int, int]) -> tuple[Array, int]:
    """Return the top-left corner and side of a square around `boxes` (N, 2 corners, 2 axes)."""
    size = np.array(image_size)
    low, high = boxes[:, 0].min(axis=0), boxes[:, 1].max(axis=0)
    if (low >= size).any() or (high <= 0).any():
        low, high = np.minimum(low, 0), np.maximum(high, size)
    side = int(max(_WINDOW_SCALE * (high - low).max(), _MIN_WINDOW_SIDE))
    return np.floor((low + high - side) / 2), side


def _encode_window(image: Image.Image, origin: Array, side: int) -> str:
    """Return the square at `origin` as a JPEG data URL, gray where it is outside `image`."""
    canvas = Image.new("RGB", (_CROP_SIDE, _CROP_SIDE), _BACKGROUND_COLOR)
    low, high = np.clip([origin, origin + side], 0, image.size)
    start, end = np.rint((np.array([low, high]) - origin) * (_CROP_SIDE / side)).astype(int)
    if (end > start).all():
        width, height = (end - start).tolist()
        region = image.resize((width, height), box=(*low.tolist(), *high.tolist()))
        canvas.paste(region, tuple(start.tolist()))
    buffer = io.BytesIO()
    canvas.save(buffer, "JPEG", quality=75)
    return "data:image/jpeg;base64," + base64.b64encode(buffer.getvalue()).decode()


def build_crop(
    image: Image.Image, bbox: Quad | None, reference: Array | None, **caption: str
) -> Crop:
    """Crop `image` around one or both of two boxes.

    Args:
        image: The whole image.
        bbox: The annotation's x, y, width and height in image pixels.
        reference: The (x1, y1, x2, y2) of the anchor or detection to show beside it.
        **caption: The text fields of the Crop.
    """
    boxes = [] if reference is None else [reference.reshape(2, 2)]
    if bbox:
        x, y, width, height = np.array(bbox, float)
        # Sorting handles a negative width or height.
        boxes.append(np.sort([[x, y], [x + width, y + height]], axis=0))
    size = np.array(image.size)
    clipped_boxes = np.clip(boxes, -_MAX_OVERSHOOT * size, (1 + _MAX_OVERSHOOT) * size)
    is_clipped = not np.array_equal(clipped_boxes, boxes)
    origin, side = _compute_window(clipped_boxes, image.size)

    def compute_outline(corners: Array) -> list[float]:
        low, high = (corners - origin) * _CROP_SIDE / side
        # A browser does not draw a rectangle of zero width or height.
        return [round(float(value), 1) for value in (*low, *np.maximum(high - low, 1))]

    outline = compute_outline(clipped_boxes[-1]) if bbox else None
    return Crop(
        url=_encode_window(image, origin, side),
        side_length=_CROP_SIDE,
        outline=outline,
        reference_outline=None if reference is None else compute_outline(clipped_boxes[0]),
        needs_marker=outline is not None
        and (min if is_clipped else max)(outline[2:]) < _MIN_VISIBLE_SIDE,
        note="Not to scale: the box extends farther from the image." if is_clipped else "",
        **caption,
    )


def _build_finding_crop(
    candidate: _CropCandidate, image: Image.Image, anchor: Array, best_iou: float
) -> Crop:
    """`anchor` is (x1, y1, x2, y2) in image pixels, or NaN if the box has none."""
    box, has_anchor = candidate.box, np.isfinite(anchor).all()
    detail = f"best IoU {best_iou:.2f}" if has_anchor else "no anchor"
    return build_crop(
        image,
        box.bbox,
        anchor if has_anchor else None,
        title=sanitize_text(candidate.finding.code, 80),
        severity=candidate.finding.severity,
        detail=f"{sanitize_text(box.category, 80)}, {detail}",
        image_name=format_image_name(box),
        annotation_id=sanitize_id(box.annotation_id, 80),
    )


def extract_crops(
    findings: Sequence[Finding], run: Run, image_directory: Path
) -> tuple[list[Crop], int]:
    """Return up to MAX_CROPS crops, and the number of boxes skipped for an unreadable image."""
    dataset = run.dataset
    groups = _list_candidates(findings, dataset)
    annotation_indices = [candidate.annotation_index for group in groups for candidate in group]
    if not annotation_indices:
        return [], 0
    image_mask = np.isin(
        run.training_set.image_indices, dataset.annotations.image_indices[annotation_indices]
    )
    rows = collect_box_rows(run.select_images(image_mask))
    best_ious = np.nan_to_num(rows.best_iou)
    # Orient the images as the data loader does, so that a box that misses its object shows it.
    apply_exif = get_loader_profile(run.recipe).applies_exif
    crops, skipped_count = [], 0
    for candidate in islice(_rank_candidates(groups, best_ious), _MAX_ATTEMPTS):
        index = candidate.annotation_index
        if image := load_image(image_directory, candidate.box.file_name or "", apply_exif):
            crops.append(
                _build_finding_crop(candidate, image, rows.best_anchor[:, index], best_ious[index])
            )
        else:
            skipped_count += 1
        if len(crops) == MAX_CROPS:
            break
    return crops, skipped_count
