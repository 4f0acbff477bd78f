"""Decoding a COCO file in runs gives the dataset, or the error, of decoding it whole."""

import gzip
import json
import math
import os
import random
import re
import subprocess
import sys
import tracemalloc

import pytest
from dataset_support import read_outcome

from deltastats.datasets import json_file
from deltastats.datasets.file_content import FileContent
from deltastats.datasets.formats.coco import runs
from deltastats.datasets.options import ReadOptions
from deltastats.datasets.sources import read_dataset
from deltastats.utils import processes

FALSE_CUTS = ['},{"image_id":1},', '\\"},{', "],NaN,", "é\\", [{"image_id": 1}, {"image_id": 2}]]
NONSTANDARD_VALUES = {
    "id": [None, "7", 1.5, [1], math.nan],
    "image_id": [99, "1", 1.0, None, {}],
    "category_id": [99, "1", "cat", None],
    "bbox": [None, [[1, 2, 3, 4]], "1 2 3 4", [1, 2, 3, 4, 5], [1, math.inf, 3, 4], [1, 2, 3, 4]],
    "area": [None, 0, "12", -math.inf, 10**400],
    "iscrowd": [1, "yes", None],
    "ignore": [1, ""],
    "segmentation": [
        [],
        [1, 2, 3, 4, 5, 6],
        [[1, 2]],
        {"size": [48, 64], "counts": [3072]},
        {"size": [48, 64], "counts": "PP3"},
        {"size": [4, 4], "counts": [16]},
        {"size": ["48", 64], "counts": "PP3"},
    ],
    "keypoints": [[1, 2, 2] * 11, [0, 0, 0], "none"],
    "attributes": [{"rotation": 30}, *FALSE_CUTS],
    "note": FALSE_CUTS,
}


def generate_annotation(rng, annotation_id):
    if rng.random() < 0.02:
        return rng.choice([None, 7, *FALSE_CUTS])
    annotation = {
        "id": annotation_id,
        "image_id": rng.randrange(4),
        "category_id": 1,
        "bbox": [round(rng.uniform(1, 20), 1) for _ in range(4)],
        "segmentation": [[1, 2, 3, 4, 5, 6]],
    }
    for key in rng.sample(list(NONSTANDARD_VALUES), rng.choice([0, 0, 1, 3])):
        annotation[key] = rng.choice(NONSTANDARD_VALUES[key])
    return dict(rng.sample(list(annotation.items()), len(annotation) - (rng.random() < 0.05)))


def generate_document(rng):
    """Return a COCO file with its keys in any order, some repeated, and sometimes corrupted."""

    def generate_annotations(count):
        return [generate_annotation(rng, index) for index in range(count)]

    images = [{"id": index, "image_id": index, "width": 64, "height": 48} for index in range(4)]
    members = [
        ("annotations", generate_annotations(30)),
        ("images", images),
        ("categories", [{"id": 1, "name": "cat"}]),
    ]
    optional_members = [
        ("annotations", rng.choice([generate_annotations(8)] * 4 + [None, [], 5])),
        ("images", rng.choice([images[:2], None])),
        ("predictions", generate_annotations(8)),
        ("info", {"annotations": generate_annotations(8)}),
    ]
    members += rng.sample(optional_members, rng.randrange(3))
    rng.shuffle(members)
    style = rng.choice([{}, {"indent": 1}, {"separators": (",", ":"), "ensure_ascii": False}])
    text = ",".join(f'"{key}":{json.dumps(value, **style)}' for key, value in members)
    content = bytearray(f"{{{text}}}".encode())
    if rng.random() < 0.4:
        start = rng.randrange(len(content))
        end = rng.choice([start, start + 1, len(content)])
        content[start:end] = rng.choice([b"", b",", b'"', b"]", b"}", b"]}", b"\xff", b"\\"])
    return bytes(content)


def use_small_runs(monkeypatch, run_bytes):
    monkeypatch.setattr(runs, "RUN_BYTES", run_bytes)
    monkeypatch.setattr(runs, "MIN_BYTES_PER_PROCESS", 1)
    monkeypatch.setattr(json_file, "HEAD_BYTES", 0)


def write_standard_file(path, count=200, point_count=3):
    annotation = {"segmentation": [[1.25, 2.25] * point_count], "image_id": 1, "bbox": [1, 2, 9, 9]}
    annotations = [annotation | {"id": index} for index in range(count)]
    images = [{"id": 1, "width": 64, "height": 48}]
    path.write_text(json.dumps({"images": images, "annotations": annotations}))
    return path


@pytest.mark.parametrize("cut_pattern", [runs._CUT_PATTERN, re.compile(b",")], ids=["real", "any"])
def test_runs_match_whole_file_decoding(tmp_path, monkeypatch, cut_pattern):
    path, outcomes = tmp_path / "a.json", []
    for seed in range(100):
        rng = random.Random(seed)
        path.write_bytes(generate_document(rng))
        outcomes.append(read_outcome(path))
        with monkeypatch.context() as patch:
            use_small_runs(patch, rng.choice([40, 150, 600]))
            patch.setattr(runs, "_CUT_PATTERN", cut_pattern)
            assert read_outcome(path) == outcomes[-1], seed
    assert sum(isinstance(outcome, dict) for outcome in outcomes) > 50
    assert sum("column" in outcome for outcome in outcomes) > 10


def test_workers_decode_their_runs(tmp_path, monkeypatch):
    path = write_standard_file(tmp_path / "a.json")
    expected, block_sizes, read_blocks = read_outcome(path), [], runs.read_blocks
    use_small_runs(monkeypatch, 500)
    monkeypatch.setattr(
        runs,
        "read_blocks",
        lambda entries: block_sizes.append(len(entries)) or read_blocks(entries),
    )
    # A module in the working directory must not shadow one that a worker imports.
    (tmp_path / "pickle.py").write_text("raise SystemExit")
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend("")
    assert read_outcome(path, process_count=2) == expected
    assert 80 < sum(block_sizes) < 120


def test_error_in_a_workers_run_has_the_position_in_the_file(tmp_path, monkeypatch):
    path = write_standard_file(tmp_path / "a.json")
    path.write_text(text := path.read_text().replace('"id": 170', '\n"id": ?'))
    use_small_runs(monkeypatch, 500)
    assert len(text) // 2 < text.index("?")
    assert "at line 2, column 7;" in read_outcome(path, process_count=2)


@pytest.mark.parametrize(
    ("module", "name", "value"),
    [
        (sys, "executable", "no-such-interpreter"),
        (sys, "executable", None),
        (processes, "_WORKER_SCRIPT", "raise SystemExit(1)"),
    ],
    ids=["missing", "embedded", "failing"],
)
def test_tasks_run_here_if_the_worker_fails(monkeypatch, module, name, value):
    monkeypatch.setattr(module, name, value)
    assert processes.map_in_processes(abs, range(-50_000, 0), 2) == list(range(50_000, 0, -1))


def test_exception_in_a_worker_is_raised_here():
    with pytest.raises(ValueError, match="'x'"):
        processes.map_in_processes(int, ["1", "x"], 2)


@pytest.mark.parametrize("source", ["a.json", "a.json.gz", "-", "/dev/stdin"])
def test_script_without_a_main_guard_runs_once(tmp_path, source):
    path = write_standard_file(tmp_path / "a.json")
    (tmp_path / "a.json.gz").write_bytes(gzip.compress(path.read_bytes()))
    (tmp_path / "script.py").write_text(
        "from deltastats.datasets import json_file, options, sources\n"
        "from deltastats.datasets.formats.coco import runs\n"
        "runs.RUN_BYTES, runs.MIN_BYTES_PER_PROCESS, json_file.HEAD_BYTES = 500, 1, 0\n"
        "print('start')\n"
        f"dataset = sources.read_dataset([{source!r}], options.ReadOptions(process_count=2))\n"
        "print(dataset.annotations.ids == list(range(200)))\n"
    )
    with path.open("rb") as stdin:
        command = [sys.executable, "-W", "error", "script.py"]
        result = subprocess.run(command, cwd=tmp_path, stdin=stdin, capture_output=True, text=True)
    assert (result.stdout, result.stderr) == ("start\nTrue\n", "")


@pytest.mark.parametrize("process_count", [1, 2])
@pytest.mark.parametrize("change", ["truncate", "overwrite", "replace"])
def test_file_that_changes_while_it_is_read_is_an_error(
    tmp_path, monkeypatch, change, process_count
):
    path, find_cuts = write_standard_file(tmp_path / "a.json"), runs._find_cuts
    os.utime(path, (0, 0))

    def find_cuts_and_change_file(content):
        cuts = find_cuts(content)
        if change == "replace":
            write_standard_file(tmp_path / "b.json").replace(path)
        else:
            path.write_bytes(b"" if change == "truncate" else path.read_bytes().replace(b"9", b"8"))
        return cuts

    use_small_runs(monkeypatch, 500)
    monkeypatch.setattr(runs, "_find_cuts", find_cuts_and_change_file)
    assert "a.json: changed while it was being read" in read_outcome(path, process_count)


def test_large_file_is_not_held_in_memory(tmp_path, monkeypatch):
    path = write_standard_file(tmp_path / "a.json", count=1000, point_count=300)
    assert isinstance(json_file.open_content(path), FileContent)
    monkeypatch.setattr(runs, "RUN_BYTES", 1 << 16)
    tracemalloc.start()
    try:
        read_dataset([path], ReadOptions())
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak_bytes < path.stat().st_size * 0.7
