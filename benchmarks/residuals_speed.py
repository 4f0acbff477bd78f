"""Time `deltastats.residuals` against hotcoco and cleanlab, and on ten times the input.

    python benchmarks/residuals_speed.py instances_val2017.json DATA_DIRECTORY

The detections are synthetic: 100 for each image, of which half are jittered labels. Each job runs
in a process of its own. Its time is the CPU time of all threads, without imports.
"""

import json
import resource
import subprocess
import sys
import time
from collections import defaultdict
from pathlib import Path

import numpy as np
from measure import print_header
from ratios import print_cost_ratio, print_speedup

DETECTIONS_PER_IMAGE = 100


def _generate_results(rng, image, annotations, category_ids):
    """Return one accurate detection for each label, then inaccurate ones, then background."""
    size, count = np.array([image["width"], image["height"]]), DETECTIONS_PER_IMAGE
    sides = rng.uniform(0.03, 0.5, (count, 2)) * size
    boxes = np.hstack([rng.random((count, 2)) * (size - sides), sides])
    classes, scores = rng.choice(category_ids, count), rng.uniform(0.001, 0.1, count)
    for row in range(count // 2 if annotations else 0):
        annotation, is_first = annotations[row % len(annotations)], row < len(annotations)
        corner, label_sides = np.reshape(annotation["bbox"], (2, 2))
        noise = rng.normal(0, 0.05 if is_first else 0.25, (2, 2))
        new_sides = label_sides * np.exp(noise[1])
        boxes[row] = *(corner + (0.5 + noise[0]) * label_sides - new_sides / 2), *new_sides
        classes[row] = annotation["category_id"]
        scores[row] = rng.uniform(0.3, 1) if is_first else rng.uniform(0.01, 0.3)
    rows = zip(classes.tolist(), boxes.round(2).tolist(), scores.round(4).tolist(), strict=True)
    return [{"category_id": c, "bbox": bbox, "score": score} for c, bbox, score in rows]


def prepare_inputs(val2017, directory, copy_count):
    """Return the paths of `copy_count` copies of val2017 and of their detections."""
    paths = [directory / f"residuals-{name}-x{copy_count}.json" for name in ("gt", "detections")]
    if paths[0].exists():
        return paths
    coco, rng, by_image = (
        json.loads(val2017.read_bytes()),
        np.random.default_rng(0),
        defaultdict(list),
    )
    for annotation in coco["annotations"]:
        by_image[annotation["image_id"]].append(annotation)
    category_ids = [category["id"] for category in coco["categories"]]
    images, annotations = [], []
    with paths[1].open("w") as file:
        for image in coco["images"]:
            boxes = by_image[image["id"]]
            results = _generate_results(rng, image, boxes, category_ids)
            for _ in range(copy_count):
                image_id = len(images) + 1
                images.append(image | {"id": image_id, "file_name": f"{image_id}.jpg"})
                for box in boxes:
                    annotations.append(box | {"id": len(annotations) + 1, "image_id": image_id})
                text = json.dumps([{"image_id": image_id} | result for result in results])
                file.write(("[" if image_id == 1 else ",") + text[1:-1])
        file.write("]")
    paths[0].write_text(json.dumps(coco | {"images": images, "annotations": annotations}))
    return paths


def _prepare_deltastats(gt_path, results_path):
    import scipy.special  # noqa: F401 (imported on demand, for the intervals of rare classes)

    from deltastats import residuals

    return lambda: residuals(gt_path, results_path)


def _prepare_hotcoco(gt_path, results_path):
    from hotcoco import COCO, COCOeval

    def evaluate():
        ground_truth = COCO(gt_path)
        evaluation = COCOeval(ground_truth, ground_truth.load_res(results_path), "bbox")
        evaluation.evaluate()
        return evaluation, evaluation.image_diagnostics()

    return evaluate


def _prepare_cleanlab(gt_path, results_path):
    """Only the ranking is timed, not reading and converting the files."""
    from cleanlab.object_detection.rank import compute_badloc_box_scores
    from suspect_labels import convert_for_cleanlab

    documents = (json.loads(Path(path).read_bytes()) for path in (gt_path, results_path))
    labels, predictions, _ = convert_for_cleanlab(*documents)
    return lambda: compute_badloc_box_scores(labels=labels, predictions=predictions)


JOBS = {
    "deltastats": _prepare_deltastats,
    "hotcoco": _prepare_hotcoco,
    "cleanlab": _prepare_cleanlab,
}


def _run_job(name, gt_path, results_path):
    job = JOBS[name](gt_path, results_path)
    start = time.process_time()
    _result = job()  # Kept, so that freeing it is not timed.
    print(time.process_time() - start, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024)


def _time_job(name, paths, repeat):
    """Return the CPU seconds and peak megabytes of the fastest of `repeat` processes."""
    command = [sys.executable, __file__, name, *paths]
    outputs = (subprocess.check_output(command).split()[-2:] for _ in range(repeat))
    return min(tuple(map(float, output)) for output in outputs)


def main(val2017, directory):
    paths = prepare_inputs(val2017, directory, 1)
    seconds, megabytes = _time_job("deltastats", paths, 3)
    print_header("CPU time of `residuals`", "deltastats", "Baseline", "Ratio")
    print_cost_ratio("vs. hotcoco", seconds, _time_job("hotcoco", paths, 3)[0], 1)
    print_speedup("vs. cleanlab", seconds, _time_job("cleanlab", paths, 1)[0], 10)
    large_seconds, large_megabytes = _time_job(
        "deltastats", prepare_inputs(val2017, directory, 10), 1
    )
    print_cost_ratio("Ten times the input", large_seconds, seconds, 11)
    print_cost_ratio("The same, memory", large_megabytes, megabytes, 11, "MB")


if __name__ == "__main__":
    if sys.argv[1] in JOBS:
        _run_job(*sys.argv[1:])
    else:
        main(*map(Path, sys.argv[1:]))
