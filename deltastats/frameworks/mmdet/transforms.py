"""Convert the transforms of an MMDetection pipeline to a recipe's steps."""

from deltastats.frameworks.config_files import ConfigFiles
from deltastats.frameworks.config_node import ConfigNode, split_names
from deltastats.frameworks.crops import CROP_TYPES, MASK_CROP_ASSUMPTION, build_crop_step
from deltastats.recipe.tables import RecipeTable

Size = tuple[int, int]
FloatPair = tuple[float, float]
_PIXEL_TRANSFORMS = split_names(
    "LoadImageFromFile LoadImageFromNDArray LoadMultiChannelImageFromFiles LoadAnnotations "
    "LoadProposals PackDetInputs DefaultFormatBundle Collect ImageToTensor Normalize SegRescale "
    "PhotoMetricDistortion YOLOXHSVRandomAug RandomGrayscale Corrupt CutOut Color Brightness "
    "Contrast Sharpness Solarize SolarizeAdd Posterize Equalize AutoContrast Invert "
    "ColorTransform EqualizeTransform BrightnessTransform ContrastTransform"
)
_ALBUMENTATIONS_PIXEL_TRANSFORMS = split_names(
    "AdvancedBlur Blur CLAHE ChannelDropout ChannelShuffle ColorJitter Defocus Downscale Emboss "
    "Equalize FancyPCA GaussNoise GaussianBlur GlassBlur HueSaturationValue ISONoise "
    "ImageCompression InvertImg JpegCompression MedianBlur MotionBlur MultiplicativeNoise "
    "Normalize Posterize RGBShift RandomBrightness RandomBrightnessContrast RandomContrast "
    "RandomFog RandomGamma RandomRain RandomShadow RandomSnow RandomSunFlare RandomToneCurve "
    "Sharpen Solarize ToGray ToSepia UnsharpMask"
)
_DIRECTIONS = ("horizontal", "vertical", "diagonal")


def _changes_only_pixels(transform: ConfigNode) -> bool:
    """Return True if an Albumentations transform does not change boxes."""
    if transform.type in ("Albu", "OneOf", "SomeOf", "Compose", "Sequential"):
        return all(map(_changes_only_pixels, transform.list_children("transforms")))
    return transform.type in _ALBUMENTATIONS_PIXEL_TRANSFORMS


def _read_sizes(step: ConfigNode, key: str) -> list[list[int]]:
    """Return the sizes under `key`, whose value is a number, a pair or a list of pairs."""
    scales = step.get(key, list[Size | int] | int)
    if isinstance(scales, int):
        return [[scales, scales]]
    if key != "scales" and all(isinstance(length, int) for length in scales):
        return [list(step.get(key, Size))]
    step.reject_if(key, not scales, "give at least one size")
    return [[scale, scale] if isinstance(scale, int) else list(scale) for scale in scales]


def _build_resize_step(
    sizes: list[list[int]], keep_ratio: bool, is_range: bool, step: ConfigNode
) -> RecipeTable:
    """Return a resize step. `sizes` are [width, height], in any order if `keep_ratio`."""
    if is_range:
        step.reject_if("scale", len(sizes) != 2, "give the two ends of the range")
    if keep_ratio and is_range:
        # Each side is drawn from its own range, so both ends must have the same order.
        is_long_side_first = sum(size[0] for size in sizes) > sum(size[1] for size in sizes)
        sizes = [size[::-1] if is_long_side_first else size for size in sizes]
    elif keep_ratio:
        sizes = [sorted(size) for size in sizes]
    return {
        "step": "resize",
        "mode": "fit" if keep_ratio else "warp",
        "sizes": sizes,
        "size_sampling": "range" if is_range else "choice",
        "size_factor": (1, 1) if is_range else step.get("ratio_range", FloatPair, (1, 1)),
    }


def _read_resize(step: ConfigNode) -> RecipeTable | None:
    if step.get_name("resize_type", "Resize") != "Resize":
        return None
    key = "scales" if step.type == "RandomChoiceResize" else "scale"
    if key not in step:
        return None
    sizes = _read_sizes(step, key)
    is_range = step.type == "RandomResize" and len(sizes) > 1
    table = _build_resize_step(sizes, step.get("keep_ratio", bool, False), is_range, step)
    return table | {"clip": step.get("clip_object_border", bool, True)}


def _read_version_2_resize(step: ConfigNode) -> RecipeTable | None:
    if "img_scale" not in step:
        return None
    sizes = _read_sizes(step, "img_scale")
    is_range = step.get_choice("multiscale_mode", "range", "value") == "range" and len(sizes) > 1
    if is_range:  # The longer side is drawn for the width.
        sizes = [sorted(size, reverse=True) for size in sizes]
    table = _build_resize_step(sizes, step.get("keep_ratio", bool, True), is_range, step)
    return table | {"clip": step.get("bbox_clip_border", bool, True)}


def _read_flip(step: ConfigNode, key: str) -> RecipeTable:
    directions = step.get("direction", list[str] | str, "horizontal")
    directions = [directions] if isinstance(directions, str) else directions
    probabilities = step.get(key, list[float] | float, 0.0)
    if not isinstance(probabilities, list):
        probabilities = [probabilities / len(directions) for _ in directions]
    is_invalid = len(probabilities) != len(directions) or set(directions) - set(_DIRECTIONS)
    step.reject_if(
        "direction", is_invalid, f"give one of {', '.join(_DIRECTIONS)} for each probability"
    )
    table: RecipeTable = {"step": "flip", **dict.fromkeys(_DIRECTIONS, 0.0)}
    for direction, probability in zip(directions, probabilities, strict=True):
        table[direction] += probability
    return table


class TransformReader:
    """Converts transforms, and records the types of the unsupported ones."""

    def __init__(self, version: int, files: ConfigFiles) -> None:
        self.version, self.files = version, files
        self.unsupported: list[str] = []
        self.masks = "none"

    def read_steps(self, pipeline: list[ConfigNode]) -> list[RecipeTable]:
        steps = []
        for step in pipeline:
            if (converted := self._convert_transform(step)) is None:
                self.unsupported.append(step.type)
            else:
                steps += converted
        return steps

    def _convert_transform(self, step: ConfigNode) -> list[RecipeTable] | None:
        """Return the recipe steps for `step`, or None if it is not modelled."""
        is_version_2 = self.version == 2
        match step.type:
            case "Resize" if (
                step.get("scale_factor", float | FloatPair, None) in (1, (1, 1))
                and "scale" not in step
            ):
                return []
            case "Resize" | "RandomResize" | "RandomChoiceResize":
                resize = _read_version_2_resize(step) if is_version_2 else _read_resize(step)
                return [resize] if resize else None
            case "RandomFlip":
                return [_read_flip(step, "flip_ratio" if is_version_2 else "prob")]
            case "RandomCrop":
                return [self._read_crop(step)]
            case "Expand":
                probability, ratio_range = (
                    step.get("prob", float, 0.5),
                    step.get("ratio_range", FloatPair, (1, 4)),
                )
                return [{"step": "zoom-out", "chance": probability, "range": ratio_range}]
            case "MinIoURandomCrop" if step.get("bbox_clip_border", bool, True):
                ious = step.get("min_ious", list[float], [0.1, 0.3, 0.5, 0.7, 0.9])
                min_side = step.get("min_crop_size", float, 0.3)
                return [
                    {
                        "step": "iou-crop",
                        "rule": "every-box",
                        "ious": [0, *ious, 1],
                        "min_side": min_side,
                    }
                ]
            case "Pad":
                size = step.get("size", Size, (0, 0))
                return [
                    {
                        "step": "pad",
                        "size": size[::-1] if is_version_2 else size,
                        "square": step.get("pad_to_square", bool, False),
                        "multiple": step.get("size_divisor", int, 1),
                    }
                ]
            case "FilterAnnotations" if not step.get("by_mask", bool, False):
                return [
                    {"step": "filter", "min_sides": step.get("min_gt_bbox_wh", FloatPair, (1, 1))}
                ]
            case "RandomChoice":
                return self._read_choice(
                    step.list_child_groups("transforms"), step.get("prob", list[float], None)
                )
            case "AutoAugment" if "policies" in step:
                return self._read_choice(
                    step.list_child_groups("policies"), step.get("prob", list[float], None)
                )
            case "RandomApply":
                probability = step.get("prob", float, 0.5)
                return self._read_choice(
                    [step.list_children("transforms"), []], [probability, 1 - probability]
                )
            case "Compose" | "ProposalBroadcaster":
                return self.read_steps(step.list_children("transforms"))
            case "LoadAnnotations" if step.get("with_mask", bool, False):
                self.masks = "bitmap" if step.get("poly2mask", bool, True) else "polygon"
            case "Albu" if _changes_only_pixels(step):
                return []
        return [] if step.type in _PIXEL_TRANSFORMS else None

    def _read_choice(
        self, options: list[list[ConfigNode]], probabilities: list[float] | None
    ) -> list[RecipeTable]:
        converted_options = [self.read_steps(option) for option in options]
        if not any(converted_options):
            return []
        return [
            {"step": "choice", "options": converted_options}
            | ({"chances": probabilities} if probabilities else {})
        ]

    def _read_crop(self, step: ConfigNode) -> RecipeTable:
        crop_type, size = (
            step.get_choice("crop_type", *CROP_TYPES),
            step.get("crop_size", FloatPair),
        )
        # Version 3 changed these two crop types, and no others, to (width, height).
        if self.version == 3 and crop_type in ("absolute", "relative"):
            size = size[::-1]
        if step.get("recompute_bbox", bool, False) and self.masks != "none":
            self.files.add_assumption(MASK_CROP_ASSUMPTION)
        return build_crop_step(crop_type, size) | {"clip": step.get("bbox_clip_border", bool, True)}
