"""Decoding users' text, and formatting it so that it is displayed and never interpreted."""

import json
import re
from collections.abc import Iterable, Sequence

from deltastats.utils.errors import InputError

# Control codes, line and direction overrides, and code points that XML or UTF-8 cannot encode.
_UNPRINTABLE = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]")
CI_COMMAND = re.compile(r"(?m)^[^\S\n]*(?=::)|##(?:vso)?(?=\[)")
"""Ends where a backslash disables a CI log command. GitHub Actions runs `::name::` at the start of
a line, after any indentation; it runs `##[name]`, and Azure Pipelines `##vso[name]`, anywhere."""


def decode_text(content: bytes) -> str:
    """Decode UTF-8, UTF-16 or UTF-32, with or without a byte-order mark."""
    try:
        return content.decode(json.detect_encoding(content))
    except UnicodeDecodeError as error:
        raise InputError(f"is not Unicode text (byte {error.start:,}); save it as UTF-8") from None


def sanitize_text(text: object, max_length: int = 2000) -> str:
    """Return `text` as one line with control codes escaped, truncated to a maximum length."""
    line = _UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], str(text)[: max_length + 1])
    return line if len(line) <= max_length else line[: max_length - 1] + "…"


def sanitize_id(value: object, max_length: int = 40) -> str:
    """Sanitize an id, truncating its start: `file:line` ids differ at the end."""
    text = str(value)
    return sanitize_text(text if len(text) <= max_length else f"…{text[1 - max_length :]}")


def escape_ci_commands(text: str) -> str:
    """Insert a backslash into every CI log command in `text`, which must be wrapped already."""
    return CI_COMMAND.sub(r"\g<0>\\", text)


def format_count(count: int, noun: str) -> str:
    """Format `count` with the singular or plural of `noun`: `1 box`, `2,000 boxes`."""
    plural_suffix = "es" if noun.endswith("x") else "s"
    return f"{count:,} {noun}{'' if count == 1 else plural_suffix}"


def format_numbers(values: Iterable[float | None], digits: int = 3) -> str:
    """Format `values` to `digits` significant digits, as in `10,10,5,5`; None is a dash."""
    return ",".join("–" if value is None else f"{value:.{digits}g}" for value in values)


def format_truncated_list(
    items: Sequence[object], max_count: int = 5, *, max_length: int = 80, separator: str = ", "
) -> str:
    """Join the first `max_count` items and count the rest: `a, b, c, d, e and 3 more`.

    Each item is sanitized and truncated to `max_length` characters.
    """
    text = separator.join(sanitize_text(item, max_length) for item in items[:max_count])
    omitted_count = len(items) - max_count
    return f"{text} and {omitted_count:,} more" if omitted_count > 0 else text
