"""Harmless and destructive edits of a COCO dict, for tests and for tools/measure_changes.py.

Each edit takes the dict, which it modifies in place, and a NumPy random generator.
"""

from collections import defaultdict

import numpy as np

MIN_CLASS_IMAGES = 3
"""The changes test treats an edit of fewer images as a correction."""


def sample_items(items, fraction, rng):
    return [items[index] for index in rng.permutation(len(items))[: int(fraction * len(items))]]


def map_boxes(data, function):
    """Replace each box with `function(x, y, w, h, image_width, image_height)`."""
    sizes = {image["id"]: (image["width"], image["height"]) for image in data["images"]}
    for annotation in data["annotations"]:
        box = function(*annotation["bbox"], *sizes[annotation["image_id"]])
        annotation["bbox"] = [float(value) for value in box]


def remove_boxes(data, removed):
    removed_ids = set(map(id, removed))
    data["annotations"] = [a for a in data["annotations"] if id(a) not in removed_ids]


def select_boxes(data, images):
    image_ids = {image["id"] for image in images}
    return [a for a in data["annotations"] if a["image_id"] in image_ids]


def sample_classes(data, count, rng):
    """Return the ids of `count` random classes, among those in MIN_CLASS_IMAGES or more images."""
    image_ids = defaultdict(set)
    for annotation in data["annotations"]:
        if not annotation.get("iscrowd"):
            image_ids[annotation["category_id"]].add(annotation["image_id"])
    ids = [key for key, value in image_ids.items() if len(value) >= MIN_CLASS_IMAGES]
    if len(ids) < count:
        raise LookupError(f"expected {count} classes, got {len(ids)}")
    return rng.choice(ids, count, replace=False).tolist()


def add_image_copies(data, images):
    """Add a copy of each of `images`, with slightly different boxes, as a stand-in for new data."""
    image_offset, box_offset = (
        1 + max(entry["id"] for entry in data[key]) for key in ("images", "annotations")
    )
    for annotation in select_boxes(data, images):
        ids = {
            "id": annotation["id"] + box_offset,
            "image_id": annotation["image_id"] + image_offset,
        }
        box = np.multiply(annotation["bbox"], 0.999).tolist()
        data["annotations"].append(annotation | ids | {"bbox": box})
    for image in images:
        image_id = image["id"] + image_offset
        data["images"].append(image | {"id": image_id, "file_name": f"new-{image_id}.jpg"})


def replace_images(data, fraction, rng):
    images = sample_items(data["images"], fraction, rng)
    add_image_copies(data, images)
    remove_boxes(data, select_boxes(data, images))
    removed_ids = {image["id"] for image in images}
    data["images"] = [image for image in data["images"] if image["id"] not in removed_ids]


def rename_class(data, rng):
    (category_id,) = sample_classes(data, 1, rng)
    for category in data["categories"]:
        if category["id"] == category_id:
            category["name"] = f"renamed {category['name']}"


def prefix_file_names(data, rng):
    for image in data["images"]:
        image["file_name"] = f"data/{image['file_name']}"


def replace_file_names(data, rng):
    for image in data["images"]:
        image["file_name"] = f"{rng.bytes(8).hex()}.jpg"


def round_boxes(data, rng):
    map_boxes(
        data,
        lambda x, y, w, h, *_: np.round(
            [x, y, max(w, 1), max(h, 1)] if w * h > 0 else [x, y, w, h]
        ),
    )


def rescale_images(data, rng):
    factor = rng.choice([0.5, 0.75, 1.5, 2])
    map_boxes(data, lambda *values: np.round(np.multiply(values[:4], factor), 2))
    for image in data["images"]:
        image["width"], image["height"] = (round(image[k] * factor) for k in ("width", "height"))


def jitter_boxes(data, rng):
    """Move each edge of each box by a normal offset whose σ is 5% of the box's side."""

    def jitter(x, y, w, h, *_):
        left, top, right, bottom = rng.normal(0, 0.05, 4) * [w, h, w, h]
        return x + left, y + top, w + right - left, h + bottom - top

    map_boxes(data, jitter)


def place_boxes_randomly(data, rng):
    map_boxes(
        data,
        lambda x, y, w, h, width, height: (*(rng.random(2) * [width - w, height - h]), w, h),
    )


def correct_boxes(data, boxes, rng):
    """Move, relabel or delete each of `boxes`, with equal probability."""
    class_ids = sorted({annotation["category_id"] for annotation in data["annotations"]})
    actions = rng.integers(3, size=len(boxes))
    moved, relabelled, removed = (
        [boxes[i] for i in np.flatnonzero(actions == n)] for n in range(3)
    )
    place_boxes_randomly(data | {"annotations": moved}, rng)
    for annotation in relabelled:
        annotation["category_id"] = int(rng.choice(class_ids))
    remove_boxes(data, removed)


def swap_classes(data, rng):
    first, second = sample_classes(data, 2, rng)
    for annotation in data["annotations"]:
        class_id = annotation["category_id"]
        annotation["category_id"] = {first: second, second: first}.get(class_id, class_id)


def swap_class_ids(data, rng):
    """Exchange the ids and list positions of two classes, while each box keeps its class name."""
    ids = sample_classes(data, 2, rng)
    first, second = (category for category in data["categories"] if category["id"] in ids)
    first["name"], second["name"] = second["name"], first["name"]
    for annotation in data["annotations"]:
        if annotation["category_id"] in ids:
            annotation["category_id"] = sum(ids) - annotation["category_id"]


def shift_file_names(data, rng):
    names = [image["file_name"] for image in data["images"]]
    for image, name in zip(data["images"], [*names[1:], names[0]], strict=True):
        image["file_name"] = name


def empty_half_and_add_images(data, rng):
    images = sample_items(data["images"], 0.5, rng)
    add_image_copies(data, images)
    remove_boxes(data, select_boxes(data, images))


def misplace_one_class(data, rng):
    (class_id,) = sample_classes(data, 1, rng)
    boxes = [a for a in data["annotations"] if a["category_id"] == class_id]
    place_boxes_randomly(data | {"annotations": boxes}, rng)


HARMLESS_EDITS = {
    "A class renamed": rename_class,
    "A directory added to the file names": prefix_file_names,
    "Every file renamed": replace_file_names,
    "Boxes rounded to pixels": round_boxes,
    "Images and boxes rescaled": rescale_images,
    "Every box jittered": jitter_boxes,
    "A tenth of the images replaced": lambda data, rng: replace_images(data, 0.1, rng),
    "5% of the boxes corrected": lambda data, rng: correct_boxes(
        data, sample_items(data["annotations"], 0.05, rng), rng
    ),
    "5% of the images labelled anew": lambda data, rng: correct_boxes(
        data, select_boxes(data, sample_items(data["images"], 0.05, rng)), rng
    ),
}
DESTRUCTIVE_EDITS = {
    "Every box mirrored left to right": (
        lambda data, _: map_boxes(data, lambda x, y, w, h, width, _: (width - x - w, y, w, h)),
        "mirrored left to right",
    ),
    "Every box mirrored top to bottom": (
        lambda data, _: map_boxes(data, lambda x, y, w, h, _, height: (x, height - y - h, w, h)),
        "mirrored top to bottom",
    ),
    "Every box placed at random": (place_boxes_randomly, "moved or resized"),
    "One class placed at random": (misplace_one_class, "moved or resized"),
    "Two classes swapped": (swap_classes, "swapped"),
    "Two classes' ids exchanged": (swap_class_ids, "another training label"),
    "File names shifted by one": (shift_file_names, "moved to another image"),
    "Half the images emptied, and as many added": (empty_half_and_add_images, " removed"),
    "Every image replaced": (lambda data, rng: replace_images(data, 1, rng), "removed or replaced"),
}
"""Each edit, with the text by which the failure must name it."""
