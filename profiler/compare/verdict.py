"""The rules that call a change a regression. docs/compare.md states them for users."""

import math
import statistics
from collections import Counter
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from enum import Enum

from ckprof.ops import InputError, Problem
from ckprof.profiler.compare.runs import Contest, Run, fully_timed, identity, labels_of
from ckprof.profiler.results.row import PASSING, Result, words_of

DEFAULT_THRESHOLD_PCT = 5.0
_BROKEN = ("wrong", "crashed", "timeout")
_STANDARD_ERRORS = 3
# A GPU's event timer steps by tens of nanoseconds. Samples that fall on one step show no noise.
_TIMER_STEPS_US = 0.1
# Where a run's buffers lie in memory moves a short kernel's time, which its samples cannot show.
# The best of several instances moves less than any one of them.
_PLACEMENT_US = {"problem": 0.0, "instance": 0.3}


@dataclass(frozen=True)
class Rules:
    threshold_pct: float = DEFAULT_THRESHOLD_PCT
    by: str = "problem"
    relative: bool = False


class Kind(Enum):
    """What can be found beside a change of time. The value heads its list."""

    BROKEN = "Newly wrong, crashed or timed out"
    MISSING = "Missing problems"
    LOST = "Problems that lost their winner"
    THROTTLED = "Timed while the device was throttled"
    GLIMPSED = "Slower at a first look, which is not judged; time them with --search full"
    UNJUDGED = "Not judged"
    NO_MEMORY = "Newly out of memory"
    STILL_BROKEN = "Still wrong, crashed or timed out"
    FIXED = "No longer wrong, crashed or timed out"
    ADDED = "Added problems"
    REMOVED = "Removed instances"
    VERSION = "Changed versions"
    SETTING = "Changed settings"
    WINNER = "Changed winners"

    @property
    def fails(self) -> bool:
        return self in (Kind.BROKEN, Kind.MISSING, Kind.LOST)


@dataclass(frozen=True)
class Finding:
    """It is about a problem, an instance on a problem, or else the whole run's `subject`."""

    kind: Kind
    problem: Problem | None = None
    subject: str = ""
    detail: str = ""
    command: str = ""


@dataclass(frozen=True)
class Change:
    """Two timed rows that stand for the same thing. `subject` is the instance, if one is."""

    old: Result
    new: Result
    rules: Rules
    subject: str = ""

    def figure(self, row: Result) -> float:
        """What is compared: the time, or the speed-up over the vendor library."""
        assert row.time_us
        return (row.vendor_us or 0) / row.time_us if self.rules.relative else row.time_us

    @property
    def ratio(self) -> float:
        """Above 1, NEW is slower."""
        old, new = self.figure(self.old), self.figure(self.new)
        return old / new if self.rules.relative else new / old

    @property
    def change_pct(self) -> float:
        # Without rounding, 105 / 100 would lie above a threshold of 5%.
        return round(100 * (self.ratio - 1), 9)

    @property
    def limit_pct(self) -> float:
        """The largest change that is still the same time."""
        assert self.old.time_us
        error_pct = math.hypot(self.old.noise_pct or 0, self.new.noise_pct or 0)
        if self.rules.relative:
            # The vendor library's noise is not stored. It was timed in turns with the winner.
            error_pct *= math.sqrt(2)
        steps_pct = 100 * _TIMER_STEPS_US / self.old.time_us
        placement_pct = 100 * _PLACEMENT_US[self.rules.by] / self.old.time_us
        return max(
            self.rules.threshold_pct + placement_pct, _STANDARD_ERRORS * error_pct, steps_pct
        )

    @property
    def verdict(self) -> str:
        if abs(self.change_pct) <= self.limit_pct:
            return "same"
        return "slower" if self.change_pct > 0 else "faster"

    @property
    def excused(self) -> bool:
        """A lowered clock makes any kernel slower."""
        return self.verdict == "slower" and bool(self.new.throttled)

    @property
    def fails(self) -> bool:
        return self.verdict == "slower" and not self.excused


@dataclass
class Comparison:
    """`changes` run from the worst to the best."""

    old: Run
    new: Run
    rules: Rules
    labels: dict[Problem, str]
    changes: list[Change] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)

    @property
    def failed(self) -> bool:
        return any(c.fails for c in self.changes) or any(f.kind.fails for f in self.findings)

    @property
    def speedup(self) -> float:
        """Of NEW over OLD: the geometric mean of all the changes."""
        return statistics.geometric_mean(1 / change.ratio for change in self.changes)


def compare(old: Run, new: Run, rules: Rules, varied: Collection[str] = ()) -> Comparison:
    """Problems match by their sizes and signature, apart from the `varied` columns."""
    before, after = (
        {identity(contest.problem, varied): contest for contest in run.contests}
        for run in (old, new)
    )
    pairs = [(before[key], contest) for key, contest in after.items() if key in before]
    _check_comparable(old, new, pairs, rules)
    missing = [contest.problem for key, contest in before.items() if key not in after]
    labels = labels_of([*(contest.problem for contest in new.contests), *missing])
    found = Comparison(old, new, rules, labels)
    found.findings += (Finding(Kind.MISSING, p, detail=p.shape_text) for p in missing)
    for key, contest in after.items():
        if key not in before:
            problem = contest.problem
            found.findings.append(Finding(Kind.ADDED, problem, detail=problem.shape_text))
        found.findings += _statuses(before.get(key), contest)
    for pair in pairs:
        _judge(found, *pair)
    found.changes.sort(key=lambda c: (not c.fails, c.verdict != "slower", -c.ratio))
    found.findings += _removed(pairs)
    _compare_conditions(found)
    return found


def _check_comparable(
    old: Run, new: Run, pairs: list[tuple[Contest, Contest]], rules: Rules
) -> None:
    if not pairs:
        first, second = old.contests[0].problem, new.contests[0].problem
        raise InputError(
            f"{old.title} and {new.title} have no problem in common; they start with"
            f" {first.shape_text} ({first.signature}) and {second.shape_text} ({second.signature})"
        )
    for before, after in pairs:
        was, now = _conditions(before.rows[0]), _conditions(after.rows[0])
        for what in was:
            if was[what] != now[what] and not (rules.relative and what == "device models"):
                hint = "; --relative compares their speed-ups over the vendor library"
                raise InputError(
                    f"the runs have different {what}: {was[what]} in {old.title}, {now[what]} in"
                    f" {new.title}{hint * (what == 'device models')}"
                )
    for run in (old, new):
        winners = [contest.winner for contest in run.contests if contest.winner]
        if rules.relative and winners and not any(row.vendor_us for row in winners):
            raise InputError(f"--relative needs the vendor library's times; {run.title} has none")


def _conditions(row: Result) -> dict[str, str]:
    settings = words_of(row.settings)
    return {
        "timing": "not timed" if settings.get("time") == "0" else "timed",
        "device models": row.device,
        "cache modes": row.cache,
        "timing data": settings.get("data", "random"),
    }


def _matched(before: Contest | None, after: Contest) -> Iterator[tuple[str, Result | None, Result]]:
    """Each new row, its name, and the old row. The split counts only where several were run."""
    earlier = before.rows if before else ()
    splits = Counter(r.instance for r in earlier) | Counter(r.instance for r in after.rows)

    def name(row: Result) -> str:
        return row.instance + f" split_k={row.split_k}" * (splits[row.instance] > 1)

    known = {name(row): row for row in earlier}
    return ((name(row), known.get(name(row)), row) for row in after.rows)


def _statuses(before: Contest | None, after: Contest) -> Iterator[Finding]:
    for name, old, new in _matched(before, after):
        was = old.status if old else ""
        if new.status in _BROKEN:
            kind = Kind.STILL_BROKEN if was in _BROKEN else Kind.BROKEN
        elif new.status == "no_memory" and was != "no_memory":
            kind = Kind.NO_MEMORY
        elif new.status == "ok" and was in _BROKEN:
            yield Finding(Kind.FIXED, new.problem, name, f"was {was}")
            continue
        else:
            continue
        reason = "" if kind is Kind.STILL_BROKEN else new.reason
        detail = ": ".join(filter(None, (new.status, reason)))
        yield Finding(kind, new.problem, name, detail, new.command)


def _judge(found: Comparison, before: Contest, after: Contest) -> None:
    """The times of one problem that both runs have."""
    problem, old, new = after.problem, before.winner, after.winner
    if (before.solved and not after.solved) or (old and not new):
        why = "no row has a time" if after.solved else after.why_unsolved
        found.findings.append(Finding(Kind.LOST, problem, "", why, after.rows[0].command))
        return
    if not old or not new:
        if not before.solved:
            why = "it had no winner" if after.solved else "it has no winner in either run"
            found.findings.append(Finding(Kind.UNJUDGED, problem, detail=why))
        return
    if old.instance != new.instance:
        succession = f"{old.instance} -> {new.instance}"
        found.findings.append(Finding(Kind.WINNER, problem, detail=succession))
    timed = (row for row in (*before.rows, *after.rows) if row.time_us)
    if found.rules.relative and not all(row.vendor_us for row in timed):
        why = "the vendor library has no time for it"
        found.findings.append(Finding(Kind.UNJUDGED, problem, detail=why))
        return
    winners = Change(old, new, found.rules)
    changes = [winners]
    if found.rules.by == "instance":
        changes = _by_instance(found, before, after, winners)
    found.changes += changes
    for change in changes:
        sides = [run for run, row in (("OLD", change.old), ("NEW", change.new)) if row.throttled]
        if sides:
            detail = f"in {' and '.join(sides)}{'; its slowdown is not failed' * change.excused}"
            found.findings.append(Finding(Kind.THROTTLED, problem, change.subject, detail))


def _by_instance(
    found: Comparison, before: Contest, after: Contest, winners: Change
) -> list[Change]:
    changes = []
    for name, old, new in _matched(before, after):
        if not (old and fully_timed(old) and new.status in PASSING and new.time_us):
            continue
        change = Change(old, new, found.rules, name)
        if fully_timed(new):
            changes.append(change)
        elif old is winners.old and fully_timed(winners.new) and winners.verdict == "slower":
            # It fell out of the final, so it is no faster than the row that won the final.
            changes.append(Change(old, winners.new, found.rules, name))
        elif change.verdict == "slower":
            detail = f"{change.change_pct:+.1f}%"
            found.findings.append(Finding(Kind.GLIMPSED, new.problem, name, detail))
    if not changes:
        why = "no instance was fully timed in both runs"
        found.findings.append(Finding(Kind.UNJUDGED, after.problem, detail=why))
    return changes


def _removed(pairs: list[tuple[Contest, Contest]]) -> Iterator[Finding]:
    gone: Counter[str] = Counter()
    for before, after in pairs:
        kept = {row.instance for row in after.rows}
        if kept != {""}:
            gone.update({row.instance for row in before.rows} - kept - {""})
    for instance, count in sorted(gone.items()):
        yield Finding(Kind.REMOVED, None, instance, f"from {count} problem{'s' * (count > 1)}")


def _compare_conditions(found: Comparison) -> None:
    for kind, column in ((Kind.VERSION, "versions"), (Kind.SETTING, "settings")):
        was, now = (_words(run, column) for run in (found.old, found.new))
        for key in was | now:
            if was.get(key) != now.get(key):
                change = f"{was.get(key, 'none')} -> {now.get(key, 'none')}"
                found.findings.append(Finding(kind, None, key, change))
                # On a CPU the vendor library is the oneDNN inside torch.
                libraries = {"cudnn", "miopen"} & {*was, *now} or {"torch"}
                if found.rules.relative and key in libraries:
                    found.warnings.append(
                        f"the vendor library differs ({key} {change}), so a change in speed-up"
                        " may be the library's"
                    )
    if any(row.status == "unverified" for row in found.new.rows):
        found.warnings.append(f"{found.new.title} was not verified, so a wrong kernel would pass")
    if brief := sum(not (fully_timed(c.old) and fully_timed(c.new)) for c in found.changes):
        found.warnings.append(
            f"{brief} of the {len(found.changes)} pairs of times rest on a first look of a few"
            " samples; --search full times every instance in full"
        )


def _words(run: Run, column: str) -> dict[str, str]:
    """A run that was resumed, or spread over machines, can have several values of one key."""
    found: dict[str, set[str]] = {}
    for cell in run.values(column):
        for key, value in words_of(cell).items():
            found.setdefault(key, set()).add(value)
    return {key: " and ".join(sorted(values)) for key, values in found.items()}
