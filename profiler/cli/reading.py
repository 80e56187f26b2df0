"""Read a command's shapes, and say what was left out."""

from collections.abc import Sequence

from ckprof.ops import InputError, Problem
from ckprof.profiler.cli.terminal import note
from ckprof.profiler.shapes.sources import Overrides, gather

_NAMED = 10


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
    if ignored := list(shapes.remarks.ignored):
        note(f"note: ignored {', '.join(ignored[:_NAMED])}{', ...' * (len(ignored) > _NAMED)}")
    if shapes.left_out:
        note(f"note: {shapes.left_out} rows of another direction were left out")
    if shapes.defaulted:
        note(f"note: {shapes.defaulted} rows name no direction and were taken as forward")
    return shapes.problems
