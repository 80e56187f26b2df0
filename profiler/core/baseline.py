"""A row's `vendor_note`: what the baseline was, and why it or the floor is missing."""

from collections.abc import Iterable

from ckprof.profiler.core.row import Result

NO_FLOOR = "no floor: "
_LIBRARIES = ("cuDNN", "MIOpen", "oneDNN", "NNPACK", "XNNPACK", "torch's own kernel")


def vendor_of(row: Result) -> str:
    """What was timed. A row of ckprof 0.1 does not say, so it gets its device's library."""
    if (named := row.vendor_note.partition(";")[0]) in _LIBRARIES:
        return named
    return next((name for name in _LIBRARIES if f"{name.lower()}=" in row.versions), "torch")


def vendors_of(rows: Iterable[Result]) -> list[str]:
    """Each library that gave one of these rows its baseline."""
    return sorted({vendor_of(row) for row in rows if row.vendor_us}, key=str.lower)


def remarks_of(row: Result) -> str:
    """The note without the library's name."""
    named, _, rest = row.vendor_note.partition("; ")
    return rest if named in _LIBRARIES else row.vendor_note


def losses_of(row: Result) -> list[str]:
    """A warning for the baseline and for the floor, if measuring it failed."""
    note, _, floor = row.vendor_note.partition(f"; {NO_FLOOR}")
    failed = note and not row.vendor_us and not note.startswith("none: ")
    losses = [f"{row.problem.name} has no baseline: {note}"] if failed else []
    return losses + ([f"{row.problem.name} has {NO_FLOOR}{floor}"] if floor else [])
