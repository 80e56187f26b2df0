"""The knobs of fitted WAVELET, and the limits of Hopper that they must respect."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar

from ckprof.instances.algorithm import (
    Algorithm,
    Operands,
    knob,
    why_not_specialization,
)
from ckprof.instances.fitted.geometry import Walk, walk_of, why_not_halo
from ckprof.instances.packing import (
    VECTOR_BYTES,
    Packing,
    merged_packing,
    narrow_packing,
    why_not_packing,
)
from ckprof.instances.target import Target
from ckprof.instances.tiling import cdiv
from ckprof.instances.wavelet.algorithm import (
    LOAD_WARPS,
    Registers,
    share_registers,
    shared_bytes,
    why_not_waves,
)
from ckprof.ops import Problem, Signature

if TYPE_CHECKING:
    from ckprof.instances.calls import KernelCall

# The columns of one instruction's sums that leave together, and of one transposed box of w.
SLAB = 64
# The load waves pass a tile's windows through shared memory. If the copy engine gathers instead,
# the barriers take this room.
_WINDOWS_BYTES = 1024


@dataclass(frozen=True)
class Fitted(Algorithm):
    """`tile` is pixels x channels of the result x reduction step.

    Hopper multiplies 64 rows by any multiple of 8 columns. The columns are the channels or, with
    `swap`, the pixels. Two `teams` of math waves take tiles in turns, so one stores while the other
    multiplies. With a `halo`, that many taps along one axis share each load of x (see `geometry`).
    With fewer `copy_bytes`, the load waves read an x whose C is not whole vectors where it lies.
    """

    family: ClassVar[str] = "wavelet_fitted"
    dtypes: ClassVar[tuple[str, ...]] = ("fp16", "bf16")
    directions: ClassVar[tuple[str, ...]] = ("fwd", "bwd_data")

    tile: tuple[int, int, int] = knob()
    warps: int = knob("w", 8, (4, 8))
    stages: int = knob("s", 4, tuple(range(2, 17)))
    specialization: str = knob("", "Default", ("Default", "Filter1x1Stride1Pad0"))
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
            and self.tile[2] in (32, 64),
            "tile",
            "must be multiples of 8 and of 16, from 16 to 256, and a step of 32 or 64",
        )
        rows, columns = self.product
        self.require(
            rows % (16 * self.warps) == 0,
            "tile",
            f"needs whole blocks of 16 {'channels' if self.swap else 'pixels'} for each math wave",
        )
        self.require(self.teams == 1 or self.warps == 4, "teams", "are of 4 warps each")
        self.require(self.halo == 1 or self.gathers, "halo", "needs a filter larger than 1")
        self.require(
            self.gathers or not self.narrow, "copy_bytes", "below 16 needs the load waves to gather"
        )
        self.require(
            self.registers.hold(rows * columns // (32 * self.warps), columns),
            "tile",
            "has more sums than the math waves have registers at this occupancy",
        )
        # The kernel finds the ring at address 0, where Triton puts the largest buffer. Two slots
        # always outweigh a slab.
        ring = self.stages * self.stage_rows * self.tile[2] * 2
        slab = 16 * self.warps * min(columns, SLAB) * 2
        self.require(
            ring + self.teams * slab + _WINDOWS_BYTES <= shared_bytes(self.occupancy),
            "stages",
            "of this tile do not fit in Hopper's shared memory",
        )

    @property
    def gathers(self) -> bool:
        return self.specialization == "Default"

    @property
    def narrow(self) -> bool:
        return self.copy_bytes < VECTOR_BYTES

    @property
    def row_lanes(self) -> int:
        """The gathering threads that share a row of a slot."""
        return 2 * self.tile[2] // self.copy_bytes

    @property
    def product(self) -> tuple[int, int]:
        """The rows and columns that a team multiplies."""
        pixels, channels, _ = self.tile
        return (channels, pixels) if self.swap else (pixels, channels)

    @property
    def stage_rows(self) -> int:
        """A slot of the ring holds the pixels, and then the filters of each tap of the halo."""
        return self.tile[0] + self.halo * self.tile[1]

    @property
    def registers(self) -> Registers:
        rows = cdiv(self.tile[0] * self.row_lanes, 32 * LOAD_WARPS) if self.gathers else 0
        return share_registers(self.warps * self.teams, self.occupancy, rows)

    def check(self, signature: Signature) -> None:
        super().check(signature)
        self.require(signature.channels_last, "layout", "must have the channels last")
        self.require_plain_operands(signature, "a load wave")
        self.require_direction(signature, "copy_bytes", "fwd")
        self.require(
            signature.direction == "fwd" or self.tile[1] % SLAB == self.tile[2] % SLAB == 0,
            "tile",
            f"of a data gradient needs channels and a step in multiples of {SLAB}",
        )

    def packing(self, problem: Problem) -> Packing:
        return narrow_packing(problem) if self.narrow else merged_packing(problem, self.tile[1])

    def walk(self, problem: Problem) -> Walk:
        return walk_of(
            self.packing(problem), self.tile, self.halo, self.gathers and not self.narrow
        )

    def why_not(self, problem: Problem, target: Target) -> str | None:
        if problem.direction == "bwd_data" and max(problem.stride) > 1:
            return "its data gradient needs a stride of 1"
        tap_bytes = 2 * problem.C
        if self.narrow and (tap_bytes % self.copy_bytes or tap_bytes % VECTOR_BYTES == 0):
            return f"copies of {self.copy_bytes} bytes are for a C of whole copies, but not vectors"
        walk = self.walk(problem)
        packing = walk.packing
        return (
            why_not_waves(problem, packing, walk.counts, target)
            or why_not_specialization(self.specialization, problem)
            or (why_not_packing(problem) if packing.merged == 1 else None)
            or why_not_halo(packing.inner, self.halo)
        )

    def workspace_bytes(self, problem: Problem, target: Target, split_k: int) -> int:
        return sum(self.packing(problem).sizes)

    def calls(self, problem: Problem, target: Target, operands: Operands) -> "list[KernelCall]":
        from ckprof.instances.fitted.launch import fitted_calls

        return fitted_calls(self, problem, target, operands)
