"""TensorFlow's converters for VOC and CSV labels, and the input pipeline that reads the records."""

import io
import shutil

import numpy as np
import pandas as pd
import tensorflow as tf
from google.protobuf import text_format
from PIL import Image

# This import applies the patches that the API needs on TensorFlow 2.15.
from oracles.tensorflow import inputs, model_builder, pipeline_pb2

# isort: split
from object_detection.dataset_tools import create_pascal_tf_record
from object_detection.utils import dataset_util, label_map_util

_TRAINING_FIELDS = (
    "image/encoded",
    "image/object/class/text",
    "image/object/difficult",
    *(f"image/object/bbox/{key}" for key in ("xmin", "ymin", "xmax", "ymax")),
)
_results_by_content, _models_by_config = {}, {}


def convert_voc(root, label_map_path, record_path):
    """Run the API's create_pascal_tf_record.py, which reads the list of the class aeroplane."""
    lists = root / "ImageSets/Main"
    shutil.copy(lists / "train.txt", lists / "aeroplane_train.txt")
    options = {"data_dir": root.parent, "label_map_path": label_map_path}
    options["output_path"] = record_path
    create_pascal_tf_record.FLAGS(["", *(f"--{key}={value}" for key, value in options.items())])
    create_pascal_tf_record.main(None)


def convert_csv(csv_path, label_map_path, record_path):
    """Follow the steps of generate_tfrecord.py, which tutorials copy and the API does not ship."""
    label_by_name = label_map_util.get_label_map_dict(str(label_map_path))
    with tf.io.TFRecordWriter(str(record_path)) as writer:
        for file_name, rows in pd.read_csv(csv_path).groupby("filename"):
            content = (csv_path.parent / "images" / file_name).read_bytes()
            width, height = Image.open(io.BytesIO(content)).size
            names = rows["class"].tolist()
            features = {
                "image/encoded": dataset_util.bytes_feature(content),
                "image/source_id": dataset_util.bytes_feature(file_name.encode()),
                "image/object/class/text": dataset_util.bytes_list_feature(
                    [name.encode() for name in names]
                ),
                "image/object/class/label": dataset_util.int64_list_feature(
                    [label_by_name[name] for name in names]
                ),
            }
            for key, side in {"xmin": width, "xmax": width, "ymin": height, "ymax": height}.items():
                values = [value / side for value in rows[key]]
                features[f"image/object/bbox/{key}"] = dataset_util.float_list_feature(values)
            example = tf.train.Example(features=tf.train.Features(feature=features))
            writer.write(example.SerializeToString())


def _iter_training_boxes(config):
    if (key := str(config.model)) not in _models_by_config:
        _models_by_config[key] = model_builder.build(config.model, is_training=True)
    model, reader = _models_by_config[key], config.train_input_reader
    names = {i: n for n, i in label_map_util.get_label_map_dict(reader.label_map_path).items()}
    for features, labels in inputs.train_input(config.train_config, reader, config.model, model):
        count = int(labels["num_groundtruth_boxes"][0])
        boxes = labels["groundtruth_boxes"][0, :count]
        one_hot_labels = labels["groundtruth_classes"][0, :count]
        image_shape = features["image"].shape[1:]
        if hasattr(model, "_format_groundtruth_data"):  # Faster R-CNN's first step of its loss.
            model.provide_groundtruth([boxes], [one_hot_labels])
            model._format_groundtruth_data(tf.constant([list(image_shape)]))
        unpadded_size = features["true_image_shape"][0, :2].numpy().tolist()
        for box, one_hot in zip(boxes.numpy(), one_hot_labels.numpy(), strict=True):
            if one_hot.any():
                corners = (box * np.tile(image_shape[:2], 2))[[1, 0, 3, 2]]
                yield corners, unpadded_size, names[one_hot.argmax() + 1]


def load_training_boxes(config_path, record_path):
    """Return (corners, (height, width), class name) per box. A flipped epoch is also run."""
    config = text_format.Merge(config_path.read_text(), pipeline_pb2.TrainEvalPipelineConfig())
    reader, train_config = config.train_input_reader, config.train_config
    reader.tf_record_input_reader.input_path[:] = [str(record_path)]
    reader.shuffle, reader.num_epochs, reader.num_readers = False, 1, 1
    train_config.batch_size = 1
    # Most mutations give equal training fields, and building a pipeline takes seconds.
    records = tf.compat.v1.io.tf_record_iterator(str(record_path))
    examples = [tf.train.Example.FromString(record).features.feature for record in records]
    key = (
        *(example[name].SerializeToString() for example in examples for name in _TRAINING_FIELDS),
        str(config.model),
        str(label_map_util.load_labelmap(reader.label_map_path)),
    )
    if key not in _results_by_content:
        train_config.ClearField("data_augmentation_options")
        boxes = list(_iter_training_boxes(config))
        train_config.data_augmentation_options.add().random_horizontal_flip.probability = 1
        list(_iter_training_boxes(config))
        _results_by_content[key] = boxes
    return _results_by_content[key]
