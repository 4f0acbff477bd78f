"""Reading JSON as exporters write it: gzipped, in any Unicode encoding, or with bare NaN."""

import gzip
import json
import os
import re
import sys
import zlib
from io import BytesIO
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from deltastats.datasets.file_content import Content, FileContent
from deltastats.utils.errors import InputError
from deltastats.utils.text import decode_text

_Decoded = TypeVar("_Decoded")

MAX_BYTES = 16 << 30
MAX_COMPRESSION = 200
"""Maximum compression ratio beyond the first 64 MiB. Annotation files have ratios of 3 to 40."""
HEAD_BYTES = 1 << 20
"""How much of the start of a file determines its format."""
NON_FINITE_WORDS = ("NaN", "Infinity", "-Infinity")
"""Python writes these unquoted, which is not valid JSON. `decode_json` reads them as strings."""

# With a hook, a number past float64's range becomes infinite instead of raising.
_UNTYPED_DECODER = msgspec.json.Decoder(float_hook=float)


def get_max_decompressed_size(compressed_size: int) -> int:
    """Return the maximum decompressed size in bytes of a file of `compressed_size` bytes."""
    return min(MAX_BYTES, (64 << 20) + MAX_COMPRESSION * compressed_size)


def make_size_limit_error() -> InputError:
    """Return the error for a file that exceeds `MAX_BYTES` or `MAX_COMPRESSION`."""
    return InputError(
        f"is over the limit of {MAX_BYTES >> 30} GiB, or {MAX_COMPRESSION} times its compressed "
        "size; split it, and pass the parts together"
    )


def _decompress_gzip(compressed: bytes) -> bytes:
    output = BytesIO()
    try:
        with gzip.open(BytesIO(compressed)) as stream:
            while block := stream.read(1 << 24):
                output.write(block)
                if output.tell() > get_max_decompressed_size(len(compressed)):
                    raise make_size_limit_error()
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise InputError(
            f"is a cut-off or damaged gzip file of {len(compressed):,} bytes ({error}); "
            "copy it again"
        ) from None
    return output.getvalue()


def read_decompressed(path: Path) -> bytes:
    """Return the bytes of `path`, or of standard input for `-`, decompressed if gzipped."""
    if str(path) == "-":
        content = sys.stdin.buffer.read()
    elif path.stat().st_size > MAX_BYTES:
        raise make_size_limit_error()
    else:
        content = path.read_bytes()
    if content.startswith(b"\x1f\x8b"):
        content = _decompress_gzip(content)
    if content.startswith(b"PK\x03\x04"):
        raise InputError("is a zip archive; extract the JSON file from it")
    return content


def open_content(path: Path) -> Content:
    """Like `read_decompressed`, but a large file that starts a UTF-8 object stays on disk."""
    # A worker process cannot open this process's descriptors, such as /dev/stdin, by that name.
    real_path = Path(os.path.realpath(path))
    if str(path) != "-" and real_path.is_file():
        content = FileContent(real_path)
        if HEAD_BYTES < len(content) <= MAX_BYTES and re.match(rb'\s*\{\s*"', content[:4096]):
            return content
    return read_decompressed(path)


def convert_to_utf8(content: bytes) -> bytes:
    """Convert Unicode text to UTF-8 without a byte-order mark. Raise InputError if it is empty."""
    if json.detect_encoding(content) != "utf-8":
        content = decode_text(content).encode()
    if not content or content.isspace():
        raise InputError("is empty; export or copy it again")
    if content.startswith(b"version https://git-lfs"):
        raise InputError("is a Git LFS pointer, not the file itself; run `git lfs pull`")
    return content


def read_utf8(path: Path) -> bytes:
    """Return the decompressed text of `path` as UTF-8."""
    return convert_to_utf8(read_decompressed(path))


def quote_non_finite(content: bytes, prefix: bytes = b"") -> bytes:
    """Replace each unquoted NaN and Infinity with a string that begins with `prefix`."""
    spans = []
    for word in (b"NaN", b"Infinity"):
        end = 0
        while (start := content.find(word, end)) >= 0:
            end = start + len(word)
            spans.append((start - (content[start - 1 : start] == b"-"), end))
    view = memoryview(content)
    pieces: list[bytes | memoryview] = []
    copied_offset = scanned_offset = quote_count = 0
    for start, end in sorted(spans):
        quote_count += content.count(b'"', scanned_offset, start)
        if content.find(b"\\", scanned_offset, start) >= 0:
            quote_count -= content[scanned_offset:start].replace(b"\\\\", b"").count(b'\\"')
        scanned_offset = end
        if quote_count % 2 == 0:
            pieces += [view[copied_offset:start], b'"' + prefix + content[start:end] + b'"']
            copied_offset = end
    return b"".join([*pieces, view[copied_offset:]]) if pieces else content


def _format_position(content: bytes, offset: int) -> str:
    line = content.count(b"\n", 0, offset) + 1
    return f"line {line:,}, column {offset - content.rfind(bytes([10]), 0, offset):,}"


def decode_untyped(raw: msgspec.Raw) -> Any:
    """Decode `raw` without a schema. Return None if it is absent or cannot be decoded."""
    try:
        return _UNTYPED_DECODER.decode(raw)
    except (ValueError, RecursionError):
        return None


def _decode_as_type(content: bytes, result_type: type[_Decoded]) -> _Decoded:
    try:
        return msgspec.json.decode(content, type=result_type, strict=False)
    except msgspec.ValidationError:
        return msgspec.json.Decoder(result_type, strict=False, float_hook=float).decode(content)


def decode_json(content: bytes, result_type: type[_Decoded]) -> _Decoded:
    """Decode `content` as `result_type`, accepting numbers that are written as strings."""
    try:
        return _decode_as_type(content, result_type)
    except msgspec.ValidationError as error:
        raise InputError(f"has an unexpected value: {error}; correct it there") from None
    except RecursionError:
        limit = sys.getrecursionlimit()
        raise InputError(
            f"is nested past the limit of about {limit:,} levels; flatten it"
        ) from None
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        message = str(error)
    if "utf-8" in message.lower():
        raise InputError("holds text that is not UTF-8; save it as UTF-8")
    if (quoted := quote_non_finite(content)) is not content:
        return decode_json(quoted, result_type)
    if match := re.search(r"(?:malformed: )?([^:]*) \(byte (\d+)\)", message):
        raise InputError(
            f"is not valid JSON: {match[1].strip()} at {_format_position(content, int(match[2]))}; "
            "repair it there, or export it again"
        )
    raise InputError(
        f"is cut off after byte {len(content):,} ({_format_position(content, len(content))}); "
        "copy or export it again"
    )
