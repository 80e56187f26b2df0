"""Cases at the ends of each type's range, between its values, and at a fused function's edges.

They are the exact pass's signs times a value for each channel or image, so their sums follow from
the exact pass's with no new convolution.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from ckprof.ops import bounds
from ckprof.ops.case import Case, Recipe, Reference
from ckprof.ops.data import REAL_TERMS, Inputs, kept_terms
from ckprof.ops.dtypes import INT8, TF32, Element
from ckprof.ops.elementwise import acts_on_operands
from ckprof.ops.expected import Expected
from ckprof.ops.fused import Fused
from ckprof.ops.layouts import LOGICAL_AXES
from ckprof.ops.scaling import FACTORS
from ckprof.ops.tensors import narrowed, torch_dtype

# fp32's normal numbers, which the running sums must stay among.
_LOWEST_SUM, _HIGHEST_SUM = -126, 127
# Room for a fused operation's own factors.
_FUSED_ROOM = 20
# Exponents by which sums leave the scale at which a fused function shows most: needed, and others.
_EDGES, _EDGE_SPAN = (14, 6, -8), (-10, 14)
# Shares of the way from 1 to the next value of a type.
_FRACTIONS = (15 / 16, 1 / 16, 9 / 16, 7 / 16)
_TIES = (1 / 2, 3 / 2)
_VARIANCES = (0.0, 2.0**-20, 2.0**-12, 2.0**-6, 2.0**10)


class Scaled:
    """The cases that follow from `signs`, whose products are 2^`gain` in size."""

    def __init__(self, signs: Reference, gain: int, seed: int) -> None:
        self._signs, self._gain = signs, gain
        self._problem = problem = signs.problem
        self._device = signs.sums.device
        self._random = torch.Generator().manual_seed(seed)
        self._axes = a, b, result = problem.signature.by_role(LOGICAL_AXES)
        # Besides G, each of N, K and C belongs to two of the three tensors.
        self._summed, self._of_b, self._of_a = (
            next(axis for axis in "NKC" if axis not in axes) for axes in (result, a, b)
        )
        types = problem.signature.types
        self._computes = (types.compute_a, types.compute_b)

    def operands(self) -> Iterator[Recipe]:
        """Each operand from its least power of two to its greatest, and the other the inverse."""
        (a_low, a_high), (b_low, b_high) = map(self._exponents, self._computes)
        for product in sorted({a_high + b_low, a_low + b_high}):
            ends = (min(a_high, product - b_low), max(a_low, product - b_high))
            for exponents in self._draws(self._summed, ends, (ends[1], ends[0])):
                a = self._laid(2**exponents, self._summed, 0)
                b = self._laid(2 ** (product - exponents), self._summed, 1)
                size = torch.full_like(a, 2.0**product).flatten()[:1]
                yield partial(self._case, a, b, size, size)

    def largest(self) -> Iterator[Recipe]:
        """Each operand's largest value, in the types whose top is within reach of real data."""
        for which, compute in enumerate(self._computes):
            largest = torch.finfo(self._dtype(compute)).max
            if largest <= torch.finfo(torch.float16).max:
                least = self._exponents(self._computes[1 - which])[0]
                small = 2.0 ** max(least, 1 - math.frexp(largest)[1])
                values = next(self._draws((self._of_a, self._of_b)[which], [largest]))
                yield partial(self._valued, which, values, values, small)

    def sums(self) -> Iterator[Recipe]:
        """Sums from below the result type's range to above it, as far as fp32 can add them."""
        room = _FUSED_ROOM if self._problem.fused else 0
        lowest = _LOWEST_SUM + room
        highest = _HIGHEST_SUM - room - 2 * self._growth() - kept_terms(self._problem).bit_length()
        (a_low, a_high), (b_low, b_high) = map(self._exponents, self._computes)
        b_low, b_high = max(b_low, lowest), min(b_high, highest)
        a_ends = (min(0, a_high), min(a_high, highest - b_high), max(a_low, lowest - b_low))
        a = next(self._draws(self._of_a, a_ends))
        for b in self._draws(self._of_b, (b_high, b_low), (b_low, b_high)):
            yield self._outer(2**a, 2**b)

    def edges(self) -> Iterator[Recipe]:
        """Sums on both sides of a function's limits and knees, and variances down to nothing."""
        if not self._problem.fused or acts_on_operands(self._problem.fused):
            return
        half = self._gain // 2
        a = next(self._draws(self._of_a, [2.0**half]))
        for shifts in self._draws(self._of_b, _EDGES, _EDGE_SPAN):
            b = (shifts + self._gain - half).clamp(*self._exponents(self._computes[1]))
            yield self._outer(a, 2**b)
        if "epsilon" in self._problem.fused.numbers:
            epsilon = self._problem.fused.numbers["epsilon"]
            variances = [epsilon, *_VARIANCES] if epsilon else _VARIANCES[1:]
            for variance in self._draws(self._of_b, variances):
                yield partial(self._normalised, variance, self._problem.fused)

    def roundings(self) -> Iterator[Recipe]:
        """Values between those of the type that an operand is multiplied in.

        A kernel may round them to nearest, or keep more of them. tf32 has two rules for a tie, so
        it gets none.
        """
        half = self._gain // 2
        units = (2.0**half, 2.0 ** (self._gain - half))
        stored = self._problem.signature.elements
        for which, compute in enumerate(self._computes):
            if compute == stored[which]:
                continue
            step = 2 * compute.unit_roundoff
            fractions = _FRACTIONS if compute == TF32 else _FRACTIONS + _TIES
            unit = units[which]
            pairs = [(unit * (1 + f * step), unit * (1 + round(f) * step)) for f in fractions]
            if compute.bytes == 1 and not self._problem.fused:
                largest = (torch.finfo(self._dtype(e)).max for e in (stored[which], compute))
                pairs.append((next(largest), next(largest)))
            table = torch.tensor(pairs, dtype=torch.float64)
            for picks in self._draws((self._of_a, self._of_b)[which], range(len(pairs))):
                values, nearest = table[picks.long()].unbind(-1)
                yield partial(self._valued, which, values, nearest, units[1 - which])

    def _valued(self, which: int, values: Tensor, nearest: Tensor, other: float) -> Case:
        """An operand has the sizes `values`, or `nearest` once narrowed; the other, `other`."""
        axis = (self._of_a, self._of_b)[which]
        sizes = [torch.tensor([other], dtype=torch.float64)] * 2
        sizes[which] = self._laid(values, axis, which)
        middle = (values + nearest) / 2
        size = self._laid(middle, axis, 2) * other
        doubt = self._laid((values - middle).abs() / middle, axis, 2).float().to(self._device)
        signs = self._signs
        if acts_on_operands(self._problem.fused):
            # With x and w zero, the operands are exactly x1 and w1.
            first = Inputs(signs.inputs.a, signs.inputs.b)
            signs = Reference.computed(replace(self._problem, fused=None), first)
        a, b = map(_times, signs.inputs.tensors, sizes)
        inputs = Inputs(a, b, signs.inputs.extras)
        if acts_on_operands(self._problem.fused):
            inputs = Inputs(torch.zeros_like(a), torch.zeros_like(b), (a, b))
        terms = min(kept_terms(self._problem), REAL_TERMS)
        tolerance = bounds.for_any(signs.problem, signs.deviation, terms)
        factor = self._factor(size)
        return Case(
            inputs, Expected(self._problem, signs.sums, inputs.extras, tolerance, factor, doubt)
        )

    def _normalised(self, variance: Tensor, fused: Fused) -> Case:
        """The scale, of either sign, undoes the division, so that the clamp hides no more."""
        named = dict(zip(fused.extras, self._signs.inputs.extras, strict=True))
        usual, scale, epsilon = named["variance"], named["scale"], fused.numbers["epsilon"]
        variance = self._on_channels(variance, usual).to(usual.dtype)
        signed = scale * torch.where(named["mean"] < 0, -1, 1) * (variance.float() + epsilon).sqrt()
        named.update(variance=torch.empty_like(usual).copy_(variance), scale=signed.to(scale.dtype))
        extras = tuple(named.values())
        changed = replace(self._signs, inputs=replace(self._signs.inputs, extras=extras))
        return changed.case(bounds.for_signs(self._problem, self._signs.deviation))

    def _outer(self, a: Tensor, b: Tensor) -> Recipe:
        """A scaled along its own axis, and B along its."""
        by_channel = self._laid(b, self._of_b, 2)
        size = self._laid(a, self._of_a, 2) * by_channel
        a_laid, b_laid = self._laid(a, self._of_a, 0), self._laid(b, self._of_b, 1)
        return partial(self._case, a_laid, b_laid, size, by_channel * a[0, 0])

    def _case(self, a: Tensor, b: Tensor, size: Tensor, addend_size: Tensor) -> Case:
        """The operands get the sizes `a` and `b`, and their products have `size`."""
        problem, signs = self._problem, self._signs
        sums, factor, extras = signs.sums, self._factor(size), signs.inputs.extras
        inputs = Inputs(_times(signs.inputs.a, a), _times(signs.inputs.b, b))
        if acts_on_operands(problem.fused):
            inputs = replace(inputs, extras=tuple(map(_times, extras, (a, b))))
            # How a computed operand is rounded depends on its size.
            sums = Reference.computed(problem, inputs).sums.div_(factor)
        elif problem.fused:
            growth = self._factor(addend_size)
            named = zip(problem.fused.extras, extras, strict=True)
            grown = (e if name in FACTORS else _grown(e, growth) for name, e in named)
            inputs = replace(inputs, extras=tuple(grown))
        tolerance = bounds.for_signs(problem, signs.deviation)
        return Case(inputs, Expected(problem, sums, inputs.extras, tolerance, factor))

    def _factor(self, size: Tensor) -> Tensor:
        return (size / 2.0**self._gain).float().to(self._device)

    def _exponents(self, element: Element) -> tuple[int, int]:
        """Of a type's least and greatest powers of two.

        Much hardware flushes the subnormals of fp32, tf32 and bf16, so those are left out.
        """
        if element == INT8:
            return 0, 6
        limits = torch.finfo(self._dtype(element))
        low, high = int(math.log2(limits.smallest_normal)), math.frexp(limits.max)[1] - 1
        if growth := self._growth():
            return min(low + 4, high - growth), high - growth
        return low if low == _LOWEST_SUM else low + 1 - element.significand_bits, high

    def _growth(self) -> int:
        """The bits by which a computed operand may pass the stored ones."""
        fused = self._problem.fused
        if fused and acts_on_operands(fused):
            return math.frexp(1 + abs(fused.numbers["scale"]))[1]
        return 0

    def _dtype(self, element: Element) -> torch.dtype:
        return torch_dtype(element, self._device)

    def _draws(
        self, axis: str, needed: Sequence[float], span: tuple[int, int] | None = None
    ) -> Iterator[Tensor]:
        """Values for each group and index of `axis`, in as many draws as it takes to hold `needed`.

        The places that are left get random whole numbers of `span`, or else `needed` again.
        """
        shape = (self._problem.G, getattr(self._problem, axis))
        places = math.prod(shape)
        count = -(-len(needed) // places) * places
        values = torch.tensor(list(needed), dtype=torch.float64)[torch.arange(count) % len(needed)]
        if span:
            values[len(needed) :].random_(span[0], span[1] + 1, generator=self._random)
        return iter(values.view(-1, *shape))

    def _laid(self, values: Tensor, axis: str, role: int) -> Tensor:
        """A draw, shaped to broadcast against A, B or the result."""
        axes = self._axes[role]
        shape = [1] * (3 + self._problem.rank)
        shape[axes.index("G")], shape[axes.index(axis)] = values.shape
        return (values if axes.index("G") < axes.index(axis) else values.T).reshape(shape)

    def _on_channels(self, values: Tensor, like: Tensor) -> Tensor:
        values = values if like.dim() == 2 else self._laid(values, self._of_b, 2)
        return values.to(self._device)


def _times(signs: Tensor, size: Tensor) -> Tensor:
    """With every non-zero element given the size, which its type must hold."""
    wide = signs.half() if signs.itemsize == 1 else signs
    return wide.sign().mul_(size.to(wide.dtype).to(wide.device)).to(signs.dtype)


def _grown(extra: Tensor, growth: Tensor) -> Tensor:
    """Times `growth`, which broadcasts against the result, as far as its type allows."""
    if extra.dim() == 2 and growth.dim() > 1:
        growth = growth.view(extra.shape)
    largest = torch.finfo(extra.dtype).max / 4
    return narrowed(
        extra.to(torch.float32, copy=True).mul_(growth).clamp_(-largest, largest), extra.dtype
    )
