"""Results read back from disk, as ckprof wrote them or as a spreadsheet saved them again."""

import functools
import io
import itertools
import math
import operator
import os
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import fields
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ckprof.ops import InputError, Problem
from ckprof.ops.errors import choose, file_errors, located
from ckprof.profiler.core.csvtext import Schema, cleaned, column_names, read_table, read_text
from ckprof.profiler.core.row import (
    ADDED_COLUMNS,
    COLUMNS,
    FORMAT,
    FORMAT_1_COLUMNS,
    PASSING,
    SHAPE_COLUMNS,
    Result,
    labels_rejoined,
)
from ckprof.profiler.shapes.fields import arguments_of

if TYPE_CHECKING:
    import pandas

_STATUSES = (*PASSING, "wrong", "crashed", "timeout", "no_memory", "unsupported")
_FLAGS = {"0": False, "1": True, "false": False, "true": True}
_NEVER_EMPTY = ("best", "samples", "device")
# Thousands marks that cannot be decimal marks: 1,234.5 and 1 234, but not 1,234.
_GROUPED = re.compile(
    r"-?\d{1,3}(?P<mark>[\s']|[.,](?=.*[.,]))\d{3}((?P=mark)\d{3})*((?!(?P=mark))[.,]\d+)?"
)
_TELLTALE = ("instance", "status", "time_us")
_HEAD_CHARACTERS = 20_000
_TIMES = ("time_us", "floor_us", "vendor_us")


def read_results(path: str | os.PathLike[str]) -> "pandas.DataFrame":
    """A results file as a table. Text stays text, and an empty number is NaN."""
    return table_of(read_rows(path))


def table_of(rows: Iterable[Result]) -> "pandas.DataFrame":
    import pandas

    lines = [list(map(_as_number, row.cells())) for row in rows]
    return pandas.DataFrame(lines, columns=list(COLUMNS))


def _as_number(value: object) -> object:
    return math.nan if value is None else int(value) if isinstance(value, bool) else value


def read_rows(path: str | os.PathLike[str]) -> list[Result]:
    return list(rows_of(read_text(path), str(path)))


def holds_results(path: str) -> bool:
    """By its header, so that a damaged file or one of a newer format counts too."""
    with file_errors("read", path), Path(path).open(encoding="utf-8", errors="replace") as file:
        head = file.read(_HEAD_CHARACTERS).splitlines()
    return not Schema(column_names(_TELLTALE), _TELLTALE).nearest_header(head).missing


def rows_of(text: str, source: str) -> Iterator[Result]:
    """Every cell is checked, so that a damaged file gives an error and never a verdict."""
    if not re.search(r"\b(format|status|time_us)\b", text, re.IGNORECASE):
        raise InputError(f"{source} is not a results file, which --csv and --best-csv write")
    text = "".join(labels_rejoined(io.StringIO(text, newline="")))
    # A newer format may have other columns, so its number is looked at before they are.
    for line, cells in itertools.islice(read_table(text, source, ["format"]), 1):
        with located(f"{source}:{line}"):
            _check_format(cells["format"])
    yield from _checked_rows(read_table(text, source, FORMAT_1_COLUMNS, ADDED_COLUMNS), source)


def rows_of_table(table: "pandas.DataFrame") -> Iterator[Result]:
    """The inverse of `table_of`. A user may have edited the table, so it gets a file's checks."""
    names = [name for name in COLUMNS if name in table]
    known = table[names].astype(object)
    records = (
        (label, dict(zip(names, cleaned(map(str, values)), strict=True)))
        for label, *values in known.where(known.notna(), "").itertuples(name=None)
    )
    return _checked_rows(records, "the table")


def _checked_rows(
    records: Iterable[tuple[object, dict[str, str]]], source: str
) -> Iterator[Result]:
    """Each record is a row's line number or label, for messages, and its cells by column."""
    # Most cells repeat from row to row, so each distinct one is read once.
    problem_of, check_format = functools.cache(_problem), functools.cache(_check_format)
    readers = [functools.cache(functools.partial(_value, name)) for name in _READERS]
    shape_cells, own_cells = operator.itemgetter(*SHAPE_COLUMNS), operator.itemgetter(*_READERS)
    for line, cells in records:
        with located(f"{source}:{line}"):
            if not (cells["status"] and cells["format"]):
                raise InputError("the row is cut short, or is not a row of results")
            number = check_format(cells["format"])
            for name in ADDED_COLUMNS:
                if name not in cells and number > 1:
                    raise InputError(f"the header lacks the column {name} of format {number}")
                cells.setdefault(name, "")
            values = map(operator.call, readers, own_cells(cells))
            row = Result(problem_of(*shape_cells(cells)), *values)
            _check_row(row)
        yield row


def _check_format(cell: str) -> int:
    number = _whole("format", cell) if cell else FORMAT
    if number > FORMAT:
        raise InputError(
            f"format {number} is newer than format {FORMAT}, which this ckprof reads;"
            " upgrade ckprof"
        )
    if number < 1:
        raise InputError(f"there is no format {number}")
    return number


def _problem(*values: str) -> Problem:
    """An empty cell is an error. A default, as in a shape file, could give another problem."""
    cells = dict(zip(SHAPE_COLUMNS, values, strict=True))
    if empty := [
        name for name, cell in cells.items() if not cell and name not in ("name", "fused")
    ]:
        raise InputError(f"{empty[0]} is empty")
    return Problem(**arguments_of(cells))


def _value(name: str, cell: str) -> Any:
    if not cell and name in _NEVER_EMPTY:
        raise InputError(f"{name} is empty")
    if name == "status":
        return choose(name, cell, _STATUSES)
    if name == "cache":
        return choose(name, cell, ("cold", "hot"))
    reader = _READERS[name]
    return cell if reader is None else reader(name, cell) if cell else None


def _real(name: str, cell: str) -> float:
    grouped = _GROUPED.fullmatch(cell)
    plain = cell.replace(grouped["mark"], "") if grouped else cell
    try:
        number = float(plain.replace(",", "."))
    except ValueError:
        raise InputError(f"{name} must be a number, not {cell!r}") from None
    if name in _TIMES and not 0 < number < math.inf:
        raise InputError(f"{name} must be a positive number, not {cell!r}")
    if name == "saved_us" and not math.isfinite(number):
        raise InputError(f"{name} must be a finite number, not {cell!r}")
    # The error of a wrong output can be NaN.
    if name not in ("max_error", "margin_pct", "saved_us") and not 0 <= number < math.inf:
        raise InputError(f"{name} must be a number of 0 or more, not {cell!r}")
    return number


def _whole(name: str, cell: str) -> int:
    number = _real(name, cell)
    if not number.is_integer():
        raise InputError(f"{name} must be a whole number, not {cell!r}")
    return int(number)


def _flag(name: str, cell: str) -> bool:
    try:
        return _FLAGS[cell.lower() if cell.isalpha() else str(_whole(name, cell))]
    except (KeyError, InputError):
        raise InputError(f"{name} must be 0 or 1, not {cell!r}") from None


def _check_row(row: Result) -> None:
    if row.status in PASSING and not row.instance:
        raise InputError(f"the status is {row.status}, but instance is empty")
    if row.status in PASSING and row.time_us is None and (row.best or row.samples):
        raise InputError("the row was timed, but time_us is empty")
    # A spreadsheet can take the point in 12.345 for a thousands mark. Other cells then disagree.
    if row.time_us:
        for name, stated, implied in (
            ("time_us", row.time_us, row.tflops and row.problem.flops / row.tflops / 1e6),
            ("vendor_us", row.vendor_us, row.speedup and row.speedup * row.time_us),
        ):
            if stated and implied and abs(abs(math.log10(stated / implied)) - 3) < 0.002:
                raise InputError(
                    f"{name} reads as {stated:g}, but the rest of the row gives {implied:g};"
                    " a decimal mark and a thousands mark were confused when it was saved"
                )


_BY_TYPE: dict[object, Callable[[str, str], Any] | None] = {
    str: None,
    float | None: _real,
    **dict.fromkeys((int, int | None), _whole),
    **dict.fromkeys((bool, bool | None), _flag),
}
_READERS = {spec.name: _BY_TYPE[spec.type] for spec in fields(Result)[1:]}
