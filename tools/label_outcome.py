"""Record the outcome of the VOC and CSV data loaders on each mutation in `label_mutations.py`.

    python tools/label_outcome.py LOADER ...

Run it in each framework's environment, with names from `LOADERS`. It rewrites those loaders'
entries in tests/data/label_outcomes.json. Outcomes are those of `loader_outcome.py`.
"""

import logging
import sys
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
from label_mutations import LABEL_MAP, generate_label_mutations, write_pipeline_config
from loader_outcome import (
    MMDET_FILTER,
    build_detectron2_mapper,
    build_mmdet_pipeline,
    iter_effdet_boxes,
    run_loader,
    store_outcomes,
)
from mutations import HEIGHT, WIDTH

DATA_DIRECTORY = Path(__file__).parent.parent / "tests/data"
OUTCOMES_PATH = DATA_DIRECTORY / "label_outcomes.json"
TENSORFLOW_DETECTORS = {
    "tensorflow/faster-rcnn": ("faster-rcnn", False),
    "tensorflow/faster-rcnn-padded": ("faster-rcnn", True),
    "tensorflow/ssd": ("ssd-fpnlite320", False),
}
"""For each TensorFlow loader: its stored config, and whether to set pad_to_max_dimension."""

# The data loaders truncate a corner, or subtract 1 from it, or both.
_CORNER_TOLERANCE = 1.8


def load_detectron2_boxes(root, class_names):
    from detectron2.data.build import filter_images_with_only_crowd_annotations
    from detectron2.data.datasets import load_voc_instances

    mapper = build_detectron2_mapper(None)
    records = load_voc_instances(str(root), "train", class_names)
    for record in filter_images_with_only_crowd_annotations(records):
        instances = mapper(record)["instances"]
        for box, label in zip(instances.gt_boxes, instances.gt_classes.tolist(), strict=True):
            yield box.tolist(), instances.image_size, class_names[label]


def load_mmdet_boxes(root, class_names):
    from mmdet.datasets import XMLDataset

    dataset = XMLDataset(
        data_root=str(root),
        ann_file="ImageSets/Main/train.txt",
        data_prefix={"sub_data_root": ""},
        metainfo={"classes": class_names},
        filter_cfg=MMDET_FILTER,
        pipeline=build_mmdet_pipeline(),
    )
    for index in range(len(dataset)):
        sample = dataset[index]["data_samples"]
        instances = sample.gt_instances
        for box, label in zip(instances.bboxes.tensor, instances.labels, strict=True):
            yield box.tolist(), sample.img_shape, class_names[label]


def load_effdet_boxes(root, class_names):
    from effdet.data.parsers.parser_voc import VocParser, VocParserCfg

    config = VocParserCfg(
        split_filename=root / "ImageSets/Main/train.txt",
        ann_filename=str(root / "Annotations/%s.xml"),
        img_filename="%s.jpg",
        classes=class_names,
    )
    for corners, size, label in iter_effdet_boxes(root / "JPEGImages", VocParser(config)):
        yield corners, size, class_names[label - 1]


def write_tensorflow_config(loader, directory):
    """Write the pipeline.config of the TensorFlow `loader` to `directory`; return its path."""
    detector, is_padded = TENSORFLOW_DETECTORS[loader]
    base_path = DATA_DIRECTORY / f"configs/tensorflow/{detector}.config"
    return write_pipeline_config(directory, base_path, is_padded)


def load_tensorflow_boxes(loader, source, _class_names):
    from oracles.tensorflow_converters import convert_csv, convert_voc, load_training_boxes

    directory, convert = source.parent, convert_voc if source.is_dir() else convert_csv
    convert(source, directory / LABEL_MAP, record_path := directory / "train.record")
    return load_training_boxes(write_tensorflow_config(loader, directory), record_path)


LOADERS = {
    "detectron2": load_detectron2_boxes,
    "mmdet": load_mmdet_boxes,
    "effdet": load_effdet_boxes,
    **{loader: partial(load_tensorflow_boxes, loader) for loader in TENSORFLOW_DETECTORS},
}
"""Each function yields (corners, (height, width), class name) per training box."""


def _compare_boxes(rows, intended_boxes):
    """Return the outcome for the loaded `rows`, each of which must match one intended box."""
    limits = np.array([WIDTH, HEIGHT] * 2)
    unmatched = [
        (name, np.sort(np.reshape(corners, (2, 2)), axis=0).ravel().clip(0, limits))
        for _, name, *corners in intended_boxes
    ]
    for corners, size, name in rows:
        box = (np.array(corners) * limits / np.tile(size[::-1], 2)).clip(0, limits)
        distances = [np.abs(box - other).max() if n == name else np.inf for n, other in unmatched]
        # A box without area gives non-finite targets.
        if not min(distances, default=np.inf) <= _CORNER_TOLERANCE or (box[2:] <= box[:2]).any():
            return f"wrong {len(rows)}"
        del unmatched[np.argmin(distances)]
    return f"fewer {len(rows)}" if unmatched else "same"


def collect_outcomes(loader):
    """Return the outcome of `loader` by mutation name. Only TensorFlow has a CSV converter."""
    outcomes_by_name = {}
    for name, mutation in generate_label_mutations().items():
        if mutation.label_format == "voc" or loader in TENSORFLOW_DETECTORS:
            with tempfile.TemporaryDirectory() as directory:
                source = mutation.write(Path(directory))
                rows = run_loader(LOADERS[loader], source, mutation.class_names)
            is_raised = rows is None
            outcomes_by_name[name] = "raises" if is_raised else _compare_boxes(rows, mutation.boxes)
    return outcomes_by_name


if __name__ == "__main__":
    logging.disable(logging.CRITICAL)
    outcomes_by_loader = {loader: collect_outcomes(loader) for loader in sys.argv[1:]}
    store_outcomes(OUTCOMES_PATH, outcomes_by_loader, generate_label_mutations())
