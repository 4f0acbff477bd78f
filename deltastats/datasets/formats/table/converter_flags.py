"""Flags for valid CSV files that TensorFlow's usual CSV converter does not accept.

generate_tfrecord.py reads the file with the defaults of `pandas.read_csv`.
"""

import csv
import io
from collections.abc import Iterator
from operator import itemgetter

from deltastats.datasets.flags import RowFlag
from deltastats.datasets.formats.table.cells import LabelTable

_CONVERTER_COLUMNS = ("filename", "class", "xmin", "ymin", "xmax", "ymax")
_PANDAS_MISSING_VALUES = {"", "NA", "N/A", "n/a", "NULL", "null", "None", "NaN", "nan", "<NA>"}


def _is_number(text: str) -> bool:
    try:
        float(text)
    except ValueError:
        return False
    return True


def iter_converter_flags(text: str, table: LabelTable, is_wide_encoding: bool) -> Iterator[RowFlag]:
    """Yield the flags of the CSV `text`. `is_wide_encoding` is True if it was UTF-16 or UTF-32.

    A table with other column names has another converter, and gets no flags.
    """
    if not {name.lower() for name in table.columns.names}.issuperset(_CONVERTER_COLUMNS):
        return
    try:
        header, *rows = filter(None, csv.reader(io.StringIO(text, newline="")))
        indices = list(map(header.index, _CONVERTER_COLUMNS))
    except (ValueError, csv.Error):
        yield RowFlag.CSV_NONSTANDARD_SYNTAX
        return
    # Shorter rows are row errors.
    rows = [row for row in rows if len(row) >= len(header)]
    image_names, class_names, *corners = (set(map(itemgetter(i), rows)) for i in indices)
    if is_wide_encoding or not all(map(_is_number, filter(None, set().union(*corners)))):
        yield RowFlag.CSV_NONSTANDARD_SYNTAX
    if any(name != name.strip() for name in image_names | class_names):
        yield RowFlag.CSV_PADDED_CELL
    if class_names & _PANDAS_MISSING_VALUES or all(map(_is_number, class_names)):
        yield RowFlag.CSV_CLASS_NOT_TEXT
