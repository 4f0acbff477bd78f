"""The entry point of tuning: fit each setting, then evaluate the architecture variants."""

from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace

from msgspec import structs

from deltastats.diagnostics.catalog import FILE_LEVEL_ERROR_CODES
from deltastats.diagnostics.finding import Finding
from deltastats.matching.run import Run, ignore_progress
from deltastats.recipe.model import RecipeSpec
from deltastats.recipe.overrides import apply_overrides
from deltastats.recipe.tables import flatten_recipe
from deltastats.report.build import build_data_summary, build_run_settings, collect_data_findings
from deltastats.tuning.fitting import (
    fit_anchors,
    fit_thresholds,
    fit_weights,
    make_keep_decision,
    measure_anchor_stage,
)
from deltastats.tuning.result import (
    BaseTuning,
    Cost,
    Decision,
    Reason,
    Setting,
    VariantName,
    VariantResult,
)
from deltastats.tuning.sampling import (
    MIN_BOX_COUNT,
    MIN_IMAGE_COUNT,
    TuningSplit,
    has_too_little_data,
    sample_without_split,
    split_images,
)
from deltastats.tuning.variants import (
    VARIANT_BUILDERS,
    ArchitectureVariant,
    choose_tiles_per_side,
    compute_cost,
    compute_relative_cost,
    tile_images,
)
from deltastats.utils.errors import InputError

RecipePredicate = Callable[[RecipeSpec], bool]
"""Returns True if the framework's config can express a recipe."""

_MAX_REFIT_COUNT = 3
_SMALL_RPN_BOXES_TEXT = (
    "for boxes this small, an RPN with fitted anchors trained worse than the default unless its "
    "IoU threshold was lowered too, and this detector's threshold is hard-coded"
)


@dataclass(frozen=True)
class Tuner:
    """Fits settings to one split of the data."""

    split: TuningSplit
    is_expressible: RecipePredicate
    skip_reason: tuple[Reason, str] | None
    """The reason code and text if this data must not be fitted; otherwise None."""

    def _select_expressible(
        self, recipe: RecipeSpec, fitted: tuple[RecipeSpec, Decision], setting: Setting
    ) -> tuple[RecipeSpec, Decision]:
        """Return `fitted`, or keep `recipe` if the config cannot express the fitted one."""
        if fitted[0] == recipe or self.is_expressible(fitted[0]):
            return fitted
        text = "this detector's config cannot express other values"
        return recipe, make_keep_decision(setting, "not-writable", text)

    def fit_thresholds(self, recipe: RecipeSpec) -> tuple[RecipeSpec, Decision]:
        if self.skip_reason:
            return recipe, make_keep_decision("thresholds", *self.skip_reason)
        return self._select_expressible(recipe, fit_thresholds(self.split, recipe), "thresholds")

    def fit_anchors(self, recipe: RecipeSpec) -> tuple[RecipeSpec, Decision]:
        if self.skip_reason:
            return recipe, make_keep_decision("anchors", *self.skip_reason)
        if recipe.anchor_stage == "rpn" and self.fit_thresholds(recipe)[1].reason == "not-writable":
            return recipe, make_keep_decision("anchors", "no-evidence", _SMALL_RPN_BOXES_TEXT)
        return self._select_expressible(recipe, fit_anchors(self.split, recipe), "anchors")

    def refit_anchors(self, recipe: RecipeSpec, decision: Decision) -> tuple[RecipeSpec, Decision]:
        """Repeat the search until it keeps the anchors, so that tuning again changes nothing.

        The search depends on the thresholds and the start point, which `recipe` has new values of.
        """
        for _ in range(_MAX_REFIT_COUNT):
            recipe, refit = self.fit_anchors(recipe)
            if refit.action == "keep":
                break
            if decision.action == "change":
                refit.text = f"{decision.text}; in a further search, {refit.text}"
            decision = refit
        return recipe, decision

    def fit_weights(self, run: Run, measured_weights: bool) -> tuple[RecipeSpec, Decision]:
        """Apply the verdicts of `run`. Only weights that are opted in must be expressible."""
        fitted = fit_weights(run, measured_weights)
        if not measured_weights:
            return fitted
        return self._select_expressible(run.recipe, fitted, "weights")

    def evaluate_variant(
        self, name: VariantName, variant: ArchitectureVariant, baseline_cost: Cost
    ) -> Iterator[VariantResult]:
        """Yield `variant`'s held-out coverage with fitted anchors and unchanged thresholds."""
        recipe, _ = self.fit_anchors(variant.recipe)
        held_out = self.split.held_out.with_recipe(recipe)
        if coverage := measure_anchor_stage(held_out).coverage:
            cost = compute_relative_cost(held_out, baseline_cost)
            yield VariantResult(name=name, text=variant.text, coverage=coverage, cost=cost)

    def evaluate_tiles(self, recipe: RecipeSpec, baseline_cost: Cost) -> Iterator[VariantResult]:
        """Yield the estimated result of tiling the images, if tiling enlarges the boxes."""
        tiles_per_side = choose_tiles_per_side(self.split.representative.with_recipe(recipe))
        if not tiles_per_side:
            return
        split = TuningSplit(*(tile_images(subset, tiles_per_side) for subset in self.split))
        tile_cost = Cost(
            baseline_cost.pixels / tiles_per_side**2, baseline_cost.anchors / tiles_per_side**2
        )
        variant = ArchitectureVariant(recipe, f"{tiles_per_side}×{tiles_per_side} tiles")
        for result in replace(self, split=split).evaluate_variant("tiles", variant, tile_cost):
            yield structs.replace(result, estimated=True)


def _create_tuner(run: Run, errors: list[Finding], is_expressible: RecipePredicate) -> Tuner:
    skip_reason: tuple[Reason, str] | None = None
    if any(finding.code in FILE_LEVEL_ERROR_CODES for finding in errors):
        skip_reason = "suspect-input", "fix the annotations first"
    elif has_too_little_data(run):
        skip_reason = (
            "too-few",
            f"a search needs {MIN_IMAGE_COUNT} images and {MIN_BOX_COUNT} boxes",
        )
    return Tuner(
        sample_without_split(run) if skip_reason else split_images(run), is_expressible, skip_reason
    )


def _build_variant(
    recipe: RecipeSpec, name: VariantName, is_expressible: RecipePredicate
) -> ArchitectureVariant | None:
    """Return the variant `name` of `recipe`, or None if it is invalid or cannot be expressed."""
    try:
        variant = VARIANT_BUILDERS[name](recipe)
    except ValueError:  # The changed recipe failed validation.
        return None
    return variant if variant and is_expressible(variant.recipe) else None


def _apply_variants(
    recipe: RecipeSpec, selected_variants: Collection[VariantName], is_expressible: RecipePredicate
) -> tuple[RecipeSpec, list[Decision]]:
    """Apply `selected_variants` to `recipe`, with one decision for each."""
    decisions = []
    for name in (name for name in VARIANT_BUILDERS if name in selected_variants):
        if not (variant := _build_variant(recipe, name, is_expressible)):
            raise InputError(
                f"--{name} is not possible for {recipe.name}; without it, `tune` lists the "
                "supported options"
            )
        recipe = variant.recipe
        decisions.append(
            Decision(setting=name, action="change", reason="chosen", text=variant.text)
        )
    return recipe, decisions


def _apply_as_overrides(original: RecipeSpec, recipe: RecipeSpec) -> RecipeSpec:
    """Apply `recipe`'s changes to `original` as overrides, which validates and records them."""
    old_settings = flatten_recipe(original)
    return apply_overrides(
        original,
        {
            key: value
            for key, value in flatten_recipe(recipe).items()
            if old_settings.get(key) != value
        },
    )


def find_keep_decision(
    run: Run, errors: list[Finding], is_expressible: RecipePredicate
) -> Decision | None:
    """Return the decision on the anchors if `tune_recipe` would keep them and the thresholds."""
    tuner = _create_tuner(run, errors, is_expressible)
    if tuner.fit_thresholds(run.recipe)[1].action == "change":
        return None
    _, decision = tuner.fit_anchors(run.recipe)
    return decision if decision.action == "keep" else None


def tune_recipe(
    run: Run,
    selected_variants: Collection[VariantName],
    is_expressible: RecipePredicate,
    measured_weights: bool,
) -> BaseTuning:
    """Tune the anchor stage of `run.recipe`, and evaluate the result on held-out images.

    Args:
        run: The dataset, recipe and options.
        selected_variants: Architecture variants to apply before the search.
        is_expressible: Returns True if the framework's config can express a recipe.
        measured_weights: Adopt the suggested weights even if their verdict is to keep.

    Returns:
        The tuned recipe, the decisions, and the coverage and cost of the other variants.
    """
    original, progress = run.recipe, run.options.progress
    if original.anchors is None:
        raise InputError(
            f"{original.name} has no anchors to tune; `compute --proposals` measures its weights"
        )
    start, decisions = _apply_variants(original, selected_variants, is_expressible)
    errors = [finding for finding in collect_data_findings(run) if finding.severity == "error"]
    if not len(run.training_set.annotation_indices):
        raise InputError("no box is left to train on; `deltastats check` reports the cause")
    run = run.with_options(progress=ignore_progress)
    tuner = _create_tuner(run, errors, is_expressible)
    held_out = tuner.split.held_out

    progress("searching", 0)
    with_anchors, anchor_decision = tuner.fit_anchors(start)
    recipe, threshold_decision = tuner.fit_thresholds(with_anchors)
    if recipe != start:
        recipe, anchor_decision = tuner.refit_anchors(recipe, anchor_decision)
        with_anchors = structs.replace(start, anchors=recipe.anchors)
    recipe, weight_decision = tuner.fit_weights(run.with_recipe(recipe), measured_weights)
    decisions += [anchor_decision, threshold_decision, weight_decision]
    before = measure_anchor_stage(held_out)
    after = before if recipe == original else measure_anchor_stage(held_out.with_recipe(recipe))
    thresholds_changed = threshold_decision.action == "change"
    anchors_alone = (
        measure_anchor_stage(held_out.with_recipe(with_anchors)).coverage
        if thresholds_changed
        else None
    )

    baseline_cost, variant_results = compute_cost(held_out), list[VariantResult]()
    for step, name in enumerate(VARIANT_BUILDERS, start=1):
        progress(f"trying {name}", step / (len(VARIANT_BUILDERS) + 2))
        if name not in selected_variants and (
            variant := _build_variant(start, name, is_expressible)
        ):
            # A variant can exceed an engine limit, or be incompatible with the recipe's crops.
            with suppress(InputError):
                variant_results += tuner.evaluate_variant(name, variant, baseline_cost)
    progress("trying tiles", (len(VARIANT_BUILDERS) + 1) / (len(VARIANT_BUILDERS) + 2))
    variant_results += tuner.evaluate_tiles(start, baseline_cost)

    recipe = _apply_as_overrides(original, recipe)
    return BaseTuning(
        action="change" if any(decision.action == "change" for decision in decisions) else "keep",
        decisions=decisions,
        origin=run.origin.recipe,
        origin_kind=run.origin.kind,
        changes=list(run.origin.changes),
        data=build_data_summary(run),
        settings=build_run_settings(run),
        searched_images=0 if tuner.skip_reason else tuner.split.searched_image_count,
        held_out_images=len(held_out.training_set.image_indices),
        before=before,
        after=after,
        anchors_alone=anchors_alone,
        cost=compute_relative_cost(held_out.with_recipe(recipe), baseline_cost),
        ways=variant_results,
        errors=errors,
        start=original,
        recipe=recipe,
    )
