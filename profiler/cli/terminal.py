"""Lines and tables on stdout."""

import re
import sys
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import click

from ckprof.profiler.core.notes import printable

if TYPE_CHECKING:
    from rich.console import Console, ConsoleOptions, RenderResult
    from rich.measure import Measurement

_PIPED_WIDTH = 1000
_COLUMN_GAP = 2


def comment(text: str) -> str:
    """A line of a config file, which users' text cannot break out of."""
    return "# " + printable(text).replace("\n", " ")


def print_lines(lines: Iterable[str]) -> None:
    for line in lines:
        click.echo(line)


def is_narrow(columns: int) -> bool:
    from rich.console import Console

    return sys.stdout.isatty() and Console().width < columns


def fits(columns: Iterable[Iterable[str]]) -> bool:
    """Whether `print_table` would fold no cell of these columns."""
    from rich.cells import cell_len

    widths = [max(cell_len(printable(cell)) for cell in column) for column in columns]
    return not is_narrow(sum(widths) + _COLUMN_GAP * (len(widths) - 1))


@dataclass(frozen=True)
class _Cell:
    """Text that folds after a hyphen too: cut anywhere else, a name's numbers are misread."""

    text: str

    def __rich_measure__(self, console: "Console", options: "ConsoleOptions") -> "Measurement":
        from rich.text import Text

        return Text(self.text).__rich_measure__(console, options)

    def __rich_console__(self, console: "Console", options: "ConsoleOptions") -> "RenderResult":
        from rich.cells import cell_len
        from rich.text import Text

        lines = [""]
        for word in re.split(r"(?<=[- ])", self.text):
            if lines[-1] and cell_len(lines[-1] + word.rstrip()) > options.max_width:
                lines.append("")
            lines[-1] += word
        yield Text("\n".join(line.rstrip() for line in lines))


def print_table(
    headers: Sequence[str], rows: Iterable[tuple[Sequence[str], str]], left: int
) -> None:
    """Each row comes with its style. The first `left` columns are text, which folds to fit."""
    from rich import box
    from rich.console import Console
    from rich.table import Table

    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for number, header in enumerate(headers):
        if number < left:
            table.add_column(header, overflow="fold")
        else:
            table.add_column(header, justify="right", no_wrap=True)
    for cells, style in rows:
        table.add_row(*(_Cell(printable(cell)) for cell in cells), style=style)
    Console(width=None if sys.stdout.isatty() else _PIPED_WIDTH).print(table)
