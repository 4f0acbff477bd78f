"""The messages of `--to FRAMEWORK`, which `tune` and `export` share."""

from rich.text import Text

from deltastats.cli.console import print_lines
from deltastats.frameworks.export_plan import ExportPlan
from deltastats.frameworks.snippet_comments import describe_omitted_keys
from deltastats.utils.text import sanitize_text


def print_omitted_keys(plan: ExportPlan, framework: str) -> None:
    """Repeat the `NOT WRITTEN` comments of an export that went to a file, on standard error."""
    lines = (Text(sanitize_text(line)) for line in describe_omitted_keys(plan, framework))
    print_lines(lines, stderr=True)
