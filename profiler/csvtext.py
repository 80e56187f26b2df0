"""CSV as spreadsheets save it and people type it, and CSV that is safe to open in a spreadsheet."""

import csv
import io
import os
import re
import sys
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from pathlib import Path

from ckprof.ops import InputError

_SEPARATORS = ",;\t|"
# A spreadsheet runs a cell that starts like this as a formula, unless an apostrophe comes first.
_FORMULA = re.compile(r"['\s]*[=+\-@]")


def read_text(source: str | os.PathLike[str]) -> str:
    """A file, or standard input for `-`."""
    try:
        data = sys.stdin.buffer.read() if source == "-" else Path(source).read_bytes()
        return data.decode("utf-8-sig")
    except OSError as error:
        raise InputError(f"cannot read {source}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise InputError(f"{source} is not UTF-8 text; save it as CSV UTF-8") from None


def column_names(names: Iterable[str], aliases: Mapping[str, str] | None = None) -> dict[str, str]:
    """Each name by its spelling in `normal` form."""
    return {normal(name): name for name in names} | dict(aliases or {})


def normal(name: str) -> str:
    return re.sub(r"[\s_-]+", "_", name.strip(' \t#"').lower())


def read_table(
    text: str,
    source: str,
    columns: Sequence[str],
    required: Collection[str],
    aliases: Mapping[str, str] | None = None,
) -> Iterator[tuple[int, dict[str, str]]]:
    """Each row's line number and known cells. What stands above the header is skipped."""
    known = column_names(columns, aliases)
    lines = io.StringIO(text, newline="").readlines()
    try:
        start, separator, header = _find_header(lines, source, known, required)
        reader = csv.reader(lines[start:], delimiter=separator, skipinitialspace=True)
        for row in reader:
            line, cells = start + reader.line_num, [_unescaped(cell.strip()) for cell in row]
            names = [known.get(normal(cell)) for cell in cells]
            if not any(cells) or names == header or _is_comment(cells, header):
                continue
            if any(cells[len(header) :]):
                raise InputError(
                    f"{source}:{line}: {len(cells)} cells, but the header has {len(header)};"
                    f" quote a cell that holds {separator!r}"
                )
            cells += [""] * (len(header) - len(cells))
            yield line, {name: cell for name, cell in zip(header, cells, strict=False) if name}
    except csv.Error as error:
        raise InputError(f"{source} is not valid CSV: {error}") from None


def _find_header(
    lines: Sequence[str], source: str, known: Mapping[str, str], required: Collection[str]
) -> tuple[int, str, list[str | None]]:
    nearest, missing = 0, list(required)
    for number, line in enumerate(lines, 1):
        for separator in _SEPARATORS:
            cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])
            header = [known.get(normal(cell)) for cell in cells]
            absent = [name for name in required if name not in header]
            if not absent:
                if twice := {name for name in header if name and header.count(name) > 1}:
                    raise InputError(f"{source}:{number}: the column {min(twice)} appears twice")
                return number, separator, header
            if len(absent) < len(missing):
                nearest, missing = number, absent
    if nearest:
        raise InputError(f"{source}:{nearest}: the header lacks the column {', '.join(missing)}")
    raise InputError(f"{source} has no header with the columns {', '.join(required)}")


def _is_comment(cells: Sequence[str], header: Sequence[str | None]) -> bool:
    """A full row whose name starts with # is a row: `#1` is a name that people give."""
    return cells[0].startswith("#") and (header[0] != "name" or not any(cells[2:]))


def _unescaped(cell: str) -> str:
    return cell[1:] if cell.startswith("'") and _FORMULA.match(cell) else cell


def real_number(name: str, cell: str) -> float | int:
    """NaN for an empty cell. A decimal comma is a point: these files have no thousands marks."""
    try:
        return int(cell) if cell.isdecimal() else float(cell.replace(",", ".") or "nan")
    except ValueError:
        raise InputError(f"{name} must be a number, not {cell!r}") from None


def csv_lines(rows: Iterable[Sequence[object]]) -> str:
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(map(_cell, row) for row in rows)
    return text.getvalue()


def _cell(value: object) -> object:
    if isinstance(value, str):
        return f"'{value}" if _FORMULA.match(value) else value
    if isinstance(value, float):
        return f"{value:.6g}"
    return int(value) if isinstance(value, bool) else value
