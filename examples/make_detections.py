"""Write detections.json: the results of an imaginary detector on synthetic.json.

Its boxes are noisy, and 2 pixels too far right and down. Three disagree with their label by far.
"""

import json
from pathlib import Path

import numpy as np

OFFSET = 2
DISAGREEING_IDS = (40, 300, 700)

rng, results = np.random.default_rng(0), []
coco = json.loads(Path(__file__).with_name("synthetic.json").read_text())
for annotation in coco["annotations"]:
    corner, sides = np.reshape(annotation["bbox"], (2, 2))
    new_sides = sides * rng.lognormal(0, 0.05, 2)
    center = corner + sides * rng.normal(0.5, 0.04, 2) + OFFSET
    if annotation["id"] in DISAGREEING_IDS:
        new_sides *= 0.65
    if rng.random() < 0.95:
        results.append(
            {
                "image_id": annotation["image_id"],
                "category_id": annotation["category_id"],
                "bbox": np.append(center - new_sides / 2, new_sides).round(1).tolist(),
                "score": round(rng.uniform(0.4, 1), 2),
            }
        )
text = json.dumps(results).replace("}, ", "},\n")
Path(__file__).with_name("detections.json").write_text(text + "\n")
