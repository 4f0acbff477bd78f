"""Time each job against a baseline in the same run. A row states if it misses its target."""

from pathlib import Path

import datasets
import label_files
from measure import (
    print_header,
    print_row,
    run_and_parse_float,
    time_anchor_stage,
    time_cli,
    time_python,
)

from deltastats.recipe.tables import list_preset_names

TORCHVISION_FLAGS = ("--preset", "torchvision/faster-rcnn", "--no-augment")
# Exit immediately, so that deallocating the loaded objects is not timed.
EXIT_STATEMENT = "import os; os._exit(0)"


def _print_ratio(description, measured, baseline, ratio, comparison, missed_target, unit):
    amounts = (f"{v:,.0f} {unit}" if v >= 100 else f"{v:.3g} {unit}" for v in (measured, baseline))
    ratio_text = f"{ratio:,.0f}" if ratio >= 100 else f"{ratio:.2f}"
    print_row(
        description,
        *amounts,
        f"{ratio_text}× {comparison}{f' (misses {missed_target:,.3g}×)' if missed_target else ''}",
    )


def print_speedup(description, measured, baseline, target):
    ratio = baseline / measured
    _print_ratio(
        description, measured, baseline, ratio, "faster", target if ratio < target else None, "s"
    )


def print_cost_ratio(description, measured, baseline, target, unit="s"):
    ratio = measured / baseline
    _print_ratio(
        description, measured, baseline, ratio, "as much", target if ratio > target else None, unit
    )


def print_section_header(title):
    print_header(title, "deltastats", "Baseline", "Ratio")


def benchmark_loaders(inputs):
    """Compare the full default report with libraries that only load the file."""
    print_section_header("Compared with loaders")
    train = str(inputs.prepare_annotations("train"))
    measured = time_cli("compute", train, repeat=5)
    baseline = time_python(
        f"import hotcoco; keep = hotcoco.COCO({train!r}); {EXIT_STATEMENT}", repeat=5
    )
    print_cost_ratio(
        "`compute`, vs. hotcoco loading the file", measured.seconds, baseline.seconds, 2.5
    )
    file_megabytes = Path(train).stat().st_size / 2**20
    print_cost_ratio("Its memory, vs. the file's size", measured.megabytes, file_megabytes, 1, "MB")
    baseline = time_python(
        f"import pycocotools.coco as c; keep = c.COCO({train!r}); {EXIT_STATEMENT}"
    )
    print_speedup("`compute`, vs. pycocotools loading it", measured.seconds, baseline.seconds, 3)
    print_cost_ratio("The same, memory", measured.megabytes, baseline.megabytes, 1 / 3, "MB")
    for name, prepare_directory in (
        ("VOC", label_files.prepare_voc),
        ("YOLO", label_files.prepare_yolo),
    ):
        root = prepare_directory(inputs.directory)
        seconds = {reader: label_files.time_reader(reader, root) for reader in label_files.READERS}
        measured, fastest_reader = seconds.pop("deltastats"), min(seconds, key=seconds.get)
        print_speedup(
            f"Reading 20,000 {name} files, vs. {fastest_reader}",
            measured,
            seconds[fastest_reader],
            2,
        )


def _time_per_image(inputs, name, sample_size, *extra_arguments):
    script = Path(__file__).with_name("torchvision_baseline.py")
    path = inputs.prepare_annotations(name)
    return run_and_parse_float(inputs.torch_python, script, path, sample_size, *extra_arguments)


def benchmark_torchvision(inputs):
    """Compare with torchvision's IoU, matcher and coder, extrapolated from a sample."""
    print_section_header("Compared with torchvision")
    train, image_count = inputs.prepare_annotations("train"), datasets.TRAIN_IMAGE_COUNT
    baseline = _time_per_image(inputs, "val2017", 1000) * 5000
    print_speedup(
        "RPN stage, val2017",
        time_anchor_stage(inputs.prepare_annotations("val2017")),
        baseline,
        300,
    )
    baseline = _time_per_image(inputs, "1000-images", 1000) * image_count
    print_speedup("RPN stage, `train`", time_anchor_stage(train), baseline, 1000)
    process_cost = time_cli("compute", train, *TORCHVISION_FLAGS, repeat=3)
    print_speedup("The same as a whole process", process_cost.seconds, baseline, 500)
    baseline = _time_per_image(inputs, "2000-boxes", 2) * 100
    print_speedup(
        "RPN stage, `2000-boxes`",
        time_anchor_stage(inputs.prepare_annotations("2000-boxes")),
        baseline,
        200,
    )


def benchmark_proposals(inputs):
    """Compare a run on 2,000 proposals per image with torchvision, extrapolated from a sample."""
    print_section_header("Proposals, compared with torchvision")
    train, image_count = inputs.prepare_annotations("train"), datasets.TRAIN_IMAGE_COUNT
    path = inputs.prepare_proposals("arrays.npz", image_count)
    # Run twice, so that the file is in the page cache, like torchvision's sample.
    measured = time_cli("compute", train, *TORCHVISION_FLAGS, "--proposals", path, repeat=2)
    baseline = _time_per_image(inputs, "1000-images", 1000, path) * image_count
    print_speedup("240 million proposals, whole process", measured.seconds, baseline, 2)
    print_cost_ratio("The same, memory, vs. 1.5 GB", measured.megabytes, 1500, 1, "MB")


def benchmark_commands(inputs):
    """Compare the other commands with a baseline, mostly `compute` on the same file."""
    print_section_header("Other commands")
    val, train, edited = map(inputs.prepare_annotations, ("val2017", "train", "train-edited"))
    val_seconds, train_seconds = (
        time_cli("compute", path, repeat=3).seconds for path in (val, train)
    )
    for description, measured, baseline, target in (
        ("`tune`, val2017", time_cli("tune", val, repeat=2), val_seconds, 8),
        ("`tune`, `train`", time_cli("tune", train, repeat=2), train_seconds, 2.5),
        (
            "`check` against earlier annotations",
            time_cli("check", edited, "--baseline", train, repeat=2),
            train_seconds,
            2.5,
        ),
        (
            "`boxes()`",
            time_python(
                f"import deltastats as d; keep = d.boxes({str(train)!r}); {EXIT_STATEMENT}",
                repeat=2,
            ),
            train_seconds,
            1.5,
        ),
    ):
        print_cost_ratio(f"{description}, vs. `compute`", measured.seconds, baseline, target)

    measured = time_cli("compute", inputs.prepare_annotations("100-images"), repeat=10)
    baseline = time_python("import numpy, typer, rich.table", repeat=10)
    description = "`compute`, `100-images`, vs. importing NumPy, Typer and Rich"
    print_cost_ratio(description, measured.seconds, baseline.seconds, 2.5)
    measured = time_cli("compute", val, "--html", inputs.directory / "out.html", repeat=5)
    figure_path = str(inputs.directory / "out.png")
    baseline = time_python(
        f"from matplotlib.figure import Figure; Figure().savefig({figure_path!r})", repeat=5
    )
    print_cost_ratio(
        "`--html`, val2017, vs. saving an empty figure", measured.seconds, baseline.seconds, 4
    )


def benchmark_presets(inputs):
    print_section_header("Presets")
    train = inputs.prepare_annotations("train")
    train_seconds = time_cli("compute", train, repeat=3).seconds
    seconds, name = max(
        (time_cli("compute", train, "--preset", n).seconds, n) for n in list_preset_names()
    )
    print_cost_ratio(f"The slowest preset, `{name}`, vs. the default", seconds, train_seconds, 2)


def benchmark_fix(inputs):
    print_section_header("Repairing a file")
    edited = inputs.prepare_annotations("train-edited")
    copy_path = inputs.directory / "copy.json"
    copy_path.unlink(missing_ok=True)
    measured = time_cli("fix", edited, "--output", copy_path, repeat=2)
    dump = f"json.dump(keep := json.load(open({str(edited)!r})), open({str(copy_path)!r}, 'w'))"
    baseline = time_python(f"import json; {dump}; {EXIT_STATEMENT}")
    copy_path.unlink()
    print_speedup("`fix`, vs. `json.load` and `json.dump`", measured.seconds, baseline.seconds, 3)
    print_cost_ratio("The same, memory", measured.megabytes, baseline.megabytes, 0.5, "MB")


def benchmark_overlaps(inputs):
    """Measure inputs in which an export error makes many boxes overlap."""
    print_section_header("Overlapping boxes, vs. the same command on val2017")
    val, copy_path = inputs.prepare_annotations("val2017"), inputs.directory / "copy.json"
    for command, extra_arguments in (
        ("compute", ()),
        ("tune", ()),
        ("check", ("--baseline", datasets.prepare_baseline(val, inputs.directory))),
        ("fix", ("--output", copy_path)),
    ):
        baseline = time_cli(command, val, *extra_arguments, repeat=2)
        for name in ("same-box", "one-image"):
            # `fix` replaces only its copy of the same source.
            copy_path.unlink(missing_ok=True)
            # Rejecting the input quickly (exit code 2) also meets the target.
            measured = time_cli(
                command,
                inputs.prepare_annotations(name),
                *extra_arguments,
                repeat=2,
                exit_codes=(0, 1, 2),
            )
            print_cost_ratio(f"`{command}`, `{name}`", measured.seconds, baseline.seconds, 10)
            print_cost_ratio("The same, memory", measured.megabytes, baseline.megabytes, 4, "MB")
    copy_path.unlink(missing_ok=True)


def benchmark_scaling(inputs, command_count=None):
    """Measure ten times `train`, with memory limited to eleven times the baseline's.

    `command_count` limits the run to the first commands, which start with `compute`.
    """
    print_section_header("Ten times `train`, vs. `train`")
    copy_path = inputs.directory / "copy.json"
    for description, time_job in (
        ("`compute`", lambda path, **limits: time_cli("compute", path, **limits)),
        ("`tune`", lambda path, **limits: time_cli("tune", path, **limits)),
        (
            "`check`",
            lambda path, **limits: time_cli(
                "check",
                path,
                "--baseline",
                datasets.prepare_baseline(path, inputs.directory),
                **limits,
            ),
        ),
        ("`fix`", lambda path, **limits: time_cli("fix", path, "--output", copy_path, **limits)),
        (
            "`boxes()`",
            lambda path, **limits: time_python(
                f"import deltastats as d; d.boxes({str(path)!r}); {EXIT_STATEMENT}", **limits
            ),
        ),
    )[:command_count]:
        baseline = time_job(inputs.prepare_annotations("train"))
        copy_path.unlink(missing_ok=True)
        measured = time_job(
            inputs.prepare_annotations("train-x10"), cap_megabytes=11 * baseline.megabytes
        )
        copy_path.unlink(missing_ok=True)
        print_cost_ratio(description, measured.seconds, baseline.seconds, 11)
        print_cost_ratio(
            "The same, user CPU time", measured.user_seconds, baseline.user_seconds, 11
        )
        print_cost_ratio("The same, memory", measured.megabytes, baseline.megabytes, 11, "MB")
