"""The weight gradient: a thread keeps the sums of one block of taps while it goes through patches.

A program is one part of one block of taps and groups; the cast stage adds the parts.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from ckprof.instances.core.arguments import Operands
from ckprof.instances.core.costs import Work
from ckprof.instances.core.target import Target
from ckprof.instances.device.columns import unzip, zip_columns
from ckprof.instances.device.im2col import Divisor, divide, divisor
from ckprof.instances.device.overlap import overlaps_launches, release_next
from ckprof.instances.device.partials import cast_call, sums_in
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
from ckprof.instances.kernels.depthwise.strips import BUNDLE, add_places, add_products, zeros_of
from ckprof.instances.runtime.calls import KernelCall, compiled_in
from ckprof.ops import Problem


class Tuning(NamedTuple):
    """Compiled in. The threads' sums are added up `bundle` at a time."""

    rows: Course
    columns: Course
    threads: int
    lanes: int
    vector: int
    bundle: int
    overlaps: bool


class Sizes(NamedTuple):
    """`tap_blocks` are those of the filter's columns, rows and planes. A part has `share` steps."""

    images: int
    vectors: int
    taps: int
    tap_blocks: tuple[Divisor, ...]
    blocks: Divisor
    steps: int
    share: int


@triton.jit
def _add_row(sums: tl.tuple, xs: tl.tuple, ys: tl.tuple, course: Course) -> tl.tuple:
    """One row of x and one of y, added to one filter row."""
    added: tl.tuple = ()
    for tap in tl.static_range(course.taps):
        under = xs[tap * course.step :: course.stride][: course.results]
        added = added + (add_products(sums[tap], under, ys),)
    return added


@triton.jit
def _add_patch(
    sums: tl.tuple,
    tensors: tl.tuple,
    sites: tl.tuple,
    inputs: View,
    outputs: View,
    dilation: int,
    tuning: Tuning,
) -> tl.tuple:
    n: tl.constexpr = tuning.columns.results
    ys: tl.tuple = ()
    for i in tl.static_range(tuning.rows.results):
        ys = ys + load_row(tensors[1], sites[1], tl.cast(i, tl.int32), n, 1, 0, outputs)
    for j in tl.static_range(tuning.rows.span):
        number = tl.cast(j, tl.int32)
        xs = load_row(
            tensors[0],
            sites[0],
            number,
            tuning.columns.span,
            tuning.columns.segments,
            dilation,
            inputs,
        )
        added: tl.tuple = ()
        for r in tl.static_range(tuning.rows.taps):
            own = sums[r * tuning.columns.taps :][: tuning.columns.taps]
            for i in tl.static_range(tuning.rows.results):
                if i * tuning.rows.stride + r == j:
                    own = _add_row(own, xs, ys[i * n :][:n], tuning.columns)
            added = added + own
        sums = added
    return sums


@triton.jit
def _store_sums(
    partials: tl.tensor,
    sums: tl.tuple,
    block: tl.tensor,
    top: tl.tensor,
    left: tl.tensor,
    walks: Walks,
    sizes: Sizes,
    tuning: Tuning,
) -> None:
    """Add up the threads that share a vector of groups. Taps past the filter's end are dropped."""
    run: tl.tuple = ()
    for tap in tl.static_range(len(sums)):
        run = run + unzip(sums[tap])
    padded = run + unzip(tl.zeros((tuning.threads, tuning.bundle), tl.float32))
    vector = block * tuning.lanes + tl.arange(0, tuning.lanes)[:, None]
    for first in tl.static_range(0, len(run), tuning.bundle):
        total = add_places(zip_columns(padded[first:][: tuning.bundle]), tuning.lanes)
        number = first + tl.arange(0, tuning.bundle)[None, :]
        group = vector * tuning.vector + number % tuning.vector
        row = top + number // tuning.vector // tuning.columns.taps
        column = left + number // tuning.vector % tuning.columns.taps
        is_tap = (number < len(run)) & (row < walks.rows.filter) & (column < walks.columns.filter)
        offsets = group * sizes.taps + row * walks.columns.filter + column
        tl.store(partials + offsets, total, mask=(vector < sizes.vectors) & is_tap)


@triton.jit
def depthwise_blocked_weight(
    x: tl.tensor,
    partials: tl.tensor,
    y: tl.tensor,
    inputs: View,
    outputs: View,
    walks: Walks,
    sizes: Sizes,
    tuning: Tuning,
) -> None:
    if tuning.overlaps:
        release_next()
    rest, left = divide(tl.program_id(0), sizes.tap_blocks[0])
    rest, top = divide(rest, sizes.tap_blocks[1])
    rest, tap_plane = divide(rest, sizes.tap_blocks[2])
    part, block = divide(rest, sizes.blocks)
    top, left = top * tuning.rows.taps, left * tuning.columns.taps
    thread = tl.arange(0, tuning.threads)
    vector = block * tuning.lanes + thread % tuning.lanes
    group = vector * tuning.vector
    sums = zeros_of(tuning.rows.taps * tuning.columns.taps, tuning)
    for step in range(part * sizes.share, tl.minimum((part + 1) * sizes.share, sizes.steps)):
        place = step * (tuning.threads // tuning.lanes) + thread // tuning.lanes
        image, plane, row, column = position_of(place, walks, tuning.rows, tuning.columns)
        exists = (image < sizes.images) & (vector < sizes.vectors)
        in_y = image * outputs.image_pitch + group * outputs.group_pitch
        in_x = image * inputs.image_pitch + group * inputs.group_pitch
        in_x, is_plane = source_plane(in_x, exists, plane, tap_plane, walks.planes, inputs)
        first_row = source_start(row, top, walks.rows, tuning.rows)
        first_column = source_start(column, left, walks.columns, tuning.columns)
        sites = (
            Site(in_x, is_plane, first_row, first_column),
            Site(in_y + plane * outputs.planes.pitch, exists, row, column),
        )
        sums = _add_patch(sums, (x, y), sites, inputs, outputs, walks.columns.dilation, tuning)
    partials += part.to(tl.int64) * (sizes.vectors * tuning.vector * sizes.taps)
    partials += tap_plane * walks.rows.filter * walks.columns.filter
    _store_sums(partials, sums, block, top, left, walks, sizes, tuning)


def weight_calls(
    algorithm: BlockedDepthwise, problem: Problem, target: Target, operands: Operands
) -> list[KernelCall]:
    cuts, parts = algorithm.cuts(problem), operands.split_k
    partials = sums_in(operands.workspace, problem)
    blocks, steps = algorithm.group_blocks(problem, cuts), algorithm.steps(cuts, target)
    sizes = Sizes(
        cuts.images,
        problem.G // cuts.vector,
        problem.taps,
        tuple(map(divisor, (cuts.columns.blocks, cuts.rows.blocks, cuts.planes.filter))),
        divisor(blocks),
        steps,
        triton.cdiv(steps, parts),
    )
    rows, columns = (cut.course._replace(tail=0) for cut in (cuts.rows, cuts.columns))
    tuning = Tuning(
        rows,
        columns,
        algorithm.warps * target.warp_threads,
        algorithm.lanes,
        cuts.vector,
        min(triton.next_power_of_2(rows.taps * columns.taps * cuts.vector), BUNDLE.value),
        overlaps_launches(target),
    )
    taps = cuts.tap_blocks * rows.taps * columns.taps
    call = KernelCall(
        depthwise_blocked_weight,
        cuts.tap_blocks * blocks * parts,
        (
            *(operands.x, partials, operands.y),
            *(view_of(algorithm, problem, cuts, is_source) for is_source in (True, False)),
            walks_of(cuts),
            sizes,
            compiled_in(tuning),
        ),
        {"num_warps": algorithm.warps, "num_stages": 1},
        work=Work(blocks * steps * tuning.threads * cuts.patch_results * taps),
    )
    # A patch runs past the edges of y, whose zeros there meet values of x.
    return [call, cast_call(problem, target, partials, operands, added_zeros=True)]
