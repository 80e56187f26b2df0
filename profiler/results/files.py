"""Results on disk."""

import contextlib
import os
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Self, TextIO

from ckprof.ops import InputError
from ckprof.profiler.csvtext import csv_lines
from ckprof.profiler.results.row import COLUMNS, Result


class ResultsFile:
    """Opened before any work, so a bad path fails first. What it held stays until a row comes."""

    def __init__(self, path: str, overwrite: bool) -> None:
        self._path = Path(path)
        self._started = False
        self._created = path != "-" and not os.path.lexists(path)
        self._file: TextIO = sys.stdout
        if path == "-":
            return
        if self._path.is_file() and not overwrite:
            raise InputError(f"{path} exists; pass --overwrite to replace it")
        try:
            self._file = self._path.open("a", encoding="utf-8", errors="replace", newline="")
        except OSError as error:
            raise InputError(f"cannot write {path}: {error.strerror}") from None

    def write(self, rows: Iterable[Result]) -> None:
        """One problem's rows, in one write."""
        lines = [row.cells() for row in rows]
        try:
            if not self._started and self._file is not sys.stdout and self._path.is_file():
                self._file.truncate(0)
            self._file.write(csv_lines(lines if self._started else [list(COLUMNS), *lines]))
            self._file.flush()
        except BrokenPipeError:
            raise
        except OSError as error:
            raise InputError(f"cannot write {self._path}: {error.strerror}") from None
        self._started = True

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        if self._file is not sys.stdout:
            # Closing retries a write that failed, and that failure has been reported.
            with contextlib.suppress(OSError):
                self._file.close()
        if self._created and not self._started:
            self._path.unlink(missing_ok=True)
