"""Time every command, preset, reader and output on every input, to find bottlenecks."""

import datasets
from measure import print_header, print_row, time_api, time_cli

from deltastats.recipe.tables import list_preset_names

INPUT_NAMES = (
    "100-images",
    "val2017",
    "train",
    "aerial",
    "2000-boxes",
    "1200-categories",
    "any-size",
)
PROPOSAL_FORMATS = ("arrays.npz", "results.json", "detectron2.pkl", "mmdet.pkl", "cells.mat")


def generate_jobs(path, directory):
    """Yield (job name, CLI arguments, equivalent Python statement); either may be None."""
    path = str(path)
    report_path, plot_path, copy_path = (
        str(directory / name) for name in ("out.json", "out.png", "copy.json")
    )
    compute_call, load_call = f"compute({path!r})", f"Report.load({report_path!r})"
    yield (
        "`--json`",
        ("compute", path, "--json", report_path),
        f"{compute_call}.save({report_path!r})",
    )
    yield "`--plot`", ("compute", path, "--plot", plot_path), f"{compute_call}.plot({plot_path!r})"
    for file_format in ("csv", "markdown", "html"):
        yield (
            f"`--{file_format}`",
            ("compute", path, f"--{file_format}", "-"),
            f"{compute_call}.to_{file_format}()",
        )
    yield (
        "`--by category`",
        ("compute", path, "--by", "category"),
        f"{compute_call}.to_frame('category')",
    )
    yield "`--boxes`", ("compute", path, "--boxes", "-"), f"boxes({path!r})"
    yield "`matches()`", None, f"matches({path!r})"
    yield "`tune`", ("tune", path), f"tune({path!r})"
    yield "`tune --html`", ("tune", path, "--html", "-"), f"tune({path!r}).to_html()"
    yield (
        "`check`, report",
        ("check", path, "--baseline", report_path),
        f"check({compute_call}, {load_call})",
    )
    baseline_path = str(datasets.prepare_baseline(path, directory))
    paired_arguments = ("check", path, "--baseline", baseline_path)
    yield "`check`, annotations", paired_arguments, f"check({path!r}, {baseline_path!r})"
    yield "`check --html`", (*paired_arguments, "--html", "-"), None
    yield "`fix`", ("fix", path, "--output", copy_path), f"fix({path!r}, {copy_path!r})"
    yield (
        "`compare` two reports",
        ("compare", report_path, report_path),
        f"compare({load_call}, {load_call})",
    )
    yield "`export`", ("export", report_path, "--to", "mmdet"), f"{load_call}.export('mmdet')"
    for name in list_preset_names():
        yield (
            f"`{name}`",
            ("compute", path, "--preset", name),
            f"compute({path!r}, preset={name!r})",
        )


def time_cli_and_api(arguments, statement):
    """Return "CLI seconds / API seconds". The API time excludes the import of deltastats."""
    seconds = arguments and time_cli(*arguments).seconds, statement and time_api(statement)
    return " / ".join(f"{value:.2f}" if value else "–" for value in seconds)


def benchmark_matrix(inputs):
    table = {}
    for input_name in INPUT_NAMES:
        (inputs.directory / "copy.json").unlink(missing_ok=True)
        for name, arguments, statement in generate_jobs(
            inputs.prepare_annotations(input_name), inputs.directory
        ):
            table.setdefault(name, []).append(time_cli_and_api(arguments, statement))
    print_header("Job", *INPUT_NAMES)
    for name, cells in table.items():
        print_row(name, *cells)

    print_header("Reader", "Seconds")
    annotation_path = str(inputs.prepare_annotations("1000-images"))
    for file_format in PROPOSAL_FORMATS:
        path = str(inputs.prepare_proposals(file_format, 1000))
        seconds = time_cli_and_api(
            ("compute", annotation_path, "--proposals", path),
            f"compute({annotation_path!r}, proposals={path!r})",
        )
        print_row(f"2 million proposals in `{file_format}`", seconds)
