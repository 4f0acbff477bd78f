"""Decoding a COCO file in runs of about a megabyte, in parallel and without holding it in memory.

The file is cut at commas that appear to separate two annotations. Each run is completed to a
document of its own, with a sentinel in place of the annotations before and after it:

    {"annotations": ["SENTINEL", <the bytes of the run, which end in a comma> "SENTINEL"]}

The decoder then verifies the cut. If a run starts at a correct cut, its document is valid and has
the sentinel as its last annotation only if the run also ends at a correct cut. Otherwise the comma
was in a string or in another list, and the run is extended to a later cut.
"""

import os
import re
from functools import partial
from itertools import pairwise
from typing import NamedTuple

from msgspec import UNSET
from msgspec.structs import replace

from deltastats.datasets.file_content import Content
from deltastats.datasets.formats.coco.blocks import AnnotationBlock, read_blocks
from deltastats.datasets.formats.coco.schema import CocoFile
from deltastats.datasets.json_file import decode_json
from deltastats.utils.errors import InputError
from deltastats.utils.processes import map_in_processes

RUN_BYTES = 1 << 20
"""Small enough for a run to stay in the CPU cache while it is converted to arrays."""
MIN_BYTES_PER_PROCESS = 48 << 20
"""Decoding this much takes longer than starting a worker process."""
_CUT_SEARCH_BYTES = 1 << 16
# The comma between two objects, of which the second has the key "image_id".
_CUT_PATTERN = re.compile(rb'\}\s*,(?=\s*\{[^{}]*(?:\{[^{}]*\}[^{}]*)*"image_id")')
# Random, so that no file contains it.
_SENTINEL = f"sentinel-{os.urandom(16).hex()}"
_PREFIX = f'{{"annotations":["{_SENTINEL}",'.encode()
_SUFFIX = f'"{_SENTINEL}"]}}'.encode()


class _Run(NamedTuple):
    lists: CocoFile
    """The `images` and `categories` lists that are in the run, without the annotations."""
    blocks: list[AnnotationBlock]
    is_continuation: bool
    """False if the key `annotations` is in this run. A repeated key replaces the earlier value."""


def _find_cuts(content: Content) -> list[int]:
    """Return ascending offsets, each after a comma that is probably between two annotations."""
    cuts = set()
    for offset in range(RUN_BYTES, len(content), RUN_BYTES):
        window = content[offset : offset + _CUT_SEARCH_BYTES]
        if b'"image_id"' in window and (match := _CUT_PATTERN.search(window)):
            cuts.add(offset + match.end())
    return sorted(cuts)


def _decode_run(content: Content, span: tuple[int, int]) -> _Run | None:
    """Decode the bytes in `span`. Return None if they are invalid or end at an incorrect cut.

    Raises:
        InputError: `span` is the whole file, and that is invalid.
    """
    start, end = span
    prefix, suffix = _PREFIX if start else b"", _SUFFIX if end < len(content) else b""
    document = b"".join([prefix, content[start:end], suffix]) if prefix or suffix else content[:]
    try:
        coco = decode_json(document, CocoFile)
    except InputError:
        if prefix or suffix:
            return None
        raise
    entries = coco.annotations or []
    if suffix and (not entries or entries.pop() != _SENTINEL):
        return None
    if is_continuation := entries[:1] == [_SENTINEL]:
        del entries[0]
    return _Run(replace(coco, annotations=None), read_blocks(entries), is_continuation)


def _decode_runs(content: Content, process_count: int) -> list[_Run]:
    """Return consecutive runs that cover `content` and end at correct cuts."""
    offsets = [0, *_find_cuts(content), len(content)]
    spans = list(pairwise(offsets))
    # The last and the first run stay in this process: their list of images is slow to pickle.
    spans.insert(0, spans.pop())
    results = map_in_processes(partial(_decode_run, content), spans, process_count)
    runs_by_span = dict(zip(spans, results, strict=True))
    runs: list[_Run] = []
    index = 0
    while index < len(spans):
        run, span_count = runs_by_span[offsets[index], offsets[index + 1]], 1
        while run is None:
            if index + span_count == len(spans):
                # The file is invalid. Its error, with the position, is that of the whole file.
                index, runs = 0, []
                span_count = len(spans)
            else:
                # Doubling keeps the total time linear.
                span_count = min(2 * span_count, len(spans) - index)
            run = _decode_run(content, (offsets[index], offsets[index + span_count]))
        runs.append(run)
        index += span_count
    return runs


def decode_in_runs(content: Content, process_count: int) -> tuple[CocoFile, list[AnnotationBlock]]:
    """Return the `images` and `categories` of a UTF-8 JSON object, and its annotations.

    Args:
        content: The JSON text. If it is in memory, no worker is started: it would need a copy.
        process_count: The maximum number of processes, including this one.

    Raises:
        InputError: `content` is not valid JSON, or a list has another type.
    """
    max_process_count = 1 if isinstance(content, bytes) else len(content) // MIN_BYTES_PER_PROCESS
    lists = CocoFile()
    blocks: list[AnnotationBlock] = []
    for run in _decode_runs(content, min(process_count, max_process_count)):
        if run.lists.images is not UNSET:
            lists.images = run.lists.images
        if run.lists.categories is not UNSET:
            lists.categories = run.lists.categories
        if not run.is_continuation:
            blocks.clear()
        blocks += run.blocks
    return lists, blocks
