"""Fill the page's template. Its styles, script and data are all inside the one file."""

import base64
import hashlib
import itertools
from collections.abc import Sequence
from importlib import resources

import jinja2

from ckprof.profiler.compare.runs import Run, fully_timed
from ckprof.profiler.compare.summary import Summary
from ckprof.profiler.report.charts import charts
from ckprof.profiler.report.figures import Figures

# Okabe and Ito's colours, which readers with a colour-vision deficiency can tell apart, then more.
_COLOURS = (
    *("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00"),
    *("#6f4c9b", "#8c8c00", "#7f5539", "#555555"),
)


def page(runs: Sequence[Run], comparison: Summary | None = None, obstacle: str = "") -> str:
    """`obstacle` says why runs that were to be compared are not."""
    shown = [Figures(run, f"run{number}") for number, run in enumerate(runs)]
    families = dict.fromkeys(family.name for run in shown[::-1] for family in run.families)
    colours = dict(zip(families, itertools.cycle(_COLOURS)))
    files = resources.files(__package__)
    template, style, script = (
        (files / f"page.{suffix}").read_text(encoding="utf-8") for suffix in ("html", "css", "js")
    )
    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters.update(number=_number, duration=_duration)
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    return environment.from_string(template).render(
        runs=shown,
        charts=[charts(run, colours) for run in shown],
        colours=colours,
        comparison=comparison,
        obstacle=obstacle,
        rankings=_rankings(shown),
        style=style,
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )


def _number(value: float | None, form: str = "") -> str:
    """With no `form`, about three digits: a CPU's rates are a millionth of a GPU's."""
    if value is None:
        return ""
    return format(value, form or (",.0f" if value >= 99.95 else "#.3g"))


def _duration(time_us: float) -> str:
    unit, scale = ("s", 1e6) if time_us >= 1e6 else ("ms", 1e3) if time_us >= 1e3 else ("µs", 1)
    return f"{_number(time_us / scale)} {unit}"


def _rankings(runs: Sequence[Figures]) -> dict[str, object]:
    """The rows, which the script lays out when a shape is opened. Each text is stored once."""
    texts: dict[str, int] = {}

    def index(text: str) -> int:
        return texts.setdefault(text, len(texts))

    shapes = {}
    for shape in (shape for run in runs for shape in run.shapes):
        lines = []
        for row in shape.contest.ranking:
            # A problem's commands differ in little but the instance.
            command = row.command.partition(row.instance) if row.instance else (row.command,)
            first_look = "first look" if row.time_us and not fully_timed(row) else ""
            split = f"split-K {row.split_k}" if (row.split_k or 1) > 1 else ""
            notes = (split, first_look, "throttled" if row.throttled else "", row.reason)
            lines.append(
                [
                    *map(index, (row.instance, row.status, "; ".join(filter(None, notes)))),
                    list(map(index, command)),
                    *(row.time_us, row.noise_pct and round(row.noise_pct, 1), row.samples),
                    *(row.tflops, row.speedup and round(row.speedup, 2), row.launches),
                ]
            )
        shapes[shape.anchor] = lines
    return {"texts": list(texts), "shapes": shapes}
