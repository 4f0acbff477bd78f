"""Build the commands that an output suggests running next."""

from deltastats.recipe.origin import OriginKind
from deltastats.render.content.elements import Command
from deltastats.report.schema import BaseReport

FRAMEWORKS_WITHOUT_EXPORT = ("original", "other")
"""Values of a recipe's `framework` that `export --to` does not accept."""


def build_command(subcommand: str, report: BaseReport, *extra_arguments: str) -> Command:
    """Return a command that runs `subcommand` on the data and detector of `report`."""
    arguments = report.settings.arguments or _infer_v1_arguments(report)
    return ("deltastats", subcommand, *arguments, *extra_arguments)


def _infer_v1_arguments(report: BaseReport) -> list[str]:
    """Return the arguments for a version 1 report, which does not store them."""
    if report.recipe and report.get_origin_kind() is OriginKind.PRESET and not report.changes:
        return [*report.data.files, "--preset", report.recipe.name]
    return [*report.data.files, "--config", "RECIPE.toml"]


def build_fix_command(report: BaseReport) -> Command:
    """Return a `fix` command whose output is not its own input."""
    output = "cleaner.json" if "clean.json" in report.data.files else "clean.json"
    return build_command("fix", report, "--output", output)


def build_export_commands(report: BaseReport) -> tuple[Command, ...]:
    """Return the commands that print the suggested weights as a config snippet."""
    framework = report.recipe.framework if report.recipe else "other"
    target = "FRAMEWORK" if framework in FRAMEWORKS_WITHOUT_EXPORT else framework
    if not report.recipe:
        return (("deltastats", "export", "REPORT.json", "--to", target),)
    options = [argument for path in report.data.proposals for argument in ("--proposals", path)]
    if sample := report.data.checkpoint:
        options += ["--checkpoint", sample.file, "--max-images", str(sample.images)]
    if not report.settings.sampling:
        options.append("--no-sampling")
    return (
        build_command("compute", report, *options, "--json", "weights.json"),
        ("deltastats", "export", "weights.json", "--to", target),
    )
