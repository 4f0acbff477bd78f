"""Benchmark inputs, generated on first use. All except val2017 are synthetic."""

import json
import pickle
import shutil
import zipfile
from pathlib import Path

import numpy as np
from scipy.io import savemat

TRAIN_IMAGE_COUNT = 120_000


def _write_coco(path, images, category_count, polygon_points=0):
    """Stream a COCO file to `path`. `images` yields (width, height, xywh (N, 4), category ids)."""
    rng = np.random.default_rng(0)
    counts = rng.integers(3, 2 * polygon_points, 1000) if polygon_points else []
    polygons = [json.dumps([rng.uniform(0, 640, 2 * n).round(2).tolist()]) for n in counts] or [
        "[]"
    ]
    image_entries, annotation_id = [], 0
    with path.open("w") as file:
        file.write('{"annotations": [')
        for image_id, (width, height, boxes, labels) in enumerate(images):
            image_entries.append(
                {
                    "id": image_id,
                    "file_name": f"{image_id:012}.jpg",
                    "width": width,
                    "height": height,
                }
            )
            for box, label in zip(boxes.round(2).tolist(), labels, strict=True):
                polygon = polygons[annotation_id % len(polygons)]
                file.write(
                    f'{"," if annotation_id else ""}{{"segmentation":{polygon},'
                    f'"area":{box[2] * box[3]},"iscrowd":0,"image_id":{image_id},"bbox":{box},'
                    f'"category_id":{label},"id":{annotation_id}}}'
                )
                annotation_id += 1
        names = [{"id": label, "name": f"class {label}"} for label in range(category_count)]
        file.write(f'], "images": {json.dumps(image_entries)}, "categories": {json.dumps(names)}}}')


def _resample_val2017(val2017, count, category_count=80, any_size=False):
    """Yield `count` images by cycling through val2017, with box sides shrunk by up to 5%."""
    coco, rng, boxes = json.loads(val2017.read_bytes()), np.random.default_rng(1), {}
    for annotation in coco["annotations"]:
        boxes.setdefault(annotation["image_id"], []).append(annotation["bbox"])
    for image_index in range(count):
        image = coco["images"][image_index % len(coco["images"])]
        image_boxes = np.array(boxes.get(image["id"], []), float).reshape(-1, 4)
        image_boxes[:, 2:] *= rng.uniform(0.95, 1, (len(image_boxes), 2))
        size = np.array([image["width"], image["height"]])
        scale_factors = rng.uniform(0.6, 4, 2) if any_size else np.ones(2)
        width, height = np.ceil(size * scale_factors).astype(int).tolist()
        yield (
            width,
            height,
            image_boxes * np.tile(scale_factors, 2),
            rng.integers(0, category_count, len(image_boxes)),
        )


def _generate_random_images(count, width, height, box_count, median_side):
    rng = np.random.default_rng(2)
    for _ in range(count):
        sides = (median_side * rng.lognormal(0, 0.4, (box_count, 2))).clip(2, height / 2)
        corner = rng.uniform(0, 1, (box_count, 2)) * ([width, height] - sides)
        yield width, height, np.hstack([corner, sides]), rng.integers(0, 10, box_count)


def _edit_images(images):
    """Yield `images` with one in fifty edited: boxes shifted, or one deleted or made empty."""
    rng = np.random.default_rng(4)
    for width, height, boxes, labels in images:
        edit = rng.integers(150) if len(boxes) else None
        if edit == 0:
            boxes[:, :2] += rng.normal(0, 3, (len(boxes), 2))
        elif edit == 1:
            boxes, labels = boxes[1:], labels[1:]
        elif edit == 2:
            boxes[0, 2] = 0
        yield width, height, boxes, labels


def _merge_images(images):
    _, _, boxes, labels = zip(*images, strict=True)
    yield 640, 640, np.concatenate(boxes), np.concatenate(labels)


def prepare_csv(directory, val2017, count):
    path = directory / f"labels-{count}.csv"
    if not path.exists():
        rows = [
            f"{image}.jpg,{width},{height},class {label},{x:.1f},{y:.1f},{x + w:.1f},{y + h:.1f}\n"
            for image, (width, height, boxes, labels) in enumerate(
                _resample_val2017(val2017, count)
            )
            for (x, y, w, h), label in zip(boxes, labels, strict=True)
        ]
        path.write_text("filename,width,height,class,xmin,ymin,xmax,ymax\n" + "".join(rows))
    return path


def prepare_annotations(name, directory, val2017):
    if name == "val2017":
        return val2017
    images, category_count, points = {
        "100-images": (_resample_val2017(val2017, 100), 80, 26),
        "1000-images": (_resample_val2017(val2017, 1000), 80, 0),
        "train": (_resample_val2017(val2017, TRAIN_IMAGE_COUNT), 80, 22),
        "train-edited": (_edit_images(_resample_val2017(val2017, TRAIN_IMAGE_COUNT)), 80, 22),
        "same-box": ([(640, 480, np.tile([99.0, 99, 200, 150], (1000, 1)), [0] * 1000)], 1, 0),
        "one-image": (_merge_images(_resample_val2017(val2017, 5000)), 80, 0),
        "train-x10": (_resample_val2017(val2017, 10 * TRAIN_IMAGE_COUNT), 80, 22),
        "aerial": (_generate_random_images(2000, 2000, 1500, 60, 14), 10, 0),
        "2000-boxes": (_generate_random_images(100, 2448, 3264, 2000, 60), 10, 0),
        "1200-categories": (_resample_val2017(val2017, 20_000, category_count=1200), 1200, 0),
        "any-size": (_resample_val2017(val2017, 20_000, any_size=True), 80, 0),
    }[name]
    path = directory / f"{name}.json"
    if not path.exists():
        _write_coco(partial_path := path.with_suffix(".part"), images, category_count, points)
        partial_path.rename(path)
    return path


def prepare_baseline(path, directory):
    """Return a copy of the annotations at `path`, which cannot be their own baseline."""
    baseline_path = directory / f"baseline-{Path(path).name}"
    if not baseline_path.exists():
        shutil.copyfile(path, baseline_path)
    return baseline_path


def _generate_proposals(val2017, count, per_image):
    """Yield (per_image, 4) corners per image: up to half near its boxes, the rest uniform."""
    rng = np.random.default_rng(3)
    for width, height, boxes, _ in _resample_val2017(val2017, count):
        size = np.array([width, height], np.float32)
        sides = size * rng.uniform(0.02, 0.5, (per_image, 2)).astype(np.float32)
        centers = size * rng.random((per_image, 2), np.float32)
        if near_count := min(40 * len(boxes), per_image // 2):
            gt_boxes = boxes[rng.integers(0, len(boxes), near_count)]
            centers[:near_count] = gt_boxes[:, :2] + gt_boxes[:, 2:] * rng.normal(
                0.5, 0.22, (near_count, 2)
            )
            sides[:near_count] = gt_boxes[:, 2:] * rng.lognormal(0, 0.35, (near_count, 2))
        corners = np.hstack([centers - sides / 2, centers + sides / 2])
        yield rng.permutation(corners.clip(0, np.tile(size, 2)))


def _write_npz(path, val2017, count, per_image):
    """Stream the proposals to `path`; the largest file holds 240 million boxes."""
    ids = (np.full(per_image, image, np.int32) for image in range(count))
    with zipfile.ZipFile(path, "w") as archive:
        for key, descr, row, blocks in (
            ("image_id", "<i4", (), ids),
            ("boxes", "<f4", (4,), _generate_proposals(val2017, count, per_image)),
        ):
            with archive.open(f"{key}.npy", "w", force_zip64=True) as member:
                header = {
                    "descr": descr,
                    "fortran_order": False,
                    "shape": (count * per_image, *row),
                }
                np.lib.format.write_array_header_1_0(member, header)
                for block in blocks:
                    member.write(block.tobytes())


def prepare_proposals(file_format, directory, val2017, count, per_image=2000):
    path = directory / f"proposals-{count}-{file_format}"
    if path.exists():
        return path
    partial_path = path.with_suffix(".part")
    arrays = (
        [] if file_format == "arrays.npz" else list(_generate_proposals(val2017, count, per_image))
    )
    if file_format == "arrays.npz":
        _write_npz(partial_path, val2017, count, per_image)
    elif file_format == "results.json":
        xywh_arrays = (
            np.hstack([a[:, :2], a[:, 2:] - a[:, :2]]).astype(float).round(2) for a in arrays
        )
        rows = [
            {"image_id": i, "bbox": box} for i, a in enumerate(xywh_arrays) for box in a.tolist()
        ]
        partial_path.write_text(json.dumps(rows))
    elif file_format == "detectron2.pkl":
        partial_path.write_bytes(pickle.dumps({"ids": list(range(count)), "boxes": arrays}))
    elif file_format == "mmdet.pkl":
        entries = {f"train/{i:012}.jpg": {"bboxes": boxes} for i, boxes in enumerate(arrays)}
        partial_path.write_bytes(pickle.dumps(entries, protocol=2))
    else:
        cells = np.empty(count, object)
        cells[:] = [boxes[:, [1, 0, 3, 2]] + 1 for boxes in arrays]
        savemat(partial_path, {"boxes": cells}, appendmat=False)
    partial_path.rename(path)
    return path
