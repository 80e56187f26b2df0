"""Tables: ckprof's shape CSV and results, and CK's data sets."""

import functools
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from ckprof.ops import InputError, Problem
from ckprof.ops.errors import located
from ckprof.profiler.core.csvtext import Header, Schema, column_names, first_row, normal, read_rows
from ckprof.profiler.core.row import COLUMNS, FORMAT, SHAPE_COLUMNS, labels_rejoined
from ckprof.profiler.shapes import limits
from ckprof.profiler.shapes.entries import Entry, Remarks, Shape
from ckprof.profiler.shapes.fields import (
    ALIASES,
    FIELDS,
    LOOSE_ALIASES,
    REQUIRED,
    checked_name,
    whole_number,
)
from ckprof.profiler.shapes.keyed import shape_of_cells

_RESULT_COLUMNS = ("instance", "status", "time_us", "format")
_OWN = Schema(column_names((*FIELDS, *_RESULT_COLUMNS, *LOOSE_ALIASES), ALIASES), REQUIRED)
_OF_RESULTS = column_names(COLUMNS)

_CK_COUNTS = {"Groups": "G", "BatchSize": "N", "OutChannels": "K", "InChannels": "C"}
_CK_SPATIAL = {"Kernel": "filter", "Input": "input", "Output": None, "Stride": "stride"}
_CK_SPATIAL |= {"Dilation": "dilation", "LeftPad": "left_pad", "RightPad": "right_pad"}
_CK_COLUMNS = {
    str(len(axes)): ("NDim", *_CK_COUNTS, *(s + a for s in _CK_SPATIAL for a in axes), "TestName")
    for axes in ("W", "HW", "DHW")
}
_CK = Schema(column_names(_CK_COLUMNS["3"]), ("NDim", *_CK_COUNTS))
_CK_ROW = re.compile(r'"?(?P<rank>[123])"? *(?P<mark>[,;\t])(?: *"?-?[\d.]+"? *(?P=mark)){4}')


def nearest_header(head: Sequence[str]) -> Header:
    own = _OWN.nearest_header(head)
    ck = _CK.nearest_header(head) if own.missing else own
    return min(own, ck, key=lambda header: len(header.missing))


def entries_in(
    lines: Iterable[str], source: str, header: Header, remarks: Remarks
) -> Iterator[Entry]:
    shape_of = shape_of_cells if header.schema is _OWN else _ck_shape
    results = False
    fields: dict[str, str] = {}

    def begin(header: Header) -> None:
        nonlocal results, fields
        names = list(filter(None, header.names))
        results = "instance" in names and any(name in names for name in _RESULT_COLUMNS[1:])
        fields = _fields(names, results)
        unread = (*header.unknown, *(name for name in names if name not in fields.values()))
        for column in unread:
            if column.strip("# ") and not (results and normal(column) in _OF_RESULTS):
                remarks.ignored[f"the column {column[:40]}"] = None

    @functools.lru_cache(limits.REMEMBERED)
    def remembered(columns: tuple[str, ...], *values: str) -> Shape:
        return shape_of(dict(zip(columns, values, strict=True)))

    for line, cells in read_rows(labels_rejoined(lines), source, header, begin):
        with located(f"{source}:{line}"):
            name = checked_name(cells.get("name", ""))
            given = {field: cells[column] for field, column in fields.items() if field != "name"}
            try:
                shape = remembered(tuple(given), *given.values())
            except InputError as error:
                raise InputError(f"{error}{_doubt(fields, given, error)}") from None
            if results and "format" in cells:
                _check_format(cells["format"])
        yield Entry(source, line, shape, name, restates=results)


def _fields(columns: Sequence[str], results: bool) -> dict[str, str]:
    """The column that each field is read from."""
    fields = {name: name for name in columns if name not in (*_RESULT_COLUMNS, *LOOSE_ALIASES)}
    for name, field in LOOSE_ALIASES.items():
        if name in columns and not (results and name in _RESULT_COLUMNS):
            fields.setdefault(field, name)
    return fields


def _doubt(fields: dict[str, str], given: dict[str, str], error: InputError) -> str:
    """A bad value under a loose alias may show that the column means something else."""
    for field, column in fields.items():
        if column != field and repr(given[field]) in str(error):
            return f" (the column {column} is read as {field}; rename it if that is wrong)"
    return ""


def _check_format(cell: str) -> None:
    if not cell:
        raise InputError("this row of results is cut short: it has no format")
    if whole_number("format", cell) > FORMAT:
        raise InputError(f"format {cell} needs a newer ckprof")


def recognises_ck_row(line: str) -> bool:
    """An early data set has no header. Tabs may also separate ckProfiler's bare arguments."""
    row = _CK_ROW.match(line)
    return bool(row and (row["mark"] != "\t" or line.count("\t") + 1 in (20, 27)))


def shape_of_ck_row(line: str) -> Shape:
    row = _CK_ROW.match(line)
    assert row
    cells = first_row(line.rstrip(",;"), row["mark"])
    columns = _CK_COLUMNS[row["rank"]]
    if len(cells) not in (len(columns) - 1, len(columns)):
        raise InputError(
            f"{len(cells)} cells, but a {row['rank']}D row of a CK data set has {len(columns)};"
            f" any other table needs a header with the columns {', '.join(REQUIRED)}"
        )
    return _ck_shape(dict(zip(columns, cells, strict=False)))


def shape_of_own_row(line: str) -> Shape | None:
    """A row as `ckprof shapes` or `--csv` writes it, without its header."""
    cells = first_row(line, ",")
    if len(cells) == len(COLUMNS):
        cells = [cells[COLUMNS.index(name)] for name in SHAPE_COLUMNS]
    if len(cells) < SHAPE_COLUMNS.index("direction") or not all(map(str.isdecimal, cells[1:5])):
        return None
    return shape_of_cells(dict(zip(SHAPE_COLUMNS, cells, strict=False)))


def _ck_shape(cells: dict[str, str]) -> Shape:
    def number(column: str) -> int:
        if not cells.get(column):
            raise InputError(f"{column} must be given")
        return whole_number(column, cells[column])

    if (rank := number("NDim")) not in (1, 2, 3):
        raise InputError(f"NDim must be 1, 2 or 3, not {rank}")
    sizes: dict[str, Any] = {field: number(column) for column, field in _CK_COUNTS.items()}
    for stem, field in _CK_SPATIAL.items():
        if field:
            sizes[field] = [number(stem + axis) for axis in "DHW"[-rank:]]
    problem = Problem(**sizes, name=checked_name(cells.get("TestName", "")))
    return Shape((problem,), directed=False, typed=False)
