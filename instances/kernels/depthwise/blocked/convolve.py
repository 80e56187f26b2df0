"""A depthwise convolution or its data gradient, in which x is what is read and y the result.

For each block of the filter, a thread loads the rows under its patch once, and adds each to all the
rows of sums that it reaches. No made-up weight is multiplied, so nothing needs mending.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from ckprof.instances.core.arguments import Multiple, Operands
from ckprof.instances.core.costs import Work
from ckprof.instances.core.target import Target
from ckprof.instances.device.columns import unzip, zip_columns
from ckprof.instances.device.fusion import Fusion, Place, finish, fusion_of
from ckprof.instances.device.im2col import Divisor, divide, divisor
from ckprof.instances.device.overlap import await_previous, overlaps_launches
from ckprof.instances.kernels.depthwise.blocked.algorithm import BlockedDepthwise, Course
from ckprof.instances.kernels.depthwise.blocked.patches import (
    Site,
    View,
    Walks,
    load_row,
    position_of,
    source_plane,
    source_start,
    view_of,
    walks_of,
)
from ckprof.instances.kernels.depthwise.strips import (
    add_products,
    is_inside,
    rounded_down,
    zeros_of,
)
from ckprof.instances.kernels.depthwise.transpose import transpose_call
from ckprof.instances.runtime.calls import KernelCall, compiled_in
from ckprof.ops import Problem


class Tuning(NamedTuple):
    """Compiled in. With `loops`, an axis of the filter has more than one block."""

    rows: Course
    columns: Course
    loops: tuple[bool, bool]
    threads: int
    lanes: int
    vector: int
    waits: bool


class Sizes(NamedTuple):
    """A block is the `lanes` vectors of groups that neighbouring threads take.

    A group's first weight is at `first_tap`, and `tap_pitch` is negative for a reversed filter.
    """

    images: int
    vectors: int
    blocks: Divisor
    filter_pitch: int
    first_tap: int
    tap_pitch: int


class Source(NamedTuple):
    """One plane under a patch, whose `site` has the result's row and column, and its weights."""

    x: tl.tensor
    w: tl.tensor
    site: Site
    filter: tl.tensor
    tap_pitch: tl.tensor


@triton.jit
def _load_weights(
    source: Source, first: tl.tensor, taps: tl.constexpr, vector: tl.constexpr
) -> tl.tuple:
    pointers = (source.w + source.filter)[:, None] + tl.arange(0, vector)[None, :]
    weights: tl.tuple = ()
    for tap in tl.static_range(taps):
        weights = weights + (tl.load(pointers + (first + tap) * source.tap_pitch).to(tl.float32),)
    return weights


@triton.jit
def _add_row(sums: tl.tuple, values: tl.tuple, weights: tl.tuple, course: Course) -> tl.tuple:
    """One row of values and one of weights, added to one row of sums."""
    added: tl.tuple = ()
    for i in tl.static_range(course.results):
        total = sums[i]
        if (-i - course.phase) % course.spread < len(weights):
            taps = weights[(-i - course.phase) % course.spread :: course.spread]
            under = values[
                (i * course.stride + course.phase + course.spread - 1) // course.spread :
            ]
            total = add_products(total, under[:: course.step][: len(taps)], taps)
        added = added + (total,)
    return added


@triton.jit
def _add_block(
    sums: tl.tuple,
    source: Source,
    top: tl.tensor,
    left: tl.tensor,
    high: tl.constexpr,
    wide: tl.constexpr,
    inputs: View,
    walks: Walks,
    tuning: Tuning,
) -> tl.tuple:
    """The block of `high` x `wide` taps whose first is at `top` and `left`."""
    at = source.site
    row = source_start(at.row, top, walks.rows, tuning.rows)
    site = Site(
        at.offset, at.exists, row, source_start(at.column, left, walks.columns, tuning.columns)
    )
    weights: tl.tuple = ()
    for r in tl.static_range(high):
        first = (top + r) * walks.columns.filter + left
        weights = weights + _load_weights(source, first, wide, tuning.vector)
    n: tl.constexpr = tuning.columns.results
    for j in tl.static_range(tuning.rows.span):
        values = load_row(
            source.x,
            site,
            tl.cast(j, tl.int32),
            tuning.columns.span,
            tuning.columns.segments,
            walks.columns.dilation,
            inputs,
        )
        added: tl.tuple = ()
        for i in tl.static_range(tuning.rows.results):
            own = sums[i * n :][:n]
            for r in tl.static_range(high):
                if i * tuning.rows.stride + r + tuning.rows.phase == j * tuning.rows.spread:
                    own = _add_row(own, values, weights[r * wide :][:wide], tuning.columns)
            added = added + own
        sums = added
    return sums


@triton.jit
def _add_filter_rows(
    sums: tl.tuple,
    source: Source,
    top: tl.tensor,
    high: tl.constexpr,
    inputs: View,
    walks: Walks,
    tuning: Tuning,
) -> tl.tuple:
    wide: tl.constexpr = tuning.columns.taps
    tail: tl.constexpr = tuning.columns.tail
    if tuning.loops[1]:
        end = walks.columns.filter - tail
        for left in range(0, end, wide):
            sums = _add_block(sums, source, top, left, high, wide, inputs, walks, tuning)
        if tail:
            sums = _add_block(sums, source, top, end, high, tail, inputs, walks, tuning)
    else:
        sums = _add_block(sums, source, top, 0, high, wide, inputs, walks, tuning)
    return sums


@triton.jit
def _add_plane(
    sums: tl.tuple, source: Source, inputs: View, walks: Walks, tuning: Tuning
) -> tl.tuple:
    high: tl.constexpr = tuning.rows.taps
    if tuning.loops[0]:
        end = walks.rows.filter - tuning.rows.tail
        for top in range(0, end, high):
            sums = _add_filter_rows(sums, source, top, high, inputs, walks, tuning)
        if tuning.rows.tail:
            sums = _add_filter_rows(sums, source, end, tuning.rows.tail, inputs, walks, tuning)
    else:
        sums = _add_filter_rows(sums, source, 0, high, inputs, walks, tuning)
    return sums


@triton.jit
def _store_run(
    y: tl.tensor,
    sums: tl.tuple,
    offset: tl.tensor,
    column: tl.tensor,
    width: tl.tensor,
    group: tl.tensor,
    view: View,
    fusion: Fusion,
) -> None:
    """Columns of one group. Where a row starts or ends within them, they are stored one by one."""
    flat: tl.tuple = ()
    for i in tl.static_range(len(sums)):
        flat = flat + (sums[i].reshape(sums[i].shape[0]),)
    within = tl.arange(0, view.vector)[None, :]
    offsets, whole = offset[:, None] + within, is_inside(column, width)
    inside = is_inside(column[:, None] + within, width[:, None]) if view.shifts else whole[:, None]
    place = Place(offsets, inside, group[:, None], True)
    values = finish(zip_columns(flat), fusion, place, y.dtype.element_ty)
    if view.shifts:
        whole = whole & (column + view.vector <= width)
        singles, width = unzip(values), tl.where(whole, 0, width)
        for i in tl.static_range(view.vector):
            tl.store(y + offset + i, singles[i], mask=is_inside(column + i, width))
    tl.store(y + offsets, values, mask=whole[:, None])


@triton.jit
def _store_row(
    y: tl.tensor,
    sums: tl.tuple,
    site: Site,
    number: tl.tensor,
    group: tl.tensor,
    view: View,
    fusion: Fusion,
) -> None:
    row = site.row + number * view.rows.spacing
    width = tl.where(site.exists & (row < view.rows.size), view.columns.size, 0)
    start = site.offset + row * view.rows.pitch
    if view.interleaved:
        within = tl.arange(0, view.vector)[None, :]
        for i in tl.static_range(len(sums)):
            column = site.column + i * view.columns.spacing
            offsets = (start + column * view.columns.pitch)[:, None] + within
            place = Place(offsets, (column < width)[:, None], group[:, None] + within, True)
            values = finish(sums[i], fusion, place, y.dtype.element_ty)
            tl.store(y + offsets, values, mask=place.inside)
    else:
        start = rounded_down(start + site.column, view.vector)
        for i in tl.static_range(0, len(sums), view.vector):
            run = sums[i:][: view.vector]
            _store_run(y, run, start + i, site.column + i, width, group, view, fusion)


@triton.jit
def depthwise_blocked(
    x: tl.tensor,
    w: tl.tensor,
    y: tl.tensor,
    inputs: View,
    outputs: View,
    walks: Walks,
    sizes: Sizes,
    fusion: Fusion,
    tuning: Tuning,
) -> None:
    thread = tl.arange(0, tuning.threads)
    if inputs.interleaved:
        chunk, block = divide(tl.program_id(0), sizes.blocks)
        place = chunk * (tuning.threads // tuning.lanes) + thread // tuning.lanes
        image, plane, row, column = position_of(place, walks, tuning.rows, tuning.columns)
        vector = block * tuning.lanes + thread % tuning.lanes
    else:
        place = tl.program_id(0) * tuning.threads + thread
        rest, plane, row, column = position_of(place, walks, tuning.rows, tuning.columns)
        image, vector = divide(rest, sizes.blocks)
    exists = (image < sizes.images) & (vector < sizes.vectors)
    group = tl.minimum(vector, sizes.vectors - 1) * tuning.vector
    result = image * outputs.image_pitch + group * outputs.group_pitch
    result += plane * outputs.planes.pitch
    if outputs.shifts:
        column -= (result + row * outputs.rows.pitch) & (outputs.vector - 1)
    start = image * inputs.image_pitch + group * inputs.group_pitch
    first = group * sizes.filter_pitch + sizes.first_tap
    sums = zeros_of(tuning.rows.results * tuning.columns.results, tuning)
    if tuning.waits:
        await_previous()
    if walks.planes is None:
        source = Source(x, w, Site(start, exists, row, column), first, sizes.tap_pitch)
        sums = _add_plane(sums, source, inputs, walks, tuning)
    else:
        for tap in range(walks.planes.filter):
            offset, is_plane = source_plane(start, exists, plane, tap, walks.planes, inputs)
            own = first + tap * walks.rows.filter * walks.columns.filter * sizes.tap_pitch
            source = Source(x, w, Site(offset, is_plane, row, column), own, sizes.tap_pitch)
            sums = _add_plane(sums, source, inputs, walks, tuning)
    site = Site(result, exists, row, column)
    for i in tl.static_range(tuning.rows.results):
        sums_of_row = sums[i * tuning.columns.results :][: tuning.columns.results]
        _store_row(y, sums_of_row, site, tl.cast(i, tl.int32), group, outputs, fusion)


def convolve_calls(
    algorithm: BlockedDepthwise, problem: Problem, target: Target, operands: Operands
) -> list[KernelCall]:
    cuts, threads = algorithm.cuts(problem), algorithm.warps * target.warp_threads
    source, w, result = problem.signature.by_role(operands[:3])
    blocks, interleaved = algorithm.group_blocks(problem, cuts), problem.layout == "NHWGC"
    calls, programs = [], triton.cdiv(cuts.places * problem.G, threads)
    filter_pitch, tap_pitch = problem.taps, 1
    if interleaved:
        # As w lies, each lane would read another cache line.
        w, filter_pitch, tap_pitch = (
            operands.workspace.view(torch.float32),
            tl.constexpr(1),
            problem.G,
        )
        calls.append(transpose_call([(operands.w, w, (1, problem.G, problem.taps))], target))
        programs = algorithm.steps(cuts, target) * blocks
    reverses = problem.direction == "bwd_data"
    sizes = Sizes(
        cuts.images,
        problem.G // cuts.vector,
        divisor(blocks),
        filter_pitch,
        Multiple((problem.taps - 1) * tap_pitch * reverses, cuts.vector),
        Multiple(-tap_pitch if reverses else tap_pitch, cuts.vector),
    )
    early = interleaved and overlaps_launches(target)
    tuning = Tuning(
        cuts.rows.course,
        cuts.columns.course,
        (cuts.rows.blocks > 1, cuts.columns.blocks > 1),
        threads,
        algorithm.lanes,
        cuts.vector,
        early,
    )
    arguments = (
        *(source, w, result),
        *(view_of(algorithm, problem, cuts, is_source) for is_source in (True, False)),
        walks_of(cuts),
        sizes,
        fusion_of(problem, target, operands.extras),
        compiled_in(tuning),
    )
    options = {"num_warps": algorithm.warps, "num_stages": 1}
    spread = cuts.rows.axis.spread * cuts.columns.axis.spread
    work = Work(programs * threads * cuts.patch_results * problem.taps // spread)
    return [*calls, KernelCall(depthwise_blocked, programs, arguments, options, early, work)]
