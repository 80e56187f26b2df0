"""What the families that read their activations as `View`s have in common."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import ClassVar

from ckprof.instances.core.algorithm import LARGEST_32_BIT_SIZE, fits_32_bits, knob
from ckprof.instances.core.target import REGISTERS, Target
from ckprof.instances.kernels.gemm.tiles import Tiles
from ckprof.instances.planning.packing import Packing, packing_of, why_not_packing
from ckprof.ops import Problem, Signature

_FEWEST_OTHER_REGISTERS = 32
# Each tile along a side loads the other operand again, which a narrow side does little with.
_NARROW_SIDE, _MOST_NARROW_TILES = 64, 2


@dataclass(frozen=True)
class ViewedTiles(Tiles):
    """Each access is as wide as the sizes allow. With `swap`, the product is transposed.

    On NVIDIA, an `occupancy` above 1 caps the registers so that this many programs run at once.
    """

    dtypes: ClassVar[tuple[str, ...]] = ("fp32", "tf32", "fp16", "bf16")
    transposes: ClassVar[bool] = True

    swap: bool = knob("swap", False)
    occupancy: int = knob("o", 1, (1, 2, 3, 4, 6, 8))

    def __post_init__(self) -> None:
        super().__post_init__()
        sums = self.tile[0] * self.tile[1] // (32 * self.warps)
        self.require(
            self.occupancy == 1 or sums + _FEWEST_OTHER_REGISTERS <= self._registers,
            "occupancy",
            "leaves too few registers beside the sums",
        )

    @property
    def _registers(self) -> int:
        """A thread's share. They are handed out in eights."""
        return min(REGISTERS // (self.occupancy * self.warps * 32) // 8 * 8, 255)

    def why_not(self, problem: Problem, target: Target) -> str | None:
        if self.occupancy > 1 and target.kind == "hip":
            return "only NVIDIA's compiler caps registers, for an occupancy above 1"
        if problem.G > 1 and problem.C == problem.K == 1:
            return "it leaves C = K = 1 in several groups to the depthwise families"
        return super().why_not(problem, target)

    def slots(self, problem: Problem, target: Target) -> int:
        return max(super().slots(problem, target), self.occupancy * target.multiprocessors)

    def options(self, target: Target) -> dict[str, int]:
        options = {"num_warps": self.warps, "num_stages": self.stages}
        caps = self.occupancy > 1 and target.kind == "cuda"
        return options | {"maxnreg": self._registers} if caps else options

    def check(self, signature: Signature) -> None:
        super().check(signature)
        self.require_plain_operands(signature, "the load")


def activations_packing(problem: Problem, x: bool, y: bool) -> Packing:
    """Copy the chosen activations, unless they are channels-last and in whole vectors."""
    both = packing_of(replace(problem, direction="bwd_weight", fused=None))
    seen = (both.seen[0] if x else problem, problem, both.seen[2] if y else problem)
    return Packing(seen, (both.views[0] if x else None, None, both.views[2] if y else None))


def why_not_copies(problem: Problem, packing: Packing) -> str | None:
    return why_not_packing(problem) if packing.copies else "these tensors need no repacking"


def why_not_narrow(side: int, tiles: int) -> str | None:
    """`tiles` of this `side` cover the channels, and whatever counts with them."""
    if side < _NARROW_SIDE and tiles > _MOST_NARROW_TILES:
        return f"tiles of {side} columns are for results that {_MOST_NARROW_TILES} of them cover"
    return None


def why_not_counts(packing: Packing, counts: Iterable[int]) -> str | None:
    """`counts` are the largest numbers that a kernel computes."""
    if max(counts) > LARGEST_32_BIT_SIZE or not all(map(fits_32_bits, packing.seen)):
        return "32-bit offsets cannot reach across these tensors"
    return None
