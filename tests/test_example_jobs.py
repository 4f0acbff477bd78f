"""The example CI jobs, run as their hosts would run them on a change to a small repository."""

import os
import shlex
import subprocess
import sys
from functools import partial

import pytest
import yaml
from label_sets import SAMPLES, build_coco, format_csv, save_voc, save_yaml, save_yolo, write_file
from support import REPOSITORY_ROOT, save_json

# Shell functions that replace `deltastats`, recording its arguments, and `pip`.
SHELL_STUBS = 'deltastats() { printf "%s\\n" "$@" > arguments; }; pip() { :; }'
GIT_IDENTITY = {
    f"GIT_{role}_{key}": "test" for role in ("AUTHOR", "COMMITTER") for key in ("NAME", "EMAIL")
}
PRESET = ("--preset", "torchvision/retinanet", "--no-augment")
MIRRORED_SAMPLES = [
    (stem, size, [(name, size[0] - x2, y1, size[0] - x1, y2) for name, x1, y1, x2, y2 in rows])
    for stem, size, rows in SAMPLES
]

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="the jobs are shell scripts")


def save_roboflow_yolo(root, samples):
    save_yolo(root, samples, images="train/images", labels="train/labels")
    save_yaml(root, "../train/images")


def save_ultralytics_yolo(root, samples):
    save_yolo(root / "data", samples)
    save_yaml(root / "data")


# The value of ANNOTATIONS, and a function that writes the samples under the repository root.
WRITERS = {
    "train.json": lambda root, samples: save_json(root / "train.json", build_coco(samples)),
    "train.csv": lambda root, samples: write_file(root / "train.csv", format_csv(samples)),
    ".": save_voc,
    "data.yaml": save_roboflow_yolo,
    "data/data.yaml": save_ultralytics_yolo,
}


def run_shell(script, directory, variables=None):
    environment = os.environ | GIT_IDENTITY | (variables or {})
    command = ["bash", "-e", "-c", f"{SHELL_STUBS}\n{script}"]
    process = subprocess.run(
        command, cwd=directory, env=environment, capture_output=True, text=True
    )
    assert process.returncode == 0, process.stderr
    return process.stdout.strip()


def commit_samples(repository, annotations, samples):
    if samples:
        WRITERS[annotations](repository, samples)
    run_shell("git add -A; git commit -q --allow-empty -m labels", repository)


def create_repository(repository, annotations, target_samples, changed_samples):
    """Create the branch `target`, and check out the branch `change` that starts from it."""
    run_shell("git init -q -b target", repository)
    commit_samples(repository, annotations, target_samples)
    run_shell("git switch -qc change", repository)
    commit_samples(repository, annotations, changed_samples)


def check_out_merge_commit(origin):
    run_shell("git switch -qc trial target; git merge -q --no-ff -m merge change", origin)


def run_github_job(origin, workspace, annotations):
    job = yaml.safe_load((REPOSITORY_ROOT / "examples/github-actions.yml").read_text())
    check_out_merge_commit(origin)
    variables = {"GITHUB_OUTPUT": "output", "GITHUB_STEP_SUMMARY": "summary"}
    variables |= job["env"] | {"ANNOTATIONS": annotations}
    for step in job["jobs"]["check"]["steps"]:
        options = step.get("with", {})
        if "run" in step:
            run_shell(step["run"], workspace, variables)
        elif options.get("ref") == "${{ steps.target.outputs.sha }}":
            sha = (workspace / "output").read_text().strip().removeprefix("sha=")
            run_shell(f"git worktree add -q {options['path']} {sha}", workspace)
        elif step["uses"].startswith("actions/checkout@"):
            run_shell(
                f"git clone -q --depth {options['fetch-depth']} {format_url(origin)} .", workspace
            )


def run_gitlab_job(origin, workspace, annotations, merged_results=False):
    job = yaml.safe_load((REPOSITORY_ROOT / "examples/gitlab-ci.yml").read_text())["annotations"]
    variables = {
        "CI_MERGE_REQUEST_DIFF_BASE_SHA": run_shell("git merge-base target change", origin),
        "CI_MERGE_REQUEST_TARGET_BRANCH_SHA": "",
    }
    if merged_results:
        variables["CI_MERGE_REQUEST_TARGET_BRANCH_SHA"] = run_shell("git rev-parse target", origin)
        check_out_merge_commit(origin)
    run_shell(f"git clone -q --depth 1 {format_url(origin)} .", workspace)
    variables |= job["variables"] | {"ANNOTATIONS": annotations}
    run_shell("\n".join(job["before_script"] + job["script"]), workspace, variables)


def format_url(directory):
    return shlex.quote(directory.as_uri())


def read_check_arguments(workspace):
    arguments = (workspace / "arguments").read_text().splitlines()
    # The page is slow to render, and is tested separately.
    del arguments[(page := arguments.index("--html")) : page + 2]
    return [*arguments, *PRESET]


@pytest.fixture
def origin(tmp_path_factory):
    return tmp_path_factory.mktemp("origin")


@pytest.mark.parametrize("run_job", [run_github_job, run_gitlab_job])
@pytest.mark.parametrize("annotations", WRITERS)
def test_job_fails_on_mirrored_boxes_in_each_format(run_job, annotations, cli, origin, tmp_path):
    create_repository(origin, annotations, SAMPLES, MIRRORED_SAMPLES)
    run_job(origin, tmp_path, annotations)
    output = cli(*read_check_arguments(tmp_path), code=1).output
    assert "mirrored left to right" in " ".join(output.split())


@pytest.mark.parametrize("run_job", [run_github_job, run_gitlab_job])
def test_first_annotations_are_checked_without_a_baseline(run_job, cli, origin, tmp_path):
    create_repository(origin, "train.json", [], SAMPLES)
    run_job(origin, tmp_path, "train.json")
    arguments = read_check_arguments(tmp_path)
    assert "--baseline" not in arguments and "check passed" in cli(*arguments).output


@pytest.mark.parametrize(
    "run_job", [run_github_job, run_gitlab_job, partial(run_gitlab_job, merged_results=True)]
)
def test_later_changes_to_the_target_branch_do_not_count(run_job, cli, origin, tmp_path):
    create_repository(origin, "train.json", SAMPLES, SAMPLES)
    run_shell("git switch -q target", origin)
    commit_samples(origin, "train.json", MIRRORED_SAMPLES)
    run_shell("git switch -q change", origin)
    run_job(origin, tmp_path, "train.json")
    assert "No box changed" in cli(*read_check_arguments(tmp_path)).output


@pytest.mark.parametrize("annotations", WRITERS)
@pytest.mark.parametrize("command", [("check", "--baseline"), ("compare",)])
def test_sides_that_resolve_to_the_same_files_are_an_error(annotations, command, cli, tmp_path):
    (tmp_path / "labels").mkdir()
    WRITERS[annotations](tmp_path / "labels", SAMPLES)
    (tmp_path / "link").symlink_to("labels")
    name, *flags = command
    result = cli(name, f"labels/{annotations}", *flags, f"link/{annotations}", *PRESET, code=2)
    assert "resolve to the same label files" in " ".join(result.stderr.split())


def test_baseline_config_that_falls_back_to_the_new_labels_is_an_error(cli, tmp_path):
    save_roboflow_yolo(tmp_path, SAMPLES)
    save_yaml(tmp_path / ".target", "../train/images")
    result = cli("check", "data.yaml", "--baseline", ".target/data.yaml", *PRESET, code=2)
    assert "resolve to the same label files" in " ".join(result.stderr.split())
