"""A kernel's arguments as a plan holds them, before there are any tensors.

Triton's own launcher makes a new binary whenever an integer is 1 or divisible by 16. Here an
argument says what may be assumed of it, so one binary serves every size.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, NamedTuple, Self

if TYPE_CHECKING:
    import torch

# The widest swizzled row of shared memory, and so of a TMA box.
ROW_BYTES = 128


class Multiple(int):
    """A run-time integer that the compiler may assume divisible by `factor`."""

    factor: int

    def __new__(cls, value: int, factor: int) -> Self:
        if value % factor:
            raise ValueError(f"{value} is not a multiple of {factor}")
        number = super().__new__(cls, value)
        number.factor = factor
        return number


class Unsigned(int):
    """A run-time integer of 32 unsigned bits."""


@dataclass(frozen=True)
class Pointer:
    """`offset` bytes into one of a run's tensors: x, w, y, the workspace, then the extras."""

    tensor: int
    dtype: "torch.dtype"
    offset: int = 0

    @property
    def itemsize(self) -> int:
        return self.dtype.itemsize

    def after(self, size: int) -> Self:
        return replace(self, offset=self.offset + size)

    def view(self, dtype: "torch.dtype") -> Self:
        return replace(self, dtype=dtype)


class Operands(NamedTuple):
    """What a plan's kernels work on."""

    x: Pointer
    w: Pointer
    y: Pointer
    workspace: Pointer
    extras: tuple[Pointer, ...] = ()
    split_k: int = 1


@dataclass(frozen=True, eq=False)
class Table:
    """Constants on the host, which a plan uploads once."""

    values: "torch.Tensor"


@dataclass(frozen=True)
class Counters:
    """32-bit zeros, which a kernel leaves at zero. No two streams share them."""

    count: int


@dataclass(frozen=True)
class SharedOffset:
    """Where the kernel's marked buffer of this number lies: see `releases.shared_offsets`."""

    buffer: int


@dataclass(frozen=True)
class TensorMap:
    """A TMA descriptor. Axes run outermost first, and `strides` are in elements.

    `box` is the rows x columns of one copy, and `block` what Triton takes it for: powers of two,
    which it cuts into boxes of 128 bytes. Past an edge, zeros are read and nothing is written.
    With `tf32`, a load rounds to nearest. With `corners`, it is an im2col descriptor: for each
    spatial axis, where the first window starts, where the last starts relative to the last input,
    and the stride between windows.
    """

    base: Pointer
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    box: tuple[int, int]
    block: tuple[int, int]
    tf32: bool = False
    corners: tuple[tuple[int, int, int], ...] = ()

    @property
    def swizzle_bytes(self) -> int:
        return self.box[1] * self.base.itemsize


def leaves(value: Any, path: tuple[int, ...] = ()) -> Iterator[tuple[tuple[int, ...], Any]]:
    """The values in nested tuples, in order, each with its indices."""
    if isinstance(value, tuple):
        for index, item in enumerate(value):
            yield from leaves(item, (*path, index))
    else:
        yield path, value


def mapped(function: Callable[[Any], Any], value: Any) -> Any:
    """Nested tuples like `value`, named ones included, of what `function` makes of its leaves."""
    if not isinstance(value, tuple):
        return function(value)
    items: Sequence[Any] = [mapped(function, item) for item in value]
    return type(value)(*items) if hasattr(value, "_fields") else tuple(items)
