"""Record how the frameworks' own data loaders handle each file from `mutations.py`.

    python tools/loader_outcome.py LOADER ...

Run it in each framework's environment, with names from `LOADERS`. It rewrites those loaders'
outcomes in tests/data/loader_outcomes.json. An outcome is `same` (as for the valid file),
`raises`, `fewer N` (N of the valid boxes, and no others) or `wrong N` (N boxes, some with a wrong
position or label). A box whose label the head cannot learn counts as lost.
"""

import contextlib
import io
import json
import logging
import sys
import tempfile
import uuid
import warnings
from collections import Counter
from functools import cache, partial
from pathlib import Path

import numpy as np
from mutations import HEIGHT, WIDTH, Mutation, generate_mutations, make_valid_dataset

OUTCOMES_PATH = Path(__file__).parent.parent / "tests/data/loader_outcomes.json"
MMDET_FILTER = {"filter_empty_gt": True, "min_size": 32}


def get_class_names(data):
    """Return the unique category names in `data`, as a user would list them in a config."""
    entries = [entry for entry in data.get("categories") or [] if isinstance(entry, dict)]
    return tuple(dict.fromkeys(str(entry.get("name", entry.get("id"))) for entry in entries))


@cache
def build_detectron2_mapper(masks):
    from detectron2.config import get_cfg
    from detectron2.data import DatasetMapper

    np.bool, np.int, np.str = bool, int, str  # Detectron2 0.6 predates NumPy 1.24.
    config = get_cfg()
    config.MODEL.MASK_ON = masks is not None
    config.INPUT.update(MASK_FORMAT=masks, MIN_SIZE_TRAIN=(HEIGHT,), RANDOM_FLIP="none")
    return DatasetMapper(config, is_train=True)


def load_detectron2_boxes(path, mutation, masks=None):
    from detectron2.data import MetadataCatalog, get_detection_dataset_dicts
    from detectron2.data.datasets import register_coco_instances

    mapper, name = build_detectron2_mapper(masks), uuid.uuid4().hex
    register_coco_instances(name, {}, str(path), str(path.parent))
    for record in get_detection_dataset_dicts(name):
        instances = mapper(record)["instances"]
        if masks and len(instances):
            instances.get("gt_masks")  # Raises if absent, as the mask head would.
        for box, label in zip(instances.gt_boxes, instances.gt_classes.tolist(), strict=True):
            if label < (mutation.class_count or np.inf):
                yield box.tolist(), instances.image_size, label, None
    MetadataCatalog.remove(name)


def build_mmdet_pipeline(**mask_settings):
    from mmengine.registry import init_default_scope

    init_default_scope("mmdet")
    return [
        {"type": "LoadImageFromFile"},
        {"type": "LoadAnnotations", **mask_settings},
        {"type": "Resize", "scale": (WIDTH, HEIGHT), "keep_ratio": True},
        {"type": "PackDetInputs"},
    ]


def load_mmdet_boxes(path, mutation, **mask_settings):
    from mmdet.datasets import CocoDataset

    classes = mutation.classes or get_class_names(mutation.data)
    dataset = CocoDataset(
        ann_file=str(path),
        data_prefix={"img": str(path.parent)},
        metainfo={"classes": classes},
        filter_cfg=MMDET_FILTER,
        pipeline=build_mmdet_pipeline(**mask_settings),
    )
    for index in range(len(dataset)):
        sample = dataset[index]["data_samples"]
        gt_instances = sample.gt_instances
        for box, label in zip(
            gt_instances.bboxes.tensor.tolist(), gt_instances.labels.tolist(), strict=True
        ):
            if label < (mutation.class_count or len(classes)):
                yield box, sample.img_shape, label, classes[label]


def _is_foreground_label(label, mutation):
    """Return True if a head that reserves label 0 for the background can learn `label`."""
    return 0 < label <= (mutation.class_count or np.inf)


def _passes_torchvision_filter(annotations):
    if not any(all(side > 1 for side in a["bbox"][2:]) for a in annotations):
        return False
    if "keypoints" not in annotations[0]:
        return True
    return sum(visibility > 0 for a in annotations for visibility in a["keypoints"][2::3]) >= 10


def load_torchvision_boxes(path, mutation, masks=False):
    """Yield boxes from CocoDetection, filtered and converted as by the reference scripts.

    The scripts also decode masks for box models, unless given --use-v2. Here `masks` selects it.
    """
    import torch
    from pycocotools import mask
    from torchvision.datasets import CocoDetection

    dataset = CocoDetection(path.parent, path)
    for index, image_id in enumerate(dataset.ids):
        if not _passes_torchvision_filter(dataset._load_target(image_id)):
            continue
        image_info = dataset.coco.imgs[image_id]
        float(image_info["width"]) / float(
            image_info["height"]
        )  # Batches are grouped by this ratio.
        image, annotations = dataset[index]
        objects = [a for a in annotations if a["iscrowd"] == 0]
        boxes = torch.tensor([a["bbox"] for a in objects], dtype=torch.float32).reshape(-1, 4)
        boxes[:, 2:] += boxes[:, :2]
        boxes = boxes.clamp(min=0).minimum(torch.tensor(image.size * 2))
        labels = torch.tensor([a["category_id"] for a in objects], dtype=torch.int64)
        torch.tensor([a["area"] for a in objects])
        if objects and "keypoints" in objects[0]:
            torch.tensor([a["keypoints"] for a in objects]).view(len(objects), -1, 3)
        for entry in objects if masks else ():
            mask.decode(mask.frPyObjects(entry["segmentation"], image.height, image.width))
        has_area = (boxes[:, 2:] > boxes[:, :2]).all(dim=1)
        for box, label in zip(boxes[has_area].tolist(), labels[has_area].tolist(), strict=True):
            if _is_foreground_label(label, mutation):
                yield box, image.size[::-1], label, None


def iter_effdet_boxes(image_directory, parser):
    """Yield (corners, (height, width), label) for each box that effdet loads with `parser`."""
    from effdet.data.dataset import DetectionDatset
    from effdet.data.transforms import ResizePad

    dataset = DetectionDatset(image_directory, parser)
    for index in range(len(dataset)):
        image, target = dataset[index]
        scale = WIDTH / max(image.size)
        _, target = ResizePad(WIDTH)(image, target)
        for (y1, x1, y2, x2), label in zip(target["bbox"], target["cls"].tolist(), strict=True):
            yield [x1, y1, x2, y2], (image.height * scale, image.width * scale), label


def load_effdet_boxes(path, mutation):
    from effdet.data.parsers.parser_coco import CocoParser, CocoParserCfg

    parser = CocoParser(CocoParserCfg(ann_filename=path))
    for corners, size, label in iter_effdet_boxes(path.parent, parser):
        if _is_foreground_label(label, mutation):
            yield corners, size, label, None


LOADERS = {
    "detectron2": load_detectron2_boxes,
    "detectron2/polygon": partial(load_detectron2_boxes, masks="polygon"),
    "detectron2/bitmap": partial(load_detectron2_boxes, masks="bitmask"),
    "mmdet": load_mmdet_boxes,
    "mmdet/polygon": partial(load_mmdet_boxes, with_mask=True, poly2mask=False),
    "mmdet/bitmap": partial(load_mmdet_boxes, with_mask=True),
    "torchvision": load_torchvision_boxes,
    "torchvision/bitmap": partial(load_torchvision_boxes, masks=True),
    "effdet": load_effdet_boxes,
}
"""Each function yields (corners, (height, width), label, class name) per training box.

The class name is None if the loader reads it from the file, in which case it cannot be wrong.
"""


def _rescale_corners(corners, size):
    """Rescale `corners` from an image of `size` (height, width) to integer original pixels."""
    scale = [WIDTH / size[1], HEIGHT / size[0]] * 2
    return tuple(np.rint(np.multiply(corners, scale)).tolist())


def run_loader(load_boxes, *arguments):
    """Return the list that `load_boxes(*arguments)` yields, or None if it raises."""
    try:
        with contextlib.redirect_stdout(io.StringIO()), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return list(load_boxes(*arguments))
    except ImportError:
        raise
    except Exception:
        return None


def compute_outcome(loader, path, mutation=None):
    """Return the outcome of `loader` on the annotation file `path`, in the images' directory."""
    mutation = mutation or Mutation(json.loads(path.read_bytes()))
    if (rows := run_loader(LOADERS[loader], path, mutation)) is None:
        return "raises"
    expected_category_ids = {}
    for annotation in make_valid_dataset()["annotations"]:
        x, y, w, h = annotation["bbox"]
        expected_category_ids[x, y, x + w, y + h] = annotation["category_id"]
    names = {c.get("id"): c.get("name") for c in make_valid_dataset()["categories"]}
    box_counts = Counter(_rescale_corners(corners, size) for corners, size, _, _ in rows)
    pairs = {
        (expected_category_ids.get(_rescale_corners(corners, size)), label)
        for corners, size, label, _ in rows
    }
    labels_are_one_to_one = len(pairs) == len(dict(pairs)) == len({label for _, label in pairs})
    has_wrong_class_name = any(
        name in names.values()
        and name != names.get(expected_category_ids.get(_rescale_corners(corners, size)))
        for corners, size, _, name in rows
    )
    if (
        box_counts - Counter(list(expected_category_ids))
        or has_wrong_class_name
        or not labels_are_one_to_one
    ):
        return f"wrong {len(rows)}"
    return "same" if len(rows) == len(expected_category_ids) else f"fewer {len(rows)}"


def collect_outcomes(loader):
    """Return the outcome of `loader` for every mutation, by mutation name."""
    outcomes_by_name = {}
    for name, mutation in generate_mutations().items():
        with tempfile.TemporaryDirectory() as directory:
            outcomes_by_name[name] = compute_outcome(
                loader, mutation.write(Path(directory)), mutation
            )
    return outcomes_by_name


def store_outcomes(path, outcomes_by_loader, mutation_names=None):
    """Update `path` with `outcomes_by_loader`, writing one line per mutation."""
    stored = json.loads(path.read_text()) if path.exists() else {}
    lines = []
    for name in mutation_names or generate_mutations():
        row = stored.get(name, {}) | {
            loader: loader_outcomes[name]
            for loader, loader_outcomes in outcomes_by_loader.items()
            if name in loader_outcomes
        }
        lines.append(f"{json.dumps(name)}: {json.dumps(row, sort_keys=True)}")
    path.write_text("{\n" + ",\n".join(lines) + "\n}\n")


def main(loaders):
    logging.disable(logging.CRITICAL)
    store_outcomes(OUTCOMES_PATH, {loader: collect_outcomes(loader) for loader in loaders})


if __name__ == "__main__":
    main(sys.argv[1:])
