"""The figures that the page shows of one run."""

import statistics
from collections import Counter
from dataclasses import dataclass
from functools import cached_property

from ckprof.ops import Problem
from ckprof.profiler.compare.runs import Contest, Run, labels_of
from ckprof.profiler.core.baseline import vendor_of, vendors_of
from ckprof.profiler.core.row import PASSING, Result, waivers_of


@dataclass(frozen=True)
class Shape:
    """`anchor` is the id of its line in the table, which the charts link to."""

    anchor: str
    label: str
    contest: Contest

    @property
    def winner(self) -> Result | None:
        return self.contest.winner

    @property
    def failures(self) -> list[Result]:
        return [row for row in self.contest.rows if row.status not in PASSING]

    @property
    def waived(self) -> list[str]:
        return waivers_of(self.contest.rows)

    @property
    def vendor(self) -> str:
        row = self.contest.ranking[0]
        return vendor_of(row) if row.vendor_us else ""

    @property
    def speedup(self) -> float | None:
        return self.winner.speedup if self.winner else None

    @property
    def slower(self) -> bool:
        """Than the vendor library."""
        return (self.speedup or 1) < 1

    @property
    def faster(self) -> bool:
        return (self.speedup or 1) > 1

    def place(self, row: Result | None) -> str:
        """What a link names: the shape, and which row of its ranking unless that is the first."""
        rank = next((n for n, own in enumerate(self.contest.ranking) if own is row), 0)
        return f"{self.anchor}.{rank}" if rank else self.anchor

    def row_of(self, command: str) -> Result | None:
        return next((row for row in self.contest.ranking if row.command == command), None)

    @property
    def spent_us(self) -> float:
        """In one pass over the source, where the problem occurs `count` times."""
        time_us = self.winner and self.winner.time_us
        return self.contest.problem.count * (time_us or 0)

    @property
    def gain_us(self) -> float | None:
        """What that pass would save if the winner ran at the roofline."""
        if not (self.winner and self.winner.floor_us):
            return None
        return max(0, self.spent_us - self.contest.problem.count * self.winner.floor_us)


@dataclass(frozen=True)
class Family:
    """`margin_pct` is its median lead over the next family, where it wins."""

    name: str
    wins: int
    entered: int
    margin_pct: float | None


class Figures:
    def __init__(self, run: Run, anchor: str) -> None:
        self.run = run
        self.anchor = anchor
        labels = labels_of(contest.problem for contest in run.contests)
        self.shapes = [
            Shape(f"{anchor}-{number}", labels[contest.problem], contest)
            for number, contest in enumerate(run.contests)
        ]
        self.by_problem: dict[Problem, Shape] = {s.contest.problem: s for s in self.shapes}
        self.won = [(shape, shape.winner) for shape in self.shapes if shape.winner]
        self.waived = waivers_of(run.rows)
        self.statuses = Counter(row.status for row in run.rows)
        self.failed = sum(len(shape.failures) for shape in self.shapes)
        self.faster = sum(shape.faster for shape in self.shapes)
        self.slower = sum(shape.slower for shape in self.shapes)
        self.spent_us = sum(shape.spent_us for shape in self.shapes)

    @cached_property
    def vendors(self) -> list[str]:
        """What torch ran as the baseline, which can differ from shape to shape."""
        return vendors_of(self.run.rows)

    @property
    def vendor(self) -> str:
        return self.vendors[0] if len(self.vendors) == 1 else "the baseline"

    @cached_property
    def failures(self) -> list[list[tuple[Shape, Result]]]:
        """A broken instance fails on many shapes. Each list is of one instance and status."""
        groups: dict[tuple[str, str], dict[str, tuple[Shape, Result]]] = {}
        for shape in self.shapes:
            for row in shape.failures:
                group = groups.setdefault((row.instance, row.status), {})
                group.setdefault(shape.anchor, (shape, row))
        return [list(group.values()) for group in groups.values()]

    @cached_property
    def speedups(self) -> list[tuple[Shape, float]]:
        """The least first."""
        pairs = ((shape, row.speedup) for shape, row in self.won if row.speedup)
        return sorted(pairs, key=lambda pair: pair[1])

    @property
    def mean_speedup(self) -> float:
        return statistics.geometric_mean(speedup for _, speedup in self.speedups)

    @property
    def vendor_spent_us(self) -> float | None:
        """None unless it covers the same problems as `spent_us`."""
        times = [row.problem.count * row.vendor_us for _, row in self.won if row.vendor_us]
        return sum(times) if len(times) == len(self.won) else None

    @cached_property
    def gains(self) -> list[Shape]:
        """The most first."""
        shapes = (shape for shape in self.shapes if shape.gain_us)
        return sorted(shapes, key=lambda shape: -(shape.gain_us or 0))

    @cached_property
    def families(self) -> list[Family]:
        """The most wins first."""
        entered = Counter(
            family
            for shape in self.shapes
            for family in dict.fromkeys(row.family for row in shape.contest.rows if row.instance)
        )
        families = []
        for name, count in entered.items():
            wins = [row for _, row in self.won if row.family == name]
            margins = [row.margin_pct for row in wins if row.margin_pct is not None]
            margin_pct = statistics.median(margins) if margins else None
            families.append(Family(name, len(wins), count, margin_pct))
        return sorted(families, key=lambda family: (-family.wins, family.name))
