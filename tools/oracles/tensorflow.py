"""The Object Detection API, from its record writer through its input pipeline to its assigner.

`detector` names a file in tests/data/configs/tensorflow.
"""

import json
import sys
from collections import defaultdict
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest.mock import MagicMock

import numpy as np
import tensorflow as tf
from google.protobuf import text_format
from PIL import Image
from tensorflow.python.ops import control_flow_ops

from oracles import Targets, swap_axes

# Only backbones that are not built here need these, and TensorFlow 2.15 has neither.
sys.modules["tensorflow.python.keras.applications"] = MagicMock()
sys.modules["official.vision.image_classification.efficientnet"] = MagicMock()
# tf-slim looks for these where TensorFlow 2.12 had them.
control_flow_ops.case, control_flow_ops.cond = tf.compat.v1.case, tf.compat.v1.cond

from object_detection import inputs  # noqa: E402
from object_detection.builders import model_builder  # noqa: E402
from object_detection.core import box_list, box_list_ops  # noqa: E402
from object_detection.dataset_tools.create_coco_tf_record import create_tf_example  # noqa: E402
from object_detection.protos import pipeline_pb2  # noqa: E402

CONFIGS = Path(__file__).parents[2] / "tests/data/configs/tensorflow"


def read_config(detector):
    text = (CONFIGS / f"{detector}.config").read_text()
    return text_format.Parse(text, pipeline_pb2.TrainEvalPipelineConfig())


@cache
def build_model(detector):
    return model_builder.build(read_config(detector).model, is_training=True)


def write_records(path, directory):
    coco, annotations_by_image = json.loads(path.read_bytes()), defaultdict(list)
    for annotation in coco["annotations"]:
        annotations_by_image[annotation["image_id"]].append(annotation)
    categories = {category["id"]: category for category in coco["categories"]}
    with tf.io.TFRecordWriter(str(directory / "train.record")) as writer:
        for image in coco["images"]:
            Image.new("L", (image["width"], image["height"])).save(directory / "blank.jpg")
            _, example, *_ = create_tf_example(
                image | {"file_name": "blank.jpg"},
                annotations_by_image[image["id"]],
                str(directory),
                categories,
            )
            writer.write(example.SerializeToString())
    items = (
        f"item {{ id: {label_id} name: {json.dumps(category['name'])} }}\n"
        for label_id, category in enumerate(categories.values(), start=1)
    )
    (directory / "labels.pbtxt").write_text("".join(items))


def load_batches(detector, path, augment, epochs):
    """Yield each image's input (height, width) and its boxes, as passed to the model."""
    config = read_config(detector)
    if not augment:
        config.train_config.ClearField("data_augmentation_options")
    config.train_config.batch_size = 1
    with TemporaryDirectory() as name:
        write_records(path, directory := Path(name))
        reader = config.train_input_reader
        reader.tf_record_input_reader.input_path[:] = [str(directory / "train.record")]
        reader.label_map_path = str(directory / "labels.pbtxt")
        reader.shuffle, reader.num_epochs, reader.num_readers = False, epochs, 1
        for features, labels in inputs.train_input(
            config.train_config, reader, config.model, build_model(detector)
        ):
            if count := int(labels["num_groundtruth_boxes"][0]):
                yield tuple(features["image"].shape[1:3]), labels["groundtruth_boxes"][0, :count]


@cache
def generate_ssd_anchors(detector, size):
    model = build_model(detector)
    model.predict(tf.zeros((1, *size, 3)), tf.constant([[*size, 3]]))
    return model.anchors


@cache
def generate_rpn_anchors(detector, size):
    """Return the RPN anchors for `size`, from the backbone's output shape without running it."""
    model = build_model(detector)
    if not hasattr(model, "real_backbone"):
        model.real_backbone = model._feature_extractor.get_proposal_feature_extractor_model()
    shapes = tf.nest.flatten(model.real_backbone.compute_output_shape((1, *size, 3)))
    maps = [tf.zeros((*shape[:3], 1)) for shape in shapes]
    model._extract_proposal_features = lambda _: (maps, {})
    return box_list.BoxList(model._predict_first_stage(tf.zeros((1, *size, 3)))["anchors"])


def generate_targets(detector, path, augment=False, epochs=1):
    model, cap = build_model(detector), np.inf
    for size, boxes in load_batches(detector, path, augment, epochs):
        ground_truth = box_list.BoxList(boxes)
        if hasattr(model, "_proposal_target_assigner"):
            anchors, assigner = (
                generate_rpn_anchors(detector, size),
                model._proposal_target_assigner,
            )
            ground_truth = box_list_ops.to_absolute_coordinates(ground_truth, *size)
            cap = model._first_stage_minibatch_size * model._first_stage_sampler._positive_fraction
        else:
            anchors, assigner = generate_ssd_anchors(detector, size), model._target_assigner
        if not anchors.num_boxes():
            # The API raises on an image so narrow that every anchor crosses its border.
            continue
        _, _, deltas, _, gt_indices = assigner.assign(anchors, ground_truth)
        positive_indices = np.flatnonzero(gt_indices >= 0)
        # The API matches a box that overlaps no anchor to anchor 0; deltastats reports it instead.
        pairs = (
            box_list_ops.gather(anchors, tf.constant(positive_indices)),
            box_list_ops.gather(ground_truth, tf.gather(gt_indices, positive_indices)),
        )
        positive_indices = positive_indices[box_list_ops.matched_intersection(*pairs).numpy() > 0]
        unweighted = deltas.numpy()[positive_indices] / assigner.box_coder._scale_factors
        yield Targets(swap_axes(anchors.get()), swap_axes(unweighted), cap)
