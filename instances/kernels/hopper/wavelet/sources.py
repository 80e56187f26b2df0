"""Where WAVELET finds each operand of a problem, and how it gets it into the ring."""

from dataclasses import dataclass
from functools import cached_property, lru_cache
from math import gcd, prod

from ckprof.instances.core.algorithm import why_not_specialization
from ckprof.instances.core.arguments import ROW_BYTES
from ckprof.instances.kernels.hopper.spans import Span, spans_of, suits_im2col
from ckprof.instances.planning.packing import (
    VECTOR_BYTES,
    Packing,
    folded_packing,
    hopper_packing,
    narrow_packing,
    planes_packing,
)
from ckprof.instances.planning.tiling import Tiling, cdiv, tiling_of
from ckprof.ops import Problem

# cp.async copies no less.
_NARROWEST_COPY = 4
# TMA rounds an image up to whole steps. Past this many times its pixels, cp.async loads it.
_MOST_ROUNDING = 1.125


@dataclass(frozen=True)
class Sources:
    """The pairs here are of the gathered operand and the plain one.

    `native` reads channels-first operands where they lie. `folds` lets a weight gradient fold x.
    """

    problem: Problem
    tile: tuple[int, int, int]
    gathers: bool
    native: bool
    folds: bool
    splits: bool

    @property
    def _weighs(self) -> bool:
        return self.problem.direction == "bwd_weight"

    @cached_property
    def _size(self) -> int:
        return self.problem.signature.elements[0].bytes

    @cached_property
    def in_order(self) -> bool:
        """Whether the im2col matrix has just the gathered tensor's pixels."""
        return not why_not_specialization("Filter1x1Stride1Pad0", self.problem)

    @cached_property
    def channels_first(self) -> tuple[bool, bool]:
        """Of several taps, the weight gradient's columns are read from a channels-last copy."""
        if not (self.native and self._weighs):
            return self.native, False
        return self.in_order or (self.problem.taps == 1 and self._size >= _NARROWEST_COPY), True

    @cached_property
    def across(self) -> tuple[bool, bool]:
        """Whether a row of the stage is one term of the reduction."""
        first = self.channels_first
        if self._weighs:
            return not first[0], not first[1]
        return first[0], self.problem.direction == "bwd_data" and not self.packing.transposes_w

    @cached_property
    def _run_bytes(self) -> int:
        """What divides each channel of a channels-first y, up to a vector."""
        return gcd(prod(self.problem.output) * self._size, VECTOR_BYTES)

    @cached_property
    def copy_bytes(self) -> int:
        """Of cp.async. Under a window or a stride, neighbouring pixels may lie apart."""
        if self.channels_first[0] and not self.in_order:
            return self._size
        return self._run_bytes if self.channels_first[0] or self.gathers_plain else VECTOR_BYTES

    @cached_property
    def image_steps(self) -> int:
        """The steps of each image, if TMA loads a channels-first y for the weight gradient."""
        pixels, depth = prod(self.problem.output), self.tile[2]
        steps = cdiv(pixels, depth)
        suits = self._run_bytes == VECTOR_BYTES and steps * depth <= _MOST_ROUNDING * pixels
        return steps if self.channels_first[1] and suits else 0

    @property
    def gathers_plain(self) -> bool:
        return self.channels_first[1] and not self.image_steps

    @cached_property
    def packing(self) -> Packing:
        problem = self.problem
        if self.splits:
            return planes_packing(problem, self.folds)
        if self.native and problem.direction == "fwd":
            return narrow_packing(problem)
        packing = (folded_packing if self.folds else hopper_packing)(problem)
        if self.native:
            packing = packing.with_tensor(2, problem, None)
        if self._weighs and self.channels_first[0]:
            packing = packing.with_tensor(0, problem, None)
        return packing

    @cached_property
    def spans(self) -> list[Span]:
        """Innermost first, if TMA's im2col mode can gather: each box must lie within one tap."""
        inner, source = self.packing.inner, self.packing.gathered
        box = min(self.tile[1 if self._weighs else 2], ROW_BYTES // source.element.bytes)
        if not self.gathers or self.channels_first[0] or inner.direction == "bwd_data":
            return []
        spans = spans_of(inner, source, inner.output, inner.left_pad)[::-1]
        return spans if inner.C % box == 0 and suits_im2col(source, spans) else []

    @cached_property
    def kind(self) -> str:
        """Of the `Loader`."""
        if self.channels_first[0]:
            return "tiled" if self.image_steps and self.in_order else "gather"
        return "im2col" if self.spans else "gather" if self.gathers else "tiled"

    @cached_property
    def unready(self) -> tuple[bool, bool]:
        """Whether it is tf32 that lies across, or that neither TMA nor a copy has rounded."""
        copied = self.packing.views[self.packing.gathered_index]
        raw = (self.kind == "gather" and not copied, self.gathers_plain)
        tf32 = self.problem.dtype == "tf32"
        return tf32 and (self.across[0] or raw[0]), tf32 and (self.across[1] or raw[1])

    @cached_property
    def tiling(self) -> Tiling:
        """Channels-first, a step lies within one tap."""
        problem, tiling = self.problem, tiling_of(self.packing.inner, self.tile)
        if self.image_steps:
            return tiling._replace(steps=problem.N * self.image_steps)
        if self.native and problem.direction == "fwd":
            return tiling._replace(steps=problem.taps * cdiv(problem.C, self.tile[2]))
        return tiling

    def why_not(self) -> str | None:
        if self.native and self.problem.direction == "bwd_data" and max(self.problem.stride) > 1:
            return "a native data gradient needs a stride of 1"
        if self.copy_bytes < _NARROWEST_COPY:
            return (
                "native 16-bit loads need an even number of pixels, and x or y a plain 1x1 filter"
            )
        return None


sources_of = lru_cache(maxsize=256)(Sources)
