"""ckprof's own line: `N=8 C=256 K=819 input=100x100 filter=3x3 pad=1`."""

import re

from ckprof.ops import InputError, Problem
from ckprof.profiler.core.csvtext import column_names, normal
from ckprof.profiler.shapes.entries import Shape
from ckprof.profiler.shapes.fields import ALIASES, FIELDS, LOOSE_ALIASES, arguments_of

_KEYS = column_names(FIELDS, ALIASES | LOOSE_ALIASES)
_SIZE_KEY = re.compile(r"\b(?:[nkc]|input|filter)\s*=", re.IGNORECASE)
# A comma separates pairs too, except inside brackets and among a fused operation's own values.
_PAIR = re.compile(
    r"""(?P<key>(?P<fused>fus(?:ed?|ion|ed_op))|[^\s,;=]*)(?:\s*=\s*(?P<value>
        "[^"]*" | '[^']*' | [(\[][\d\s,]*[)\]] | (?(fused)[^\s;]*|[^\s,;]*)))?[\s,;]*""",
    re.IGNORECASE | re.VERBOSE,
)


def recognises(line: str) -> bool:
    """One size alone is as likely to be a variable of a shell script."""
    return "=" in line and len(_SIZE_KEY.findall(line)) > 1


def shape_of_line(line: str) -> Shape:
    cells: dict[str, str] = {}
    for pair in _PAIR.finditer(line):
        key, value = pair["key"], pair["value"]
        if key.startswith("#"):
            break
        if not key and value is None:
            continue
        if not value:
            raise InputError(f"expected key=value, as in N=8, not {pair[0].strip()[:40]!r}")
        if (name := _KEYS.get(normal(key))) is None:
            raise InputError(f"unknown key {key[:40]!r}; choose from {', '.join(FIELDS)}")
        if name in cells:
            raise InputError(f"{name} is given twice")
        cells[name] = value[1:-1] if value[0] == value[-1] in "\"'" else value.rstrip(",")
    return shape_of_cells(cells)


def shape_of_cells(cells: dict[str, str]) -> Shape:
    arguments = arguments_of(cells)
    return Shape((Problem(**arguments),), "direction" in arguments, "dtype" in arguments)
