"""A depthwise problem as three axes that lead from a source to a result, whatever its rank.

The data gradient is a convolution too: of y, spread out by the stride, with the filter reversed.
The weight gradient takes the forward axes.
"""

from typing import NamedTuple

from ckprof.ops import Problem


class Axis(NamedTuple):
    """Position p of the result and tap t meet the source at
    (p * stride + t * dilation - pad) / spread, if that is whole. The pitches are in elements.
    """

    source: int = 1
    result: int = 1
    filter: int = 1
    stride: int = 1
    spread: int = 1
    dilation: int = 1
    pad: int = 0
    source_pitch: int = 0
    result_pitch: int = 0

    @property
    def window(self) -> int:
        return (self.filter - 1) * self.dilation + 1


def why_not_depthwise(problem: Problem) -> str | None:
    return None if (problem.C, problem.K) == (1, 1) else "it needs C = 1 and K = 1"


def ends_of(problem: Problem) -> tuple[int, int]:
    """The indices of the source and of the result among x, w and y."""
    return (2, 0) if problem.direction == "bwd_data" else (0, 2)


def axes_of(problem: Problem) -> tuple[Axis, Axis, Axis]:
    """Planes, rows and columns. Those that the problem lacks have one position."""
    source, result = (problem.tensors[index] for index in ends_of(problem))
    axes = [Axis()] * (3 - problem.rank)
    for a in range(problem.rank):
        stride, spread, pad = problem.stride[a], 1, problem.left_pad[a]
        if problem.direction == "bwd_data":
            stride, spread, pad = 1, stride, problem.window[a] - 1 - pad
        sizes = (source.shape[3 + a], result.shape[3 + a], problem.filter[a])
        dilation = problem.dilation[a] if problem.filter[a] > 1 else 1
        pitches = (source.strides[3 + a], result.strides[3 + a])
        axes.append(Axis(*sizes, stride, spread, dilation, pad, *pitches))
    planes, rows, columns = axes
    return planes, rows, columns
