"""The knobs of the depthwise family, and how it cuts an image into bands."""

from dataclasses import dataclass
from math import gcd
from typing import ClassVar, NamedTuple

from ckprof.instances.core.algorithm import PortableAlgorithm, knob
from ckprof.instances.core.contract import Splitting
from ckprof.instances.core.target import REGISTERS, Target
from ckprof.instances.kernels.depthwise.axes import why_not_depthwise
from ckprof.instances.planning.tiling import cdiv
from ckprof.ops import Problem, Signature

_MOST_VALUES = 224
# In fp32 these still fit in 64 KiB of shared memory when a flat warp of 64 threads doubles them.
_MOST_STAGED = 8192
_FLAT_LANES = 32
# Offsets, pointers and masks take at least this many registers more.
_OTHER_REGISTERS = 16
# Each is the most that lets a multiprocessor hold some multiple of four warps.
_REGISTER_CAPS = (64, 80, 96, 128, 168, 255)
# Loading the filter, or a strip's first rows, takes about as long as this many rows.
_SET_UP_ROWS = 2
_MOST_BANDS = 1024
# A turn waits for memory about as long as this many warps take to compute theirs.
_WAITING_WARPS = 8


class Window(NamedTuple):
    """A turn reads `stride` rows, each `span` wide, and ends `spread` rows."""

    stride: int
    spread: int
    span: int


class WeightWork(NamedTuple):
    """A block of groups has `chunks` of strips, a program's worth each, to slide `turns` down."""

    blocks: int
    strips: int
    chunks: int
    turns: range

    @property
    def all_turns(self) -> int:
        return self.chunks * len(self.turns)

    def longest_part(self, parts: int) -> int:
        """In turns. A part sets up again in each chunk that it reaches, and ends in a reduction."""
        share, height = cdiv(self.all_turns, parts), len(self.turns)
        latest_start = height - gcd(share, height)
        return share + _SET_UP_ROWS * cdiv(latest_start + share, height) + 1


def _band_heights(height: int) -> list[int]:
    return [cdiv(height, bands) for bands in range(1, min(height, _MOST_BANDS) + 1)]


@dataclass(frozen=True)
class Depthwise(PortableAlgorithm):
    """A thread slides down a strip, `patch` outputs wide, of `vector` groups.

    `lanes` neighbouring threads take neighbouring vectors. More of them read longer runs of the
    input; fewer share more of their filter loads. With `lead`, a thread asks the L2 cache for its
    rows that many output rows early. `fixed_groups` compiles G in, so a row's addresses are
    constants apart. The weight gradient always has two stages. With `unroll` turns in its loop, it
    moves its rows of y between registers less often. `trim` branches around the filter rows that
    meet no row of y, or none of this band. `staged` passes the filters through shared memory.
    In place of `lanes`, `flat` runs a warp through all the groups and on into the next strip, so
    that no thread is idle whatever G is.
    """

    family: ClassVar[str] = "depthwise"
    dtypes: ClassVar[tuple[str, ...]] = ("fp32", "tf32", "fp16", "bf16")

    filter: int = knob("f", choices=(3, 5, 7, 9))
    stride: int = knob("s", choices=(1, 2))
    patch: int = knob("p", choices=tuple(range(1, 17)))
    vector: int = knob("v", 1, (1, 2, 4, 8))
    lanes: int = knob("l", 1, (1, 2, 4, 8, 16, 32))
    warps: int = knob("w", 2, (1, 2, 4, 8))
    lead: int = knob("a", 0, tuple(range(17)))
    unroll: int = knob("u", 1, (1, 2))
    fixed_groups: bool = knob("fixed_groups", False)
    trim: bool = knob("trim", False)
    staged: bool = knob("staged", False)
    flat: bool = knob("flat", False)

    @property
    def depth(self) -> int:
        """The output rows that one input row adds to."""
        return cdiv(self.filter, self.stride)

    def window(self, direction: str) -> Window:
        if direction == "bwd_data":
            return Window(1, self.stride, self.patch + self.depth - 1)
        return Window(self.stride, 1, (self.patch - 1) * self.stride + self.filter)

    def _values_held(self, direction: str) -> int:
        stride, spread, span = self.window(direction)
        rows = self.depth * spread**2 * self.patch
        return self.vector * (self.filter**2 + rows + stride * span // 2)

    def registers(self, problem: Problem) -> int:
        """What a thread is allowed: the fewest that it needs, and any that cost no occupancy."""
        stride, spread, span = self.window(problem.direction)
        sums = self.filter**2 + self.depth * spread**2 * self.patch
        loaded = stride * span + (self.patch if problem.direction == "bwd_weight" else 0)
        words = cdiv(self.vector * problem.signature.types.x.bytes, 4)
        needed = self.vector * (sums + stride * span) + words * loaded + _OTHER_REGISTERS
        return next((cap for cap in _REGISTER_CAPS if needed <= cap), _REGISTER_CAPS[-1])

    def _resident_warps(self, problem: Problem, target: Target) -> int:
        """A multiprocessor's four schedulers each have a quarter of its registers."""
        return REGISTERS // (4 * self.registers(problem) * target.warp_threads) * 4

    def check(self, signature: Signature) -> None:
        super().check(signature)
        self.require(
            self._values_held(signature.direction) <= _MOST_VALUES,
            "patch",
            "and vector leave the filter and the sums too few registers",
        )
        self.require(signature.rank == 2, "rank", "must be 2")
        self.require_group_vector(signature, self.vector)
        self.require(
            self.lanes == 1 or signature.layout == "NHWGC", "lanes", "over groups need NHWGC"
        )
        self.require(self.lanes == 1 or not self.flat, "flat", "takes the place of lanes")
        for name in ("fixed_groups", "staged", "flat"):
            self.require(
                not getattr(self, name) or signature.layout == "NHWGC", name, "needs NHWGC"
            )
        weights = (
            self.warps * (_FLAT_LANES if self.flat else self.lanes) * self.vector * self.filter**2
        )
        self.require(
            not self.staged or weights <= _MOST_STAGED,
            "staged",
            f"must not pass {_MOST_STAGED} weights a program",
        )
        for name in ("staged", "flat"):
            self.require_direction(signature, name, "fwd", "bwd_data")
        self.require_direction(signature, "unroll", "bwd_weight")
        self.require_direction(signature, "trim", "fwd", "bwd_weight")

    def why_not(self, problem: Problem, target: Target) -> str | None:
        if reason := why_not_depthwise(problem):
            return reason
        wanted = ({self.filter}, {self.stride}, {1})
        if (set(problem.filter), set(problem.stride), set(problem.dilation)) != wanted:
            return f"it is compiled for filter {self.filter}, stride {self.stride} and dilation 1"
        if problem.G % self.vector:
            return f"vectors of {self.vector} groups need G divisible by {self.vector}"
        if self.flat and self.staged and problem.G < self.vector * target.warp_threads:
            return "a flat warp can stage its filters only if there is a vector for each thread"
        if problem.direction != "fwd" and max(problem.left_pad) >= self.filter:
            return (
                "its slide starts at the filter's reach, so left_pad must be less than the filter"
            )
        return super().why_not(problem, target)

    def turn_multiply_adds(self, target: Target) -> int:
        """A program's, for one row of its strips."""
        return self.warps * target.warp_threads * self.vector * self.patch * self.filter**2

    def band_rows(self, problem: Problem, target: Target, threads_a_band: int, height: int) -> int:
        """Short bands fill the device, but each loads the filter and its first rows again."""
        resident = self._resident_warps(problem, target) * target.warp_threads
        resident *= max(target.multiprocessors, 1)

        def cost(rows: int) -> float:
            waves = threads_a_band * cdiv(height, rows) / resident
            # The last wave leaves the device half empty, on average.
            return (rows + self.depth + _SET_UP_ROWS) * max(waves + 0.5, 1)

        return min(_band_heights(height), key=cost)

    def weight_work(self, problem: Problem, target: Target) -> WeightWork:
        strips, pad = cdiv(problem.output[1], self.patch), problem.left_pad[0]
        chunks = cdiv(problem.N * strips * self.lanes, self.warps * target.warp_threads)
        stop = min(cdiv(problem.input[0] + pad, self.stride), problem.output[0] + self.depth - 1)
        blocks = cdiv(problem.G // self.vector, self.lanes)
        return WeightWork(blocks, strips, chunks, range(pad // self.stride, stop))

    def splitting(self, problem: Problem, target: Target) -> Splitting | None:
        if problem.direction != "bwd_weight":
            return None
        work = self.weight_work(problem, target)
        multiprocessors = max(target.multiprocessors, 1)
        resident = self._resident_warps(problem, target) // self.warps
        # A second wave would double the time.
        fitting = max(resident, 1) * multiprocessors // work.blocks

        def cost(parts: int) -> int:
            warps = cdiv(work.blocks * parts, multiprocessors) * self.warps
            return work.longest_part(parts) * (warps + _WAITING_WARPS)

        auto = min(range(1, min(fitting, work.all_turns) + 1), key=cost, default=1)
        return Splitting(auto, work.all_turns, 4 * problem.result.elements)

    def workspace_bytes(self, problem: Problem, target: Target, split_k: int) -> int:
        return 4 * problem.result.elements * split_k if problem.direction == "bwd_weight" else 0
