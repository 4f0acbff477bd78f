"""Public exports after `fix`, in Detectron2's and MMDetection's own loaders.

The loaders' annotation steps run as in training. No image file is opened.
"""

import json
import uuid

import pytest
from support import get_shared_path

from deltastats import fix

pytestmark = pytest.mark.frameworks

EXPORTS = (
    "citypersons_val lvis_val_100 neu_60 oil_tanks publaynet_samples raccoon_60 roboflow_rbc "
    "taco_unofficial via_export visdrone_50 voc2007_test"
)


def count_detectron2_boxes(path):
    pytest.importorskip("detectron2")
    from detectron2.data import detection_utils as utils
    from detectron2.data import get_detection_dataset_dicts
    from detectron2.data.datasets import register_coco_instances
    from detectron2.data.transforms import NoOpTransform, TransformList

    register_coco_instances(name := uuid.uuid4().hex, {}, str(path), "")
    box_count, identity = 0, TransformList([NoOpTransform()])
    for record in get_detection_dataset_dicts(name):
        size = record["height"], record["width"]
        objects = [
            utils.transform_instance_annotations(
                {key: annotation[key] for key in ("bbox", "bbox_mode", "category_id")},
                identity,
                size,
            )
            for annotation in record["annotations"]
            if annotation.get("iscrowd", 0) == 0
        ]
        box_count += len(
            utils.filter_empty_instances(utils.annotations_to_instances(objects, size))
        )
    return box_count


def count_mmdet_boxes(path):
    datasets = pytest.importorskip("mmdet.datasets")
    names = [category["name"] for category in json.loads(path.read_bytes())["categories"]]
    dataset = datasets.CocoDataset(
        ann_file=str(path),
        data_prefix={"img": ""},
        metainfo={"classes": tuple(dict.fromkeys(names))},
        filter_cfg={"filter_empty_gt": True, "min_size": 32},
    )
    records = map(dataset.get_data_info, range(len(dataset)))
    return sum(
        not annotation["ignore_flag"] for record in records for annotation in record["instances"]
    )


LOADERS = {"detectron2/faster-rcnn": count_detectron2_boxes, "mmdet/faster-rcnn": count_mmdet_boxes}


@pytest.mark.parametrize("preset", LOADERS)
@pytest.mark.parametrize("name", EXPORTS.split())
def test_loader_box_count_matches_the_fix_result(tmp_path, name, preset):
    source, output_path = get_shared_path(f"data/exports/{name}.json"), tmp_path / "clean.json"
    result = fix(source, output_path, preset=preset, image_size=(512, 512), augment=False)
    assert result.left == []
    assert LOADERS[preset](output_path) == result.check.report.data.used_boxes
    assert fix(output_path, preset=preset, augment=False).changes == []
