"""The convolution as its definition reads, and small problems of every kind to try it on."""

import itertools

import numpy
import pytest
import torch

from ckprof.ops import Problem
from ckprof.ops.signature import DIRECTIONS
from ckprof.ops.tensors import allocate

# fmt: off
PROBLEMS = [
    Problem(name="1d", N=2, C=3, K=2, input=(9,), filter=3, left_pad=1),
    Problem(name="1d_windows_wholly_on_padding", N=1, C=2, K=2, input=(3,), filter=2, left_pad=4),
    Problem(name="2d_groups", G=3, N=2, C=2, K=4, input=(5, 6), filter=(3, 2)),
    Problem(name="2d_everything", G=2, N=3, C=3, K=2, input=(9, 8), filter=(3, 2), stride=(2, 3),
            dilation=(1, 2), left_pad=(0, 2), right_pad=(3, 0)),
    Problem(name="2d_pointwise", G=2, N=2, C=5, K=3, input=(3, 4), filter=1),
    Problem(name="2d_skipping", N=1, C=2, K=3, input=(8, 7), filter=2, stride=3, left_pad=1),
    Problem(name="2d_depthwise", G=4, N=2, C=1, K=2, input=(6, 5), filter=3, stride=2, left_pad=1),
    Problem(name="2d_one_output", N=1, C=1, K=1, input=(3, 3), filter=2, dilation=2),
    Problem(name="3d_everything", G=2, N=2, C=2, K=3, input=(4, 5, 6), filter=(2, 1, 3),
            stride=(1, 2, 2), dilation=(2, 1, 1), left_pad=(1, 0, 2), right_pad=(0, 2, 1)),
]
# fmt: on
each_problem = pytest.mark.parametrize("problem", PROBLEMS, ids=lambda problem: problem.name)
each_direction = pytest.mark.parametrize("direction", DIRECTIONS)


def operands(problem):
    """x, w and y: small integers, whose sums every type holds exactly, and NaN for the result."""
    random = torch.Generator().manual_seed(0)
    tensors = [allocate(spec, "cpu") for spec in problem.tensors]
    *inputs, result = problem.signature.by_role(tensors)
    for tensor in inputs:
        tensor.copy_(torch.randint(-3, 4, tensor.shape, generator=random))
    result.fill_(float("nan"))
    return tensors


def by_definition(problem, a, b):
    """The result of the operands A and B, in fp64, one multiply at a time."""
    a, b, result = a.double().numpy(), b.double().numpy(), numpy.zeros(problem.result.shape)
    for n, g, k, *position in numpy.ndindex(problem.tensors[2].shape):
        for c, *tap in itertools.product(range(problem.C), *map(range, problem.filter)):
            axes = zip(
                position, tap, problem.stride, problem.dilation, problem.left_pad, strict=True
            )
            at = [p * stride + t * dilation - pad for p, t, stride, dilation, pad in axes]
            if all(0 <= i < size for i, size in zip(at, problem.input, strict=True)):
                x, w, y = (n, g, c, *at), (g, k, c, *tap), (n, g, k, *position)
                if problem.direction == "fwd":
                    result[y] += a[x] * b[w]
                elif problem.direction == "bwd_data":
                    result[x] += a[y] * b[w]
                else:
                    result[w] += a[y] * b[x]
    return torch.from_numpy(result)


def by_torch(problem, tensors):
    """The result in fp64, on the tensors' device, of a 2D problem with equal pads."""
    x, w, y = (tensor.double() for tensor in tensors)
    x, w, y = x.flatten(1, 2), w.flatten(0, 1), y.flatten(1, 2)
    sizes = (problem.stride, problem.left_pad, problem.dilation, problem.G)
    return {
        "fwd": lambda: torch.conv2d(x, w, None, *sizes),
        "bwd_data": lambda: torch.nn.grad.conv2d_input(x.shape, w, y, *sizes),
        "bwd_weight": lambda: torch.nn.grad.conv2d_weight(x, w.shape, y, *sizes),
    }[problem.direction]().reshape(problem.result.shape)
