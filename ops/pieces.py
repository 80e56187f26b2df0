"""Cut a convolution into pieces that the CPU can hold in fp32, whatever the whole weighs."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from math import prod

import torch

from ckprof.ops.problem import Problem

BUDGET_BYTES = 64 * 2**20


@dataclass(frozen=True)
class Piece:
    """A box of outputs, with all K channels of its groups."""

    images: slice
    groups: slice
    positions: tuple[slice, ...]

    def of(self, y: torch.Tensor) -> torch.Tensor:
        """Of y or a tensor like it. A (G, K) tensor comes out ready to broadcast against that."""
        if y.dim() == 2:
            return y[(self.groups, slice(None), *[None] * len(self.positions))]
        return y[(self.images, self.groups, slice(None), *self.positions)]


def pieces(problem: Problem, copies: int = 0, budget_bytes: int = BUDGET_BYTES) -> Iterator[Piece]:
    """Pieces whose input, output and `copies` input pixels for each output pixel fit the budget.

    The input of a very wide window may pass it.
    """

    def needs_cut(extents: list[int], axis: int) -> bool:
        images, groups, *outputs = extents
        values = prod(outputs) * (problem.K + copies * problem.C)
        # Once the window outspans the outputs, each cut nearly doubles the input that is copied.
        futile = axis > 1 and extents[axis] * problem.stride[axis - 2] < problem.window[axis - 2]
        if not futile:
            values += prod(map(_span, outputs, problem.stride, problem.window)) * problem.C
        return extents[axis] > 1 and 4 * images * groups * values > budget_bytes

    whole = [problem.N, problem.G, *problem.output]
    extents = list(whole)
    # Groups are cut last: in NHWGC a few of many groups are a scattered read.
    for axis in (0, *range(2, len(whole)), 1):
        while needs_cut(extents, axis):
            extents[axis] = (extents[axis] + 1) // 2
    cuts = (
        [slice(start, min(start + extent, size)) for start in range(0, size, extent)]
        for size, extent in zip(whole, extents, strict=True)
    )
    for images, groups, *positions in itertools.product(*cuts):
        yield Piece(images, groups, tuple(positions))


def input_box(
    problem: Problem, x: torch.Tensor, piece: Piece
) -> tuple[torch.Tensor, tuple[int, ...], tuple[slice, ...]]:
    """The part of x that `piece` reads, its shape with the padding, and its place in that.

    The axes are (images, *spans, groups, C).
    """
    spans, source, target = [], [], []
    for axis, outputs in enumerate(piece.positions):
        span = _span(outputs.stop - outputs.start, problem.stride[axis], problem.window[axis])
        first = outputs.start * problem.stride[axis] - problem.left_pad[axis]
        start = max(first, 0)
        stop = max(start, min(first + span, problem.input[axis]))
        spans.append(span)
        source.append(slice(start, stop))
        target.append(slice(start - first, stop - first))
    inside = x[(piece.images, piece.groups, slice(None), *source)].movedim((1, 2), (-2, -1))
    return inside, (len(inside), *spans, *inside.shape[-2:]), (slice(None), *target)


def padded_input(problem: Problem, x: torch.Tensor, piece: Piece) -> torch.Tensor:
    """The whole `input_box`, in fp32 on the CPU."""
    inside, shape, place = input_box(problem, x, piece)
    if inside.shape == shape:
        return inside.cpu().float().contiguous()
    padded = torch.zeros(shape, dtype=torch.float32, device="cpu")
    padded[place] = inside.cpu()
    return padded


def _span(outputs: int, stride: int, window: int) -> int:
    return (outputs - 1) * stride + window
