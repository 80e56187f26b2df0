"""What the page's scripts read: each shape's rows, and what the filter can find it by."""

from collections.abc import Sequence

from ckprof.ops.dtypes import DTYPES, dtype_named
from ckprof.ops.layouts import LAYOUTS, layout_named
from ckprof.ops.signature import DIRECTIONS, direction_named
from ckprof.profiler.compare.runs import fully_timed
from ckprof.profiler.core.row import PASSING, SHAPE_COLUMNS, Result, cells_of
from ckprof.profiler.report.figures import Figures, Shape

_OUTCOMES = ("failed", "wrong", "crashed", "timeout", "no_memory", "unsupported", "throttled")
_FIGURES = ("time_us", "vendor_us", "speedup", "tflops", "floor_us", "margin_pct")
# The words that the filter matches whole, so that NHWC is not found inside GNHWC.
_KEYWORDS = {
    word.lower(): named(word).lower()
    for named, words in (
        (str, (*PASSING, *_OUTCOMES, "waived", "slower", "faster")),
        (dtype_named, (*DTYPES, "float32", "float16", "bfloat16", "half")),
        (layout_named, (*LAYOUTS, "NWC", "NHWC", "NDHWC", "NCW", "NCHW", "NCDHW")),
        (direction_named, (*DIRECTIONS, "forward")),
    )
    for word in words
}


class _Texts(dict[str, int]):
    """Each text is stored once, and referred to by its number."""

    def __missing__(self, text: str) -> int:
        return self.setdefault(text, len(self))


def data_of(runs: Sequence[Figures]) -> dict[str, object]:
    texts = _Texts()
    shapes = {}
    for shape in (shape for run in runs for shape in run.shapes):
        facts = _facts(shape)
        rows = [_line(row, texts) for row in shape.contest.ranking]
        shapes[shape.anchor] = [list(facts.values()), _tags(shape), rows]
    return {"texts": list(texts), "keywords": _KEYWORDS, "columns": list(facts), "shapes": shapes}


def _facts(shape: Shape) -> dict[str, object]:
    """What `column=value` in the filter looks at."""
    problem, best = shape.contest.problem, shape.winner
    facts = dict(zip(map(str.lower, SHAPE_COLUMNS), cells_of(problem), strict=True))
    return facts | {
        "pad": facts["left_pad"] if problem.left_pad == problem.right_pad else "",
        "instance": best.instance if best else "",
        "family": best.family if best else "",
        "vendor": shape.vendor,
        **{name: best and getattr(best, name) for name in _FIGURES},
    }


def _tags(shape: Shape) -> list[str]:
    """The keywords of its outcome. It is `ok` only if all of its rows are."""
    statuses = {row.status for row in shape.contest.rows}
    tags = {
        "failed": shape.failures,
        "slower": shape.slower,
        "faster": shape.faster,
        "waived": shape.waived,
        "throttled": shape.winner and shape.winner.throttled,
    }
    words = statuses if statuses == {"ok"} else statuses - {"ok"}
    return [*sorted(words), *(tag for tag, holds in tags.items() if holds)]


def _line(row: Result, texts: _Texts) -> list[object]:
    # A problem's commands differ in little but the instance.
    command = row.command.partition(row.instance) if row.instance else (row.command,)
    notes = (
        f"split-K {row.split_k}" if (row.split_k or 1) > 1 else "",
        "first look" if row.time_us and not fully_timed(row) else "",
        "throttled" if row.throttled else "",
        row.reason,
    )
    words = (row.instance, row.family, row.status, "; ".join(filter(None, notes)))
    return [
        *(texts[word] for word in words),
        [texts[part] for part in command],
        *(row.time_us, row.noise_pct and round(row.noise_pct, 1), row.samples),
        *(row.tflops, row.speedup, row.launches),
    ]
