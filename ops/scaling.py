"""How large test data must be for a fused operation's output to show what the convolution did.

A clamp, a saturating function, an 8-bit type or a large addend can hide a wrong sum. The problem's
own values are never changed, so the data is scaled instead, by what works on a sample.
"""

from collections.abc import Iterable
from dataclasses import dataclass

import torch

from ckprof.ops.elementwise import acts_on_operands, finished
from ckprof.ops.problem import Problem
from ckprof.ops.tensors import narrowed, torch_dtype

_SAMPLE = 1024
# Each operand takes half, and 2^-6 to 2^6 are normal numbers of every floating-point format.
_LARGEST_GAIN = 12
_SMALLEST_ADDEND = 24
_NEARLY_AS_GOOD = 0.75
# The extras that multiply. The others are added.
FACTORS = ("variance", "scale")


@dataclass(frozen=True)
class Scaling:
    """The sums are made 2^`gain` times as large, and added tensors get the deviation `addend`."""

    gain: int = 0
    addend: float = 0.0

    def draw_extra(self, name: str, chunk: torch.Tensor, random: torch.Generator) -> torch.Tensor:
        if name in FACTORS:
            return chunk.uniform_(0.5, 2, generator=random)
        return chunk.normal_(generator=random).mul_(self.addend)


def scaling_for(problem: Problem, deviation: float, step: float) -> Scaling:
    """For sums of this standard deviation, in which an error of `step` should show."""
    if not (fused := problem.fused):
        return Scaling()
    names = list(fused.extras)
    if acts_on_operands(fused):
        growth = 1 + fused.numbers["scale"] ** 2
        deviation, step, names = deviation * growth, step * growth, []
    dtype = torch_dtype(problem.signature.types.y, "cpu")

    def shown(scaling: Scaling) -> float:
        random = torch.Generator().manual_seed(0)
        c, *chunks = torch.randn(1 + len(names), _SAMPLE, generator=random)
        extras = [scaling.draw_extra(*pair, random) for pair in zip(names, chunks, strict=True)]
        right, wrong = (
            narrowed(finished(fused, (c * deviation + error) * 2.0**scaling.gain, extras), dtype)
            for error in (0, step)
        )
        difference = right.float() - wrong.float()
        return (difference.isfinite() & (difference != 0)).float().mean().item()

    def first_good(candidates: Iterable[Scaling]) -> Scaling:
        scores = {scaling: shown(scaling) for scaling in candidates}
        enough = _NEARLY_AS_GOOD * max(scores.values())
        return next(scaling for scaling, score in scores.items() if score >= enough)

    least = 0 if problem.dtype == "int8" else -_LARGEST_GAIN
    gain = first_good(map(Scaling, sorted(range(least, _LARGEST_GAIN + 1), key=abs))).gain
    shifts = range(1, _SMALLEST_ADDEND if names else 2)
    return first_good(Scaling(gain, deviation * 2.0 ** (gain - shift)) for shift in shifts)
