"""The forward maths of the CPU instances, a piece of the output at a time.

Each function takes the padded input as (images, *spans, G, C) and the filters as (G, K, taps, C),
and returns the piece's outputs in the order (images, *positions, G, K).
"""

import itertools
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from ckprof.ops import Problem
from ckprof.ops.precision import fp32_precision
from ckprof.ops.reference import operands, store


def _windows(problem: Problem, x: Tensor) -> Tensor:
    """A view shaped (images, *positions, G, C, *filter)."""
    for axis in range(problem.rank):
        x = x.unfold(1 + axis, problem.window[axis], problem.stride[axis])
        x = x[..., :: problem.dilation[axis]]
    return x


def shifted(problem: Problem, x: Tensor) -> Iterator[Tensor]:
    """What each tap in turn reads, as (images, *positions, G, C)."""
    windows = _windows(problem, x).movedim(
        tuple(range(-problem.rank, 0)), tuple(range(problem.rank))
    )
    return (windows[tap] for tap in itertools.product(*map(range, problem.filter)))


def by_group(x: Tensor) -> Tensor:
    return x.reshape(-1, *x.shape[-2:]).transpose(0, 1)


def im2col_matrix(problem: Problem, x: Tensor) -> Tensor:
    """Shaped (G, pixels, taps * C)."""
    return by_group(_windows(problem, x).movedim(problem.rank + 2, -1).flatten(problem.rank + 2))


def _im2col(problem: Problem, x: Tensor, w: Tensor) -> Tensor:
    return torch.bmm(im2col_matrix(problem, x), w.flatten(2).mT).transpose(0, 1)


def _taps(problem: Problem, x: Tensor, w: Tensor) -> Tensor:
    terms = zip(map(by_group, shifted(problem, x)), w.permute(2, 0, 3, 1), strict=True)
    total = torch.bmm(*next(terms))
    for inputs, weights in terms:
        total.baddbmm_(inputs, weights)
    return total.transpose(0, 1)


def _pointwise(problem: Problem, x: Tensor, w: Tensor) -> Tensor:
    return torch.bmm(by_group(x), w[:, :, 0].mT).transpose(0, 1)


def _depthwise(problem: Problem, x: Tensor, w: Tensor) -> Tensor:
    terms = zip(shifted(problem, x), w[..., 0].permute(2, 0, 1).contiguous(), strict=True)
    total = torch.mul(*next(terms))
    for inputs, weights in terms:
        total.addcmul_(inputs, weights)
    return total


_KERNELS = {
    "cpu_im2col": _im2col,
    "cpu_taps": _taps,
    "cpu_pointwise": _pointwise,
    "cpu_depthwise": _depthwise,
}


@fp32_precision()
def compute(
    family: str, problem: Problem, tensors: Sequence[Tensor], extras: Sequence[Tensor]
) -> None:
    kernel = _KERNELS[family]
    x, w, y = tensors
    copies = problem.taps if kernel is _im2col else 1
    dtype = torch.float64 if problem.dtype == "int8" else torch.float32
    for piece, inputs, filters in operands(problem, x, w, extras, copies):
        filters = filters.movedim(2, -1).flatten(2, -2).to(dtype).contiguous()
        c = kernel(problem, inputs.to(dtype), filters)
        shape = piece.of(y).movedim((1, 2), (-2, -1)).shape
        store(problem, piece, c.reshape(shape).movedim((-2, -1), (1, 2)).float(), y, extras)
