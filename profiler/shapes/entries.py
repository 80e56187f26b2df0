"""What the reader of each format is given, and what it gives back."""

import io
import itertools
from collections import Counter
from collections.abc import Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import IO, NamedTuple

from ckprof.ops import InputError, Problem
from ckprof.profiler.core.csvtext import not_text
from ckprof.profiler.shapes import limits, streams

# Far below the longest line allowed, so that only a block's last line can be too long.
_BLOCK = 2**16

# Why a line gave no problem, in the words of the note that counts them.
OTHER_OPERATION = "about other operations"
OTHER_TEXT = "of other text"
SEARCH = "of MIOpen's algorithm search"
UNMATCHED = "that --match leaves out"


class Shape(NamedTuple):
    """One convolution, in each direction, type and layout that its source asks for.

    Unless it is `directed` and `typed`, the source names none, and the command's default applies.
    `lacking` has what ckprof lacks for each problem that is left out, and `ignored` what the
    problems do not express.
    """

    problems: tuple[Problem, ...]
    directed: bool = True
    typed: bool = True
    lacking: tuple[str, ...] = ()
    ignored: tuple[str, ...] = ()


class Replaced(NamedTuple):
    """A type or layout that an option replaces need not be one that ckprof knows."""

    dtype: bool = False
    layout: bool = False


class Entry(NamedTuple):
    """A results file `restates` its problem on every row, and a `search` in a log is not a call.

    A table's row has its `name` here, so that rows which differ in nothing else share a Shape.
    """

    source: str
    line: int
    shape: Shape
    name: str = ""
    restates: bool = False
    search: bool = False
    repeats: int = 1


@dataclass
class Remarks:
    """What was read past: lines and problems by reason, and the names of options and columns."""

    skipped: Counter[str] = field(default_factory=Counter)
    lacking: Counter[str] = field(default_factory=Counter)
    ignored: dict[str, None] = field(default_factory=dict)


@dataclass
class Reading:
    """The state of one source and all that it includes.

    `unended` is the place of a last line that has no line end.
    """

    remarks: Remarks
    replaced: Replaced
    size: int = 0
    includes: int = 0
    unended: tuple[str, int] | None = None

    def opened(self, path: str, source: str) -> AbstractContextManager[streams.Stream]:
        def count(size: int) -> None:
            self.size += size
            if self.size > limits.SOURCE_BYTES:
                raise streams.too_large(source)

        return streams.opened(path, source, count)

    def lines(self, text: IO[str], source: str) -> Iterator[str]:
        """A block at a time, so that a long log is never held whole."""
        return itertools.chain.from_iterable(self._blocks(text, source))

    def _blocks(self, text: IO[str], source: str) -> Iterator[list[str]]:
        number = 0
        while block := text.read(_BLOCK) + text.readline(limits.LINE_CHARACTERS + 1):
            lines = io.StringIO(block).readlines()
            if not number and "\0" in lines[0]:
                raise not_text(source)
            number += len(lines)
            if len(lines[-1].removesuffix("\n")) > limits.LINE_CHARACTERS:
                raise too_long(source, number)
            if block[-1] != "\n":
                self.unended = source, number
            yield lines


def too_long(source: str, line: int) -> InputError:
    return InputError(
        f"{source}:{line}: the line is longer than the limit of"
        f" {limits.LINE_CHARACTERS:,} characters"
    )
