"""Memory layouts. A layout is only an order of axes, from which strides follow."""

from dataclasses import dataclass
from math import prod

from ckprof.ops.dtypes import Element
from ckprof.ops.errors import choose

# The axes of x, w and y as callers index them. S stands for all the spatial axes.
LOGICAL_AXES = ("NGCS", "GKCS", "NGKS")

# The same axes as they lie in memory, outermost first.
LAYOUTS = {
    "NHWGC": ("NSGC", "GKSC", "NSGK"),
    "GNHWC": ("GNSC", "GKSC", "GNSK"),
    "NGCHW_GKYXC": ("NGCS", "GKSC", "NGKS"),
    "NGCHW_GKCYX": ("NGCS", "GKCS", "NGKS"),
}
CHANNELS_LAST = ("NHWGC", "GNHWC")

_ALIASES = dict.fromkeys(("nhwc", "nwc", "ndhwc", "nwgc", "ndhwgc"), "NHWGC") | dict.fromkeys(
    ("nchw", "ncw", "ncdhw"), "NGCHW_GKCYX"
)


def layout_named(text: str) -> str:
    return choose("layout", text, LAYOUTS, _ALIASES)


@dataclass(frozen=True)
class TensorSpec:
    """A dense tensor: its logical shape, its strides in elements and its number format."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    element: Element

    @property
    def elements(self) -> int:
        return prod(self.shape)

    @property
    def bytes(self) -> int:
        return self.elements * self.element.bytes


def dense_strides(shape: tuple[int, ...], logical: str, memory: str) -> tuple[int, ...]:
    """The strides of a tensor whose axes are indexed as `logical` and stored as `memory`."""
    spatial = range(3, len(shape))
    order = [
        axis for name in memory for axis in (spatial if name == "S" else [logical.index(name)])
    ]
    return tuple(
        prod(shape[inner] for inner in order[order.index(axis) + 1 :]) for axis in range(len(shape))
    )
