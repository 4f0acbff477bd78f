"""The files that `fix` writes and replaces, and their outcome in the real data loaders."""

import json
import os
import sys

import pytest
from fix_support import DETECTRON2, FAST_OPTIONS
from label_sets import SAMPLES, build_coco, save_voc, save_yolo
from pycocotools.coco import COCO
from support import DATA_DIRECTORY, REPOSITORY_ROOT, save_json

from deltastats import InputError, fix

sys.path.append(str(REPOSITORY_ROOT / "tools"))
from fix_outcome import fix_mutation, get_mutation_names, get_verdict
from mutations import generate_mutations

FAST_FLAGS = ("--preset", DETECTRON2, "--no-augment")


def load_copy(path):
    """Return the parsed copy without its marker."""
    data = json.loads(path.read_text())
    del data["deltastats_fix"]
    return data


@pytest.fixture
def broken_path(tmp_path):
    data = build_coco()
    data["annotations"][0]["bbox"][2] = 0
    data["annotations"][1]["image_id"] = "1"
    return save_json(tmp_path / "gt.json", data)


def test_copy_passes_check_and_a_second_run_writes_identical_bytes(cli, broken_path, tmp_path):
    cli("check", broken_path, *FAST_FLAGS, code=1)
    stdout = cli(
        "fix", broken_path, *FAST_FLAGS, "--output", "clean.json", "-v", "--json", "list.json"
    ).stdout
    assert "17 of 18 annotations kept" in stdout
    assert '2: image_id "1" → 1' in stdout
    cli("check", "clean.json", *FAST_FLAGS)
    change_list = json.loads((tmp_path / "list.json").read_text())
    assert [(c["action"], c["id"]) for c in change_list["changes"]] == [
        ("dropped", 1),
        ("mended", 2),
    ]
    for _ in range(2):
        again = cli(
            "fix", "clean.json", *FAST_FLAGS, "--output", "again.json", "--json", "list.json"
        )
        assert "No entry was changed" in again.stdout
    assert (tmp_path / "again.json").read_bytes() == (tmp_path / "clean.json").read_bytes()


def test_only_an_unedited_copy_of_the_same_source_is_replaced(cli, broken_path, tmp_path):
    clean, other = (
        tmp_path / "clean.json",
        save_json(tmp_path / "val.json", build_coco(SAMPLES[:2])),
    )

    def assert_rejected(source, output):
        before = output.read_bytes()
        error = cli("fix", source, *FAST_FLAGS, "--output", output, code=2).stderr
        assert output.read_bytes() == before
        return error

    assert "an input" in assert_rejected(broken_path, broken_path)
    assert "--force" in assert_rejected(broken_path, other)
    cli("fix", broken_path, *FAST_FLAGS, "--output", clean)
    save_json(broken_path, build_coco(SAMPLES[:3]))
    cli("fix", broken_path, *FAST_FLAGS, "--output", clean)
    assert load_copy(clean) == build_coco(SAMPLES[:3])
    assert "an input" in assert_rejected(clean, clean)
    assert "same source" in assert_rejected(other, clean)
    assert "--force" in cli("fix", broken_path, "-o", "x.json", "--json", clean, code=2).stderr
    clean.write_bytes(clean.read_bytes().replace(b"bolt", b"BOLT"))
    assert "unedited" in assert_rejected(broken_path, clean)
    cli("fix", broken_path, *FAST_FLAGS, "--output", clean, "--force")
    assert load_copy(clean) == build_coco(SAMPLES[:3])
    assert "an input" in cli("fix", clean, "--output", clean, "--force", code=2).stderr


def test_standard_input_and_output(cli, broken_path):
    result = cli("fix", "-", *FAST_FLAGS, "--output", "-", stdin=broken_path.read_bytes())
    assert len(json.loads(result.stdout)["annotations"]) == 17
    assert "Dropped" in result.stderr


def test_remaining_errors_are_printed(cli, tmp_path):
    data = build_coco()
    del data["images"][0]["file_name"]
    stdout = cli(
        "fix", save_json(tmp_path / "gt.json", data), *FAST_FLAGS, "-o", "clean.json"
    ).stdout
    assert "still fails" in stdout
    assert "left absent-key" in stdout


def test_marker_is_visible_and_ignored_by_pycocotools(broken_path, tmp_path):
    result = fix(broken_path, tmp_path / "clean.json", preset=DETECTRON2, **FAST_OPTIONS)
    text = (tmp_path / "clean.json").read_text()
    assert text.startswith('{"deltastats_fix": {"source":"gt.json"')
    assert text.endswith("}\n")
    assert str(tmp_path) not in text
    assert load_copy(tmp_path / "clean.json") == json.loads(result.content)
    assert len(COCO(tmp_path / "clean.json").anns) == 17


def test_reformatted_copy_gets_exactly_one_marker(broken_path, tmp_path):
    first, second = tmp_path / "first.json", tmp_path / "second.json"
    fix(broken_path, first, preset=DETECTRON2, **FAST_OPTIONS)
    first.write_text(json.dumps(json.loads(first.read_text()), indent=2, sort_keys=True))
    assert fix(first, second, preset=DETECTRON2, **FAST_OPTIONS).changes == []
    assert second.read_text().count("deltastats_fix") == 1


def test_copy_of_an_object_is_replaced_only_by_the_same_data(tmp_path):
    output, options = tmp_path / "clean.json", {"preset": DETECTRON2, **FAST_OPTIONS}
    for _ in range(2):
        fix(build_coco(), output, **options)
    with pytest.raises(InputError, match="same source"):
        fix(build_coco(SAMPLES[:2]), output, **options)
    fix(build_coco(SAMPLES[:2]), output, force=True, **options)
    assert load_copy(output) == build_coco(SAMPLES[:2])


def test_copy_is_recognized_after_a_move_but_not_for_another_split(tmp_path):
    options = {"preset": DETECTRON2, **FAST_OPTIONS}
    fix(save_voc(tmp_path / "a/voc", train=["im0"], val=["im1"]), tmp_path / "a/x.json", **options)
    moved = (tmp_path / "a").rename(tmp_path / "b")
    fix(moved / "voc", moved / "x.json", **options)
    with pytest.raises(InputError, match="same source and split"):
        fix(moved / "voc", moved / "x.json", split="val", **options)


@pytest.mark.skipif(sys.platform != "linux", reason="needs file names of arbitrary bytes")
def test_non_utf8_directory_is_escaped_and_non_utf8_image_name_is_rejected(cli, tmp_path):
    root = save_yolo(tmp_path / os.fsdecode(b"caf\xe9"))
    for _ in range(2):
        cli("fix", root, *FAST_FLAGS, "-o", root / "clean.json", "--json", "changes.json")
    assert "caf" in " ".join(json.loads((tmp_path / "changes.json").read_text())["notes"])
    save_yolo(root, [(os.fsdecode(b"\xff"), *SAMPLES[0][1:])])
    assert "not UTF-8" in cli("fix", root, *FAST_FLAGS, "-o", "other.json", code=2).stderr


OUTCOMES = json.loads((DATA_DIRECTORY / "fix_outcomes.json").read_text())
LOADERS = list(OUTCOMES["healthy"])
# Duplicates are dropped only on request.
KNOWN_WRONG = {"annotations repeated entry"}


def test_real_loaders_accepted_every_passing_copy():
    assert all(
        loader in OUTCOMES[name] for loader in LOADERS for name in get_mutation_names(loader)
    )
    for name in generate_mutations().keys() - KNOWN_WRONG:
        passed = [verdict for verdict in OUTCOMES[name].values() if verdict.startswith("passes")]
        assert all(verdict.split()[1] in ("same", "fewer") for verdict in passed), name


def test_fix_matches_the_recorded_loader_outcomes(tmp_path):
    """Check every fifth mutation, rotating the loaders. tools/fix_outcome.py runs them all."""
    for case_index, name in enumerate(list(generate_mutations())[::5]):
        loaders = list(OUTCOMES[name])
        loader, mutation = loaders[case_index % len(loaders)], generate_mutations()[name]
        verdict, _, outcome = OUTCOMES[name][loader].partition(", ")
        result = fix_mutation(loader, mutation, mutation.write(tmp_path))
        assert get_verdict(result) == verdict, (name, loader)
        if verdict == "passes":
            boxes = 12 if outcome == "same" else int(outcome.split()[1])
            assert result.check.report.data.used_boxes == boxes, (name, loader)
