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
from ckprof.instances.kernels.hopper.wavelet.sources import Sources, sources_of
from ckprof.instances.planning.packing import (
    PLANES,
    VECTOR_BYTES,
    Packing,
    aligned,
    why_not_packing,
)
from ckprof.instances.planning.stream_k import Shares, shares_of
from ckprof.instances.planning.tiling import Tiling, cdiv
from ckprof.ops import Problem, Signature


def _why_not_mirror(problem: Problem) -> str | None:
    pads = map(max, problem.left_pad, problem.right_pad)
    if problem.taps == 1 or max(problem.stride) > 1 or any(map(operator.ge, pads, problem.window)):
        return "the mirror needs several taps, a stride of 1, and pads smaller than the window"
    return None


def compact_of(problem: Problem) -> Problem | None:
    """The problem of stride 1 whose result is then spread out, if that pays: see `spread`."""
    if problem.direction != "bwd_data" or problem.signature.channels_last:
        return None
    if max(problem.stride) == 1 or why_not_specialization("Filter1x1Pad0", problem):
        return None
    return replace(problem, input=problem.output, stride=(1,) * problem.rank)


def compact_bytes(problem: Problem) -> int:
    compact = compact_of(problem)
    return aligned(compact.result.bytes) if compact else 0


@dataclass(frozen=True)
class Wavelet(HopperAlgorithm):
    """Stores are as wide as the output's sizes allow, up to `store_bytes`. TMA writes whole vectors
    of channels, and the consumer's threads anything else. `occupancy` blocks share a
    multiprocessor, so that one's stores hide behind another's multiplies. `stream_k` lets the tiles
    of a ragged last wave be cut, along the reduction, into pieces of at least 1/stream_k.

    With `two_stage`, the weight gradient is split into parts, which a second kernel adds and casts.
    Its `mirror` gathers y instead of x, which is less to gather if K is the smaller.
    An operand goes through a `Packing` unless its channels are innermost, in whole vectors, or it
    is channels-first and read `native`. With `swap`, the weight gradient's columns are the
    multiply's rows. `bf16x6` multiplies fp32 as six products of bf16 planes.
    """

    family: ClassVar[str] = "wavelet"

    store_bytes: int = knob("b", 16, (1, 2, 4, 8, 16))
    specialization: str = knob("", "Default", SPECIALIZATIONS)
    occupancy: int = knob("o", 1, (1, 2))
    stream_k: int = knob("sk", 1, tuple(range(1, 17)))
    two_stage: bool = knob("two_stage", False)
    mirror: bool = knob("mirror", False)
    native: bool = knob("native", False)
    swap: bool = knob("swap", False)
    bf16x6: bool = knob("bf16x6", False)

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require(
            len(self.tile) == 3
            and self.product[0] in (64, 128, 256)
            and {*self.tile} <= {16, 32, 64, 128, 256},
            "tile",
            "must be three powers of two: 64 to 256 rows, and columns and a step of 16 to 256",
        )
        self.require(self.product[0] >= 16 * self.warps, "tile", "needs 16 rows for each warp")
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
        self.require(self.gathers or not self.native, "native", "needs the Default specialization")
        self.require(
            not self.bf16x6 or (self.stages > PLANES and not self.native),
            "bf16x6",
            "reads repacked planes, a stage for each: it needs four stages, and rules out native",
        )

    @property
    def product(self) -> tuple[int, int]:
        """The rows and columns that the consumer multiplies."""
        rows, columns, _ = self.tile
        return (columns, rows) if self.swap else (rows, columns)

    @property
    def gathers(self) -> bool:
        """Unless the im2col matrix is the tensor itself."""
        return self.specialization == "Default"

    def check(self, signature: Signature) -> None:
        super().check(signature)
        types, budget = signature.types, Budget(self, signature)
        fp32 = signature.dtype == "fp32"
        self.require(
            self.bf16x6 or not fp32, "dtype", "cannot be fp32 without bf16x6: matrix units use tf32"
        )
        self.require(fp32 or not self.bf16x6, "bf16x6", "is for fp32")
        self.require_direction(signature, "two_stage", "bwd_weight")
        self.require_direction(signature, "swap", "bwd_weight")
        self.require(
            budget.operand_bytes > 1 or (signature.direction == "fwd" and not self.native),
            "dtype",
            "of 8 bits is for forward, and not native: matrix units cannot read it transposed",
        )
        self.require(
            not (self.native and signature.channels_last), "native", "needs channels first"
        )
        (rows, columns), depth = self.product, self.tile[2]
        self.require(
            64 <= depth * budget.operand_bytes <= 256 and columns * budget.result_bytes >= 32,
            "tile",
            "needs a step of 64 to 256 bytes, and 32 bytes or more of columns",
        )
        self.require(self.store_bytes >= budget.result_bytes, "store_bytes", "must hold an element")
        # fp8 and bf16x6 keep a second set of sums, in full precision.
        sums = rows * columns // (32 * self.warps) * (1 + (types.multiplies_fp8 or self.bf16x6))
        self.require_room(budget.registers.hold(sums, columns), budget.slab_buffers > 0)

    def why_not(self, problem: Problem, target: Target) -> str | None:
        if self.mirror and (reason := _why_not_mirror(problem)):
            return reason
        if reason := super().why_not(problem, target):
            return reason
        if problem.direction == "bwd_weight" and len(self.pieces(problem)) > 1:
            adds = self.two_stage and not self.mirror
            return None if adds else "32-bit offsets need two_stage here, without the mirror"
        return None

    def counts(self, problem: Problem) -> int:
        tiling = self.tiling(problem)
        return tiling.tiles * tiling.steps

    def why_not_piece(self, problem: Problem) -> str | None:
        if reason := self.sources(problem).why_not():
            return reason
        if self.budget(problem).slab_buffers < 1:
            return "the ring leaves no room for the scratch copy that this tf32 operand needs"
        phased = problem.direction == "bwd_data" and max(self.computed(problem).stride) > 1
        if phased and self.stream_k > 1:
            return "stream-K shares out equal tiles, and a stride's phases are unequal"
        if problem.direction == "bwd_weight" and self.reorders(problem) and not self.two_stage:
            return "only the cast stage can write w with its taps innermost, or C in part vectors"
        return why_not_specialization(self.specialization, problem) or why_not_packing(problem)

    def computed(self, problem: Problem) -> Problem:
        """What the first kernel sees. In the mirror, x and y change places and the taps reverse."""
        if not self.mirror:
            return compact_of(problem) or problem
        left, right = (
            tuple(size - 1 - pad for size, pad in zip(problem.window, pads, strict=True))
            for pads in (problem.left_pad, problem.right_pad)
        )
        return replace(
            problem, C=problem.K, K=problem.C, input=problem.output, left_pad=left, right_pad=right
        )

    def sources(self, problem: Problem) -> Sources:
        knobs = (self.tile, self.gathers, self.native, self.two_stage, self.bf16x6)
        return sources_of(self.computed(problem), *knobs)

    def packing(self, problem: Problem) -> Packing:
        return self.sources(problem).packing

    def budget(self, problem: Problem) -> "Budget":
        unready = self.sources(problem).unready
        gathered_left = (problem.direction != "bwd_weight") != self.swap
        return Budget(self, problem.signature, *unready[:: 1 if gathered_left else -1])

    def reorders(self, problem: Problem) -> bool:
        """Whether a weight gradient's sums come out in another order than w's."""
        return self.mirror or problem.taps_innermost or self.packing(problem).inner.C != problem.C

    def tiling(self, problem: Problem) -> Tiling:
        return self.sources(problem).tiling

    def shares(self, problem: Problem, target: Target, split_k: int) -> Shares:
        tiling, slots = self.tiling(problem), target.multiprocessors * self.occupancy
        steps = cdiv(tiling.steps, split_k)
        shortest = cdiv(steps, self.stream_k)
        return shares_of(tiling.tiles * split_k, steps, slots, shortest, persistent=True)

    def splitting(self, problem: Problem, target: Target) -> Splitting | None:
        if not self.two_stage:
            return None
        # Each piece of the batch has parts of its own.
        first, *others = self.pieces(problem)
        part_bytes = 4 * self.packing(first).inner.result.elements * (1 + len(others))
        slots = target.multiprocessors * self.occupancy
        return self.tiling(first).splitting(slots, True, part_bytes)

    def piece_bytes(self, problem: Problem, target: Target, split_k: int) -> int:
        """A compact result, packed operands, then a tile for each program that hands one over."""
        shares, (rows, columns, _) = self.shares(problem, target, split_k), self.tile
        handed_over = bool(shares.cut_tiles) * shares.programs * rows * columns * 4
        return compact_bytes(problem) + sum(self.packing(problem).sizes) + handed_over

    def workspace_bytes(self, problem: Problem, target: Target, split_k: int) -> int:
        """The parts come last."""
        splitting = self.splitting(problem, target)
        parts = split_k * splitting.part_bytes if splitting else 0
        return super().workspace_bytes(problem, target, split_k) + parts


@dataclass(frozen=True)
class Budget:
    """How an algorithm shares out a multiprocessor's memory and registers, for one signature.

    `through_registers` and `through_scratch` are as in `Mma`.
    """

    algorithm: Wavelet
    signature: Signature
    through_registers: bool = False
    through_scratch: bool = False

    @property
    def operand_bytes(self) -> int:
        return 2 if self.algorithm.bf16x6 else self.signature.elements[0].bytes

    @property
    def result_bytes(self) -> int:
        return 4 if self.algorithm.two_stage else self.signature.elements[2].bytes

    @property
    def slab_columns(self) -> int:
        return min(self.algorithm.product[1], ROW_BYTES // self.result_bytes)

    @property
    def slab_bytes(self) -> int:
        return self.algorithm.product[0] * self.slab_columns * self.result_bytes

    @property
    def ring_bytes(self) -> int:
        rows, columns, depth = self.algorithm.tile
        return self.algorithm.stages * (rows + columns) * depth * self.operand_bytes

    @property
    def slab_buffers(self) -> int:
        """Output slabs in flight: a whole tile's if the ring leaves room."""
        columns = self.algorithm.product[1]
        scratch = self.through_scratch * 2 * columns * self.algorithm.tile[2] * self.operand_bytes
        room = shared_bytes(self.algorithm.occupancy) - self.ring_bytes - scratch
        return min(room // self.slab_bytes, columns // self.slab_columns)

    @property
    def registers(self) -> Registers:
        rows, columns, depth = self.algorithm.tile
        elements = depth * (columns if self.signature.direction == "bwd_weight" else rows)
        copies = elements * self.operand_bytes // (32 * GATHER_WARPS * VECTOR_BYTES)
        warps, occupancy = self.algorithm.warps, self.algorithm.occupancy
        return share_registers(warps, occupancy, copies if self.algorithm.gathers else 0)
