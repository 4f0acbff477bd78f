"""Tables: column roles, quoting, splits, class ids, JSON Lines and DataFrames."""

import csv
import io
import json

import numpy as np
import pandas as pd
import pytest
from annotation_support import get_annotation_findings
from hypothesis import given
from hypothesis import strategies as st
from label_sets import build_expected_rows, extract_rows, format_csv, write_file

from deltastats import InputError, load
from deltastats.datasets.accounting import InputCounts, SkipRule
from deltastats.datasets.formats.unsupported import describe_unsupported_content

CORNERS = "xmin,ymin,xmax,ymax"


@pytest.fixture
def load_lines(tmp_path):
    def load_from_file(*lines, name="a.csv", **options):
        path = write_file(tmp_path / name, "\n".join(lines) + "\n")
        return load(path, **{"image_size": (640, 480)} | options)

    return load_from_file


def get_class_names(dataset):
    return [row[3] for row in extract_rows(dataset)]


def get_category_ids(dataset):
    return {category.name: category.id for category in dataset.categories if category.is_listed}


def get_error_reasons(dataset):
    return {dataset.annotations.ids[i]: error.reason for i, error in dataset.row_errors.items()}


@pytest.mark.parametrize(
    ("header", "cells"),
    [
        ("width,height", "300,200"),
        ("height,width", "200,300"),
        ("image_width,image_height", "300,200"),
        ("img_h,img_w", "200,300"),
        ("w,h", "300,200"),
    ],
)
def test_image_width_and_height_keep_their_axes(load_lines, header, cells):
    dataset = load_lines(f"image,{CORNERS},{header}", f"a.jpg,0.5,0.25,1,0.5,{cells}")
    assert extract_rows(dataset) == [("a.jpg", 300, 200, "object", 150, 50, 300, 100)]


def test_quote_inside_an_unquoted_cell_is_text(load_lines):
    names = ['pipe 2"', "valve", "valve", 'pipe 2"', "valve"]
    rows = (f"{index}.jpg,1,1,9,9,{name}" for index, name in enumerate(names))
    assert get_class_names(load_lines(f"image,{CORNERS},class", *rows)) == names


def test_unclosed_quote_invalidates_only_its_row(load_lines):
    rows = 'a,1,1,9,9,nut,"bent', "b,1,1,9,9,nut,", 'c,1,1,9,9,nut,"new"'
    dataset = load_lines(f"image,{CORNERS},class,note", *rows)
    assert dataset.images.names == ["b", "c"]
    assert "unclosed" in get_error_reasons(dataset)["a.csv:2"]


def test_row_with_more_cells_than_the_header_is_reported(load_lines):
    dataset = load_lines(f"image,{CORNERS},class", "a,1,1,9,9,bolt, large", "b,1,1,9,9,nut,,")
    assert get_class_names(dataset) == ["nut"]
    assert get_error_reasons(dataset) == {"a.csv:2": "has 7 cells, expected 6"}


awkward_names = st.text("ab\"', ;\t|\né#", min_size=1, max_size=6).map(lambda text: f"x{text}x")


@given(
    st.lists(st.tuples(awkward_names, awkward_names), min_size=1, max_size=6),
    st.sampled_from(",;\t|"),
    st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
)
def test_output_of_the_csv_module_round_trips(tmp_path_factory, names, delimiter, quoting):
    rows = [(image, 90, 70, name, 2, 3, 20 + i, 30) for i, (image, name) in enumerate(names)]
    text = io.StringIO()
    header = f"filename,width,height,class,{CORNERS}".split(",")
    csv.writer(text, delimiter=delimiter, quoting=quoting).writerows([header, *rows])
    dataset = load(write_file(tmp_path_factory.getbasetemp() / "round_trip.csv", text.getvalue()))
    assert extract_rows(dataset) == sorted(rows)


def test_two_class_candidates_need_the_column_option(load_lines):
    lines = f"image,file_type,object_type,{CORNERS}", "a.jpg,jpg,cat,1,1,9,9"
    with pytest.raises(InputError, match="file_type, object_type; pass --column class=NAME"):
        load_lines(*lines)
    assert get_class_names(load_lines(*lines, columns={"class": "object_type"})) == ["cat"]
    assert get_class_names(load_lines(*lines, columns={"class": ""})) == ["object"]


def test_same_frame_number_in_two_videos_needs_the_column_option(load_lines):
    lines = f"video,frame,{CORNERS}", "v1,1,1,1,9,9", "v2,1,1,1,9,9"
    with pytest.raises(InputError, match=r"directory=video for two, or --column image=frame"):
        load_lines(*lines)
    assert load_lines(*lines, columns={"directory": "video"}).images.names == ["v1/1", "v2/1"]
    assert load_lines(*lines, columns={"image": "frame"}).images.names == ["1"]
    assert load_lines(*lines[:2], "v1,2,1,1,9,9").images.names == ["1", "2"]


def test_column_option_names_an_unrecognized_header(load_lines):
    lines = "Bild;links;oben;Breite;Höhe;Art", "a.jpg;2;3;20;30;nut"
    roles = ["image", "xmin", "ymin", "box_width", "box_height", "class"]
    dataset = load_lines(*lines, columns=dict(zip(roles, lines[0].split(";"), strict=True)))
    assert extract_rows(dataset) == [("a.jpg", 640, 480, "nut", 2, 3, 22, 33)]
    with pytest.raises(InputError, match="no column 'Foto' for --column image; its columns are: B"):
        load_lines(*lines, columns={"image": "Foto"})
    with pytest.raises(InputError, match="unknown role 'photo'; expected one of image, "):
        load_lines(*lines, columns={"photo": "Bild"})


def test_column_option_on_the_command_line(cli, tmp_path):
    write_file(tmp_path / "a.csv", format_csv().replace("filename", "photo", 1))
    assert "--column" in cli("compute", "a.csv", code=2).stderr
    output = cli("compute", "a.csv", "--column", "image=photo", "--json", "-").stdout
    assert json.loads(output)["data"]["used_boxes"] == 18


def test_boxes_with_a_size_and_an_angle_are_rotated(load_lines):
    header = "image,cx,cy,w,h,angle"
    with pytest.raises(InputError, match="rotated boxes: column angle is not 0 in 1 of 2 rows"):
        load_lines(header, "a,50,50,40,10,45", "a,50,50,40,10,0")
    assert load_lines(header, "a,50,50,40,10,45", columns={"angle": ""}).valid_mask.all()
    assert load_lines(header, "a,50,50,40,10,0").valid_mask.all()


def test_flags_are_read_and_unread_columns_are_counted(load_lines):
    header = f"image,{CORNERS},difficult,ignore,truncated,IsOccluded,angle,note"
    rows = "empty.jpg,,,,,,,,,,", "a,1,1,9,9,1,0,true,-1,0,", "b,1,1,9,9,0,1,0,1,0,bent"
    dataset = load_lines(header, *rows, "c,1,1,90,90,0,0,0,0,45,")
    annotations = dataset.annotations
    assert (
        annotations.difficult_mask.tolist()
        == annotations.truncated_mask.tolist()
        == [True, False, False]
    )
    assert (
        annotations.ignore_mask.tolist()
        == annotations.occluded_mask.tolist()
        == [False, True, False]
    )
    assert dataset.source_infos[0].unread_fields == {"angle": 3, "note": 1}
    assert get_annotation_findings(dataset)["ignored-rotation"].annotation_ids == ["a.csv:5"]


@pytest.mark.parametrize(
    ("header", "cells", "expected"),
    [
        ("class_id", ["10", "2", "2.0", "0"], {"0": 0, "2": 2, "10": 10}),
        ("class", ["10", "2"], {"2": 2, "10": 10}),
        ("class,class_id", ["cat,7", "dog,3", "cat,7"], {"cat": 7, "dog": 3}),
        ("class,class_id", ["cat,7", "dog,7"], {"cat": 1, "dog": 2}),
        ("class,class_id", ["cat,7", "cat,8"], {"cat": 1}),
        ("class", ["10", "cat"], {"10": 1, "cat": 2}),
    ],
)
def test_numeric_class_ids_are_kept_if_they_identify_the_classes(
    load_lines, header, cells, expected
):
    dataset = load_lines(f"image,{CORNERS},{header}", *(f"a,1,1,9,9,{cell}" for cell in cells))
    assert get_category_ids(dataset) == expected


@pytest.mark.parametrize(("split", "image"), [("train", "a"), ("val", "b")])
def test_splits_share_class_ids_and_report_rows_without_a_split(load_lines, split, image):
    rows = "a,1,1,9,9,dog,train", "", "b,1,1,9,9,cat,val", "c,1,1,9,9,cat,"
    dataset = load_lines("Parts", f"image,{CORNERS},class,split", *rows, split=split)
    assert dataset.images.names == [image]
    assert get_category_ids(dataset) == {"cat": 1, "dog": 2}
    assert get_error_reasons(dataset) == {"a.csv:6": "has no split"}
    skipped = {SkipRule.HEADER: 2, SkipRule.BLANK: 1, SkipRule.OTHER_SPLIT: 1}
    assert dataset.source_infos[0].accounting.rows == InputCounts(6, 1, 1, skipped)


def test_headerless_file_obeys_the_box_format(load_lines):
    line = "a.jpg,10,20,30,40,nut"
    assert extract_rows(load_lines(line))[0][4:] == (10, 20, 30, 40)
    assert extract_rows(load_lines(line, box_format="xywh"))[0][4:] == (10, 20, 40, 60)


def test_sku110k_columns(load_lines):
    dataset = load_lines("a.jpg,10,20,30,40,item,320,240")
    assert extract_rows(dataset) == [("a.jpg", 320, 240, "item", 10, 20, 30, 40)]


def test_rsna_columns(load_lines):
    dataset = load_lines("patientId,x,y,width,height,Target", "s1,,,,,0", "s2,2.0,3.0,20.0,30.0,1")
    assert dataset.images.names == ["s1", "s2"]
    assert extract_rows(dataset) == [("s2", 640, 480, "object", 2, 3, 22, 33)]


@pytest.mark.parametrize("name", ["metadata.jsonl", "labels"])
def test_json_lines(load_lines, name):
    records = [
        {"file_name": "a", "objects": {"bbox": [[1, 2, 3, 4], [5, 6, 7, 8]], "category": [0, 3]}},
        {"file_name": "b", "objects": {"bbox": [], "category": []}},
        {"file_name": "c", "objects": [{"bbox": [1.234, 2, 3, 4], "category": 3}]},
        {"file_name": "d", "objects": {"bbox": [[1, 2, 3, 4]], "category": []}},
        {"file_name": "e", "bbox": [1, 2, 3, 4, 45], "category": 0},
    ]
    dataset = load_lines(*map(json.dumps, records), "", '{"file_name": "cut', name=name)
    assert dataset.images.names == ["a", "b", "c", "e"]
    assert dataset.annotations.ids[:3] == [f"{name}:1", f"{name}:1#2", f"{name}:3"]
    assert dataset.annotations.xywh[:, 1:3].T.tolist() == [[5, 6, 7, 8], [1.234, 2, 3, 4]]
    assert get_category_ids(dataset) == {"0": 0, "3": 3}
    causes = ["equal length", "rotated", "not valid JSON"]
    assert all(c in r for c, r in zip(causes, get_error_reasons(dataset).values(), strict=True))
    assert dataset.source_infos[0].accounting.rows == InputCounts(8, 4, 3, {SkipRule.BLANK: 1})


def test_json_lines_with_numbers_as_text_and_a_comment(load_lines):
    line = json.dumps({"file_name": "a", "bbox": ["1", "2", "3", "4"]})
    dataset = load_lines(f"// exported\r{line}", name="a.jsonl")
    assert extract_rows(dataset) == [("a", 640, 480, "object", 1, 2, 4, 6)]
    assert list(get_error_reasons(dataset)) == ["a.jsonl:1"]


def test_data_frame_equals_its_csv_file():
    frame = pd.read_csv(io.StringIO(format_csv() + "empty.jpg,50,50,,,,,\n"))
    for source in (frame, frame.convert_dtypes(), frame.set_index("filename")):
        dataset = load(source)
        assert extract_rows(dataset) == build_expected_rows()
        assert dataset.images.names[-1] == "empty.jpg"
        assert dataset.annotations.ids[0] == "data:0"


def test_data_frame_with_array_cells_and_named_columns():
    frame = pd.DataFrame({"photo": ["a"], "bbox": [np.array([2, 3, 20, 30], np.float32)]})
    dataset = load(frame, columns={"image": "photo"}, image_size=(90, 70))
    assert extract_rows(dataset) == [("a", 90, 70, "object", 2, 3, 22, 33)]
    with pytest.raises(InputError, match="two columns named 'photo'"):
        load(frame[["photo", "photo", "bbox"]])
    with pytest.raises(InputError, match="has no boxes"):
        load(frame[:0])


def test_coco_annotations_are_counted():
    annotations = [{"image_id": 1, "bbox": [1, 2, 3, 4]}] * 2
    annotations += [None, {"image_id": 1}, {"image_id": 9, "bbox": [1, 2, 3, 4]}]
    dataset = load({"images": [{"id": 1, "width": 9, "height": 9}], "annotations": annotations})
    assert dataset.source_infos[0].accounting.rows == InputCounts(total=5, read=2, reported=3)


UNSUPPORTED_FILES = {
    "LabelMe": '{"shapes": [{"label": "a", "shape_type": "rectangle"}], "imagePath": "a.jpg"}',
    "Label Studio": '[{"result": [{"original_width": 9, "value": {"rectanglelabels": ["a"]}}]}]',
    "Create ML": '[{"image": "a.jpg", "annotations": [{"label": "a", "coordinates": {"x": 1}}]}]',
    "CVAT": '<annotations>\n<version>1.1</version>\n<image id="0"/></annotations>',
    "KITTI": "Van 0.00 0 1.5 10.0 20.0 70.0 90.0 1.5 1.6 3.9 2.0 1.7 20.0 -1.2\n",
    "VisDrone": "10,20,60,90,1,4,0,0\n",
    "WIDER FACE": "0--Park/a.jpg\n1\n20 30 40 50 0 0 0 0 0 0\n",
    "Keras YOLO": "a.jpg 20,30,80,90,0 100,40,160,120,1\nb.jpg 1,1,9,9,0\n",
    "DOTA": "gsd:0.1\n1 1 9 2 8 9 0 8 ship 0\n",
}


@pytest.mark.parametrize("name", UNSUPPORTED_FILES)
def test_unsupported_format_is_named(load_lines, name):
    with pytest.raises(InputError, match=f"is in {name} .*format, which is not supported; "):
        load_lines(UNSUPPORTED_FILES[name], name="labels")


@pytest.mark.parametrize("text", [format_csv(), "0 0.5 0.5 0.1 0.1\n", '{"annotations": []}'])
def test_supported_formats_match_no_unsupported_one(text):
    assert describe_unsupported_content(text.encode()) is None
