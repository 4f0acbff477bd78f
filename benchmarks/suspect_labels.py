"""Compare `outlier_score` with cleanlab's ranking of boxes that were mislocalized on purpose.

    python benchmarks/suspect_labels.py GT.json DETECTIONS.json [GT.json DETECTIONS.json ...]

Each cell is the average precision of the ranking, as the mean over SEED_COUNT random damages.
cleanlab's best threshold is chosen for each row with knowledge of the damage, which no user has.
"""

import json
import sys
from collections import defaultdict
from pathlib import Path

import numpy as np
from label_damage import DEVELOPMENT_KINDS, HELD_OUT_KINDS, damage_labels
from measure import print_header, print_row

import deltastats

SEED_COUNT = 6
CLEANLAB_THRESHOLDS = (0.05, 0.1, 0.15, 0.2, 0.25, 0.3, 0.35, 0.4, 0.5, 0.6, 0.7)
"""Values of `low_probability_threshold`."""


def _to_corners(boxes):
    xywh = np.reshape([box["bbox"] for box in boxes], (-1, 4)).astype(float)
    return np.hstack([xywh[:, :2], xywh[:, :2] + xywh[:, 2:]])


def convert_for_cleanlab(coco, results):
    """Return cleanlab's labels and predictions, and the annotation index of each of its boxes."""
    class_indices = {category["id"]: n for n, category in enumerate(coco["categories"])}
    indices_by_image, results_by_key = defaultdict(list), defaultdict(list)
    for index, annotation in enumerate(coco["annotations"]):
        indices_by_image[annotation["image_id"]].append(index)
    for result in results:
        results_by_key[result["image_id"], result["category_id"]].append(result)
    labels, predictions = [], []
    for image_id, indices in indices_by_image.items():
        boxes = [coco["annotations"][index] for index in indices]
        classes = np.array([class_indices[box["category_id"]] for box in boxes])
        labels.append({"bboxes": _to_corners(boxes), "labels": classes})
        predictions.append(np.empty(len(class_indices), object))
        for category_id, class_index in class_indices.items():
            boxes = results_by_key.get((image_id, category_id), [])
            scores = [box["score"] for box in boxes]
            predictions[-1][class_index] = np.column_stack([_to_corners(boxes), scores])
    return labels, predictions, np.concatenate(list(indices_by_image.values()))


def _score_with_cleanlab(coco, results):
    """Return each annotation's suspicion at the default and at each of CLEANLAB_THRESHOLDS."""
    from cleanlab.object_detection import rank

    labels, predictions, annotation_indices = convert_for_cleanlab(coco, results)
    inputs = rank._get_valid_inputs_for_compute_scores(rank.ALPHA, labels, predictions)
    qualities = [
        rank.compute_badloc_box_scores(auxiliary_inputs=inputs, low_probability_threshold=threshold)
        for threshold in (None, *CLEANLAB_THRESHOLDS)
    ]
    return [-np.concatenate(values)[np.argsort(annotation_indices)] for values in qualities]


def _measure_precisions(coco, results, kinds, seed):
    from sklearn.metrics import average_precision_score

    damaged, damaged_mask = damage_labels(coco, kinds, seed)
    scores = deltastats.residuals(damaged, results).boxes["outlier_score"].fillna(0)
    rankings = [scores, *_score_with_cleanlab(damaged, results)]
    return [average_precision_score(damaged_mask, ranking) for ranking in rankings]


def main(paths):
    print_header("Set", "Damage", "deltastats", "cleanlab, default", "cleanlab, best threshold")
    for gt_path, results_path in zip(paths[::2], paths[1::2], strict=True):
        coco, results = (json.loads(path.read_bytes()) for path in (gt_path, results_path))
        for name, kinds in (("development", DEVELOPMENT_KINDS), ("held out", HELD_OUT_KINDS)):
            trials = [_measure_precisions(coco, results, kinds, seed) for seed in range(SEED_COUNT)]
            measured, default, *tuned = np.mean(trials, axis=0)
            missed = " (misses the target)" if measured < max(2 * default, *tuned) else ""
            best = f"{max(tuned):.3f} at {CLEANLAB_THRESHOLDS[np.argmax(tuned)]}"
            print_row(gt_path.parent.name, name, f"{measured:.3f}{missed}", f"{default:.3f}", best)


if __name__ == "__main__":
    main([Path(argument).absolute() for argument in sys.argv[1:]])
