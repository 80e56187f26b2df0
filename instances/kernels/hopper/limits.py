"""The knobs that both Hopper families have, and the limits of the chip that they must respect."""

import operator
from abc import abstractmethod
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

from ckprof.instances.core.algorithm import Algorithm, fits_32_bits, knob
from ckprof.instances.core.target import REGISTERS, Target
from ckprof.instances.planning.batches import pieces_of
from ckprof.instances.planning.packing import Packing
from ckprof.ops import Problem, Signature

# The producer's warps, where it gathers with cp.async. To issue TMA loads, one is enough.
GATHER_WARPS = 4
SPECIALIZATIONS = ("Default", "Filter1x1Stride1Pad0")
# What a consumer thread needs besides its accumulators.
_OTHER_REGISTERS = 32
# A multiprocessor has 228 KiB; the driver keeps 1 KiB a block, and barriers take under another.
_SHARED_BYTES = 228 * 1024
_OVERHEAD_BYTES = 2048


class Registers(NamedTuple):
    """Each thread starts with `entry`, and then the producer hands some to the consumers."""

    entry: int
    producer: int
    consumer: int

    def hold(self, accumulators: int, columns: int) -> bool:
        """The assembler wants one instruction's accumulators to fit before any are handed over."""
        return max(accumulators - self.consumer, columns // 2 - self.entry) + _OTHER_REGISTERS <= 0


def share_registers(consumer_warps: int, occupancy: int, copies: int) -> Registers:
    """A gathering thread keeps an offset and a padding mask for each of its `copies`."""
    entry = min(REGISTERS // (32 * (consumer_warps + GATHER_WARPS) * occupancy) // 8 * 8, 168)
    producer = min(40 + 4 * copies, entry) // 8 * 8
    spare = (entry - producer) * GATHER_WARPS // consumer_warps
    return Registers(entry, producer, min((entry + spare) // 8 * 8, 256))


def has_long_filter(problem: Problem) -> bool:
    """Whether the gather's 32-bit padding mask lacks a bit for each position, and one to spare."""
    return problem.direction != "bwd_weight" and sum(problem.filter) > 31


def shared_bytes(occupancy: int) -> int:
    """What a block has for its ring and its epilogue."""
    return _SHARED_BYTES // occupancy - _OVERHEAD_BYTES


@dataclass(frozen=True)
class HopperAlgorithm(Algorithm):
    """`tile` is rows x columns x reduction step (see `tiling`). `warps` counts a consumer's."""

    fills: ClassVar[str] = "stages"

    tile: tuple[int, int, int] = knob()
    warps: int = knob("w", 8, (4, 8))
    stages: int = knob("s", 4, tuple(range(2, 17)))

    def check(self, signature: Signature) -> None:
        super().check(signature)
        self.require_plain_operands(signature, "the producer")

    def require_room(self, registers: bool, shared: bool) -> None:
        self.require(registers, "tile", "has more accumulators than fit at this occupancy")
        self.require(shared, "stages", "of this tile do not fit in Hopper's shared memory")

    @abstractmethod
    def packing(self, problem: Problem) -> Packing: ...

    @abstractmethod
    def counts(self, problem: Problem) -> int:
        """The largest number that the kernel's loops reach."""

    @abstractmethod
    def why_not_piece(self, problem: Problem) -> str | None: ...

    @abstractmethod
    def piece_bytes(self, problem: Problem, target: Target, split_k: int) -> int:
        """The workspace that one piece uses, and the next one again."""

    def pieces(self, problem: Problem) -> list[Problem]:
        return pieces_of(problem, self._reaches)

    def why_not(self, problem: Problem, target: Target) -> str | None:
        if target.arch != "sm_90":
            return "WAVELET needs Hopper's warp-group multiply (sm_90)"
        pieces = dict.fromkeys(self.pieces(problem))
        if not all(map(self._reaches, pieces)):
            return "32-bit offsets cannot reach across these tensors, or a piece of the batch"
        return next(filter(None, map(self.why_not_piece, pieces)), None)

    def workspace_bytes(self, problem: Problem, target: Target, split_k: int) -> int:
        return max(self.piece_bytes(piece, target, split_k) for piece in self.pieces(problem))

    def _reaches(self, problem: Problem) -> bool:
        packing = self.packing(problem)
        inner = packing.inner
        spans = map(sum, zip(inner.window, inner.left_pad, inner.right_pad, strict=True))
        # How far a window or a tap may lie outside the gathered tensor.
        reach = sum(map(operator.mul, spans, packing.gathered.strides[3:]))
        stored = (problem, *map(packing.stored, range(3)))
        return max(self.counts(problem), reach) < 2**31 and all(map(fits_32_bits, stored))
