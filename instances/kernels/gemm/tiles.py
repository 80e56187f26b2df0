"""What the portable matrix families have in common: a tile, and what it takes of a device."""

from dataclasses import dataclass
from typing import ClassVar

from ckprof.instances.core.algorithm import PortableAlgorithm, is_power_of_two, knob
from ckprof.instances.core.target import REGISTERS, Target
from ckprof.ops import Problem

# The generations of NVIDIA's chips with wgmma, and then those with tcgen05, which needs barriers.
_ASYNCHRONOUS, _BARRIER_BYTES = (9, 10, 11), 16
# Pointers, masks and operands take about this many registers besides the sums.
_OTHER_REGISTERS = 72
_MOST_RESIDENT = 8
# The interpreter has no multiprocessors, and should cut tiles too.
_FEWEST_SLOTS = 3


@dataclass(frozen=True)
class Tiles(PortableAlgorithm):
    """`tile` is the rows x columns x reduction step of one program's product."""

    # Whether even a forward kernel may transpose its operands, and pass on its sums in 32 bits.
    transposes: ClassVar[bool] = False

    tile: tuple[int, int, int] = knob()
    warps: int = knob("w", 4, (1, 2, 4, 8, 16))
    stages: int = knob("s", 3, (1, 2, 3, 4, 5, 6, 7, 8))

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require(
            len(self.tile) == 3 and all(is_power_of_two(n) and 16 <= n <= 512 for n in self.tile),
            "tile",
            "must be three powers of two from 16, a matrix instruction's size, to 512",
        )
        self.require(
            self.tile[0] * self.tile[1] <= min(self.warps, 8) * 32 * 128,
            "tile",
            "must not pass 128 sums a thread or 32,768 in all: the rest of the registers is needed",
        )

    def why_not(self, problem: Problem, target: Target) -> str | None:
        if target.is_gpu and (need := self.shared_bytes(problem, target)) > target.shared_bytes:
            return f"it needs {need} bytes of shared memory; the device has {target.shared_bytes}"
        return super().why_not(problem, target)

    def shared_bytes(self, problem: Problem, target: Target) -> int:
        """An upper bound on what Triton allocates, known without compiling."""
        rows, columns, depth = self.tile
        a, b, result = problem.signature.elements
        # The asynchronous multiplies of these chips read a stage while the others fill.
        generation = target.capability // 10
        buffers = self.stages if generation in _ASYNCHRONOUS else max(self.stages - 1, 1)
        barriers = _BARRIER_BYTES * (generation in _ASYNCHRONOUS[1:])
        # An operand that is computed from what was loaded goes through a buffer of its own.
        loads = 2 if problem.signature.fused == "scaleadd_ab" else 1
        buffers = buffers * loads + (loads > 1 or problem.signature.converts)
        stage = (rows * a.bytes + columns * b.bytes) * depth
        if target.arch == "gfx950":
            # From Triton 3.8 on its copies are asynchronous too, into padded buffers.
            buffers, stage = buffers + 1, stage + stage // 16
        if problem.direction == "fwd" and not self.transposes:
            return max(buffers * stage, rows * columns * result.bytes) + barriers
        # Matrix units read only 16-bit operands transposed in place, and parts leave in 32 bits.
        return max((buffers + (a.bytes != 2)) * stage, rows * columns * 4) + barriers

    def slots(self, problem: Problem, target: Target) -> int:
        """How many programs run at once."""
        threads = self.warps * target.warp_threads
        registers = self.tile[0] * self.tile[1] + threads * _OTHER_REGISTERS
        shared = self.shared_bytes(problem, target)
        resident = min(REGISTERS // registers, target.shared_bytes // shared, _MOST_RESIDENT)
        return max(target.multiprocessors * max(resident, 1), _FEWEST_SLOTS)
