"""Convert an MMDetection config's datasets, wrappers and pipelines to recipe tables."""

from dataclasses import dataclass

from deltastats.frameworks.config_files import ConfigFiles
from deltastats.frameworks.config_node import ConfigNode
from deltastats.frameworks.mmdet.dataset_loader import read_loader
from deltastats.frameworks.mmdet.pipeline import PipelineConverter
from deltastats.frameworks.mmdet.transforms import TransformReader
from deltastats.recipe.tables import RecipeTable
from deltastats.utils.errors import InputError

# These sample every image equally often.
_UNIFORM_WRAPPERS = ("RepeatDataset", "ConcatDataset", "MultiImageMixDataset")
_WRAPPERS_WITHOUT_STEPS = ("RepeatDataset", "ConcatDataset", "ClassBalancedDataset")
_UNIFORM_SAMPLERS = ("", "DefaultSampler", "InfiniteSampler")


@dataclass(frozen=True)
class _LeafDataset:
    dataset: ConfigNode
    steps: list[ConfigNode]
    """The dataset's pipeline, followed by those of its wrappers."""
    resampling_wrappers: list[str]
    """The types of the wrappers that oversample some images."""


def _flatten_wrappers(dataset: ConfigNode, files: ConfigFiles) -> list[_LeafDataset]:
    steps = dataset.list_children("pipeline")
    # A wrapper often inherits keys from a base that it does not use.
    if not (
        inner := dataset.list_children("datasets" if dataset.type == "ConcatDataset" else "dataset")
    ):
        return [_LeafDataset(dataset, steps, [])]
    if dataset.type in _WRAPPERS_WITHOUT_STEPS:
        steps = []
    resampling_wrappers = [] if dataset.type in _UNIFORM_WRAPPERS else [dataset.type]
    leaves = [leaf for child in inner for leaf in _flatten_wrappers(child, files)]
    files.budget.charge(len(leaves) * len(steps))
    return [
        _LeafDataset(
            child.dataset, child.steps + steps, child.resampling_wrappers + resampling_wrappers
        )
        for child in leaves
    ]


def _read_test_resize(
    datasets: list[ConfigNode], version: int, files: ConfigFiles
) -> RecipeTable | None:
    """Return the test pipeline's resize step, or None if it has no supported one."""
    for step in _flatten_wrappers(datasets[0], files)[0].steps if datasets else []:
        resize = step
        if step.type == "MultiScaleFlipAug":  # It passes its sizes to the nested Resize.
            inner = [
                child.table for child in step.list_children("transforms") if child.type == "Resize"
            ]
            sizes = {"img_scale": step.table.get("img_scale"), "multiscale_mode": "value"}
            resize = ConfigNode(inner[0] | sizes, step.path) if inner else step
        if resize.type == "Resize":
            return next(iter(TransformReader(version, files).read_steps([resize])), None)
    return None


def _get_split_datasets(config: ConfigNode, split: str, version: int) -> list[ConfigNode]:
    if version == 2:
        return config["data"].list_children(split)
    return config.get_optional_child(f"{split}_dataloader").list_children("dataset")


def read_data_tables(
    config: ConfigNode, version: int, files: ConfigFiles
) -> tuple[RecipeTable, bool]:
    """Return the loader, resize and augment tables, and whether padding is the last step."""
    if not (datasets := _get_split_datasets(config, "train", version)):
        raise InputError(
            "has no training dataset (train_dataloader, or data.train in version 2); give the "
            "config that you train with, which has this one among its bases"
        )
    test_datasets = _get_split_datasets(config, "test", version) or _get_split_datasets(
        config, "val", version
    )
    test_resize = _read_test_resize(test_datasets, version, files)
    preprocessor = config["model"].get_optional_child("data_preprocessor")
    pad_multiple = preprocessor.get("pad_size_divisor", int, 1)
    unsupported_names, batch_pad_size = [], (0, 0)
    for step in preprocessor.list_children("batch_augments"):
        if step.type == "BatchFixedSizePad":
            batch_pad_size = step.get("size", tuple[int, int])[::-1]
        else:
            unsupported_names.append(step.type)
    sampler = config.get_optional_child("train_dataloader").get_optional_child("sampler").type
    if sampler not in _UNIFORM_SAMPLERS:
        unsupported_names.append(sampler)

    results = []
    for leaf in (leaf for dataset in datasets for leaf in _flatten_wrappers(dataset, files)):
        pipeline = PipelineConverter(
            leaf.steps,
            test_resize,
            pad_multiple,
            version,
            files,
            leaf.resampling_wrappers + unsupported_names,
        )
        pipeline.set_batch_padding(batch_pad_size)
        loader = read_loader(leaf.dataset, version, files) | {"masks": pipeline.masks}
        results.append(({"loader": loader} | pipeline.build_tables(), pipeline.ends_padded))
    if any(other != results[0] for other in results):
        raise InputError(
            "concatenates datasets with different pipelines, classes or filters; measure each "
            "with a copy of the config that contains only that one"
        )
    return results[0]
