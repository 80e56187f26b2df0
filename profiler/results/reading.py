"""Results read back from disk."""

import os
from typing import TYPE_CHECKING

from ckprof.ops import InputError
from ckprof.profiler.csvtext import read_table, read_text, real_number
from ckprof.profiler.results.row import COLUMNS, FORMAT, NUMERIC_COLUMNS

if TYPE_CHECKING:
    import pandas


def read_results(path: str | os.PathLike[str]) -> "pandas.DataFrame":
    """A results file as a table. Text stays text, and an empty number is NaN."""
    import pandas

    rows = []
    for line, cells in read_table(read_text(path), str(path), COLUMNS, required=COLUMNS):
        try:
            numbers = {name: real_number(name, cells[name]) for name in NUMERIC_COLUMNS}
            if numbers["format"] != FORMAT:
                raise InputError(
                    f"format {cells['format']!r} is not {FORMAT}, which this ckprof reads"
                )
        except InputError as error:
            raise InputError(f"{path}:{line}: {error}") from None
        rows.append(cells | numbers)
    return pandas.DataFrame(rows, columns=list(COLUMNS))
