"""Findings on misspelled class names, and on category ids that follow another numbering."""

import pytest
from annotation_support import MMDET, get_annotation_errors, get_annotation_findings
from label_sets import write_file
from support import make_coco


def write_csv(directory, box_counts):
    names = [name for name, count in box_counts.items() for _ in range(count)]
    rows = (f"{index}.jpg,640,480,{name},9,9,90,90\n" for index, name in enumerate(names))
    header = "filename,width,height,class,xmin,ymin,xmax,ymax\n"
    write_file(directory / "labels.csv", header + "".join(rows))
    return directory / "labels.csv"


@pytest.mark.parametrize(
    ("common_name", "rare_name", "rare_count", "severity"),
    [
        ("bolt", "Bolt", 1, "error"),
        ("bolt", "BOLT", 19, "error"),
        ("traffic light", "traffic_light", 1, "error"),
        ("traffic light", "trafficlight", 1, "error"),
        ("bolt", "bolts", 4, "warning"),
        ("bolt", "blot", 1, "warning"),
        ("motorcycle", "motarcicle", 1, "warning"),
        ("bolt", "bolts", 5, None),
        ("horse", "mouse", 1, None),
        ("car", "cat", 1, None),
        ("K", "k", 1, None),
        ("class1", "class2", 1, None),
        ("speed 1-10", "speed 11-0", 5, None),
    ],
)
def test_similar_name_is_reported(common_name, rare_name, rare_count, severity, tmp_path):
    path = write_csv(tmp_path, {common_name: 20, rare_name: rare_count})
    finding = get_annotation_findings(path).get("similar-class")
    assert (finding and finding.severity) == severity
    if finding:
        assert finding.count == rare_count
        assert f'"{rare_name}" ({rare_count}) resembles "{common_name}" (20)' in finding.message


def test_names_in_the_class_list_are_intended(tmp_path):
    box_counts = {"bolt": 20, "Bolt": 1, "boat": 1}
    assert not get_annotation_findings(
        write_csv(tmp_path, box_counts), MMDET, {"classes": list(box_counts)}
    )


def test_rarest_class_is_the_one_that_exceeds_the_head(tmp_path):
    path = write_csv(tmp_path, {"Bolt": 1, "bolt": 12, "nut": 11})
    errors = get_annotation_errors(path, loader={"num_classes": 2})
    assert errors["background-label"].message.endswith("(Bolt: 1)")


@pytest.mark.parametrize(
    ("used_ids", "cause"),
    [((0, 1, 2), "contiguous indices"), ((0, 1, 6), "off by one"), ((1, 2, 50), "was removed")],
)
def test_unknown_category_names_the_numbering(used_ids, cause):
    data = make_coco(*([[9.0, 9, 50, 50]] for _ in used_ids), names=("nut", "bolt", "washer"))
    data["categories"][2]["id"] = 7
    for annotation, category_id in zip(data["annotations"], used_ids, strict=True):
        annotation["category_id"] = category_id
    assert cause in get_annotation_errors(data)["unknown-category"].cause
