"""Notes, warnings and progress. They go to stderr, because stdout is for results."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from rich.progress import Progress


def printable(text: str) -> str:
    """Users' text, with control characters spelt out so that a terminal does not obey them."""
    return "".join(c if c.isprintable() or c == "\n" else repr(c)[1:-1] for c in text)


def note(text: str) -> None:
    # A progress bar takes over sys.stderr, to print above itself.
    print(printable(text), file=sys.stderr)


def warn(text: str) -> None:
    note(f"warning: {text}")


@contextmanager
def progress_bar(total: int) -> "Iterator[Progress]":
    """One task. It shows only on a terminal."""
    from rich import progress
    from rich.console import Console

    with progress.Progress(
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.MofNCompleteColumn(),
        progress.TimeElapsedColumn(),
        console=Console(stderr=True),
        transient=True,
        redirect_stdout=False,
        disable=not sys.stderr.isatty(),
    ) as bar:
        bar.add_task("", total=total)
        yield bar
