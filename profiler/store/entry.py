"""What the store knows about one problem, and how result rows become that."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, fields
from typing import Any, NamedTuple

from ckprof.ops import Problem
from ckprof.profiler.compare.runs import Contest
from ckprof.profiler.core.row import Result, words_of

# Least thorough first. `partial` is a sweep that did not time torch, or was cut short.
SEARCHES = ("partial", "quick", "full", "tune")
# A smaller lead is within what two runs of one kernel differ by.
_LEAD = 1.03
# Another run may do better than these, as when another process has let go of the device's memory.
_TRANSIENT = ("no_memory", "timeout", "crashed")


class Conditions(NamedTuple):
    """With the problem, an entry's key. `triton` is empty on a CPU, whose instances use none."""

    device: str
    code: str
    triton: str


@dataclass(frozen=True)
class Entry:
    """The best verified instance, with torch's time. If none passed, `failure` says why."""

    problem: Problem
    conditions: Conditions
    search: str
    timestamp: str
    instance: str = ""
    split_k: int | None = None
    time_us: float | None = None
    vendor_us: float | None = None
    launches: int | None = None
    deterministic: bool = True
    failure: str = ""

    @property
    def gain_us(self) -> float:
        """The device time that the instance saves in one call. It is negative if torch wins."""
        return self.vendor_us - self.time_us if self.vendor_us and self.time_us else 0.0

    @property
    def why_torch(self) -> str | None:
        """None if the instance beats torch on the device."""
        if not self.time_us:
            return f"no instance passed: {self.failure}"
        if not self.vendor_us:
            return "torch was not timed"
        if self.vendor_us < self.time_us:
            return "torch is faster"
        return "torch is as fast" if self.vendor_us < _LEAD * self.time_us else None


def problem_fields(problem: Problem) -> dict[str, Any]:
    """Plain data for `Problem(**fields)`. Equal problems give equal data."""
    values = {spec.name: getattr(problem, spec.name) for spec in fields(problem) if spec.compare}
    return values | {"fused": problem.fused and str(problem.fused)}


def kernel_code(code: str) -> str:
    """A row's `code` without its config files, whose instances are built-in ones with a name."""
    return " ".join(word for word in code.split() if not word.startswith("configs="))


def contest_of(rows: Sequence[Result]) -> Contest:
    """The rows may join several runs. What was wrong in one of them cannot win another."""
    wrong = {row.key for row in rows if row.status == "wrong"}
    return Contest(tuple(row for row in rows if row.status == "wrong" or row.key not in wrong))


def why_not_kept(row: Result) -> str | None:
    """Why this row is no ground for running a model on an instance, or for keeping it off one."""
    settings = words_of(row.settings)
    if not row.code:
        return "their results format does not record the kernels' code"
    if settings.get("verify") == "0" or row.waived:
        return "they were not fully verified"
    if settings.get("time") == "0":
        return "they were not timed"
    if settings.get("data", "random") != "random":
        return "they were not timed on random data"
    return None


def entries_of(rows: Iterable[Result]) -> list[Entry]:
    """One for each problem and conditions. A row that is not kept can still show a kernel wrong."""
    grouped: dict[tuple[Problem, Conditions], list[Result]] = {}
    for row in rows:
        triton = words_of(row.versions).get("triton", "")
        conditions = Conditions(row.device, kernel_code(row.code), triton)
        if row.status == "wrong" or not why_not_kept(row):
            grouped.setdefault((row.problem, conditions), []).append(row)
    return [
        _entry(contest_of(own), conditions)
        for (_, conditions), own in grouped.items()
        if not all(map(why_not_kept, own))
    ]


def _entry(contest: Contest, conditions: Conditions) -> Entry:
    row = contest.winner or contest.rows[0]
    settings = words_of(row.settings)
    search = settings.get("search", "quick")
    unlucky = not contest.winner and any(other.status in _TRANSIENT for other in contest.rows)
    unrivalled = settings.get("vendor") == "0" or row.vendor_note.startswith(_TRANSIENT)
    if unlucky or unrivalled or search not in SEARCHES:
        search = "partial"
    known = (contest.problem, conditions, search, row.timestamp)
    if not contest.winner:
        return Entry(*known, vendor_us=row.vendor_us, failure=contest.why_unsolved)
    times = (row.time_us, row.vendor_us)
    return Entry(*known, row.instance, row.split_k, *times, row.launches, bool(row.deterministic))
