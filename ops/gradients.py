"""The two gradients in fp32 on the CPU, added up from the pieces of the output gradient y."""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from ckprof.ops.dtypes import FP32, Element
from ckprof.ops.pieces import BUDGET_BYTES, input_box, padded_input, pieces
from ckprof.ops.precision import fp32_precision
from ckprof.ops.problem import Problem
from ckprof.ops.tensors import allocate, narrowed, torch_dtype

# One piece's share of a gradient, from (problem, x, w, y). x is shaped (images, *spans, G, C) with
# its padding, y (images, *positions, G, K) and w (G, K, C, *filter). The tensor that is to be
# computed comes as zeros, and the share is returned in its shape.
Share = Callable[[Problem, Tensor, Tensor, Tensor], Tensor]


def torch_share(problem: Problem, x: Tensor, w: Tensor, y: Tensor) -> Tensor:
    zeros, of_data = [0] * problem.rank, problem.direction == "bwd_data"
    dx, dw, _ = torch.ops.aten.convolution_backward(
        y.flatten(-2).movedim(-1, 1),
        x.flatten(-2).movedim(-1, 1),
        w.flatten(0, 1),
        bias_sizes=None,
        stride=problem.stride,
        padding=zeros,
        dilation=problem.dilation,
        transposed=False,
        output_padding=zeros,
        groups=len(w),
        output_mask=[of_data, not of_data, False],
    )
    return dx.movedim(1, -1).reshape(x.shape) if of_data else dw.reshape(w.shape)


@fp32_precision()
def gradient(
    problem: Problem,
    y: Tensor,
    other: Tensor,
    share: Share = torch_share,
    copies: int = 0,
    budget_bytes: int = BUDGET_BYTES,
) -> Tensor:
    """From y and w the gradient of x, or from y and x that of w: fp32, on y's device."""
    signature, of_data = problem.signature, problem.direction == "bwd_data"
    types = signature.types

    def rounded(values: Tensor, compute: Element) -> Tensor:
        if signature.converts:
            values = narrowed(values, torch_dtype(compute, y.device)).float()
        return values

    total = allocate(replace(problem.result, element=FP32), y.device).zero_()
    if of_data:
        w = rounded(other.cpu().float(), types.compute_b)
    else:
        # Thousands of pieces may add to one weight.
        total, w = total.double(), torch.zeros(total.shape)
    for piece in pieces(problem, copies, budget_bytes):
        outputs = piece.of(y).movedim((1, 2), (-2, -1)).cpu().float().contiguous()
        outputs, filters = rounded(outputs, types.compute_a), w[piece.groups]
        if of_data:
            inside, shape, place = input_box(problem, total, piece)
            inside += share(problem, torch.zeros(shape), filters, outputs)[place].to(y.device)
        else:
            inputs = rounded(padded_input(problem, other, piece), types.compute_b)
            total[piece.groups] += share(problem, inputs, filters, outputs).to(y.device)
    return total.float()
