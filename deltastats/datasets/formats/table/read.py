"""Reading a table with one row for each box, whether it came from CSV, JSON Lines or pandas."""

import os
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import numpy as np

from deltastats.datasets.accounting import InputCounts, SkipRule, SourceAccounting
from deltastats.datasets.box_formats import BoxFormat, is_normalized
from deltastats.datasets.builder import RawDataset
from deltastats.datasets.dataset import Category, RowError, SourceInfo
from deltastats.datasets.flags import RowFlag
from deltastats.datasets.formats.file_index import (
    list_files,
    make_absolute,
    make_relative_names,
    pair_images,
    remove_image_suffix,
)
from deltastats.datasets.formats.row_accumulator import (
    INVALID_ROW_CODE,
    UNKNOWN_SIZE,
    RowAccumulator,
)
from deltastats.datasets.formats.splits import ALL_SPLITS, reject_split_option, select_splits
from deltastats.datasets.formats.table.cells import (
    LabelTable,
    ParsedRow,
    build_categories,
    parse_row,
)
from deltastats.datasets.formats.table.columns import Columns, Role
from deltastats.datasets.images import find_image, find_relative_image
from deltastats.datasets.options import ReadOptions
from deltastats.utils.errors import InputError
from deltastats.utils.ragged import Array
from deltastats.utils.text import sanitize_text

_TRUE_VALUES = frozenset({"1", "1.0", "true", "yes"})


def _select_split(
    table: LabelTable, records: list[ParsedRow], requested_split: str | None, info: SourceInfo
) -> list[ParsedRow]:
    """Return the records of the requested split, and set the split fields of `info`."""
    splits = [table.get_cell(record.row, Role.SPLIT).lower() for record in records]
    info.split_names = list(filter(None, dict.fromkeys(splits)))
    if not info.split_names:
        reject_split_option(requested_split)
        return records
    if requested_split == ALL_SPLITS:
        info.split = ALL_SPLITS
        return records
    [info.split] = select_splits(info.split_names, requested_split)
    return [
        record if split else ParsedRow(record.row, error=record.error or "has no split")
        for record, split in zip(records, splits, strict=True)
        if split in (info.split, "")
    ]


def _check_image_keys(table: LabelTable, records: list[ParsedRow]) -> None:
    """Raise InputError if another column distinguishes rows that have the same image name."""
    columns = table.columns
    for index in columns.image_key_indices:
        first_values: dict[str, str] = {}
        for record in records:
            value = "" if record.error else record.row.get_cell(index)
            if value and (first := first_values.setdefault(record.image_name, value)) != value:
                image, other = columns.names[columns.indices[Role.IMAGE]], columns.names[index]
                message = (
                    f"has {image} {record.image_name} with {other} {first} and {value}, which "
                    f"could be two images or one; pass --column directory={other} for two, or "
                    f"--column image={image} for one"
                )
                raise InputError(sanitize_text(message, 600))


def _find_rotated_indices(table: LabelTable, records: list[ParsedRow]) -> list[int]:
    """Return the indices of the records with a nonzero angle.

    Raises:
        InputError: The boxes have a width, a height and an angle, which defines rotated boxes.
    """
    indices = []
    for index, record in enumerate(records if Role.ANGLE in table.columns.indices else ()):
        with suppress(ValueError):
            # Half a turn leaves a box unchanged.
            if record.box and table.parse_number(table.get_cell(record.row, Role.ANGLE)) % 180 > 0:
                indices.append(index)
    if indices and table.columns.stated_box_format != "xyxy":
        name = sanitize_text(table.columns.names[table.columns.indices[Role.ANGLE]], 40)
        raise InputError(
            f"has rotated boxes: column {name} is not 0 in {len(indices):,} of {len(records):,} "
            "rows; convert them to axis-aligned boxes, or pass --column angle= if that column "
            "does not rotate the boxes"
        )
    return indices


def _has_box_sizes(table: LabelTable, records: list[ParsedRow]) -> bool:
    """Return True if the `width` and `height` of most rows equal the size of the row's box."""
    if not table.columns.is_size_ambiguous or table.columns.stated_box_format != "xyxy":
        return False
    boxes = np.reshape([record.box for record in records if record.box], (-1, 4))
    sizes = np.reshape([record.image_size for record in records if record.box], (-1, 2))
    with np.errstate(all="ignore"):
        equal_mask = (np.abs(boxes[:, 2:] - boxes[:, :2] - sizes) <= 1).all(axis=1)
    # A box at the origin that equals the stated size may simply fill its image.
    return bool(2 * (equal_mask & (boxes[:, :2] > 1).any(axis=1)).sum() > len(boxes))


def _iter_annotation_ids(records: list[ParsedRow], source_name: str) -> Iterator[str]:
    """Yield `name:line` for each record, and `name:line#2` for the second record of a line."""
    previous_line_number, ordinal = None, 0
    for record in records:
        line_number = record.row.line_number
        ordinal = ordinal + 1 if line_number == previous_line_number else 1
        previous_line_number = line_number
        yield f"{source_name}:{line_number}" + (f"#{ordinal}" if ordinal > 1 else "")


def _collect_rows(
    records: list[ParsedRow], categories: dict[str, Category], source_name: str
) -> RowAccumulator:
    """Return the images and annotations of `records`, labelled with their category names."""
    rows = RowAccumulator("csv", "xywh")
    image_indices: dict[str, int] = {}
    for record, id_ in zip(records, _iter_annotation_ids(records, source_name), strict=True):
        if record.image_name not in image_indices:
            image_indices[record.image_name] = rows.add_image(record.image_name, UNKNOWN_SIZE, None)
        image_index, size = image_indices[record.image_name], record.image_size
        if rows.image_sizes[image_index] == UNKNOWN_SIZE:
            rows.image_sizes[image_index] = size
        if record.error:
            rows.add_invalid_row(id_, image_index, RowError(INVALID_ROW_CODE, record.error))
        elif record.box:
            index = rows.add_row(id_, image_index, categories[record.class_name].name, record.box)
            if size not in (UNKNOWN_SIZE, first_size := rows.image_sizes[image_index]):
                reason = "gives its image as {:g}×{:g}, and an earlier row as {:g}×{:g}"
                rows.errors[index] = RowError(INVALID_ROW_CODE, reason.format(*size, *first_size))
    return rows


def _resolve_box_format(columns: Columns, rows: RowAccumulator, options: ReadOptions) -> BoxFormat:
    """Return the header's box format, or else that of `options`, or else the default."""
    if columns.stated_box_format is None and options.box_format:
        return options.box_format
    if columns.stated_box_format is None and columns.default_box_format == "xywh":
        # Normalized x, y, w, h could be corners or centers, so the builder asks for the format.
        return "xywh"
    box_format = columns.stated_box_format or columns.default_box_format
    has_normalized_boxes = is_normalized(np.reshape(rows.coordinates, (-1, 4)).T)
    return f"{box_format}-norm" if has_normalized_boxes else box_format  # type: ignore[return-value]


def _read_flag_column(table: LabelTable, records: list[ParsedRow], role: Role) -> Array | None:
    if role not in table.columns.indices:
        return None
    return np.array([table.get_cell(r.row, role).lower() in _TRUE_VALUES for r in records], bool)


def _count_unread_cells(
    table: LabelTable, records: list[ParsedRow], has_own_ids: bool
) -> Counter[str]:
    """Return the number of non-empty cells in each named column that is not in the dataset."""
    unread_roles = {Role.ANGLE} if has_own_ids else {Role.ANGLE, Role.CLASS_ID}
    read_indices = {i for role, i in table.columns.indices.items() if role not in unread_roles}
    counts: Counter[str] = Counter()
    for index, name in enumerate(table.columns.names):
        if name and index not in read_indices:
            counts[name] += sum(bool(record.row.get_cell(index)) for record in records)
    return +counts


def _find_images_in_directory(rows: RowAccumulator, image_directory: Path) -> None:
    """Set the path and the name of each image of `rows` that is in `image_directory`.

    Images are matched by stem, because the names in Open Images have no suffix.
    """
    stems = (remove_image_suffix(name.replace("\\", "/")) for name in rows.image_names)
    expected_paths = [str(image_directory / f"{stem}.jpg") for stem in stems]
    paths = pair_images(expected_paths, list_files(image_directory).images)
    # a.jpg and a.png are two images, so a file that matches both must be matched by full name.
    match_counts = Counter(paths)
    for index, (name, path) in enumerate(zip(list(rows.image_names), paths, strict=True)):
        if path and match_counts[path] == 1:
            rows.image_paths[index] = path
            rows.image_names[index] = make_relative_names([path], image_directory)[0]
        elif name and (exact_path := find_image(image_directory, name)):
            rows.image_paths[index] = str(exact_path)


def _find_images_beside_table(rows: RowAccumulator, table_directory: Path) -> None:
    """Set the path of each image that is in `table_directory` or in its image subdirectory."""
    directories = [table_directory / name for name in ("", "images", "JPEGImages")]
    directories = list(filter(os.path.isdir, directories))
    used_directories = set()
    for index, (name, size) in enumerate(zip(rows.image_names, rows.image_sizes, strict=True)):
        name = name.replace("\\", "/")
        for directory in directories:
            path = find_relative_image(directory, name)
            # An absolute path, as keras-retinanet writes it, is opened only if its size is needed.
            if not path and size == UNKNOWN_SIZE and os.path.isfile(directory / name):  # noqa: PTH113
                path = str(directory / name)
            if path:
                rows.image_paths[index] = path
                used_directories.add(directory)
                break
    if len(used_directories) == 1:
        rows.source_info.image_directory = str(used_directories.pop())


def read_table(
    table: LabelTable, name: str, directory: Path | None, options: ReadOptions
) -> RawDataset:
    """Read the split of `table` that `options` selects.

    Args:
        table: The parsed rows of every split.
        name: The name of the source, which prefixes the annotation ids.
        directory: The directory of the table's file, searched for images; None if it has no file.
        options: The split, box format, image size and image directory.
    """
    columns = table.columns
    info = SourceInfo(has_class_names=Role.CLASS in columns.indices)
    all_records = [parse_row(table, row) for row in table.rows]
    # Categories come from every split, so that all splits share their ids.
    categories, has_own_ids = build_categories(table, all_records)
    info.has_class_ids = has_own_ids
    records = _select_split(table, all_records, options.split, info)
    _check_image_keys(table, records)
    if _has_box_sizes(table, records):
        records = [record._replace(image_size=UNKNOWN_SIZE) for record in records]
    annotated = [record for record in records if record.box or record.error]

    rows = _collect_rows(records, categories, name)
    rows.source_info = info
    rows.box_format = _resolve_box_format(columns, rows, options)
    info.stated_box_format = columns.stated_box_format and rows.box_format
    info.unread_fields = _count_unread_cells(table, records, has_own_ids)
    if rotated_indices := _find_rotated_indices(table, annotated):
        rows.flag_indices[RowFlag.ROTATED] = rotated_indices
    if options.images:
        _find_images_in_directory(rows, make_absolute(options.images))
    elif directory:
        _find_images_beside_table(rows, directory)

    raw = rows.build_raw_dataset(
        options, {category.name: category for category in categories.values()}
    )
    raw.crowd_mask = _read_flag_column(table, annotated, Role.CROWD)
    raw.ignore_mask = _read_flag_column(table, annotated, Role.IGNORE)
    raw.difficult_mask = _read_flag_column(table, annotated, Role.DIFFICULT)
    raw.truncated_mask = _read_flag_column(table, annotated, Role.TRUNCATED)
    raw.occluded_mask = _read_flag_column(table, annotated, Role.OCCLUDED)
    other_split_counts = Counter({SkipRule.OTHER_SPLIT: len(all_records) - len(records)})
    counts = InputCounts(
        total=table.counts.total,
        read=len(records) - len(raw.row_errors),
        reported=len(raw.row_errors),
        skipped=table.counts.skipped + other_split_counts,
    )
    raw.source_info.accounting = SourceAccounting(rows=counts)
    return raw
