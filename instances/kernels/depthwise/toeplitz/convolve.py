"""A depthwise convolution or its data gradient, in which x is what is read and y the result.

A program multiplies the values under some patches of one group by that group's Toeplitz matrix.
Most of the matrix is zeros that are no term of the convolution, so the results are mended.
"""

from math import prod
from typing import NamedTuple

import triton
import triton.language as tl

from ckprof.instances.core.arguments import Multiple, Operands, Pointer
from ckprof.instances.core.costs import Work
from ckprof.instances.core.target import Target
from ckprof.instances.device.dot import multiply_add, precision_of, some_steps
from ckprof.instances.device.fusion import Fusion, Place, finish, fusion_of
from ckprof.instances.device.im2col import Divisor, divide, divisor
from ckprof.instances.device.mending import Definition, definition_of, mend_tile
from ckprof.instances.device.overlap import await_previous, overlaps_launches, release_next
from ckprof.instances.kernels.depthwise.strips import is_inside, rounded_down
from ckprof.instances.kernels.depthwise.toeplitz.algorithm import ToeplitzDepthwise
from ckprof.instances.kernels.depthwise.toeplitz.boxes import (
    Boxes,
    Points,
    boxes_of,
    corners_of,
    digits_of,
    inside_of,
    load_boxes,
    only,
    places_of,
)
from ckprof.instances.runtime.calls import KernelCall, compiled_in
from ckprof.ops import Problem

_SLAB_VECTORS, _NARROWEST_SLAB = tl.constexpr(8), tl.constexpr(16)


class Tuning(NamedTuple):
    """Compiled in."""

    patches: int
    results: int
    step: int
    vector: int
    precision: str
    overlaps: bool


class Sizes(NamedTuple):
    """A group has `tiles`, an image `patches` along each axis, and a patch `reduction` values."""

    images: int
    tiles: Divisor
    patches: tuple[Divisor, ...]
    reduction: int


class Matrix(NamedTuple):
    """The Toeplitz matrices, as lines. A weight's offset is a result's share plus a value's.

    Along each axis, the share of a box's digit is that digit times its pitch. A result's digits
    count backwards, and along a row they choose a copy and a vector of it.
    """

    group_pitch: int
    copies: Divisor
    length: int
    result_pitches: tuple[int, ...]
    value_pitches: tuple[int, ...]


@triton.jit
def _result_shares(outputs: Boxes, matrix: Matrix, tuning: Tuning) -> tl.tensor:
    _, digits = digits_of(tl.arange(0, tuning.results), outputs.sides)
    offsets = 0
    for a in tl.static_range(len(digits)):
        share = (outputs.sides[a].value - 1 - digits[a]) * matrix.result_pitches[a]
        if a == len(digits) - 1:
            shift, copy = divide(share, matrix.copies)
            share = copy * matrix.length + shift * tuning.vector
        offsets += share
    return rounded_down(offsets, tuning.vector)


@triton.jit
def _value_shares(values: tl.tensor, inputs: Boxes, matrix: Matrix, tuning: Tuning) -> tl.tensor:
    """Past a box's end they start again. The values there are zeros, so any weight will do."""
    _, digits = digits_of(values // tuning.vector * tuning.vector, inputs.sides)
    offsets = 0
    for a in tl.static_range(len(digits)):
        offsets += digits[a] * matrix.value_pitches[a]
    return rounded_down(offsets, tuning.vector) + values % tuning.vector


@triton.jit
def _corners(group: tl.tensor, numbers: tl.tensor, sizes: Sizes, boxes: Boxes) -> Points:
    image, patch = digits_of(numbers, sizes.patches)
    return only(corners_of(group, image, patch, boxes), image < sizes.images)


@triton.jit
def _store(
    y: tl.tensor,
    sums: tl.tensor,
    first: tl.constexpr,
    group: tl.tensor,
    corners: Points,
    outputs: Boxes,
    fusion: Fusion,
) -> None:
    """In narrow slabs, of which a thread has few rows: each row's corner takes divisions."""
    half: tl.constexpr = sums.shape[1] // 2
    if half >= _SLAB_VECTORS * outputs.vector and half >= _NARROWEST_SLAB:
        left, right = sums.reshape(sums.shape[0], 2, half).permute(0, 2, 1).split()
        _store(y, left, first, group, corners, outputs, fusion)
        _store(y, right, first + half, group, corners, outputs, fusion)
    else:
        places = places_of(tl.arange(0, sums.shape[1]) + first, outputs)
        offsets = corners.offsets[:, None] + places.offsets[None, :]
        place = Place(offsets, inside_of(corners, places, outputs), group, True)
        tl.store(y + offsets, finish(sums, fusion, place, y.dtype.element_ty), mask=place.inside)


@triton.jit
def _locate(
    patches: tl.tensor, results: tl.tensor, group: tl.tensor, sizes: Sizes, outputs: Boxes
) -> Place:
    corners, places = _corners(group, patches, sizes, outputs), places_of(results, outputs)
    inside = True
    for a in tl.static_range(len(outputs.sizes)):
        inside &= is_inside(corners.positions[a] + places.positions[a], outputs.sizes[a])
    return Place(corners.offsets + places.offsets, inside, group, True)


@triton.jit
def depthwise_toeplitz(
    x: tl.tensor,
    lines: tl.tensor,
    y: tl.tensor,
    inputs: Boxes,
    outputs: Boxes,
    matrix: Matrix,
    sizes: Sizes,
    definition: Definition,
    fusion: Fusion,
    tuning: Tuning,
) -> None:
    group, tile = divide(tl.program_id(0), sizes.tiles)
    patches = tile * tuning.patches + tl.arange(0, tuning.patches)
    corners = _corners(group, patches, sizes, inputs)
    columns = lines + (group * matrix.group_pitch + _result_shares(outputs, matrix, tuning))
    if tuning.overlaps:
        release_next()
        await_previous()
    sums = tl.zeros((tuning.patches, tuning.results), tl.float32)
    for step in range(some_steps(tl.cdiv(sizes.reduction, tuning.step))):
        values = step * tuning.step + tl.arange(0, tuning.step)
        under = load_boxes(x, corners, places_of(values, inputs), inputs)
        weights = tl.load(columns[:, None] + _value_shares(values, inputs, matrix, tuning)[None, :])
        sums = multiply_add(under, weights.T, sums, tuning.precision, b_is_rounded=True)
    _store(y, sums, 0, group, _corners(group, patches, sizes, outputs), outputs, fusion)
    corner = (tile * tuning.patches, 0)
    mend_tile(sums, corner, tuning.results, _locate, (group, sizes, outputs), definition, fusion)


def _matrix(algorithm: ToeplitzDepthwise, problem: Problem) -> Matrix:
    covers, lines = algorithm.covers(problem), algorithm.lines(problem)
    *outer, columns = covers
    line = lines.copies * lines.length
    pitches = [line * prod(cover.meetings for cover in outer[a + 1 :]) for a in range(len(outer))]
    axes = list(zip((cover.axis for cover in outer), pitches, strict=True))
    return Matrix(
        Multiple(prod(lines), algorithm.vector),
        divisor(lines.copies),
        lines.length,
        (*(axis.stride * pitch for axis, pitch in axes), columns.axis.stride),
        (*(axis.spread * pitch for axis, pitch in axes), tl.constexpr(1)),
    )


def convolve_call(
    algorithm: ToeplitzDepthwise,
    problem: Problem,
    target: Target,
    operands: Operands,
    lines: Pointer,
) -> KernelCall:
    """`problem` and `operands` are planar."""
    covers, (patches, results, step) = algorithm.covers(problem), algorithm.tile
    source, _, result = problem.signature.by_role(operands[:3])
    tiles = triton.cdiv(problem.N * prod(cover.patches for cover in covers), patches)
    values, overlaps = prod(cover.span for cover in covers), overlaps_launches(target)
    tuning = Tuning(*algorithm.tile, algorithm.vector, precision_of(problem, target), overlaps)
    arguments = (
        *(source, lines, result),
        *(boxes_of(problem, covers, algorithm.vector, is_source) for is_source in (True, False)),
        _matrix(algorithm, problem),
        Sizes(problem.N, divisor(tiles), tuple(divisor(cover.patches) for cover in covers), values),
        definition_of(problem, operands, True),
        fusion_of(problem, target, operands.extras),
        compiled_in(tuning),
    )
    programs = problem.G * tiles
    return KernelCall(
        depthwise_toeplitz,
        programs,
        arguments,
        {"num_warps": algorithm.warps, "num_stages": algorithm.stages},
        early=overlaps,
        work=Work(programs * patches * results * triton.cdiv(values, step) * step),
    )
