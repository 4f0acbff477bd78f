"""Generate Pascal VOC and YOLO directories, and time how long each library takes to read them.

    python benchmarks/label_files.py DIRECTORY

Each reader imports its library, and returns (read time in seconds, box count).
"""

import io
import sys
import time
from pathlib import Path

import numpy as np

FILE_COUNT = 20_000
CLASSES = [f"class{class_index}" for class_index in range(20)]
SIZES = [(640, 480), (500, 375), (427, 640), (640, 360)]
BOXES_PER_IMAGE = 7.3  # As in COCO.

_VOC_FILE = """<annotation>
\t<folder>JPEGImages</folder>
\t<filename>{}.jpg</filename>
\t<source>
\t\t<database>Unknown</database>
\t</source>
\t<size>
\t\t<width>{}</width>
\t\t<height>{}</height>
\t\t<depth>3</depth>
\t</size>
\t<segmented>0</segmented>
{}</annotation>
"""
_VOC_OBJECT = """\t<object>
\t\t<name>{}</name>
\t\t<pose>Unspecified</pose>
\t\t<truncated>0</truncated>
\t\t<difficult>0</difficult>
\t\t<bndbox>
\t\t\t<xmin>{}</xmin>
\t\t\t<ymin>{}</ymin>
\t\t\t<xmax>{}</xmax>
\t\t\t<ymax>{}</ymax>
\t\t</bndbox>
\t</object>
"""


def _generate_images(count):
    """Yield each image's name, size, class indices (N,) and integer pixel corners (N, 4)."""
    rng = np.random.default_rng(0)
    for image_index in range(count):
        size = SIZES[image_index % len(SIZES)]
        box_count = rng.geometric(1 / BOXES_PER_IMAGE)
        sides = rng.integers(8, 300, (box_count, 2))
        corner = rng.integers(1, size - sides)
        classes = rng.integers(0, len(CLASSES), box_count)
        yield f"{image_index:06}", size, classes, np.hstack([corner, corner + sides])


def prepare_voc(parent, count=FILE_COUNT):
    """Return a VOC directory of `count` files under `parent`, created on first use."""
    root = parent / f"voc-{count}"
    split = root / "ImageSets/Main/train.txt"
    if not split.exists():
        (root / "Annotations").mkdir(parents=True, exist_ok=True)
        names = []
        for name, size, classes, corners in _generate_images(count):
            rows = zip(classes, corners.tolist(), strict=True)
            objects = "".join(_VOC_OBJECT.format(CLASSES[label], *box) for label, box in rows)
            (root / f"Annotations/{name}.xml").write_text(_VOC_FILE.format(name, *size, objects))
            names.append(name)
        split.parent.mkdir(parents=True, exist_ok=True)
        split.write_text("\n".join(names))
    return root


def _encode_blank_jpeg(size):
    from PIL import Image

    Image.new("RGB", size).save(content := io.BytesIO(), "JPEG")
    return content.getvalue()


def prepare_yolo(parent, count=FILE_COUNT):
    """Return a YOLO directory of `count` blank images under `parent`, created on first use."""
    root = parent / f"yolo-{count}"
    if not (root / "data.yaml").exists():
        for kind in ("images", "labels"):
            (root / kind / "train").mkdir(parents=True, exist_ok=True)
        pixels = {size: _encode_blank_jpeg(size) for size in SIZES}
        for name, size, classes, corners in _generate_images(count):
            low, high = corners[:, :2] / size, corners[:, 2:] / size
            rows = np.column_stack([classes, (low + high) / 2, high - low]).tolist()
            lines = ("{:g} {:.6f} {:.6f} {:.6f} {:.6f}\n".format(*row) for row in rows)
            (root / f"labels/train/{name}.txt").write_text("".join(lines))
            (root / f"images/train/{name}.jpg").write_bytes(pixels[size])
        (root / "data.yaml").write_text(f"train: images/train\nnames: {CLASSES}\n")
    return root


def _time_call(count_boxes):
    start = time.perf_counter()
    box_count = count_boxes()
    return time.perf_counter() - start, box_count


def time_deltastats(root):
    from deltastats import load

    return _time_call(lambda: len(load(root).annotations.ids))


def time_globox(root):
    from globox import AnnotationSet

    if (root / "data.yaml").exists():
        labels, images = root / "labels/train", root / "images/train"
        return _time_call(
            lambda: AnnotationSet.from_yolo_v5(labels, image_folder=images).nb_boxes()
        )
    return _time_call(lambda: AnnotationSet.from_pascal_voc(root / "Annotations").nb_boxes())


def time_labelformat(root):
    from labelformat.formats import PascalVOCObjectDetectionInput, YOLOv8ObjectDetectionInput

    if (root / "data.yaml").exists():
        reader = YOLOv8ObjectDetectionInput(root / "data.yaml", "train")
    else:
        reader = PascalVOCObjectDetectionInput(root / "Annotations", ",".join(CLASSES))
    # Build a list, because the other two libraries also keep all annotations in memory.
    return _time_call(lambda: sum(len(image.objects) for image in list(reader.get_labels())))


def time_reader(reader, root, repeat=3):
    """Return the minimum read time in seconds over `repeat` processes, excluding imports."""
    from measure import run_and_parse_float

    return min(run_and_parse_float(sys.executable, __file__, root, reader) for _ in range(repeat))


READERS = {"deltastats": time_deltastats, "globox": time_globox, "labelformat": time_labelformat}

if __name__ == "__main__":
    directory = Path(sys.argv[1])
    if sys.argv[2:]:
        print(READERS[sys.argv[2]](directory)[0])
    else:
        for root in (prepare_voc(directory), prepare_yolo(directory)):
            print(root.name, *(f"{name} {time_reader(name, root):.2f} s" for name in READERS))
