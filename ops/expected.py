"""The least and the greatest value that each element of a result may have, and which do not."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple, Self

import torch
from torch import Tensor

from ckprof.ops.bounds import Tolerance
from ckprof.ops.elementwise import acts_on_operands, finished, is_curved
from ckprof.ops.fused import Fused
from ckprof.ops.problem import Problem
from ckprof.ops.tensors import Box, boxes, narrowed, saturated, torch_dtype

_SHOWN = 3
# Fast functions and atomic additions flush what is smaller.
_SMALLEST_NORMAL = 2.0**-126


class Limits(NamedTuple):
    """For one box of the result. `centre` is the reference, not yet rounded.

    Where `may_spoil` is set, a non-finite value passes too.
    """

    box: Box
    low: Tensor
    high: Tensor
    centre: Tensor | None
    may_spoil: Tensor | None


@dataclass(frozen=True)
class Expected:
    """An element passes if some value within the tolerance rounds to it.

    The reference is `sums * factor`, put through the fused function. `doubt` is a further relative
    error of each sum. Both broadcast against the result. If `planted`, the inputs hold non-finite
    values: where the reference is then non-finite, so must the result be. Where a fused function
    makes it finite again, both pass. Elsewhere under `unjudged`, anything does.
    """

    problem: Problem
    sums: Tensor
    extras: Sequence[Tensor]
    tolerance: Tolerance
    factor: Tensor | None = None
    doubt: Tensor | None = None
    planted: bool = False
    unjudged: Tensor | None = None
    _stored: Sequence[Limits] = field(default=(), repr=False)

    def stored(self, centres: bool) -> Self:
        """With its limits worked out once, instead of at each use."""
        limits = [part if centres else part._replace(centre=None) for part in self._limits()]
        return replace(self, _stored=limits)

    def rejects(self, result: Tensor) -> Tensor:
        """One boolean on the device, so nothing waits for it."""
        flags = [self._outside(result, part).any() for part in self._stored or self._limits()]
        return flags[0] if len(flags) == 1 else torch.stack(flags).any()

    def max_error(self, result: Tensor) -> Tensor:
        """The largest distance from the reference, where that is defined. On the device too."""
        kept = self._stored and self._stored[0].centre is not None
        errors: list[Tensor] = []
        for box, low, high, centre, _ in self._stored if kept else self._limits():
            assert centre is not None
            error = _comparable(result[box]) - centre
            if self._epilogue or self.planted:
                error.masked_fill_(low.isinf() | high.isinf(), 0)
            errors += torch.aminmax(error)
        return torch.stack(errors).abs().max().nan_to_num(math.inf, math.inf)

    def differences(self, result: Tensor) -> str:
        """How many elements are rejected, and the first few."""
        name, count = self.problem.signature.by_role("xwy")[2], 0
        examples: list[str] = []
        for part in self._limits():
            assert part.centre is not None
            outside = self._outside(result, part).nonzero()
            count += len(outside)
            for index in map(tuple, outside[: _SHOWN - len(examples)].tolist()):
                place = [cut.start + i for cut, i in zip(part.box, index, strict=True)]
                actual, wanted = result[part.box][index].item(), part.centre[index].item()
                examples.append(f"{name}{place} is {actual:.8g} for {wanted:.8g}")
        return f"{count} of {result.numel()} elements differ: {', '.join(examples)}"

    @property
    def _epilogue(self) -> Fused | None:
        return None if acts_on_operands(self.problem.fused) else self.problem.fused

    def _outside(self, result: Tensor, part: Limits) -> Tensor:
        values = _comparable(result if result.shape == part.low.shape else result[part.box])
        # No limits hold a NaN, so where one may be right it is compared as +Inf.
        if self.planted or self._epilogue:
            values = values.nan_to_num(math.inf, math.inf, math.inf if self.planted else -math.inf)
        nearest = part.low if part.low is part.high else values.clamp(part.low, part.high)
        outside = values != nearest
        return outside if part.may_spoil is None else outside & ~(part.may_spoil & values.isinf())

    def _limits(self) -> Iterator[Limits]:
        return map(self._limits_of, boxes(self.problem.result))

    def _limits_of(self, box: Box) -> Limits:
        def part(tensor: Tensor) -> Tensor:
            if tensor.dim() == 2:
                tensor = tensor.view(*tensor.shape, *[1] * self.problem.rank)
            return tensor.expand(self.sums.shape)[box]

        def rounded(values: Tensor) -> Tensor:
            return _comparable(narrowed(values, dtype))

        dtype = torch_dtype(self.problem.result.element, self.sums.device)
        tolerance, fused = self.tolerance, self._epilogue
        c = self.sums[box].float()
        slack: Tensor | float = tolerance.absolute
        if self.factor is not None:
            c = c * part(self.factor)
            slack = slack and slack * part(self.factor)
        if relative := tolerance.relative + (tolerance.function if fused else 0):
            slack = slack + relative * c.abs().nan_to_num_(0, 0)
        if self.doubt is not None:
            slack = slack + part(self.doubt) * c.abs()
        extras = [part(extra).float() for extra in self.extras] if fused else []
        centre = finished(fused, c, extras)
        if fused:
            slack = self._spread(fused, c, slack, extras, centre)
        if isinstance(slack, float) and not slack and self.unjudged is None:
            low = high = rounded(centre)
        else:
            low, high = rounded(centre - slack), rounded(centre + slack)
        if fused:
            _set(low, high, ~(centre + slack).isfinite(), -math.inf, math.inf)
        may_spoil = None
        if self.planted:
            if self.unjudged is not None:
                _set(low, high, part(self.unjudged), -math.inf, math.inf)
            spoilt = _any_non_finite([c, *extras])
            may_spoil = spoilt | low.isinf() if self.problem.fused else None
            _set(low, high, spoilt & ~centre.isfinite(), math.inf, math.inf)
        return Limits(box, low, high, saturated(centre, dtype), may_spoil)

    def _spread(
        self, fused: Fused, c: Tensor, slack: Tensor | float, extras: list[Tensor], centre: Tensor
    ) -> Tensor:
        """The slack of the sums and the extras, carried through the function, and its own."""
        share = self.tolerance.function

        def moved(tries: Iterable[tuple[Tensor, list[Tensor]]]) -> Tensor:
            down, up = ((finished(fused, *arguments) - centre).abs_() for arguments in tries)
            return torch.maximum(down, up)

        spread = moved((c + error, extras) for error in (-slack, slack))
        for i, extra in enumerate(extras):
            nudged = (extra * (1 + error) for error in (-share, share))
            spread += moved((c, [*extras[:i], other, *extras[i + 1 :]]) for other in nudged)
        size = centre.abs()
        if fused.activation == "power":
            # As exp2(gamma * log2(base)), it loses a bit each time the exponent doubles.
            size = size * (1 + size.clamp(min=1).log2() / 8)
        if is_curved(fused):
            # A curve may be approximated to a quarter of the result's own roundoff. It also adds
            # and subtracts 1, however small its value is, and alpha scales that.
            spread += self.problem.result.element.unit_roundoff / 4 * centre.abs()
            alpha = abs(fused.numbers.get("alpha", 1))
            size += max(1, 1 / alpha if fused.activation == "soft_relu" else alpha)
        return spread.add_(size, alpha=share).add_(_SMALLEST_NORMAL)


def _comparable(values: Tensor) -> Tensor:
    """fp16 holds every 8-bit value, and has the arithmetic and the infinities that they lack."""
    return values.half() if values.itemsize == 1 else values


def _any_non_finite(tensors: Sequence[Tensor]) -> Tensor:
    return ~torch.stack([tensor.isfinite() for tensor in tensors]).all(0)


def _set(low: Tensor, high: Tensor, where: Tensor, least: float, greatest: float) -> None:
    low.masked_fill_(where, least)
    high.masked_fill_(where, greatest)
