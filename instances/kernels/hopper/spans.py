"""The axes of a gathered tensor, and whether TMA's im2col mode suits them."""

from collections.abc import Sequence
from math import prod
from typing import NamedTuple

from ckprof.instances.planning.tiling import cdiv
from ckprof.ops import Problem
from ckprof.ops.layouts import TensorSpec

# An im2col descriptor shares these bits among the axes, for each of their numbers.
_BITS = 16
_LONGEST_STRIDE = 8
# TMA is slow on padding: with 40% to 55% of the taps inside, cp.async was faster.
_LEAST_INSIDE = 0.6


class Span(NamedTuple):
    """One axis of the gathered tensor. `pitch` is its stride in memory."""

    output: int
    filter: int
    input: int
    stride: int
    dilation: int
    pad: int
    pitch: int

    @property
    def overhang(self) -> int:
        """How far past the last input the last window starts."""
        return (self.output - 1) * self.stride - self.pad - (self.input - 1)

    @property
    def inside(self) -> float:
        """The share of the taps that fall on the input, in the mean."""
        starts = (tap * self.dilation - self.pad for tap in range(self.filter))
        reached = (
            min(cdiv(self.input - start, self.stride), self.output)
            - max(cdiv(-start, self.stride), 0)
            for start in starts
        )
        return sum(max(count, 0) for count in reached) / (self.filter * self.output)


def spans_of(
    problem: Problem, source: TensorSpec, outputs: Sequence[int], pads: Sequence[int]
) -> list[Span]:
    """Outermost first."""
    sizes = (outputs, problem.filter, source.shape[3:], problem.stride, problem.dilation)
    return list(map(Span, *sizes, pads, source.strides[3:]))


def suits_im2col(source: TensorSpec, spans: Sequence[Span]) -> bool:
    """To TMA, all of a pixel's groups are its channels."""
    groups, channels = source.shape[1:3]
    limit = 2 ** (_BITS // len(spans))
    fits = (groups == 1 or source.strides[1] == channels) and all(
        span.stride <= _LONGEST_STRIDE
        and (span.filter - 1) * span.dilation < limit
        and all(-limit <= 2 * corner < limit for corner in (-span.pad, span.overhang))
        for span in spans
    )
    return fits and prod(span.inside for span in spans) >= _LEAST_INSIDE
