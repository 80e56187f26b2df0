"""The CPU reference: an fp32 convolution, a piece at a time."""

import torch

from ckprof.ops.pieces import BUDGET_BYTES, padded_input, pieces
from ckprof.ops.problem import Problem


def convolve(
    problem: Problem,
    x: torch.Tensor,
    w: torch.Tensor,
    y: torch.Tensor,
    budget_bytes: int = BUDGET_BYTES,
) -> None:
    """Write the forward convolution to `y`. The tensors may be on any device; the maths is not."""
    if problem.direction != "fwd" or problem.fused:
        raise ValueError(f"there is no reference for {problem.signature}")
    weights = w.cpu().float()
    zeros = [0] * problem.rank
    # Without oneDNN, torch builds the whole im2col buffer of what it is given.
    copies = 0 if torch.backends.mkldnn.is_available() else problem.taps
    # NNPACK's Winograd and FFT transforms would round what the exact pass needs exact.
    with torch.backends.nnpack.flags(enabled=False):
        for piece in pieces(problem, copies, budget_bytes):
            filters = weights[piece.groups]
            result = torch.convolution(
                padded_input(problem, x, piece).flatten(-2).movedim(-1, 1),
                filters.flatten(0, 1),
                bias=None,
                stride=problem.stride,
                padding=zeros,
                dilation=problem.dilation,
                transposed=False,
                output_padding=zeros,
                groups=len(filters),
            )
            piece.of(y).copy_(result.to(y.device).unflatten(1, (len(filters), problem.K)))
