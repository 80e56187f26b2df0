"""The part of a convolution that a kernel is compiled for."""

from dataclasses import dataclass

from ckprof.ops.dtypes import DTYPES, Types, dtype_named
from ckprof.ops.errors import InputError, choose
from ckprof.ops.fused import kind_named
from ckprof.ops.layouts import CHANNELS_LAST, layout_named

DIRECTIONS = ("fwd", "bwd_data", "bwd_weight")
RANKS = (1, 2, 3)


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

    @property
    def channels_last(self) -> bool:
        return self.layout in CHANNELS_LAST

    def __str__(self) -> str:
        words = (self.direction, f"{self.rank}d", self.layout, self.dtype, self.fused)
        return " ".join(word for word in words if word)
