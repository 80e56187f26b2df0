"""What the depthwise kernels share. A thread slides down a strip of columns of a few groups.

Every value here is a tensor of threads x vector, and tuples of them are a thread's registers.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from ckprof.instances.core.arguments import Multiple
from ckprof.instances.core.target import Target
from ckprof.instances.device.columns import unzip
from ckprof.instances.kernels.depthwise.algorithm import Depthwise
from ckprof.instances.runtime.calls import compiled_in
from ckprof.ops import Problem

_SECTOR_BYTES = 32
# This many of a thread's sums cross the program together.
BUNDLE = tl.constexpr(32)


class Tuning(NamedTuple):
    """Compiled in. A turn reads `stride` rows, each `span` wide, and ends `spread` rows.

    Rows are prefetched `lead` turns early, and `sharers` threads share a sector. A vector is
    loaded as `words` of 32 bits or, if there are none, by `tl.load`.
    """

    filter: int
    stride: int
    spread: int
    patch: int
    vector: int
    lanes: int
    depth: int
    span: int
    threads: int
    warp: int
    interleaved: bool
    transposed: bool
    lead: int
    sharers: int
    words: int
    unroll: int
    trim: bool
    staged: bool
    flat: bool


class Plane(NamedTuple):
    """x or y. The pitches are in elements."""

    height: int
    width: int
    image_pitch: int
    group_pitch: int
    row_pitch: int
    column_pitch: int


class Strip(NamedTuple):
    """A thread's offset in a tensor, and its first column and first group there."""

    offset: tl.tensor
    column: tl.tensor
    group: tl.tensor


@triton.jit
def thread_numbers(tuning: Tuning) -> tl.tensor:
    """Without a `tl.load` to go by, Triton would pass a thread's values through shared memory.

    This one fixes the layout of all that follows from it. It reads nothing, and adds 0.
    """
    numbers = tl.arange(0, tuning.threads)[:, None]
    words = tl.zeros((), tl.int64).to(tl.pointer_type(tl.int32)) + numbers
    return numbers + tl.load(words, mask=numbers >= tuning.threads, other=0)


@triton.jit
def strip_of(plane: Plane, image: tl.tensor, group: tl.tensor, column: tl.tensor) -> Strip:
    offset = image * plane.image_pitch + column * plane.column_pitch + group * plane.group_pitch
    return Strip(offset, column, group)


@triton.jit
def is_inside(index: tl.tensor, size: tl.tensor) -> tl.tensor:
    """0 <= index < size, in one comparison."""
    return tl.cast(index, tl.uint32) < tl.cast(size, tl.uint32)


@triton.constexpr_function
def log2(value: int) -> int:
    return value.bit_length() - 1


@triton.jit
def rounded_down(offsets: tl.tensor, vector: tl.constexpr) -> tl.tensor:
    """To a multiple of `vector`, in a way that tells the compiler so."""
    return (offsets >> log2(vector)) * vector


# Triton translates a function once for each list of argument types, and that is most of this
# kernel's compile time. Small functions of equal slices more than halve it.
@triton.jit
def add_products(total: tl.tensor, values: tl.tuple, weights: tl.tuple) -> tl.tensor:
    for i in tl.static_range(len(weights)):
        total += values[i] * weights[i]
    return total


@triton.jit
def zeros_of(count: tl.constexpr, tuning: Tuning) -> tl.tuple:
    zero = tl.zeros((tuning.threads, tuning.vector), tl.float32)
    zeros: tl.tuple = ()
    for _ in tl.static_range(count):
        zeros = zeros + (zero,)
    return zeros


@triton.jit
def add_places(bundle: tl.tensor, lanes: tl.constexpr) -> tl.tensor:
    """From threads x sums to lanes x sums."""
    places: tl.constexpr = bundle.shape[0] // lanes
    by_place = bundle.reshape(places, lanes * bundle.shape[1])
    if places > bundle.shape[1]:
        total = tl.sum(by_place, 0)
    else:
        # One transpose through shared memory, where `tl.sum` would shuffle each sum several times.
        terms = unzip(by_place.trans())
        total = terms[0]
        for place in tl.static_range(1, places):
            total += terms[place]
    return total.reshape(lanes, bundle.shape[1])


def tuning_of(algorithm: Depthwise, problem: Problem, target: Target) -> Tuning:
    stride, spread, span = algorithm.window(problem.direction)
    vector_bytes = algorithm.vector * problem.signature.types.x.bytes
    copies = problem.signature.fused != "scaleadd_ab"
    lanes = target.warp_threads if algorithm.flat else algorithm.lanes
    tuning = Tuning(
        algorithm.filter,
        stride,
        spread,
        algorithm.patch,
        algorithm.vector,
        lanes,
        algorithm.depth,
        span,
        algorithm.warps * target.warp_threads,
        target.warp_threads,
        interleaved=problem.layout == "NHWGC",
        transposed=problem.direction == "bwd_data",
        lead=algorithm.lead,
        sharers=max(1, min(lanes, _SECTOR_BYTES // vector_bytes)),
        words=triton.cdiv(vector_bytes, 4) if copies and target.capability >= 80 else 0,
        unroll=algorithm.unroll,
        trim=algorithm.trim,
        staged=algorithm.staged,
        flat=algorithm.flat,
    )
    return compiled_in(tuning)


def options_of(algorithm: Depthwise, problem: Problem, target: Target) -> dict[str, int]:
    """A cap on registers makes the occupancy known. A fused operation needs some more."""
    options = {"num_warps": algorithm.warps, "num_stages": 1}
    if target.capability >= 80 and not problem.fused:
        options["maxnreg"] = algorithm.registers(problem)
    return options


def plane_of(problem: Problem, index: int, algorithm: Depthwise) -> Plane:
    spec, interleaved = problem.tensors[index], problem.layout == "NHWGC"
    image, group, _, row, column = spec.strides
    vector = algorithm.vector
    is_fixed = algorithm.fixed_groups or not interleaved
    return Plane(
        spec.shape[3],
        spec.shape[4],
        Multiple(image, vector),
        tl.constexpr(1) if interleaved else group,
        Multiple(row, vector),
        tl.constexpr(problem.G if interleaved else 1) if is_fixed else Multiple(column, vector),
    )
