"""The knobs of fitted WAVELET, whose tiles are multiples of 8, and the rules that they obey."""

from dataclasses import dataclass
from typing import ClassVar

from ckprof.instances.core.algorithm import knob, why_not_specialization
from ckprof.instances.core.arguments import ROW_BYTES
from ckprof.instances.core.target import Target
from ckprof.instances.kernels.hopper.fitted.walk import Walk, walk_of, why_not_halo
from ckprof.instances.kernels.hopper.limits import (
    GATHER_WARPS,
    SPECIALIZATIONS,
    HopperAlgorithm,
    Registers,
    share_registers,
    shared_bytes,
)
from ckprof.instances.planning.packing import (
    VECTOR_BYTES,
    Packing,
    merged_packing,
    narrow_packing,
    why_not_packing,
)
from ckprof.instances.planning.tiling import cdiv
from ckprof.ops import Problem, Signature

# The columns of one transposed box of w.
SLAB = 64
# The gathering threads pass a tile's windows through shared memory.
_WINDOWS_BYTES = 1024


@dataclass(frozen=True)
class Fitted(HopperAlgorithm):
    """`tile` is pixels x channels of the result x reduction step.

    Hopper multiplies 64 rows by any multiple of 8 columns. The columns are the channels or, with
    `swap`, the pixels. Two `teams` of consumers take tiles in turns, so one stores while the other
    multiplies. With a `halo`, that many taps along one axis share each load of x (see `walk`).
    With fewer `copy_bytes`, the producer reads an x whose C is not whole vectors where it lies.
    """

    family: ClassVar[str] = "wavelet_fitted"
    dtypes: ClassVar[tuple[str, ...]] = ("fp16", "bf16", "tf32")
    directions: ClassVar[tuple[str, ...]] = ("fwd", "bwd_data")

    specialization: str = knob("", "Default", SPECIALIZATIONS)
    occupancy: int = knob("o", 1, (1, 2))
    swap: bool = knob("swap", False)
    teams: int = knob("t", 1, (1, 2))
    halo: int = knob("h", 1, tuple(range(1, 8)))
    copy_bytes: int = knob("c", VECTOR_BYTES, (4, 8, VECTOR_BYTES))

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require(
            len(self.tile) == 3
            and self.tile[0] in range(16, 257, 8)
            and self.tile[1] in range(16, 257, 16)
            and self.tile[2] in (16, 32, 64),
            "tile",
            "must be multiples of 8 and of 16, from 16 to 256, and a step of 16, 32 or 64",
        )
        self.require(
            self.product[0] % (16 * self.warps) == 0,
            "tile",
            f"needs whole blocks of 16 {'channels' if self.swap else 'pixels'} for each warp",
        )
        self.require(self.teams == 1 or self.warps == 4, "teams", "are of 4 warps each")
        self.require(self.halo == 1 or self.gathers, "halo", "needs a filter larger than 1")
        self.require(
            self.gathers or not self.narrow,
            "copy_bytes",
            "below 16 needs the Default specialization",
        )
        self._require_room(2)

    def _require_room(self, size: int) -> None:
        """For elements of `size` bytes."""
        rows, columns = self.product
        ring = self.stages * self.stage_rows * self.tile[2] * size
        slab = 16 * self.warps * min(columns * size, ROW_BYTES)
        self.require_room(
            self.registers(size).hold(rows * columns // (32 * self.warps), columns),
            ring + self.teams * slab + _WINDOWS_BYTES <= shared_bytes(self.occupancy),
        )

    @property
    def gathers(self) -> bool:
        return self.specialization == "Default"

    @property
    def narrow(self) -> bool:
        return self.copy_bytes < VECTOR_BYTES

    @property
    def product(self) -> tuple[int, int]:
        """The rows and columns that a team multiplies."""
        pixels, channels, _ = self.tile
        return (channels, pixels) if self.swap else (pixels, channels)

    @property
    def stage_rows(self) -> int:
        """A stage of the ring holds the pixels, and then the filters of each tap of the halo."""
        return self.tile[0] + self.halo * self.tile[1]

    def registers(self, size: int) -> Registers:
        copies = self.tile[0] * size * self.tile[2] // self.copy_bytes if self.gathers else 0
        return share_registers(
            self.warps * self.teams, self.occupancy, cdiv(copies, 32 * GATHER_WARPS)
        )

    def check(self, signature: Signature) -> None:
        super().check(signature)
        size = signature.elements[0].bytes
        self.require(self.tile[2] * size in (64, 128), "tile", "needs a step of 64 or 128 bytes")
        self._require_room(size)
        self.require(
            not self.narrow or (signature.channels_last and size == 2),
            "copy_bytes",
            "below 16 needs the channels last, and 16 bits",
        )
        self.require_direction(signature, "copy_bytes", "fwd")
        self.require(
            signature.direction == "fwd"
            or size > 2
            or self.tile[1] % SLAB == self.tile[2] % SLAB == 0,
            "tile",
            f"of a 16-bit data gradient needs channels and a step in multiples of {SLAB}",
        )

    def packing(self, problem: Problem) -> Packing:
        return self.walk(problem).packing

    def walk(self, problem: Problem) -> Walk:
        packing = narrow_packing(problem) if self.narrow else merged_packing(problem, self.tile[1])
        walk = walk_of(packing, self.tile, self.halo, self.gathers and not self.narrow)
        # TMA rounds to tf32 as it loads. cp.async cannot, so it reads a rounded copy.
        if problem.dtype == "tf32" and self.gathers and not walk.im2col:
            return walk_of(packing.copying(packing.gathered_index), self.tile, self.halo, False)
        return walk

    def counts(self, problem: Problem) -> int:
        return self.walk(problem).counts

    def why_not_piece(self, problem: Problem) -> str | None:
        if problem.direction == "bwd_data" and max(problem.stride) > 1:
            return "its data gradient needs a stride of 1"
        tap_bytes = 2 * problem.C
        if self.narrow and (tap_bytes % self.copy_bytes or tap_bytes % VECTOR_BYTES == 0):
            return f"copies of {self.copy_bytes} bytes are for a C of whole copies, but not vectors"
        packing = self.packing(problem)
        return (
            why_not_specialization(self.specialization, problem)
            or (why_not_packing(problem) if packing.merged == 1 else None)
            or why_not_halo(packing.inner, self.halo)
        )

    def piece_bytes(self, problem: Problem, target: Target, split_k: int) -> int:
        return sum(self.packing(problem).sizes)
