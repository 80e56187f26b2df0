"""The valid instances that lie a step away from a built-in one, for tuning.

The steps follow from the knobs' declarations, and the family's own rules say which are valid.
A module `hints` beside the algorithm's may add `fitting_changes` that suit a problem's sizes, and
an `estimate_us`.
"""

import functools
import itertools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import Field, fields, replace
from importlib import import_module
from importlib.util import find_spec
from typing import Any

from ckprof.instances.core.algorithm import Algorithm
from ckprof.instances.core.target import Target
from ckprof.instances.library.builder import BuiltInstance
from ckprof.instances.library.families import FAMILIES
from ckprof.ops import InputError, Problem

Changes = Mapping[str, Any]

# The most ways to make up for a step that breaks a rule.
_REPAIRS = 2
# How far a number may go to make up for it, in places among its choices.
_REACH = 4
# The values of a filling knob to offer a problem, which may need some of the room itself.
_DEPTHS = 3
# Stores of 8 bytes are the threads' and not TMA's, which may be quicker. Narrower ones are not.
_LEAST = {"store_bytes": 8}


def neighbours(instance: BuiltInstance, problem: Problem, target: Target) -> list[BuiltInstance]:
    """Each accepts the problem, and chooses its own split factor."""
    start = instance.algorithm
    known: dict[frozenset[Any], BuiltInstance | None] = {}

    def valid(changes: Changes) -> BuiltInstance | None:
        if (key := frozenset(changes.items())) not in known:
            built = itertools.islice(_deepest(instance, changes), _DEPTHS)
            known[key] = next((one for one in built if _accepts(one, problem, target)), None)
        return known[key]

    hint = _hint(start.family, "fitting_changes")
    fitting = hint(start, problem, target) if hint else ()
    found: list[BuiltInstance | None] = []
    for changes in (*_steps(start), *fitting):
        if direct := valid(changes):
            found.append(direct)
        elif changes.keys() != {start.fills}:
            repaired = (valid({**changes, **more}) for more in _repairs(start, changes))
            found += itertools.islice(filter(None, repaired), _REPAIRS)
    return [other for other in dict.fromkeys(found) if other and other.algorithm != start]


def estimate_us(
    algorithm: Algorithm, problem: Problem, target: Target, split_k: int
) -> float | None:
    """Tuning tries the most promising first. Only the ratios within a family count."""
    hint = _hint(algorithm.family, "estimate_us")
    return hint(algorithm, problem, target, split_k) if hint else None


# Neighbours share most of their neighbours.
@functools.lru_cache(maxsize=8192)
def _accepts(instance: BuiltInstance, problem: Problem, target: Target) -> bool:
    return not instance.why_not(problem, target)


@functools.cache
def _hint(family: str, name: str) -> Callable[..., Any] | None:
    module = f"{FAMILIES[family].__module__.rpartition('.')[0]}.hints"
    return getattr(import_module(module), name, None) if find_spec(module) else None


def _deepest(instance: BuiltInstance, changes: Changes) -> Iterator[BuiltInstance]:
    """With the changes, and the knob that the family `fills` at each value that fits, downwards."""
    start, tries = instance.algorithm, [changes]
    if start.fills and start.fills not in changes:
        choices = start.__dataclass_fields__[start.fills].metadata["choices"]
        tries = [{**changes, start.fills: value} for value in sorted(choices, reverse=True)]
    for own in tries:
        try:
            yield BuiltInstance(instance.signature, replace(start, **own))
        except InputError as error:
            # A refusal names its knob first. If that is another, a lower value will not help.
            if not str(error).startswith(f"{start.family}: {start.fills} "):
                return


def _steps(algorithm: Algorithm) -> Iterator[Changes]:
    for spec in _knobs(algorithm):
        for value in _near(spec, getattr(algorithm, spec.name)):
            yield {spec.name: value}


def _repairs(algorithm: Algorithm, changes: Changes) -> Iterator[Changes]:
    """Changes to one more knob, or to another of the same knob's sizes, the smallest first."""
    numbered = []
    for spec in _knobs(algorithm):
        value = changes.get(spec.name, now := getattr(algorithm, spec.name))
        if isinstance(value, tuple):
            # The sizes that the step changed stay as it made them.
            free = [axis for axis, size in enumerate(value) if size == now[axis]]
            numbered += [(2, spec.name, sizes) for sizes in _scaled(value, free)]
        elif spec.name not in changes and spec.name != algorithm.fills:
            others = _others(spec, value)[:_REACH]
            numbered += [(place, spec.name, other) for place, other in enumerate(others)]
    return ({name: value} for _, name, value in sorted(numbered, key=lambda item: item[0]))


def _knobs(algorithm: Algorithm) -> list[Field[Any]]:
    """Wide offsets are never quicker, so narrow ones stay."""
    narrow = algorithm.offset_bits == 32
    return [spec for spec in fields(algorithm) if not (narrow and spec.name == "index_bits")]


def _others(spec: Field[Any], value: Any) -> list[Any]:
    """The other values of a knob that is no tuple, the nearest first."""
    if isinstance(value, bool):
        return [not value]
    choices = spec.metadata.get("choices", ())
    if not isinstance(value, int):
        return [other for other in choices if other != value]
    others = {*(choices or (value // 2 or 1, 2 * value or 1))} - {value}
    useful = (n for n in others if n >= _LEAST.get(spec.name, 0))
    return sorted(useful, key=lambda n: (abs(n - value), n))


def _near(spec: Field[Any], value: Any) -> list[Any]:
    if isinstance(value, tuple):
        axes = list(range(len(value)))
        pairs = (_scaled(one, axes[a + 1 :]) for a in axes for one in _scaled(value, [a]))
        return [*_scaled(value, axes), *itertools.chain.from_iterable(pairs)]
    others = _others(spec, value)
    if type(value) is not int:
        return others
    # The next choice on each side, and those nearest to a half and to twice as much.
    below, above = ([n for n in others if (n > value) == up] for up in (False, True))
    far = (min(others, key=lambda n: abs(n - goal), default=value) for goal in _far(value))
    return list(dict.fromkeys([*below[:1], *above[:1], *far]))


def _far(value: int) -> tuple[float, ...]:
    """From the least value, which often turns a feature off, the steps are longer."""
    return (value / 2, 2 * value) if value > 1 else (3, 4)


def _scaled(sizes: tuple[int, ...], axes: list[int]) -> list[tuple[int, ...]]:
    """With one of these axes doubled or halved."""
    return [
        (*sizes[:axis], size, *sizes[axis + 1 :])
        for axis in axes
        for size in (2 * sizes[axis], sizes[axis] // 2)
        if size
    ]
