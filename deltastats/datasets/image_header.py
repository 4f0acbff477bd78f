"""Read an image's size and format from its header, and detect truncation from its last bytes."""

import os
from typing import BinaryIO, NamedTuple

DECODED_FORMATS = ("JPEG", "PNG", "BMP", "TIFF", "WEBP", "GIF", "PPM")
"""An allowlist, because Pillow passes some other formats, such as EPS, to an interpreter."""

_EXIF_ORIENTATION = 274
_TRANSPOSING_ORIENTATIONS = (5, 6, 7, 8)
_JPEG_TRAILER = b"\xff\xd9"
_TRAILER_BY_FORMAT = {"JPEG": _JPEG_TRAILER, "MPO": _JPEG_TRAILER, "PNG": b"IEND\xaeB`\x82"}


class ImageHeader(NamedTuple):
    width: int
    height: int
    is_transposed: bool
    """The EXIF orientation swaps the width and the height."""
    format: str
    """Pillow's name for the format of the content, whatever the file's suffix."""
    is_truncated: bool = False

    @property
    def displayed_size(self) -> tuple[int, int]:
        """The width and height after EXIF rotation, which is what annotators saw."""
        return (self.height, self.width) if self.is_transposed else (self.width, self.height)


def _has_trailer(file: BinaryIO, image_format: str) -> bool:
    """Return False if a JPEG or PNG `file` does not end with its format's last marker."""
    trailer = _TRAILER_BY_FORMAT.get(image_format, b"")
    file.seek(-len(trailer), os.SEEK_END)
    return file.read(len(trailer)) == trailer


def _parse_header(file: BinaryIO) -> ImageHeader:
    from PIL import Image

    try:
        with Image.open(file) as image:
            orientation = None
            if image.format != "JPEG" or not image.info.keys().isdisjoint(("exif", "xmp")):
                # The base class reads the header alone; PNG's override would decode the pixels.
                orientation = Image.Image.getexif(image).get(_EXIF_ORIENTATION)
            is_transposed = orientation in _TRANSPOSING_ORIENTATIONS
            header = ImageHeader(*image.size, is_transposed, image.format or "")
            try:
                # A complete image may be followed by padding, so only decoding can decide.
                if not _has_trailer(file, header.format):
                    image.load()
            except (OSError, ValueError, SyntaxError):
                return header._replace(is_truncated=True)
            return header
    except (ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise OSError(str(error)) from None


def read_image_header(path: str) -> ImageHeader | None:
    """Return the header of the image at `path`, or None if it is missing or is not an image."""
    try:
        with open(path, "rb") as file:  # noqa: PTH123 (creating a Path costs as much as the read)
            return _parse_header(file)
    except OSError:
        return None
