"""The valid dataset of `mutations.py` as VOC and as CSV, and seeded mutations of each.

`label_outcome.py` runs the frameworks' data loaders and converters on these, and the tests compare
`check` with the outcomes. Each mutation has one irregularity, in one entry or in all of them.
"""

import io
import random
import re
from dataclasses import dataclass, field, replace
from functools import cache, partial
from itertools import product

from mutations import CLASS_NAMES, EXIF_ORIENTATION, HEIGHT, ROTATE_90, WIDTH, make_valid_dataset
from PIL import Image

CORNER_TAGS = ("xmin", "ymin", "xmax", "ymax")
VOC_ROOT = "VOC2007"
SPLIT_LIST = f"{VOC_ROOT}/ImageSets/Main/train.txt"
LABEL_MAP = "label_map.pbtxt"
SOURCE_BY_FORMAT = {"voc": VOC_ROOT, "csv": "labels.csv"}


@dataclass
class LabelMutation:
    label_format: str
    boxes: list[tuple]
    """The intended (image stem, class name, xmin, ymin, xmax, ymax) of each box."""
    files: dict = field(default_factory=dict)
    """The text or bytes of each file, by relative path."""
    excludes_boxes: bool = False
    """The labels ask for boxes to be excluded, so their loss is no error."""

    @property
    def class_names(self):
        return tuple(dict.fromkeys(box[1] for box in self.boxes))

    def write(self, directory):
        """Write the files to `directory`, and return the path of the labels."""
        for name, content in self.files.items():
            (directory / name).parent.mkdir(parents=True, exist_ok=True)
            (directory / name).write_bytes(content.encode() if type(content) is str else content)
        return directory / SOURCE_BY_FORMAT[self.label_format]

    def edit_file(self, name, edit):
        """Return a copy in which the content of the file `name` is replaced by `edit(content)`."""
        return replace(self, files=self.files | {name: edit(self.files[name])})

    def rename_file(self, name, new_name):
        """Return a copy with the file `name` renamed, or deleted if `new_name` is None."""
        files = {new_name if key == name else key: value for key, value in self.files.items()}
        return replace(self, files={key: value for key, value in files.items() if key})


@cache
def encode_image(image_format="JPEG", size=(WIDTH, HEIGHT), is_rotated=False):
    options, buffer, image = {}, io.BytesIO(), Image.new("RGB", size)
    if is_rotated:
        options["exif"] = Image.Exif()
        options["exif"][EXIF_ORIENTATION] = ROTATE_90
    if image_format == "MPO":
        options |= {"save_all": True, "append_images": [image]}
    image.save(buffer, image_format, **options)
    return buffer.getvalue()


def _get_valid_boxes():
    return [
        (f"i{entry['image_id']}", CLASS_NAMES[entry["category_id"] - 1], x, y, x + w, y + h)
        for entry in make_valid_dataset()["annotations"]
        for x, y, w, h in [map(int, entry["bbox"])]
    ]


def _format_xml(stem, boxes):
    objects = "".join(
        f"<object><name>{name}</name><pose>Unspecified</pose><truncated>0</truncated>"
        "<difficult>0</difficult><bndbox>"
        + "".join(f"<{tag}>{value}</{tag}>" for tag, value in zip(CORNER_TAGS, box, strict=True))
        + "</bndbox></object>\n"
        for box_stem, name, *box in boxes
        if box_stem == stem
    )
    return (
        f"<annotation><folder>{VOC_ROOT}</folder><filename>{stem}.jpg</filename>\n<size><width>"
        f"{WIDTH}</width><height>{HEIGHT}</height></size>\n{objects}</annotation>\n"
    )


def _format_label_map(names, ids=(1, 2, 3, 4), key="name"):
    return "".join(f"item {{ id: {i} {key}: '{n}' }}\n" for i, n in zip(ids, names, strict=False))


def _get_xml_path(stem):
    return f"{VOC_ROOT}/Annotations/{stem}.xml"


def _get_image_path(label_format, stem):
    return f"{VOC_ROOT}/JPEGImages/{stem}.jpg" if label_format == "voc" else f"images/{stem}.jpg"


def build_labels(label_format, boxes=None, background_stems=()):
    """Return valid labels for `boxes`, with their images and TensorFlow's label map."""
    labels = LabelMutation(label_format, boxes or _get_valid_boxes())
    stems = [*dict.fromkeys(box[0] for box in labels.boxes), *background_stems]
    files = {_get_image_path(label_format, stem): encode_image() for stem in stems}
    files[LABEL_MAP] = _format_label_map(labels.class_names)
    if label_format == "voc":
        files |= {_get_xml_path(stem): _format_xml(stem, labels.boxes) for stem in stems}
        files[SPLIT_LIST] = "".join(f"{stem}\n" for stem in stems)
    else:
        rows = [(f"{stem}.jpg", WIDTH, HEIGHT, *values) for stem, *values in labels.boxes]
        rows += [(f"{stem}.jpg", WIDTH, HEIGHT, *[""] * 5) for stem in background_stems]
        header = ("filename", "width", "height", "class", *CORNER_TAGS)
        files["labels.csv"] = "".join(",".join(map(str, row)) + "\n" for row in (header, *rows))
    return replace(labels, files=files)


def _generate_common_mutations(label_format):
    """Yield the mutations of boxes, class names, images and the label map."""
    valid, build = build_labels(label_format), partial(build_labels, label_format)
    yield "valid", valid
    for name, corners in {
        "xmin 0": (0, 10, 30, 40),
        "at the far edges": (60, 30, WIDTH, HEIGHT),
        "4% past the right edge": (60, 10, 100, 40),
        "16% past the right edge": (60, 10, 111, 40),
        "16% past the left edge": (-15, 10, 30, 40),
        "16% past the bottom edge": (10, 30, 40, 74),
        "fractional corners": (10.5, 10.25, 40.5, 40.75),
        "no width": (10, 10, 10, 40),
        "reversed corners": (40, 40, 10, 10),
        "outside": (110, 10, 130, 40),
    }.items():
        boxes = list(valid.boxes)
        index = random.Random(name).randrange(len(boxes))
        boxes[index] = (*boxes[index][:2], *corners)
        yield f"box {name}", build(boxes)
    for name, rename in {
        "numbers": lambda text: str(len(text)),
        "with spaces": lambda text: f"big {text}",
        "not ASCII": lambda text: f"é{text}",
        "null": lambda text: text.replace("nut", "null"),
    }.items():
        yield f"classes {name}", build([(s, rename(n), *box) for s, n, *box in valid.boxes])
    yield "image name with a space", build([(f"a {stem}", *rest) for stem, *rest in valid.boxes])
    yield "background image", build(background_stems=["i0"])

    image_path = _get_image_path(label_format, "i12")
    for name, content in {
        "empty": b"",
        "truncated": encode_image()[:-60],
        "padded": encode_image() + b"\0",
        "doubled": encode_image(size=(2 * WIDTH, 2 * HEIGHT)),
        "upright by EXIF": encode_image(size=(HEIGHT, WIDTH), is_rotated=True),
        "rotated by EXIF": encode_image(is_rotated=True),
        **{f"{f} named .jpg": encode_image(f) for f in ("PNG", "BMP", "MPO", "WEBP", "TIFF")},
    }.items():
        yield f"image {name}", replace(valid, files=valid.files | {image_path: content})
    yield "image missing", valid.rename_file(image_path, None)

    for name, text in {
        "reversed": _format_label_map(CLASS_NAMES[::-1]),
        "misspelled": _format_label_map(("nut", "bolts", "washer")),
        "lacks a class": _format_label_map(CLASS_NAMES[:2]),
        "unused item": _format_label_map((*CLASS_NAMES, "screw")),
        "id over num_classes": _format_label_map(CLASS_NAMES, (1, 2, 4)),
        "id 0": _format_label_map(CLASS_NAMES, (0, 1, 2)),
        "background item": _format_label_map(("background", *CLASS_NAMES), (0, 1, 2, 3)),
        "octal escapes": _format_label_map(("n\\165t", "bolt", "washer")),
    }.items():
        yield f"label map {name}", replace(valid, files=valid.files | {LABEL_MAP: text})


def _set_tag(tag, template):
    """Return a pattern and a replacement for `tag`. A `template` of None deletes the element."""
    return f"<{tag}>(.*?)</{tag}>", "" if template is None else f"<{tag}>{template}</{tag}>"


_TEXT_VARIANTS = {"absent": None, "empty": "", "padded": r" \1 "}
_NUMBER_VARIANTS = _TEXT_VARIANTS | {"decimal": r"\1.0", "decimal comma": r"\1,0", "word": "no"}
_TAG_VARIANTS = {
    "folder": {"absent": None, "empty": ""},
    "filename": _TEXT_VARIANTS | {"stale": r"old_\1", "with a directory": r"C:/data/\1"},
    "size": {"absent": None},
    "width": _NUMBER_VARIANTS | {"zero": "0"},
    "name": _TEXT_VARIANTS,
    "pose": _TEXT_VARIANTS,
    "truncated": _NUMBER_VARIANTS | {"set": "1"},
    "difficult": _NUMBER_VARIANTS | {"set": "1"},
    "bndbox": {"absent": None},
    "xmin": _NUMBER_VARIANTS,
}
_XML_EDITS = {
    **{
        f"<{tag}> {name}": _set_tag(tag, template)
        for tag, variants in _TAG_VARIANTS.items()
        for name, template in variants.items()
    },
    **{
        f"<{tag}> capitalized": (f"(?s)<{tag}>(.*?)</{tag}>", rf"<{tag.title()}>\1</{tag.title()}>")
        for tag in ("annotation", "width", "object", "xmin")
    },
    "declaration": ("^", '<?xml version="1.0"?>\n'),
    "declaration with an encoding": ("^", '<?xml version="1.0" encoding="utf-8"?>\n'),
    "byte-order mark": ("^", "\ufeff"),
    "comment": ("<bndbox>", "<!-- checked --><bndbox>"),
    "part": ("</object>", "<part><name>head</name></part></object>"),
    "unclosed": ("</annotation>", ""),
}
_BACKGROUND_EDITS = ("<size> absent", "<width> zero", "<width> decimal", "<filename> stale")
_LIST_EDITS = {
    "CRLF": ("\n", "\r\n"),
    "no final newline": ("\n$", ""),
    "blank line": ("\n$", "\n\n"),
    "padded ids": ("\n", " \n"),
    "second column": ("\n", " 1\n"),
    "suffixes": ("\n", ".jpg\n"),
    "byte-order mark": ("^", "\ufeff"),
    "unknown id": ("^", "i99\n"),
}


def _generate_voc_mutations():
    valid = build_labels("voc")
    xml_paths = [name for name in valid.files if name.endswith(".xml")]
    for (name, edit), extent in product(_XML_EDITS.items(), ("one", "all")):
        mutation = replace(valid, excludes_boxes=name == "<difficult> set")
        for path in [random.Random(name).choice(xml_paths)] if extent == "one" else xml_paths:
            mutation = mutation.edit_file(path, partial(re.sub, *edit, count=extent == "one"))
        yield f"{name}, {extent}", mutation
    with_background = build_labels("voc", background_stems=["i0"])
    for name in _BACKGROUND_EDITS:
        edit = partial(re.sub, *_XML_EDITS[name])
        yield f"background with {name}", with_background.edit_file(_get_xml_path("i0"), edit)
    for name, edit in _LIST_EDITS.items():
        yield f"split list {name}", valid.edit_file(SPLIT_LIST, partial(re.sub, *edit))
    yield "UTF-16", valid.edit_file(xml_paths[0], lambda text: text.encode("utf-16"))
    yield "class capitalized", valid.edit_file(xml_paths[0], partial(re.sub, "bolt", "Bolt"))
    for prefix, labels, stem in (("image", valid, "i12"), ("background", with_background, "i0")):
        for name in (f"{stem}.png", f"{stem}.jpeg", f"{stem}.JPG", "other.jpg"):
            path = _get_image_path("voc", stem)
            mutation = labels.rename_file(path, path.replace(f"{stem}.jpg", name))
            edit = partial(re.sub, f"{stem}.jpg", name)
            yield f"{prefix} named {name}", mutation.edit_file(_get_xml_path(stem), edit)


_CSV_EDITS = {
    "CRLF": ("\n", "\r\n"),
    "byte-order mark": ("^", "\ufeff"),
    "blank lines": ("\n", "\n\n"),
    "quoted cells": ("([^,\n]+)", r'"\1"'),
    "semicolons": (",", ";"),
    "tabs": (",", "\t"),
    "space after each comma": (",", ", "),
    "title line": ("^", "labels\n"),
    "header capitalized": ("class", "Class"),
    "header repeated": ("(?s)^(.*?\n)(.*)", r"\1\2\1"),
    "further column": ("\n", ",x\n"),
    "class padded": ("(i12.*),bolt", r"\1,bolt "),
    "class capitalized": ("(i12.*),bolt", r"\1,Bolt"),
    "class empty": ("(i12.*),bolt", r"\1,"),
    "file name padded": ("i12.jpg", "i12.jpg "),
    "sizes zero": (f",{WIDTH},{HEIGHT},", ",0,0,"),
    "sizes decimal": (f",{WIDTH},", f",{WIDTH}.0,"),
    "corner padded": (r"bolt,(\d+)", r"bolt, \1"),
    "corner decimal comma": (r"bolt,(\d+)", r'bolt,"\1,0"'),
    "corner empty": (r"(i12.*bolt),\d+", r"\1,"),
    "corner word": (r"(i12.*bolt),\d+", r"\1,no"),
    "row too long": ("(i12.*bolt.*)", r"\1,7"),
}


def _generate_csv_mutations():
    valid = build_labels("csv")
    for name, edit in _CSV_EDITS.items():
        yield name, valid.edit_file("labels.csv", partial(re.sub, *edit))
    yield "UTF-16", valid.edit_file("labels.csv", lambda text: text.encode("utf-16"))


@cache
def generate_label_mutations():
    """Return every mutation by name. A name starts with its label format."""
    return {
        f"{label_format}: {name}": mutation
        for label_format, generate in (
            ("voc", _generate_voc_mutations),
            ("csv", _generate_csv_mutations),
        )
        for name, mutation in (*_generate_common_mutations(label_format), *generate())
    }


def write_pipeline_config(directory, base_path, is_padded):
    """Write the TensorFlow config at `base_path` for three classes, and return its path."""
    text = re.sub(r"num_classes: \d+", "num_classes: 3", base_path.read_text())
    if is_padded:
        text = text.replace("_resizer {}", "_resizer { pad_to_max_dimension: true }")
    reader = f"train_input_reader {{ label_map_path: '{directory / LABEL_MAP}' }}\n"
    (path := directory / "pipeline.config").write_text(text + reader)
    return path
