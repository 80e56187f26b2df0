"""A data set with its sums, and a case: the inputs of one launch with what it must give."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple, Self

import torch
from torch import Tensor

from ckprof.ops.bounds import Tolerance
from ckprof.ops.data import Inputs
from ckprof.ops.dtypes import FP32
from ckprof.ops.elementwise import finished
from ckprof.ops.expected import Expected
from ckprof.ops.gradients import gradient
from ckprof.ops.problem import Problem
from ckprof.ops.reference import sums
from ckprof.ops.tensors import BOX_ELEMENTS, allocate, memory_order, saturated, torch_dtype

# Fewer outputs than this can all be small by chance, so their own spread is no measure.
_FEW_OUTPUTS = 256


class Case(NamedTuple):
    inputs: Inputs
    expected: Expected


# Makes the same case at each call, so that a large one need not be kept.
Recipe = Callable[[], Case]


@dataclass(frozen=True)
class Reference:
    """`sums` come before any fused function of them, and are indexed like the result."""

    problem: Problem
    inputs: Inputs
    sums: Tensor

    @classmethod
    def computed(cls, problem: Problem, inputs: Inputs) -> Self:
        """On the CPU. This is the slow step, which other cases avoid by deriving their sums."""
        if problem.direction != "fwd":
            return cls(problem, inputs, gradient(problem, inputs.a, inputs.b))
        total = allocate(replace(problem.result, element=FP32), inputs.a.device)
        for piece, c in sums(problem, inputs.a, inputs.b, inputs.extras):
            piece.of(total).copy_(c.to(total.device))
        return cls(problem, inputs, total)

    def compact(self) -> Self:
        """In half the memory, if fp16 holds the sums exactly, as it does small whole ones."""
        half = self.sums.half()
        pairs = zip(_chunks(half), _chunks(self.sums), strict=True)
        return replace(self, sums=half) if all(bool((a == b).all()) for a, b in pairs) else self

    @cached_property
    def deviation(self) -> float:
        """The root mean square of the sums, but for those that strides and pads leave empty."""
        count = sum(int(chunk.count_nonzero()) for chunk in _chunks(self.sums))
        deviation = _rms(self.sums) * (self.sums.numel() / max(count, 1)) ** 0.5
        if count >= _FEW_OUTPUTS:
            return deviation
        return max(deviation, _rms(self.inputs.a) * _rms(self.inputs.b) * self.problem.terms**0.5)

    def result(self) -> Tensor:
        """In fp32: after the fused function, and saturated, but not rounded."""
        problem, spatial = self.problem, [1] * self.problem.rank
        extras = [e.view(*e.shape, *spatial) if e.dim() == 2 else e for e in self.inputs.extras]
        values = finished(problem.fused, self.sums.float(), [extra.float() for extra in extras])
        dtype = torch_dtype(problem.result.element, values.device)
        return torch.empty_like(self.sums, dtype=torch.float32).copy_(saturated(values, dtype))

    def case(self, tolerance: Tolerance) -> Case:
        return Case(self.inputs, Expected(self.problem, self.sums, self.inputs.extras, tolerance))


def _chunks(tensor: Tensor) -> tuple[Tensor, ...]:
    return memory_order(tensor).split(BOX_ELEMENTS)


def _rms(tensor: Tensor) -> float:
    squares = torch.stack([chunk.double().square().sum() for chunk in _chunks(tensor)])
    return (squares.sum().item() / tensor.numel()) ** 0.5
