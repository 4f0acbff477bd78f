"""Measure each stock preset's anchor recall on COCO, for reports to compare with.

    python tools/measure_coco.py instances_val2017.json

The file is in https://cocodataset.org/#download, under "2017 Train/Val annotations". Run this
after adding or changing a preset. It writes deltastats/render/content/coco_reference.json.
"""

import json
import sys

import deltastats
from deltastats.api.measure import open_run
from deltastats.recipe.tables import list_preset_names, load_preset
from deltastats.render.content.coco_reference import COCO_RECALLS_PATH
from deltastats.stats.measurement import measure_stage


def measure_anchor_recall(data, name, augment):
    run = open_run(data, preset=name, augment=augment)
    measurement = measure_stage(run, run.recipe.anchor_stage)
    (coverage,) = measurement.coverage.summarize_groups("total", measurement.count_scale)
    return round(coverage.threshold, 3)


def measure_preset(data, name):
    return {
        "augmented": measure_anchor_recall(data, name, augment=True),
        "plain": measure_anchor_recall(data, name, augment=False),
    }


if __name__ == "__main__":
    coco = deltastats.load(sys.argv[1])
    names = [name for name in list_preset_names() if load_preset(name).anchors]
    rows = [f' "{name}": {json.dumps(measure_preset(coco, name))}' for name in names]
    COCO_RECALLS_PATH.write_text("{\n" + ",\n".join(rows) + "\n}\n", "utf-8")
    print(COCO_RECALLS_PATH.read_text("utf-8"), end="")
