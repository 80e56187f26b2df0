"""The forward convolution and the data gradient as one product: windows times packed filters.

The source is the activation that is read, x or y, and the result the one that is written. The
result is cut into blocks of positions. A row of the product is one block, and its columns are the
block's positions and channels. It sums over the source's window: all that reaches the block.

A data gradient's block is whole strides, so its phases are columns: this is the sub-pixel form of a
transposed convolution. The packed filter has a zero wherever no tap joins a position of the window
to one of the block.
"""

from math import gcd
from typing import NamedTuple

from ckprof.instances.planning.tiling import cdiv
from ckprof.instances.planning.views import Span
from ckprof.ops import Problem


class Blocks(NamedTuple):
    """One axis. Position m of the window and u of the block are joined by the tap that lies
    `first + m * per_source + u * per_result` into the dilated filter, if one does.

    `density` is the share of the pairs that a tap joins.
    """

    source: Span
    result: Span
    first: int
    per_source: int
    per_result: int
    density: float


def blocks_of(problem: Problem, axis: int, strides: int) -> Blocks:
    """A block is `strides` positions of y, or that many strides of x."""
    taps, stride, dilation = problem.filter[axis], problem.stride[axis], problem.dilation[axis]
    pad, inputs, outputs = problem.left_pad[axis], problem.input[axis], problem.output[axis]
    starts = [tap * dilation - pad for tap in range(taps)]
    if problem.direction == "fwd":
        result = Span(cdiv(outputs, strides), strides, outputs, strides)
        reached = {start + u * stride for start in starts for u in range(strides)}
        source = _window(reached, result.windows, inputs, strides * stride)
        return Blocks(source, result, 0, source.dilation, -stride, taps / source.taps)

    def starting(early: int) -> Blocks:
        block = strides * stride
        result = Span(cdiv(inputs + early, block), block, inputs, block, 1, early)
        reached = {cdiv(-start - early, stride) + u for start in starts for u in range(strides)}
        source = _window(reached, result.windows, outputs, strides)
        first, density = pad - early + source.pad * stride, taps / (source.taps * stride)
        return Blocks(source, result, first, -source.dilation * stride, 1, density)

    # Blocks that start with the padding may need a shorter window, but are less well aligned.
    return min(starting(0), starting(pad % stride), key=lambda blocks: blocks.source.taps)


def _window(reached: set[int], windows: int, size: int, stride: int) -> Span:
    """The shortest evenly spaced taps that include the `reached` positions."""
    first = min(reached)
    dilation = gcd(*(position - first for position in reached)) or 1
    return Span(windows, (max(reached) - first) // dilation + 1, size, stride, dilation, -first)
