"""CSV files."""

import gzip
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st
from label_sets import (
    SAMPLES,
    build_expected_rows,
    extract_rows,
    format_csv,
    get_row_error_codes,
    save_images,
    write_file,
)

from deltastats import InputError, load

TEXT = format_csv()
HEADER, BODY = TEXT.split("\n", 1)
VARIANTS = {
    "unchanged": TEXT,
    "semicolons": "sep=;\n" + TEXT.replace(",", ";"),
    "tabs": TEXT.replace(",", "\t"),
    "bars": TEXT.replace(",", "|"),
    "spaces": TEXT.replace(",", "  "),
    "padded": TEXT.replace(",", " , "),
    "quoted": re.sub("[^,\n]+", r'"\g<0>"', TEXT),
    "capitals": f"File Name,Width,Height,Class,X_Min (px),Y_Min,X_Max,Y_Max\n{BODY}",
    "CRLF and empty rows": TEXT.replace("\n", "\r\n,,,,,,,\r\n\r\n"),
    "title": f"[Draft] Parts, spring\n\n{TEXT}",
    "concatenated": format_csv(SAMPLES[:2]) + format_csv(SAMPLES[2:]),
    "index column": f",{HEADER}\n" + re.sub("(?m)^im", "7,im", BODY),
    "decimal commas": re.sub(r";(\d+)", r";\1,00", TEXT.replace(",", ";")),
    "note over two lines": TEXT.replace("\n", ",note\n", 1).replace("\nim1", ',"a,\nb"\nim1'),
    "no-break spaces": TEXT.replace(",333,", ",0\u00a0333,"),
    "UTF-16": TEXT.encode("utf-16"),
    "gzip": gzip.compress(TEXT.encode("utf-8-sig")),
}


@pytest.mark.parametrize("variant", VARIANTS)
def test_saved_variants_give_the_same_boxes(tmp_path, variant):
    dataset = load(write_file(tmp_path / "labels.csv", VARIANTS[variant]))
    assert extract_rows(dataset) == build_expected_rows()
    assert not dataset.row_errors
    counts = dataset.source_infos[0].accounting.rows
    assert counts.is_balanced
    assert counts.read == 18


LAYOUTS = {
    "": "{image},{x1},{y1},{x2},{y2},{name}",
    "image_path,xmin,ymin,xmax,ymax,label": "{image},{x1},{y1},{x2},{y2},{name}",
    "filename,cell_type,xmin,xmax,ymin,ymax": "{image},{name},{x1},{x2},{y1},{y2}",
    "image,x,y,width,height,class": "{image},{x1},{y1},{w},{h},{name}",
    "image,x0,y0,x1,y1,class": "{image},{x1},{y1},{x2},{y2},{name}",
    "image,x_center,y_center,w,h,class": "{image},{cx},{cy},{w},{h},{name}",
    "image,bbox,category": '{image},"[{x1}, {y1}, {w}, {h}]",{name}',
    "filename,width,height,class,xmin,ymin,xmax,ymax": "{image},{w},{h},{name},{x1},{y1},{x2},{y2}",
    "ImageID,LabelName,XMin,XMax,YMin,YMax": "{image},{name},{l:.6f},{r:.6f},{t:.6f},{b:.6f}",
}


@pytest.mark.parametrize("header", LAYOUTS)
def test_columns_are_found_by_the_header_and_sizes_in_the_images(tmp_path, header):
    lines = [header]
    for stem, (width, height), rows in SAMPLES:
        for name, x1, y1, x2, y2 in rows:
            values = {"image": f"{stem}.jpg", "name": name, "x1": x1, "y1": y1, "x2": x2, "y2": y2}
            values |= {"w": x2 - x1, "h": y2 - y1, "cx": (x1 + x2) / 2, "cy": (y1 + y2) / 2}
            values |= {"l": x1 / width, "r": x2 / width, "t": y1 / height, "b": y2 / height}
            lines.append(LAYOUTS[header].format(**values))
    path = write_file(tmp_path / "labels.csv", "\n".join(lines))
    assert (
        extract_rows(load(path, images=save_images(tmp_path / "elsewhere")))
        == build_expected_rows()
    )
    save_images(tmp_path)
    assert extract_rows(load(path)) == build_expected_rows()


def test_keras_retinanets_backgrounds_and_missing_images(tmp_path):
    save_images(tmp_path)
    text = "im0.jpg,,,,,\nim1.jpg,5,5,50,60,nut\ngone.jpg,5,5,50,60,nut\n"
    dataset = load(write_file(tmp_path / "labels.csv", text))
    assert dataset.images.names == ["im0.jpg", "im1.jpg"]
    assert get_row_error_codes(dataset) == {"labels.csv:3": "label-without-image"}


def test_invalid_rows_are_reported_and_the_rest_are_read(tmp_path):
    start = "im0.jpg,333,251"
    rows = [f"{start},nut,1,1,9", f"{start},nut,1,one,9,9", f"{start},,1,1,9,9", ",9,9,nut,1,1,5,5"]
    rows += ["im0.jpg,999,251,nut,1,1,9,9", f'{start},"nut,1,1,9,9', "Total,18"]
    first, rest = BODY.split("\n", 1)
    dataset = load(write_file(tmp_path / "a.csv", "\n".join([HEADER, first, *rows, rest])))
    assert extract_rows(dataset) == build_expected_rows()
    assert get_row_error_codes(dataset) == {f"a.csv:{line}": "broken-row" for line in range(3, 10)}
    assert len(dataset.images.ids) == 6


def test_a_split_column_and_crowds(tmp_path):
    text = "image,x1,y1,x2,y2,split,IsGroupOf\na,1,1,9,9,TRAIN,1\nb,1,1,9,9,test,0\n"
    path = write_file(tmp_path / "labels.csv", text)
    dataset = load(path, image_size=(50, 50))
    assert (dataset.images.ids, dataset.annotations.crowd_mask.tolist()) == (["a"], [True])
    assert load(path, image_size=(50, 50), split="test").images.ids == ["b"]


@pytest.mark.parametrize(
    ("cells", "expected"), [("1,234;9.5", 1234), ("1.234;9,5", 1234), ("1,234;9,5", 1.234)]
)
def test_unambiguous_numbers_determine_the_decimal_separator(tmp_path, cells, expected):
    path = write_file(tmp_path / "labels.csv", f"image;x1;y1;x2;y2\na.jpg;0;0;{cells}\n")
    assert load(path, image_size=(2000, 50)).annotations.xywh[2, 0] == expected


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("image;x1;y1;x2;y2\na.jpg;0;0;1,234;9\n", "1,234 on line 2, which could be a decimal"),
        ("image,xmin,x1,ymin,xmax,ymax\n", "could hold the xmin: xmin, x1"),
        ("image,x1,y1,x2,y2,x3,y3,x4,y4\n", "rotated"),
        ("bild,a,b,c,d,art\na.jpg,1,1,9,9,nut\n", "known header"),
        (HEADER, "has no boxes"),
        (f"{HEADER}\na.jpg,9,9,nut,1,1,5\n", r"no usable box: labels\.csv:2 has 3 of"),
    ],
)
def test_invalid_file_raises_with_the_cause(tmp_path, text, cause):
    with pytest.raises(InputError, match=cause):
        load(write_file(tmp_path / "labels.csv", text), image_size=(50, 50))


@given(st.integers(0, len(TEXT)), st.integers(0, 40), st.text(',;"\n\0 .-e9na', max_size=6))
def test_corrupt_text_gives_a_dataset_or_input_error(tmp_path_factory, start, length, patch):
    path = tmp_path_factory.getbasetemp() / "damaged.csv"
    try:
        dataset = load(write_file(path, TEXT[:start] + patch + TEXT[start + length :]))
    except InputError:
        assert start <= len(HEADER) or "9" in patch or "," in patch or "." in patch
    else:
        assert len(set(extract_rows(dataset)) & set(build_expected_rows())) >= 12
        assert dataset.source_infos[0].accounting.rows.is_balanced
