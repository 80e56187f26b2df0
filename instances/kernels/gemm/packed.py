"""The knobs of the GEMM on packed filters (see `blocks`), and what they make of a problem."""

from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from math import prod
from typing import ClassVar, NamedTuple

from ckprof.instances.core.algorithm import knob
from ckprof.instances.core.target import Target
from ckprof.instances.kernels.gemm.viewed import (
    ViewedTiles,
    activations_packing,
    why_not_copies,
    why_not_counts,
    why_not_narrow,
)
from ckprof.instances.planning.blocks import Blocks, blocks_of
from ckprof.instances.planning.packing import Packing
from ckprof.instances.planning.tiling import cdiv
from ckprof.instances.planning.views import Span, View, view_of
from ckprof.ops import Problem, Signature

_LEAST_DENSITY = 0.25
# A flat reduction works out a tap for each element, so it has to save this share of the steps.
_FLAT_SAVING = 0.2
_MOST_SHIFTS = 16


@dataclass(frozen=True)
class PackedGemm(ViewedTiles):
    """`tile` is blocks x (a block's positions and channels) x reduction step. A block is one
    stride's positions, times `block` along the last two axes.

    With `shift_add`, the taps of the innermost axis are columns too. Each pixel is then loaded once
    for all of them, and their sums are shifted and added before the store.
    With `repack`, the source first goes through a `Packing`.
    """

    family: ClassVar[str] = "gemm_packed"
    directions: ClassVar[tuple[str, ...]] = ("fwd", "bwd_data")

    block: tuple[int, int] = knob("b", (1, 1))
    shift_add: bool = knob("shift_add", False)
    repack: bool = knob("repack", False)

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require(
            len(self.block) == 2 and all(1 <= n <= 16 for n in self.block),
            "block",
            "must be two numbers from 1 to 16",
        )

    def check(self, signature: Signature) -> None:
        super().check(signature)
        self.require(signature.rank > 1 or self.block[0] == 1, "block", "has one axis in 1D: 1xN")

    def work(self, problem: Problem) -> "PackedWork":
        return _work_of(self, problem)

    def why_not(self, problem: Problem, target: Target) -> str | None:
        return super().why_not(problem, target) or self.work(problem).why_not()

    def workspace_bytes(self, problem: Problem, target: Target, split_k: int) -> int:
        work = self.work(problem)
        return sum(work.packing.sizes) + work.filter_elements * problem.tensors[1].element.bytes


class RowTiles(NamedTuple):
    """Tile i loads the rows from `origin + i * advance` on, and stores `advance` rows, which start
    `lag` rows later. The first tap of a stored row lies `lead` rows down the tile."""

    tiles: int
    advance: int
    origin: int = 0
    lag: int = 0
    lead: int = 0


@dataclass(frozen=True)
class PackedWork:
    algorithm: PackedGemm
    problem: Problem

    @property
    def forward(self) -> bool:
        return self.problem.direction == "fwd"

    @cached_property
    def packing(self) -> Packing:
        if not self.algorithm.repack:
            return Packing.none(self.problem)
        return activations_packing(self.problem, self.forward, not self.forward)

    @cached_property
    def blocks(self) -> list[Blocks]:
        """Outermost first. A copy of x may have dropped the pixels between strides."""
        strides = (1, *self.algorithm.block)[-self.problem.rank :]
        seen = replace(self.packing.inner, direction=self.problem.direction)
        return [blocks_of(seen, axis, count) for axis, count in enumerate(strides)]

    @property
    def density(self) -> float:
        return prod(axis.density for axis in self.blocks)

    @property
    def shifted(self) -> Span:
        """The taps that are shifted and added."""
        inner = self.blocks[-1].source
        return inner if self.algorithm.shift_add else Span(inner.size, 1, inner.size)

    @property
    def slots(self) -> int:
        """A tile's columns are this many shifts, each of `width` of the result's columns."""
        return 1 << (self.shifted.taps - 1).bit_length()

    @property
    def width(self) -> int:
        return self.algorithm.tile[1] // self.slots

    @cached_property
    def views(self) -> tuple[View, View]:
        """Of the source and the result."""
        sources, results = [b.source for b in self.blocks], [b.result for b in self.blocks]
        index = 0 if self.forward else 2
        source = self.packing.seen[index].tensors[index]
        if self.algorithm.shift_add:
            # A line has a row for each pixel and for each block, and is whole runs if they are.
            size = sources[-1].size
            run = view_of(source, (*sources[:-1], Span(size, 1, size))).in_runs().row_run
            line = max(size, cdiv(results[-1].windows, run) * run)
            sources[-1], results[-1] = Span(line, 1, size), results[-1]._replace(windows=line)
        return view_of(source, tuple(sources)), view_of(self.problem.result, tuple(results))

    @cached_property
    def loaded(self) -> View:
        return self.views[0].in_runs()

    @cached_property
    def flat(self) -> bool:
        """Whether a step may span several taps."""
        source, depth = self.views[0], self.algorithm.tile[2]
        by_taps = source.taps * cdiv(source.channels, depth)
        saves = cdiv(source.columns, depth) <= (1 - _FLAT_SAVING) * by_taps
        return saves or (self.loaded.taps_fastest and self.loaded.column_run > 1)

    @property
    def steps(self) -> int:
        source, depth = self.views[0], self.algorithm.tile[2]
        if self.flat:
            return cdiv(source.columns, depth)
        return source.taps * cdiv(source.channels, depth)

    @cached_property
    def row_tiles(self) -> RowTiles:
        rows, tall = self.views[0].rows, self.algorithm.tile[0]
        if not self.algorithm.shift_add:
            return RowTiles(cdiv(rows, tall), tall)
        taps, run = self.shifted, self.loaded.row_run
        line = self.views[0].spans[-1].windows
        advance = (tall - (taps.taps - 1) * taps.dilation) // run * run
        # Tiles of whole lines need not overlap.
        if (whole := tall // line * line) >= advance and whole % run == 0:
            return RowTiles(cdiv(rows, whole), whole, lead=-taps.pad)
        origin = -taps.pad // run * run
        return RowTiles(cdiv(rows - origin - taps.pad, advance), advance, origin, taps.pad)

    @property
    def column_tiles(self) -> int:
        return cdiv(self.views[1].columns, self.width)

    @property
    def filter_shape(self) -> tuple[int, int]:
        """The columns and the depth of a group's packed filters, in whole tiles."""
        _, columns, depth = self.algorithm.tile
        return self.column_tiles * columns, self.steps * depth

    @property
    def filter_elements(self) -> int:
        return self.problem.G * prod(self.filter_shape)

    @property
    def programs(self) -> int:
        return self.row_tiles.tiles * self.problem.G * self.column_tiles

    def why_not(self) -> str | None:
        algorithm, taps = self.algorithm, self.shifted
        if self.density < _LEAST_DENSITY:
            return "more than three quarters of its packed filter would be zeros"
        if algorithm.shift_add and (taps.stride > 1 or not 1 < taps.taps <= _MOST_SHIFTS):
            return f"shift_add needs 2 to {_MOST_SHIFTS} innermost taps, on neighbouring windows"
        if 2 * (taps.taps - 1) * taps.dilation > algorithm.tile[0]:
            return "shift_add needs the innermost taps within half of the tile's rows"
        if reason := why_not_narrow(self.width, self.column_tiles):
            return reason
        if algorithm.repack and (reason := why_not_copies(self.problem, self.packing)):
            return reason
        counts = (self.filter_elements, self.programs, *(view.reach for view in self.views))
        return why_not_counts(self.packing, counts)


_work_of = lru_cache(maxsize=256)(PackedWork)
