"""Read a command's shapes, and say what was left out."""

from collections.abc import Iterable, Sequence

from ckprof.ops import InputError, Problem
from ckprof.profiler.core.notes import note
from ckprof.profiler.shapes.sources import Overrides, advice_on, gather

_NAMED = 50


def read_problems(
    sources: Sequence[str],
    lines: Sequence[str],
    overrides: Overrides,
    given: Sequence[Problem] = (),
) -> list[Problem]:
    if not (sources or lines or given):
        raise InputError("name the shapes: a file or a suite, or --shape; see --help")
    shapes = gather(sources, lines, overrides, given)
    if skipped := +shapes.remarks.skipped:
        kinds = (f"{n:,} {'line' if n == 1 else 'lines'} {why}" for why, n in skipped.items())
        note(f"note: skipped {', '.join(kinds)}")
    if lacking := shapes.remarks.lacking:
        total, kinds = lacking.total(), (f"{lack} ({n:,})" for lack, n in lacking.most_common())
        note(
            f"note: left out {total:,} convolution{'s' * (total > 1)}, because ckprof lacks"
            f" {_listed(kinds)}{advice_on(lacking)}"
        )
    if shapes.remarks.ignored:
        note(f"note: ignored {_listed(shapes.remarks.ignored)}")
    if shapes.left_out:
        note(f"note: {shapes.left_out} rows of another direction were left out")
    if shapes.defaulted:
        note(f"note: {shapes.defaulted} rows name no direction and were taken as forward")
    return shapes.problems


def _listed(items: Iterable[str]) -> str:
    names = list(items)
    return ", ".join(names[:_NAMED]) + ", ..." * (len(names) > _NAMED)
