"""A user's kernel with parameters: one instance for each combination of their values."""

import random
from collections.abc import Callable, Iterator, Mapping, Sequence, Set
from math import prod
from typing import Any

from ckprof.instances.core.contract import Instance
from ckprof.ops import InputError

# A space with more combinations than this is searched, and not listed in full.
MOST_LISTED = 32
_MOST_VALUES = 1024
# The most combinations that are asked whether they take a problem.
_MOST_DRAWN = 4096

# For each parameter, the place of its value in the list.
Places = tuple[int, ...]


class Space:
    """`make` takes a combination's name and its values. The name is `mine-TILE=64-WARPS=4`."""

    def __init__(
        self,
        name: str,
        family: str,
        values: Mapping[str, Sequence[Any]],
        make: Callable[[str, dict[str, Any]], Instance],
    ) -> None:
        if not isinstance(values, Mapping) or not values:
            raise InputError(f'{name}: space must be a dictionary, such as {{"TILE": [32, 64]}}')
        self.name, self.family, self._make = name, family, make
        self._values = {key: _listed(name, key, choices) for key, choices in values.items()}
        self._words = [_words(name, key, choices) for key, choices in self._values.items()]
        self.size = prod(map(len, self._words))

    def name_at(self, places: Places) -> str:
        return self.name + "".join(map(list.__getitem__, self._words, places))

    def values_at(self, places: Places) -> dict[str, Any]:
        pairs = zip(self._values.items(), places, strict=True)
        return {key: choices[place] for (key, choices), place in pairs}

    def at(self, places: Places) -> Instance:
        return self._make(self.name_at(places), self.values_at(places))

    def places_of(self, name: str) -> Places | None:
        """The combination that has this name, if one does."""
        if not name.startswith(self.name):
            return None
        rest, places = name.removeprefix(self.name), []
        for words in self._words:
            if not (found := [word for word in words if f"{rest}-".startswith(f"{word}-")]):
                return None
            places.append(words.index(word := max(found, key=len)))
            rest = rest.removeprefix(word)
        return None if rest else tuple(places)

    def drawn(self) -> Iterator[Places]:
        """A small space in order. A large one's first values, then the same scatter every time."""
        numbers: Sequence[int] = range(self.size)
        draw = random.Random(0)
        if self.size > _MOST_DRAWN:
            numbers = [0, *(draw.randrange(self.size) for _ in range(_MOST_DRAWN))]
        elif self.size > MOST_LISTED:
            numbers = [0, *draw.sample(numbers, self.size)]
        for number in dict.fromkeys(numbers):
            places = []
            for words in reversed(self._words):
                number, place = divmod(number, len(words))
                places.append(place)
            yield tuple(reversed(places))

    def around(self, places: Places) -> Iterator[Places]:
        """One parameter's value moved along its list by 1, 2, 4, ... places."""
        for axis, (place, words) in enumerate(zip(places, self._words, strict=True)):
            moves = (
                sign * 2**power for power in range(len(words).bit_length()) for sign in (1, -1)
            )
            # A short list may have no order, so all of it is near.
            others = range(len(words)) if len(words) <= 8 else (place + move for move in moves)
            for other in others:
                if other != place and 0 <= other < len(words):
                    yield (*places[:axis], other, *places[axis + 1 :])


def _listed(name: str, key: object, choices: Any) -> list[Any]:
    if not isinstance(key, str) or not key.isidentifier():
        raise InputError(f"{name}: a parameter is passed as a keyword, so it cannot be {key!r}")
    if isinstance(choices, str | bytes | Set | Mapping) or not hasattr(choices, "__len__"):
        raise InputError(f"{name}: the values of {key} must be a list, not {choices!r}")
    if not 1 <= len(choices) <= _MOST_VALUES:
        raise InputError(f"{name}: {key} must have 1 to {_MOST_VALUES} values, not {len(choices)}")
    return choices.tolist() if hasattr(choices, "tolist") else list(choices)


def _words(name: str, key: str, choices: Sequence[Any]) -> list[str]:
    texts = list(map(_text, choices))
    for text in texts:
        if not text.isprintable() or text != text.strip() or " at 0x" in text:
            raise InputError(f"{name}: {text!r}, a value of {key}, cannot be part of a name")
        if texts.count(text) > 1:
            raise InputError(f"{name}: two values of {key} are both written {text}")
    return [f"-{key}={text}" for text in texts]


def _text(value: Any) -> str:
    if isinstance(value, tuple | list):
        return "x".join(map(_text, value))
    return getattr(value, "__name__", None) or str(value)
