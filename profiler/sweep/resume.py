"""What an interrupted run left in a file, and how much of it can stay.

A run appends a problem at a time, so only the end of its file can be torn. Only the end is ever
cut: anything else amiss is someone's edit, and is refused.
"""

import itertools
from collections.abc import Callable, Collection, Iterator, Sequence
from pathlib import Path

from ckprof.ops import InputError, Problem
from ckprof.ops.errors import file_errors
from ckprof.profiler.core.offers import Offer
from ckprof.profiler.core.row import FORMAT, FORMAT_1_COLUMNS, Result
from ckprof.profiler.results.files import HEADER
from ckprof.profiler.results.reading import rows_of
from ckprof.profiler.selection.fingerprint import changed_code

_HEADER = HEADER.encode()
_ROW_END = f",{FORMAT}\n".encode()


class Stored:
    """A file's whole rows, by problem. Nothing here changes the file: `size` is what to keep."""

    def __init__(self, path: str) -> None:
        self.path = path
        with file_errors("read", path):
            data = Path(path).read_bytes()
        if data.startswith(",".join(FORMAT_1_COLUMNS).encode()):
            raise self.refusal(
                "it has format 1, which does not record the code that was measured; write to a"
                " new file. The other commands still read this one"
            )
        if not data.startswith(_HEADER) and not _HEADER.startswith(data):
            raise self.refusal(
                "it does not start with the header that ckprof writes, so a spreadsheet has saved"
                " it again, or it holds no results of this format; resume the original, or write"
                " to a new file"
            )
        self._records = list(_whole_records(data))
        if _ROW_END in data[self.size :]:
            raise self.refusal("a quotation mark in it is never closed")
        self.rows: dict[Problem, list[Result]] = {}
        for row in self._parsed(self._records[1:]):
            self.rows.setdefault(row.problem, []).append(row)

    @property
    def size(self) -> int:
        return sum(map(len, self._records))

    def all_rows(self) -> Iterator[Result]:
        return itertools.chain.from_iterable(self.rows.values())

    def refusal(self, cause: str) -> InputError:
        return InputError(f"cannot resume {self.path}: {cause}")

    def _parsed(self, records: Sequence[bytes]) -> list[Result]:
        try:
            return list(rows_of(b"".join([_HEADER, *records]).decode(), self.path))
        except UnicodeDecodeError:
            raise self.refusal("it is not UTF-8 text, so another program has saved it") from None

    def check_settings(self, summary: str) -> None:
        summary = summary.encode(errors="replace").decode()
        for stored in {row.settings for row in self.all_rows()} - {summary.strip()}:
            raise self.refusal(f"it was measured with other settings: {_changes(stored, summary)}")

    def check_device(self, model: str) -> None:
        for stored in {row.device for row in self.all_rows()} - {model.strip()}:
            raise self.refusal(f"it was measured on another device: {stored}, not {model}")

    def check_code(self, code: str) -> None:
        for stored in {row.code for row in self.all_rows()} - {code}:
            raise self.refusal(
                f"it was measured before a change in {changed_code(stored, code) or 'the code'};"
                " undo the change, or measure again with --overwrite"
            )

    def drop_last(self, problems: Collection[Problem]) -> list[Problem]:
        """Cut these problems off the end. Returns those that have rows further up, too."""
        left = {problem: len(self.rows[problem]) for problem in problems}
        while any(left.values()):
            last = [row.problem for row in self._parsed(self._records[-1:])]
            if not all(problem in left for problem in last):
                break
            self._records.pop()
            for problem in last:
                left[problem] -= 1
        for problem in problems:
            del self.rows[problem]
        return [problem for problem in problems if left[problem]]


def _whole_records(data: bytes) -> Iterator[bytes]:
    """A record ends at a newline outside quotes."""
    lines, quotes = [], 0
    for line in data.split(b"\n")[:-1]:
        lines.append(line + b"\n")
        quotes += line.count(b'"')
        if quotes % 2 == 0:
            yield b"".join(lines)
            lines = []


def _changes(stored: str, wanted: str) -> str:
    old, new = stored.split(), wanted.split()
    then, now = (" ".join(w for w in a if w not in b) for a, b in ((old, new), (new, old)))
    return f"{then or 'the default'} there, {now or 'the default'} here"


def drop_torn(stored: Stored, offers: Callable[[Problem], Sequence[Offer]]) -> list[Problem]:
    """Cut off, and return, a last problem that lacks the row of an instance that accepts it."""
    lacking: dict[Problem, str] = {}
    last = next(reversed(stored.rows), None)
    for problem, rows in stored.rows.items():
        present = {row.key for row in rows}
        # A row with no instance stands for its whole problem.
        for offer in () if "" in present else offers(problem):
            # A space's combination that proved unfit has no row. At the end, assume the worst.
            due = not offer.why_not and (problem == last or not offer.optional)
            if due and offer.key not in present:
                lacking.setdefault(problem, offer.key)
    if lacking and (len(lacking) > 1 or stored.drop_last(lacking)):
        problem, instance = next(iter(lacking.items()))
        raise stored.refusal(
            f"{problem.name} has no row for {instance}, so rows were removed or the instances have"
            " changed; delete all the rows of a problem to have it measured again"
        )
    return list(lacking)


def check_winners(best: Stored) -> None:
    for problem, rows in best.rows.items():
        if [row.best for row in rows] != [True]:
            raise best.refusal(f"{problem.name} has more than its best row, so this is for --csv")


def drop_unbacked(best: Stored, full: Stored) -> list[Problem]:
    """Cut off, and return, the last winners if the full file has lost their problems."""
    unbacked = [problem for problem in best.rows if problem not in full.rows]
    strangers = best.drop_last(unbacked) + [
        problem
        for problem, (winner,) in best.rows.items()
        if _identity(winner) not in map(_identity, full.rows[problem])
    ]
    if strangers:
        raise best.refusal(
            f"its row for {strangers[0].name} is not in {full.path}; if it is out of date, delete"
            f" it, and --resume makes it again from {full.path}"
        )
    return unbacked


def _identity(row: Result) -> tuple[object, ...]:
    return row.key, row.best, row.time_us, row.timestamp
