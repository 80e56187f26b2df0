"""The part of a convolution that a kernel is compiled for."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeVar

from ckprof.ops.dtypes import DTYPES, Element, Types, dtype_named
from ckprof.ops.errors import InputError, choose
from ckprof.ops.fused import kind_named
from ckprof.ops.layouts import CHANNELS_LAST, layout_named

DIRECTIONS = ("fwd", "bwd_data", "bwd_weight")
RANKS = (1, 2, 3)
# Which of x, w and y are a direction's operands A and B, and which is its result.
_ROLES = {"fwd": (0, 1, 2), "bwd_data": (2, 1, 0), "bwd_weight": (2, 0, 1)}

Item = TypeVar("Item")


def direction_named(text: str) -> str:
    return choose("direction", text, DIRECTIONS, {"forward": "fwd"})


@dataclass(frozen=True)
class Signature:
    """Direction, spatial rank, types, layout and the kind of fused operation, if any."""

    direction: str = "fwd"
    rank: int = 2
    dtype: str = "bf16"
    layout: str = "NHWGC"
    fused: str | None = None

    def __post_init__(self) -> None:
        if self.rank not in RANKS:
            raise InputError(f"a convolution has 1, 2 or 3 spatial dimensions, not {self.rank}")
        object.__setattr__(self, "direction", direction_named(self.direction))
        object.__setattr__(self, "dtype", dtype_named(self.dtype))
        object.__setattr__(self, "layout", layout_named(self.layout))
        object.__setattr__(self, "fused", kind_named(self.fused) if self.fused else None)

    @property
    def types(self) -> Types:
        return DTYPES[self.dtype]

    def by_role(self, items: Sequence[Item]) -> tuple[Item, Item, Item]:
        """From something of each of x, w and y, those of the operands A and B and of the result."""
        a, b, result = (items[index] for index in _ROLES[self.direction])
        return a, b, result

    @property
    def elements(self) -> tuple[Element, Element, Element]:
        """How A, B and the result are stored."""
        return self.by_role((self.types.x, self.types.w, self.types.y))

    @property
    def converts(self) -> bool:
        """Whether an operand is stored in a wider type than it is multiplied in."""
        a, b, _ = self.elements
        return (a.bytes, b.bytes) != (self.types.compute_a.bytes, self.types.compute_b.bytes)

    @property
    def channels_last(self) -> bool:
        return self.layout in CHANNELS_LAST

    def __str__(self) -> str:
        words = (self.direction, f"{self.rank}d", self.layout, self.dtype, self.fused)
        return " ".join(word for word in words if word)
