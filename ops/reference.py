"""The forward CPU reference: an fp32 convolution, a piece at a time."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial

import torch
from torch import Tensor

from ckprof.ops.dtypes import Element
from ckprof.ops.elementwise import acts_on_operands, finished, scaled_sum
from ckprof.ops.pieces import BUDGET_BYTES, Piece, padded_input, pieces
from ckprof.ops.precision import fp32_precision
from ckprof.ops.problem import Problem
from ckprof.ops.tensors import narrowed, torch_dtype


def convolve(
    problem: Problem,
    x: Tensor,
    w: Tensor,
    y: Tensor,
    budget_bytes: int = BUDGET_BYTES,
    extras: Sequence[Tensor] = (),
) -> None:
    """Write the forward convolution, with its fused operation, to `y`."""
    for piece, c in sums(problem, x, w, extras, budget_bytes):
        store(problem, piece, c, y, extras)


def sums(
    problem: Problem,
    x: Tensor,
    w: Tensor,
    extras: Sequence[Tensor],
    budget_bytes: int = BUDGET_BYTES,
) -> Iterator[tuple[Piece, Tensor]]:
    """Each piece's fp32 sums, indexed like y. Wherever the tensors are, the CPU adds."""
    zeros = [0] * problem.rank
    # Without oneDNN, torch builds the whole im2col buffer of what it is given.
    copies = 0 if torch.backends.mkldnn.is_available() else problem.taps
    for piece, inputs, filters in operands(problem, x, w, extras, copies, budget_bytes):
        # NNPACK's Winograd and FFT transforms would round what the exact pass needs exact.
        with fp32_precision(), torch.backends.nnpack.flags(enabled=False):
            result = torch.convolution(
                inputs.flatten(-2).movedim(-1, 1),
                filters.flatten(0, 1),
                bias=None,
                stride=problem.stride,
                padding=zeros,
                dilation=problem.dilation,
                transposed=False,
                output_padding=zeros,
                groups=len(filters),
            )
        yield piece, result.unflatten(1, (len(filters), problem.K))


def operands(
    problem: Problem,
    x: Tensor,
    w: Tensor,
    extras: Sequence[Tensor],
    copies: int,
    budget_bytes: int = BUDGET_BYTES,
) -> Iterator[tuple[Piece, Tensor, Tensor]]:
    """What each piece multiplies, in fp32 on the CPU: its `padded_input` and its filters."""
    types = problem.signature.types

    def operand(read: Callable[[Tensor], Tensor], which: int, compute: Element) -> Tensor:
        stored = (x, w)[which]
        values = read(stored)
        if problem.fused and acts_on_operands(problem.fused):
            values = scaled_sum(problem.fused, values, read(extras[which]))
            values = narrowed(values, stored.dtype).float()
        if problem.signature.converts:
            values = narrowed(values, torch_dtype(compute, stored.device)).float()
        return values

    filters = operand(lambda tensor: tensor.cpu().float(), 1, types.compute_b)
    for piece in pieces(problem, copies, budget_bytes):
        inputs = operand(partial(padded_input, problem, piece=piece), 0, types.compute_a)
        yield piece, inputs, filters[piece.groups]


def store(problem: Problem, piece: Piece, c: Tensor, y: Tensor, extras: Sequence[Tensor]) -> None:
    """Finish a piece's sums, and round them into `y`."""
    result = finished(problem.fused, c.to(y.device), output_extras(problem, piece, extras))
    piece.of(y).copy_(result if y.itemsize > 1 else narrowed(result, y.dtype))


def output_extras(problem: Problem, piece: Piece, extras: Sequence[Tensor]) -> list[Tensor]:
    """The extras that meet a piece of the output, in fp32."""
    return [] if acts_on_operands(problem.fused) else [piece.of(extra).float() for extra in extras]
