"""Reading label files and image headers in several processes gives the result of one process."""

import pytest
from dataset_support import read_outcome
from PIL import Image

from deltastats.datasets import images
from deltastats.datasets.formats import layout

BOX = "<bndbox><xmin>1</xmin><ymin>2</ymin><xmax>30</xmax><ymax>40</ymax></bndbox>"
SIZE = "<size><width>64</width><height>48</height></size>"
POLYGON = "<polygon><x1>1</x1><y1>2</y1><x2>9</x2><y2>2</y2><x3>9</x3><y3>9</y3></polygon>"
VOC_FILES = [
    f"<annotation><filename>other.jpg</filename>{size}<object>{tags}</object></annotation>"
    for size, tags in [
        (SIZE, f"<name>cat</name>{BOX}<difficult>1</difficult><pose>Left</pose>"),
        (SIZE, f"<name> dog</name>{BOX}<truncated>1</truncated><occluded>1</occluded>"),
        ("", f"<name>cat</name>{BOX}{POLYGON}<angle>30</angle>"),
        (SIZE, BOX),
        (SIZE, "<unclosed>"),
    ]
]
YOLO_FILES = ["{} .5 .5 .2 .2\n\n# comment", "{} .1 .1 .5 .1 .5 .5", "{} x", "", "{} .5 .5 .1 .1"]
POSE_FILES = ["{} .5 .5 .2 .2 .5 .5 2"] * 5


def write_dataset(directory, label_contents, suffix):
    """Write each of `label_contents` twice, so that each of two processes reads every case."""
    for name in ("images", "labels"):
        (directory / name).mkdir()
    for index, content in enumerate(label_contents * 2):
        (directory / f"labels/{index}{suffix}").write_text(content.format(index))
        Image.new("RGB", (64 + index, 48)).save(directory / f"images/{index}.jpg")
    (directory / "images/9.jpg").write_bytes(b"not an image")


@pytest.fixture(autouse=True)
def use_small_batches(monkeypatch):
    monkeypatch.setattr(layout, "MIN_FILES_PER_PROCESS", 1)
    monkeypatch.setattr(images, "MIN_HEADERS_PER_PROCESS", 1)


@pytest.mark.parametrize(
    ("label_contents", "suffix"),
    [(VOC_FILES, ".xml"), (YOLO_FILES, ".txt"), (POSE_FILES, ".txt")],
    ids=["voc", "yolo", "pose"],
)
def test_two_processes_read_the_same_dataset(tmp_path, monkeypatch, label_contents, suffix):
    write_dataset(tmp_path, label_contents, suffix)
    if label_contents is POSE_FILES:
        (tmp_path / "data.yaml").write_text("train: images\nkpt_shape: [1, 3]\nnames: [a, b]\n")
    expected, add_image, local_calls = read_outcome(tmp_path), layout.LayoutReader.add_image, []
    monkeypatch.setattr(
        layout.LayoutReader, "add_image", lambda *args: local_calls.append(1) or add_image(*args)
    )
    assert len(expected["annotations"]["ids"]) >= 8
    assert read_outcome(tmp_path, process_count=2) == expected
    assert len(local_calls) == 5


def test_pillow_settings_of_the_caller_apply_to_a_workers_images(tmp_path, monkeypatch):
    paths = [str(tmp_path / name) for name in ("a.jpg", "b.jpg")]
    for path in paths:
        Image.effect_noise((64, 48), 50).save(path)
    (tmp_path / "b.jpg").write_bytes((tmp_path / "b.jpg").read_bytes()[:-200])
    assert images.read_headers(paths, 2)[paths[1]].is_truncated
    monkeypatch.setattr("PIL.ImageFile.LOAD_TRUNCATED_IMAGES", True)
    assert not images.read_headers(paths, 2)[paths[1]].is_truncated
