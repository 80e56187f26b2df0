"""The knobs of the depthwise family, and how it cuts an image into bands."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar, NamedTuple

from ckprof.instances.algorithm import Operands, PortableAlgorithm, knob
from ckprof.instances.contract import Splitting
from ckprof.instances.target import REGISTERS, Target
from ckprof.instances.tiling import cdiv
from ckprof.ops import Problem, Signature

if TYPE_CHECKING:
    from ckprof.instances.calls import KernelCall

_MOST_VALUES = 224
# Offsets, masks and conversions take about this many registers more.
_OTHER_REGISTERS = 40
# Loading the filter takes about as long as this many rows.
_SET_UP_ROWS = 2
_MOST_BANDS = 1024
# A part of the weight gradient with fewer turns than this is mostly its final reduction.
_FEWEST_TURNS = 6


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

    def band_turns(self, parts: int) -> int:
        """Short bands share out evenly, but each waits for its first rows."""

        def cost(turns: int) -> int:
            return cdiv(self.chunks * cdiv(len(self.turns), turns), parts) * (turns + _SET_UP_ROWS)

        return min(_band_heights(len(self.turns)), key=cost)


def _band_heights(height: int) -> list[int]:
    return [cdiv(height, bands) for bands in range(1, min(height, _MOST_BANDS) + 1)]


@dataclass(frozen=True)
class Depthwise(PortableAlgorithm):
    """A thread slides down a strip, `patch` outputs wide, of `vector` groups.

    `lanes` neighbouring threads take neighbouring vectors. More of them read longer runs of the
    input; fewer share more of their filter loads. With `lead`, a thread asks the L2 cache for its
    rows that many output rows early. The weight gradient always has two stages.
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

    def why_not(self, problem: Problem, target: Target) -> str | None:
        if (problem.C, problem.K) != (1, 1):
            return "it needs C = 1 and K = 1"
        wanted = ({self.filter}, {self.stride}, {1})
        if (set(problem.filter), set(problem.stride), set(problem.dilation)) != wanted:
            return f"it is compiled for filter {self.filter}, stride {self.stride} and dilation 1"
        if problem.G % self.vector:
            return f"vectors of {self.vector} groups need G divisible by {self.vector}"
        if problem.direction != "fwd" and max(problem.left_pad) >= self.filter:
            return (
                "its slide starts at the filter's reach, so left_pad must be less than the filter"
            )
        return super().why_not(problem, target)

    def band_rows(self, problem: Problem, target: Target, threads_a_band: int, height: int) -> int:
        """Short bands fill the device, but each loads the filter and its first rows again."""
        resident = REGISTERS // (self._values_held(problem.direction) + _OTHER_REGISTERS)
        resident *= max(target.multiprocessors, 1)

        def cost(rows: int) -> float:
            waves = threads_a_band * cdiv(height, rows) / resident
            # The last wave leaves the device half empty, on average.
            return (rows + self.depth - 1 + _SET_UP_ROWS) * max(waves + 0.5, 1)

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
        # On the high side of what the compiler allocates: a second wave would double the time.
        registers = self._values_held(problem.direction) * 9 // 8 + _OTHER_REGISTERS + 8
        resident = REGISTERS // (registers * self.warps * target.warp_threads)
        slots = max(resident, 1) * max(target.multiprocessors, 1)
        most = work.chunks * len(work.turns)
        parts = max(1, min(slots // work.blocks, most // _FEWEST_TURNS))
        items = work.chunks * cdiv(len(work.turns), work.band_turns(parts))
        return Splitting(cdiv(items, cdiv(items, parts)), most, 4 * problem.result.elements)

    def workspace_bytes(self, problem: Problem, target: Target, split_k: int) -> int:
        return 4 * problem.result.elements * split_k if problem.direction == "bwd_weight" else 0

    def calls(self, problem: Problem, target: Target, operands: Operands) -> "list[KernelCall]":
        from ckprof.instances.depthwise.kernel import slide_call
        from ckprof.instances.depthwise.weight import weight_calls

        if problem.direction == "bwd_weight":
            return weight_calls(self, problem, target, operands)
        return [slide_call(self, problem, target, operands)]
