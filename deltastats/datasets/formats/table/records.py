"""Converting JSON Lines and pandas DataFrames to a Table.

A record is one box, with the CSV reader's columns as keys, or one image in the layout of Hugging
Face's `metadata.jsonl`:

    {"file_name": "a.jpg", "objects": {"bbox": [[10, 20, 100, 200]], "category": [0]}}
"""

import json
import re
import sys
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any, TypeGuard

from deltastats.datasets.accounting import InputCounts, SkipRule
from deltastats.datasets.formats.table.cells import LabelTable, TableRow, split_lines
from deltastats.datasets.formats.table.columns import Role, describe_unmatched_header, match_columns
from deltastats.utils.errors import InputError

if TYPE_CHECKING:
    from pandas import DataFrame

_MAX_FIRST_LINE_BYTES = 1 << 20
_MAX_COLUMN_COUNT = 1000


def is_json_lines(content: bytes, file_name: str) -> bool:
    """Return True if the file is named as JSON Lines, or starts with two one-line objects."""
    head = content[:_MAX_FIRST_LINE_BYTES]
    first_line, _, rest = head.partition(b"\n")
    if b'"images"' in first_line and b'"annotations"' in first_line:
        return False
    if file_name.lower().removesuffix(".gz").endswith((".jsonl", ".ndjson")):
        return True
    return bool(re.match(rb"\s*\{", rest)) and first_line.rstrip().endswith(b"}")


def is_data_frame(source: object) -> TypeGuard["DataFrame"]:
    """Return True if `source` is a pandas DataFrame, without importing pandas."""
    return "pandas" in sys.modules and isinstance(source, sys.modules["pandas"].DataFrame)


def _to_builtin(value: Any) -> Any:
    """Convert NumPy scalars and arrays, including arrays of arrays, to Python values."""
    value = value.tolist() if hasattr(value, "tolist") else value
    return list(map(_to_builtin, value)) if isinstance(value, list | tuple) else value


def _expand_objects(record: object) -> list[Mapping[str, Any]]:
    """Return one flat record for each box of `record`, or one without a box if it has none.

    Raises:
        ValueError: `record` is not an object, or its `objects` is malformed.
    """
    if not isinstance(record, dict):
        raise ValueError("is not a JSON object")
    image_fields = {key: value for key, value in record.items() if key != "objects"}
    objects = _to_builtin(record.get("objects")) or []
    if isinstance(objects, dict):
        columns = list(map(_to_builtin, objects.values()))
        if not all(isinstance(c, list) and len(c) == len(columns[0]) for c in columns):
            raise ValueError("has `objects` whose values are not lists of equal length")
        objects = [dict(zip(objects, values, strict=True)) for values in zip(*columns, strict=True)]
    if not isinstance(objects, list) or not all(isinstance(item, dict) for item in objects):
        raise ValueError("has `objects` that is neither an object of lists nor a list of objects")
    return [image_fields | item for item in objects] or [image_fields]


def _format_cell(value: Any) -> str:
    if isinstance(value := _to_builtin(value), list):
        return " ".join(map(str, value))
    return "" if value is None else str(value).strip()


def _build_table(
    records: Iterable[tuple[int, object]], counts: InputCounts, named_roles: Mapping[Role, str]
) -> LabelTable:
    """Return the table of (line number, record) pairs. A record may be its parsing error."""
    column_indices: dict[str, int] = {}
    rows = []
    for line_number, record in records:
        try:
            if isinstance(record, Exception):
                raise ValueError(f"is not valid JSON ({record})")
            flat_records = _expand_objects(record)
            cells_by_name = [{str(k): _format_cell(v) for k, v in r.items()} for r in flat_records]
        except (ValueError, RecursionError) as error:
            rows.append(TableRow(line_number, [], str(error)))
            continue
        for cells in cells_by_name:
            for name in cells:
                column_indices.setdefault(name, len(column_indices))
            if len(column_indices) > _MAX_COLUMN_COUNT:
                raise InputError(f"has more than {_MAX_COLUMN_COUNT:,} distinct keys or columns")
            rows.append(TableRow(line_number, [cells.get(name, "") for name in column_indices]))
    header = list(column_indices)
    if not header:
        cause = f": line {rows[0].line_number} {rows[0].error}" if rows and rows[0].error else ""
        raise InputError(f"has no boxes{cause}")
    if (columns := match_columns(header, named_roles)) is None:
        raise InputError(describe_unmatched_header(header, named_roles))
    counts.total += len(rows)
    return LabelTable(columns, rows, counts, float)


def _decode_line(line: str) -> object:
    try:
        return json.loads(line)
    except (ValueError, RecursionError) as error:
        return error


def parse_json_lines(text: str, named_roles: Mapping[Role, str]) -> LabelTable:
    """Parse JSON Lines. A line that is not valid JSON becomes a row with an error."""
    lines = split_lines(text)
    counts = InputCounts(total=sum(not line.strip() for line in lines))
    if counts.total:
        counts.skipped[SkipRule.BLANK] = counts.total
    records = ((n, _decode_line(line)) for n, line in enumerate(lines, start=1) if line.strip())
    return _build_table(records, counts, named_roles)


def convert_data_frame(frame: "DataFrame", named_roles: Mapping[Role, str]) -> LabelTable:
    """Convert `frame`. A row's line number is its position from 0, as in `frame.iloc`."""
    if not frame.columns.is_unique:
        duplicate_name = frame.columns[frame.columns.duplicated()][0]
        raise InputError(f"has two columns named {duplicate_name!r}; delete or rename one")
    if index_names := [n for n in frame.index.names if n is not None and n not in frame.columns]:
        frame = frame.reset_index(index_names)
    records = frame.astype(object).where(frame.notna(), None).to_dict("records")
    return _build_table(enumerate(records), InputCounts(), named_roles)
