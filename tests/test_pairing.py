"""The box-level diff of two versions of a dataset."""

import copy

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import make_coco

import deltastats
from deltastats.geometry.boxes import compute_iou
from deltastats.stats.pairing import overlap
from deltastats.stats.pairing.alignment import align_datasets, find_changed_boxes
from deltastats.stats.pairing.box_matching import ABSENT

FAST_OPTIONS = {"preset": "mmdet/retinanet", "augment": False}


def find_changes(before, after):
    versions = align_datasets(deltastats.load(before), deltastats.load(after))
    return set(map(tuple, find_changed_boxes(versions).T.tolist()))


def offset_annotation_ids(data):
    annotations = [a | {"id": 10**6 + a["id"]} for a in data["annotations"]]
    return data | {"annotations": annotations}


def test_change_types_are_counted_by_class_with_match_status():
    boxes = [[100.0 * n, 100, 80, 80] for n in range(5)]
    before = make_coco(boxes, [[9.0, 9, 90, 90]], names=("a", "b", "c"))
    for annotation in before["annotations"]:
        annotation["category_id"] = 1
    after = offset_annotation_ids(copy.deepcopy(before))
    _, shrunk, relabelled, crowd, removed, _ = after["annotations"]
    shrunk["bbox"] = [120.0, 120, 3, 3]
    relabelled["category_id"] = 2
    crowd["iscrowd"] = 1
    removed.update(bbox=[300.0, 300, 90, 70], category_id=3)
    after["images"][1] |= {"file_name": "other.jpg", "width": 500}

    pairing = deltastats.compare(before, after, **FAST_OPTIONS).pairing
    assert (pairing.added_images, pairing.removed_images) == (["other.jpg"], ["2.jpg"])
    assert (pairing.images_added, pairing.images_removed, pairing.unchanged) == (1, 1, 1)
    assert [
        (c.name, c.added, c.removed, c.moved, c.relabelled, c.relabelled_to)
        for c in pairing.classes
    ] == [("a", 1, 2, 1, 2, 0), ("b", 0, 0, 0, 0, 1), ("c", 1, 0, 0, 0, 0)]
    assert [(box.change, box.status_before, box.status_after) for box in pairing.boxes[:2]] == [
        ("relabelled", "threshold", "dropped"),
        ("removed", "threshold", None),
    ]
    (moved,) = (box for box in pairing.boxes if box.change == "moved")
    assert (moved.status_before, moved.status_after) == ("threshold", "forced")
    assert (moved.before.annotation_id, moved.after.bbox) == (2, [120, 120, 3, 3])
    assert sum(transition.boxes for transition in pairing.statuses) == pairing.changed == 7


def test_statuses_equal_the_boxes_table(example):
    later = copy.deepcopy(example)
    for annotation in later["annotations"][::7]:
        annotation["bbox"][2] /= 6
    pairing = deltastats.compare(example, later, changes=None, **FAST_OPTIONS).pairing
    assert pairing.moved == len(pairing.boxes) == len(later["annotations"][::7])
    for data, side in ((example, "before"), (later, "after")):
        status = deltastats.boxes(data, **FAST_OPTIONS).set_index("annotation_id").status
        for box in pairing.boxes:
            assert getattr(box, f"status_{side}") == status[getattr(box, side).annotation_id]


@pytest.mark.parametrize(
    "bbox",
    [[12.0, 13, 70, 90], [10.0, 10, 0, 80], [300.0, 300, 80, 80], [90.0, 90, -80, -80]],
    ids=["resized", "zero width", "translated", "reversed"],
)
def test_a_moved_box_is_found_without_its_id(bbox):
    after = offset_annotation_ids(make_coco([[200.0, 9, 50, 50], bbox]))
    assert find_changes(make_coco([[10.0, 10, 80, 80], [200.0, 9, 50, 50]]), after) == {(0, 1)}


def test_annotation_id_is_the_fallback_pairing_rule():
    before, after = make_coco([[np.nan] * 4]), make_coco([[10.0, 10, 80, 80]])
    assert find_changes(before, after) == {(0, 0)}
    assert find_changes(before, offset_annotation_ids(after)) == {(0, ABSENT), (ABSENT, 0)}


@settings(max_examples=40)
@given(st.integers(0, 10**6), st.integers(0, 20), st.integers(0, 20))
def test_overlap_pairing_equals_naive_greedy_matching(seed, first_count, second_count):
    rng = np.random.default_rng(seed)
    groups = tuple(rng.integers(0, 3, count) for count in (first_count, second_count))
    boxes = tuple(rng.uniform(1, 50, (4, count)) for count in (first_count, second_count))
    first, second = (np.concatenate([b[:2], b[:2] + b[2:]]) for b in boxes)
    ious = np.where(
        groups[0][:, None] == groups[1], compute_iou(first[:, :, None], second[:, None]), 0
    )
    expected = set()
    while ious.any():
        row, column = np.unravel_index(ious.argmax(), ious.shape)
        expected.add((row, column))
        ious[row], ious[:, column] = 0, 0
    assert set(zip(*overlap.match_overlapping(groups, boxes, 0), strict=True)) == expected


@pytest.mark.parametrize("spread", [0, 400], ids=["one box repeated", "all in one image"])
def test_crowded_image_computes_a_linear_number_of_ious(spread, monkeypatch):
    batch_sizes = []
    monkeypatch.setattr(
        overlap, "compute_iou", lambda a, b: batch_sizes.append(a.shape[1]) or compute_iou(a, b)
    )
    boxes = 20 + np.random.default_rng(0).uniform(0, spread, (3000, 4)) / [1, 1, 9, 9]
    moved = offset_annotation_ids(make_coco((boxes + 0.3).tolist()))
    assert find_changes(make_coco(boxes.tolist()), moved) == {(n, n) for n in range(3000)}
    assert sum(batch_sizes) < 100 * len(boxes)


@pytest.mark.parametrize("factors", [(0.5, 0.5), (2, 0.5)], ids=["halved", "reshaped"])
def test_paired_test_detects_rare_class_drift(factors, example):
    later = copy.deepcopy(example)
    for data in (example, later):
        barriers = [a for a in data["annotations"] if a["category_id"] == 5]
        for annotation in barriers[8:]:
            annotation["category_id"] = 4
    for annotation in barriers[:8]:
        annotation["bbox"][2:] = np.multiply(annotation["bbox"][2:], factors).tolist()
    paired = deltastats.compare(example, later, **FAST_OPTIONS)
    assert [shift.group for shift in paired.drifted_groups] == ["category barrier"]
    assert not deltastats.compare(paired.first, paired.second).drift


def test_small_box_jitter_is_not_drift(example):
    later, rng = copy.deepcopy(example), np.random.default_rng(0)
    for annotation in later["annotations"]:
        offsets = rng.normal(0, 0.05, 4) * np.tile(annotation["bbox"][2:], 2)
        annotation["bbox"] = (annotation["bbox"] + offsets).tolist()
    comparison = deltastats.compare(example, later, **FAST_OPTIONS)
    assert not comparison.drift and "paired boxes" in comparison.tested
    assert comparison.pairing.moved > 0.99 * len(later["annotations"])


def test_disjoint_datasets_skip_the_paired_test(example):
    later = example | {
        "images": [i | {"file_name": f"b{i['id']}", "width": 9999} for i in example["images"]]
    }
    assert "paired boxes" in deltastats.check(later, example, **FAST_OPTIONS).comparison.untested
