"""What a kernel takes of the device, and how much it computes."""

from collections.abc import Sequence
from typing import NamedTuple


class Resources(NamedTuple):
    """A thread's registers and bytes of stack, and a program's shared memory."""

    registers: int | None = None
    spill_bytes: int | None = None
    shared_bytes: int | None = None


class Work(NamedTuple):
    """`multiply_adds` counts whole tiles, so it includes their padding.

    `tile` is the rows and columns of a matrix kernel's. Persistent programs take `tiles` in turns.
    If they are `streamed`, stream-K evens out the last wave.
    """

    multiply_adds: int
    tile: tuple[int, ...] = ()
    tiles: int | None = None
    streamed: bool = False


def most_of(kernels: Sequence[Resources]) -> Resources:
    """The largest of each figure that is known."""
    columns = zip(*kernels, strict=True)
    return Resources(*(max((n for n in each if n is not None), default=None) for each in columns))
