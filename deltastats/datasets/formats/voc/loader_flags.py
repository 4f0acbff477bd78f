"""Flags for valid VOC input that some framework's data loader or converter does not accept."""

from collections.abc import Iterator, Set
from xml.etree.ElementTree import Element

from deltastats.datasets.flags import RowFlag
from deltastats.datasets.formats.file_index import get_name, read_bytes
from deltastats.datasets.formats.voc.xml_file import CORNER_TAGS


def iter_object_flags(element: Element) -> Iterator[RowFlag]:
    """Yield the flags of an <object> whose tags are normalized and whose corners are numbers."""
    if (difficult := element.findtext("difficult")) is None:
        yield RowFlag.VOC_MISSING_DIFFICULT
    elif not difficult.strip().isdigit():
        yield RowFlag.VOC_INVALID_DIFFICULT
    if not element.findtext("truncated", "").strip().isdigit() or not element.findtext("pose"):
        yield RowFlag.VOC_MISSING_POSE_OR_TRUNCATED
    if (name := element.findtext("name", "")) != name.strip():
        yield RowFlag.VOC_PADDED_NAME
    texts = [box.findtext(tag, "") for box in element.findall("bndbox")[:1] for tag in CORNER_TAGS]
    if not "".join(texts).isdigit():
        if any("," in text for text in texts):
            yield RowFlag.VOC_NONSTANDARD_SYNTAX
        elif not all(text.strip().lstrip("+-").isdigit() for text in texts):
            yield RowFlag.VOC_FRACTIONAL_CORNER


def iter_image_name_flags(filename_text: str, stem: str, path: str | None) -> Iterator[RowFlag]:
    """Yield the flags for an image at `path` (None if not found) whose XML file has `stem`."""
    name = get_name(path) if path else None
    if name and name != f"{stem}.jpg":
        yield RowFlag.VOC_IMAGE_NOT_STEM_JPG
    if not filename_text or (name and name != filename_text):
        yield RowFlag.VOC_STALE_FILENAME


def _find_list_line_flag(line: str, image_ids: Set[str]) -> RowFlag | None:
    words = line.split()
    if not words:
        return RowFlag.VOC_LIST_BLANK_LINE
    if line in image_ids:
        return RowFlag.VOC_LIST_ID_WITH_SPACE if len(words) > 1 else None
    if words[0] not in image_ids:
        return RowFlag.VOC_LIST_NOT_AN_ID
    return RowFlag.VOC_LIST_SECOND_COLUMN if len(words) > 1 else RowFlag.VOC_LIST_PADDED_ID


def find_split_list_flags(path: str, image_ids: Set[str]) -> set[RowFlag]:
    """Return the flags of the split list at `path`, each line of which should be an image id."""
    lines = (line.decode(errors="replace") for line in read_bytes(path).splitlines())
    return {flag for line in lines if (flag := _find_list_line_flag(line, image_ids))}
