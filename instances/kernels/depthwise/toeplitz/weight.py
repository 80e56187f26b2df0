"""The weight gradient: that of the Toeplitz matrix, whose diagonals are then added up.

A program multiplies x by y over a part of one group's patches, and adds the diagonals along a row.
Each row of a patch leaves sums of its own, which the cast stage adds as it does the parts.
"""

from math import prod
from typing import NamedTuple

import triton
import triton.language as tl

from ckprof.instances.core.arguments import Operands, Pointer
from ckprof.instances.core.costs import Work
from ckprof.instances.core.target import Target
from ckprof.instances.device.dot import multiply_add, precision_of, steps_between
from ckprof.instances.device.im2col import Divisor, divide, divisor
from ckprof.instances.device.overlap import await_previous, overlaps_launches, release_next
from ckprof.instances.kernels.depthwise.strips import is_inside
from ckprof.instances.kernels.depthwise.toeplitz.algorithm import ToeplitzDepthwise
from ckprof.instances.kernels.depthwise.toeplitz.boxes import (
    Boxes,
    Points,
    boxes_of,
    corners_of,
    digits_of,
    load_boxes,
    only,
    places_of,
)
from ckprof.instances.runtime.calls import KernelCall, compiled_in
from ckprof.ops import Problem


class Tuning(NamedTuple):
    """Compiled in. A row of a tile's values is `slot` long, and one of its results `width`."""

    rows: int
    results: int
    step: int
    slot: int
    width: int
    precision: str
    overlaps: bool


class Sizes(NamedTuple):
    """A program's number counts through `programs`: groups, blocks of a row, and tiles.

    A step takes a box of `box_images` and of `box` patches, and an image has `counts` of boxes.
    """

    images: int
    programs: tuple[Divisor, ...]
    box_images: int
    box: tuple[Divisor, ...]
    counts: tuple[Divisor, ...]
    steps: int
    share: int


class Filter(NamedTuple):
    """Tap t and result i meet at the value i * stride + t * dilation - pad from a box's corner."""

    taps: int
    sizes: tuple[int, ...]
    strides: tuple[int, ...]
    dilations: tuple[Divisor, ...]
    pads: tuple[int, ...]


@triton.jit
def _moved(places: Points, columns: tl.tensor) -> Points:
    last: tl.constexpr = len(places.positions) - 1
    positions = places.positions[:last] + (places.positions[last] + columns,)
    return Points(places.offsets + columns, positions)


@triton.jit
def _load_step(
    tensor: tl.tensor,
    group: tl.tensor,
    step: tl.tensor,
    places: Points,
    boxes: Boxes,
    sizes: Sizes,
    tuning: Tuning,
) -> tl.tensor:
    """Patches x places. All that changes from step to step is scalar, so the rest is hoisted."""
    image, patch = digits_of(tl.arange(0, tuning.step), sizes.box)
    within = corners_of(group, image, patch, boxes)
    batch, box = digits_of(step, sizes.counts)
    first: tl.tuple = ()
    for a in tl.static_range(len(box)):
        first = first + (box[a] * sizes.box[a].value,)
    origin = corners_of(0, batch * sizes.box_images, first, boxes)
    positions: tl.tuple = ()
    for a in tl.static_range(len(box)):
        positions = positions + (places.positions[a] + origin.positions[a],)
    corners = only(within, image < sizes.images - batch * sizes.box_images)
    return load_boxes(tensor, corners, Points(places.offsets + origin.offsets, positions), boxes)


@triton.jit
def _store_diagonals(
    partials: tl.tensor,
    sums: tl.tensor,
    values: tl.tensor,
    left: tl.tensor,
    size: tl.tensor,
    inputs: Boxes,
    filter: Filter,
    tuning: Tuning,
) -> None:
    """`sums` is results x values. Value v makes way for the tap of its row and its column.

    `left` is the column of the tile's first value, and `size` that of all the groups' filters.
    """
    last: tl.constexpr = len(filter.sizes) - 1
    height: tl.constexpr = tuning.results // tuning.width
    beyond, digits = digits_of(values[None, :], inputs.sides)
    rows = tl.arange(0, height)[:, None]
    filter_row, is_row = 0 * rows, beyond == 0
    for a in tl.static_range(last):
        position = digits[a] - rows * (filter.strides[a] if a == last - 1 else 0)
        tap, between = divide(tl.maximum(position, 0), filter.dilations[a])
        is_row = is_row & (position >= 0) & (between == 0) & (tap < filter.sizes[a])
        filter_row = filter_row * filter.sizes[a] + tap
    pointers = partials + (rows * size + filter_row * filter.sizes[last])
    by_row = sums.reshape(tuning.results, tuning.rows // tuning.slot, tuning.slot)
    own = tl.arange(0, tuning.slot)[None, None, :]
    reach = tl.arange(0, tuning.results)[:, None, None] % tuning.width * filter.strides[last]
    for first in range(0, filter.sizes[last], tuning.slot):
        column = ((first + own) * filter.dilations[last].value - filter.pads[last] - left) + reach
        terms = tl.gather(by_row, tl.broadcast_to(column & (tuning.slot - 1), by_row.shape), 2)
        terms = tl.where(is_inside(column, tuning.slot), terms, 0.0)
        total = tl.sum(terms.reshape(height, tuning.width, tuning.rows), 1)
        taps = first + tl.arange(0, tuning.rows)[None, :] % tuning.slot
        tl.store(pointers + taps, total, mask=is_row & (taps < filter.sizes[last]))


@triton.jit
def depthwise_toeplitz_weight(
    x: tl.tensor,
    partials: tl.tensor,
    y: tl.tensor,
    inputs: Boxes,
    outputs: Boxes,
    filter: Filter,
    sizes: Sizes,
    tuning: Tuning,
) -> None:
    part, digits = digits_of(tl.program_id(0), sizes.programs)
    group, block, tile = digits
    values = tile * tuning.rows + tl.arange(0, tuning.rows)
    in_x = _moved(places_of(values, inputs), block * tuning.slot)
    in_y = places_of(tl.arange(0, tuning.results), outputs)
    if tuning.overlaps:
        await_previous()
        release_next()
    sums = tl.zeros((tuning.rows, tuning.results), tl.float32)
    first, steps = steps_between(part * sizes.share, (part + 1) * sizes.share, sizes.steps)
    for step in range(steps):
        xs = _load_step(x, group, first + step, in_x, inputs, sizes, tuning)
        ys = _load_step(y, group, first + step, in_y, outputs, sizes, tuning)
        sums = multiply_add(xs.T, ys, sums, tuning.precision)
    size = sizes.programs[0].value * filter.taps
    sum_number = (part * sizes.programs[1].value + block) * (tuning.results // tuning.width)
    partials += sum_number.to(tl.int64) * size + group * filter.taps
    left = inputs.firsts[len(inputs.firsts) - 1] + block * tuning.slot
    _store_diagonals(partials, sums.T, values, left, size, inputs, filter, tuning)


def weight_call(
    algorithm: ToeplitzDepthwise,
    problem: Problem,
    target: Target,
    operands: Operands,
    partials: Pointer,
    early: bool,
) -> KernelCall:
    """`problem` and `operands` are planar."""
    folding, overlaps = algorithm.folding(problem), overlaps_launches(target)
    covers, tiles = folding.covers, triton.cdiv(folding.values, algorithm.tile[0])
    programs = (problem.G, folding.blocks, tiles)
    sizes = Sizes(
        problem.N,
        tuple(map(divisor, programs)),
        folding.box[0],
        tuple(map(divisor, folding.box[1:])),
        tuple(map(divisor, folding.counts[1:])),
        folding.steps,
        triton.cdiv(folding.steps, operands.split_k),
    )
    dilations = tuple(divisor(cover.axis.dilation) for cover in covers)
    row = (covers[-1].span, covers[-1].results)
    arguments = (
        *(operands.x, partials, operands.y),
        *(boxes_of(problem, covers, algorithm.vector, each, fixed=True) for each in (True, False)),
        Filter(problem.taps, problem.filter, problem.stride, dilations, problem.left_pad),
        sizes,
        compiled_in(Tuning(*algorithm.tile, *row, precision_of(problem, target), overlaps)),
    )
    return KernelCall(
        depthwise_toeplitz_weight,
        prod(programs) * operands.split_k,
        arguments,
        {"num_warps": algorithm.warps, "num_stages": algorithm.stages},
        early=early and overlaps,
        work=Work(prod(programs) * folding.steps * prod(algorithm.tile)),
    )
