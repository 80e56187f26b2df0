"""One row of results."""

from dataclasses import dataclass, fields

from ckprof.ops import Problem
from ckprof.ops.problem import SPATIAL_FIELDS, join_sizes

COUNT_COLUMNS = ("G", "N", "K", "C")
_WORD_COLUMNS = ("direction", "dtype", "layout", "fused")
SHAPE_COLUMNS = ("name", *COUNT_COLUMNS, *SPATIAL_FIELDS, *_WORD_COLUMNS, "count")
FORMAT = 2
# Format 1 lacks these columns, and they read as empty. A new column is listed here.
ADDED_COLUMNS = ("code", "waived")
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
    tflops: float | None = None
    gb_s: float | None = None
    floor_us: float | None = None
    vendor_us: float | None = None
    speedup: float | None = None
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
        return [*cells_of(self.problem), *(getattr(self, name) for name in _OWN_COLUMNS)]


_OWN_COLUMNS = tuple(spec.name for spec in fields(Result)[1:])
COLUMNS = SHAPE_COLUMNS + _OWN_COLUMNS
FORMAT_1_COLUMNS = tuple(name for name in COLUMNS if name not in ADDED_COLUMNS)
FORMAT_1_HEADER = ",".join(FORMAT_1_COLUMNS) + "\n"
