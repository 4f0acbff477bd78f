"""Layout discovery: which files of a directory source are read, and the totals of all files."""

import shutil

import pytest
from label_sets import (
    CLASS_NAMES,
    SAMPLES,
    build_coco,
    build_expected_rows,
    extract_rows,
    format_csv,
    format_voc,
    get_row_error_codes,
    save_images,
    save_voc,
    save_yaml,
    save_yolo,
    write_file,
)
from PIL import Image
from support import save_json

from deltastats import InputError, load


def rename_samples(stems):
    return [(stem, size, rows) for stem, (_, size, rows) in zip(stems, SAMPLES, strict=False)]


def summarize_counts(counts):
    assert counts.is_balanced
    skipped = {rule.value: count for rule, count in counts.skipped.items() if count}
    return {"read": counts.read, "reported": counts.reported, **skipped}


@pytest.mark.parametrize("has_images", [True, False])
@pytest.mark.parametrize(("images", "labels"), [("images", "labels"), (".", ".")])
def test_label_files_are_not_classified_by_name(tmp_path, images, labels, has_images):
    stems = ["license_plate_1", "README (2)", "requirements", "test", "classes", "train"]
    samples = [(stem, (333, 251), SAMPLES[0][2]) for stem in stems]
    save_yolo(tmp_path, samples, images=has_images and images, labels=labels)
    write_file(tmp_path / "parts.names", "\n".join(CLASS_NAMES))
    write_file(tmp_path / labels / "notes.txt", "Exported in 2021\nResize to 640x640")
    dataset = load(tmp_path, image_size=(333, 251))
    assert extract_rows(dataset) == build_expected_rows(samples)
    assert not dataset.row_errors


def test_text_file_of_an_image_is_reported_whatever_its_content(tmp_path):
    save_yolo(tmp_path, rename_samples(["a", "readme"]))
    write_file(tmp_path / "labels/train/readme.txt", "to do")
    assert get_row_error_codes(load(tmp_path)) == {"readme.txt:1": "broken-row"}


def test_last_images_directory_is_replaced_by_labels(tmp_path):
    root = save_yolo(tmp_path / "images/project")
    save_yolo(tmp_path / "labels/project", SAMPLES[:1], images=None, labels="images/train")
    assert extract_rows(load(save_yaml(root))) == build_expected_rows()


@pytest.mark.parametrize("suffix", ["jfif", "avif", "jp2"])
def test_less_common_image_suffixes_are_images(tmp_path, suffix):
    image_directory = save_yolo(tmp_path) / "images/train"
    (image_directory / "im0.jpg").rename(image_directory / f"im0.{suffix}")
    dataset = load(tmp_path)
    assert not dataset.row_errors
    assert dataset.images.paths[0] == str(image_directory / f"im0.{suffix}")


def test_only_images_of_the_split_are_background(tmp_path):
    save_yolo(tmp_path, SAMPLES[:2], images="train/images", labels="train/labels")
    save_yolo(tmp_path, SAMPLES[2:3], images="val/images", labels="val/labels")
    save_images(tmp_path / "train/images", SAMPLES[3:4])
    save_images(tmp_path / "raw", SAMPLES[4:5])
    save_images(tmp_path / "runs/train", SAMPLES[5:])
    Image.new("L", SAMPLES[0][1]).save(tmp_path / "train/images/im0.png")
    assert load(tmp_path).images.names == ["im0.jpg", "im1.jpg", "im3.jpg"]


def test_shared_image_directory_supplies_no_background(tmp_path):
    save_yolo(tmp_path, SAMPLES[:2], images="images")
    save_yolo(tmp_path, SAMPLES[2:3], images="images", labels="labels/val")
    assert load(tmp_path).images.ids == ["im0", "im1"]


def test_unreadable_background_image_is_reported(tmp_path):
    write_file(save_yolo(tmp_path) / "images/train/empty.jpg", "")
    assert get_row_error_codes(load(tmp_path)) == {"empty.jpg:1": "label-without-image"}


def test_labels_inside_and_outside_split_directories_are_ambiguous(tmp_path):
    for directory, (stem, size, rows) in zip(("cat", "dog", "train"), SAMPLES, strict=False):
        write_file(tmp_path / directory / f"{stem}.xml", format_voc(size, rows))
    write_file(tmp_path / "pom.xml", "<project/>")
    with pytest.raises(InputError, match=r"train/im2\.xml.*cat/im0\.xml.*unassigned, train, all"):
        load(tmp_path)
    assert load(tmp_path, split="all").images.ids == ["im0", "im1", "im2"]
    assert load(tmp_path, split="train").images.ids == ["im2"]
    assert load(tmp_path, split="unassigned").images.ids == ["im0", "im1"]


@pytest.mark.parametrize("parent", [".", "training"])
def test_class_directory_named_train_stays_in_its_split(tmp_path, parent):
    for directory, (stem, size, rows) in zip(("train/cat", "val/train"), SAMPLES, strict=False):
        write_file(tmp_path / parent / directory / f"{stem}.xml", format_voc(size, rows))
    dataset = load(tmp_path)
    assert (dataset.images.ids, dataset.source_infos[0].split_names) == (["im0"], ["train", "val"])


def test_voc_files_outside_annotations_are_ambiguous(tmp_path):
    write_file(save_voc(tmp_path, SAMPLES[1:]) / "extra/im0.xml", format_voc(*SAMPLES[0][1:]))
    with pytest.raises(InputError, match=r"extra/im0\.xml.*--split all"):
        load(tmp_path)
    assert len(load(tmp_path, split="all").images.ids) == 6


def test_one_voc_file_among_yolo_labels_is_ambiguous(tmp_path):
    save_yolo(tmp_path, SAMPLES[1:], images=".", labels=".")
    write_file(save_images(tmp_path, SAMPLES[:1]) / "im0.xml", format_voc(*SAMPLES[0][1:]))
    with pytest.raises(InputError, match=r"VOC labels \(im0\.xml\).*YOLO.*--label-format"):
        load(tmp_path)
    assert load(tmp_path, label_format="voc").images.ids == ["im0"]
    assert len(load(tmp_path, label_format="yolo").annotations.ids) == 15


def test_different_paths_that_resolve_to_one_directory_are_an_error(tmp_path):
    save_yolo(tmp_path, images="images", labels="labels")
    config = save_yaml(tmp_path, "/data/site_a/images", "val: /data/site_b/images")
    for split in ("train", "val"):
        with pytest.raises(InputError, match=r"site_./images and /data/site_./images both resolve"):
            load(config, split=split)
    save_yaml(tmp_path, "/data/site_a/images", "val: /data/site_a/images")
    assert extract_rows(load(config, split="val")) == build_expected_rows()


def test_paths_resolve_inside_the_source_first(tmp_path):
    directories = {"images": "train/images", "labels": "train/labels"}
    save_yolo(tmp_path, SAMPLES[:2], **directories)
    baseline = save_yolo(tmp_path / ".target", SAMPLES[2:], **directories)
    assert extract_rows(load(save_yaml(baseline, "../train/images"))) == build_expected_rows(
        SAMPLES[2:]
    )


def test_existing_path_is_preferred_to_its_suffix(tmp_path):
    save_yolo(tmp_path / "full", SAMPLES[1:], images="images", labels="labels")
    sample = save_yolo(tmp_path / "sample", SAMPLES[:1], images="images", labels="labels")
    assert extract_rows(load(save_yaml(sample, "../full/images"))) == build_expected_rows(
        SAMPLES[1:]
    )


def test_two_sources_with_the_same_label_files_are_an_error(tmp_path):
    with pytest.raises(InputError, match="same label files"):
        load([save_yaml(save_yolo(tmp_path)), tmp_path / "labels/train"])


def test_listed_image_that_is_missing_is_reported(tmp_path):
    save_yolo(tmp_path, SAMPLES[:2], images="images", labels="labels")
    write_file(tmp_path / "train.txt", "./images/im0.jpg\n\n./images/gone.jpg\n")
    dataset = load(save_yaml(tmp_path, "train.txt"))
    assert extract_rows(dataset) == build_expected_rows(SAMPLES[:1])
    assert get_row_error_codes(dataset) == {"train.txt:3": "label-without-image"}
    # Without any image, a background image cannot be told from a missing one.
    shutil.rmtree(tmp_path / "images")
    assert not load(tmp_path, image_size=SAMPLES[0][1]).row_errors


def test_listed_background_image_that_is_missing_is_reported(tmp_path):
    samples = [SAMPLES[0], ("gone", (99, 99), [])]
    voc = save_voc(tmp_path / "voc", samples, train=["im0", "gone"])
    save_images(voc / "JPEGImages", samples[:1])
    yolo = save_yolo(tmp_path / "yolo", samples, images=".", labels=".")
    write_file(yolo / "train.txt", "im0.jpg\ngone.jpg")
    (yolo / "gone.jpg").unlink()
    for source in (voc, yolo):
        assert get_row_error_codes(load(source)) == {"gone.jpg:1": "label-without-image"}


def test_listed_images_that_resolve_to_one_file_are_an_error(tmp_path):
    save_yolo(tmp_path, images=".", labels=".")
    write_file(tmp_path / "train.txt", "day/im0.jpg\nnight/im0.jpg\n")
    with pytest.raises(InputError, match=r"day/im0\.jpg and night/im0\.jpg both resolve"):
        load(tmp_path)


@pytest.mark.parametrize("prefix", ["", "renamed/", "C:\\data\\renamed\\"])
def test_darknet_lists_are_splits_and_never_labels(tmp_path, prefix):
    save_yolo(tmp_path, images=".", labels=".")
    write_file(tmp_path / "parts.names", "\n".join(CLASS_NAMES))
    image_counts = {"train": 2, "train2": 3, "test": 1, "full": 5}
    for name, count in image_counts.items():
        write_file(tmp_path / f"{name}.txt", "".join(f"{prefix}im{n}.jpg\n" for n in range(count)))
    for split, count in (image_counts | {None: 2, "all": 6}).items():
        dataset = load(tmp_path, split=split)
        assert (extract_rows(dataset), dataset.row_errors) == (
            build_expected_rows(SAMPLES[:count]),
            {},
        )


def test_darknet_data_file_names_the_lists_and_classes(tmp_path):
    save_yolo(tmp_path, images="obj", labels="obj")
    write_file(tmp_path / "cfg/parts.names", "\n".join(CLASS_NAMES))
    write_file(tmp_path / "lists/fit.txt", "obj/im0.jpg\nobj/im1.jpg\n")
    text = "classes= 3\n# valid = old.txt\ntrain = /darknet/lists/fit.txt\nnames = cfg/parts.names"
    config = write_file(tmp_path / "parts.data", text)
    assert (
        extract_rows(load(config))
        == extract_rows(load(tmp_path))
        == build_expected_rows(SAMPLES[:2])
    )
    assert load(config).source_infos[0].split_names == ["train"]
    files = summarize_counts(load(config).source_infos[0].accounting.files)
    assert files == {"read": 7, "reported": 0, "in-no-split": 8}


def test_conflicting_names_files_are_ambiguous(tmp_path):
    write_file(save_yolo(tmp_path) / "classes.txt", "\n".join(CLASS_NAMES))
    write_file(tmp_path / "obj.names", "\n".join(CLASS_NAMES))
    assert load(tmp_path).category_names == CLASS_NAMES
    write_file(tmp_path / "obj.names", "\n".join(reversed(CLASS_NAMES)))
    with pytest.raises(InputError, match=r"classes\.txt, obj\.names"):
        load(tmp_path)


@pytest.mark.parametrize("name", ["_annotations.coco.json", "_annotations.csv"])
def test_roboflow_directory_has_one_annotation_file_for_each_split(tmp_path, name):
    for split, samples in (("train", SAMPLES[:4]), ("valid", SAMPLES[4:])):
        path = save_images(tmp_path / split, samples) / name
        save_json(path, build_coco(samples)) if "coco" in name else write_file(
            path, format_csv(samples)
        )
    write_file(tmp_path / "README.roboflow.txt", "Exported in 2021")
    dataset = load(tmp_path)
    assert (
        extract_rows(dataset)
        == extract_rows(load(tmp_path / "train"))
        == build_expected_rows(SAMPLES[:4])
    )
    assert extract_rows(load(tmp_path, split="val")) == build_expected_rows(SAMPLES[4:])
    assert extract_rows(load(tmp_path, split="all")) == build_expected_rows()
    [info] = dataset.source_infos
    assert (info.split, info.split_names) == ("train", ["train", "valid"])
    assert summarize_counts(info.accounting.files) == {
        "read": 5,
        "reported": 0,
        "other-split": 3,
        "not-labels": 1,
    }


@pytest.mark.parametrize("has_config", [True, False])
def test_yolo_totals_cover_every_file_and_row(tmp_path, has_config):
    save_yolo(tmp_path, SAMPLES[:2], transform=lambda text: f"# header\n{text}\n0 .5\n")
    save_yolo(tmp_path, SAMPLES[2:3], images="images/val", labels="labels/val")
    save_images(tmp_path / "images/train", SAMPLES[3:4])
    save_images(tmp_path / "raw", SAMPLES[4:5])
    write_file(tmp_path / "labels/train/orphan.txt", "0 .5 .5 .2 .2")
    write_file(tmp_path / "labels/train/empty.txt", "")
    write_file(tmp_path / "images/train/im0.txt", "a caption")
    write_file(tmp_path / "README.md", "Parts")
    write_file(tmp_path / ".DS_Store", "")
    if has_config:
        save_yaml(tmp_path, extra_yaml="val: images/val")
    else:
        write_file(tmp_path / "classes.txt", "\n".join(CLASS_NAMES))
    accounting = load(tmp_path).source_infos[0].accounting
    assert accounting.files.total == sum(path.is_file() for path in tmp_path.rglob("*"))
    assert summarize_counts(accounting.files) == {
        "read": 6,
        "reported": 1,
        "other-split": 2,
        "unlabelled-image": 1,
        "empty-without-image": 1,
        "superseded": 1,
        "not-labels": 1,
        "hidden": 1,
    }
    assert summarize_counts(accounting.rows) == {"read": 6, "reported": 3, "blank-or-comment": 4}


def test_voc_totals_cover_every_file_and_row(tmp_path):
    save_images(save_voc(tmp_path, train=["im0", "im1", "im2"], val=["im3"]) / "JPEGImages")
    write_file(tmp_path / "Annotations/im1.xml", "<annotation>")
    write_file(tmp_path / "Annotations/im2.xml", format_voc((99, 99), [("nut", 1, "n/a", 9, 9)]))
    accounting = load(tmp_path).source_infos[0].accounting
    assert accounting.files.total == sum(path.is_file() for path in tmp_path.rglob("*"))
    assert summarize_counts(accounting.files) == {
        "read": 6,
        "reported": 1,
        "other-split": 3,
        "in-no-split": 4,
    }
    assert summarize_counts(accounting.rows) == {"read": 3, "reported": 1}
