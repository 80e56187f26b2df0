"""The one error that blames the user's input, and the usual ways of raising it."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager


class InputError(ValueError):
    """A bad argument or file. The message names the cause and is shown without a traceback."""


@contextmanager
def located(place: str) -> Iterator[None]:
    """Start an InputError's message with where it arose, such as `file:line`."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{place}: {error}") from None


@contextmanager
def file_errors(verb: str, path: object) -> Iterator[None]:
    """A file that cannot be read or written is the user's to mend."""
    try:
        yield
    except OSError as error:
        raise InputError(f"cannot {verb} {path}: {error.strerror}") from None


def choose(
    what: str, text: str, names: Iterable[str], aliases: Mapping[str, str] | None = None
) -> str:
    """The one of `names` that `text` spells, in any letter case or through an alias."""
    names = list(names)
    spellings = {name.lower(): name for name in names} | dict(aliases or {})
    try:
        return spellings[str(text).strip().lower()]
    except KeyError:
        raise InputError(f"unknown {what} {text!r}; choose from {', '.join(names)}") from None
