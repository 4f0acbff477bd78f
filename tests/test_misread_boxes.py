"""Boxes in another format are errors, in every label format. Valid overflow is not."""

import numpy as np
import pytest
from annotation_support import DETECTRON2, MMDET, get_annotation_errors, get_annotation_findings
from label_sets import write_file
from support import get_shared_path, make_coco

from deltastats import InputError, compute, fix

IMAGE_SIZE = np.array([640, 480])
ENCODERS = {
    "corner-format": lambda box: [*box[:2], *box[:2] + box[2:]],
    "centre-format": lambda box: [*box[:2] + box[2:] / 2, *box[2:]],
    "normalised-box": lambda box: list(box / np.tile(IMAGE_SIZE, 2)),
}


def make_random_boxes(seed, images=100, boxes=4, sides=(40, 200)):
    """Return (images, boxes, 4) x, y, w, h boxes that lie inside their images."""
    rng = np.random.default_rng(seed)
    wh = rng.uniform(*sides, (images, boxes, 2))
    return np.concatenate([rng.random(wh.shape) * (IMAGE_SIZE - wh), wh], axis=2)


def save_yolo_boxes(root, boxes, encode=ENCODERS["centre-format"], divisors=IMAGE_SIZE):
    for index, image_boxes in enumerate(boxes):
        rows = (encode(box) / np.tile(divisors, 2) for box in image_boxes)
        lines = (" ".join(["0", *(f"{value:.6f}" for value in row)]) for row in rows)
        write_file(root / f"labels/{index}.txt", "\n".join(lines))
    return root


def save_corner_csv(path, boxes):
    rows = [
        f"{index}.jpg,640,480,nut,{','.join(map(str, box))}"
        for index, image_boxes in enumerate(boxes)
        for box in image_boxes
    ]
    return write_file(path, "\n".join(["filename,width,height,class,xmin,ymin,xmax,ymax", *rows]))


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("damaged_count", [20, 50, 100])
@pytest.mark.parametrize("code", ENCODERS)
def test_wrong_format_in_a_fifth_or_more_reports_those_images(code, damaged_count, seed):
    boxes = make_random_boxes(seed, images=101)
    data = make_coco(
        *([ENCODERS[code](box) for box in image_boxes] for image_boxes in boxes[:damaged_count]),
        *boxes[damaged_count:],
    )
    reported_ids = set(get_annotation_errors(data)[code].image_ids)
    assert reported_ids <= set(range(1, damaged_count + 1 + (damaged_count == 100)))
    assert len(reported_ids) >= damaged_count * (0.5 if code == "centre-format" else 1)
    assert not set(get_annotation_errors(data)) & (set(ENCODERS) - {code})


def test_area_identifies_corners_that_stay_inside_the_image():
    boxes = make_random_boxes(0, images=20, boxes=1) * [0.2, 0.2, 1, 1] + [20, 20, 0, 0]
    data = make_coco(*boxes)
    for annotation, (box,) in zip(data["annotations"], boxes, strict=True):
        annotation["area"] = box[2] * box[3]
        if annotation["id"] <= 4:
            annotation["bbox"] = ENCODERS["corner-format"](box)
    assert get_annotation_errors(data)["corner-format"].image_ids == [1, 2, 3, 4]


def test_truncated_objects_identify_centers():
    truncated_boxes = [[600.0, 100 + 10 * n, 80, 60] for n in range(4)]
    data = make_coco(*([box] for box in truncated_boxes), *make_random_boxes(0, images=16, boxes=1))
    finding = get_annotation_errors(data)["centre-format"]
    assert "--box-format cxcywh" in finding.fix
    assert finding.message.endswith("in 4 of 20 images: 1 to 4")


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("boxes", [1, 4])
@pytest.mark.parametrize("edges", ["all", "right and bottom", "bottom"])
def test_valid_overflow_is_not_an_error(tmp_path, edges, boxes, seed):
    rng, image_boxes = np.random.default_rng(seed), make_random_boxes(seed, boxes=boxes)
    for box in image_boxes[:40, 0]:
        axis = 1 if edges == "bottom" else rng.integers(2)
        overflow = rng.uniform(0.02, 0.3 if edges == "right and bottom" else 0.5) * box[2 + axis]
        at_start = edges == "all" and rng.random() < 0.5
        box[axis] = -overflow if at_start else IMAGE_SIZE[axis] - box[2 + axis] + overflow
    assert set(get_annotation_findings(make_coco(*image_boxes), MMDET)) == {"past-edge"}
    assert set(
        get_annotation_findings(save_yolo_boxes(tmp_path, image_boxes), MMDET, image_size="640x480")
    ) <= {
        "past-edge",
        "unnamed-classes",
    }


@pytest.mark.parametrize("name", ["amodal_left", "amodal_portrait"])
def test_ambiguous_overflow_is_not_an_error(name):
    # These files name no image file, which is an error of another kind.
    assert set(get_annotation_errors(get_shared_path(f"cases/{name}.json"))) == {"absent-key"}


def test_one_accidental_click_is_not_reported_as_normalized():
    assert not get_annotation_errors(
        make_coco([[0.2, 0.3, 1.1, 1.2]], *make_random_boxes(0, images=20))
    )


def test_correct_box_format_option_resolves_the_error():
    data = make_coco(
        *(
            [ENCODERS["corner-format"](box) for box in image_boxes]
            for image_boxes in make_random_boxes(0)
        )
    )
    assert set(get_annotation_findings(data, MMDET, box_format="xyxy")) == {"other-box-format"}


def test_constant_image_id_is_an_error():
    data = make_coco(*make_random_boxes(0, images=20))
    for annotation in data["annotations"]:
        annotation["image_id"] = 3
    finding = get_annotation_errors(data)["piled-boxes"]
    assert (finding.image_ids, "same image_id" in finding.cause) == ([3], True)
    assert compute(data, preset="mmdet/ssd300").stages[0].verdict.reason == "suspect-input"


def test_single_labeled_image_is_not_a_constant_image_id():
    assert not get_annotation_errors(make_coco(make_random_boxes(0)[0], *[[]] * 30))


def test_mass_duplicate_is_an_error():
    finding = get_annotation_errors(make_coco([[9.0, 9, 80, 80]] * 1000))["duplicate-box"]
    assert (finding.count, "1,000 times" in finding.message) == (999, True)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(
    ("writer_options", "code", "advice"),
    [
        ({"encode": ENCODERS["corner-format"]}, "corner-format", "--box-format xyxy-norm"),
        ({"encode": list}, "xywh-format", "--box-format xywh-norm"),
        ({"divisors": IMAGE_SIZE[::-1]}, "swapped-size", "dividing x and w by the width"),
    ],
)
def test_misread_yolo_is_reported_and_not_converted(tmp_path, writer_options, code, advice, seed):
    root = save_yolo_boxes(tmp_path, make_random_boxes(seed, images=40), **writer_options)
    findings = get_annotation_errors(root, image_size="640x480")
    assert set(findings) - {"outside-image"} == {code}
    assert advice in findings[code].fix
    with pytest.raises(InputError, match=advice):
        fix(root, image_size="640x480", max_fraction=1)


@pytest.mark.parametrize("preset", [DETECTRON2, MMDET])
@pytest.mark.parametrize(
    ("encode", "code"), [(list, "xywh-format"), (ENCODERS["centre-format"], "centre-format")]
)
def test_sizes_in_corner_columns_are_reported_and_not_sorted(tmp_path, encode, code, preset):
    boxes = [map(encode, image_boxes) for image_boxes in make_random_boxes(0, images=20)]
    path = save_corner_csv(tmp_path / "labels.csv", boxes)
    assert set(get_annotation_errors(path, preset)) - {"degenerate-box"} == {code}
    with pytest.raises(InputError, match=code):
        fix(path, preset=preset, max_fraction=1)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("probability", [0.02, 0.5, 1])
def test_boxes_drawn_from_the_far_corner_are_not_reported_as_sizes(tmp_path, probability, seed):
    rng, boxes = np.random.default_rng(seed), make_random_boxes(seed, boxes=1)
    boxes[..., 2:] += boxes[..., :2]
    reversed_mask = rng.random(len(boxes)) < probability
    boxes[reversed_mask] = np.roll(boxes[reversed_mask], 2, axis=-1)
    assert not get_annotation_errors(save_corner_csv(tmp_path / "labels.csv", boxes))


def test_large_yolo_boxes_that_fit_two_formats_name_both(tmp_path):
    boxes = make_random_boxes(0, images=30, boxes=1, sides=(330, 460))
    findings = get_annotation_errors(save_yolo_boxes(tmp_path, boxes, list), image_size="640x480")
    assert findings["xywh-format"].fix.endswith("xywh-norm or xyxy-norm: both fit.")
