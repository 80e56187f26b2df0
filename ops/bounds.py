"""How far an output may be from the reference, and where it is further."""

from dataclasses import dataclass, replace
from typing import Self

import torch

from ckprof.ops.data import Inputs
from ckprof.ops.dtypes import FP32
from ckprof.ops.problem import Problem
from ckprof.ops.reference import convolve
from ckprof.ops.tensors import allocate, memory_order

# The share of the reference's root mean square that summing in another order may cost.
SUMMATION_SLACK = 2.0**-12
# Fewer outputs than this can all be small by chance, so their own spread is no measure.
_FEW_OUTPUTS = 256
_CHUNK_ELEMENTS = 2**25
_SHOWN = 3


@dataclass(frozen=True)
class Verdict:
    max_error: float
    failure: str | None


@dataclass(frozen=True)
class Expected:
    """The reference for one data set. An element passes within `relative * |y| + absolute`."""

    y: torch.Tensor
    relative: float = 0.0
    absolute: float = 0.0

    @classmethod
    def exactly(cls, problem: Problem, inputs: Inputs) -> Self:
        y = allocate(problem.tensors[2], inputs.x.device)
        convolve(problem, inputs.x, inputs.w, y)
        return cls(y)

    @classmethod
    def closely(cls, problem: Problem, inputs: Inputs) -> Self:
        y = allocate(replace(problem.tensors[2], element=FP32), inputs.x.device)
        convolve(problem, inputs.x, inputs.w, y)
        rms = _rms(y)
        if y.numel() < _FEW_OUTPUTS:
            rms = max(rms, _rms(inputs.x) * _rms(inputs.w) * (problem.C * problem.taps) ** 0.5)
        return cls(y, problem.signature.types.y.unit_roundoff, SUMMATION_SLACK * rms)

    def loosened(self, problem: Problem) -> Self:
        """The bound in place of exactness, for a library that may use transforms."""
        if self.relative:
            return self
        # Twice, because this reference is itself rounded to the output type.
        relative = 2 * problem.signature.types.y.unit_roundoff
        return replace(self, relative=relative, absolute=SUMMATION_SLACK * max(_rms(self.y), 1))

    def judge(self, y: torch.Tensor) -> Verdict:
        """Compare a tensor of the same layout, on its device. NaN never passes."""
        actual, wanted = memory_order(y), memory_order(self.y)
        if not self.relative and torch.equal(actual, wanted):
            return Verdict(0.0, None)
        worst, differing = 0.0, 0
        offsets: list[int] = []
        for start in range(0, len(actual), _CHUNK_ELEMENTS):
            reference = wanted[start : start + _CHUNK_ELEMENTS].float()
            error = (actual[start : start + _CHUNK_ELEMENTS] - reference).abs_()
            excess = torch.sub(error, reference.abs(), alpha=self.relative)
            largest, overshoot = torch.stack([error.max(), excess.max()]).tolist()
            worst = max(worst, largest if largest == largest else float("inf"))
            if not overshoot <= self.absolute:
                bad = (~(excess <= self.absolute)).nonzero().flatten()
                differing += len(bad)
                offsets += (start + bad[: _SHOWN - len(offsets)]).tolist()
        if not differing:
            return Verdict(worst, None)
        examples = ", ".join(
            f"y{_coordinates(offset, self.y)} is {actual[offset].item():.8g}"
            f" for {wanted[offset].item():.8g}"
            for offset in offsets
        )
        return Verdict(worst, f"{differing} of {len(actual)} elements differ: {examples}")


def _rms(tensor: torch.Tensor) -> float:
    chunks = memory_order(tensor).split(_CHUNK_ELEMENTS)
    squares = sum(chunk.float().square().sum().item() for chunk in chunks)
    return (squares / tensor.numel()) ** 0.5


def _coordinates(offset: int, tensor: torch.Tensor) -> list[int]:
    axes = zip(tensor.shape, tensor.stride(), strict=True)
    return [offset // stride % size for size, stride in axes]
