"""The knobs of the weight gradient whose two operands are both matrices of windows."""

from dataclasses import dataclass
from math import prod
from typing import ClassVar

from ckprof.instances.core.algorithm import knob
from ckprof.instances.core.contract import Splitting
from ckprof.instances.core.target import Target
from ckprof.instances.kernels.gemm.viewed import (
    ViewedTiles,
    activations_packing,
    why_not_copies,
    why_not_counts,
    why_not_narrow,
)
from ckprof.instances.planning.packing import Packing
from ckprof.instances.planning.tiling import Tiling, cdiv
from ckprof.instances.planning.views import Span, View, view_of
from ckprof.ops import Problem, Signature

# A row of partial sums is whole stores of 16 bytes.
SUMS_A_STORE = 4


@dataclass(frozen=True)
class DualGemm(ViewedTiles):
    """`tile` is y's columns x x's columns x pixels, or x's first with `swap`. It has two stages.

    Along the innermost `mirror` axes the sum runs over x's pixels, and the taps are y's columns.
    With `repack`, the tile's second operand first goes through a `Packing`.
    """

    family: ClassVar[str] = "gemm_dual"
    directions: ClassVar[tuple[str, ...]] = ("bwd_weight",)

    mirror: int = knob("m", 0, (0, 1, 2, 3))
    repack: bool = knob("repack", False)

    def check(self, signature: Signature) -> None:
        super().check(signature)
        self.require(self.mirror <= signature.rank, "mirror", "must not pass the rank")

    def packing(self, problem: Problem) -> Packing:
        if not self.repack:
            return Packing.none(problem)
        return activations_packing(problem, not self.swap, self.swap)

    def views(self, problem: Problem) -> tuple[View, View]:
        """Of x and of y. A copy of x may have dropped the pixels between strides."""
        (p, _, seen_y), of_x, of_y = self.packing(problem).seen, [], []
        axes = zip(p.input, p.output, p.filter, p.stride, p.dilation, p.left_pad, strict=True)
        for axis, (inputs, outputs, taps, stride, dilation, pad) in enumerate(axes):
            if axis < p.rank - self.mirror:
                of_x.append(Span(outputs, taps, inputs, stride, dilation, pad))
                of_y.append(Span(outputs, 1, outputs))
            else:
                of_x.append(Span(inputs, 1, inputs))
                of_y.append(Span(inputs, taps, outputs, 1, -dilation, -pad))
        return view_of(p.tensors[0], tuple(of_x)), view_of(seen_y.tensors[2], tuple(of_y))

    def part_shape(self, problem: Problem) -> tuple[int, int]:
        """Of a group's partial sums."""
        x, y = self.views(problem)
        return y.columns, cdiv(x.columns, SUMS_A_STORE) * SUMS_A_STORE

    def _part_sums(self, problem: Problem) -> int:
        return problem.G * prod(self.part_shape(problem))

    def tiling(self, problem: Problem) -> Tiling:
        (x, y), (rows, columns, depth) = self.views(problem), self.tile
        height, width = (x.columns, y.columns) if self.swap else (y.columns, x.columns)
        return Tiling(cdiv(height, rows), cdiv(width, columns), problem.G, 1, cdiv(x.rows, depth))

    def why_not(self, problem: Problem, target: Target) -> str | None:
        if reason := super().why_not(problem, target):
            return reason
        if self.mirror:
            strides, taps = problem.stride[-self.mirror :], problem.filter[-self.mirror :]
            if max(strides) > 1 or max(taps) == 1:
                return "the mirrored axes need a stride of 1, and several taps"
        for side, tiles in zip(self.tile[:2], self.tiling(problem)[:2], strict=True):
            if reason := why_not_narrow(side, tiles):
                return reason
        packing = self.packing(problem)
        if self.repack and (reason := why_not_copies(problem, packing)):
            return reason
        counts = (self._part_sums(problem), *(view.reach for view in self.views(problem)))
        return why_not_counts(packing, counts)

    def splitting(self, problem: Problem, target: Target) -> Splitting:
        slots = self.slots(problem, target)
        return self.tiling(problem).splitting(slots, True, 4 * self._part_sums(problem))

    def workspace_bytes(self, problem: Problem, target: Target, split_k: int) -> int:
        return sum(self.packing(problem).sizes) + split_k * 4 * self._part_sums(problem)
