"""VOC corners are 1-based, and each framework's data loader shifts them differently."""

from dataclasses import replace

import numpy as np

from deltastats.datasets.box_formats import COORDINATE_DECIMALS
from deltastats.datasets.dataset import Dataset
from deltastats.recipe.loader import Loader


def apply_voc_shift(dataset: Dataset, loader: Loader) -> Dataset:
    """Return `dataset` with `loader.voc_shift` applied, in place of any earlier shift."""
    dataset = dataset.original or dataset
    if loader.voc_shift == "none" or "voc" not in dataset.formats:
        return dataset
    original_xywh = dataset.annotations.xywh
    with np.errstate(all="ignore"):
        minima = original_xywh[:2]
        maxima = (minima + original_xywh[2:]).round(COORDINATE_DECIMALS)
        if loader.voc_shift == "all":
            minima, maxima = np.trunc(minima) - 1, np.trunc(maxima) - 1
        else:
            minima = minima - 1
        shifted_xywh = np.concatenate([minima, maxima - minima]).round(COORDINATE_DECIMALS)
    xywh = np.where(dataset.get_format_mask("voc"), shifted_xywh, original_xywh)
    return replace(dataset, annotations=replace(dataset.annotations, xywh=xywh), original=dataset)
