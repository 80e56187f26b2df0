"""CSV as spreadsheets save it and people type it, and CSV that is safe to open in a spreadsheet."""

import csv
import io
import itertools
import os
import re
import sys
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from ckprof.ops import InputError
from ckprof.ops.errors import file_errors

_SEPARATORS = ",;\t|"
_SPREADSHEET_ERROR = re.compile(r"#(?:[A-Z/0]+[!?]|N/A|#+)")
_LONGEST_HEADER = 20_000
# A spreadsheet runs a cell that starts like this as a formula, unless an apostrophe comes first.
_FORMULA = re.compile(r"['\s]*[=+\-@]")


def read_text(source: str | os.PathLike[str]) -> str:
    """A file, or standard input for `-`."""
    with file_errors("read", source):
        data = sys.stdin.buffer.read() if source == "-" else Path(source).read_bytes()
    try:
        return data.decode("utf-8-sig")
    except UnicodeDecodeError:
        raise not_text(os.fspath(source)) from None


def not_text(subject: str) -> InputError:
    return InputError(
        f"{subject} is not UTF-8 text; if it is a workbook or has another encoding, save it as"
        " CSV UTF-8"
    )


def column_names(names: Iterable[str], aliases: Mapping[str, str] | None = None) -> dict[str, str]:
    """Each name by its spelling in `normal` form."""
    spellings = {name: name for name in names} | dict(aliases or {})
    return {normal(spelling): name for spelling, name in spellings.items()}


def normal(name: str) -> str:
    return re.sub(r"[\s_-]+", "", name.strip(' \t#"\ufeff').lower())


@dataclass(frozen=True)
class Schema:
    """`known` is made by `column_names`."""

    known: Mapping[str, str]
    required: Collection[str]

    def header(self, line: int, separator: str, cells: Sequence[str]) -> "Header":
        names = [self.known.get(normal(cell)) for cell in cells]
        missing = [name for name in self.required if name not in names]
        unknown = [cell for cell, name in zip(cells, names, strict=True) if not name]
        return Header(self, line, separator, names, missing, unknown)

    def nearest_header(self, lines: Iterable[str]) -> "Header":
        """The first line with every required column, or else the one that lacks the fewest."""
        nearest = self.header(0, ",", [])
        for number, line in enumerate(lines, 1):
            for separator in _SEPARATORS if len(line) <= _LONGEST_HEADER else "":
                header = self.header(number, separator, first_row(line, separator))
                if not header.missing:
                    return header
                nearest = min(nearest, header, key=lambda header: len(header.missing))
        return nearest


@dataclass(frozen=True)
class Header:
    """`names` has None for each column that is `unknown`. `line` is 0 if there is no header."""

    schema: Schema
    line: int
    separator: str
    names: list[str | None]
    missing: list[str]
    unknown: list[str]

    def check(self, source: str) -> None:
        place, missing = f"{source}:{self.line}", ", ".join(self.missing)
        if not self.line:
            raise InputError(f"{source} has no header with the columns {missing}")
        if missing:
            raise InputError(f"{place}: the header lacks the column {missing}")
        if twice := [name for name, times in Counter(self.names).items() if name and times > 1]:
            raise InputError(f"{place}: the column {twice[0]} appears twice")


def first_row(line: str, separator: str) -> list[str]:
    try:
        return cleaned(next(csv.reader([line], delimiter=separator, skipinitialspace=True), []))
    except csv.Error:
        return []


def read_table(
    text: str, source: str, columns: Sequence[str], optional: Sequence[str] = ()
) -> Iterator[tuple[int, dict[str, str]]]:
    """Each row's line number and cells of `columns`. What stands above the header is skipped."""
    lines = io.StringIO(text, newline="").readlines()
    header = Schema(column_names([*columns, *optional]), columns).nearest_header(lines)
    return read_rows(lines, source, header)


def read_rows(
    lines: Iterable[str],
    source: str,
    header: Header,
    on_header: Callable[[Header], None] = lambda header: None,
) -> Iterator[tuple[int, dict[str, str]]]:
    """`lines` start at the top of the file. A later header, as `cat` leaves it, takes over."""
    header.check(source)
    on_header(header)
    for line, cells in _records(lines, source, header):
        if not any(map(str.isdecimal, cells)):
            if not "".join(cells).strip("-:=` "):
                continue
            if not (later := header.schema.header(line, header.separator, cells)).missing:
                header = later
                header.check(source)
                on_header(header)
                continue
        names = header.names
        if _is_comment(cells, names):
            continue
        if any(cells[len(names) :]):
            raise InputError(
                f"{source}:{line}: {len(cells)} cells, but the header has {len(names)};"
                f" quote a cell that holds {header.separator!r}"
            )
        cells += [""] * (len(names) - len(cells))
        yield line, {name: cell for name, cell in zip(names, cells, strict=False) if name}


def _records(lines: Iterable[str], source: str, header: Header) -> Iterator[tuple[int, list[str]]]:
    """The rows under the header, each with the number of its first line."""
    ended = False

    def below() -> Iterator[str]:
        nonlocal ended
        yield from itertools.islice(lines, header.line, None)
        ended = True

    reader = csv.reader(below(), delimiter=header.separator, skipinitialspace=True)
    line = header.line + 1
    try:
        for row in reader:
            # Only an open quote makes the reader look past the last line to finish a row.
            if ended:
                raise InputError(f"{source}:{line}: a quote is never closed")
            yield line, cleaned(row)
            line = header.line + reader.line_num + 1
    except csv.Error as error:
        raise InputError(f"{source}:{line}: not valid CSV, or an open quote: {error}") from None


def cleaned(row: Iterable[str]) -> list[str]:
    """Without surrounding spaces, or the apostrophe that keeps a cell from being a formula."""
    return [_unescaped(cell) if cell[:1] == "'" else cell for cell in map(str.strip, row)]


def _is_comment(cells: Sequence[str], header: Sequence[str | None]) -> bool:
    """A full row is a row if it starts with a name, such as `#1`, or with `#DIV/0!`."""
    if not cells[0].startswith("#"):
        return False
    return not (any(cells[2:]) and (header[0] == "name" or _SPREADSHEET_ERROR.fullmatch(cells[0])))


def _unescaped(cell: str) -> str:
    return cell[1:] if _FORMULA.match(cell) else cell


def csv_lines(rows: Iterable[Sequence[object]]) -> str:
    return "".join(map(_line, rows))


def _line(row: Sequence[object]) -> str:
    # The writer quotes a carriage return only if its own line ending has one.
    csv.writer(text := io.StringIO(), lineterminator="\r\n").writerow(map(_cell, row))
    return text.getvalue().removesuffix("\r\n") + "\n"


def _cell(value: object) -> object:
    if isinstance(value, str):
        return f"'{value}" if _FORMULA.match(value) else value
    if isinstance(value, float):
        return f"{value:.6g}"
    return int(value) if isinstance(value, bool) else value
