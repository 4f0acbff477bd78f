"""Convert one dataset of an MMDetection config to a recipe's loader table."""

from pathlib import PurePosixPath

from deltastats.frameworks.config_files import ConfigFiles
from deltastats.frameworks.config_node import ConfigNode, create_unsupported_error, split_names
from deltastats.recipe.tables import RecipeTable
from deltastats.utils.errors import InputError, prefix_errors

_COCO_DATASETS = split_names(
    "CocoDataset LVISV05Dataset LVISV1Dataset LVISDataset Objects365V1Dataset Objects365V2Dataset "
    "DeepFashionDataset iSAIDDataset V3DetDataset CityscapesDataset"
)
_VOC_DATASETS = ("VOCDataset", "XMLDataset")
# These read other annotation formats, or filter boxes by other rules.
_UNSUPPORTED_DATASETS = split_names(
    "CocoPanopticDataset ADE20KPanopticDataset OpenImagesDataset OpenImagesChallengeDataset "
    "CrowdHumanDataset WIDERFaceDataset MOTChallengeDataset YouTubeVISDataset DSDLDetDataset"
)
_COCO_CLASSES = (
    "person,bicycle,car,motorcycle,airplane,bus,train,truck,boat,traffic light,fire hydrant,"
    "stop sign,parking meter,bench,bird,cat,dog,horse,sheep,cow,elephant,bear,zebra,giraffe,"
    "backpack,umbrella,handbag,tie,suitcase,frisbee,skis,snowboard,sports ball,kite,baseball bat,"
    "baseball glove,skateboard,surfboard,tennis racket,bottle,wine glass,cup,fork,knife,spoon,"
    "bowl,banana,apple,sandwich,orange,broccoli,carrot,hot dog,pizza,donut,cake,chair,couch,"
    "potted plant,bed,dining table,toilet,tv,laptop,mouse,remote,keyboard,cell phone,microwave,"
    "oven,toaster,sink,refrigerator,book,clock,vase,scissors,teddy bear,hair drier,toothbrush"
)
_VOC_CLASSES = (
    "aeroplane,bicycle,bird,boat,bottle,bus,car,cat,chair,cow,diningtable,dog,horse,motorbike,"
    "person,pottedplant,sheep,sofa,train,tvmonitor"
)
_CITYSCAPES_CLASSES = "person,rider,car,truck,bus,train,motorcycle,bicycle"
# The classes that a dataset uses if its config lists none.
_DEFAULT_CLASSES = {
    "CocoDataset": _COCO_CLASSES.split(","),
    "VOCDataset": _VOC_CLASSES.split(","),
    "CityscapesDataset": _CITYSCAPES_CLASSES.split(","),
}
# A class file's lines appear in reports, so a config must not be able to name any other file.
_CLASS_FILE_SUFFIXES = (".txt", ".names")
# Version 2 hard-codes this value.
_VERSION_2_MIN_IMAGE_SIDE = 32


def _read_class_file(reference: str, files: ConfigFiles) -> list[str]:
    if not (path := files.find_file(reference, files.paths[0])):
        raise InputError(
            f"its class list, {reference}, is not at that path or nearby; "
            "put the file beside the config, or write the names into the config"
        )
    with prefix_errors(path):
        return files.read_text(path).splitlines()


def _read_classes(dataset: ConfigNode, version: int, files: ConfigFiles) -> RecipeTable:
    metainfo = dataset if version == 2 else dataset.get_optional_child("metainfo")
    classes = metainfo.get("classes", list[str | int] | str, None)
    if classes is None:
        default_classes = _DEFAULT_CLASSES.get(dataset.type, [])
        return {"classes": default_classes, "class_list": "default" if default_classes else "given"}
    if not isinstance(classes, str):
        return {"classes": [str(name) for name in classes], "class_list": "given"}
    if PurePosixPath(classes).suffix in _CLASS_FILE_SUFFIXES:
        return {"classes": _read_class_file(classes, files), "class_list": "given"}
    remedy = (
        "MMDetection 2 reads a string as a file path, so write a tuple of names, such as ('cat',)"
    )
    metainfo.reject_if("classes", version == 2, remedy)
    return {"classes": [classes], "class_list": "text"}


def _read_filters(dataset: ConfigNode, version: int) -> RecipeTable:
    if version == 2:
        return {
            "min_image_side": _VERSION_2_MIN_IMAGE_SIDE,
            "keep_empty_images": not dataset.get("filter_empty_gt", bool, True),
            "voc_min_side": dataset.get("min_size", float, 0),
        }
    filters = dataset.get_optional_child("filter_cfg")
    return {
        "min_image_side": filters.get("min_size", int, 0),
        "keep_empty_images": not filters.get("filter_empty_gt", bool, False),
        "voc_min_side": filters.get("bbox_min_size", float, 0),
    }


def read_loader(dataset: ConfigNode, version: int, files: ConfigFiles) -> RecipeTable:
    """Return the classes, filters and indices of `dataset`."""
    if dataset.type in _UNSUPPORTED_DATASETS:
        raise create_unsupported_error(
            f"{dataset.path} is {dataset.type}, whose loader is not modelled"
        )
    table = _read_classes(dataset, version, files) | _read_filters(dataset, version)
    if dataset.type not in (*_COCO_DATASETS, *_VOC_DATASETS):
        classes = "" if table["classes"] else ", of every category in the annotations"
        files.add_assumption(
            f"{dataset.type or dataset.path} is taken to keep the boxes that MMDetection's own "
            f"COCO or VOC dataset would{classes}."
        )
    if "indices" in dataset:
        table["indices"] = dataset.get("indices", int | list[int])
    return table
