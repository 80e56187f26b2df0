"""The knobs of `depthwise_blocked`, and how it cuts a problem into patches and blocks of taps."""

from dataclasses import dataclass
from math import gcd, prod
from typing import ClassVar, NamedTuple

from ckprof.instances.core.algorithm import PortableAlgorithm, knob
from ckprof.instances.core.contract import Splitting
from ckprof.instances.core.target import Target
from ckprof.instances.kernels.depthwise.axes import Axis, axes_of, why_not_depthwise
from ckprof.instances.planning.tiling import cdiv
from ckprof.ops import Problem, Signature

_MOST_SUMS = 64
# A block's weights, or their sums, stay in registers.
_MOST_BLOCK_WEIGHTS = 64
# Compile time grows with the multiply-adds that are written out, and the values that they load.
_MOST_BLOCK_PRODUCTS, _MOST_STRIDED_VALUES = 1600, 160
_LARGEST_STRIDE = 4
# A patch's last position must not overflow, even where it is far past the edge.
_LARGEST_DILATION = 2**14
_MOST_PLACES = 2**30
# The weight gradient is split until a multiprocessor has this many warps, or a part so few steps.
_WANTED_WARPS, _FEWEST_STEPS = 64, 4


class Course(NamedTuple):
    """Compiled in: a thread's `results` along one axis, and a block of `taps`.

    The thread loads `segments` runs of `span` values. Result i and tap t meet at the value
    (i * stride + t * step + phase) / spread of them. A last block has only `tail` taps.
    """

    results: int
    taps: int
    tail: int
    stride: int
    spread: int
    phase: int
    step: int
    span: int
    segments: int


class Cut(NamedTuple):
    """One axis in `patches`, whose results lie `spacing` apart."""

    axis: Axis
    course: Course
    spacing: int
    patches: int

    @property
    def blocks(self) -> int:
        return cdiv(self.axis.filter, self.course.taps)


class Cuts(NamedTuple):
    """`vector` groups share a thread. A row of the result is stored in runs of `run` elements,
    and if it is `ragged` it starts and ends within one."""

    images: int
    planes: Axis
    rows: Cut
    columns: Cut
    vector: int
    run: int
    ragged: bool

    @property
    def places(self) -> int:
        """The patches of one group."""
        return self.images * self.planes.result * self.rows.patches * self.columns.patches

    @property
    def tap_blocks(self) -> int:
        return self.planes.filter * self.rows.blocks * self.columns.blocks

    @property
    def patch_results(self) -> int:
        """Of all a thread's groups."""
        return self.rows.course.results * self.columns.course.results * self.vector


def _cut(axis: Axis, count: int, taps: int, contiguous: bool = False, slack: int = 0) -> Cut:
    """Results a dilation apart share their values as neighbours do without one.

    `contiguous` results cannot, so each tap has a segment of its own unless they overlap.
    """
    spacing = 1 if contiguous else axis.dilation
    if not contiguous:
        count = min(count, cdiv(axis.result, spacing))
    count = cdiv(count, axis.spread) * axis.spread
    taps = min(cdiv(taps, axis.spread) * axis.spread, axis.filter)
    phase, reach = -axis.pad % axis.spread, (count - 1) * axis.stride + 1
    step, span, segments = axis.dilation // spacing, reach, taps
    if step < reach or step == 1:
        span, segments = (reach - 1 + (taps - 1) * step + phase) // axis.spread + 1, 1
    else:
        step = reach
    tail = axis.filter % taps
    course = Course(count, taps, tail, axis.stride, axis.spread, phase, step, span, segments)
    return Cut(axis, course, spacing, spacing * cdiv(axis.result + slack, count * spacing))


def whole_run(width: int, widest: int) -> int | None:
    """The run that rows of this width are made of, unless it is under half the widest."""
    run = gcd(width, widest)
    return run if 2 * run >= widest else None


@dataclass(frozen=True)
class BlockedDepthwise(PortableAlgorithm):
    """A thread computes a `patch` of rows x columns, from one block of the filter at a time.

    A block is up to `taps` wide, and as high as the filter if registers allow. In 1D the rows are
    images. `vector` is the widest access: of groups in NHWGC, where `lanes` neighbouring threads
    take neighbouring vectors, and otherwise along a row. Under a stride a patch may be lower.
    """

    family: ClassVar[str] = "depthwise_blocked"
    dtypes: ClassVar[tuple[str, ...]] = ("fp32", "tf32", "fp16", "bf16")

    patch: tuple[int, int] = knob("p")
    taps: int = knob("t", 16, (4, 8, 16, 32))
    vector: int = knob("v", 1, (1, 2, 4, 8))
    lanes: int = knob("l", 1, (1, 2, 4, 8, 16, 32))
    warps: int = knob("w", 4, (1, 2, 4, 8))

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require(len(self.patch) == 2 and min(self.patch) > 0, "patch", "must be two sizes")

    def check(self, signature: Signature) -> None:
        super().check(signature)
        self.require_plain_operands(signature, "vector")
        interleaved = signature.layout == "NHWGC"
        self.require(self.lanes == 1 or interleaved, "lanes", "over groups need NHWGC")
        self.require_one_access(signature, self.vector)
        self.require(
            interleaved or self.patch[1] % self.vector == 0,
            "vector",
            "along a row must divide the patch's columns",
        )
        self.require(
            prod(self.patch) * (self.vector if interleaved else 1) <= _MOST_SUMS,
            "patch",
            f"must not pass {_MOST_SUMS} results a thread",
        )

    def why_not(self, problem: Problem, target: Target) -> str | None:
        if reason := why_not_depthwise(problem):
            return reason
        if max(problem.stride) > _LARGEST_STRIDE or max(problem.dilation) > _LARGEST_DILATION:
            return f"it takes strides up to {_LARGEST_STRIDE} and dilations to {_LARGEST_DILATION}"
        if any(axis.spread > 1 and axis.dilation > 1 for axis in axes_of(problem)[1:]):
            return "its data gradient takes a stride or a dilation along an axis, but not both"
        if self.cuts(problem).places * problem.G > _MOST_PLACES:
            return "32-bit numbers cannot count its patches"
        return super().why_not(problem, target)

    def cuts(self, problem: Problem) -> Cuts:
        images, (planes, rows, columns) = problem.N, axes_of(problem)
        if problem.rank == 1:
            x, _, y = (spec.strides[0] for spec in problem.tensors)
            source, result = (y, x) if problem.direction == "bwd_data" else (x, y)
            images, rows = 1, Axis(images, images, source_pitch=source, result_pitch=result)
        interleaved = problem.layout == "NHWGC"
        vector, run, slack = gcd(self.vector, problem.G) if interleaved else 1, 1, 0
        if not interleaved:
            run = gcd(columns.result, self.vector)
            if problem.direction != "bwd_weight" and columns.spread == 1:
                # All the rows of a patch must start at the same place in a run.
                several = _cut(rows, self.patch[0], 1).course.results > 1
                apart = rows.result_pitch * rows.dilation * several
                widest = whole_run(columns.result, self.vector) or gcd(apart, self.vector)
                run, slack = widest, widest - gcd(widest, run)
        taps = min(self.taps, _MOST_BLOCK_WEIGHTS // vector)
        across = _cut(columns, self.patch[1], taps, not interleaved, slack)
        weights = across.course.taps * vector
        products = weights * prod(self.patch)
        high = max(min(_MOST_BLOCK_WEIGHTS // weights, _MOST_BLOCK_PRODUCTS // products), 1)
        if problem.direction == "bwd_weight":
            high = cdiv(rows.filter, cdiv(rows.filter, high))
        elif high < rows.filter or across.blocks > 1:
            high = 1
        down = _cut(rows, self.patch[0], high)
        # Strided rows share few values, so a lower patch loses little.
        most_rows = _MOST_STRIDED_VALUES // (across.course.span * across.course.segments)
        while rows.stride > 1 and down.course.results > 1 and down.course.span > most_rows:
            down = _cut(rows, down.course.results // 2, high)
        return Cuts(
            images, planes, down, across, vector, gcd(run, across.course.results), slack > 0
        )

    def group_blocks(self, problem: Problem, cuts: Cuts) -> int:
        return cdiv(problem.G // cuts.vector, self.lanes)

    def steps(self, cuts: Cuts, target: Target) -> int:
        """How often a program's threads go into the patches of a block of groups."""
        return cdiv(cuts.places * self.lanes, self.warps * target.warp_threads)

    def splitting(self, problem: Problem, target: Target) -> Splitting | None:
        if problem.direction != "bwd_weight":
            return None
        cuts = self.cuts(problem)
        steps = self.steps(cuts, target)
        warps = self.group_blocks(problem, cuts) * cuts.tap_blocks * self.warps
        wanted = cdiv(_WANTED_WARPS * max(target.multiprocessors, 1), warps)
        share = max(cdiv(steps, wanted), _FEWEST_STEPS)
        return Splitting(cdiv(steps, share), steps, 4 * problem.result.elements)

    def workspace_bytes(self, problem: Problem, target: Target, split_k: int) -> int:
        """The parts of a weight gradient or, in NHWGC, the filters with their groups innermost."""
        copies = split_k if problem.direction == "bwd_weight" else problem.layout == "NHWGC"
        return 4 * problem.tensors[1].elements * copies
