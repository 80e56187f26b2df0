"""The files that a run writes. Each write arrives whole, or not at all."""

import contextlib
import fcntl
import io
import os
import stat
import sys
from collections.abc import Iterable
from pathlib import Path

from ckprof.ops import InputError
from ckprof.ops.errors import file_errors
from ckprof.profiler.csvtext import csv_lines
from ckprof.profiler.results.row import COLUMNS, Result

HEADER = csv_lines([COLUMNS])


class OutputFile:
    """Opened before any work, so a bad path fails first. What it held stays until a write comes.

    `-` is stdout.
    """

    def __init__(self, path: str) -> None:
        self.path = path
        self.created = path != "-" and not os.path.lexists(path)
        self.regular = False
        # How much of the file is this run's. None until it has taken the file over.
        self._size: int | None = None
        self._file: io.FileIO | None = None
        self._stdout = sys.stdout
        if path == "-":
            return
        with file_errors("write", path):
            self._file = io.FileIO(path, "a")
        self.regular = stat.S_ISREG(os.fstat(self._file.fileno()).st_mode)
        if self.regular and _locked_elsewhere(self._file):
            self._file.close()
            raise InputError(f"another ckprof is writing {path}")

    def keep(self, size: int) -> None:
        """Go on after the first `size` bytes, instead of starting afresh."""
        if self._file and self.regular and os.fstat(self._file.fileno()).st_size > size:
            with file_errors("write", self.path):
                self._file.truncate(size)
        self._size = size

    def write(self, text: str) -> None:
        if self._size is None:
            self.keep(0)
        data, before = text.encode(errors="replace"), self._size or 0
        self._check_untouched()
        try:
            self._send(data)
        except BaseException as error:
            with contextlib.suppress(InputError):
                self.keep(before)
            if isinstance(error, OSError) and not isinstance(error, BrokenPipeError):
                raise InputError(f"cannot write {self.path}: {error.strerror}") from None
            raise
        self._size = before + len(data)

    def _send(self, data: bytes) -> None:
        if self._file is None:
            print(data.decode(), end="", file=self._stdout, flush=True)
            return
        while data:
            data = data[os.write(self._file.fileno(), data) :]
        if self.regular:
            # A network disk may say only now that it is full.
            os.fsync(self._file.fileno())

    def _check_untouched(self) -> None:
        """Rows for a file that a spreadsheet has saved over would be lost, or would spoil it."""
        if self._file and self.regular:
            now = os.fstat(self._file.fileno())
            if not now.st_nlink or now.st_size != self._size:
                raise InputError(f"another program changed or removed {self.path} during this run")

    def close(self) -> None:
        if self.created and not self._size:
            Path(self.path).unlink(missing_ok=True)
        if self._file:
            self._file.close()


class ResultsFile(OutputFile):
    def write_rows(self, rows: Iterable[Result]) -> None:
        """Whole problems, in one write."""
        self.write(("" if self._size else HEADER) + csv_lines(row.cells() for row in rows))


def _locked_elsewhere(file: io.FileIO) -> bool:
    """Take the lock. Some cluster file systems have none to give."""
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False
