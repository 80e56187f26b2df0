"""What a kernel takes of the device, and how much it computes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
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


class Code(NamedTuple):
    """What a kernel's assembly shows. `load_bytes` is a thread's widest load from global memory.

    `tensor_columns` is its share of Blackwell's tensor memory.
    """

    matrix: bool
    load_bytes: int
    tma: bool = False
    tensor_columns: int = 0


@dataclass(frozen=True)
class Kernel:
    """One kernel, copy or fill of a launch. A trace gives less than a binary does.

    `listings` has its IR and assembly, by file extension.
    """

    name: str
    grid: tuple[int, ...] = ()
    threads: int | None = None
    resources: Resources = field(default_factory=Resources)
    code: Code | None = None
    work: Work | None = None
    time_us: float | None = None
    listings: Mapping[str, bytes] = field(default_factory=dict, repr=False)


def most_of(kernels: Sequence[Resources]) -> Resources:
    """The largest of each figure that is known."""
    columns = zip(*kernels, strict=True)
    return Resources(*(max((n for n in each if n is not None), default=None) for each in columns))
