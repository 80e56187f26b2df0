"""A run: the rows of a results file, or of a slice of one, by problem."""

from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Self

from ckprof.instances.library.registry import registered
from ckprof.ops import InputError, Problem
from ckprof.ops.dtypes import dtype_named
from ckprof.ops.errors import choose
from ckprof.ops.layouts import layout_named
from ckprof.ops.signature import direction_named
from ckprof.profiler.core.row import COLUMNS, PASSING, SHAPE_COLUMNS, Result, cells_of, words_of

# A first look has 3 samples, and a final at least this many.
_FULL_SAMPLES = 5
_SPELLINGS = {"dtype": dtype_named, "layout": layout_named, "direction": direction_named}
_MOST_VALUES = 8


def fully_timed(row: Result) -> bool:
    return row.status in PASSING and row.samples >= _FULL_SAMPLES


@dataclass(frozen=True)
class Condition:
    """`COLUMN=VALUE` or `COLUMN!=VALUE`, in any letter case."""

    column: str
    equal: bool
    value: str

    @classmethod
    def parse(cls, text: str) -> Self:
        head, sign, value = text.partition("=")
        if not sign:
            raise InputError(f"a slice is COLUMN=VALUE or COLUMN!=VALUE, not {text!r}")
        column = choose("column", head.removesuffix("!"), COLUMNS)
        return cls(column, not head.endswith("!"), _SPELLINGS.get(column, str.strip)(value))

    def __str__(self) -> str:
        return f"{self.column}{'=' if self.equal else '!='}{self.value}"

    def cell(self, row: Result) -> str:
        if self.column in SHAPE_COLUMNS:
            return str(cells_of(row.problem)[SHAPE_COLUMNS.index(self.column)])
        value = getattr(row, self.column)
        return "" if value is None else f"{value:g}" if type(value) in (bool, float) else str(value)

    def holds(self, row: Result) -> bool:
        wanted = self.value.lower()
        shared = (self.column, wanted) == ("pool", "tile") and _stands_for_tile_too(row)
        return (shared or self.cell(row).lower() == wanted) == self.equal


def _stands_for_tile_too(row: Result) -> bool:
    """A sweep of both pools runs an instance that they share once, and records it as classic."""
    swept = words_of(row.settings).get("pool", "").split(",")
    if row.pool != "classic" or "tile" not in swept:
        return False
    return any(own.name == row.instance for own in registered("tile", row.problem.signature))


@dataclass(frozen=True)
class Contest:
    """One problem's rows."""

    rows: tuple[Result, ...]

    @property
    def problem(self) -> Problem:
        return self.rows[0].problem

    @cached_property
    def ranking(self) -> list[Result]:
        """The winner, the other passing rows by time, and then those that failed."""
        return sorted(
            self.rows, key=lambda row: (row.status not in PASSING, not row.best, row.time_us or 0)
        )

    @property
    def solved(self) -> bool:
        return self.ranking[0].status in PASSING

    @property
    def winner(self) -> Result | None:
        """The row marked best or, in a slice that left it out, the fastest."""
        first = self.ranking[0]
        return first if self.solved and first.time_us else None

    @property
    def why_unsolved(self) -> str:
        if not self.rows[0].instance:
            return ": ".join(filter(None, (self.rows[0].status, self.rows[0].reason)))
        statuses = Counter(row.status for row in self.rows)
        return ", ".join(f"{count} {status}" for status, count in statuses.items())


class Run:
    """`title` names it in messages: a file, a slice, or both."""

    def __init__(self, title: str, rows: Iterable[Result]) -> None:
        self.title = title
        grouped: dict[Problem, dict[tuple[str, int | None], Result]] = {}
        for row in rows:
            known = grouped.setdefault(row.problem, {})
            if known.setdefault((row.instance, row.split_k), row) != row:
                raise InputError(
                    f"{title} has two different rows for {row.instance or 'no instance'} on"
                    f" {row.problem.name}; keep each run in a file of its own, or compare"
                    " slices such as --old label=A --new label=B"
                )
        if not grouped:
            raise InputError(f"{title} has no rows of results")
        self.contests = [Contest(tuple(known.values())) for known in grouped.values()]

    @property
    def rows(self) -> list[Result]:
        return [row for contest in self.contests for row in contest.rows]

    def values(self, column: str) -> list[str]:
        """The distinct values of a text column, without the empty one."""
        return list(filter(None, dict.fromkeys(getattr(row, column) for row in self.rows)))


def gathered(runs: Sequence[Run]) -> list[Run]:
    """Parts of one sweep, such as its directions, become one run."""
    problems = [contest.problem for run in runs for contest in run.contests]
    devices = {device for run in runs for device in run.values("device")}
    if len(runs) == 1 or len(devices) > 1 or len(set(problems)) < len(problems):
        return list(runs)
    return [Run(", ".join(run.title for run in runs), (row for run in runs for row in run.rows))]


def sliced(source: str, rows: Sequence[Result], conditions: Sequence[Condition]) -> list[Result]:
    """The rows that meet every condition."""
    for condition in conditions:
        kept = list(filter(condition.holds, rows))
        if rows and not kept:
            values = [repr(value) for value in dict.fromkeys(map(condition.cell, rows))]
            raise InputError(
                f"no row of {source} is left by {condition}; {condition.column} is"
                f" {', '.join(values[:_MOST_VALUES])}{', ...' * (len(values) > _MOST_VALUES)}"
            )
        rows = kept
    return list(rows)


def varied_columns(old: Sequence[Condition], new: Sequence[Condition]) -> set[str]:
    """The columns that each slice fixes, such as the type in `dtype=fp16` against `dtype=bf16`."""
    return {c.column for c in old if c.equal} & {c.column for c in new if c.equal}


def identity(problem: Problem, varied: Collection[str]) -> tuple[object, ...]:
    """What two problems share if they are to be compared."""
    cells = zip(SHAPE_COLUMNS, cells_of(problem), strict=True)
    return tuple(cell for name, cell in cells if name not in ("name", "count", *varied))


def labels_of(problems: Iterable[Problem]) -> dict[Problem, str]:
    """Each problem's name, and as much more as tells it from the others of that name."""
    namesakes: dict[str, list[Problem]] = {}
    for problem in dict.fromkeys(problems):
        namesakes.setdefault(problem.name, []).append(problem)
    labels = {}
    for name, group in namesakes.items():
        traits = [
            f"{p.direction} {p.dtype} {p.layout} {p.fused or ''} {p.shape_text}".split()
            for p in group
        ]
        shared = set(traits[0]).intersection(*traits) if name else set()
        for problem, words in zip(group, traits, strict=True):
            labels[problem] = " ".join([name, *(w for w in words if w not in shared)]).strip()
    return labels
