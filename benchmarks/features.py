"""Time the table and directory readers, the image checks, `check --val`, `residuals` and `rescale`.

Each job is timed as a command and as a Python call, on a small and on a large input.
"""

import pickle

import label_files
import numpy as np
import residuals_speed
from matrix import time_cli_and_api
from measure import print_header, print_row, time_api, time_cli, time_python
from ratios import print_cost_ratio, print_section_header

IMAGE_COUNTS = (100, label_files.FILE_COUNT)
_PARAMETER_COUNTS = (100_000, 42_000_000)
"""The second is that of Faster R-CNN with ResNet-50."""


def _prepare_json_lines(csv_path):
    import pandas as pd

    path = csv_path.with_suffix(".jsonl")
    if not path.exists():
        pd.read_csv(csv_path).to_json(path, orient="records", lines=True)
    return path


def _prepare_darknet(yolo_root):
    """Return a Darknet .data file that lists the images of the YOLO directory `yolo_root`."""
    path = yolo_root.with_suffix(".data")
    list_path, names_path = path.with_suffix(".txt"), path.with_suffix(".names")
    if not path.exists():
        list_path.write_text("\n".join(map(str, sorted(yolo_root.absolute().glob("images/*/*")))))
        names_path.write_text("\n".join(label_files.CLASSES))
        path.write_text(f"train = {list_path.name}\nnames = {names_path.name}\n")
    return path


def _prepare_coco_copy(yolo_root):
    """Return the labels of `yolo_root` as a COCO file, and the directory of its images."""
    path = yolo_root.with_suffix(".json")
    if not path.exists():
        time_cli("fix", yolo_root, "--output", path)
    return str(path), str(yolo_root / "images/train")


def _prepare_checkpoint(directory, parameter_count):
    """Return a Detectron2 RetinaNet checkpoint."""
    path = directory / f"model-{parameter_count}.pkl"
    if not path.exists():
        rng = np.random.default_rng(0)
        shapes = {f"backbone.layer{n}.weight": (parameter_count // 200,) for n in range(200)}
        shapes |= {"head.bbox_pred.weight": (36, 256, 3, 3), "head.bbox_pred.bias": (36,)}
        model = {name: rng.random(shape, np.float32) for name, shape in shapes.items()}
        path.write_bytes(pickle.dumps({"model": model}))
    return str(path)


def _time_readers(inputs, image_count):
    csv_path = inputs.prepare_csv(image_count)
    yolo_root = label_files.prepare_yolo(inputs.directory, image_count)
    for name, path in (
        ("VOC", label_files.prepare_voc(inputs.directory, image_count)),
        ("YOLO", yolo_root),
        ("Darknet", _prepare_darknet(yolo_root)),
        ("CSV", csv_path),
        ("JSON Lines", _prepare_json_lines(csv_path)),
    ):
        yield f"`compute`, {name}", time_cli_and_api(("compute", path), f"compute({str(path)!r})")
    setup = f"import pandas; frame = pandas.read_csv({str(csv_path)!r})"
    yield "`compute`, DataFrame", f"– / {time_api('compute(frame)', setup):.2f}"
    path, directory = _prepare_coco_copy(yolo_root)
    yield "`check`, COCO", time_cli_and_api(("check", path), f"check({path!r})")
    yield (
        "`check --images`, COCO",
        time_cli_and_api(
            ("check", path, "--images", directory), f"check({path!r}, images={directory!r})"
        ),
    )


def benchmark_readers(inputs):
    small, large = (dict(_time_readers(inputs, count)) for count in IMAGE_COUNTS)
    print_header("Seconds, CLI / API", *(f"{count:,} images" for count in IMAGE_COUNTS))
    for name in small:
        print_row(name, small[name], large[name])


def benchmark_image_checks(inputs):
    """Compare `check` on 20,000 images with a script that only opens each of them."""
    path, directory = _prepare_coco_copy(label_files.prepare_yolo(inputs.directory))
    script = (
        "import glob; from PIL import Image\n"
        f"for path in glob.glob({directory + '/*'!r}): Image.open(path).close()"
    )
    baseline = time_python(script, repeat=3).seconds
    with_images = time_cli("check", path, "--images", directory, repeat=3).seconds
    added = with_images - time_cli("check", path, repeat=3).seconds
    print_section_header("Compared with opening each image with Pillow")
    print_cost_ratio("`check --images`, 20,000 images", with_images, baseline, 1)
    print_cost_ratio("The time that `--images` adds", added, baseline, 1)


def _time_validation(train_path, val_path):
    train, val = str(train_path), str(val_path)
    return time_cli_and_api(("check", train, "--val", val), f"check({train!r}, val={val!r})")


def _time_residuals(inputs, copy_count):
    paths = residuals_speed.prepare_inputs(inputs.val2017, inputs.directory, copy_count)
    ground_truth, detections = map(str, paths)
    return time_cli_and_api(("residuals", *paths), f"residuals({ground_truth!r}, {detections!r})")


def _time_rescale(inputs, parameter_count):
    path = _prepare_checkpoint(inputs.directory, parameter_count)
    report_path = inputs.directory / "new-weights.json"
    flags = ("--preset", "detectron2/retinanet", "--weights", "4,4,2,2", "--json", report_path)
    time_cli("compute", inputs.prepare_annotations("100-images"), *flags)
    output_path = inputs.directory / "rescaled.pkl"
    seconds = time_cli("rescale", path, report_path, "--output", output_path, "--force").seconds
    setup = f"import pickle; checkpoint = pickle.load(open({path!r}, 'rb'))"
    return f"{seconds:.2f} / {time_api(f'rescale(checkpoint, {str(report_path)!r})', setup):.2f}"


def benchmark_features(inputs):
    print_header("Job", "Input", "Seconds, CLI / API")
    for names in (("1000-images", "100-images"), ("train", "val2017")):
        seconds = _time_validation(*map(inputs.prepare_annotations, names))
        print_row("`check --val`", " and ".join(f"`{name}`" for name in names), seconds)
    for copy_count in (1, 10):
        description = f"{copy_count * 500_000:,} detections"
        print_row("`residuals`", description, _time_residuals(inputs, copy_count))
    for count in _PARAMETER_COUNTS:
        print_row("`rescale`", f"{count:,} parameters", _time_rescale(inputs, count))
