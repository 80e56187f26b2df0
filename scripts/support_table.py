"""Write the table of docs/support.md from the registry. Run it after changing a pool."""

import contextlib
import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path

from ckprof.instances.library.families import FAMILIES
from ckprof.instances.library.registry import CPU_POOL, GPU_POOLS, registered
from ckprof.ops import InputError, Signature
from ckprof.ops.dtypes import DTYPES
from ckprof.ops.fused import KINDS
from ckprof.ops.layouts import LAYOUTS
from ckprof.ops.signature import DIRECTIONS, RANKS

PAGE = Path(__file__).resolve().parent.parent / "docs" / "support.md"
_BEGIN, _END = "<!-- scripts/support_table.py writes this. -->", "<!-- End of what it writes. -->"
_AXES: dict[str, Sequence[str]] = {
    "pool": (*GPU_POOLS, CPU_POOL),
    "rank": tuple(map(str, RANKS)),
    "layout": tuple(LAYOUTS),
    "type": tuple(DTYPES),
    "fused": ("none", *KINDS),
}

# Some values of each axis. It stands for every combination of them.
Box = tuple[frozenset[str], ...]


def registered_points(direction: str) -> dict[str, set[Box]]:
    """Each family's combinations, one to a box."""
    points = defaultdict(set)
    for values in itertools.product(*_AXES.values()):
        pool, rank, layout, dtype, fused = values
        with contextlib.suppress(InputError):
            kind = None if fused == "none" else fused
            for instance in registered(pool, Signature(direction, int(rank), dtype, layout, kind)):
                points[instance.family].add(tuple(frozenset([value]) for value in values))
    return points


def merged(boxes: set[Box]) -> set[Box]:
    """Join the boxes that differ along one axis alone, an axis at a time."""
    for name in ("fused", "rank", "layout", "type", "pool"):
        axis = list(_AXES).index(name)
        joined: dict[Box, frozenset[str]] = defaultdict(frozenset)
        for box in boxes:
            joined[box[:axis] + box[axis + 1 :]] |= box[axis]
        boxes = {(*rest[:axis], values, *rest[axis:]) for rest, values in joined.items()}
    return boxes


def _cell(values: frozenset[str], axis: Sequence[str]) -> str:
    present = [value for value in axis if value in values]
    absent = [value for value in axis if value not in values]
    if not absent:
        return "all"
    return f"all but {', '.join(absent)}" if len(present) > 2 * len(absent) else ", ".join(present)


def _lines() -> Iterator[str]:
    yield f"| direction | family | {' | '.join(_AXES)} |"
    yield "|---" * (2 + len(_AXES)) + "|"
    for direction in DIRECTIONS:
        points = registered_points(direction)
        for family in filter(points.__contains__, FAMILIES):
            rows = (map(_cell, box, _AXES.values()) for box in merged(points[family]))
            yield from sorted(f"| {direction} | `{family}` | {' | '.join(row)} |" for row in rows)


def current_page() -> str:
    page = PAGE.read_text("utf-8")
    before, after = page[: page.index(_BEGIN)], page[page.index(_END) :]
    return "\n".join([before + _BEGIN, "", *_lines(), "", after])


if __name__ == "__main__":
    PAGE.write_text(current_page(), "utf-8")
