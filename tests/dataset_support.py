"""Comparing everything that a reader returns."""

import dataclasses

import numpy as np

from deltastats import InputError
from deltastats.datasets.options import ReadOptions
from deltastats.datasets.sources import read_dataset


def convert_to_builtin(value):
    """Return `value` in a form that compares with ==, including its dtypes and NaN."""
    if dataclasses.is_dataclass(value):
        return convert_to_builtin(vars(value))
    if isinstance(value, dict):
        return {key: convert_to_builtin(item) for key, item in value.items()}
    if isinstance(value, np.ndarray):
        return str(value.dtype), repr(value.tolist())
    return list(map(convert_to_builtin, value)) if isinstance(value, list) else value


def read_outcome(path, process_count=1, image_size=(64, 48)):
    """Return the contents of the dataset at `path`, or the error message."""
    try:
        dataset = read_dataset([path], ReadOptions(image_size, process_count=process_count))
    except InputError as error:
        return str(error)
    return convert_to_builtin(dataclasses.replace(dataset, options=None))
