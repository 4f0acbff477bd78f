"""Each figure in the sentences on the anchors is reproduced from the per-box table."""

import re

import numpy as np
import pytest
from shapes import make_scattered_dataset
from support import get_findings_by_code, get_shared_path

import deltastats
from deltastats.render.content.verdicts import build_report_verdicts

PRESETS = ["mmdet/retinanet", "mmdet/faster-rcnn", "detectron2/faster-rcnn", "mmdet/ssd300"]


def parse_fraction(text):
    return 1 if text == "All" else float(text.rstrip("%").split()[-1]) / 100


def evaluate_condition(text, boxes):
    """Return the mask of the `boxes` that satisfy `text`, and the values whose median it states."""
    sizes = np.sqrt(boxes.input_w * boxes.input_h)
    if match := re.match(r"are (under|over) ([\d.,]+) pixels", text):
        limit = float(match[2].replace(",", ""))
        return (sizes < limit if match[1] == "under" else sizes > limit), sizes
    if match := re.match(r"are over ([\d.]+) times as (wide|tall)", text):
        ratios = (boxes.input_w / boxes.input_h) ** (1 if match[2] == "wide" else -1)
        return ratios > float(match[1]), ratios
    assert text.startswith("reach IoU 0.5")
    return boxes.best_iou >= 0.5, None


def assert_cause_holds(cause, boxes):
    sentences = re.findall(r"(All|\d+%) of (?:the|these) boxes (.*?)\.(?: |$)", cause)
    assert sentences
    for fraction, text in sentences:
        if text.startswith("fall between"):  # The remainder after the other conditions.
            assert parse_fraction(fraction) <= (boxes.best_iou < 0.5).mean() + 0.01
            continue
        mask, values = evaluate_condition(text, boxes)
        assert parse_fraction(fraction) == pytest.approx(mask.mean(), abs=0.01)
        if values is not None:
            median = float(re.search(r"median ([\d.,]+)", text)[1].replace(",", ""))
            assert median == pytest.approx(
                values[mask].median(), abs=0.51 if median >= 10 else 0.06
            )


def assert_statements_hold(data, preset):
    report = deltastats.compute(data, preset=preset, augment=False)
    boxes = deltastats.boxes(data, preset=preset, augment=False).query("status != 'dropped'")
    unmatched, findings = boxes.query("status == 'unmatched'"), get_findings_by_code(report)
    (text,) = (view.text for view in build_report_verdicts(report) if "anchors" in view.headline)
    for iou, recall in re.findall(r"at IoU ([\d.]+): (\D*\d+%)", text):
        is_threshold = float(iou) == report.recipe.stages[report.stages[0].name].iou
        mask = boxes.status == "threshold" if is_threshold else boxes.best_iou >= float(iou)
        assert parse_fraction(recall) == pytest.approx(mask.mean(), abs=0.01)
    if finding := findings.get("poor-anchor-fit"):
        expected = (boxes.best_iou < 0.5).mean()
        assert parse_fraction(finding.message.split()[0]) == pytest.approx(expected, abs=0.01)
        assert_cause_holds(finding.cause, boxes)
    if len(unmatched):
        fraction = parse_fraction(re.search(r"Unmatched boxes: (\D*\d+%)", text)[1])
        assert fraction == pytest.approx(len(unmatched) / len(boxes), abs=0.01)
        assert findings["unmatched-box"].annotation_ids == list(unmatched.annotation_id)
        assert_cause_holds(findings["unmatched-box"].cause, unmatched)
    if finding := findings.get("unmatched-class"):
        classes = dict(re.findall(r"(\w+) \((\d+%)\)", finding.message))
        for name, fraction in classes.items():
            expected = (boxes[boxes.category == name].status == "unmatched").mean()
            assert parse_fraction(fraction) == pytest.approx(expected, abs=0.01)
        assert_cause_holds(finding.cause, unmatched[unmatched.category.isin(classes)])


@pytest.mark.parametrize("seed", range(16))
def test_statements_hold_on_random_shapes(seed):
    shapes = np.exp(np.random.default_rng(seed).uniform(np.log(5), np.log(600), (4, 2)))
    data = make_scattered_dataset(*shapes, images=20, jitter=0.4)
    assert_statements_hold(data, PRESETS[seed % len(PRESETS)])


@pytest.mark.parametrize("preset", PRESETS[:3])
@pytest.mark.parametrize("name", ["visdrone_50", "publaynet_samples"])
def test_statements_hold_on_public_data(name, preset):
    assert_statements_hold(deltastats.load(get_shared_path(f"data/exports/{name}.json")), preset)


def test_unmatched_count_is_reconciled_with_the_count_per_augmented_pass():
    data = make_scattered_dataset(*[(14, 14)] * 8, size=(333, 250), jitter=0.3)
    report = deltastats.compute(data, preset="mmdet/retinanet", input_size="250x333")
    finding, coverage = get_findings_by_code(report)["unmatched-box"], report.stages[0].coverage
    count_per_pass = round(coverage.boxes * coverage.unmatched)
    assert finding.count != count_per_pass
    assert f"an average pass has {count_per_pass} unmatched" in finding.message
