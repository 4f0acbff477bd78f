"""The accumulator that the VOC, YOLO and table readers fill, one image and one row at a time."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from math import nan
from typing import Any

import numpy as np

from deltastats.datasets.box_formats import BoxFormat
from deltastats.datasets.builder import RawDataset
from deltastats.datasets.dataset import (
    Category,
    Format,
    Id,
    Images,
    RowError,
    SourceInfo,
    normalize_id,
)
from deltastats.datasets.flags import Flag
from deltastats.datasets.formats.file_index import remove_image_suffix
from deltastats.datasets.images import HeaderCache, read_headers
from deltastats.datasets.options import ReadOptions
from deltastats.utils.errors import InputError
from deltastats.utils.ragged import Array
from deltastats.utils.text import sanitize_text

# The finding codes of row errors.
INVALID_ROW_CODE = "broken-row"
INVALID_FILE_CODE = "broken-label-file"
MISSING_IMAGE_CODE = "label-without-image"
MISSING_SIZE_CODE = "label-without-size"
UNNAMED_CLASS_CODE = "class-beyond-names"

UNKNOWN_SIZE = (0.0, 0.0)
_MISSING_BOX = (nan, nan, nan, nan)


class InvalidRowError(Exception):
    """A row cannot be used. The message completes a sentence that starts with its location."""


def parse_decimal(text: str) -> float:
    """Parse a number with a decimal point or a decimal comma. Raises ValueError."""
    return float(text.replace(",", "."))


def _build_mask(length: int, indices: Sequence[int]) -> Array:
    mask = np.zeros(length, bool)
    mask[indices] = True
    return mask


def _offset_indices(indices: list[int], offset: int) -> list[int]:
    return [index + offset for index in indices] if offset else indices


class RowAccumulator:
    """Accumulates images and their rows. A row's location is its file and line: "a.txt:3"."""

    def __init__(self, format: Format, box_format: BoxFormat) -> None:
        self.format, self.box_format = format, box_format
        self.source_info = SourceInfo()
        self.read_paths: list[str] = []

        self.image_names: list[str] = []
        self.image_sizes: list[tuple[float, float]] = []
        self.image_paths: list[str | None] = []
        self.image_stems: list[str] = []
        """If not empty, replaces the stems of `image_names` as the images' ids."""
        self.image_flag_indices: dict[Flag, list[int]] = defaultdict(list)
        self._header_cache: HeaderCache = {}
        self.requires_every_image = False
        """Whether a missing image is an error even if it has no rows."""
        self.unusable_images: dict[int, RowError] = {}
        """By image index, why an image was excluded. Set by `build_raw_dataset`."""

        self.locations: list[str] = []
        self.image_indices: list[int] = []
        self.labels: list[str | None] = []
        self.coordinates: list[float] = []
        """Four coordinates for each row."""
        self.difficult_indices: list[int] = []
        self.crowd_indices: list[int] = []
        self.truncated_indices: list[int] = []
        self.occluded_indices: list[int] = []
        self.flag_indices: dict[Flag, list[int]] = defaultdict(list)
        self.errors: dict[int, RowError] = {}
        self.polygons: dict[int, Sequence[float]] = {}
        self.keypoints: dict[int, Sequence[float]] = {}
        self._file_error_count = 0

    def add_image(self, name: str, size: tuple[float, float], path: str | None) -> int:
        """Add an image and return its index. `path` is its file, if one was found."""
        self.image_names.append(name)
        self.image_sizes.append(size)
        self.image_paths.append(path)
        return len(self.image_names) - 1

    def add_row(
        self, location: str, image_index: int, label: str | None, box: Sequence[float]
    ) -> int:
        """Add a row and return its index."""
        self.locations.append(location)
        self.image_indices.append(image_index)
        self.labels.append(label)
        self.coordinates += box
        return len(self.locations) - 1

    def add_rows(
        self, locations: list[str], image_index: int, labels: list[str], coordinates: list[float]
    ) -> None:
        """Add several rows of one image, with four `coordinates` for each."""
        self.locations += locations
        self.image_indices += [image_index] * len(locations)
        self.labels += labels
        self.coordinates += coordinates

    def add_invalid_row(self, location: str, image_index: int, error: RowError) -> None:
        """Add a row that cannot be used."""
        self.errors[self.add_row(location, image_index, None, _MISSING_BOX)] = error

    def add_file_error(self, location: str, image_index: int, error: RowError) -> None:
        """Add a placeholder row that reports a whole file, and is not in the row totals."""
        self._file_error_count += 1
        self.add_invalid_row(location, image_index, error)

    def merge(self, other: "RowAccumulator") -> None:
        """Append the images and rows of `other`. Neither may have built its dataset yet."""
        first_image, first_row = len(self.image_names), len(self.locations)
        self.image_names += other.image_names
        self.image_sizes += other.image_sizes
        self.image_paths += other.image_paths
        self.image_stems += other.image_stems
        for flag, indices in other.image_flag_indices.items():
            self.image_flag_indices[flag] += _offset_indices(indices, first_image)
        self.locations += other.locations
        self.image_indices += _offset_indices(other.image_indices, first_image)
        self.labels += other.labels
        self.coordinates += other.coordinates
        self.difficult_indices += _offset_indices(other.difficult_indices, first_row)
        self.crowd_indices += _offset_indices(other.crowd_indices, first_row)
        self.truncated_indices += _offset_indices(other.truncated_indices, first_row)
        self.occluded_indices += _offset_indices(other.occluded_indices, first_row)
        for flag, indices in other.flag_indices.items():
            self.flag_indices[flag] += _offset_indices(indices, first_row)
        self.errors |= {first_row + i: error for i, error in other.errors.items()}
        self.polygons |= {first_row + i: points for i, points in other.polygons.items()}
        self.keypoints |= {first_row + i: points for i, points in other.keypoints.items()}
        self._file_error_count += other._file_error_count
        info, other_info = self.source_info, other.source_info
        info.unread_fields += other_info.unread_fields
        info.accounting.rows.total += other_info.accounting.rows.total
        info.accounting.rows.skipped += other_info.accounting.rows.skipped

    def _read_sizes(self, process_count: int) -> tuple[Array, Array]:
        """Return the sizes (2, images), stated or else from headers, and a mask of found images."""
        sizes = np.array(self.image_sizes, np.float64).reshape(-1, 2).T
        sizes = np.where(((sizes >= 1) & np.isfinite(sizes)).all(axis=0), np.rint(sizes), 0)
        found_mask = np.array([path is not None for path in self.image_paths], bool)
        unsized_indices = np.flatnonzero(found_mask & (sizes[0] == 0)).tolist()
        paths = [self.image_paths[index] or "" for index in unsized_indices]
        self._header_cache = read_headers(paths, process_count)
        for index, path in zip(unsized_indices, paths, strict=True):
            if header := self._header_cache[path]:
                sizes[:, index] = header.displayed_size
        return sizes, found_mask & (sizes[0] > 0)

    def _find_unusable_images(
        self, sizes: Array, found_mask: Array, options: ReadOptions
    ) -> dict[int, RowError]:
        """Return the images whose rows cannot be used. Having no image files at all is valid."""
        errors, has_size = {}, (sizes[0] > 0).tolist()
        any_found, any_size = found_mask.any(), any(has_size)
        for index in np.flatnonzero(~found_mask).tolist():
            if not self.image_names[index]:
                errors[index] = RowError(INVALID_ROW_CODE, "has no image")
            elif self.image_paths[index] and any_found:
                errors[index] = RowError(MISSING_IMAGE_CODE, "has an image that cannot be read")
            elif any_found and (self.format != "csv" or not has_size[index]):
                errors[index] = RowError(MISSING_IMAGE_CODE, "has no image")
            elif not has_size[index] and any_size and not options.image_size:
                errors[index] = RowError(MISSING_SIZE_CODE, "states no image size")
        return errors

    def _report_unusable_backgrounds(self) -> None:
        for index in sorted(self.unusable_images.keys() - self.image_indices):
            is_listed = (
                self.requires_every_image and self.unusable_images[index].code == MISSING_IMAGE_CODE
            )
            if self.image_paths[index] or is_listed:
                error = RowError(
                    MISSING_IMAGE_CODE, "is a background image that is missing or unreadable"
                )
                self.add_file_error(f"{self.image_names[index]}:1", index, error)

    def _build_image_ids(self) -> list[Id]:
        """Return each image's stem, as data loaders do; or its name, if stems are not unique."""
        stems = self.image_stems or (
            remove_image_suffix(name.rpartition("/")[2]) for name in self.image_names
        )
        ids: list[Any] = list(map(normalize_id, stems))
        return ids if len(set(ids)) == len(ids) else list(self.image_names)

    def _index_categories(
        self, categories: Mapping[str, Category] | None
    ) -> tuple[list[Category], Array]:
        """Return the category list and each row's index into it."""
        labels = dict.fromkeys(self.labels)
        if categories is None:
            names = sorted(label for label in labels if label is not None)
            categories = {name: Category(n, name, True) for n, name in enumerate(names, start=1)}
        by_label: dict[str | None, Category] = dict(categories.items())
        if None in labels:
            by_label[None] = Category(None, "no category", False)
        index_by_label = {label: index for index, label in enumerate(by_label)}
        category_indices = np.array([index_by_label[label] for label in self.labels], np.int32)
        return list(by_label.values()), category_indices

    def _require_usable_rows(
        self, errors: dict[int, RowError], sizes: Array, options: ReadOptions
    ) -> None:
        if not self.locations:
            raise InputError("has no boxes; check the path and --split")
        if len(errors) == len(self.locations):
            first_error = sanitize_text(f"{self.locations[0]} {errors[0].reason}")
            raise InputError(f"has no usable box: {first_error}; correct the labels")
        if not sizes.any() and not options.image_size:
            raise InputError(
                "states no image sizes, and none of its images was found and read; pass "
                "--images DIR, or --image-size WxH if all have one size"
            )

    def build_raw_dataset(
        self, options: ReadOptions, categories: Mapping[str, Category] | None = None
    ) -> RawDataset:
        """Build the RawDataset, and set the `read` and `reported` row totals.

        Args:
            options: Supplies the default image size.
            categories: The category of each label. By default each label is a class name, and
                the ids count from 1 in sorted order.
        """
        sizes, found_mask = self._read_sizes(options.process_count)
        self.unusable_images = self._find_unusable_images(sizes, found_mask, options)
        self._report_unusable_backgrounds()
        row_count = len(self.locations)
        usable_indices = np.flatnonzero(~_build_mask(len(found_mask), list(self.unusable_images)))
        new_indices = np.full(len(found_mask), -1, np.intp)
        new_indices[usable_indices] = np.arange(len(usable_indices))
        image_indices = new_indices.take(self.image_indices)
        orphan_indices = np.flatnonzero(image_indices < 0).tolist()
        errors = dict(self.errors)
        for row_index in orphan_indices:
            # A syntax error in the row takes precedence over an error of its image.
            if row_index not in errors or errors[row_index].code == UNNAMED_CLASS_CODE:
                errors[row_index] = self.unusable_images[self.image_indices[row_index]]
        self._require_usable_rows(errors, sizes, options)
        row_counts = self.source_info.accounting.rows
        row_counts.read = row_count - len(errors)
        row_counts.reported = len(errors) - self._file_error_count

        image_ids, usable = self._build_image_ids(), usable_indices.tolist()
        boxes = np.array(self.coordinates, np.float64).reshape(row_count, 4).T
        if is_normalized := self.box_format.endswith("-norm"):
            boxes[:, orphan_indices] = nan
        category_list, category_indices = self._index_categories(categories)
        return RawDataset(
            format=self.format,
            images=Images(
                ids=[image_ids[index] for index in usable],
                names=[self.image_names[index] for index in usable],
                paths=[self.image_paths[index] for index in usable],
                sizes=sizes[:, usable_indices],
                source_indices=np.zeros(len(usable), np.int32),
                flags={
                    flag: _build_mask(len(found_mask), indices)[usable_indices]
                    for flag, indices in self.image_flag_indices.items()
                },
            ),
            categories=category_list,
            ids=self.locations,
            image_indices=image_indices,
            category_indices=category_indices,
            boxes=boxes,
            box_format=self.box_format,
            has_rounded_coordinates=is_normalized,
            missing_box_mask=np.isnan(boxes).all(axis=0) & _build_mask(row_count, list(errors)),
            difficult_mask=_build_mask(row_count, self.difficult_indices),
            crowd_mask=_build_mask(row_count, self.crowd_indices),
            truncated_mask=_build_mask(row_count, self.truncated_indices),
            occluded_mask=_build_mask(row_count, self.occluded_indices),
            flags={flag: _build_mask(row_count, rows) for flag, rows in self.flag_indices.items()},
            source_info=self.source_info,
            unknown_image_ids={
                index: image_ids[self.image_indices[index]] for index in orphan_indices
            },
            row_errors=dict(sorted(errors.items())),
            polygons=self.polygons,
            keypoints=self.keypoints,
            read_paths=[*self.read_paths, *filter(None, self.image_paths)],
            header_cache=self._header_cache,
        )
