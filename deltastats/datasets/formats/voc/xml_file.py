"""Parse one VOC XML file, tolerating nonstandard tags and keeping line numbers."""

import re
from collections import Counter
from functools import lru_cache
from itertools import accumulate, repeat
from typing import NamedTuple
from xml.etree import ElementTree
from xml.etree.ElementTree import Element
from xml.parsers import expat

from deltastats.datasets.flags import RowFlag
from deltastats.datasets.formats.file_index import read_bytes
from deltastats.datasets.formats.row_accumulator import UNKNOWN_SIZE, parse_decimal

CORNER_TAGS = ("xmin", "ymin", "xmax", "ymax")
_LOADER_TAGS = ("size", "width", "height", "object", "name", "bndbox", *CORNER_TAGS)
_ENCODING_DECLARATION = re.compile(rb"<\?xml[^>]*encoding")


class InvalidXmlError(Exception):
    """The file as a whole cannot be used. The message completes a sentence about the file."""

    def __init__(self, reason: str, line_number: int = 1) -> None:
        super().__init__(reason)
        self.line_number = line_number


class VocFile(NamedTuple):
    filename_text: str
    """The text of <filename>, or "" if there is none."""
    size: tuple[float, float]
    objects: list[Element]
    """The root's own <object> children. A <part> has a name and a box too, but is no object."""
    locations: list[str]
    """For each object: "a.xml:14", or "a.xml:14#2" for the second object on that line."""
    flags: list[RowFlag]
    """The flags of the file as a whole."""

    @property
    def stated_name(self) -> str:
        """The last component of <filename>."""
        return self.filename_text.strip().replace("\\", "/").rpartition("/")[2]


def _parse_xml(path: str) -> tuple[Element, bytes]:
    """Return the root element and the file's content."""
    try:
        content = read_bytes(path)
        # Removing NUL bytes makes the ASCII in a UTF-16 file searchable too.
        if b"<!ENTITY" in content.replace(b"\0", b""):
            raise InvalidXmlError("declares XML entities, which are never expanded")
        return ElementTree.fromstring(content), content
    except OSError as error:
        raise InvalidXmlError(f"cannot be read ({error.strerror})") from None
    except ElementTree.ParseError as error:
        reason = f"is not valid XML ({expat.ErrorString(error.code)})"
        raise InvalidXmlError(reason, error.position[0]) from None
    except (ValueError, LookupError):
        raise InvalidXmlError("declares an unsupported encoding; save it as UTF-8") from None


@lru_cache(maxsize=256)
def _normalize_tag(tag: str) -> str:
    """Return `tag` in lower case and without a namespace."""
    return re.split("[}:]", tag)[-1].lower()


def normalize_tags(root: Element) -> bool:
    """Normalize all tags in place. Return True if a tag that data loaders read was changed."""
    changed = [element for element in root.iter() if element.tag != _normalize_tag(element.tag)]
    for element in changed:
        element.tag = _normalize_tag(element.tag)
    return any(element.tag in _LOADER_TAGS for element in changed)


def _find_object_lines(content: bytes, object_count: int) -> list[int]:
    """Return the line number of each object of the root, which ElementTree does not keep."""
    segments = content.split(b"<object")[:-1]
    if len(segments) == object_count and b"\n" in content:
        return list(accumulate(map(bytes.count, segments, repeat(b"\n")), initial=1))[1:]
    # Some objects are commented out, nested or in another case, so a parser is needed.
    parser, line_numbers = expat.ParserCreate(), []
    open_tags: list[str] = []

    def start_element(tag: str, _: object) -> None:
        if len(open_tags) == 1 and _normalize_tag(tag) == "object":
            line_numbers.append(parser.CurrentLineNumber)
        open_tags.append(tag)

    parser.StartElementHandler = start_element
    parser.EndElementHandler = lambda _: open_tags.pop()
    parser.Parse(content, True)
    return line_numbers


def _format_locations(file_name: str, line_numbers: list[int]) -> list[str]:
    if len(set(line_numbers)) == len(line_numbers):
        return [f"{file_name}:{line}" for line in line_numbers]
    counts: Counter[int] = Counter()
    locations = []
    for line in line_numbers:
        counts[line] += 1
        locations.append(f"{file_name}:{line}" + (f"#{counts[line]}" if counts[line] > 1 else ""))
    return locations


def _parse_size(root: Element) -> tuple[tuple[float, float], RowFlag | None]:
    """Return the stated width and height, and a flag unless both are positive integers."""
    if (element := root.find("size")) is None:
        return UNKNOWN_SIZE, RowFlag.VOC_MISSING_SIZE
    width, height = element.findtext("width", "").strip(), element.findtext("height", "").strip()
    try:
        size = parse_decimal(width), parse_decimal(height)
    except ValueError:
        return UNKNOWN_SIZE, RowFlag.VOC_INVALID_SIZE
    if not (width.isdigit() and height.isdigit()):
        return size, RowFlag.VOC_INVALID_SIZE
    return size, None if all(size) else RowFlag.VOC_ZERO_SIZE


def _is_utf8(content: bytes) -> bool:
    return content.isascii() or content.decode(errors="replace").encode() == content


def parse_voc_file(path: str, file_name: str) -> VocFile:
    """Parse the file at `path`, which reports call `file_name`. Raises InvalidXmlError."""
    root, content = _parse_xml(path)
    (size, size_flag), objects = _parse_size(root), root.findall("object")
    line_numbers = _find_object_lines(content, len(objects))
    flags = [] if _is_utf8(content) else [RowFlag.VOC_NOT_UTF8]
    if _ENCODING_DECLARATION.match(content):
        flags.append(RowFlag.VOC_ENCODING_DECLARATION)
    if root.tag != "annotation" or not root.findtext("folder"):
        flags.append(RowFlag.VOC_MISSING_FOLDER)
    # Normalizing tags is slow, so it is done only if something appears to be missing.
    other_tags = {child.tag for child in root} - {"object"}
    has_other_objects = "object" in map(_normalize_tag, other_tags)
    if size_flag or has_other_objects or not objects or len(line_numbers) != len(objects):
        flags += [RowFlag.VOC_NONSTANDARD_SYNTAX] if normalize_tags(root) else []
        (size, size_flag), objects = _parse_size(root), root.findall("object")
        line_numbers = _find_object_lines(content, len(objects))
        flags += [size_flag] if size_flag else []
        if size_flag is RowFlag.VOC_MISSING_SIZE and not objects and root.tag != "annotation":
            raise InvalidXmlError(f"is not Pascal VOC XML (its root is <{root.tag[:40]}>)")
    locations = _format_locations(file_name, line_numbers)
    return VocFile(root.findtext("filename", ""), size, objects, locations, flags)
