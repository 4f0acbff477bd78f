"""Mislocalize a random fraction of the boxes of a COCO file, as an annotator or a tool might.

The outlier score was developed on DEVELOPMENT_KINDS only. HELD_OUT_KINDS were fixed before that.
Each kind maps (rng, center (2,), sides (2,)) to a new center and sides.
"""

import numpy as np

DAMAGED_FRACTION = 0.05


def _enlarge(rng, center, sides):
    return center, sides * rng.uniform(1.3, 1.7)


def _shrink(rng, center, sides):
    return center, sides / rng.uniform(1.3, 1.7)


def _shift(rng, center, sides):
    angle = rng.uniform(0, 2 * np.pi)
    return center + rng.uniform(0.2, 0.4) * sides * [np.cos(angle), np.sin(angle)], sides


def _stretch(rng, center, sides):
    return center, sides * rng.permutation([1, rng.uniform(1.4, 1.9)])


def _move_one_edge(rng, center, sides):
    growth = sides * rng.permutation([0, rng.choice([-1, 1]) * rng.uniform(0.3, 0.6)])
    return center + rng.choice([-0.5, 0.5]) * growth, sides + growth


def _jitter_edges(rng, center, sides):
    low, high = sides * rng.choice([-1, 1], (2, 2)) * rng.uniform(0.05, 0.3, (2, 2))
    return center + (low + high) / 2, sides + high - low


def _enclose_rotated(rng, center, sides):
    """Return the box around the rotated box, which a rotation augmentation writes as the label."""
    angle = np.radians(rng.uniform(15, 45))
    return center, sides * np.cos(angle) + sides[::-1] * np.sin(angle)


DEVELOPMENT_KINDS = (_enlarge, _shrink, _shift, _stretch)
HELD_OUT_KINDS = (_move_one_edge, _jitter_edges, _enclose_rotated)


def damage_labels(coco, kinds, seed):
    """Return a copy of `coco` with damaged boxes, and the mask of the damaged annotations."""
    rng, annotations = np.random.default_rng(seed), list(map(dict, coco["annotations"]))
    sizes = {image["id"]: (image["width"], image["height"]) for image in coco["images"]}
    damaged_mask = rng.permutation(len(annotations)) < DAMAGED_FRACTION * len(annotations)
    for index in np.flatnonzero(damaged_mask):
        annotation = annotations[index]
        corner, sides = np.reshape(annotation["bbox"], (2, 2))
        center, sides = rng.choice(kinds)(rng, corner + sides / 2, sides)
        size = sizes[annotation["image_id"]]
        low, high = np.clip([center - sides / 2, center + sides / 2], 0, size)
        annotation["bbox"] = [*low.tolist(), *(high - low).tolist()]
    return coco | {"annotations": annotations}, damaged_mask
