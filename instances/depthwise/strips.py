"""What the depthwise kernels share. A thread slides down a strip of columns of a few groups.

Every tensor here is threads x vector, and tuples of them are a thread's registers.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from ckprof.instances.calls import Multiple
from ckprof.instances.depthwise.algorithm import Depthwise
from ckprof.instances.fusion import Fusion, load_operand
from ckprof.instances.prefetch import prefetch
from ckprof.instances.target import Target
from ckprof.ops import Problem

_SECTOR_BYTES = 32


class Tuning(NamedTuple):
    """Compiled in. A turn reads `stride` rows, each `span` wide, and ends `spread` rows.

    Rows are prefetched `lead` turns early, and `sharers` threads share a sector.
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


class Plane(NamedTuple):
    """x or y. The pitches are in elements."""

    height: int
    width: int
    image_pitch: int
    group_pitch: int
    row_pitch: int
    column_pitch: int


class Strip(NamedTuple):
    """A thread's offset in a tensor, its first column there, and its groups."""

    offset: tl.tensor
    column: tl.tensor
    groups: tl.tensor


@triton.jit
def strip_of(plane: Plane, image: tl.tensor, groups: tl.tensor, column: tl.tensor) -> Strip:
    offset = image * plane.image_pitch + column * plane.column_pitch + groups * plane.group_pitch
    return Strip(offset, column, groups)


@triton.jit
def unzip(values: tl.tensor) -> tl.tuple:
    """The columns of a threads x vector tensor."""
    if values.shape[1] == 1:
        return (values.reshape(values.shape[0]),)
    else:
        even, odd = tl.split(values.reshape(values.shape[0], values.shape[1] // 2, 2))
        evens, odds = unzip(even), unzip(odd)
        columns: tl.tuple = ()
        for i in tl.static_range(len(evens)):
            columns = columns + (evens[i], odds[i])
        return columns


@triton.jit
def zip_columns(columns: tl.tuple) -> tl.tensor:
    if len(columns) == 1:
        return columns[0].reshape(columns[0].shape[0], 1)
    else:
        pairs = tl.join(zip_columns(columns[::2]), zip_columns(columns[1::2]))
        return pairs.reshape(pairs.shape[0], len(columns))


@triton.jit
def load_rows(
    x: tl.tensor,
    row: tl.tensor,
    rows: tl.constexpr,
    span: tl.constexpr,
    strip: Strip,
    plane: Plane,
    fusion: Fusion,
) -> tl.tuple:
    """`rows` rows from `row` on, each `span` wide. Padding reads as zero."""
    values: tl.tuple = ()
    for r in tl.static_range(rows):
        # With no width, one comparison masks a row of padding too.
        width = tl.where((row + r >= 0) & (row + r < plane.height), plane.width, 0).to(tl.uint32)
        start = strip.offset + (row + r) * plane.row_pitch
        for c in tl.static_range(span):
            mask = (strip.column + c).to(tl.uint32) < width
            offsets = start + c * plane.column_pitch
            values = values + (load_operand(x, 0, offsets, mask, fusion, 0),)
    return values


@triton.jit
def prefetch_rows(
    x: tl.tensor,
    row: tl.tensor,
    rows: tl.constexpr,
    end: tl.tensor,
    own: Strip,
    plane: Plane,
    fusion: Fusion,
    tuning: Tuning,
) -> None:
    """What one turn newly covers. Threads that share a sector ask for different columns of it."""
    for r in tl.static_range(rows):
        width = tl.where((row + r >= 0) & (row + r < end), plane.width, 0).to(tl.uint32)
        for c in tl.static_range(0, tuning.patch * rows, tuning.sharers):
            offsets = own.offset + ((row + r) * plane.row_pitch + c * plane.column_pitch)
            prefetch(x + offsets, (own.column + c).to(tl.uint32) < width, 2, fusion)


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
def widened(values: tl.tuple) -> tl.tuple:
    wide: tl.tuple = ()
    for i in tl.static_range(len(values)):
        wide = wide + (values[i].to(tl.float32),)
    return wide


def tuning_of(algorithm: Depthwise, problem: Problem, target: Target) -> Tuning:
    stride, spread, span = algorithm.window(problem.direction)
    vector_bytes = algorithm.vector * problem.signature.types.x.bytes
    tuning = Tuning(
        algorithm.filter,
        stride,
        spread,
        algorithm.patch,
        algorithm.vector,
        algorithm.lanes,
        algorithm.depth,
        span,
        algorithm.warps * target.warp_threads,
        target.warp_threads,
        interleaved=problem.layout == "NHWGC",
        transposed=problem.direction == "bwd_data",
        lead=algorithm.lead,
        sharers=max(1, min(algorithm.lanes, _SECTOR_BYTES // vector_bytes)),
    )
    return Tuning(*map(tl.constexpr, tuning))


def plane_of(problem: Problem, index: int, vector: int) -> Plane:
    spec, interleaved = problem.tensors[index], problem.layout == "NHWGC"
    image, group, _, row, column = spec.strides
    unit = tl.constexpr(1)
    return Plane(
        spec.shape[3],
        spec.shape[4],
        Multiple(image, vector),
        unit if interleaved else group,
        Multiple(row, vector),
        Multiple(column, vector) if interleaved else unit,
    )
