"""What a portable matrix algorithm makes of one gradient: its tiles, parts and workspace."""

from dataclasses import dataclass
from functools import cached_property
from typing import Protocol

from ckprof.instances.core.algorithm import fits_32_bits
from ckprof.instances.core.contract import Splitting
from ckprof.instances.core.target import Target
from ckprof.instances.planning.merging import as_wide_groups
from ckprof.instances.planning.packing import Packing
from ckprof.instances.planning.stream_k import Shares, shares_of
from ckprof.instances.planning.tiling import Tiling, tiling_of
from ckprof.ops import Problem


class Knobs(Protocol):
    """What this needs of a `MatrixTiles`."""

    @property
    def tile(self) -> tuple[int, int, int]: ...
    @property
    def warps(self) -> int: ...
    @property
    def stages(self) -> int: ...
    @property
    def vectors(self) -> tuple[int, int]: ...
    @property
    def two_stage(self) -> bool: ...
    @property
    def offset_bits(self) -> int: ...
    def slots(self, problem: Problem, target: Target) -> int: ...


@dataclass(frozen=True)
class GradientWork:
    """`merged` neighbouring groups are one wide group."""

    algorithm: Knobs
    problem: Problem
    packing: Packing
    merged: int = 1
    dense_rows: bool = False
    stream_k: bool = False

    @cached_property
    def seen(self) -> tuple[Problem, Problem, Problem]:
        """The problems whose x, w and y the kernel finds."""
        if self.merged == 1:
            return self.packing.seen
        p, merged = self.problem, self.merged
        return as_wide_groups(p, merged), p, as_wide_groups(p, merged)

    @cached_property
    def tiling(self) -> Tiling:
        return tiling_of(self.seen[0], self.algorithm.tile)

    @property
    def _tile_bytes(self) -> int:
        return 4 * self.algorithm.tile[0] * self.algorithm.tile[1]

    def why_not(self) -> str | None:
        seen_x, _, seen_y = self.seen
        y_vector, vector = self.algorithm.vectors
        # The weight gradient loads C from x, and the data gradient from w.
        loaded = (
            self.seen[1] if self.problem.direction == "bwd_data" and self.merged == 1 else seen_x
        )
        if seen_y.K % y_vector or loaded.C % vector:
            return f"its vectors need K divisible by {y_vector} and C by {vector}"
        steps = self.tiling.tiles * self.tiling.steps if self.stream_k else self.tiling.steps
        narrow = self.algorithm.offset_bits == 32
        if narrow and not (steps < 2**30 and all(map(fits_32_bits, self.seen))):
            return "32-bit offsets cannot reach across these tensors"
        return None

    def splitting(self, target: Target) -> Splitting | None:
        if self.stream_k:
            return None
        two_stage = self.algorithm.two_stage
        whole = 4 * self.problem.result.elements
        part_bytes = whole if two_stage else self.tiling.tiles * self._tile_bytes
        return self.tiling.splitting(
            self.algorithm.slots(self.problem, target), two_stage, part_bytes
        )

    def shares(self, target: Target) -> Shares:
        tiles, steps, shortest = self.tiling.tiles, self.tiling.steps, self.tiling.shortest_share
        return shares_of(
            tiles, steps, self.algorithm.slots(self.problem, target), shortest, persistent=False
        )

    def workspace_bytes(self, target: Target, split_k: int) -> int:
        if splitting := self.splitting(target):
            kept = split_k > 1 or self.algorithm.two_stage
            return sum(self.packing.sizes) + kept * split_k * splitting.part_bytes
        shares = self.shares(target)
        partials = shares.tiles + shares.programs if shares.share % shares.steps else 0
        return sum(self.packing.sizes) + partials * self._tile_bytes
