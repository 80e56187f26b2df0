"""ckProfiler's command lines, with or without the program's and the operation's names."""

import re

from ckprof.ops import InputError
from ckprof.ops.errors import choose
from ckprof.profiler.ckprofiler.operations import OPERATIONS, parse_call
from ckprof.profiler.shapes.entries import Shape

_OPERATIONS = {operation.name: operation for operation in OPERATIONS}
_FORWARD = OPERATIONS[0]
_CONVOLUTION = re.compile(r"grouped_conv|conv\w*_(?:fwd|bwd)", re.IGNORECASE)
_FLAG = re.compile(r" --(?:instance[ =]\S+|list-instances|raw-invocation)(?!\S)")
# CK's table of best instances has the arguments in its first column.
_FIRST_COLUMN = re.compile(r'"?([^;,"#]*)')


def shape_of(arguments: str) -> Shape | None:
    """`arguments` start at the operation. None if it is another one, or only lists instances."""
    name, *words = _FLAG.sub("", " ".join(arguments.split())).split() or [""]
    if not _CONVOLUTION.match(name) or words[3:] == ["--instances"]:
        return None
    operation = _OPERATIONS[choose("ckProfiler convolution", name[:60], _OPERATIONS)]
    if flag := next((word for word in words if word.startswith("--")), None):
        raise InputError(f"{flag[:40]!r} is not a flag of ckProfiler")
    return Shape((parse_call(operation, words).problem,))


def recognises_bare(line: str) -> bool:
    if not line.lstrip('"')[:1].isdecimal():
        return False
    words = _bare_words(line)
    numbers = sum(map(str.isdecimal, words))
    return numbers >= 8 or numbers == len(words) > 2


def shape_of_bare(line: str) -> Shape:
    """Bare arguments are grouped_conv_fwd's."""
    words = _bare_words(line)
    try:
        # A backward operation has as many arguments, with its NDIM in this place.
        if words[6:7] in (["2"], ["3"]):
            raise InputError(f"TIME must be 0 or 1, not {words[6]}")
        return Shape((parse_call(_FORWARD, words).problem,))
    except InputError as error:
        raise InputError(
            f"{error} (bare arguments are read as {_FORWARD.name}'s; for another operation, start"
            " the line with its name)"
        ) from None


def _bare_words(line: str) -> list[str]:
    column = _FIRST_COLUMN.match(line)
    return _FLAG.sub("", " ".join(column[1].split())).split() if column else []
