"""InputError, and helpers that build its messages."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager


class InputError(ValueError):
    """An invalid input file or option. The message names the file, the cause and the remedy."""


@contextmanager
def prefix_errors(name: object) -> Iterator[None]:
    """Re-raise an InputError or OSError from the block as an InputError prefixed with `name`."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{name}: {error}") from None
    except OSError as error:
        raise InputError(f"{name}: {error.strerror or error}") from None


def format_suggestion(word: str, candidates: Iterable[str]) -> str:
    """Return "; did you mean X?" for the candidate closest to `word`, or "" if there is none."""
    from difflib import get_close_matches

    matches = get_close_matches(word, list(candidates), n=1, cutoff=0)
    return f"; did you mean {matches[0]}?" if matches else ""
