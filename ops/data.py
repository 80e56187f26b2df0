"""Seeded data to verify and to time on, drawn on the device that will use it."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from math import prod

import torch

from ckprof.ops.cancelling import balanced, summed_axes
from ckprof.ops.dtypes import TF32, Element
from ckprof.ops.elementwise import acts_on_operands
from ckprof.ops.layouts import TensorSpec
from ckprof.ops.problem import Problem
from ckprof.ops.scaling import Scaling, scaling_for
from ckprof.ops.tensors import allocate, bits_of, memory_order, narrowed, torch_dtype, words_of

# With more non-zero terms in a sum, its rounding noise would start to hide lost precision.
REAL_TERMS = 2048
# The same for fp32, in which far less may be lost.
SHORT_TERMS = 32
# A sum of n random signs passes 5 * sqrt(n) once in two million.
_DEVIATIONS = 5
_MOST_DRAWS = 16
_MOST_SHUFFLED = 2**24
_END_PIXELS = 128
_CHUNK_ELEMENTS = 2**26
# int8 values of this deviation use the whole range, and one in a hundred saturates.
_INT8_DEVIATION = 48

# Fills an fp32 chunk in place, and returns it.
Draw = Callable[[torch.Tensor], torch.Tensor]


@dataclass(frozen=True)
class Inputs:
    """The operands A and B, as `Signature.by_role` names them."""

    a: torch.Tensor
    b: torch.Tensor
    extras: tuple[torch.Tensor, ...] = ()

    @property
    def tensors(self) -> tuple[torch.Tensor, ...]:
        return (self.a, self.b, *self.extras)

    @cached_property
    def words(self) -> list[torch.Tensor]:
        return list(map(words_of, self.tensors))


def exact_draws(problem: Problem) -> int:
    """Enough to use every term of a thinned sum in some channel, but no more than _MOST_DRAWS."""
    period, channels = _exact_period(problem), prod(_thinning(problem)[0])
    return min(-(-period // channels), _MOST_DRAWS)


def kept_terms(problem: Problem) -> int:
    """About how many terms of a sum are not zero in `Source.exact`."""
    return -(-problem.terms // _exact_period(problem))


def real_terms(problem: Problem, wanted: int) -> int:
    """About how many terms of a sum are not zero in `Source.real(wanted)`."""
    return -(-problem.terms // _real_period(problem, wanted))


def _real_period(problem: Problem, wanted: int) -> int:
    return max(1, round(problem.terms / wanted))


def _thinning(problem: Problem) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """Shapes that broadcast to the thinned operand: of the result's channels, and of the terms.

    That operand is w, or for its gradient y.
    """
    ones = (1,) * problem.rank
    if problem.direction == "fwd":
        return (problem.K, 1, *ones), (problem.C, *problem.filter)
    if problem.direction == "bwd_data":
        return (problem.C, *ones), (problem.K, 1, *problem.filter)
    return (problem.G, problem.K, *ones), (problem.N, 1, 1, *problem.output)


def _exact_period(problem: Problem) -> int:
    """Keeping one term in this many keeps the sums among the result type's exact integers."""
    most_terms = (problem.result.element.exact_integers // _DEVIATIONS) ** 2
    return -(-problem.terms // most_terms)


def _masked(mask: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
    result = values.clone()
    bits_of(result).mul_(mask)
    return result


def _negated(values: torch.Tensor) -> torch.Tensor:
    return torch.empty_like(values).copy_(-values.float())


class Source:
    """The data sets of one problem. The products of its signs are 2^`gain` in size."""

    def __init__(self, problem: Problem, device: torch.device, seed: int) -> None:
        self._problem = problem
        self._device = device
        self.seed = seed
        self._random = torch.Generator(device).manual_seed(seed)
        self._terms = problem.terms
        self._real_period = _real_period(problem, REAL_TERMS)
        # Real-pass sums come out far from either end of the output's format.
        deviation = _INT8_DEVIATION if problem.dtype == "int8" else 1
        self._scaling = scaling_for(problem, deviation, deviation / 8)
        product = deviation * 2.0**self._scaling.gain * (self._real_period / self._terms) ** 0.5
        draw = self._normal(product**0.5)
        self._dense = self._drawn(draw, draw, self._scaling)
        self._sign_scaling = scaling_for(problem, kept_terms(problem) ** 0.5, 1)
        self.gain = self._sign_scaling.gain

    def timing(self, kind: str) -> Inputs:
        """`random` is dense and real. `integers` and `zeros` are ckProfiler's init 1 and 0."""
        if kind == "random" and self._problem.dtype != "int8":
            return self._dense
        low, high = {"random": (-128, 128), "integers": (-5, 5), "zeros": (0, 1)}[kind]

        def draw(chunk: torch.Tensor) -> torch.Tensor:
            return chunk.random_(low, high, generator=self._random)

        return self._drawn(draw, draw, self._scaling)

    def real(self, terms: int) -> Inputs:
        """Zero-mean values that the compute types hold exactly, about `terms` in each sum."""
        return self._thinned(self._dense, _real_period(self._problem, terms), 1)[0]

    def exact(self) -> list[Inputs]:
        """Random signs. Only one operand has zeros, so dropping any kept term changes its sum."""
        problem = self._problem
        return self._thinned(self._random_signs(), _exact_period(problem), exact_draws(problem))

    def negated(self, inputs: Inputs) -> Inputs:
        """With the opposite sums, unless the operands are computed."""
        return self._changed(inputs, _negated)

    def cancelling(self) -> Inputs | None:
        """Where `exact` has zeros: signs with none, whose sums are small all the same."""
        problem = self._problem
        if _exact_period(problem) == 1:
            return None
        signs = self._random_signs()
        # Operands that are computed from two tensors cancel if both have the same signs.
        twins = acts_on_operands(problem.fused)
        a, b = signs.a, signs.b
        varied, constant = (a, b) if problem.direction == "bwd_weight" else (b, a)
        random = torch.empty_like(varied, dtype=torch.int8).random_(0, 2, generator=self._random)
        size = abs(memory_order(varied)[0].item())
        varied.copy_(balanced(problem, random.mul_(2).sub_(1), self._random).half().mul_(size))
        first = [slice(1 if i in summed_axes(problem)[1] else None) for i in range(constant.dim())]
        constant.copy_(constant[tuple(first)].clone())
        return Inputs(a, b, (a, b)) if twins else signs

    def whole_int8(self) -> list[Inputs]:
        """All 256 values in A, in B and in both. Beside one, the other is a sign in most sums.

        That lets each bit of an operand through to a result that has only eight. In a last set,
        every product is large and positive, which overflows a narrow accumulator.
        """

        def whole(chunk: torch.Tensor) -> torch.Tensor:
            return chunk.random_(-128, 128, generator=self._random)

        def sparse(chunk: torch.Tensor) -> torch.Tensor:
            kept = torch.empty_like(chunk).bernoulli_(1 / self._terms, generator=self._random)
            return self._signs(0)(chunk).mul_(kept)

        def low(chunk: torch.Tensor) -> torch.Tensor:
            return chunk.random_(-128, -96, generator=self._random)

        sets = [self._drawn(a, b, self._scaling) for a, b in ((whole, sparse), (sparse, whole))]
        for draw in (whole, low):
            sets += self._thinned(self._drawn(draw, draw, self._scaling), self._real_period, 1)
        return sets

    def _random_signs(self) -> Inputs:
        half = self.gain // 2
        return self._drawn(self._signs(half), self._signs(self.gain - half), self._sign_scaling)

    def _thinned(self, inputs: Inputs, period: int, draws: int) -> list[Inputs]:
        """Copies with one term in `period` kept; each channel and draw keeps other positions."""
        if period == 1:
            return [inputs]
        channels, terms = _thinning(self._problem)
        # Shuffling a weight gradient's hundred million terms would take too long.
        turns = torch.empty(terms, dtype=torch.int32, device=self._device)
        if turns.numel() > _MOST_SHUFFLED:
            turns.random_(0, period, generator=self._random)
        else:
            order = torch.randperm(turns.numel(), generator=self._random, device=self._device)
            turns.copy_(order.view(terms) % period)
        if self._problem.direction == "bwd_weight":
            # The draws may not reach every pixel, and the ends are where a kernel loses them.
            reached = min(period, draws * prod(channels))
            turns.view(-1)[:_END_PIXELS] %= reached
            turns.view(-1)[-_END_PIXELS:] %= reached
        first = draws * torch.arange(prod(channels), device=self._device).view(channels)
        kept = (turns == ((first + draw) % period).int() for draw in range(draws))
        return [self._changed(inputs, partial(_masked, mask)) for mask in kept]

    def _changed(self, inputs: Inputs, change: Draw) -> Inputs:
        """With `change` applied to the thinned operand."""
        if self._problem.direction == "bwd_weight":
            return Inputs(change(inputs.a), inputs.b)
        extras = inputs.extras
        if acts_on_operands(self._problem.fused):
            extras = (extras[0], change(extras[1]))
        return Inputs(inputs.a, change(inputs.b), extras)

    def _normal(self, deviation: float) -> Draw:
        return lambda chunk: chunk.normal_(0, deviation, generator=self._random)

    def _signs(self, exponent: int) -> Draw:
        size = 2.0**exponent
        return lambda chunk: chunk.random_(0, 2, generator=self._random).mul_(2 * size).sub_(size)

    def _drawn(self, draw_a: Draw, draw_b: Draw, scaling: Scaling) -> Inputs:
        problem, types = self._problem, self._problem.signature.types
        a_name, b_name, _ = problem.signature.by_role("xwy")

        def fill(spec: TensorSpec, name: str, extent: str) -> torch.Tensor:
            if extent == a_name:
                return self._fill(spec, types.compute_a, draw_a)
            if extent == b_name:
                return self._fill(spec, types.compute_b, draw_b)
            draw = partial(scaling.draw_extra, name, random=self._random)
            return self._fill(spec, spec.element, draw)

        extents = {a_name: a_name, b_name: b_name} | (problem.fused.extras if problem.fused else {})
        specs = (*problem.signature.by_role(problem.tensors)[:2], *problem.extras)
        a, b, *extras = map(fill, specs, extents, extents.values())
        return Inputs(a, b, tuple(extras))

    def _fill(self, spec: TensorSpec, rounded_to: Element, draw: Draw) -> torch.Tensor:
        tensor = allocate(spec, self._device)
        for chunk in memory_order(tensor).split(_CHUNK_ELEMENTS):
            values = draw(torch.empty(len(chunk), device=self._device))
            if rounded_to == TF32:
                values.view(torch.int32).bitwise_and_(-(2 ** (24 - TF32.significand_bits)))
            chunk.copy_(narrowed(values, torch_dtype(rounded_to, self._device)))
        return tensor
