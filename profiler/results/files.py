"""The files that a run writes. Each write arrives whole, or not at all."""

import contextlib
import fcntl
import io
import itertools
import os
import stat
import sys
from collections.abc import Iterable
from pathlib import Path

from ckprof.ops import InputError
from ckprof.ops.errors import file_errors
from ckprof.profiler.core.csvtext import csv_lines
from ckprof.profiler.core.row import COLUMNS, Result

HEADER = csv_lines([COLUMNS])


class OutputFile:
    """Opened before any work, so a bad path fails first. `-` is stdout.

    What it held is either kept and added to, or set aside under another name.
    """

    def __init__(self, path: str) -> None:
        self.path = path
        self.created = path != "-" and not os.path.lexists(path)
        self.regular = False
        # Where the old contents are, until they are discarded.
        self.backup: Path | None = None
        # How much of the file is this run's. None until it has taken the file over.
        self._size: int | None = None
        self._file: io.FileIO | None = None
        self._stdout = sys.stdout
        self._real = Path(os.path.realpath(path))
        if path != "-":
            self._open(path)

    def _open(self, path: str | Path) -> None:
        with file_errors("write", self.path):
            file = io.FileIO(path, "a")
        self.regular = stat.S_ISREG(os.fstat(file.fileno()).st_mode)
        if self.regular and _locked_elsewhere(file):
            file.close()
            raise InputError(f"another ckprof is writing {self.path}")
        self._file = file

    def set_aside(self) -> None:
        """Rename the old file, so that it is neither lost nor taken for this run's results."""
        if not (old := self._file) or not self.regular:
            return
        if not (status := os.fstat(old.fileno())).st_size:
            return
        names = (f"{self._real}.old{number or ''}" for number in itertools.count())
        backup = Path(next(name for name in names if not os.path.lexists(name)))
        with file_errors("replace", self.path):
            self.backup = self._real.rename(backup)
        self._open(self._real)
        self.created = True
        old.close()
        # Some file systems have no permissions.
        with contextlib.suppress(OSError):
            self._real.chmod(stat.S_IMODE(status.st_mode))

    def discard_backup(self) -> None:
        if self.backup:
            with contextlib.suppress(OSError):
                self.backup.unlink()
            self.backup = None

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
        """Refuse to add rows to a file that another program, such as a spreadsheet, saved over."""
        if self._file and self.regular:
            now = os.fstat(self._file.fileno())
            if not now.st_nlink or now.st_size != self._size:
                raise InputError(f"another program changed or removed {self.path} during this run")

    def close(self) -> None:
        if self.created and not self._size:
            self._real.unlink(missing_ok=True)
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
