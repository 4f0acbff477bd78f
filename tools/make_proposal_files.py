"""Generate the files in tests/data/proposals with Detectron2's and MMDetection's own writers.

PYTHONPATH=tests python tools/make_proposal_files.py    # where both are installed
"""

import json
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from detectron2.data import MetadataCatalog
from detectron2.evaluation import COCOEvaluator
from detectron2.structures import Boxes, Instances
from mmdet.evaluation import DumpProposals
from support import DATA_DIRECTORY, EXAMPLE_PATH, make_proposals, save_json, take_first_images

data = take_first_images(json.loads(EXAMPLE_PATH.read_text()), 6)
with TemporaryDirectory() as directory:
    MetadataCatalog.get("example").json_file = str(save_json(Path(directory, "truth.json"), data))
    evaluator = COCOEvaluator("example", distributed=False, output_dir=directory)
    evaluator.reset()
    dumper = DumpProposals(output_dir=directory, proposals_file="mmdet.pkl")
    for image_id, boxes in make_proposals(data, per_box=10).items():
        boxes, scores = torch.tensor(boxes), torch.linspace(1, 0, len(boxes))
        instances = Instances((1, 1), proposal_boxes=Boxes(boxes), objectness_logits=scores)
        evaluator.process([{"image_id": image_id}], [{"proposals": instances}])
        sample = {"pred_instances": {"bboxes": boxes, "scores": scores}}
        dumper.process([], [sample | {"img_path": f"data/train/{image_id:04}.jpg"}])
    evaluator.evaluate()
    dumper.compute_metrics(dumper.results)
    for source_name, target_name in (
        ("box_proposals.pkl", "detectron2.pkl"),
        ("mmdet.pkl", "mmdet.pkl"),
    ):
        (DATA_DIRECTORY / "proposals" / target_name).write_bytes(
            Path(directory, source_name).read_bytes()
        )
