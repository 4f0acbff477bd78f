"""Findings on the image files, and confinement of reads to the --images directory."""

import pytest
from annotation_support import DETECTRON2, MMDET, get_annotation_errors, get_annotation_findings
from PIL import Image
from support import TORCHVISION_PRESET, make_coco

from deltastats import InputError, load

SIZE, BOX = (120, 90), [[9.0, 9, 50, 50]]


@pytest.fixture
def image_directory(tmp_path):
    (image_directory := tmp_path / "train").mkdir()
    for name in ("1.jpg", "2.jpg"):
        Image.new("RGB", SIZE).save(image_directory / name)
    return image_directory


def make_dataset(name, *extra_images):
    data = make_coco(BOX, BOX, *extra_images, size=SIZE)
    data["images"][0]["file_name"] = name
    return data


@pytest.mark.parametrize("name", ["1.jpg", "./1.jpg", "train/1.jpg", "../train/1.jpg"])
def test_valid_files_have_no_findings(name, image_directory):
    assert not get_annotation_findings(make_dataset(name), images=image_directory)


@pytest.mark.parametrize("name", ["3.jpg", "old/1.jpg", "C:\\old\\1.jpg", "a\0b", "x" * 5000, ""])
def test_unresolvable_file_name_is_a_missing_image(name, image_directory):
    assert get_annotation_errors(make_dataset(name), images=image_directory)[
        "missing-image"
    ].image_ids == [1]


def test_missing_image_without_boxes_is_an_error_only_if_loaded(image_directory):
    data = make_dataset("1.jpg", [])
    assert (
        get_annotation_findings(data, images=image_directory)["missing-image"].severity == "warning"
    )
    assert "missing-image" in get_annotation_errors(
        data, MMDET, {"keep_empty_images": True}, images=image_directory
    )


@pytest.mark.parametrize("suffix", ["jpg", "png"])
def test_truncated_file_is_unreadable_and_padded_file_is_valid(suffix, image_directory):
    Image.effect_noise(SIZE, 50).save(path := image_directory / f"noise.{suffix}")
    content, data = path.read_bytes(), make_dataset(path.name)
    path.write_bytes(content[: len(content) // 2])
    assert set(get_annotation_errors(data, images=image_directory)) == {"unreadable-image"}
    path.write_bytes(content + b"trailer")
    assert not get_annotation_errors(data, images=image_directory)


@pytest.mark.parametrize(
    ("stored", "failing_presets"), [(SIZE, {DETECTRON2, MMDET}), (SIZE[::-1], {TORCHVISION_PRESET})]
)
def test_size_check_follows_the_data_loaders_exif_handling(
    stored, failing_presets, image_directory
):
    rotation_exif = Image.Exif()
    rotation_exif[274] = 6
    Image.new("RGB", stored).save(image_directory / "1.jpg", exif=rotation_exif)
    for preset in (DETECTRON2, MMDET, TORCHVISION_PRESET):
        finding = get_annotation_errors(make_dataset("1.jpg"), preset, images=image_directory).get(
            "wrong-size"
        )
        assert bool(finding) == (preset in failing_presets)
        assert not finding or "1.jpg is 90×120" in finding.message


@pytest.mark.parametrize("escape_type", ["link", "linked directory", "parent", "absolute"])
def test_no_file_outside_the_directory_is_read(escape_type, image_directory):
    Image.new("RGB", (7, 7)).save(outside := image_directory.parent / "outside.jpg")
    (image_directory / "link.jpg").symlink_to(outside)
    (image_directory / "up").symlink_to(image_directory.parent)
    name = {"link": "link.jpg", "linked directory": "up/outside.jpg", "parent": "../outside.jpg"}
    data = make_dataset(name.get(escape_type, str(outside)))
    assert set(get_annotation_findings(data, images=image_directory)) == {"unchecked-image"}
    assert load(data, images=image_directory).read_paths == [
        str(image_directory.resolve() / "2.jpg")
    ]
    del data["images"][0]["width"]
    with pytest.raises(InputError, match="leads out"):
        load(data, images=image_directory)


def test_size_confirmed_by_the_file_is_not_reported_as_swapped(image_directory):
    tall = [[9.0, 80, 20, 38]]
    data = make_coco(tall, tall, size=SIZE)
    assert "swapped-size" in get_annotation_errors(data)
    assert not get_annotation_errors(data, images=image_directory)
