"""The knobs of WAVELET, and the limits of Hopper that they must respect."""

import operator
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, ClassVar, NamedTuple

from ckprof.instances.algorithm import (
    Algorithm,
    Operands,
    fits_32_bits,
    knob,
    why_not_specialization,
)
from ckprof.instances.contract import Splitting
from ckprof.instances.packing import (
    VECTOR_BYTES,
    Packing,
    folded_packing,
    packing_of,
    why_not_packing,
)
from ckprof.instances.target import REGISTERS, Target
from ckprof.instances.tiling import Tiling, cdiv, tiling_of
from ckprof.instances.wavelet.schedule import Plan, plan
from ckprof.ops import Problem, Signature

if TYPE_CHECKING:
    from ckprof.instances.calls import KernelCall

LOAD_WARPS = 4
# The widest swizzled row of shared memory, and so of a box, and of a slab of the output.
ROW_BYTES = 128
# What a math wave needs besides its sums.
_OTHER_REGISTERS = 32
# A multiprocessor has 228 KiB; the driver keeps 1 KiB a block, and barriers take under another.
_SHARED_BYTES = 228 * 1024
_OVERHEAD_BYTES = 2048
# After the ring, they take as much as the next buffer is aligned to.
_BARRIERS_BYTES = 1024


class Registers(NamedTuple):
    """Each thread starts with `entry`, and then the load waves hand some to the math waves."""

    entry: int
    load: int
    math: int

    def hold(self, sums: int, columns: int) -> bool:
        """The assembler wants one instruction's sums to fit before any are handed over."""
        return max(sums - self.math, columns // 2 - self.entry) + _OTHER_REGISTERS <= 0


def share_registers(math_warps: int, occupancy: int, copies: int) -> Registers:
    """A gathering thread keeps a pointer and a padding mask for each of its `copies`."""
    entry = min(REGISTERS // (32 * (math_warps + LOAD_WARPS) * occupancy) // 8 * 8, 168)
    load = min(40 + 4 * copies, entry) // 8 * 8
    spare = (entry - load) * LOAD_WARPS // math_warps
    return Registers(entry, load, min((entry + spare) // 8 * 8, 256))


def shared_bytes(occupancy: int) -> int:
    """What a block has for its ring and its stores."""
    return _SHARED_BYTES // occupancy - _OVERHEAD_BYTES


def _reach(packing: Packing) -> int:
    """How far a window or a tap may lie from x, or y. The load waves widen each before adding."""
    inner = packing.inner
    spans = map(sum, zip(inner.window, inner.left_pad, inner.right_pad, strict=True))
    return sum(map(operator.mul, spans, packing.gathered.strides[3:]))


def why_not_waves(problem: Problem, packing: Packing, counts: int, target: Target) -> str | None:
    """`counts` is the largest number that the kernel's loops reach."""
    if target.arch != "sm_90":
        return "WAVELET needs Hopper's warp-group multiply (sm_90)"
    largest = max(counts, _reach(packing))
    if largest >= 2**31 or not all(map(fits_32_bits, (problem, *packing.seen))):
        return "32-bit offsets cannot reach across these tensors"
    if problem.direction != "bwd_weight" and sum(packing.inner.filter) > 31:
        return "the load waves' 32-bit padding mask needs filter sizes that sum to 31 or less"
    return None


def _why_not_mirror(problem: Problem) -> str | None:
    pads = map(max, problem.left_pad, problem.right_pad)
    if problem.taps == 1 or max(problem.stride) > 1 or any(map(operator.ge, pads, problem.window)):
        return "the mirror needs several taps, a stride of 1, and pads smaller than the window"
    return None


@dataclass(frozen=True)
class Wavelet(Algorithm):
    """`tile` is rows x columns x reduction step (see `tiling`); `warps` counts the math waves.

    Stores are as wide as the output's sizes allow, up to `store_bytes`. 16 bytes of channels leave
    through the copy engine, and anything else from the math waves. `occupancy` blocks share a
    multiprocessor, so that one's stores hide behind another's multiplies. `stream_k` lets the tiles
    of a ragged last wave be cut, along the reduction, into pieces of at least 1/stream_k.

    With `two_stage`, the weight gradient is split into parts, which a second kernel adds and casts.
    Its `mirror` gathers y instead of x, which is less to gather if K is the smaller.
    An operand goes through a `Packing` unless its channels are innermost, in whole vectors.
    """

    family: ClassVar[str] = "wavelet"

    tile: tuple[int, int, int] = knob()
    warps: int = knob("w", 8, (4, 8))
    stages: int = knob("s", 4, tuple(range(2, 17)))
    store_bytes: int = knob("b", 16, (1, 2, 4, 8, 16))
    specialization: str = knob("", "Default", ("Default", "Filter1x1Stride1Pad0"))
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
        self.require(self.tile[0] >= 16 * self.warps, "tile", "needs 16 rows for each math wave")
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
        self.require_plain_operands(signature, "a load wave")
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
        self.require(
            budget.registers.hold(sums, columns),
            "tile",
            "has more sums than the math waves have registers at this occupancy",
        )
        self.require(
            budget.slab_buffers > 0, "stages", "of this tile do not fit in Hopper's shared memory"
        )

    def why_not(self, problem: Problem, target: Target) -> str | None:
        if self.mirror and (reason := _why_not_mirror(problem)):
            return reason
        packing, tiling = self.packing(problem), self.tiling(problem)
        if reason := why_not_waves(problem, packing, tiling.tiles * tiling.steps, target):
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
        return (folded_packing if self.two_stage else packing_of)(self.computed(problem))

    def reorders(self, problem: Problem) -> bool:
        """Whether a weight gradient's sums come out in another order than w's."""
        return self.mirror or problem.taps_innermost or self.packing(problem).inner.C != problem.C

    def tiling(self, problem: Problem) -> Tiling:
        return tiling_of(self.packing(problem).inner, self.tile)

    def plan(self, problem: Problem, target: Target, split_k: int) -> Plan:
        tiling, slots = self.tiling(problem), target.multiprocessors * self.occupancy
        return plan(tiling.tiles * split_k, cdiv(tiling.steps, split_k), slots, self.stream_k)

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
        schedule = self.plan(problem, target, split_k)
        return (
            packed + bool(schedule.cut_tiles) * schedule.programs * self.tile[0] * self.tile[1] * 4
        )

    def calls(self, problem: Problem, target: Target, operands: Operands) -> "list[KernelCall]":
        from ckprof.instances.wavelet.launch import wavelet_calls

        return wavelet_calls(self, problem, target, operands)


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
    def has_room_for_engine(self) -> bool:
        """`engine` needs the ring to be the largest buffer, and room for the barriers after it."""
        slabs, room = self.slab_buffers * self.slab_bytes, shared_bytes(self.algorithm.occupancy)
        return slabs <= self.ring_bytes <= room - slabs - _BARRIERS_BYTES

    @property
    def registers(self) -> Registers:
        rows, columns, depth = self.algorithm.tile
        elements = depth * (columns if self.signature.direction == "bwd_weight" else rows)
        copies = elements * self.operand_bytes // (32 * LOAD_WARPS * VECTOR_BYTES)
        warps, occupancy = self.algorithm.warps, self.algorithm.occupancy
        return share_registers(warps, occupancy, copies if self.algorithm.gathers else 0)
