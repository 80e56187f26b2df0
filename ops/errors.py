"""The one error that blames the user's input, and the name look-up that raises it most."""

from collections.abc import Iterable, Mapping


class InputError(ValueError):
    """A bad argument or file. The message names the cause and is shown without a traceback."""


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
