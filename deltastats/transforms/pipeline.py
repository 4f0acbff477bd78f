"""Translate a recipe's `resize` and `augment` sections into pipeline steps."""

from collections.abc import Sequence
from dataclasses import dataclass

from msgspec import structs

from deltastats.recipe import steps as recipe_steps
from deltastats.recipe.augmentation import Augment, Resize
from deltastats.transforms.crops import RandomCoverCrop, RandomCrop, RandomIouCrop, RandomZoomOut
from deltastats.transforms.state import PipelineStep
from deltastats.transforms.steps import (
    ClipBoxes,
    Compose,
    ComposeIndependent,
    DenormalizeBoxes,
    FilterSmallBoxes,
    NormalizeBoxes,
    NormalizeToCanvas,
    PadImage,
    RandomChoice,
    RandomFlip,
    RandomResize,
    Rotate90,
)


@dataclass
class PipelineBuilder:
    resize: Resize
    augment: Augment
    pixel_offset: int
    """1 for inclusive corners, else 0."""

    def build_pipeline(self) -> PipelineStep:
        """Return all steps from the stored image to the network's input, composed in order."""
        resize, augment = self.resize, self.augment
        flip = RandomFlip(augment.make_flip_step(), self.pixel_offset)
        # augment.steps may pad, and a later flip would move the padding to the left.
        flips_first = resize.flip == "before" or bool(augment.steps)
        normalizes = resize.arithmetic in ("shares", "normalised")

        steps = self._build_ssd_steps()
        if resize.clip == "before":
            steps.append(ClipBoxes(self.pixel_offset))
        if flips_first:
            steps.append(flip)
        steps.append(self._build_step_list(augment.steps))
        if normalizes:
            steps.append(NormalizeBoxes())
        if not recipe_steps.contains_resize(augment.steps):
            steps.append(self._build_resize(recipe_steps.ResizeStep()))
        if not flips_first:
            steps.append(flip)
        if normalizes:
            steps.append(NormalizeToCanvas(resize))
        if resize.arithmetic == "shares":
            steps.append(DenormalizeBoxes())
        return Compose(steps)

    def _build_ssd_steps(self) -> list[PipelineStep]:
        """Return the steps for the shorthand keys `augment.zoom_out` and `augment.crop`."""
        crop = self.augment.make_crop_step()
        if not self.augment.zoom_out and not crop:
            return []
        steps: list[PipelineStep] = [ClipBoxes()] if self.resize.clip == "before" else []
        steps.append(RandomZoomOut(self.augment.make_zoom_step()))
        if crop:
            steps.append(RandomIouCrop(crop))
        return [*steps, ClipBoxes()]

    def _build_resize(self, step: recipe_steps.ResizeStep) -> PipelineStep:
        settings = self.augment.make_resize_step() if step.uses_recipe_size else step
        resize = structs.replace(self.resize, mode=step.mode or self.resize.mode)
        return self._append_clip(RandomResize(settings, resize), enabled=resize.clip == "after")

    def _append_clip(self, step: PipelineStep, enabled: bool = True) -> PipelineStep:
        return Compose([step, ClipBoxes(self.pixel_offset)]) if enabled else step

    def _build_step_list(self, steps: Sequence[recipe_steps.Step]) -> PipelineStep:
        return ComposeIndependent([self._build_step(step) for step in steps])

    def _build_step(self, step: recipe_steps.Step) -> PipelineStep:
        match step:
            case recipe_steps.ResizeStep():
                return self._build_resize(step)
            case recipe_steps.FlipStep():
                return RandomFlip(step, self.pixel_offset)
            case recipe_steps.TurnStep():
                return Rotate90(self.pixel_offset)
            case recipe_steps.CropStep():
                return self._append_clip(RandomCrop(step, self.resize.size), enabled=step.clip)
            case recipe_steps.ZoomOutStep():
                return RandomZoomOut(step)
            case recipe_steps.IouCropStep():
                return self._append_clip(RandomIouCrop(step))
            case recipe_steps.CoverCropStep():
                return self._append_clip(RandomCoverCrop(step), enabled=step.clip)
            case recipe_steps.PadStep():
                return PadImage(step)
            case recipe_steps.FilterStep():
                return FilterSmallBoxes(step)
            case recipe_steps.ChoiceStep():
                options = [self._build_step_list(option) for option in step.options]
                return RandomChoice(options, step.chances or [1] * len(options))
