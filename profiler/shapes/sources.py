"""From sources and overrides to the list of distinct problems."""

import copy
import itertools
import os
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from ckprof.ops import Fused, InputError, Problem
from ckprof.profiler.shapes import limits
from ckprof.profiler.shapes.entries import SEARCH, Entry, Reading, Remarks, Replaced, Shape
from ckprof.profiler.shapes.fields import REQUIRED
from ckprof.profiler.shapes.formats import entries_in, entries_of_option

SUITES = (
    "retinanet",
    "cross_model",
    "depthwise",
    "video3d",
    "ck_benchmarks",
    "generative",
    "audio",
    "wide_depthwise",
)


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
    remarks: Remarks = field(default_factory=Remarks)


@dataclass(slots=True)
class _Tally:
    """The rows of one source that state one shape."""

    first: Entry
    rows: int = 0
    count: int = 0


def read_shapes(*sources: str | os.PathLike[str]) -> list[Problem]:
    """The distinct problems of files, `-` or bundled suites, with repeats merged into `count`."""
    return gather(sources, (), Overrides()).problems


def gather(
    sources: Iterable[str | os.PathLike[str]],
    lines: Sequence[str],
    overrides: Overrides,
    given: Iterable[Problem] = (),
) -> ShapeList:
    """`lines` are `--shape` values, and `given` come from Python."""
    shapes = ShapeList()
    counts: Counter[Problem] = Counter()
    entries = (Entry("problem", number, Shape((p,))) for number, p in enumerate(given, 1))
    read = _tallies(sources, lines, overrides, shapes.remarks)
    for tally in itertools.chain(read, _tallied(entries, shapes.remarks)):
        shape = tally.first.shape
        shapes.remarks.ignored.update(dict.fromkeys(shape.ignored))
        for lack in shape.lacking:
            shapes.remarks.lacking[lack] += tally.rows
        kept = [
            problem
            for problem in shape.problems
            if not shape.directed or overrides.only_direction in (None, problem.direction)
        ]
        shapes.left_out += tally.rows * (len(shape.problems) - len(kept))
        if not (shape.directed or overrides.directions or overrides.only_direction):
            shapes.defaulted += tally.rows
        # `--direction fwd` on a command of three directions gives one call, not three.
        for variant in dict.fromkeys(_variants(kept, tally.first, overrides)):
            counts[variant] += tally.count
        _check_number(len(counts))
    if shapes.left_out and not counts:
        raise InputError(f"all {shapes.left_out} rows are of another direction than this operation")
    shapes.problems = [_labelled(problem, count=count) for problem, count in counts.items()]
    return shapes


def _tallies(
    sources: Iterable[str | os.PathLike[str]],
    lines: Sequence[str],
    overrides: Overrides,
    remarks: Remarks,
) -> Iterator[_Tally]:
    def reading() -> Reading:
        return Reading(remarks, Replaced(bool(overrides.dtypes), bool(overrides.layout)))

    for path, source in map(_located, sources):
        if not (tallies := _tallied(entries_in(path, source, reading()), remarks)):
            raise InputError(
                f"{source} has no convolution: no rows under a header with the columns"
                f" {', '.join(REQUIRED)}, and none of MIOpenDriver, ckProfiler, benchdnn, cuDNN"
                " or torch"
            )
        yield from _with_a_problem(tallies, source)
    for number, line in enumerate(lines, 1):
        tallies = _tallied(entries_of_option(line, number, reading()), remarks)
        yield from _with_a_problem(tallies, f"--shape:{number}")


def _with_a_problem(tallies: list[_Tally], source: str) -> list[_Tally]:
    if any(tally.first.shape.problems for tally in tallies):
        return tallies
    lacks = list(dict.fromkeys(lack for tally in tallies for lack in tally.first.shape.lacking))
    raise InputError(
        f"{source}: ckprof lacks what each convolution needs: {', '.join(lacks[:10])}"
        f"{advice_on(lacks)}"
    )


def advice_on(lacks: Collection[str]) -> str:
    kinds = {"the type": "--dtype", "the layout": "--layout"}
    options = [kinds[kind] for kind in kinds if any(lack.startswith(kind) for lack in lacks)]
    return f"; pass {' and '.join(options)} to replace them" if options else ""


def _located(source: str | os.PathLike[str]) -> tuple[str, str]:
    """The path to open, and what messages call it."""
    name = os.fspath(source)
    if name == "-":
        return name, "stdin"
    if name.lower() in SUITES and not Path(name).is_file():
        return str(Path(__file__).parent / "suites" / f"{name.lower()}.csv"), name
    if not os.path.lexists(name):
        raise InputError(f"no such file: {name}; the bundled suites are {', '.join(SUITES)}")
    return name, name


def _tallied(entries: Iterable[Entry], remarks: Remarks) -> list[_Tally]:
    """Searches stand in for calls only in a log that has no call at all."""
    calls: dict[Shape, _Tally] = {}
    searches: dict[Shape, _Tally] = {}
    searched = 0
    for entry in entries:
        tallies = searches if entry.search else calls
        searched += entry.search
        if (tally := tallies.get(entry.shape)) is None:
            tally = tallies[entry.shape] = _Tally(entry)
            _check_number(len(tallies), f"{entry.source}:{entry.line}: ")
        elif entry.restates or entry.search:
            continue
        tally.rows += entry.repeats
        if entry.shape.problems:
            tally.count += entry.shape.problems[0].count * (1 if entry.search else entry.repeats)
    if calls and searched:
        remarks.skipped[SEARCH] += searched
    return list((calls or searches).values())


def _check_number(problems: int, place: str = "") -> None:
    if problems > limits.PROBLEMS:
        raise InputError(
            f"{place}there are more distinct problems than the limit of {limits.PROBLEMS:,}"
        )


def _variants(kept: Iterable[Problem], entry: Entry, overrides: Overrides) -> Iterator[Problem]:
    for problem in kept:
        name = entry.name or problem.name or f"{_file_name(entry.source)}:{entry.line}"
        own_dtype = problem.dtype if entry.shape.typed else overrides.default_dtype
        for dtype in overrides.dtypes or [own_dtype]:
            for direction in overrides.directions or [overrides.only_direction]:
                wanted: dict[str, Any] = {"dtype": dtype, "direction": direction}
                wanted.update(layout=overrides.layout, N=overrides.batch, fused=overrides.fused)
                changes = {k: v for k, v in wanted.items() if v and v != getattr(problem, k)}
                if changes.get("direction", "fwd") != "fwd" and str(problem.fused) == "bias":
                    # A layer's bias has no part in its gradients.
                    changes.setdefault("fused", None)
                yield _labelled(replace(problem, **changes) if changes else problem, name=name)


def _file_name(source: str) -> str:
    """It need not be UTF-8, but the CSV that it is written to is."""
    return os.fsencode(source).rpartition(b"/")[2].decode(errors="replace").removeprefix("--")


def _labelled(problem: Problem, **labels: object) -> Problem:
    """With another name or count. `replace` would check the sizes again, at ten times the cost."""
    twin = copy.copy(problem)
    vars(twin).update(labels)
    return twin
