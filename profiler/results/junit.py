"""JUnit XML, which CI servers show as passed and failed tests."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from xml.etree import ElementTree

from ckprof.ops import Problem
from ckprof.ops.errors import file_errors
from ckprof.profiler.core.row import PASSING, Result

_DECLARATION = '<?xml version="1.0" encoding="UTF-8"?>\n'
# XML 1.0 cannot hold these even as references, and a crashed kernel's message may have them.
_FORBIDDEN = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]")


@dataclass(frozen=True)
class Case:
    """It passed, unless `failure` names how it failed or it was `skipped`."""

    group: str
    name: str
    message: str = ""
    failure: str = ""
    skipped: bool = False
    command: str = ""


def holds_rows(path: str) -> bool:
    """Whether a file is what `junit_of_rows` writes, or the beginning of that."""
    start = f'{_DECLARATION}<testsuites name="ckprof" '.encode()
    with file_errors("read", path), Path(path).open("rb") as file:
        return start.startswith(file.read(len(start)))


def group_of(problem: Problem) -> str:
    """Names may repeat, and a server merges cases of one name, so the sizes are part of it."""
    values = f" fused={problem.fused}" if problem.fused else ""
    return f"{problem.name}: {problem.shape_text}{values} ({problem.signature})"


def junit_of_rows(rows: Sequence[Result], unfinished: Sequence[Problem] = ()) -> str:
    """A case for each row. One that was not verified has tested nothing, so it is skipped."""
    cases = []
    for row in rows:
        timing = f"{row.time_us:,.2f} us{', the best' * row.best}" if row.time_us else ""
        unverified = row.status == "unverified"
        cases.append(
            Case(
                group_of(row.problem),
                row.key or "any instance",
                message="; ".join(filter(None, ("not verified" * unverified, timing, row.reason))),
                failure="" if row.status in PASSING else row.status,
                skipped=unverified,
                command=row.command,
            )
        )
    for problem in unfinished:
        message = "the run ended before this problem was finished"
        cases.append(Case(group_of(problem), "any instance", message, failure="unfinished"))
    return junit_of_cases("ckprof", cases)


def junit_of_cases(title: str, cases: Sequence[Case]) -> str:
    """The text of a file, to be written as UTF-8."""
    totals = {
        "name": title,
        "tests": str(len(cases)),
        "failures": str(sum(bool(case.failure) for case in cases)),
        "errors": "0",
    }
    root = ElementTree.Element("testsuites", totals)
    skipped = str(sum(case.skipped for case in cases))
    suite = ElementTree.SubElement(root, "testsuite", totals, skipped=skipped)
    for case in cases:
        element = ElementTree.SubElement(suite, "testcase", classname=case.group, name=case.name)
        if case.failure:
            failure = ElementTree.SubElement(
                element, "failure", type=case.failure, message=case.message or case.failure
            )
            repeat = case.command and f"repeat with: {case.command}"
            failure.text = "\n".join(filter(None, (case.message, repeat)))
        elif case.skipped:
            ElementTree.SubElement(element, "skipped", message=case.message)
        elif case.message:
            ElementTree.SubElement(element, "system-out").text = case.message
    ElementTree.indent(root)
    text = ElementTree.tostring(root, encoding="unicode")
    text = _FORBIDDEN.sub(lambda match: ascii(match[0])[1:-1], text)
    return f"{_DECLARATION}{text}\n"
