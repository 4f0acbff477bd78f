"""Recognizing label formats that are not read, so that the error names the conversion to use.

The patterns are tried only after a source has failed to read as a supported format.
"""

import re
from pathlib import Path
from typing import NamedTuple

_HEAD_BYTES = 1 << 16
_NUMBER = r"-?\d+(?:\.\d+)?"


class _UnsupportedFormat(NamedTuple):
    name: str
    patterns: tuple[str, ...]
    """Regular expressions that must all match the start of a file."""
    remedy: str


_FORMATS = (
    _UnsupportedFormat(
        "LabelMe JSON",
        (r"\A\s*\{", r'"(shapes|imageData)"\s*:', r'"(shape_type|imagePath)"\s*:'),
        "convert its directory to COCO with labelme2coco or globox",
    ),
    _UnsupportedFormat(
        "Label Studio JSON",
        (r"\A\s*[\[{]", r'"(rectangle|polygon)labels"\s*:', r'"original_width"\s*:'),
        "export the project from Label Studio as COCO",
    ),
    _UnsupportedFormat(
        "Create ML JSON",
        (r"\A\s*\[", r'"annotations?"\s*:', r'"coordinates"\s*:'),
        "export it again as COCO, Pascal VOC or YOLO",
    ),
    _UnsupportedFormat(
        "CVAT XML",
        (r"<annotations>", r"<(meta>|image\s|track\s)"),
        'export the task from CVAT as "COCO 1.0"',
    ),
    _UnsupportedFormat(
        "KITTI",
        (rf"\A\s*[A-Za-z][\w-]*( +{_NUMBER}){{14,15}} *\r?$",),
        "convert it to COCO with Datumaro",
    ),
    _UnsupportedFormat(
        "VisDrone",
        (r"\A\s*(-?\d+,){4}[01],\d+,[012],[012],?\r?$",),
        "convert it to YOLO with the script in Ultralytics' VisDrone.yaml",
    ),
    _UnsupportedFormat(
        "WIDER FACE",
        (r"\A\s*\S+\.jpg\r?\n\d+\r?\n(-?\d+ ){9}\d",),
        "convert it to COCO with Datumaro",
    ),
    _UnsupportedFormat(
        "Keras YOLO (keras-yolo3)",
        (rf"^[^\s,]+( ({_NUMBER},){{4}}\d+)+ *\r?$",),
        "export it as COCO or YOLO, or write one CSV row per box: path,x1,y1,x2,y2,class",
    ),
    _UnsupportedFormat(
        "DOTA",
        (rf"^({_NUMBER} ){{8}}[A-Za-z][\w-]*( [012])? *\r?$",),
        "its boxes are rotated, so convert them to axis-aligned boxes in COCO",
    ),
)


def describe_unsupported_content(content: bytes) -> str | None:
    """Return an error message that names the format of `content`, or None if it is unknown."""
    head = content[:_HEAD_BYTES].decode("utf-8-sig", errors="replace")
    for name, patterns, remedy in _FORMATS:
        if all(re.search(pattern, head, re.MULTILINE) for pattern in patterns):
            return f"is in {name} format, which is not supported; {remedy}"
    return None


def describe_unsupported_file(path: Path) -> str | None:
    """Return `describe_unsupported_content` of the file at `path`, or None if it is unreadable."""
    try:
        with path.open("rb") as file:
            return describe_unsupported_content(file.read(_HEAD_BYTES))
    except OSError:
        return None
