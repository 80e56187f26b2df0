"""A comparison in words and cells, which the terminal, Markdown, JUnit and the report all show."""

from collections import Counter
from dataclasses import dataclass

from ckprof.profiler.compare.runs import Run
from ckprof.profiler.compare.verdict import Change, Comparison, Finding, Kind
from ckprof.profiler.results.junit import Case, group_of, junit_of_cases

_CAUSES = {
    Kind.BROKEN: "newly wrong, crashed or timed out",
    Kind.MISSING: "missing",
    Kind.LOST: "without a winner",
}
_SKIPPED = (Kind.ADDED, Kind.UNJUDGED)


@dataclass(frozen=True)
class Summary:
    """Only `origin`, `subjects`, `subject` and a finding's detail hold users' text."""

    found: Comparison

    @staticmethod
    def origin(run: Run) -> str:
        return f"{run.title} ({', '.join(run.values('label') + run.values('device'))})"

    @property
    def verdict(self) -> str:
        counts = Counter(finding.kind for finding in self.found.findings)
        causes = {"slower": sum(change.fails for change in self.found.changes)}
        causes |= {words: counts[kind] for kind, words in _CAUSES.items()}
        listed = "; ".join(f"{count} {words}" for words, count in causes.items() if count)
        return f"FAIL: {listed}" if listed else "PASS: no regression"

    @property
    def totals(self) -> list[str]:
        changes, rules = self.found.changes, self.found.rules
        if not changes:
            return ["no times were compared"]
        verdicts = Counter(change.verdict for change in changes)
        excused = sum(change.excused for change in changes)
        return [
            f"{len(changes)} {rules.by}{'s' * (len(changes) > 1)}: {verdicts['faster']} faster,"
            f" {verdicts['slower']} slower{f' ({excused} throttled)' * bool(excused)},"
            f" {verdicts['same']} the same (threshold {rules.threshold_pct:g}%)",
            f"speed-up of NEW over OLD: geometric mean {self.found.speedup:.3f};"
            f" NEW wins {sum(change.ratio < 1 for change in changes)},"
            f" OLD wins {sum(change.ratio > 1 for change in changes)}",
        ]

    @property
    def subject_headers(self) -> list[str]:
        return ["problem", "instance"] if self.found.rules.by == "instance" else ["problem"]

    def subjects(self, change: Change) -> list[str]:
        return [self.found.labels[change.new.problem], change.subject][: len(self.subject_headers)]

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
                    change.subject or "best time",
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
                        (finding.subject or "any instance") if broken else "best time",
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
        return junit_of_cases("ckprof compare", cases)
