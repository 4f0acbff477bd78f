"""Turn the objects of VOC files into rows, and find each file's image."""

import re
from array import array
from collections import Counter
from contextlib import suppress
from itertools import chain
from operator import attrgetter
from typing import Any
from xml.etree.ElementTree import Element

from deltastats.datasets.builder import RawDataset
from deltastats.datasets.dataset import Category, RowError
from deltastats.datasets.flags import CocoFlag, RowFlag
from deltastats.datasets.formats.file_index import get_name, remove_image_suffix, remove_suffix
from deltastats.datasets.formats.layout import LabelFile, Layout, LayoutReader
from deltastats.datasets.formats.row_accumulator import (
    INVALID_ROW_CODE,
    UNKNOWN_SIZE,
    InvalidRowError,
    RowAccumulator,
    parse_decimal,
)
from deltastats.datasets.formats.voc.loader_flags import (
    find_split_list_flags,
    iter_image_name_flags,
    iter_object_flags,
)
from deltastats.datasets.formats.voc.xml_file import (
    CORNER_TAGS,
    InvalidXmlError,
    VocFile,
    normalize_tags,
    parse_voc_file,
)
from deltastats.datasets.options import ReadOptions

_STANDARD_TAGS = {"name", "bndbox", "difficult", "truncated", "occluded", "pose"}
_ANGLE_PATHS = ("attributes/attribute[name='rotation']/value", "angle", "rotation", "bndbox/angle")
_get_tag = attrgetter("tag")


def _is_true(text: str) -> bool:
    return text in ("true", "yes") or bool(re.match("0*[1-9]", text))


def _parse_corners(element: Element) -> list[float]:
    box = element.find("bndbox")
    if element.find("robndbox" if box is None else "bndbox/x3") is not None:
        raise InvalidRowError("is a rotated box, expected <bndbox> with xmin, ymin, xmax and ymax")
    if box is None:
        raise InvalidRowError("has no bndbox")
    corners = []
    for tag in CORNER_TAGS:
        text = box.findtext(tag, "").strip()
        try:
            corners.append(parse_decimal(text))
        except ValueError:
            reason = f"has {text[:40]!r} as its {tag}" if text else f"has no {tag}"
            raise InvalidRowError(reason) from None
    return corners


def _is_rotated(element: Element) -> bool:
    for path in _ANGLE_PATHS:
        with suppress(ValueError):
            if parse_decimal(element.findtext(path, "")) % 180 > 0:
                return True
    return False


def _parse_polygon(polygon: Element, size: tuple[float, float]) -> list[float] | None:
    """Return normalized x, y, x, y, … from <x1>, <y1>, … or <pt><x>, <y>; None for other forms."""
    leaves = [leaf for leaf in polygon.iter() if not len(leaf)]
    axes = "".join(leaf.tag[0] for leaf in leaves)
    if len(leaves) >= 6 and axes == "xy" * (len(leaves) // 2):
        with suppress(ValueError, ZeroDivisionError):
            return [parse_decimal(leaf.text or "") / size[n % 2] for n, leaf in enumerate(leaves)]
    return None


class _VocReader(LayoutReader):
    def __init__(self, options: ReadOptions) -> None:
        super().__init__(RowAccumulator("voc", "xyxy"), options)
        self.stated_names: list[str] = []
        """The last component of each label file's <filename>."""
        self.filename_texts: dict[int, str] = {}
        """By image index, the <filename> of each file that was parsed, as it is written."""
        self.flag_indices_by_tag = {
            "difficult": self.rows.difficult_indices,
            "truncated": self.rows.truncated_indices,
            "occluded": self.rows.occluded_indices,
        }

    def merge(self, other: "_VocReader") -> None:
        first_image = len(self.rows.image_names)
        self.stated_names += other.stated_names
        self.filename_texts |= {first_image + i: text for i, text in other.filename_texts.items()}
        super().merge(other)

    def _add_object(self, location: str, image_index: int, element: Element) -> None:
        """Add an object that may be invalid, nonstandard, or have further tags."""
        rows = self.rows
        had_nonstandard_tags, name = normalize_tags(element), element.findtext("name", "")
        if not name.strip():
            raise InvalidRowError("has no class name")
        row_index = rows.add_row(location, image_index, name.strip(), _parse_corners(element))
        flags = [RowFlag.VOC_NONSTANDARD_SYNTAX] if had_nonstandard_tags else []
        for flag in chain(flags, iter_object_flags(element)):
            rows.flag_indices[flag].append(row_index)
        if _is_rotated(element):
            rows.flag_indices[CocoFlag("attributes", "rotation")].append(row_index)
        for tag, indices in self.flag_indices_by_tag.items():
            if _is_true(element.findtext(tag, "").strip().lower()):
                indices.append(row_index)

        unread_tags = {child.tag for child in element if "".join(child.itertext()).strip()}
        unread_tags -= _STANDARD_TAGS
        if element.findtext("pose", "").strip() not in ("", "Unspecified"):
            unread_tags.add("pose")
        for polygon in element.findall("polygon")[:1]:
            if coordinates := _parse_polygon(polygon, rows.image_sizes[image_index]):
                rows.polygons[row_index] = array("d", coordinates)
                unread_tags.discard("polygon")
        rows.source_info.unread_fields.update(sorted(unread_tags))

    def _try_add_standard_objects(self, voc_file: VocFile, image_index: int) -> bool:
        """Add all objects at once, which is much faster, or none if any is nonstandard."""
        rows = self.rows
        objects: list[Any] = voc_file.objects
        tags = set(map(_get_tag, chain.from_iterable(objects)))
        if not tags <= _STANDARD_TAGS:
            return False
        flag_columns = [
            (indices, [element.findtext(tag) for element in objects])
            for tag, indices in self.flag_indices_by_tag.items()
            if tag in tags
        ]
        if not all({"0", "1"}.issuperset(texts) for _, texts in flag_columns):
            return False
        names: list[str] = []
        corners: list[str] = []
        try:
            for element in objects:
                name, box = element.findtext("name"), element.find("bndbox")
                if not name or name != name.strip() or len(box) != 4:
                    return False
                names.append(name)
                corners += map(box.findtext, CORNER_TAGS)
            coordinates = list(map(float, corners))
        except (TypeError, ValueError):
            return False
        poses = [element.findtext("pose", "") for element in objects] if "pose" in tags else []
        digits = "".join(corners)
        if "" in poses or not (digits.isdigit() or digits.count(".") == len(corners)):
            return False
        first_row = len(rows.locations)
        for indices, texts in flag_columns:
            if "1" in texts:
                indices += (n for n, text in enumerate(texts, first_row) if text == "1")
        if pose_count := sum(pose.strip() not in ("", "Unspecified") for pose in poses):
            rows.source_info.unread_fields["pose"] += pose_count
        # The conditions above ensure that all objects have the flags of the first.
        for flag in iter_object_flags(objects[0]) if objects else ():
            rows.flag_indices[flag] += range(first_row, first_row + len(objects))
        rows.add_rows(voc_file.locations, image_index, names, coordinates)
        return True

    def add_label_file(self, label_file: LabelFile) -> None:
        rows, stem = self.rows, remove_suffix(label_file.name)
        # Data loaders identify an image by its XML file, whatever <filename> states.
        rows.image_stems.append(stem.rpartition("/")[2])
        try:
            voc_file = parse_voc_file(label_file.path, label_file.name)
        except InvalidXmlError as error:
            self.stated_names.append("")
            image_index = self.add_image(label_file, stem, UNKNOWN_SIZE)
            self.add_file_error(label_file, image_index, str(error), error.line_number)
            return
        self.stated_names.append(voc_file.stated_name)
        self.row_counts.total += len(voc_file.objects)
        image_index = self.add_image(label_file, stem, voc_file.size)
        self.filename_texts[image_index] = voc_file.filename_text
        if not self._try_add_standard_objects(voc_file, image_index):
            for location, element in zip(voc_file.locations, voc_file.objects, strict=True):
                try:
                    self._add_object(location, image_index, element)
                except InvalidRowError as error:
                    rows.add_invalid_row(
                        location, image_index, RowError(INVALID_ROW_CODE, str(error))
                    )
        for flag in voc_file.flags:
            rows.image_flag_indices[flag].append(image_index)

    def resolve_stated_names(self) -> None:
        """Name the images that no file matches by stem: by <filename>, if that is unique.

        A <filename> that several files share is stale, so only its suffix is used. If an unpaired
        image file has the resulting name, it is the image.
        """
        rows, name_counts = self.rows, Counter(self.stated_names)
        unpaired = set(self.layout.split.image_paths).difference(rows.image_paths)
        file_counts = Counter(map(get_name, unpaired))
        path_by_name = {get_name(path): path for path in unpaired}
        label_stems = set(rows.image_stems)
        for index, stated_name in enumerate(self.stated_names):
            if rows.image_paths[index]:
                continue
            directory, slash, stem = rows.image_names[index].rpartition("/")
            stated_stem = remove_image_suffix(stated_name)
            suffix = stated_name[len(stated_stem) :] or ".jpg"
            if stated_stem and name_counts[stated_name] == 1 and stated_stem not in label_stems:
                stem = stated_stem
            name = stem if remove_image_suffix(stem) != stem != stated_stem else stem + suffix
            rows.image_names[index] = directory + slash + name
            if file_counts[name] == 1:
                rows.image_paths[index] = path_by_name[name]

    def flag_image_names(self) -> None:
        rows = self.rows
        for index, filename_text in self.filename_texts.items():
            stem, path = rows.image_stems[index], rows.image_paths[index]
            for flag in iter_image_name_flags(filename_text, stem, path):
                rows.image_flag_indices[flag].append(index)


def _build_numeric_categories(labels: list[str | None]) -> dict[str, Category] | None:
    """If every class name is an integer, return categories with those integers as their ids."""
    names = {label for label in labels if label is not None}
    if not all(re.fullmatch("0|[1-9][0-9]{0,8}", name) for name in names):
        return None
    return {name: Category(int(name), name, True) for name in sorted(names, key=int)}


def read_voc(layout: Layout, options: ReadOptions) -> RawDataset:
    """Read the XML files of `layout`. Corners stay as written; see `loader_shift`."""
    reader = _VocReader(options)
    label_files = reader.add_layout(layout)
    for list_path in layout.config_paths:
        image_ids = {*reader.rows.image_stems, *(remove_suffix(file.name) for file in label_files)}
        reader.rows.source_info.file_flags |= find_split_list_flags(list_path, image_ids)
    reader.resolve_stated_names()
    reader.flag_image_names()
    return reader.build_raw_dataset(_build_numeric_categories(reader.rows.labels))
