"""Seeded data to verify and to time on, drawn on the device that will use it."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch

from ckprof.ops.dtypes import TF32, Element
from ckprof.ops.elementwise import acts_on_operands
from ckprof.ops.layouts import TensorSpec
from ckprof.ops.problem import Problem
from ckprof.ops.scaling import Scaling, scaling_for
from ckprof.ops.tensors import allocate, memory_order, narrowed, torch_dtype

# With more non-zero terms in a sum, its rounding noise would start to hide lost precision.
REAL_TERMS = 2048
# A sum of n random signs passes 5 * sqrt(n) once in two million.
_DEVIATIONS = 5
_MOST_DRAWS = 16
_CHUNK_ELEMENTS = 2**26
# int8 values of this deviation use the whole range, and one in a hundred saturates.
_INT8_DEVIATION = 48

# Fills an fp32 chunk in place, and returns it.
Draw = Callable[[torch.Tensor], torch.Tensor]


@dataclass(frozen=True)
class Inputs:
    x: torch.Tensor
    w: torch.Tensor
    extras: tuple[torch.Tensor, ...] = ()

    @property
    def tensors(self) -> tuple[torch.Tensor, ...]:
        return (self.x, self.w, *self.extras)


def exact_draws(problem: Problem) -> int:
    """How many sets `Source.exact` gives."""
    return _thinned_draws(problem) + bool(problem.fused)


def _thinned_draws(problem: Problem) -> int:
    """Enough to use every (channel, tap) of a thinned sum."""
    period = _exact_period(problem)
    return min(period, max(2, -(-period // problem.K)), _MOST_DRAWS)


def _exact_period(problem: Problem) -> int:
    """Keeping one weight in this many keeps the sums among the output type's exact integers."""
    most_terms = (problem.signature.types.y.exact_integers // _DEVIATIONS) ** 2
    return -(-problem.C * problem.taps // most_terms)


class Source:
    """The data sets of one problem."""

    def __init__(self, problem: Problem, device: torch.device, seed: int) -> None:
        self._problem = problem
        self._device = device
        self._random = torch.Generator(device).manual_seed(seed)
        self._terms = problem.C * problem.taps
        self._real_period = max(1, round(self._terms / REAL_TERMS))
        # Real-pass sums come out far from either end of the output's format.
        deviation = _INT8_DEVIATION if problem.dtype == "int8" else 1
        self._scaling = scaling_for(problem, deviation, deviation / 8)
        product = deviation * 2.0**self._scaling.gain * (self._real_period / self._terms) ** 0.5
        draw = self._normal(product**0.5)
        self._dense = self._drawn(draw, draw, self._scaling)

    def timing(self, kind: str) -> Inputs:
        """`random` is dense and real. `integers` and `zeros` are ckProfiler's init 1 and 0."""
        if kind == "random" and self._problem.dtype != "int8":
            return self._dense
        low, high = {"random": (-128, 128), "integers": (-5, 5), "zeros": (0, 1)}[kind]

        def draw(chunk: torch.Tensor) -> torch.Tensor:
            return chunk.random_(low, high, generator=self._random)

        return self._drawn(draw, draw, self._scaling)

    def real(self) -> Inputs:
        """Zero-mean values that the compute types hold exactly, so every product is exact."""
        return self._thinned(self._dense, self._real_period, 1)[0]

    def exact(self) -> list[Inputs]:
        """Random signs. x has no zero, so dropping any term of a kept weight changes its sum."""
        problem, period = self._problem, _exact_period(self._problem)
        scaling = scaling_for(problem, (self._terms / period) ** 0.5, 1)
        half = scaling.gain // 2
        signs = self._drawn(self._signs(half), self._signs(scaling.gain - half), scaling)
        sets = self._thinned(signs, period, _thinned_draws(problem))
        # What a ReLU hides in one set, it shows in the opposite one.
        return [*sets, self._reweighted(sets[0], torch.neg)] if problem.fused else sets

    def _thinned(self, inputs: Inputs, period: int, draws: int) -> list[Inputs]:
        """Copies with one weight in `period` kept; each filter and draw keeps other positions."""
        if period == 1:
            return [inputs]
        positions = torch.randperm(self._terms, generator=self._random, device=self._device)
        filters = torch.arange(self._problem.K, device=self._device)
        turn = ((positions + draws * filters[:, None]) % period).view(inputs.w.shape[1:])
        kept = (turn == -draw % period for draw in range(draws))
        return [self._reweighted(inputs, mask.mul) for mask in kept]

    def _reweighted(self, inputs: Inputs, change: Draw) -> Inputs:
        def changed(w: torch.Tensor) -> torch.Tensor:
            return torch.empty_like(w).copy_(change(w.float()))

        extras = inputs.extras
        if acts_on_operands(self._problem.fused):
            extras = (extras[0], changed(extras[1]))
        return Inputs(inputs.x, changed(inputs.w), extras)

    def _normal(self, deviation: float) -> Draw:
        return lambda chunk: chunk.normal_(0, deviation, generator=self._random)

    def _signs(self, exponent: int) -> Draw:
        size = 2.0**exponent
        return lambda chunk: chunk.random_(0, 2, generator=self._random).mul_(2 * size).sub_(size)

    def _drawn(self, draw_x: Draw, draw_w: Draw, scaling: Scaling) -> Inputs:
        problem, types = self._problem, self._problem.signature.types

        def fill(spec: TensorSpec, name: str, extent: str) -> torch.Tensor:
            if extent == "x":
                return self._fill(spec, types.compute_a, draw_x)
            if extent == "w":
                return self._fill(spec, types.compute_b, draw_w)
            draw = partial(scaling.draw_extra, name, random=self._random)
            return self._fill(spec, spec.element, draw)

        extents = {"x": "x", "w": "w", **(problem.fused.extras if problem.fused else {})}
        x, w, *extras = map(
            fill, (*problem.tensors[:2], *problem.extras), extents, extents.values()
        )
        return Inputs(x, w, tuple(extras))

    def _fill(self, spec: TensorSpec, rounded_to: Element, draw: Draw) -> torch.Tensor:
        tensor = allocate(spec, self._device)
        for chunk in memory_order(tensor).split(_CHUNK_ELEMENTS):
            values = draw(torch.empty(len(chunk), device=self._device))
            if rounded_to == TF32:
                values.view(torch.int32).bitwise_and_(-(2 ** (24 - TF32.significand_bits)))
            chunk.copy_(narrowed(values, torch_dtype(rounded_to, self._device)))
        return tensor
