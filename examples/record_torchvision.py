"""Record the targets of a few training steps, and check them against `compute`.

    python examples/record_torchvision.py        # needs torch and torchvision

The model is untrained and the images are noise, so the RoI stage here is little more than appended
ground truth. Put the `with` block around your own loop to measure your own model.
"""

import json
from pathlib import Path

import torch
from torchvision.models.detection import fasterrcnn_mobilenet_v3_large_320_fpn
from torchvision.ops import box_convert

import deltastats

coco = json.loads(Path(__file__).with_name("synthetic.json").read_text())
coco["images"] = coco["images"][:8]
coco["annotations"] = [a for a in coco["annotations"] if a["image_id"] <= 8]

torch.manual_seed(0)
model = fasterrcnn_mobilenet_v3_large_320_fpn(weights=None, weights_backbone=None, num_classes=6)
optimizer = torch.optim.SGD(model.parameters(), lr=1e-4)

with deltastats.record(model) as recording:
    for image in coco["images"]:
        annotations = [a for a in coco["annotations"] if a["image_id"] == image["id"]]
        target = {
            "boxes": box_convert(
                torch.tensor([a["bbox"] for a in annotations]).view(-1, 4), "xywh", "xyxy"
            ),
            "labels": torch.tensor([a["category_id"] for a in annotations], dtype=torch.int64),
        }
        losses = model([torch.rand(3, image["height"], image["width"])], [target])
        optimizer.zero_grad()
        sum(losses.values()).backward()
        optimizer.step()

recorded = recording.report()
print(recorded, end="\n\n")

computed = deltastats.compute(coco, config=deltastats.Recipe.from_model(model), augment=False)
for name, report in (("recorded", recorded), ("computed", computed)):
    rpn = report.stage("rpn")
    print(f"{name} rpn: {rpn.positives} positives, σ", *(f"{std:.4f}" for std in rpn.std))
