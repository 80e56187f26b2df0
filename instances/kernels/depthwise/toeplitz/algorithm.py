"""The knobs of `depthwise_toeplitz`, and what it keeps in its workspace."""

from dataclasses import dataclass, replace
from math import prod
from typing import ClassVar, NamedTuple

from ckprof.instances.core.algorithm import PortableAlgorithm, is_power_of_two, knob
from ckprof.instances.core.contract import Splitting
from ckprof.instances.core.target import Target
from ckprof.instances.kernels.depthwise.axes import axes_of, ends_of, why_not_depthwise
from ckprof.instances.kernels.depthwise.toeplitz.covers import (
    Cover,
    Folding,
    best_covers,
    best_folding,
)
from ckprof.instances.planning.packing import aligned
from ckprof.instances.planning.tiling import cdiv
from ckprof.ops import Problem, Signature

# With fewer taps, or with more zeros between them, plain multiply-adds are faster.
_FEWEST_TAPS, _MOST_WINDOW_A_TAP = 25, 16
# It takes this many to pay for transposing NHWGC.
_FEWEST_TRANSPOSED_TAPS = 100
_MOST_SUMS_A_WARP = 4096
_LARGEST_STRIDE = 4
# Positions far beyond this mark what does not exist.
_LONGEST_AXIS = 2**26
_MOST_SCRATCH_BYTES = 2**30
# The weight gradient is split until a multiprocessor has so many programs, or a part so few steps.
_WANTED_PROGRAMS, _FEWEST_STEPS = 4, 16


class Lines(NamedTuple):
    """The filter's rows with zeros around and between their taps, each in shifted `copies`.

    Whatever a result's place in its patch, its weights are whole vectors of one copy.
    """

    rows: int
    copies: int
    length: int


class Scratch(NamedTuple):
    """The workspace's bytes, in order. `weights` are the lines, or a weight gradient's sums.

    In NHWGC the others hold the source and the result with the groups outermost.
    """

    source: int
    result: int
    weights: int


def planar(problem: Problem) -> Problem:
    """What the kernel that multiplies computes. Transposes turn NHWGC into it and back."""
    if problem.layout != "NHWGC":
        return problem
    return replace(problem, layout="NGCHW_GKYXC", fused=None)


@dataclass(frozen=True)
class ToeplitzDepthwise(PortableAlgorithm):
    """Each group is a matrix product, whose one operand is the filter as a Toeplitz matrix.

    `tile` is patches x a patch's results x a step of the values under it. In the weight gradient
    it is values x results x a step of patches. `vector` is the widest access along a row.
    """

    family: ClassVar[str] = "depthwise_toeplitz"
    dtypes: ClassVar[tuple[str, ...]] = ("tf32", "fp16", "bf16")

    tile: tuple[int, int, int] = knob()
    warps: int = knob("w", 4, (1, 2, 4, 8))
    stages: int = knob("s", 3, (1, 2, 3, 4, 5, 6))
    vector: int = knob("v", 4, (2, 4, 8))

    def __post_init__(self) -> None:
        super().__post_init__()
        fits = len(self.tile) == 3 and all(is_power_of_two(n) and 16 <= n <= 256 for n in self.tile)
        self.require(fits, "tile", "must be three powers of two from 16 to 256")
        self.require(
            self.tile[0] * self.tile[1] <= _MOST_SUMS_A_WARP * self.warps,
            "tile",
            f"must not pass {_MOST_SUMS_A_WARP} sums a warp",
        )

    def check(self, signature: Signature) -> None:
        super().check(signature)
        self.require_plain_operands(signature, "vector")
        self.require_one_access(signature, self.vector)

    def shared_bytes(self, problem: Problem) -> int:
        rows, columns, step = self.tile
        ring = self.stages * (rows + columns) * step * problem.signature.types.x.bytes
        return max(ring, 4 * rows * columns)

    def why_not(self, problem: Problem, target: Target) -> str | None:
        if reason := why_not_depthwise(problem) or super().why_not(problem, target):
            return reason
        fewest = _FEWEST_TRANSPOSED_TAPS if problem.layout == "NHWGC" else _FEWEST_TAPS
        if problem.taps < fewest:
            return f"it needs a filter of at least {fewest} taps in this layout"
        if prod(problem.window) > _MOST_WINDOW_A_TAP * problem.taps:
            return f"dilation must not make the filter over {_MOST_WINDOW_A_TAP} times as large"
        if max(problem.stride) > _LARGEST_STRIDE:
            return f"it takes strides up to {_LARGEST_STRIDE}"
        if max(*problem.input, *problem.output, *problem.left_pad) > _LONGEST_AXIS:
            return f"it takes axes of up to {_LONGEST_AXIS} positions"
        if problem.direction != "bwd_weight" and not self.covers(problem):
            return "a tile's results cannot hold a vector for every phase of the stride"
        if self.scratch(problem, 1).weights > _MOST_SCRATCH_BYTES:
            return "its Toeplitz matrices would pass 1 GiB"
        if target.is_gpu and self.shared_bytes(problem) > target.shared_bytes:
            return f"it needs {self.shared_bytes(problem)} bytes of shared memory"
        return None

    def covers(self, problem: Problem) -> tuple[Cover, ...]:
        axes = axes_of(planar(problem))[-problem.rank :]
        return best_covers(axes, problem.N, self.tile, self.vector) or ()

    def folding(self, problem: Problem) -> Folding:
        axes = axes_of(planar(problem))[-problem.rank :]
        return best_folding(axes, problem.N, self.tile, self.vector)

    def lines(self, problem: Problem) -> Lines:
        *outer, columns = self.covers(problem)
        copies = columns.axis.spread * self.vector
        length = columns.span + columns.reach // copies * self.vector
        return Lines(prod(cover.meetings for cover in outer), copies, length)

    def splitting(self, problem: Problem, target: Target) -> Splitting | None:
        if problem.direction != "bwd_weight":
            return None
        folding = self.folding(problem)
        programs = problem.G * folding.blocks * cdiv(folding.values, self.tile[0])
        wanted = cdiv(_WANTED_PROGRAMS * max(target.multiprocessors, 1), programs)
        share = max(cdiv(folding.steps, wanted), _FEWEST_STEPS)
        part_bytes = self.scratch(problem, 1).weights
        return Splitting(cdiv(folding.steps, share), folding.steps, part_bytes)

    def scratch(self, problem: Problem, split_k: int) -> Scratch:
        source, result = (problem.tensors[index] for index in ends_of(problem))
        if problem.direction == "bwd_weight":
            weights = 4 * problem.result.elements * self.folding(problem).sums_a_tap * split_k
        else:
            weights = problem.G * prod(self.lines(problem)) * source.element.bytes
        # A fused operation is applied to unrounded sums, as they are transposed back.
        sizes = (source.bytes, 4 * result.elements if problem.fused else result.bytes)
        copies = (aligned(n) * (problem.layout == "NHWGC") for n in sizes)
        return Scratch._make((*copies, weights))

    def workspace_bytes(self, problem: Problem, target: Target, split_k: int) -> int:
        return sum(self.scratch(problem, split_k))
