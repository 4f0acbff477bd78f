"""The config file that each preset describes, in the installed Detectron2 or MMDetection."""

from pathlib import Path

from deltastats.frameworks.config_files import find_package_directories

STOCK_CONFIG_NAMES = {
    "mmdet/atss": "atss/atss_r50_fpn_1x_coco.py",
    "mmdet/cascade-rcnn": "cascade_rcnn/cascade-rcnn_r50_fpn_1x_coco.py",
    "mmdet/faster-rcnn": "faster_rcnn/faster-rcnn_r50_fpn_1x_coco.py",
    "mmdet/retinanet": "retinanet/retinanet_r50_fpn_1x_coco.py",
    "mmdet/ssd300": "ssd/ssd300_coco.py",
    "detectron2/cascade-rcnn": "Misc/cascade_mask_rcnn_R_50_FPN_1x.yaml",
    "detectron2/faster-rcnn": "COCO-Detection/faster_rcnn_R_50_FPN_1x.yaml",
    "detectron2/faster-rcnn-c4": "COCO-Detection/faster_rcnn_R_50_C4_1x.yaml",
    "detectron2/retinanet": "COCO-Detection/retinanet_R_50_FPN_1x.yaml",
}
"""By preset name, the path from the framework's config directory."""
_CONFIG_DIRECTORIES = (".mim/configs", "model_zoo/configs", "../configs")


def find_stock_config(preset_name: str) -> Path | None:
    """Return the config of `preset_name`, or None if it has none or that is not installed."""
    if not (name := STOCK_CONFIG_NAMES.get(preset_name)):
        return None
    directories = find_package_directories(preset_name.partition("/")[0], *_CONFIG_DIRECTORIES)
    return next((path / name for path in directories if (path / name).is_file()), None)
