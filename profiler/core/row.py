"""One row of results."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, fields

from ckprof.ops import Problem
from ckprof.ops.problem import SPATIAL_FIELDS, join_sizes
from ckprof.profiler.core.csvtext import first_row

COUNT_COLUMNS = ("G", "N", "K", "C")
_WORD_COLUMNS = ("direction", "dtype", "layout", "fused")
SHAPE_COLUMNS = ("name", *COUNT_COLUMNS, *SPATIAL_FIELDS, *_WORD_COLUMNS, "count")
FORMAT = 2
FORMAT_1_HEADER = (
    "name,G,N,K,C,filter,input,stride,dilation,left_pad,right_pad,direction,dtype,layout,fused,"
    "count,instance,family,pool,split_k,status,reason,best,margin_pct,time_us,noise_pct,samples,"
    "launches,tflops,gb_s,floor_us,vendor_us,speedup,vendor_note,workspace_bytes,deterministic,"
    "max_error,throttled,device,cache,settings,versions,label,timestamp,command,format\n"
)
FORMAT_1_COLUMNS = tuple(FORMAT_1_HEADER.strip().split(","))
# A spreadsheet's first screen: the outcome, and then whose it is.
_FIRST_COLUMNS = (
    *("name", "best", "status", "time_us", "vendor_us", "speedup", "saved_us", "count"),
    *("tflops", "gb_s", "floor_us", "instance", "split_k"),
)
PASSING = ("ok", "unverified")


def cells_of(problem: Problem) -> list[object]:
    """The values of SHAPE_COLUMNS."""
    return [
        problem.name,
        *(getattr(problem, name) for name in COUNT_COLUMNS),
        *(join_sizes(getattr(problem, name)) for name in SPATIAL_FIELDS),
        *(str(getattr(problem, name) or "") for name in _WORD_COLUMNS),
        problem.count,
    ]


def labels_rejoined(lines: Iterable[str]) -> Iterator[str]:
    """Format 1 left a carriage return in a label unquoted, where it ends the line."""
    rest = iter(lines)
    yield (first := next(rest, ""))
    if first != FORMAT_1_HEADER:
        yield from rest
        return
    for line in rest:
        joined = 0
        while _ends_in_label(line) and (more := next(rest, "")):
            line, joined = line.rstrip("\r\n") + " " + more, joined + 1
        # Empty lines keep the numbers of the later ones.
        yield from (line, *["\n"] * joined)


def _ends_in_label(line: str) -> bool:
    cells = len(first_row(line, ","))
    return cells == FORMAT_1_COLUMNS.index("label") + 1 and line.count('"') % 2 == 0


def entry_name(instance: str, split_k: int | None) -> str:
    """A row's key: the instance's name with its split factor, unique within a problem."""
    return f"{instance} split_k={split_k}" if split_k and split_k > 1 else instance


def words_of(cell: str) -> dict[str, str]:
    """The `key=value` words of a `settings`, `versions` or `code` cell."""
    return {key: value for key, _, value in (word.partition("=") for word in cell.split())}


@dataclass(frozen=True)
class Result:
    """A problem, an instance, how it went, and the conditions. docs/results.md has each field."""

    problem: Problem
    instance: str = ""
    family: str = ""
    pool: str = ""
    split_k: int | None = None
    status: str = "ok"
    reason: str = ""
    best: bool = False
    margin_pct: float | None = None
    time_us: float | None = None
    noise_pct: float | None = None
    samples: int = 0
    launches: int | None = None
    host_us: float | None = None
    registers: int | None = None
    spill_bytes: int | None = None
    shared_bytes: int | None = None
    tflops: float | None = None
    gb_s: float | None = None
    floor_us: float | None = None
    vendor_us: float | None = None
    speedup: float | None = None
    saved_us: float | None = None
    vendor_note: str = ""
    workspace_bytes: int | None = None
    deterministic: bool | None = None
    max_error: float | None = None
    throttled: bool | None = None
    device: str = ""
    cache: str = ""
    settings: str = ""
    versions: str = ""
    label: str = ""
    timestamp: str = ""
    command: str = ""
    code: str = ""
    waived: str = ""
    format: int = FORMAT

    @property
    def key(self) -> str:
        return entry_name(self.instance, self.split_k)

    def cells(self) -> list[object]:
        """The values of COLUMNS."""
        shape = dict(zip(SHAPE_COLUMNS, cells_of(self.problem), strict=True))
        return [shape[name] if name in shape else getattr(self, name) for name in COLUMNS]


def waivers_of(rows: Iterable[Result]) -> list[str]:
    """The checks that `--waive` spared any of these rows."""
    cells = dict.fromkeys(row.waived for row in rows)
    return list(dict.fromkeys(check for cell in cells for check in cell.split(",") if check))


_OWN_COLUMNS = tuple(spec.name for spec in fields(Result)[1:])
COLUMNS = tuple(dict.fromkeys(_FIRST_COLUMNS + SHAPE_COLUMNS + _OWN_COLUMNS))
# In a file of format 1, these read as empty.
ADDED_COLUMNS = tuple(name for name in COLUMNS if name not in FORMAT_1_COLUMNS)
