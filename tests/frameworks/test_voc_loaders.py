"""Compare reading Pascal VOC directories with Detectron2's and MMDetection's VOC loaders."""

import numpy as np
import pytest
from label_sets import CLASS_NAMES, generate_samples, save_images, save_voc

from deltastats.api.measure import open_run

pytestmark = pytest.mark.frameworks


def load_detectron2_boxes(root, **_):
    pytest.importorskip("detectron2")
    from detectron2.data.datasets import load_voc_instances
    from detectron2.data.detection_utils import check_image_size, read_image

    boxes = []
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(np, "str", str, raising=False)  # Detectron2 0.6 predates NumPy 1.24.
        records = load_voc_instances(str(root), "train", CLASS_NAMES)
    for record in records:
        check_image_size(record, read_image(record["file_name"]))
        boxes += [(record["image_id"], *annotation["bbox"]) for annotation in record["annotations"]]
    return sorted(boxes)


def load_mmdet_boxes(root, **filters):
    datasets = pytest.importorskip("mmdet.datasets")
    dataset = datasets.XMLDataset(
        data_root=str(root),
        ann_file="ImageSets/Main/train.txt",
        data_prefix={"sub_data_root": ""},
        metainfo={"classes": CLASS_NAMES},
        filter_cfg={"filter_empty_gt": True, "min_size": 32, **filters},
    )
    records = map(dataset.get_data_info, range(len(dataset)))
    return sorted(
        (record["img_id"], *annotation["bbox"])
        for record in records
        for annotation in record["instances"]
        if not annotation["ignore_flag"]
    )


LOADERS = {"detectron2/retinanet": load_detectron2_boxes, "mmdet/retinanet": load_mmdet_boxes}


def load_deltastats_boxes(root, **keywords):
    run = open_run(root, **keywords)
    images = run.dataset.get_image_ids(run.training_set.annotation_indices)
    return sorted(zip(images, *run.training_set.corners.tolist(), strict=True))


def write_dataset(root, transform=str):
    """Write a VOC dataset with fractional corners, and about a quarter of its boxes difficult."""
    rng, data = np.random.default_rng(0), []
    for stem, size, rows in generate_samples(20):
        shifts = rng.integers(0, 4, (len(rows), 4)) / 4
        moved = [
            (name, *(corners - shift).tolist(), int(rng.random() < 0.25))
            for (name, *corners), shift in zip(rows, shifts, strict=True)
        ]
        data.append((stem, size, moved))
    save_images(root / "JPEGImages", data)
    return save_voc(root, data, transform, train=[stem for stem, _, _ in data[:15]])


@pytest.mark.parametrize("preset", LOADERS)
def test_training_boxes_match_the_loader(tmp_path, preset):
    root = write_dataset(tmp_path)
    assert load_deltastats_boxes(root, preset=preset) == LOADERS[preset](root)


def test_voc_min_side_matches_mmdet(tmp_path):
    root, overrides = write_dataset(tmp_path), {"loader.voc_min_side": 60}
    actual = load_deltastats_boxes(root, preset="mmdet/retinanet", overrides=overrides)
    assert actual == load_mmdet_boxes(root, bbox_min_size=60) != load_mmdet_boxes(root)
