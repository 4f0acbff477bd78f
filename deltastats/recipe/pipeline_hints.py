"""The `pipeline` section of a recipe."""

from typing import Annotated, Literal

from deltastats.recipe.fields import Section, describe_key


class PipelineHints(Section, frozen=True, kw_only=True):
    """Keys of a TensorFlow pipeline.config that `export` needs. No statistic depends on them."""

    neck: Annotated[
        Literal["fpn", "bifpn"], describe_key("The message that has the pyramid's levels.")
    ] = "fpn"
    checkpoint_type: Annotated[
        Literal["unknown", "classification", "detection", "full"],
        describe_key("The fine_tune_checkpoint_type."),
    ] = "unknown"
