"""How far an output may be from the reference, and where it is further."""

from dataclasses import dataclass, replace
from typing import Self

import torch

from ckprof.ops.data import REAL_TERMS, Inputs
from ckprof.ops.dtypes import FP32, TF32
from ckprof.ops.elementwise import acts_on_operands, finished
from ckprof.ops.gradients import gradient
from ckprof.ops.pieces import pieces
from ckprof.ops.problem import Problem
from ckprof.ops.reference import convolve, output_extras, sums
from ckprof.ops.tensors import allocate, memory_order, narrowed, same_bits, saturated, torch_dtype

# The share of the sums' root mean square that adding them in another order may cost.
SUMMATION_SLACK = 2.0**-12
# Hopper's fp8 multiply keeps about 14 bits of a sum until the kernel moves it to fp32.
FP8_SLACK = 2.0**-7
# What a GPU's fast exponential, logarithm and division may cost a fused function.
_FUNCTION_SLACK = 2.0**-18
# torch rounds after each of its few operations, on values of up to six deviations.
_VENDOR_ROUNDINGS = 24
_VENDOR_PARTIAL_ROUNDINGS = 8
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
    """The reference for one data set. `y` is the result, whichever tensor `name` says it is.

    An element passes within `relative * |y| + absolute + spread`. `spread` is the sums' slack
    carried through a fused function, and infinite where that function is undefined. `magnitude`
    is the size of that function's intermediate values, as they show in its result.
    """

    name: str
    y: torch.Tensor
    relative: float = 0.0
    absolute: float = 0.0
    spread: torch.Tensor | None = None
    magnitude: float = 0.0

    @classmethod
    def exactly(cls, problem: Problem, inputs: Inputs) -> Self:
        """For whole-numbered inputs. A fused operation's values need not keep the result whole."""
        if problem.fused:
            return cls.closely(problem, inputs)
        y = allocate(problem.result, inputs.a.device)
        if problem.direction == "fwd":
            convolve(problem, inputs.a, inputs.b, y)
        else:
            y.copy_(narrowed(gradient(problem, inputs.a, inputs.b), y.dtype))
        return cls(problem.signature.by_role("xwy")[2], y)

    @classmethod
    def closely(cls, problem: Problem, inputs: Inputs) -> Self:
        element, device = problem.result.element, inputs.a.device
        if problem.direction == "fwd":
            y = allocate(replace(problem.result, element=FP32), device)
            for piece, c in sums(problem, inputs.a, inputs.b, inputs.extras):
                piece.of(y).copy_(c.to(device))
            count = y.numel()
        else:
            y = gradient(problem, inputs.a, inputs.b)
            # A large stride leaves most of a gradient with no terms, which say nothing of its size.
            count = sum(int(c.count_nonzero()) for c in memory_order(y).split(_CHUNK_ELEMENTS))
        rms = _rms(y) * (y.numel() / max(count, 1)) ** 0.5
        if count < _FEW_OUTPUTS:
            rms = max(rms, _rms(inputs.a) * _rms(inputs.b) * problem.terms**0.5)
        slack = _slack(problem) * rms
        spread, magnitude = None, rms
        if problem.fused and not acts_on_operands(problem.fused):
            spread, steepest = _finish(problem, inputs, y, slack)
            slack, magnitude = 0.0, max(steepest / _slack(problem), _rms(y))
        dtype = torch_dtype(element, device)
        for chunk in memory_order(y).split(_CHUNK_ELEMENTS):
            chunk.copy_(saturated(chunk, dtype))
        name = problem.signature.by_role("xwy")[2]
        return cls(name, y, element.unit_roundoff, slack + _half_step(dtype), spread, magnitude)

    def loosened(self, problem: Problem) -> Self:
        """For a library that may use transforms, and that rounds after every operation."""
        unit = problem.result.element.unit_roundoff
        if problem.fused:
            absolute = self.absolute + _VENDOR_ROUNDINGS * unit * self.magnitude
            return replace(self, relative=4 * unit, absolute=absolute)
        if problem.direction != "fwd":
            # torch's CPU gradients round partial sums to a 16-bit type.
            share = SUMMATION_SLACK + _VENDOR_PARTIAL_ROUNDINGS * unit
            absolute = self.absolute + share * (self.magnitude or max(_rms(self.y), 1))
            return replace(self, relative=2 * unit, absolute=absolute)
        if self.absolute:
            return self
        # Twice, because this reference is itself rounded to the output type.
        return replace(self, relative=2 * unit, absolute=SUMMATION_SLACK * max(_rms(self.y), 1))

    def judge(self, y: torch.Tensor) -> Verdict:
        """Compare a tensor of the same layout, on its device. NaN never passes for a number."""
        if not self.absolute and same_bits(y, self.y):
            return Verdict(0.0, None)
        actual, wanted = memory_order(y), memory_order(self.y)
        worst, differing = 0.0, 0
        offsets: list[int] = []
        for start in range(0, len(actual), _CHUNK_ELEMENTS):
            chunk = slice(start, start + _CHUNK_ELEMENTS)
            reference = wanted[chunk].float()
            values = actual[chunk] if y.itemsize > 1 else actual[chunk].float()
            error = (values - reference).abs_()
            excess = torch.sub(error, reference.abs(), alpha=self.relative)
            if self.spread is not None:
                spread = memory_order(self.spread)[chunk]
                error.masked_fill_(spread.isinf(), 0)
                excess.sub_(spread).masked_fill_(spread.isinf(), 0)
            largest, overshoot = torch.stack([error.max(), excess.max()]).tolist()
            worst = max(worst, largest if largest == largest else float("inf"))
            if not overshoot <= self.absolute:
                bad = (~(excess <= self.absolute)).nonzero().flatten()
                differing += len(bad)
                offsets += (start + bad[: _SHOWN - len(offsets)]).tolist()
        if not differing:
            return Verdict(worst, None)
        examples = ", ".join(
            f"{self.name}{_coordinates(offset, self.y)} is {actual[offset].item():.8g}"
            f" for {wanted[offset].item():.8g}"
            for offset in offsets
        )
        return Verdict(worst, f"{differing} of {len(actual)} elements differ: {examples}")


def _slack(problem: Problem) -> float:
    types = problem.signature.types
    if types.multiplies_fp8:
        return FP8_SLACK
    if not acts_on_operands(problem.fused):
        return SUMMATION_SLACK
    # A matrix unit cuts every computed operand down to tf32. In another type, a sum of two
    # operands that is rounded twice may now and then land on the neighbouring value.
    terms = min(problem.terms, REAL_TERMS)
    roundings = 32 / terms**0.5 + 16 * (types.compute_a == TF32)
    return SUMMATION_SLACK + roundings * types.compute_a.unit_roundoff


def _finish(
    problem: Problem, inputs: Inputs, y: torch.Tensor, slack: float
) -> tuple[torch.Tensor, float]:
    """Apply the fused function to the sums in `y`. Returns the spread, and slack's widest image."""
    spread, steepest = torch.empty_like(y), 0.0
    dtype = torch_dtype(problem.signature.types.y, y.device)
    # A dynamic function adds and subtracts 1, however small its result is.
    least_size = float(problem.signature.fused == "dynamic")
    for piece in pieces(problem):
        c, extras = piece.of(y), output_extras(problem, piece, inputs.extras)
        centre, low, high = (finished(problem.fused, c + e, extras) for e in (0, -slack, slack))
        moved = torch.maximum((low - centre).abs_(), (high - centre).abs_())
        undefined = ~(moved.isfinite() & saturated(centre, dtype).to(dtype).float().isfinite())
        size = centre.masked_fill_(undefined, 0).abs()
        steepest = max(steepest, moved.masked_fill_(undefined, 0).max().item())
        moved += _FUNCTION_SLACK * (size + size.mean().clamp(min=least_size))
        piece.of(spread).copy_(moved.masked_fill_(undefined, torch.inf))
        c.copy_(centre)
    return spread, steepest


def _half_step(dtype: torch.dtype) -> float:
    """The error of rounding near zero, where it is not relative."""
    if not dtype.is_floating_point:
        return 0.5
    return torch.finfo(dtype).smallest_normal * torch.finfo(dtype).eps / 2


def _rms(tensor: torch.Tensor) -> float:
    chunks = memory_order(tensor).split(_CHUNK_ELEMENTS)
    squares = sum(chunk.float().square().sum().item() for chunk in chunks)
    return (squares / tensor.numel()) ** 0.5


def _coordinates(offset: int, tensor: torch.Tensor) -> list[int]:
    axes = zip(tensor.shape, tensor.stride(), strict=True)
    return [offset // stride % size for size, stride in axes]
