"""The formats of a list of shapes, told apart by content."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

from ckprof.ops import InputError
from ckprof.profiler.csvtext import column_names, normal, read_table
from ckprof.profiler.results.row import FORMAT
from ckprof.profiler.shapes.fields import ALIASES, FIELDS, REQUIRED

_KEYS = column_names(FIELDS, ALIASES)
_KEYED_LINE = re.compile(r"^\s*(?=[^#\n]*\binput\s*=)[A-Za-z_]+\s*=", re.IGNORECASE | re.MULTILINE)


@dataclass(frozen=True)
class Entry:
    """A shape as a source states it. A results file `restates` its problem on every row."""

    place: str
    cells: dict[str, str]
    restates: bool = False


def entries_in(text: str, source: str) -> Iterator[Entry]:
    if _KEYED_LINE.search(text):
        for number, line in enumerate(text.splitlines(), 1):
            if line.strip() and not line.lstrip().startswith("#"):
                yield keyed_entry(line, f"{source}:{number}")
        return
    columns = (*FIELDS, "instance", "format")
    for number, cells in read_table(text, source, columns, REQUIRED, ALIASES):
        results = "instance" in cells and "format" in cells
        if results and cells["format"].isdecimal() and int(cells["format"]) > FORMAT:
            raise InputError(f"{source}:{number}: format {cells['format']} needs a newer ckprof")
        yield Entry(f"{source}:{number}", cells, restates=results)


def keyed_entry(line: str, place: str) -> Entry:
    """`N=8 C=256 K=819 input=100x100 filter=3x3 pad=1`."""
    cells: dict[str, str] = {}
    # A comma separates words too, except among a fused operation's own values.
    for word in re.sub(r"\s*=\s*", "=", line).split():
        for pair in [word] if word.lower().startswith("fused=") else re.split("[,;]", word):
            key, equals, value = pair.partition("=")
            if not pair:
                continue
            if not (equals and value):
                raise InputError(f"{place}: expected key=value, as in N=8, not {pair[:40]!r}")
            if (name := _KEYS.get(normal(key))) is None:
                raise InputError(f"{place}: unknown key {key!r}; choose from {', '.join(FIELDS)}")
            if name in cells:
                raise InputError(f"{place}: {name} is given twice")
            cells[name] = value.rstrip(",;")
    return Entry(place, cells)
