"""The problems of one set of sizes, in each direction, type and layout that a source asks for.

Other tools have types and layouts that ckprof lacks. Those problems are left out and counted.
"""

import itertools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from ckprof.ops import Problem
from ckprof.profiler.shapes.entries import Replaced, Shape


class Lack(NamedTuple):
    """A type or layout that ckprof lacks, as its source writes it."""

    text: str


def varied(
    sizes: Mapping[str, Any],
    directions: Sequence[str],
    dtypes: Iterable[str | Lack],
    layouts: Iterable[str | Lack],
    replaced: Replaced,
) -> Shape:
    """Lists multiply. With no `directions`, the command's default applies."""
    problems, lacking = [], []
    for direction, dtype, layout in itertools.product(
        directions or ["fwd"],
        ["fp32"] if replaced.dtype else dict.fromkeys(dtypes),
        ["NHWGC"] if replaced.layout else dict.fromkeys(layouts),
    ):
        if isinstance(dtype, Lack):
            lacking.append(f"the type {dtype.text[:60]}")
        elif isinstance(layout, Lack):
            lacking.append(f"the layout {layout.text[:60]}")
        else:
            problems.append(Problem(**sizes, direction=direction, dtype=dtype, layout=layout))
    return Shape(tuple(problems), directed=bool(directions), lacking=tuple(lacking))
