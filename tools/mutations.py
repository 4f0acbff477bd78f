"""A small valid COCO dataset, and seeded mutations that corrupt it or vary its representation.

`loader_outcome.py` runs the frameworks' data loaders on the mutations, and the tests compare
`check` with the outcomes. Each mutation has one irregularity, in one entry or in all. Mutation
names are random seeds and keys of the stored outcomes, so they must not change.
"""

import copy
import json
import math
import random
from dataclasses import dataclass
from functools import cache
from itertools import product

import numpy as np
from PIL import Image
from pycocotools import mask

WIDTH, HEIGHT = 96, 64
CLASS_NAMES = ("nut", "bolt", "washer")
EXIF_ORIENTATION, ROTATE_90 = 274, 6
ABSENT = object()


@dataclass
class Mutation:
    data: dict
    excludes_boxes: bool = False
    """True if the file or the config excludes boxes on purpose, so dropping them is no error."""
    encoding: str = "utf-8"
    image_state: str = "valid"
    """The defect of the first image file, or "valid"."""
    classes: tuple | str | None = None
    """MMDetection's `metainfo.classes`; by default, each name in the file once."""
    class_count: int | None = None
    """The head's number of foreground classes. None means that every label fits."""

    def write(self, directory):
        """Write the annotations and blank images to `directory`; return the annotation path."""
        for image_index, image in enumerate(make_valid_dataset()["images"]):
            _save_image(
                directory / image["file_name"], "valid" if image_index else self.image_state
            )
        return self.write_annotations(directory)

    def write_annotations(self, directory):
        path = directory / "annotations.json"
        path.write_text(json.dumps(self.data), self.encoding)
        return path


def _save_image(path, state):
    size = {"doubled": (2 * WIDTH, 2 * HEIGHT), "upright by EXIF": (HEIGHT, WIDTH)}.get(state)
    exif = Image.Exif()
    if "EXIF" in state:
        exif[EXIF_ORIENTATION] = ROTATE_90
    Image.new("RGB", size or (WIDTH, HEIGHT)).save(path, exif=exif)
    if state == "missing":
        path.unlink()
    elif state in ("empty", "cut off", "padded"):
        content = path.read_bytes()
        path.write_bytes({"empty": b"", "cut off": content[:-60], "padded": content + b"\0"}[state])


def make_valid_dataset():
    """Return a valid COCO dict: four images, each with one box of each class."""
    rng, annotations = random.Random(0), []
    images = [
        {"id": entry_id, "file_name": f"{entry_id}.jpg", "width": WIDTH, "height": HEIGHT}
        for entry_id in range(11, 15)
    ]
    categories = [
        {"id": entry_id, "name": name} for entry_id, name in enumerate(CLASS_NAMES, start=1)
    ]
    for entry_id, (image, category) in enumerate(product(images, categories), start=1):
        x, y, w, h = (
            float(rng.randint(*bounds)) for bounds in ((2, 60), (2, 30), (12, 30), (12, 30))
        )
        annotations.append(
            {
                "id": entry_id,
                "image_id": image["id"],
                "category_id": category["id"],
                "bbox": [x, y, w, h],
                "area": w * h,
                "iscrowd": 0,
                "segmentation": [[x, y, x + w, y, x + w, y + h, x, y + h]],
            }
        )
    return {"images": images, "annotations": annotations, "categories": categories}


def _make_rle(_, size=(HEIGHT, WIDTH)):
    return {"size": list(size), "counts": [100, 500, math.prod(size) - 600]}


def _make_compressed_rle(_):
    encoded = mask.frPyObjects(_make_rle(None), HEIGHT, WIDTH)
    return encoded | {"counts": encoded["counts"].decode()}


MISSING_VARIANTS = {"absent": ABSENT, "null": None}
NUMBER_VARIANTS = MISSING_VARIANTS | {"text": str, "float": float, "list": lambda value: [value]}
FLAG_VARIANTS = NUMBER_VARIANTS | {"false": False, "blank": ""}
BBOX_VARIANTS = MISSING_VARIANTS | {
    "empty": [],
    "text": str,
    "text numbers": lambda box: list(map(str, box)),
    "integers": lambda box: list(map(int, box)),
    "nested": lambda box: [box],
    "object": lambda box: dict(zip("xywh", box, strict=True)),
    "three": lambda box: box[:3],
    "five": lambda box: [*box, 0.0],
    "null x": lambda box: [None, *box[1:]],
    "NaN": lambda box: [math.nan, *box[1:]],
    "infinite": lambda box: [*box[:3], math.inf],
    "no width": lambda box: [*box[:2], 0.0, box[3]],
    "far corner": lambda box: [box[0] + box[2], box[1] + box[3], -box[2], -box[3]],
    "outside": lambda box: [box[0] + WIDTH, *box[1:]],
}
SEGMENTATION_VARIANTS = MISSING_VARIANTS | {
    "empty": [],
    "blank": "",
    "text": str,
    "number": 1,
    "flat": lambda polygons: polygons[0],
    "points": lambda polygons: [np.reshape(polygons, (-1, 2)).tolist()],
    "nested": lambda polygons: [polygons],
    "hollow": [[]],
    "two points": lambda polygons: [polygons[0][:4]],
    "odd count": lambda polygons: [polygons[0][:7]],
    "short first part": lambda polygons: [polygons[0][:4], *polygons],
    "short last part": lambda polygons: [*polygons, polygons[0][:4]],
    "text numbers": lambda polygons: [list(map(str, polygons[0]))],
    "runs": _make_rle,
    "packed runs": _make_compressed_rle,
    "runs of another size": lambda _: _make_rle(None, (WIDTH, HEIGHT + 1)),
    "no counts": {"size": [HEIGHT, WIDTH]},
    "no size": lambda _: {"counts": _make_rle(None)["counts"]},
}
KEYPOINT_VARIANTS = {
    "null": None,
    "empty": [],
    "unseen": [0, 0, 0],
    "seen": [9, 9, 2] * 4,
    "text": "none",
}
FIELD_VARIANTS = {
    "annotations": {
        "id": NUMBER_VARIANTS | {"zero": 0, "repeated": 12},
        "image_id": NUMBER_VARIANTS | {"unknown": 99},
        "category_id": NUMBER_VARIANTS | {"unknown": 7},
        "bbox": BBOX_VARIANTS,
        "area": NUMBER_VARIANTS | {"zero": 0, "NaN": math.nan},
        "iscrowd": FLAG_VARIANTS | {"set": 1, "set as text": "1", "set as true": True},
        "ignore": {"zero": 0, "null": None, "false": False, "text": "0", "blank": "", "set": 1},
        "segmentation": SEGMENTATION_VARIANTS,
        "keypoints": KEYPOINT_VARIANTS,
        "attributes": {"null": None, "list": ["red"], "rotated": {"rotation": 30.0}},
    },
    "images": {
        "id": NUMBER_VARIANTS,
        "file_name": MISSING_VARIANTS | {"number": 5, "list": NUMBER_VARIANTS["list"]},
    }
    | dict.fromkeys(("width", "height"), NUMBER_VARIANTS | {"zero": 0}),
    "categories": {
        "id": NUMBER_VARIANTS,
        "name": MISSING_VARIANTS | {"number": lambda name: len(name)},
    },
}


def _apply_variant(entries, key, variant):
    for entry in entries:
        if variant is ABSENT:
            del entry[key]
        else:
            entry[key] = variant(entry.get(key)) if callable(variant) else copy.deepcopy(variant)


def _generate_field_mutations():
    """Yield each variant of each field, applied to one entry and to all entries."""
    for table, keys in FIELD_VARIANTS.items():
        for key, variants in keys.items():
            for (label, variant), scope in product(variants.items(), ("one", "all")):
                name, data = f"{table}.{key} {label}, {scope}", make_valid_dataset()
                # Exclude the last entry: the "repeated" variant duplicates its id.
                single_entry = [random.Random(name).choice(data[table][:-1])]
                _apply_variant(single_entry if scope == "one" else data[table], key, variant)
                yield name, Mutation(data, excludes_boxes=label.startswith("set"))


def _generate_id_mutations():
    """Yield mutations that rewrite ids consistently in their table and in the annotations."""
    variants = {
        "text": str,
        "words": lambda entry_id: f"item-{entry_id}",
        "float": float,
        "mixed": lambda entry_id: str(entry_id) if entry_id % 2 else entry_id,
        "from zero": lambda entry_id: entry_id % 10 - 1,
        "negative": lambda entry_id: -entry_id,
        "sparse": lambda entry_id: 7 * entry_id,
    }
    for (table, key), (label, variant) in product(
        (("images", "image_id"), ("categories", "category_id")), variants.items()
    ):
        data = make_valid_dataset()
        _apply_variant(data[table], "id", variant)
        _apply_variant(data["annotations"], key, variant)
        yield f"{table} and {key} {label}", Mutation(data)


def _generate_entry_mutations():
    for table, entries in make_valid_dataset().items():
        yield f"{table} null entry", Mutation(make_valid_dataset() | {table: [None, *entries]})
        yield f"{table} reversed", Mutation(make_valid_dataset() | {table: entries[::-1]})
        yield (
            f"{table} repeated entry",
            Mutation(make_valid_dataset() | {table: [*entries, entries[0]]}),
        )
    for table, (label, variant) in product(
        ("images", "categories"), (MISSING_VARIANTS | {"empty": []}).items()
    ):
        _apply_variant([data := make_valid_dataset()], table, variant)
        yield f"{table} {label}", Mutation(data)
    for label, variant in (MISSING_VARIANTS | {"runs": _make_rle}).items():
        data = make_valid_dataset()
        data["annotations"][1]["iscrowd"] = 1
        _apply_variant(data["annotations"][1:2], "segmentation", variant)
        yield f"crowd with segmentation {label}", Mutation(data, excludes_boxes=True)


def _generate_label_mutations():
    def prepend_categories(*extra, **settings):
        data = make_valid_dataset()
        data["categories"][:0] = [{"id": entry_id, "name": name} for entry_id, name in extra]
        return Mutation(data, **settings)

    yield "exact class count", Mutation(make_valid_dataset(), class_count=3)
    yield "one class too few", Mutation(make_valid_dataset(), class_count=2)
    yield "spare classes", Mutation(make_valid_dataset(), class_count=80)
    yield "parent category", prepend_categories((0, "parts"))
    yield "parent category, uncounted", prepend_categories((0, "parts"), class_count=3)
    yield (
        "parent category, unlisted",
        prepend_categories((0, "parts"), classes=CLASS_NAMES, class_count=3),
    )
    yield "parent namesake, uncounted", prepend_categories((0, "nut"), class_count=3)
    yield "repeated category, uncounted", prepend_categories((1, "nut"), class_count=3)
    yield "class typo", Mutation(make_valid_dataset(), classes=("nut", "Bolt", "washer"))
    yield (
        "class subset",
        Mutation(make_valid_dataset(), classes=("nut", "washer"), excludes_boxes=True),
    )
    yield "class order", Mutation(make_valid_dataset(), classes=CLASS_NAMES[::-1])
    yield "classes as text", Mutation(make_valid_dataset(), classes="washer")
    split_dataset = make_valid_dataset()
    split_dataset["categories"].append({"id": 4, "name": "nut"})
    split_dataset["annotations"][0]["category_id"] = 4
    yield "two categories, one name", Mutation(split_dataset)


def _generate_file_mutations():
    for encoding in ("utf-8-sig", "utf-16"):
        yield f"encoding {encoding}", Mutation(make_valid_dataset(), encoding=encoding)
    states = "missing,empty,cut off,padded,doubled,upright by EXIF,turned by EXIF"
    for state in states.split(","):
        yield f"image file {state}", Mutation(make_valid_dataset(), image_state=state)


@cache
def generate_mutations():
    """Return every mutation by name, starting with the unmodified dataset."""
    groups = (
        _generate_field_mutations(),
        _generate_id_mutations(),
        _generate_entry_mutations(),
        _generate_label_mutations(),
        _generate_file_mutations(),
    )
    return {"healthy": Mutation(make_valid_dataset())} | {
        name: mutation for group in groups for name, mutation in group
    }
