"""`--save-config`: each problem's winner as a config line."""

from collections.abc import Iterable
from pathlib import Path

from ckprof.instances import by_name
from ckprof.instances.library.config import ConfigLine
from ckprof.ops.errors import file_errors
from ckprof.profiler.core.notes import printable
from ckprof.profiler.core.offers import TUNED_POOL, Report
from ckprof.profiler.core.row import Result

HEADING = "# Written by ckprof --save-config: the winners of a tuning run, for --config.\n"


def holds_winners(path: str) -> bool:
    """Whether it is empty, or what an earlier run saved."""
    with file_errors("read", path), Path(path).open("rb") as file:
        return file.read(len(HEADING)) in (b"", HEADING.encode())


def config_of(reports: Iterable[Report]) -> str:
    """A line comes once, under a comment for each problem that it won."""
    wins: dict[str, list[Report]] = {}
    for report in reports:
        if best := report.best:
            wins.setdefault(best.instance, []).append(report)
    blocks = (
        "".join(map(_comment, won)) + _line([r.best for r in won if r.best])
        for won in wins.values()
    )
    return "\n".join([HEADING, *blocks])


def _line(rows: list[Result]) -> str:
    if rows[0].pool == "plugin":
        return f"# A plugin's kernel has no config line: {rows[0].instance}\n"
    instance = by_name(rows[0].instance)
    keys = ("direction", "rank", "layout", "dtype", "fused")
    limits = {key: (getattr(instance.signature, key),) for key in keys}
    factors = sorted({row.split_k or 1 for row in rows if row.problem.direction != "fwd"})
    return f"{ConfigLine(instance.algorithm, limits, tuple(factors))}\n"


def _comment(report: Report) -> str:
    best, problem = report.best, report.problem
    assert best is not None
    text = f"{problem.name} {problem.shape_text}: {best.time_us:,.1f} us on {best.device}"
    if best.pool != TUNED_POOL:
        text += f", from the {best.pool} pool"
    elif gain := report.gain:
        text += f", {gain:.2f} times as fast as the best registered"
    return f"# {printable(text.strip())}\n"
