"""The page's charts, as SVG. Each mark links to its shape. Users' text is left to the page."""

import io
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import matplotlib
from matplotlib import ticker
from matplotlib.axes import Axes
from matplotlib.collections import PolyCollection
from matplotlib.figure import Figure

from ckprof.profiler.report.figures import Figures
from ckprof.profiler.results.row import Result

_INK, _GRID = "#57606a", "#e6e9ed"
_STYLE: dict[Any, Any] = {
    "svg.fonttype": "none",
    "svg.hashsalt": "ckprof",
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.axisbelow": True,
    "grid.color": _GRID,
    **dict.fromkeys(
        ("text.color", "axes.edgecolor", "axes.labelcolor", "xtick.color", "ytick.color"), _INK
    ),
}


def charts(figures: Figures, colours: Mapping[str, str]) -> dict[str, str]:
    """Those that the run has the figures for. A user's matplotlibrc has no say."""
    drawn = {}
    with matplotlib.rc_context({**matplotlib.rcParamsDefault, **_STYLE}):
        for name, draw in (("roofline", _roofline), ("speedups", _speedups)):
            figure = Figure(figsize=(6, 3.4), layout="constrained")
            if draw(figure.subplots(), figures, colours):
                text = io.StringIO()
                unsigned = dict.fromkeys(("Creator", "Date", "Format", "Type"))
                figure.savefig(text, format="svg", metadata=unsigned)
                drawn[name] = "<svg" + text.getvalue().partition("<svg")[2]
    return drawn


def _intensity(row: Result) -> float:
    return row.problem.flops / row.problem.necessary_bytes


def _roofline(axes: Axes, figures: Figures, colours: Mapping[str, str]) -> bool:
    rated = [(shape, row) for shape, row in figures.won if row.tflops]
    if not rated:
        return False
    rows = [row for _, row in rated]
    axes.set(xscale="log", yscale="log", xlabel="FLOP per byte", ylabel="TFLOP/s")
    marks = axes.scatter(
        [_intensity(row) for row in rows],
        [row.tflops or 0 for row in rows],
        s=34 if len(rows) < 200 else 12,
        c=[colours[row.family] for row in rows],
        edgecolors="white",
        linewidths=0.4,
        zorder=3,
    )
    marks.set_urls([f"#{shape.anchor}" for shape, _ in rated])
    for dtype, intensities, rates in _roofs(rows):
        axes.plot(intensities, rates, color=_INK, linewidth=1.2, marker="_" * (len(rates) == 1))
        end = intensities[-1], rates[-1]
        axes.annotate(f"{dtype} roof", end, (0, 4), textcoords="offset points", ha="right")
    axes.margins(0.05, 0.1)
    for axis in (axes.xaxis, axes.yaxis):
        low, high = axis.get_view_interval()
        steps = (1,) if high / low > 300 else (1, 2, 5) if high / low > 5 else range(1, 10)
        axis.set_major_locator(ticker.LogLocator(subs=steps))
        axis.set_major_formatter("{x:,g}")
        axis.set_minor_locator(ticker.NullLocator())
    axes.grid()
    return True


def _roofs(rows: Sequence[Result]) -> Iterator[tuple[str, list[float], list[float]]]:
    """The file has floors, not ceilings. They give the roof across the problems' own span."""
    points: dict[tuple[str, str], list[tuple[float, float]]] = {}
    for row in rows:
        if row.floor_us:
            point = _intensity(row), row.problem.flops / row.floor_us / 1e6
            points.setdefault((row.device, row.problem.dtype), []).append(point)
    for (_, dtype), known in points.items():
        tflops, tb_s = max(rate for _, rate in known), max(rate / x for x, rate in known)
        intensities = sorted({min(known)[0], tflops / tb_s, max(known)[0]})
        yield dtype, intensities, [min(tflops, tb_s * x) for x in intensities]


def _speedups(axes: Axes, figures: Figures, colours: Mapping[str, str]) -> bool:
    ranked = figures.speedups
    if not ranked:
        return False
    width = 0.8 if len(ranked) < 150 else 1
    bars = PolyCollection(
        [[(x, 1), (x, y), (x + width, y), (x + width, 1)] for x, (_, y) in enumerate(ranked)],
        facecolors=[colours[shape.contest.ranking[0].family] for shape, _ in ranked],
        linewidths=0,
    )
    bars.set_urls([f"#{shape.anchor}" for shape, _ in ranked])
    axes.add_collection(bars)
    axes.axhline(1, color=_INK, linewidth=1)
    low, high = min(ranked[0][1], 1) / 1.12, max(ranked[-1][1], 1) * 1.12
    spare = max(0.5, (12 - len(ranked)) / 2)
    axes.set(yscale="log", ylim=(low, high), xlim=(-spare, len(ranked) + spare), xticks=[])
    axes.set(xlabel="shapes, from the least speed-up to the most", ylabel="speed-up")
    if high / low > 3:
        # Without the half steps, a scale that stops short of 0.5 has no tick under 1.
        steps = (1, 1.5) if high / low < 32 else (1,)
        axes.yaxis.set_major_locator(ticker.LogLocator(base=2, subs=steps, numticks=12))
    else:
        axes.yaxis.set_major_locator(ticker.MultipleLocator(0.1 if high / low < 2 else 0.25))
    axes.yaxis.set_major_formatter("{x:g}\N{MULTIPLICATION SIGN}")
    axes.yaxis.set_minor_locator(ticker.NullLocator())
    axes.grid(axis="y")
    return True
