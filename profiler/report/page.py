"""Fill the page's template. Its styles, scripts and data are all inside the one file."""

import base64
import hashlib
import zlib
from collections.abc import Sequence
from importlib import resources

import jinja2

from ckprof.profiler.compare.runs import Run
from ckprof.profiler.compare.summary import Summary
from ckprof.profiler.report import charts
from ckprof.profiler.report.data import data_of
from ckprof.profiler.report.figures import Figures

_SCRIPTS = ("shapes.js", "filter.js", "ranking.js", "charts.js", "page.js")
# The class is set before the body is parsed, so that what it hides is never laid out.
_START = """"use strict";
document.documentElement.classList.add("scripted");
addEventListener("DOMContentLoaded", () => {
%s
});"""
# Mostly Okabe and Ito's colours, which readers with a colour-vision deficiency can tell apart.
# A CPU's families never meet a GPU's in one chart.
_COLOURS = {
    **dict.fromkeys(("wavelet_fitted", "cpu_im2col"), "#1a80c4"),
    **dict.fromkeys(("wavelet", "cpu_taps"), "#e69f00"),
    **dict.fromkeys(("gemm", "cpu_pointwise"), "#009e73"),
    **dict.fromkeys(("depthwise", "cpu_depthwise"), "#cc79a7"),
    "merged_groups": "#6cc3f0",
    "depthwise_general": "#8b63c7",
    "depthwise_blocked": "#d55e00",
    "depthwise_toeplitz": "#b03060",
    "gemm_large": "#9a9a12",
    "direct": "#a06a45",
}


def page(runs: Sequence[Run], comparison: Summary | None = None, obstacle: str = "") -> str:
    """`obstacle` says why runs that were to be compared are not."""
    shown = [Figures(run, f"run{number}") for number, run in enumerate(runs)]
    script = _START % "\n".join(map(_source, _SCRIPTS))
    environment = jinja2.Environment(
        loader=jinja2.FunctionLoader(_source),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(number=_number, duration=_duration, ratio=_ratio, colour=_colour)
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    return environment.get_template("page.html").render(
        runs=shown,
        charts=charts,
        comparison=comparison,
        obstacle=obstacle,
        data=data_of(shown),
        style=_source("page.css"),
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )


def _source(name: str) -> str:
    return (resources.files(__package__) / name).read_text(encoding="utf-8")


def _colour(family: str) -> str:
    """It depends on the name alone, so it is the same in every report."""
    return _COLOURS.get(family) or f"oklch(0.66 0.17 {zlib.crc32(family.encode()) % 360})"


def _number(value: float | None, form: str = "") -> str:
    """With no `form`, about three digits: a CPU's rates are a millionth of a GPU's."""
    if value is None:
        return ""
    return format(value, form or (",.0f" if value >= 99.95 else "#.3g"))


def _ratio(value: float | None, digits: int = 2) -> str:
    """With more digits where it would read as 1 or 0 without being so."""
    if value is None:
        return ""
    while round(value, digits) in (0, 1) and value not in (0, 1):
        digits += 1
    return f"{value:.{digits}f}"


def _duration(time_us: float) -> str:
    unit, scale = ("s", 1e6) if time_us >= 1e6 else ("ms", 1e3) if time_us >= 1e3 else ("µs", 1)
    return f"{_number(time_us / scale)} {unit}"
