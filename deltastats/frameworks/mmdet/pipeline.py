"""Convert an MMDetection pipeline to a recipe's resize and augment tables.

A step for which those tables have keys is extracted from the list of steps. A stock config then
equals its preset, and options such as --input-size apply to it.
"""

from collections.abc import Iterator

from deltastats.frameworks.config_files import ConfigFiles
from deltastats.frameworks.config_node import ConfigNode
from deltastats.frameworks.mmdet.transforms import TransformReader
from deltastats.recipe.tables import RecipeTable


def _iterate_steps(steps: list[RecipeTable], step_type: str) -> Iterator[RecipeTable]:
    """Yield the steps of `step_type`, including those nested in a choice."""
    for step in steps:
        if step["step"] == step_type:
            yield step
        for option in step.get("options", []):
            yield from _iterate_steps(option, step_type)


class PipelineConverter:
    def __init__(
        self,
        steps: list[ConfigNode],
        test_resize: RecipeTable | None,
        pad_multiple: int,
        version: int,
        files: ConfigFiles,
        unsupported: list[str],
    ) -> None:
        """Convert `steps`.

        `test_resize` is the test pipeline's resize step, `pad_multiple` the model's padding, and
        `unsupported` the names of unsupported settings outside the pipeline.
        """
        reader = TransformReader(version, files)
        self.steps = reader.read_steps(steps)
        self.unsupported = unsupported + reader.unsupported
        self.masks = reader.masks
        self.resize: RecipeTable = {"mode": "none", "pad_multiple": pad_multiple}
        self.augment: RecipeTable = {"flip": 0}
        self.ends_padded = False
        if version == 2:
            self._collapse_repeated_flips(files)
        self._extract_trailing_steps()
        # A flip gives the same distribution before or after any step but version 3's padding.
        if version == 2 or not self._find_steps("pad"):
            self._extract_flip()
            self._extract_trailing_steps()
        for pad in self._find_steps("pad"):
            # Later steps of version 2 use the size before padding.
            if pad.pop("multiple") != 1 or version == 2:
                self.unsupported.append("Pad")
        self._extract_resize(test_resize)
        self._extract_ssd_steps()

    def set_batch_padding(self, size: tuple[int, int]) -> None:
        """Pad to at least `size` (width, height) after the pipeline."""
        pad_size = self.resize.get("pad_size", (0, 0))
        self.resize["pad_size"] = (max(pad_size[0], size[0]), max(pad_size[1], size[1]))

    def _find_steps(self, step_type: str) -> list[RecipeTable]:
        return list(_iterate_steps(self.steps, step_type))

    def _list_step_types(self) -> list[str]:
        return [step["step"] for step in self.steps]

    def _collapse_repeated_flips(self, files: ConfigFiles) -> None:
        """Cancel flips in pairs: version 2 draws once per image, and every RandomFlip reuses it."""
        flips = [step for step in self.steps if step["step"] == "flip"]
        if flips and len(self._find_steps("flip")) > len(flips):
            self.unsupported.append("RandomFlip")
        if len(flips) > 1:
            files.add_assumption(
                "As in MMDetection 2, a later RandomFlip repeats the first one's flip, "
                "so two undo each other."
            )
        remaining_flip = flips[0] if len(flips) % 2 else None
        self.steps = [
            step for step in self.steps if step["step"] != "flip" or step is remaining_flip
        ]

    def _extract_trailing_steps(self) -> None:
        """Move the padding and the size filter that end the pipeline to the resize table."""
        while self.steps:
            step = self.steps[-1]
            if step["step"] == "filter" and "min_sides" not in self.resize:
                self.resize["min_sides"] = step["min_sides"]
            elif step["step"] == "pad" and not step["square"] and not self.ends_padded:
                smaller, larger = sorted([self.resize["pad_multiple"], step["multiple"]])
                if smaller < 1 or larger % smaller:
                    return
                self.resize |= {"pad_size": step["size"], "pad_multiple": larger}
                self.ends_padded = True
            else:
                return
            self.steps.pop()

    def _extract_flip(self) -> None:
        if "flip" not in self._list_step_types():
            return
        index = self._list_step_types().index("flip")
        flip = self.steps.pop(index)
        self.resize["flip"] = (
            "after" if list(_iterate_steps(self.steps[:index], "resize")) else "before"
        )
        self.augment |= {
            "flip": flip["horizontal"],
            "vertical_flip": flip["vertical"],
            "diagonal_flip": flip["diagonal"],
        }

    def _extract_resize(self, test_resize: RecipeTable | None) -> None:
        resizes = self._find_steps("resize")
        clips = [step.pop("clip") for step in resizes]
        if not any(clips) and not self.unsupported:
            self.resize["clip"] = "never"
        # An unsupported step requires --no-augment, which uses only the test-time size.
        if test_resize and (
            self.unsupported or test_resize["mode"] in [step["mode"] for step in resizes]
        ):
            self.resize |= {"mode": test_resize["mode"], "size": test_resize["sizes"][0]}
        elif resizes:
            self.resize |= {"mode": resizes[-1]["mode"], "size": max(resizes[-1]["sizes"])}
        if len(resizes) != 1 or "resize" not in self._list_step_types():
            return
        (resize,), index = resizes, self._list_step_types().index("resize")
        if resize["mode"] == self.resize["mode"]:
            self.augment |= {key: resize[key] for key in ("size_sampling", "size_factor")}
            self.augment["sizes"] = (
                [] if resize["sizes"] == [self.resize["size"]] else resize["sizes"]
            )
            # The recipe's resize is applied last, unless a step marks its position.
            self.steps[index : index + 1] = [] if resize is self.steps[-1] else [{"step": "resize"}]

    def _extract_ssd_steps(self) -> None:
        if self._list_step_types() not in (["zoom-out"], ["iou-crop"], ["zoom-out", "iou-crop"]):
            return
        for step in self.steps:
            if step["step"] == "zoom-out":
                self.augment |= {"zoom_out": step["chance"], "zoom_range": step["range"]}
            else:
                self.augment |= {"crop": step["rule"], "crop_ious": step["ious"]}
                self.augment["crop_min_side"] = step["min_side"]
        self.steps = []

    def build_tables(self) -> RecipeTable:
        unsupported = list(dict.fromkeys(self.unsupported))
        augment = self.augment | {"steps": self.steps, "unsupported": unsupported}
        return {"resize": self.resize, "augment": augment}
