"""One small dataset, saved in each label format."""

import random

from PIL import Image

CLASS_NAMES = ["bolt", "nut", "washer"]
IMAGE_SIZES = [(333, 251), (200, 300), (417, 190)]


def generate_samples(count=6, seed=0):
    """Return (stem, size, rows) for each image; a row is a class name and integer corners."""
    rng, samples = random.Random(seed), []
    for index in range(count):
        width, height = size = IMAGE_SIZES[index % len(IMAGE_SIZES)]
        rows = []
        for name in CLASS_NAMES:
            w, h = rng.randint(20, 150), rng.randint(20, 150)
            x, y = rng.randint(1, width - w), rng.randint(1, height - h)
            rows.append((name, x, y, x + w, y + h))
        samples.append((f"im{index}", size, rows))
    return samples


SAMPLES = generate_samples()


def write_file(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(text if isinstance(text, bytes) else text.encode())
    return path


def save_images(directory, samples=SAMPLES):
    directory.mkdir(parents=True, exist_ok=True)
    for stem, size, _ in samples:
        Image.new("L", size).save(directory / f"{stem}.jpg")
    return directory


def build_coco(samples=SAMPLES):
    rows = [
        (image, row)
        for image, (_, _, image_rows) in enumerate(samples, start=1)
        for row in image_rows
    ]
    return {
        "images": [
            {"id": image, "file_name": f"{stem}.jpg", "width": width, "height": height}
            for image, (stem, (width, height), _) in enumerate(samples, start=1)
        ],
        "annotations": [
            {
                "id": index,
                "image_id": image,
                "category_id": CLASS_NAMES.index(name) + 1,
                "bbox": [float(x1), float(y1), float(x2 - x1), float(y2 - y1)],
                "area": (x2 - x1) * (y2 - y1),
                "iscrowd": 0,
            }
            for index, (image, (name, x1, y1, x2, y2)) in enumerate(rows, start=1)
        ],
        "categories": [{"id": n, "name": name} for n, name in enumerate(CLASS_NAMES, start=1)],
    }


def format_voc_object(name, x1, y1, x2, y2, difficult=0):
    """Return an <object> element on one line."""
    corners = f"<xmin>{x1}</xmin><ymin>{y1}</ymin><xmax>{x2}</xmax><ymax>{y2}</ymax>"
    flag = f"<difficult>{difficult}</difficult>"
    return f"<object><name>{name}</name>{flag}<bndbox>{corners}</bndbox></object>\n"


def format_voc(size, rows):
    """The objects start on line 3."""
    header = "<annotation>\n<size><width>{}</width><height>{}</height></size>\n".format(*size)
    return header + "".join(format_voc_object(*row) for row in rows) + "</annotation>\n"


def save_voc(root, samples=SAMPLES, transform=str, **lists):
    """`lists` maps each split to its stems. `transform` rewrites each file's text."""
    for stem, size, rows in samples:
        write_file(root / f"Annotations/{stem}.xml", transform(format_voc(size, rows)))
    for split, stems in lists.items():
        write_file(root / f"ImageSets/Main/{split}.txt", "\n".join(stems) + "\n")
    return root


def format_yolo(size, rows):
    lines = []
    for name, x1, y1, x2, y2 in rows:
        box = (x1 + x2) / 2, (y1 + y2) / 2, x2 - x1, y2 - y1
        normalized = (f"{value / side:.6f}" for value, side in zip(box, size * 2, strict=True))
        lines.append(f"{CLASS_NAMES.index(name)} {' '.join(normalized)}\n")
    return "".join(lines)


def save_yolo(root, samples=SAMPLES, transform=str, images="images/train", labels="labels/train"):
    if images:
        save_images(root / images, samples)
    for stem, size, rows in samples:
        write_file(root / labels / f"{stem}.txt", transform(format_yolo(size, rows)))
    return root


def save_yaml(root, train="images/train", extra_yaml=""):
    return write_file(root / "data.yaml", f"train: {train}\nnames: {CLASS_NAMES}\n{extra_yaml}")


def format_csv(samples=SAMPLES):
    lines = ["filename,width,height,class,xmin,ymin,xmax,ymax"]
    for stem, size, rows in samples:
        lines += [",".join(map(str, (f"{stem}.jpg", *size, *row))) for row in rows]
    return "\n".join(lines) + "\n"


def extract_rows(dataset):
    """Return the sorted (image name, width, height, class, *corners) of the valid boxes."""
    annotations, rows = dataset.annotations, []
    for index in dataset.valid_mask.nonzero()[0]:
        x, y, w, h = annotations.xywh[:, index].tolist()
        image, size = (
            dataset.images.names[annotations.image_indices[index]],
            dataset.annotation_image_sizes[:, index].tolist(),
        )
        rows.append(
            (
                image,
                *size,
                dataset.category_names[annotations.category_indices[index]],
                x,
                y,
                x + w,
                y + h,
            )
        )
    return sorted(rows)


def build_expected_rows(samples=SAMPLES):
    """Return the expected result of `extract_rows` for `samples`."""
    return sorted((f"{stem}.jpg", *size, *row) for stem, size, rows in samples for row in rows)


def get_row_error_codes(dataset):
    return {dataset.annotations.ids[row]: error.code for row, error in dataset.row_errors.items()}
