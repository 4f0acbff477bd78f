"""The location of each stage's settings in an MMDetection config."""

from collections.abc import Sequence


def get_stage_paths(name: str) -> tuple[str, str]:
    """Return the dotted config paths of the head and the train_cfg of stage `name`."""
    if name == "dense":
        return "model.bbox_head", "model.train_cfg"
    if name == "rpn":
        return "model.rpn_head", "model.train_cfg.rpn"
    index = "" if name == "roi" else f".{int(name.removeprefix('roi')) - 1}"
    return f"model.roi_head.bbox_head{index}", f"model.train_cfg.rcnn{index}"


def format_coder_statement(stage_name: str, means: Sequence[float], stds: Sequence[float]) -> str:
    """Return a statement that sets a stage's coder at the end of a config without a `_base_`."""
    variable, *keys = get_stage_paths(stage_name)[0].split(".")
    head = variable + "".join(f"[{key if key.isdigit() else repr(key)}]" for key in keys)
    return (
        f"{head}['bbox_coder'] = dict({head}.get('bbox_coder', {{}}), type='DeltaXYWHBBoxCoder', "
        f"target_means={list(means)}, target_stds={list(stds)})"
    )
