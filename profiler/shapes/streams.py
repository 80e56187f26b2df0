"""Open a source as text, whether it is a file or a pipe, and plain or gzipped."""

import contextlib
import gzip
import io
import os
import zlib
from collections.abc import Callable, Iterator
from typing import IO, Any, NamedTuple

from ckprof.ops import InputError
from ckprof.ops.errors import file_errors
from ckprof.profiler.shapes import limits

_START = 2**16


class Stream(NamedTuple):
    """`start` is a copy of the first bytes, which `text` has yet to give."""

    start: bytes
    text: IO[str]


class _Metered(io.RawIOBase):
    """Each read is as long as was asked for, even from a pipe. Closing leaves the file open."""

    def __init__(self, file: Any, on_read: Callable[[int], None] = lambda size: None) -> None:
        self._file = file
        self._on_read = on_read

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        self._on_read(size := self._file.readinto(buffer))
        return size


@contextlib.contextmanager
def opened(path: str, source: str, on_read: Callable[[int], None]) -> Iterator[Stream]:
    """`on_read` is given the number of unpacked bytes in each block."""
    import click

    with file_errors("read", source), click.open_file(path, "rb") as file:
        if path != "-" and os.fstat(file.fileno()).st_size > limits.SOURCE_BYTES:
            raise too_large(source)
        stored = io.BufferedReader(_Metered(file))
        unpacked = gzip.open(stored) if stored.peek().startswith(b"\x1f\x8b") else stored  # noqa: SIM115
        data = io.BufferedReader(_Metered(unpacked, on_read), _START)
        try:
            # A log may hold any bytes. Bad ones matter only where a shape is read from them.
            yield Stream(data.peek(), io.TextIOWrapper(data, "utf-8-sig", "surrogateescape"))
        except (EOFError, gzip.BadGzipFile, zlib.error) as error:
            raise InputError(f"{source} is a damaged or incomplete gzip file: {error}") from None


def too_large(source: str) -> InputError:
    return InputError(
        f"{source} is larger than the limit of {limits.SOURCE_BYTES:,} bytes; record fewer steps,"
        " split it, or keep only its convolutions with grep"
    )
