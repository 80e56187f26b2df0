"""The knobs of WAVELET, whose tiles are powers of two, and the rules that they obey."""

import operator
from dataclasses import dataclass, replace
from typing import ClassVar

from ckprof.instances.core.algorithm import knob, why_not_specialization
from ckprof.instances.core.arguments import ROW_BYTES
from ckprof.instances.core.contract import Splitting
from ckprof.instances.core.target import Target
from ckprof.instances.kernels.hopper.limits import (
    GATHER_WARPS,
    SPECIALIZATIONS,
    HopperAlgorithm,
    Registers,
    share_registers,
    shared_bytes,
)
from ckprof.instances.kernels.hopper.spans import Span, spans_of, suits_im2col
from ckprof.instances.planning.packing import (
    VECTOR_BYTES,
    Packing,
    folded_packing,
    packing_of,
    why_not_packing,
)
from ckprof.instances.planning.stream_k import Shares, shares_of
from ckprof.instances.planning.tiling import Tiling, cdiv, tiling_of
from ckprof.ops import Problem, Signature


def _why_not_mirror(problem: Problem) -> str | None:
    pads = map(max, problem.left_pad, problem.right_pad)
    if problem.taps == 1 or max(problem.stride) > 1 or any(map(operator.ge, pads, problem.window)):
        return "the mirror needs several taps, a stride of 1, and pads smaller than the window"
    return None


@dataclass(frozen=True)
class Wavelet(HopperAlgorithm):
    """Stores are as wide as the output's sizes allow, up to `store_bytes`. TMA writes whole vectors
    of channels, and the consumer's threads anything else. `occupancy` blocks share a
    multiprocessor, so that one's stores hide behind another's multiplies. `stream_k` lets the tiles
    of a ragged last wave be cut, along the reduction, into pieces of at least 1/stream_k.

    With `two_stage`, the weight gradient is split into parts, which a second kernel adds and casts.
    Its `mirror` gathers y instead of x, which is less to gather if K is the smaller.
    An operand goes through a `Packing` unless its channels are innermost, in whole vectors.
    """

    family: ClassVar[str] = "wavelet"

    store_bytes: int = knob("b", 16, (1, 2, 4, 8, 16))
    specialization: str = knob("", "Default", SPECIALIZATIONS)
    occupancy: int = knob("o", 1, (1, 2))
    stream_k: int = knob("sk", 1, tuple(range(1, 17)))
    two_stage: bool = knob("two_stage", False)
    mirror: bool = knob("mirror", False)

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require(
            len(self.tile) == 3
            and self.tile[0] in (64, 128, 256)
            and {*self.tile[1:]} <= {16, 32, 64, 128, 256},
            "tile",
            "must be three powers of two: 64 to 256 rows, and columns and a step of 16 to 256",
        )
        self.require(self.tile[0] >= 16 * self.warps, "tile", "needs 16 rows for each warp")
        self.require(
            self.stream_k == 1 or not self.two_stage,
            "stream_k",
            "joins its parts within the launch: it rules out two_stage",
        )
        self.require(
            not self.mirror or (self.two_stage and self.gathers),
            "mirror",
            "needs two_stage, and the Default specialization",
        )

    @property
    def gathers(self) -> bool:
        """Unless the im2col matrix is the tensor itself."""
        return self.specialization == "Default"

    def check(self, signature: Signature) -> None:
        super().check(signature)
        types, budget = signature.types, Budget(self, signature)
        self.require(signature.dtype != "fp32", "dtype", "cannot be fp32: matrix units use tf32")
        self.require_direction(signature, "two_stage", "bwd_weight")
        self.require(
            signature.direction == "fwd" or budget.operand_bytes == 2,
            "dtype",
            "of a gradient must be 16-bit: matrix units read no other operands transposed",
        )
        rows, columns, depth = self.tile
        self.require(
            64 <= depth * budget.operand_bytes <= 256 and columns * budget.result_bytes >= 32,
            "tile",
            "needs a step of 64 to 256 bytes, and 32 bytes or more of columns",
        )
        self.require(self.store_bytes >= budget.result_bytes, "store_bytes", "must hold an element")
        # fp8 keeps a second set of sums, in full precision.
        sums = rows * columns // (32 * self.warps) * (1 + types.multiplies_fp8)
        self.require_room(budget.registers.hold(sums, columns), budget.slab_buffers > 0)

    def why_not(self, problem: Problem, target: Target) -> str | None:
        if self.mirror and (reason := _why_not_mirror(problem)):
            return reason
        tiling = self.tiling(problem)
        if reason := self.why_not_hopper(problem, tiling.tiles * tiling.steps, target):
            return reason
        if problem.direction == "bwd_data" and self.stream_k > 1 and max(problem.stride) > 1:
            return "stream-K shares out equal tiles, and a stride's phases are unequal"
        if problem.direction == "bwd_weight" and self.reorders(problem) and not self.two_stage:
            return "only the cast stage can write w with its taps innermost, or C in part vectors"
        return why_not_specialization(self.specialization, problem) or why_not_packing(problem)

    def computed(self, problem: Problem) -> Problem:
        """What the first kernel sees. In the mirror, x and y change places and the taps reverse."""
        if not self.mirror:
            return problem
        left, right = (
            tuple(size - 1 - pad for size, pad in zip(problem.window, pads, strict=True))
            for pads in (problem.left_pad, problem.right_pad)
        )
        return replace(
            problem, C=problem.K, K=problem.C, input=problem.output, left_pad=left, right_pad=right
        )

    def packing(self, problem: Problem) -> Packing:
        packing = (folded_packing if self.two_stage else packing_of)(self.computed(problem))
        # TMA rounds to tf32 as it loads. cp.async cannot, so it reads a rounded copy.
        if problem.dtype == "tf32" and self.gathers and not self.im2col_spans(packing):
            return packing_of(problem, copies_x=True)
        return packing

    def im2col_spans(self, packing: Packing) -> list[Span]:
        """Innermost first, if TMA's im2col mode can gather: each box must lie within one tap."""
        inner, source = packing.inner, packing.gathered
        width = self.tile[1 if inner.direction == "bwd_weight" else 2]
        box = min(width, ROW_BYTES // source.element.bytes)
        if not self.gathers or inner.direction == "bwd_data" or inner.C % box:
            return []
        spans = spans_of(inner, source, inner.output, inner.left_pad)[::-1]
        return spans if suits_im2col(source, spans) else []

    def reorders(self, problem: Problem) -> bool:
        """Whether a weight gradient's sums come out in another order than w's."""
        return self.mirror or problem.taps_innermost or self.packing(problem).inner.C != problem.C

    def tiling(self, problem: Problem) -> Tiling:
        return tiling_of(self.packing(problem).inner, self.tile)

    def shares(self, problem: Problem, target: Target, split_k: int) -> Shares:
        tiling, slots = self.tiling(problem), target.multiprocessors * self.occupancy
        steps = cdiv(tiling.steps, split_k)
        shortest = cdiv(steps, self.stream_k)
        return shares_of(tiling.tiles * split_k, steps, slots, shortest, persistent=True)

    def splitting(self, problem: Problem, target: Target) -> Splitting | None:
        if not self.two_stage:
            return None
        part_bytes = 4 * self.packing(problem).inner.result.elements
        slots = target.multiprocessors * self.occupancy
        return self.tiling(problem).splitting(slots, True, part_bytes)

    def workspace_bytes(self, problem: Problem, target: Target, split_k: int) -> int:
        """Packed operands, then the parts, or a tile for each program that may hand one over."""
        packed = sum(self.packing(problem).sizes)
        if splitting := self.splitting(problem, target):
            return packed + split_k * splitting.part_bytes
        shares = self.shares(problem, target, split_k)
        return packed + bool(shares.cut_tiles) * shares.programs * self.tile[0] * self.tile[1] * 4


@dataclass(frozen=True)
class Budget:
    """How an algorithm shares out a multiprocessor's memory and registers, for one signature."""

    algorithm: Wavelet
    signature: Signature

    @property
    def operand_bytes(self) -> int:
        return self.signature.elements[0].bytes

    @property
    def result_bytes(self) -> int:
        return 4 if self.algorithm.two_stage else self.signature.elements[2].bytes

    @property
    def slab_columns(self) -> int:
        return min(self.algorithm.tile[1], ROW_BYTES // self.result_bytes)

    @property
    def slab_bytes(self) -> int:
        return self.algorithm.tile[0] * self.slab_columns * self.result_bytes

    @property
    def ring_bytes(self) -> int:
        rows, columns, depth = self.algorithm.tile
        return self.algorithm.stages * (rows + columns) * depth * self.operand_bytes

    @property
    def slab_buffers(self) -> int:
        """Output slabs in flight: a whole tile's if the ring leaves room."""
        room = shared_bytes(self.algorithm.occupancy) - self.ring_bytes
        return min(room // self.slab_bytes, self.algorithm.tile[1] // self.slab_columns)

    @property
    def registers(self) -> Registers:
        rows, columns, depth = self.algorithm.tile
        elements = depth * (columns if self.signature.direction == "bwd_weight" else rows)
        copies = elements * self.operand_bytes // (32 * GATHER_WARPS * VECTOR_BYTES)
        warps, occupancy = self.algorithm.warps, self.algorithm.occupancy
        return share_registers(warps, occupancy, copies if self.algorithm.gathers else 0)
