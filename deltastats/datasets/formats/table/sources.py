"""The entry points for tabular sources: a CSV or JSON Lines file, or a pandas DataFrame."""

import re
from pathlib import Path
from typing import TYPE_CHECKING

from deltastats.datasets.builder import RawDataset
from deltastats.datasets.formats.table.columns import parse_column_roles
from deltastats.datasets.formats.table.converter_flags import iter_converter_flags
from deltastats.datasets.formats.table.csv import parse_csv
from deltastats.datasets.formats.table.read import read_table
from deltastats.datasets.formats.table.records import (
    convert_data_frame,
    is_json_lines,
    parse_json_lines,
)
from deltastats.datasets.formats.unsupported import describe_unsupported_content
from deltastats.datasets.json_file import convert_to_utf8
from deltastats.datasets.options import ReadOptions
from deltastats.utils.errors import InputError
from deltastats.utils.text import decode_text

if TYPE_CHECKING:
    from pandas import DataFrame


def read_table_file(content: bytes, path: Path, name: str, options: ReadOptions) -> RawDataset:
    """Read a single file that is not COCO: JSON Lines, or otherwise CSV."""
    is_wide_encoding, content = b"\0" in content[:4], convert_to_utf8(content)
    text, named_roles = decode_text(content), parse_column_roles(options.columns)
    try:
        if re.match(r"\s*<", text):
            raise InputError("is XML; for Pascal VOC, pass the directory of .xml files")
        if re.match(r"\s*\d+([ \t]+[-\d.eE]+){4}", text):
            raise InputError("is one YOLO label file; pass the dataset's directory or data.yaml")
        is_json = re.match(r"\s*\{", text) or is_json_lines(content, path.name)
        parse = parse_json_lines if is_json else parse_csv
        table = parse(text, named_roles)
    except InputError as error:
        raise InputError(describe_unsupported_content(content) or str(error)) from None
    raw = read_table(table, name, path.absolute().parent if path.is_file() else None, options)
    if not is_json:
        raw.source_info.file_flags.update(iter_converter_flags(text, table, is_wide_encoding))
    return raw


def read_data_frame(frame: "DataFrame", name: str, options: ReadOptions) -> RawDataset:
    """Read a DataFrame that has the columns of a CSV file."""
    table = convert_data_frame(frame, parse_column_roles(options.columns))
    return read_table(table, name, None, options)
