"""Hypothesis strategies."""

import numpy as np
from hypothesis import strategies as st
from support import make_coco


@st.composite
def coco_datasets(draw):
    """Draw a COCO dict with sub-pixel to image-sized boxes, often tied, overlapping or equal."""
    size = draw(st.tuples(st.integers(40, 400), st.integers(40, 400)))
    rng, images = np.random.default_rng(draw(st.integers(0, 2**16))), []
    for count in draw(st.lists(st.integers(1, 25), min_size=1, max_size=3)):
        sides = np.exp(rng.uniform(np.log(draw(st.sampled_from([0.05, 4]))), 6, (count, 2)))
        sides = np.minimum(sides, draw(st.sampled_from([12, 400])))
        spread = draw(st.sampled_from([0.05, 1]))
        boxes = np.hstack(
            [(0.5 + rng.uniform(-0.5, 0.5, (count, 2)) * spread) * size - sides / 2, sides]
        )
        if draw(st.booleans()):
            boxes = np.ceil(boxes / 4) * 4
        images.append([*boxes.tolist(), *boxes[: draw(st.integers(0, 2))].tolist()])
    return make_coco(*images, size=size)
