"""Config snippets: the changes from a preset or config, in a framework's own convention."""

import textwrap
from collections.abc import Callable, Sequence
from typing import NamedTuple

from deltastats.frameworks.caffe import snippet as caffe
from deltastats.frameworks.detectron2 import snippet as detectron2
from deltastats.frameworks.effdet import snippet as effdet
from deltastats.frameworks.export_plan import ExportPlan
from deltastats.frameworks.export_sources import plan_report_export
from deltastats.frameworks.matterport import snippet as matterport
from deltastats.frameworks.mmdet import snippet as mmdet
from deltastats.frameworks.snippet_comments import (
    describe_effects,
    describe_framework_mismatch,
    describe_omitted_keys,
)
from deltastats.frameworks.snippet_values import nest_settings
from deltastats.frameworks.tensorflow import snippet as tensorflow
from deltastats.frameworks.torchvision import snippet as torchvision
from deltastats.recipe.model import RecipeSpec
from deltastats.report.schema import BaseReport
from deltastats.utils.errors import InputError, format_suggestion
from deltastats.utils.text import sanitize_text


class Exporter(NamedTuple):
    """The entry points of a framework's `snippet` module."""

    instructions: str
    """A paragraph that tells the user where to paste the snippet."""
    generate_lines: Callable[[ExportPlan], list[str]]


EXPORTERS = {
    "torchvision": Exporter(torchvision.INSTRUCTIONS, torchvision.generate_lines),
    "detectron2": Exporter(detectron2.INSTRUCTIONS, detectron2.generate_lines),
    "mmdet": Exporter(mmdet.INSTRUCTIONS, mmdet.generate_lines),
    "effdet": Exporter(effdet.INSTRUCTIONS, effdet.generate_lines),
    "tensorflow": Exporter(tensorflow.INSTRUCTIONS, tensorflow.generate_lines),
    "caffe-ssd": Exporter(caffe.INSTRUCTIONS, caffe.generate_lines),
    "matterport": Exporter(matterport.INSTRUCTIONS, matterport.generate_lines),
}
_ALIASES = {"mmdetection": "mmdet", "caffe": "caffe-ssd", "tf": "tensorflow"}
_COMMENT_WIDTH = 80


def parse_framework_name(name: str) -> str:
    """Return the key of EXPORTERS for `name` or its alias, ignoring case."""
    framework = _ALIASES.get(name.lower(), name.lower())
    if framework not in EXPORTERS:
        suggestion = format_suggestion(framework, EXPORTERS)
        raise InputError(f"cannot export to {name!r}{suggestion} Known: {', '.join(EXPORTERS)}")
    return framework


def _format_comments(paragraphs: Sequence[str]) -> str:
    """Wrap `paragraphs` as `#` comments, which every framework's format accepts."""
    wrapper = textwrap.TextWrapper(_COMMENT_WIDTH, "# ", "# ", break_on_hyphens=False)
    return "\n#\n".join(wrapper.fill(sanitize_text(paragraph)) for paragraph in paragraphs)


def format_header(plan: ExportPlan, framework: str, *first_paragraphs: str) -> str:
    """Return the header comment of an export. Call it after the exporter has run on `plan`."""
    return _format_comments(
        [
            *first_paragraphs,
            *describe_omitted_keys(plan, framework),
            *describe_framework_mismatch(plan, framework),
            *plan.notes,
            *describe_effects(plan, framework),
        ]
    )


def render_snippet(plan: ExportPlan, to: str) -> str:
    """Return the snippet of `plan` for the framework `to`, with its header comment."""
    framework = parse_framework_name(to)
    exporter = EXPORTERS[framework]
    code = exporter.generate_lines(plan)
    return "\n".join([format_header(plan, framework, exporter.instructions), *code]) + "\n"


def merge_into_config(config_text: str, plan: ExportPlan) -> str:
    """Return the Detectron2 YAML `config_text` with the changes of `plan` applied."""
    from deltastats.frameworks.detectron2.yaml_editing import set_yaml_keys

    text = set_yaml_keys(config_text, nest_settings(detectron2.list_settings(plan)))
    return f"{format_header(plan, 'detectron2')}\n{text}"


def find_omitted_keys(recipe: RecipeSpec, base: RecipeSpec, to: str) -> list[str]:
    """Return the dotted keys of the changes from `base` that a snippet for `to` cannot express."""
    plan = ExportPlan(recipe, base)
    EXPORTERS[parse_framework_name(to)].generate_lines(plan)
    return list(plan.omitted_keys)


def export_report(report: BaseReport, to: str, raw: bool, measured_weights: bool = False) -> str:
    """Return the snippet of `report`. See `plan_report_export` for the options."""
    return render_snippet(
        plan_report_export(report, parse_framework_name(to), raw, measured_weights), to
    )
