"""Seeded data to verify and to time on, drawn on the device that will use it."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch

from ckprof.ops.dtypes import TF32, Element
from ckprof.ops.layouts import TensorSpec
from ckprof.ops.problem import Problem
from ckprof.ops.tensors import allocate, memory_order

# With more non-zero terms in a sum, its rounding noise would start to hide lost precision.
REAL_TERMS = 2048
# A sum of n random signs passes 5 * sqrt(n) once in two million.
_DEVIATIONS = 5
_MOST_DRAWS = 16
_CHUNK_ELEMENTS = 2**26


@dataclass(frozen=True)
class Inputs:
    x: torch.Tensor
    w: torch.Tensor


def exact_draws(problem: Problem) -> int:
    """How many sets `Source.exact` gives: enough to use every (channel, tap) of a thinned sum."""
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
        self._x, self._w, _ = problem.tensors
        terms = problem.C * problem.taps
        self._real_period = max(1, round(terms / REAL_TERMS))
        # Real-pass outputs come out near 1, far from either end of any format.
        scale = math.sqrt(self._real_period / terms)
        types = problem.signature.types
        self._dense = Inputs(
            self._normal(self._x, 1.0, types.compute_a),
            self._normal(self._w, scale, types.compute_b),
        )

    def timing(self, kind: str) -> Inputs:
        """`random` is dense and real. `integers` and `zeros` are ckProfiler's init 1 and 0."""
        if kind == "random":
            return self._dense
        low, high = {"integers": (-5, 5), "zeros": (0, 1)}[kind]

        def draw(chunk: torch.Tensor) -> torch.Tensor:
            return chunk.random_(low, high, generator=self._random)

        return Inputs(self._fill(self._x, draw), self._fill(self._w, draw))

    def real(self) -> Inputs:
        """Zero-mean values that the compute types hold exactly, so every product is exact."""
        return Inputs(self._dense.x, self._thinned(self._dense.w, self._real_period, 1)[0])

    def exact(self) -> list[Inputs]:
        """Random signs. x has no zero, so dropping any term of a kept weight changes its sum."""

        def signs(chunk: torch.Tensor) -> torch.Tensor:
            return chunk.random_(0, 2, generator=self._random).mul_(2).sub_(1)

        x, w = self._fill(self._x, signs), self._fill(self._w, signs)
        thinned = self._thinned(w, _exact_period(self._problem), exact_draws(self._problem))
        return [Inputs(x, weights) for weights in thinned]

    def _thinned(self, w: torch.Tensor, period: int, draws: int) -> list[torch.Tensor]:
        """Copies with one weight in `period` kept; each filter and draw keeps other positions."""
        if period == 1:
            return [w]
        positions = torch.randperm(w[0, 0].numel(), generator=self._random, device=self._device)
        filters = torch.arange(self._problem.K, device=self._device)
        turn = ((positions + draws * filters[:, None]) % period).view(w.shape[1:])
        return [w.clone().masked_fill_(turn != -draw % period, 0) for draw in range(draws)]

    def _normal(self, spec: TensorSpec, scale: float, compute: Element) -> torch.Tensor:
        def draw(chunk: torch.Tensor) -> torch.Tensor:
            chunk.normal_(0, scale, generator=self._random)
            if compute == TF32:
                chunk.view(torch.int32).bitwise_and_(-(2 ** (24 - TF32.significand_bits)))
            return chunk

        return self._fill(spec, draw)

    def _fill(self, spec: TensorSpec, draw: Callable[[torch.Tensor], torch.Tensor]) -> torch.Tensor:
        tensor = allocate(spec, self._device)
        for chunk in memory_order(tensor).split(_CHUNK_ELEMENTS):
            chunk.copy_(draw(torch.empty(len(chunk), device=self._device)))
        return tensor
