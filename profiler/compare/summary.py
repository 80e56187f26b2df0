"""A comparison in words and cells, which the terminal, Markdown, JUnit and the report all show."""

from collections import Counter
from dataclasses import dataclass

from ckprof.profiler.compare.change import Change
from ckprof.profiler.compare.runs import Run
from ckprof.profiler.compare.verdict import Comparison, Finding, Kind
from ckprof.profiler.results.junit import Case, group_of, junit_of_cases

_CAUSES = {
    Kind.BROKEN: "newly wrong, crashed or timed out",
    Kind.MISSING: "missing",
    Kind.LOST: "without a winner",
}
_SKIPPED = (Kind.ALLOWED, Kind.UNSUPPORTED)
_BEST = "best time"


def _counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"


@dataclass(frozen=True)
class Summary:
    """Only `origin`, `obstacle`, `subjects`, `subject` and a finding's detail hold users' text."""

    found: Comparison

    @staticmethod
    def origin(run: Run) -> str:
        return f"{run.title} ({', '.join(run.values('label') + run.values('device'))})"

    @property
    def verdict(self) -> str:
        found, counts = self.found, Counter(finding.kind for finding in self.found.findings)
        if not found.exit_code:
            skipped = sum(counts[kind] for kind in _SKIPPED)
            scope = f" on {found.judged} of {found.judged + skipped} problems" * bool(skipped)
            return f"PASS: no regression{scope}"
        if found.exit_code == 2:
            count = counts[Kind.UNJUDGED]
            return f"NOT JUDGED: {_counted(count, 'problem') if count else 'all problems'}"
        instances = sum(change.fails for change in found.changes if change.subject)
        causes = {"slower": sum(change.fails for change in found.best_times)}
        causes[f"slower instance{'s' * (instances > 1)}"] = instances
        causes |= {words: counts[kind] for kind, words in _CAUSES.items()}
        return "FAIL: " + "; ".join(f"{count} {words}" for words, count in causes.items() if count)

    @property
    def obstacle(self) -> str:
        """Why the exit status is 2."""
        if unjudged := self.lists.get(Kind.UNJUDGED):
            first = f"{self.subject(unjudged[0])}: {unjudged[0].detail}"
            hint = "; --allow-unjudged passes on the others alone" * bool(self.found.judged)
            return f"{_counted(len(unjudged), 'problem')} could not be judged, first {first}{hint}"
        return "no problem could be judged"

    @property
    def totals(self) -> list[str]:
        if not (problems := self.found.best_times):
            return ["no times were compared"]
        instances = [change for change in self.found.changes if change.subject]
        return [
            self._tally(problems, "problem"),
            *([self._tally(instances, "instance")] if instances else []),
            f"speed-up of NEW over OLD: geometric mean {self.found.speedup:.3f};"
            f" NEW wins {sum(change.ratio < 1 for change in problems)},"
            f" OLD wins {sum(change.ratio > 1 for change in problems)}",
        ]

    def _tally(self, changes: list[Change], noun: str) -> str:
        verdicts = Counter(change.verdict for change in changes)
        excused = sum(change.excused for change in changes)
        return (
            f"{_counted(len(changes), noun)}: {verdicts['faster']} faster,"
            f" {verdicts['slower']} slower{f' ({excused} throttled)' * bool(excused)},"
            f" {verdicts['same']} the same (threshold {self.found.rules.threshold_pct:g}%)"
        )

    @property
    def subject_headers(self) -> list[str]:
        return ["problem", "instance"] if self.found.rules.by == "instance" else ["problem"]

    def subjects(self, change: Change) -> list[str]:
        cells = [self.found.labels[change.new.problem], change.subject or _BEST]
        return cells[: len(self.subject_headers)]

    @property
    def figure_headers(self) -> list[str]:
        unit = "speed-up" if self.found.rules.relative else "us"
        return [f"OLD {unit}", f"NEW {unit}", "change", "limit", "verdict"]

    @staticmethod
    def figures(change: Change) -> list[str]:
        form = ".3f" if change.rules.relative else ",.2f"
        return [
            *(format(change.figure(row), form) for row in (change.old, change.new)),
            f"{change.change_pct:+z.1f}%",
            f"{change.limit_pct:.1f}%",
            change.verdict + " (throttled)" * change.excused,
        ]

    @property
    def lists(self) -> dict[Kind, list[Finding]]:
        """Those that fail come first."""
        lists = {kind: [f for f in self.found.findings if f.kind is kind] for kind in Kind}
        return {kind: findings for kind, findings in lists.items() if findings}

    def subject(self, finding: Finding) -> str:
        label = self.found.labels[finding.problem] if finding.problem else ""
        return " on ".join(filter(None, (finding.subject, label)))

    def junit(self) -> str:
        """A case for each pair of times, each failure, and each problem that has neither."""
        cases = []
        for change in self.found.changes:
            cells = zip(self.figure_headers, self.figures(change), strict=True)
            cases.append(
                Case(
                    group_of(change.new.problem),
                    change.subject or _BEST,
                    message=", ".join(f"{header} {cell}" for header, cell in cells),
                    failure="slower" * change.fails,
                    skipped=change.excused,
                    command=change.new.command,
                )
            )
        for finding in self.found.findings:
            if finding.problem and (finding.kind.fails or finding.kind in _SKIPPED):
                broken = finding.kind is Kind.BROKEN
                cases.append(
                    Case(
                        group_of(finding.problem),
                        (finding.subject or "any instance") if broken else _BEST,
                        message=f"{finding.kind.value}: {finding.detail}",
                        failure=finding.kind.name.lower() * finding.kind.fails,
                        skipped=not finding.kind.fails,
                        command=finding.command,
                    )
                )
        # Runs that were not timed still show that nothing went wrong.
        covered = {case.group for case in cases}
        groups = (group_of(contest.problem) for contest in self.found.new.contests)
        cases += (Case(group, "no new failure") for group in groups if group not in covered)
        if self.found.failed and not any(case.failure for case in cases):
            cases.append(Case("all problems", _BEST, self.obstacle, failure="unjudged"))
        return junit_of_cases("ckprof compare", cases)
