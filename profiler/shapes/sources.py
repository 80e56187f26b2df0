"""From sources and overrides to the list of distinct problems."""

import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from ckprof.ops import Fused, InputError, Problem
from ckprof.profiler.csvtext import read_text
from ckprof.profiler.shapes.fields import arguments_of
from ckprof.profiler.shapes.formats import Entry, entries_in, keyed_entry

SUITES = ("retinanet", "cross_model", "depthwise", "video3d", "ck_benchmarks")


@dataclass(frozen=True)
class Overrides:
    """What replaces a source's own values. Several types or directions multiply the rows.

    `only_direction` keeps the rows of that direction or of none, and leaves the others out.
    """

    dtypes: tuple[str, ...] = ()
    layout: str | None = None
    batch: int | None = None
    directions: tuple[str, ...] = ()
    only_direction: str | None = None
    default_dtype: str = "bf16"
    fused: Fused | None = None


@dataclass
class ShapeList:
    problems: list[Problem] = field(default_factory=list)
    left_out: int = 0
    defaulted: int = 0


def read_shapes(*sources: str | os.PathLike[str]) -> list[Problem]:
    """The distinct problems of files, `-` or bundled suites, with repeats merged into `count`."""
    return gather(sources, (), Overrides()).problems


def gather(
    sources: Iterable[str | os.PathLike[str]], lines: Sequence[str], overrides: Overrides
) -> ShapeList:
    """`lines` are `--shape` values."""
    shapes = ShapeList()
    merged: dict[Problem, Problem] = {}
    typed = [keyed_entry(line, f"--shape:{n}") for n, line in enumerate(lines, 1)]
    for entries in (*map(_entries_of, sources), typed):
        stated: set[Problem] = set()
        for entry in entries:
            problem = _problem(entry, overrides)
            if entry.restates and problem in stated:
                continue
            stated.add(problem)
            if overrides.only_direction not in (None, problem.direction):
                shapes.left_out += 1
                continue
            directed = entry.cells.get("direction") or overrides.directions
            shapes.defaulted += not (directed or overrides.only_direction)
            for variant in _variants(problem, overrides):
                first = merged.get(variant)
                merged[variant] = (
                    replace(first, count=first.count + variant.count) if first else variant
                )
    if not merged:
        raise InputError(f"all {shapes.left_out} rows are of another direction than this operation")
    shapes.problems = list(merged.values())
    return shapes


def _entries_of(source: str | os.PathLike[str]) -> list[Entry]:
    name = os.fspath(source)
    if name != "-" and not Path(name).is_file() and name.lower() in SUITES:
        source = Path(__file__).parent / "suites" / f"{name.lower()}.csv"
    elif name != "-" and not os.path.lexists(name):
        raise InputError(f"no such file: {name}; the bundled suites are {', '.join(SUITES)}")
    entries = list(entries_in(read_text(source), "stdin" if name == "-" else name))
    if not entries:
        raise InputError(f"{name} has no shapes")
    return entries


def _problem(entry: Entry, overrides: Overrides) -> Problem:
    defaults: dict[str, Any] = {
        "name": Path(entry.place).name.removeprefix("--"),
        "dtype": overrides.default_dtype,
        "direction": overrides.only_direction or "fwd",
    }
    try:
        return Problem(**(defaults | arguments_of(entry.cells)))
    except InputError as error:
        raise InputError(f"{entry.place}: {error}") from None


def _variants(problem: Problem, overrides: Overrides) -> Iterator[Problem]:
    for dtype in overrides.dtypes or [problem.dtype]:
        for direction in overrides.directions or [problem.direction]:
            layout, batch = overrides.layout or problem.layout, overrides.batch or problem.N
            fused = overrides.fused or problem.fused
            yield replace(
                problem, dtype=dtype, direction=direction, layout=layout, N=batch, fused=fused
            )
