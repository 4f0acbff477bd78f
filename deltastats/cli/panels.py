"""The headings under which `--help` groups the options. An option's `rich_help_panel` names one."""

DETECTOR = "Detector"
DATA = "Data"
PROPOSALS = "Proposals"
OUTPUT = "Output"
GENERAL = "Options"

_SHARED_PANELS = (DETECTOR, DATA, PROPOSALS, OUTPUT, GENERAL)


def get_panel(parameter: object) -> str:
    return getattr(parameter, "rich_help_panel", None) or GENERAL


def get_position(panel: str) -> int:
    """Return the sort key of `panel`. A command's own panels precede the shared ones."""
    return _SHARED_PANELS.index(panel) if panel in _SHARED_PANELS else -1
