"""Record the outcome of the frameworks' data loaders on the `fix` copy of each mutated file.

    python tools/fix_outcome.py LOADER ...

Run it in the same environments as `loader_outcome.py`. It rewrites those loaders' entries in
tests/data/fix_outcomes.json: the verdict (`passes`, `left` or `refused`), then the outcome.
"""

import json
import logging
import re
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

from loader_outcome import compute_outcome, store_outcomes
from mutations import generate_mutations

from deltastats import InputError, fix
from deltastats.recipe.tables import load_preset

TESTS_DIRECTORY = Path(__file__).parent.parent / "tests"
OUTCOMES_PATH = TESTS_DIRECTORY / "data/fix_outcomes.json"

sys.path.append(str(TESTS_DIRECTORY))
from test_loader_verdicts import PRESETS, make_recipe  # noqa: E402


def get_mutation_names(loader):
    """Return the mutations to run. A mask loader differs from its box loader only for masks."""
    mask_pattern = re.compile("segmentation|crowd|healthy|bbox")
    return [name for name in generate_mutations() if "/" not in loader or mask_pattern.search(name)]


def fix_mutation(loader, mutation, path):
    """Return the result of `fix` for `loader`, or None if the file is rejected."""
    recipe = make_recipe(loader, mutation, load_preset(PRESETS[loader.partition("/")[0]]))
    try:
        return fix(path, config=recipe, images=path.parent, augment=False, jobs=1, max_fraction=1)
    except InputError:
        return None


def get_verdict(result):
    """Return the verdict from the findings only: twelve boxes cannot test the weights."""
    if result is None:
        return "refused"
    return "left" if any(case.faults for case in result.left) else "passes"


def collect_outcomes(loader):
    outcomes, by_content = {}, {}
    for name in get_mutation_names(loader):
        mutation = generate_mutations()[name]
        with tempfile.TemporaryDirectory() as directory:
            result = fix_mutation(loader, mutation, mutation.write(Path(directory)))
            outcomes[name] = get_verdict(result)
            if result:
                result.save(copy := Path(directory, "clean.json"))
                repaired = replace(mutation, data=json.loads(result.content), encoding="utf-8")
                # Most mutations are repaired to identical files.
                if (key := repr(repaired)) not in by_content:
                    by_content[key] = compute_outcome(loader, copy, repaired)
                outcomes[name] += f", {by_content[key]}"
    return outcomes


def main(loaders):
    logging.disable(logging.CRITICAL)
    store_outcomes(OUTCOMES_PATH, {loader: collect_outcomes(loader) for loader in loaders})


if __name__ == "__main__":
    main(sys.argv[1:])
