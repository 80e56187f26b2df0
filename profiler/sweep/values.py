"""Readers of an option's value. Each takes the command line's text or a Python value.

A reader is called with the option's flag, for its message, and accepts its own result.
"""

import os
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ckprof.instances import Instance
from ckprof.ops import Fused, InputError
from ckprof.ops.dtypes import dtype_named
from ckprof.ops.errors import choose
from ckprof.ops.layouts import layout_named
from ckprof.ops.signature import DIRECTIONS, direction_named
from ckprof.profiler.core.settings import CHECKS

Reader = Callable[[str, Any], Any]


def each(values: object) -> list[Any]:
    """A list, from several values, one value or None."""
    if isinstance(values, Iterable) and not isinstance(values, str | bytes):
        return list(values)
    return [] if values is None else [values]


def _words(values: object) -> list[str]:
    """The items of a comma list or a Python list. torch.float16 gives `float16`."""
    return [word.removeprefix("torch.") for value in each(values) for word in str(value).split(",")]


def repeated(read: Reader) -> Reader:
    return lambda flag, values: tuple(read(flag, value) for value in each(values))


def switch(flag: str, value: object) -> bool:
    return bool(value)


def text(flag: str, value: object) -> str:
    return value.name if isinstance(value, Instance) else str(value)


@dataclass(frozen=True)
class OneOf:
    names: tuple[str, ...]

    def __call__(self, flag: str, value: object) -> str:
        if (name := str(value).lower()) not in self.names:
            raise InputError(f"{flag}: {value!r} is not one of {', '.join(self.names)}")
        return name


@dataclass(frozen=True)
class Whole:
    least: int
    most: int | None = None

    def __call__(self, flag: str, value: object) -> int:
        try:
            # `int` alone would take 2.5 and True.
            number = int(str(value))
        except ValueError:
            raise InputError(f"{flag}: {value!r} is not a whole number") from None
        if number < self.least or (self.most is not None and number > self.most):
            end = "and up" if self.most is None else f"to {self.most}"
            raise InputError(f"{flag}: {number} is not in the range {self.least} {end}")
        return number


def seconds(flag: str, value: Any) -> float:
    try:
        if (number := float(str(value))) > 0:
            return number
    except ValueError:
        pass
    raise InputError(f"{flag} must be a positive number of seconds, not {value}")


def file(flag: str, value: object) -> Path:
    path = str(value)
    # Unlike Path's methods, these raise no error for a name that is too long or out of reach.
    if not os.path.exists(path):  # noqa: PTH110
        raise InputError(f"{flag}: the file {path!r} does not exist")
    if os.path.isdir(path):  # noqa: PTH112
        raise InputError(f"{flag}: {path!r} is a directory")
    if not os.access(path, os.R_OK):
        raise InputError(f"{flag}: the file {path!r} is not readable")
    return Path(path).resolve()


def dtypes(flag: str, values: object) -> tuple[str, ...]:
    return tuple(dict.fromkeys(map(dtype_named, _words(values))))


def directions(flag: str, values: object) -> tuple[str, ...]:
    words = _words(values)
    if [word.lower() for word in words] == ["all"]:
        return DIRECTIONS
    return tuple(dict.fromkeys(map(direction_named, words)))


def layout(flag: str, value: object) -> str:
    return layout_named(str(value))


def fused(flag: str, value: object) -> Fused:
    return value if isinstance(value, Fused) else Fused.parse(str(value))


def checks(flag: str, values: object) -> tuple[str, ...]:
    named = {choose("check", word, CHECKS) for word in _words(values)}
    return tuple(check for check in CHECKS if check in named)


def device(flag: str, value: object) -> str:
    name = str(value)
    if not re.fullmatch(r"auto|cpu|interpreter|cuda(:(0|[1-9][0-9]{0,3}))?", name.lower()):
        raise InputError(
            f"unknown device {name!r}; choose from auto, cuda, cuda:N, cpu, interpreter"
        )
    return name.lower()


def gpus(flag: str, values: object) -> tuple[int, ...] | str:
    """GPU numbers, or `all`."""
    given = ",".join(_words(values))
    if given.strip().lower() == "all":
        return "all"
    words = [word.strip().lower().removeprefix("cuda:") for word in _words(values)]
    if not all(re.fullmatch(r"[0-9]{1,4}", word) for word in words):
        raise InputError(f"{flag} takes GPU numbers, such as 0,1, or all; not {given!r}")
    numbers = tuple(map(int, words))
    if len(set(numbers)) < len(numbers):
        raise InputError(f"{flag} {given} names a GPU twice, and two workers cannot share one")
    return numbers


def split_k(flag: str, value: object) -> int | str:
    word = str(value).strip().lower()
    if word in ("auto", "all"):
        return word
    if not re.fullmatch(r"0*[1-9][0-9]{0,5}", word):
        raise InputError(f"{flag} takes a factor from 1 to 999999, auto or all; not {value!r}")
    return int(word)
