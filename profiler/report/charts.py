"""Where the charts' marks lie, in percent of the plot, so that a chart fits any width."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise

from ckprof.profiler.core.row import Result
from ckprof.profiler.report.figures import Figures, Shape

# Ticks are these multiples of the powers of a base. The finest that has room is taken.
_Ladder = tuple[int, Sequence[float]]
_DECIMAL: Sequence[_Ladder] = [
    (10, steps) for steps in ((1, 1.5, 2, 3, 5, 7), (1, 2, 5), (1, 3), (1,))
]
_RATIOS: Sequence[_Ladder] = (
    (10, (1, 1.1, 1.2, 1.3, 1.4, 1.5, 1.75, 2, 2.5, *range(3, 10))),
    (10, (1, 1.5, 2, 3, 5, 7.5)),
    (2, (1,)),
    (10, (1,)),
)
# The least distance between ticks at which their labels fit on a phone.
_ACROSS_PCT, _UP_PCT = 13, 7
# Roofs that end closer than this, across and up, would write their labels over each other.
_LABEL_PCT = 40, 7


class Axis:
    """A logarithmic scale that spans `values`, and at least a factor of `margin` beyond them."""

    def __init__(
        self, values: Sequence[float], ladders: Sequence[_Ladder], margin: float, upright: bool
    ) -> None:
        least, most = min(values), max(values)
        margin = max(margin, (most / least) ** 0.06)
        self._low, self._high, self._upright = least / margin, most * margin, upright
        room = _UP_PCT if upright else _ACROSS_PCT
        choices = [[(v, self.at(v)) for v in self._rungs(*ladder)] for ladder in ladders]
        choices += [choices[-1][::stride] for stride in range(2, len(choices[-1]) + 1)]
        self.ticks = next(
            ticks for ticks in choices if all(abs(a[1] - b[1]) >= room for a, b in pairwise(ticks))
        )

    def at(self, value: float) -> float:
        """From the left or the top."""
        share = math.log(value / self._low) / math.log(self._high / self._low)
        return round(100 * (1 - share if self._upright else share), 2)

    def _rungs(self, base: int, steps: Sequence[float]) -> list[float]:
        first, last = (math.floor(math.log(end, base)) for end in (self._low, self._high))
        values = (step * base**power for power in range(first, last + 1) for step in steps)
        return [value for value in values if self._low <= value <= self._high]


@dataclass
class Roof:
    """The lines of one or more types, and the point that their label ends at."""

    dtypes: list[str]
    lines: list[tuple[tuple[float, float], tuple[float, float]]]
    end: tuple[float, float]


@dataclass(frozen=True)
class Roofline:
    x: Axis
    y: Axis
    dots: list[tuple[Shape, float, float]]
    roofs: list[Roof]


@dataclass(frozen=True)
class Bars:
    """Each bar has its top and its height."""

    y: Axis
    bars: list[tuple[Shape, float, float]]


def roofline(figures: Figures) -> Roofline | None:
    dots = [(shape, _intensity(row), row.tflops) for shape, row in figures.won if row.tflops]
    if not dots:
        return None
    ceilings = list(_ceilings(row for _, row in figures.won))
    points = [dot[1:] for dot in dots] + [point for _, corners in ceilings for point in corners]
    x = Axis([intensity for intensity, _ in points], _DECIMAL, margin=1.45, upright=False)
    y = Axis([rate for _, rate in points], _DECIMAL, margin=1.45, upright=True)
    roofs: list[Roof] = []
    for dtype, corners in ceilings:
        placed = [(x.at(intensity), y.at(rate)) for intensity, rate in corners]
        # One problem gives one point of the roof, which is drawn as a dash.
        if len(set(placed)) == 1:
            placed = [(placed[0][0] + side, placed[0][1]) for side in (-5, 5)]
        roof = next((roof for roof in roofs if _crowded(roof.end, placed[-1])), None)
        if not roof:
            roofs.append(roof := Roof([], [], placed[-1]))
        roof.dtypes.append(dtype)
        roof.lines += pairwise(placed)
    return Roofline(x, y, [(shape, x.at(i), y.at(rate)) for shape, i, rate in dots], roofs)


def speedups(figures: Figures) -> Bars | None:
    if not figures.speedups:
        return None
    y = Axis([1, *(speedup for _, speedup in figures.speedups)], _RATIOS, margin=1.12, upright=True)
    level, ends = y.at(1), ((shape, y.at(speedup)) for shape, speedup in figures.speedups)
    # A bar of no height would not be drawn at all.
    bars = [(shape, min(end, level), round(abs(end - level), 2) or 0.01) for shape, end in ends]
    return Bars(y, bars)


def _intensity(row: Result) -> float:
    return row.problem.flops / row.problem.necessary_bytes


def _ceilings(rows: Iterable[Result]) -> Iterator[tuple[str, list[tuple[float, float]]]]:
    """The file has floors, not ceilings. They give the roof across the problems' own span."""
    points: dict[tuple[str, str], list[tuple[float, float]]] = {}
    for row in rows:
        if row.floor_us:
            point = _intensity(row), row.problem.flops / row.floor_us / 1e6
            points.setdefault((row.device, row.problem.dtype), []).append(point)
    for (_, dtype), known in points.items():
        tflops, tb_s = max(rate for _, rate in known), max(rate / x for x, rate in known)
        intensities = sorted({min(known)[0], tflops / tb_s, max(known)[0]})
        yield dtype, [(x, min(tflops, tb_s * x)) for x in intensities]


def _crowded(one: tuple[float, float], other: tuple[float, float]) -> bool:
    return all(abs(a - b) < room for a, b, room in zip(one, other, _LABEL_PCT, strict=True))
