"""The maths of the CPU instances' gradients. Each function is a `Share`, with a split factor."""

import functools
from collections.abc import Sequence

import torch
from torch import Tensor

from ckprof.instances.kernels.cpu.forward import by_group, im2col_matrix, shifted
from ckprof.ops import Problem
from ckprof.ops.gradients import gradient
from ckprof.ops.tensors import narrowed


def _product(a: Tensor, b: Tensor, parts: int) -> Tensor:
    """A GEMM for each group, its reduction cut into `parts`."""
    terms = zip(a.chunk(parts, 2), b.chunk(parts, 1), strict=True)
    total = torch.bmm(*next(terms))
    for left, right in terms:
        total.baddbmm_(left, right)
    return total


def _data_col2im(problem: Problem, x: Tensor, w: Tensor, y: Tensor, parts: int) -> Tensor:
    columns = _product(by_group(y), w.movedim(2, -1).flatten(2), parts).transpose(0, 1)
    columns = columns.reshape(*y.shape[:-1], problem.taps, problem.C)
    for inputs, column in zip(shifted(problem, x), columns.unbind(-2), strict=True):
        inputs += column
    return x


def _data_taps(problem: Problem, x: Tensor, w: Tensor, y: Tensor, parts: int) -> Tensor:
    for inputs, weights in zip(shifted(problem, x), w.flatten(3).unbind(3), strict=True):
        inputs += _product(by_group(y), weights, parts).transpose(0, 1).reshape(inputs.shape)
    return x


def _data_pointwise(problem: Problem, x: Tensor, w: Tensor, y: Tensor, parts: int) -> Tensor:
    return _product(by_group(y), w.flatten(2), parts).transpose(0, 1).reshape(x.shape)


def _data_depthwise(problem: Problem, x: Tensor, w: Tensor, y: Tensor, parts: int) -> Tensor:
    for inputs, weights in zip(shifted(problem, x), w.flatten(2).unbind(2), strict=True):
        inputs += (y * weights).sum(-1, keepdim=True)
    return x


def _weight_im2col(problem: Problem, x: Tensor, w: Tensor, y: Tensor, parts: int) -> Tensor:
    sums = _product(by_group(y).mT, im2col_matrix(problem, x), parts)
    return sums.unflatten(2, (*problem.filter, problem.C)).movedim(-1, 2)


def _weight_taps(problem: Problem, x: Tensor, w: Tensor, y: Tensor, parts: int) -> Tensor:
    taps = [_product(by_group(y).mT, by_group(inputs), parts) for inputs in shifted(problem, x)]
    return torch.stack(taps, -1).view(w.shape)


def _weight_pointwise(problem: Problem, x: Tensor, w: Tensor, y: Tensor, parts: int) -> Tensor:
    return _product(by_group(y).mT, by_group(x), parts).view(w.shape)


def _weight_depthwise(problem: Problem, x: Tensor, w: Tensor, y: Tensor, parts: int) -> Tensor:
    taps = [(y * inputs).flatten(0, -3).sum(0) for inputs in shifted(problem, x)]
    return torch.stack(taps, -1).view(w.shape)


_SHARES = {
    "cpu_im2col": (_data_col2im, _weight_im2col),
    "cpu_taps": (_data_taps, _weight_taps),
    "cpu_pointwise": (_data_pointwise, _weight_pointwise),
    "cpu_depthwise": (_data_depthwise, _weight_depthwise),
}


def compute(family: str, problem: Problem, tensors: Sequence[Tensor], split_k: int) -> None:
    kernel = _SHARES[family][problem.direction == "bwd_weight"]
    y, other, result = problem.signature.by_role(tensors)
    copies = problem.taps if family == "cpu_im2col" else 1
    share = functools.partial(kernel, parts=split_k)

    def exact_share(problem: Problem, x: Tensor, w: Tensor, y: Tensor) -> Tensor:
        return share(problem, x.double(), w.double(), y.double())

    sums = gradient(problem, y, other, exact_share if y.itemsize == 1 else share, copies)
    result.copy_(narrowed(sums, result.dtype))
