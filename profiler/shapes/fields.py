"""The named fields of a shape, as a CSV row or a `key=value` line has them."""

import re
from collections.abc import Mapping
from typing import Any

from ckprof.ops import InputError, Problem
from ckprof.ops.problem import SPATIAL_FIELDS, join_sizes

_COUNTS = ("G", "N", "K", "C")
_WORDS = ("direction", "dtype", "layout", "fused")
SHAPE_COLUMNS = ("name", *_COUNTS, *SPATIAL_FIELDS, *_WORDS, "count")
FIELDS = (*SHAPE_COLUMNS, "pad")
REQUIRED = ("N", "K", "C", "filter", "input")
# An unknown column is ignored, so these near misses would silently profile another shape.
ALIASES = {
    "groups": "G",
    "batch": "N",
    "strides": "stride",
    "dilations": "dilation",
    "pads": "pad",
    "padding": "pad",
    "left_pads": "left_pad",
    "leftpad": "left_pad",
    "right_pads": "right_pad",
    "rightpad": "right_pad",
}


def cells_of(problem: Problem) -> list[object]:
    """The values of SHAPE_COLUMNS."""
    return [
        problem.name,
        *(getattr(problem, name) for name in _COUNTS),
        *(join_sizes(getattr(problem, name)) for name in SPATIAL_FIELDS),
        *(str(getattr(problem, name) or "") for name in _WORDS),
        problem.count,
    ]


def arguments_of(cells: Mapping[str, str]) -> dict[str, Any]:
    """Problem's arguments, for the cells that are not empty."""
    given = {name: cells[name] for name in FIELDS if cells.get(name)}
    if missing := [name for name in REQUIRED if name not in given]:
        raise InputError(f"{', '.join(missing)} must be given")
    arguments: dict[str, Any] = dict(given)
    for name, text in given.items():
        if name in (*_COUNTS, "count"):
            arguments[name] = whole_number(name, text)
        elif name in (*SPATIAL_FIELDS, "pad"):
            parts = re.split("[xX\N{MULTIPLICATION SIGN}*]", text)
            if not all(part.strip() for part in parts):
                raise InputError(f"{name} must be whole numbers joined by x, not {text!r}")
            arguments[name] = tuple(whole_number(name, part) for part in parts)
    if pad := arguments.pop("pad", None):
        for side in ("left_pad", "right_pad"):
            if arguments.setdefault(side, pad) != pad:
                raise InputError(f"pad and {side} disagree; give one of them")
    return arguments


def whole_number(name: str, text: str) -> int:
    """`8.0` is 8, as a spreadsheet may save it. `1.000` is 1 or 1000, so it is refused."""
    if number := re.fullmatch(r"([+-]?[0-9]{1,18})(?:[.,]00?)?", text.strip()):
        return int(number[1])
    hint = "; write it without separators" if re.fullmatch(r"\d+([.,\s']\d{3})+", text) else ""
    raise InputError(f"{name} must be a whole number, not {text[:40]!r}{hint}")
