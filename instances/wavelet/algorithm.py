"""The knobs of WAVELET, and the limits of Hopper that they must respect."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar

from ckprof.instances.algorithm import (
    Algorithm,
    Operands,
    fits_32_bits,
    knob,
    why_not_specialization,
    why_not_vectors,
)
from ckprof.instances.target import Target
from ckprof.instances.wavelet.schedule import Plan, plan
from ckprof.ops import Problem, Signature

if TYPE_CHECKING:
    from ckprof.instances.calls import KernelCall

LOAD_VECTOR = 8
LOAD_WARPS = 4
ELEMENT_BYTES = 2
# The output leaves in slabs of one 128-byte swizzle row of channels.
_SLAB_COLUMNS = 64
_REGISTERS = 65536
# A multiprocessor has 228 KiB; the driver keeps 1 KiB a block, and barriers take under another.
_SHARED_BYTES = 228 * 1024
_OVERHEAD_BYTES = 2048


@dataclass(frozen=True)
class Wavelet(Algorithm):
    """`tile` is output pixels x output channels x reduction step; `warps` counts the math waves.

    A `store_vector` of 8 leaves through the copy engine; a narrower one takes any K that it
    divides. `occupancy` blocks share a multiprocessor, so that one's stores hide behind another's
    multiplies. `stream_k` lets the tiles of a ragged last wave be cut, along the reduction, into
    pieces of at least 1/stream_k.
    """

    family: ClassVar[str] = "wavelet"
    index_bits: ClassVar[int] = 32

    tile: tuple[int, int, int] = knob()
    warps: int = knob("w", 8, (4, 8))
    stages: int = knob("s", 4, tuple(range(2, 17)))
    store_vector: int = knob("v", 8, (1, 2, 4, 8))
    specialization: str = knob("", "Default", ("Default", "Filter1x1Stride1Pad0"))
    occupancy: int = knob("o", 1, (1, 2))
    stream_k: int = knob("sk", 1, tuple(range(1, 17)))

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require(len(self.tile) == 3, "tile", "must be three sizes")
        rows, columns, depth = self.tile
        self.require(
            rows in (64, 128, 256) and columns in (16, 32, 64, 128, 256) and depth in (32, 64, 128),
            "tile",
            "must be powers of two: 64 to 256 pixels, 16 to 256 channels, a step of 32 to 128",
        )
        self.require(
            rows >= 16 * self.warps, "tile", "needs 16 pixels for each math wave's instruction"
        )
        self.require(
            rows * columns // (32 * self.warps) + 32 <= self.math_registers,
            "tile",
            "has more sums than the math waves have registers at this occupancy",
        )
        self.require(
            self.slab_buffers > 0, "stages", "of this tile do not fit in Hopper's shared memory"
        )

    @property
    def gathers(self) -> bool:
        """Only a dense matrix can come through the copy engine; the load waves fetch the rest."""
        return self.specialization == "Default"

    @property
    def slab_columns(self) -> int:
        return min(self.tile[1], _SLAB_COLUMNS)

    @property
    def slab_buffers(self) -> int:
        """Output slabs in flight: a whole tile's if the ring leaves room."""
        rows, columns, depth = self.tile
        ring = self.stages * (rows + columns) * depth * ELEMENT_BYTES
        room = _SHARED_BYTES // self.occupancy - _OVERHEAD_BYTES - ring
        wanted = columns // self.slab_columns if self.store_vector == 8 else 1
        return min(room // (rows * self.slab_columns * ELEMENT_BYTES), wanted)

    @property
    def entry_registers(self) -> int:
        """What each thread starts with, before the load waves hand theirs to the math waves."""
        threads = 32 * (self.warps + LOAD_WARPS) * self.occupancy
        return min(_REGISTERS // threads // 8 * 8, 168)

    @property
    def load_registers(self) -> int:
        """A gathering thread keeps a pointer and a padding mask for each of its rows."""
        rows_each = self.tile[0] * self.tile[2] // (32 * LOAD_WARPS * LOAD_VECTOR)
        return min(40 + 4 * rows_each, self.entry_registers) // 8 * 8 if self.gathers else 40

    @property
    def math_registers(self) -> int:
        spare = (self.entry_registers - self.load_registers) * LOAD_WARPS // self.warps
        return min((self.entry_registers + spare) // 8 * 8, 256)

    def check(self, signature: Signature) -> None:
        super().check(signature)
        self.require(signature.dtype in ("fp16", "bf16"), "dtype", "must be fp16 or bf16")
        self.require(signature.channels_last, "layout", "must be channels-last")

    def why_not(self, problem: Problem, target: Target) -> str | None:
        if target.arch != "sm_90":
            return "WAVELET needs Hopper's warp-group multiply (sm_90)"
        if not fits_32_bits(problem) or self.plan(problem, target).steps_in_all >= 2**31:
            return "32-bit offsets cannot reach across these tensors"
        if sum(problem.filter) > 31:
            return "the load waves' 32-bit padding mask needs filter sizes that sum to 31 or less"
        return why_not_specialization(self.specialization, problem) or why_not_vectors(
            LOAD_VECTOR, self.store_vector, problem
        )

    def plan(self, problem: Problem, target: Target) -> Plan:
        return plan(problem, self.tile, target.multiprocessors * self.occupancy, self.stream_k)

    def workspace_bytes(self, problem: Problem, target: Target) -> int:
        """An fp32 tile for each program that may hand a partial sum to another."""
        schedule = self.plan(problem, target)
        return schedule.programs * self.tile[0] * self.tile[1] * 4 if schedule.cut_tiles else 0

    def calls(self, problem: Problem, target: Target, operands: Operands) -> "list[KernelCall]":
        from ckprof.instances.wavelet.launch import forward_call

        return [forward_call(self, problem, self.plan(problem, target), operands)]
