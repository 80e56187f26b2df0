"""The rules that call a change a regression. docs/compare.md states them for users."""

import statistics
from collections import Counter
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field, replace
from enum import Enum

from ckprof.ops import InputError, Problem
from ckprof.profiler.compare.change import Change, Rules
from ckprof.profiler.compare.runs import Contest, Run, fully_timed, identity, labels_of
from ckprof.profiler.core.offers import TUNED_POOL
from ckprof.profiler.core.row import PASSING, Result, waivers_of, words_of

_BROKEN = ("wrong", "crashed", "timeout")


class Kind(Enum):
    """What can be found beside a change of time. The value heads its list."""

    BROKEN = "Newly wrong, crashed or timed out"
    MISSING = "Missing problems"
    LOST = "Problems that lost their winner"
    UNJUDGED = "Problems that could not be judged"
    ALLOWED = "Not judged, under --allow-unjudged"
    THROTTLED = "Timed while the device was throttled"
    GLIMPSED = "Slower at a first look, which is too rough to fail them; use --search full"
    UNSUPPORTED = "Unsupported in both runs"
    NO_MEMORY = "Newly out of memory"
    STILL_BROKEN = "Still wrong, crashed or timed out"
    FIXED = "No longer wrong, crashed or timed out"
    SOLVED = "Problems that gained a winner"
    REMOVED = "Removed instances"
    VERSION = "Changed versions"
    SETTING = "Changed settings"
    WINNER = "Changed winners"

    @property
    def fails(self) -> bool:
        """Whether a finding of this kind prevents a PASS."""
        return self in (Kind.BROKEN, Kind.MISSING, Kind.LOST, Kind.UNJUDGED)


@dataclass(frozen=True)
class Finding:
    """It is about a problem, an instance on a problem, or else the whole run's `subject`."""

    kind: Kind
    problem: Problem | None = None
    subject: str = ""
    detail: str = ""
    command: str = ""


@dataclass
class Comparison:
    """`changes` run from the worst to the best. `judged` counts problems."""

    old: Run
    new: Run
    rules: Rules
    labels: dict[Problem, str]
    changes: list[Change] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    judged: int = 0

    @property
    def exit_code(self) -> int:
        """1 for a regression, else 2 if there may be one that the runs cannot show."""
        kinds = {finding.kind for finding in self.findings if finding.kind.fails}
        if any(change.fails for change in self.changes) or kinds - {Kind.UNJUDGED}:
            return 1
        return 2 if kinds or not self.judged else 0

    @property
    def failed(self) -> bool:
        return bool(self.exit_code)

    @property
    def best_times(self) -> list[Change]:
        return [change for change in self.changes if not change.subject]

    @property
    def speedup(self) -> float:
        """Of NEW over OLD: the geometric mean over the problems."""
        return statistics.geometric_mean(1 / change.ratio for change in self.best_times)

    def cannot_judge(self, problem: Problem, why: str) -> None:
        kind = Kind.ALLOWED if self.rules.allow_unjudged else Kind.UNJUDGED
        self.findings.append(Finding(kind, problem, detail=why))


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
            # It may have been added, but a run of OLD that stopped early looks the same.
            found.cannot_judge(contest.problem, f"OLD lacks it ({contest.problem.shape_text})")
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
        if more := {*waivers_of(after.rows)} - {*waivers_of(before.rows)}:
            raise InputError(
                f"{new.title} waives {', '.join(sorted(more))} and {old.title} does not, so a"
                " kernel that became wrong could pass; give both runs the same --waive"
            )
    for run in (old, new):
        solved = any(contest.solved for contest in run.contests)
        if rules.relative and solved and not any(row.vendor_us for row in run.rows):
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
    """One problem that both runs have. It is judged, unsupported in both, or said to be neither."""
    problem, old, new = after.problem, before.winner, after.winner
    if {row.status for row in (*before.rows, *after.rows)} == {"unsupported"}:
        found.findings.append(Finding(Kind.UNSUPPORTED, problem, detail=after.rows[0].reason))
        return
    if (before.solved and not after.solved) or (old and not new):
        why = "no row has a time" if after.solved else after.why_unsolved
        found.findings.append(Finding(Kind.LOST, problem, "", why, after.rows[0].command))
    elif why := _obstacle(before, after, found.rules):
        found.cannot_judge(problem, why)
        return
    elif old and new:
        _judge_times(found, before, after, Change(old, new, found.rules))
    elif not before.solved:
        found.findings.append(Finding(Kind.SOLVED, problem, detail=f"was {before.why_unsolved}"))
    found.judged += 1


def _obstacle(before: Contest, after: Contest, rules: Rules) -> str:
    if not after.solved:
        return f"it has no winner in either run ({after.why_unsolved})"
    # A full device or a stall is the machine's doing, and hides how fast the instances were.
    first = before.rows[0]
    if not first.instance and first.status != "unsupported":
        return f"no instance ran on it in OLD ({before.why_unsolved})"
    if not before.solved and {"no_memory", "timeout"} & {row.status for row in before.rows}:
        return f"it has no time in OLD ({before.why_unsolved})"
    for side, contest in (("OLD", before), ("NEW", after)):
        if contest.solved and not contest.winner and _conditions(first)["timing"] == "timed":
            return f"it has no time in {side}"
        lacking = next((row for row in contest.rows if row.time_us and not row.vendor_us), None)
        if rules.relative and lacking:
            note = f" ({lacking.vendor_note})" if lacking.vendor_note else ""
            return f"the vendor library has no time for it in {side}{note}"
    return ""


def _judge_times(found: Comparison, before: Contest, after: Contest, best: Change) -> None:
    problem = after.problem
    if best.old.instance != best.new.instance:
        succession = f"{best.old.instance} -> {best.new.instance}"
        found.findings.append(Finding(Kind.WINNER, problem, detail=succession))
    if sides := [run for run, row in (("OLD", best.old), ("NEW", best.new)) if row.throttled]:
        detail = f"in {' and '.join(sides)}{'; its slowdown is not failed' * best.excused}"
        found.findings.append(Finding(Kind.THROTTLED, problem, detail=detail))
    found.changes.append(best)
    if found.rules.by == "problem":
        return
    for name, old, new in (*_matched(before, after), *_renamed(before, after)):
        if not (old and _has_time(old) and _has_time(new)):
            continue
        change = Change(old, new, found.rules, name)
        if fully_timed(old) and fully_timed(new):
            found.changes.append(change)
        elif (rough := replace(change, rough=True)).fails:
            found.changes.append(rough)
        elif fully_timed(old) and change.verdict == "slower":
            detail = f"{change.change_pct:+.1f}%"
            found.findings.append(Finding(Kind.GLIMPSED, problem, name, detail))


def _has_time(row: Result) -> bool:
    return row.status in PASSING and bool(row.time_us)


def _renamed(before: Contest, after: Contest) -> Iterator[tuple[str, Result, Result]]:
    """A changed knob renames an instance, so pair each family's old and new fastest."""
    was, now = ({row.instance for row in contest.rows} for contest in (before, after))
    for family in sorted({row.family for row in after.rows if row.instance not in was}):
        old, new = (
            next((row for row in contest.ranking if row.family == family), None)
            for contest in (before, after)
        )
        if old and new and old.instance not in now:
            yield f"{old.instance} -> {new.instance}", old, new


def _removed(pairs: list[tuple[Contest, Contest]]) -> Iterator[Finding]:
    gone: Counter[str] = Counter()
    for before, after in pairs:
        kept = {row.instance for row in after.rows}
        if kept != {""}:
            gone.update(
                {row.instance for row in before.rows if row.pool != TUNED_POOL} - kept - {""}
            )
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
    for run in (found.old, found.new):
        if waived := waivers_of(run.rows):
            found.warnings.append(f"{run.title} was verified without {', '.join(sorted(waived))}")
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
