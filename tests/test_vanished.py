"""Drift tests detect removed data, and report an untested statistic as skipped."""

import numpy as np
import pytest
from support import make_coco, take_first_images

import deltastats
from deltastats.stats.drift.shift import DriftScope, select_significant

ANCHORS = {"preset": "torchvision/retinanet", "augment": False}
NO_MEASURED_STAGE = {"preset": "original/rcnn", "augment": False}


def filter_annotations(data, predicate):
    return data | {"annotations": [a for n, a in enumerate(data["annotations"]) if predicate(n, a)]}


def get_drifted_statistics(result, test="counts"):
    return {(shift.group, shift.what) for shift in result.comparison.drift if shift.stage == test}


@pytest.fixture(params=[ANCHORS, NO_MEASURED_STAGE], ids=["anchors", "estimated"])
def baseline(request, example):
    return deltastats.compute(example, **request.param)


def test_removing_half_the_boxes_or_images_fails(example, baseline):
    boxes, images = (None, "boxes that train"), (None, "images")
    for later, expected in (
        (filter_annotations(example, lambda n, a: n % 2), {boxes}),
        (filter_annotations(example, lambda n, a: n < 4), {boxes}),
        (take_first_images(example, 100), {boxes, images}),
    ):
        result = deltastats.check(later, baseline)
        assert "counts" in [case.name for case in result.failures]
        assert get_drifted_statistics(result) == expected


def test_removed_class_is_reported(example, baseline):
    deleted = filter_annotations(example, lambda n, a: a["category_id"] != 3)
    result = deltastats.check(deleted, baseline)
    assert get_drifted_statistics(result) == {("category bus", "boxes that train")}
    assert result.comparison.only_first == ["bus"] and not result.passed
    assert deltastats.compare(result.report, baseline).only_second == ["bus"]
    assert deltastats.check(deleted, baseline, limits=deltastats.Limits(count=1)).passed


def test_boxes_changed_to_crowds_count_as_removed(example):
    baseline = deltastats.compute(example, **ANCHORS)
    for annotation in example["annotations"]:
        annotation["iscrowd"] = int(annotation["category_id"] == 4)
    assert get_drifted_statistics(deltastats.check(example, baseline)) == {
        ("category sign", "boxes that train")
    }


def test_subset_is_drift_where_a_new_sample_is_noise():
    def make_skewed_dataset(seed, step=1):
        rng = np.random.default_rng(seed)
        counts = [100, 60] + [2] * 10
        return make_coco(*(rng.uniform(20, 200, (n, 4)).tolist()[::step] for n in counts))

    baseline = deltastats.compute(make_skewed_dataset(0), **ANCHORS)
    assert get_drifted_statistics(deltastats.check(make_skewed_dataset(0, step=2), baseline))
    assert get_drifted_statistics(
        deltastats.check(filter_annotations(make_skewed_dataset(0), lambda n, a: n == 3), baseline)
    )
    assert not get_drifted_statistics(deltastats.check(make_skewed_dataset(1, step=2), baseline))


def test_growth_and_small_decreases_pass(example):
    whole, part = (
        deltastats.compute(d, **ANCHORS) for d in (example, take_first_images(example, 100))
    )
    assert deltastats.check(whole, part).passed
    assert deltastats.check(take_first_images(example, 180), whole).passed


@pytest.mark.parametrize("replaced", [False, True])
def test_removing_a_tenth_of_the_images_is_not_class_drift(replaced):
    def make_dataset(first, last):
        rare_boxes = {0: 8, 1: 8} | dict.fromkeys(range(20, 32), 1)
        boxes = [[[9.0 + n, 9.0 + k, 50, 50] for k in range(9)] for n in range(first, last)]
        dataset = make_coco(*boxes, names=("common", "rare"))
        for index, annotation in enumerate(dataset["annotations"]):
            image_index, box_index = divmod(index, 9)
            annotation["category_id"] = (
                2 if box_index < rare_boxes.get(first + image_index, 0) else 1
            )
        return dataset

    comparison = deltastats.compare(
        make_dataset(0, 100), make_dataset(10, 110 if replaced else 100), **ANCHORS
    )
    before, after = (
        report.census.classes["rare"].boxes for report in (comparison.first, comparison.second)
    )
    assert (before, after) == (28, 12)
    assert not [shift for shift in comparison.drift if shift.stage == "counts"]


def test_box_sizes_are_tested_with_no_measured_stage(example):
    baseline = deltastats.compute(example, **NO_MEASURED_STAGE)
    for annotation in example["annotations"]:
        if annotation["category_id"] == 2:
            annotation["bbox"][2:] = [side / 2 for side in annotation["bbox"][2:]]
    result = deltastats.check(example, baseline)
    assert "category person" in {group for group, _ in get_drifted_statistics(result, "sizes")}
    assert not result.passed


def test_untested_stage_is_skipped(example):
    result = deltastats.check(take_first_images(example, 5), take_first_images(example, 5))
    statuses = {case.name: (case.status, case.reason) for case in result.cases}
    assert statuses["roi1 drift"] == ("skip", "not tested: estimated")
    assert statuses["rpn drift"][0] == "skip" and "needs 20" in statuses["rpn drift"][1]
    assert "Not tested for drift: rpn" in str(result)


def test_census_matches_direct_computation(example):
    census = deltastats.compute(example, **ANCHORS).census
    sizes = {image["id"]: image["width"] * image["height"] for image in example["images"]}
    buses = [a for a in example["annotations"] if a["category_id"] == 3]
    image = np.array([a["image_id"] for a in buses])
    size = np.log([a["bbox"][2] * a["bbox"][3] / sizes[a["image_id"]] for a in buses]) / 2
    effective = len(buses) ** 2 / (np.bincount(image) ** 2).sum()
    residuals = np.bincount(image, size - size.mean())
    error = np.sqrt((residuals**2).sum() * effective / (effective - 1)) / len(buses)
    bus = census.classes["bus"]
    assert [bus.boxes, bus.effective_images, bus.log_size, bus.log_size_error] == pytest.approx(
        [len(buses), effective, size.mean(), error], abs=1e-5
    )


def make_shifts(sigmas, count=1, group=None):
    """Return `count` shifts of `sigmas` standard errors, with 1 degree of freedom."""
    shifts = DriftScope("rpn", group).measure_shift(
        "mean", (0, 1), change=sigmas, limit=1, error=1, degrees_of_freedom=1
    )
    return list(shifts) * count


def test_t_quantile_is_exact_for_few_images():
    # With 1 degree of freedom t is Cauchy, whose upper 0.1% starts at cot(0.001 π) = 318.3.
    assert select_significant(make_shifts(319), false_alarm_rate=0.004)
    assert not select_significant(make_shifts(318), false_alarm_rate=0.004)


@pytest.mark.parametrize(("group", "other_group"), [(None, "size small"), ("size small", None)])
def test_bonferroni_correction_counts_every_test_of_the_same_family(group, other_group):
    # 10 tests in the family: the critical value is cot(0.0001 π) = 3183.1.
    unchanged = make_shifts(0, count=9, group=group) + make_shifts(0, count=5, group=other_group)
    for sigmas, expected_count in ((3184, 1), (3183, 0)):
        shifts = make_shifts(sigmas, group=group) + unchanged
        assert len(select_significant(shifts, false_alarm_rate=0.004)) == expected_count
