"""Convert an MMDetection anchor generator to a recipe's anchors table."""

from deltastats.frameworks.config_node import ConfigNode
from deltastats.recipe.tables import RecipeTable

FloatList = list[float]
# SSD's (min_size, max_size) on level 0 in percent of the input, by (input size, minimum percent).
_SSD_FIRST_LEVEL_PERCENTS = {
    (300, 15): (7, 15),
    (300, 20): (10, 20),
    (512, 10): (4, 10),
    (512, 15): (7, 15),
}
# A recipe's limit on the number of levels, and on the number of sizes on a level.
_MAX_LIST_LENGTH = 64


def _compute_ssd_sizes(generator: ConfigNode, level_count: int) -> list[FloatList]:
    """Return [min_size, max_size] for each level, in pixels."""
    if "min_sizes" in generator:
        min_sizes, max_sizes = (generator.get(key, FloatList) for key in ("min_sizes", "max_sizes"))
        generator.reject_if(
            "max_sizes", len(min_sizes) != len(max_sizes), "give one for each level"
        )
        return [list(pair) for pair in zip(min_sizes, max_sizes, strict=True)]
    size = generator.get("input_size", int, 300)
    key, remedy = "basesize_ratio_range", "give min_sizes and max_sizes instead"
    ratios = generator.get(key, tuple[float, float], (0.15, 0.9))
    generator.reject_if(key, not 0 < ratios[0] < ratios[1] <= 10, remedy)
    min_percent, max_percent = (int(ratio * 100) for ratio in ratios)
    step = (max_percent - min_percent) // max(level_count - 2, 1)
    generator.reject_if(
        key, (size, min_percent) not in _SSD_FIRST_LEVEL_PERCENTS or not step, remedy
    )
    later_levels = [
        (percent, percent + step) for percent in range(min_percent, max_percent + 1, step)
    ]
    return [
        [size * percent // 100 for percent in pair]
        for pair in (_SSD_FIRST_LEVEL_PERCENTS[size, min_percent], *later_levels)
    ]


def _read_scales(generator: ConfigNode) -> FloatList:
    """Return the anchor sizes on a level as multiples of its base size."""
    if "scales" in generator:
        scales = generator.get("scales", FloatList)
        generator.reject_if(
            "scales", len(scales) > _MAX_LIST_LENGTH, f"give at most {_MAX_LIST_LENGTH}"
        )
        return scales
    scale_count = generator.get("scales_per_octave", int)
    generator.reject_if(
        "scales_per_octave", scale_count > _MAX_LIST_LENGTH, f"give at most {_MAX_LIST_LENGTH}"
    )
    base_scale = generator.get("octave_base_scale", float)
    return [2 ** (index / scale_count) * base_scale for index in range(scale_count)]


def read_anchors(generator: ConfigNode) -> RecipeTable:
    generator.require_type("AnchorGenerator", "SSDAnchorGenerator")
    stride_entries = generator.get("strides", list[float | tuple[float, float]])
    generator.reject_if(
        "strides", any(isinstance(p, tuple) and p[0] != p[1] for p in stride_entries)
    )
    strides = [pair[0] if isinstance(pair, tuple) else pair for pair in stride_entries]
    scale_major = generator.get("scale_major", bool, True)
    if generator.type == "SSDAnchorGenerator":
        generator.reject_if("scale_major", scale_major)
        return {
            "shapes": "ssd-scaled",
            "strides": strides,
            "sizes": _compute_ssd_sizes(generator, len(strides)),
            "ratios": generator.get("ratios", list[FloatList]),
            "offset": 0.5,
        }
    generator.reject_if("centers", "centers" in generator)
    scales, base_sizes = _read_scales(generator), generator.get("base_sizes", FloatList, [])
    return {
        "shapes": "scaled",
        "strides": strides,
        "base_sizes": base_sizes,
        "sizes": [
            [base * scale for scale in scales]
            for base in (base_sizes or strides)[: _MAX_LIST_LENGTH + 1]
        ],
        "ratios": [generator.get("ratios", FloatList)],
        "offset": generator.get("center_offset", float, 0),
        "size_major": not scale_major,
    }
