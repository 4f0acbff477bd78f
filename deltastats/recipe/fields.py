"""Field types and the base class of recipe sections."""

from typing import Annotated

import msgspec
from msgspec import Meta


def describe_key(text: str) -> Meta:
    """Attach `text` to a key, as its comment in a recipe file and its JSON Schema description."""
    return Meta(description=text)


Positive = Annotated[float, Meta(ge=1e-6, le=1e6)]
NonNegative = Annotated[float, Meta(ge=0, le=1e6)]
Signed = Annotated[float, Meta(ge=-1e6, le=1e6)]
Fraction = Annotated[float, Meta(ge=0, le=1)]
Count = Annotated[int, Meta(ge=0, le=10**6)]
Pixels = Annotated[int, Meta(ge=1, le=100_000)]
Size = tuple[Pixels, Pixels]
AtLeastOne = Annotated[float, Meta(ge=1, le=100)]
Numbers = Annotated[tuple[Positive, ...], Meta(min_length=1, max_length=64)]


class Section(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """A TOML table of a recipe. Field names are stored keys, and must not be renamed."""
