"""Reading one COCO file into a Dataset."""

import json
import re
from collections import Counter
from itertools import compress

from msgspec import UNSET

from deltastats.datasets import json_file
from deltastats.datasets.accounting import InputCounts, SourceAccounting
from deltastats.datasets.builder import RawDataset, build_dataset
from deltastats.datasets.dataset import Dataset, SourceInfo
from deltastats.datasets.file_content import Content
from deltastats.datasets.flags import CocoFlag, CocoForm, make_coco_flags
from deltastats.datasets.formats.coco.annotations import AnnotationArrays, join_blocks
from deltastats.datasets.formats.coco.blocks import NULL_ENTRY_FLAG, AnnotationBlock
from deltastats.datasets.formats.coco.lists import (
    CategoryResolver,
    ReferenceResolver,
    filter_entries_with_ids,
    read_images,
)
from deltastats.datasets.formats.coco.runs import decode_in_runs
from deltastats.datasets.formats.coco.schema import CocoCategory, CocoFile, CocoImage, read_scalars
from deltastats.datasets.options import ReadOptions
from deltastats.utils.errors import InputError

_MISSING_BOX_FLAGS = make_coco_flags("bbox", "missing", "five")


def _describe_non_coco_json(content: bytes) -> str:
    """Return the error message for JSON that is a list or has no annotations."""
    from deltastats.datasets.formats.unsupported import describe_unsupported_content

    if message := describe_unsupported_content(content):
        return message
    if re.match(rb"\s*\[", content):
        return (
            "is a JSON list, like a results file, not ground truth with images and annotations; "
            "a model's boxes go in --proposals"
        )
    if b'"schema_version"' in content[:200]:
        return "is a deltastats report, not a COCO file; pass the annotations"
    return 'has no annotations; COCO ground truth lists boxes under "annotations"'


def _decode_file(content: Content, process_count: int) -> tuple[CocoFile, AnnotationBlock]:
    if isinstance(content, bytes):
        if re.match(rb"\s*[^{\[\s]", content):
            raise InputError("has text before its JSON, such as a comment; delete it")
        if re.match(rb"\s*\[", content):
            raise InputError(_describe_non_coco_json(content))
    coco, blocks = decode_in_runs(content, process_count)
    if not blocks:
        raise InputError(_describe_non_coco_json(content[:]))
    return coco, join_blocks(blocks)


def _infer_images(annotations: AnnotationBlock, options: ReadOptions) -> list[CocoImage]:
    """Return an entry for each `image_id` of a file that has no `images` list."""
    values = list(annotations.image_ids)
    if NULL_ENTRY_FLAG in annotations.flags:
        values = list(compress(values, ~annotations.flags[NULL_ENTRY_FLAG]))
    image_ids = dict.fromkeys(read_scalars("image_id", values)[0])
    if not options.image_size or not image_ids or None in image_ids:
        raise InputError('lists no "images", so it has no image sizes; pass --image-size WxH')
    return [CocoImage(image_id) for image_id in image_ids]


def _read_lists(
    coco: CocoFile, annotations: AnnotationBlock, options: ReadOptions
) -> tuple[AnnotationArrays, Counter[CocoFlag]]:
    """Read `images` and `categories`. Return the resolved annotations and the lists' flags."""
    entries, flag_counts = filter_entries_with_ids("images", coco.images or [], CocoImage)
    if entries:
        images = read_images(entries)
    else:
        entries = _infer_images(annotations, options)
        images, flag_counts = read_images(entries), Counter([CocoFlag("images", "absent")])
        images.flags.clear()
    category_entries, category_flag_counts = filter_entries_with_ids(
        "categories", coco.categories or [], CocoCategory
    )
    if not coco.categories:
        form: CocoForm = (
            "absent" if coco.categories is UNSET else "null" if coco.categories is None else "empty"
        )
        flag_counts[CocoFlag("categories", form)] = 1
    category_resolver = CategoryResolver(category_entries)
    image_resolver = ReferenceResolver("image_id", [entry.id for entry in entries], images.ids)
    arrays = AnnotationArrays(annotations, images, image_resolver, category_resolver)
    return arrays, flag_counts + category_flag_counts + category_resolver.flag_counts


def _require_boxes(arrays: AnnotationArrays, content: Content) -> None:
    """Raise InputError with the cause if no annotation has a box."""
    if not arrays.get_flag_mask(*_MISSING_BOX_FLAGS).all():
        return
    if CocoFlag("bbox", "five") in arrays.flags:
        raise InputError(
            "has five-element boxes, which are rotated; convert them to axis-aligned [x, y, w, h]"
        )
    if b'"caption"' in content[:]:
        raise InputError("is a captions file, with no boxes; use the instances file")
    raise InputError(
        "has no annotation with a bbox of four numbers, a polygon or a mask; export it with boxes"
    )


def _build_raw_dataset(
    arrays: AnnotationArrays, flag_counts: Counter[CocoFlag], options: ReadOptions
) -> RawDataset:
    missing_mask = arrays.get_flag_mask(*_MISSING_BOX_FLAGS)
    reported_count = int((missing_mask | (arrays.image_indices < 0)).sum())
    row_counts = InputCounts(arrays.count, len(arrays.values.ids) - reported_count, reported_count)
    category_list = arrays.category_list
    return RawDataset(
        format="coco",
        images=arrays.images,
        categories=category_list.categories,
        ids=arrays.values.ids,
        image_indices=arrays.image_indices,
        category_indices=arrays.category_indices,
        boxes=arrays.values.boxes,
        box_format=options.box_format or "xywh",
        missing_box_mask=missing_mask,
        integer_mask=arrays.values.integer_mask,
        crowd_mask=arrays.values.crowd_mask,
        ignore_mask=arrays.values.ignore_mask,
        no_area_mask=arrays.values.areas <= 0,
        no_polygon_mask=arrays.get_flag_mask(*make_coco_flags("segmentation", "short", "text")),
        stated_areas=arrays.values.areas,
        source_category_indices=arrays.category_indices,
        pixel_box_mask=arrays.get_flag_mask(CocoFlag("bbox", "derived")),
        flags=arrays.flags | arrays.compute_keypoint_flags(),
        source_info=SourceInfo(
            flag_counts=flag_counts,
            category_list=category_list,
            accounting=SourceAccounting(rows=row_counts),
        ),
        unknown_image_ids=arrays.unknown_images,
    )


def read_coco(content: Content, name: str, options: ReadOptions) -> Dataset:
    """Read the JSON `content` as the source called `name`.

    Bytes may be in any Unicode encoding. A `FileContent` must be from `json_file.open_content`.
    """
    is_plain_utf8 = json.detect_encoding(content[:4]) == "utf-8"
    if isinstance(content, bytes):
        content = json_file.convert_to_utf8(content)
    arrays, flag_counts = _read_lists(*_decode_file(content, options.process_count), options)
    if not is_plain_utf8:
        flag_counts[CocoFlag("file", "encoding")] = 1
    _require_boxes(arrays, content)
    del content
    return build_dataset(_build_raw_dataset(arrays, flag_counts, options), name, options)
