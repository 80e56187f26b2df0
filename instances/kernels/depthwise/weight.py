"""The depthwise weight gradient: a thread keeps a whole filter's sums while it slides down strips.

A turn reads `stride` rows of x and one of y, and multiplies them with the last `depth` rows of y.
A program is one part of one block of groups; the cast stage adds the parts.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from ckprof.instances.core.arguments import Operands
from ckprof.instances.core.costs import Work
from ckprof.instances.core.target import Target
from ckprof.instances.device.columns import unzip, zip_columns
from ckprof.instances.device.fusion import Fusion, fusion_of
from ckprof.instances.device.im2col import Divisor, divide, divisor
from ckprof.instances.device.overlap import overlaps_launches, release_next
from ckprof.instances.device.partials import cast_call, sums_in
from ckprof.instances.kernels.depthwise.algorithm import Depthwise
from ckprof.instances.kernels.depthwise.loads import load_rows, prefetch_rows, widened
from ckprof.instances.kernels.depthwise.strips import (
    BUNDLE,
    Plane,
    Strip,
    Tuning,
    add_places,
    add_products,
    is_inside,
    options_of,
    plane_of,
    strip_of,
    thread_numbers,
    tuning_of,
    zeros_of,
)
from ckprof.instances.runtime.calls import KernelCall
from ckprof.ops import Problem


class Sizes(NamedTuple):
    """The turns of all a block's chunks are counted through, and a part takes `share` of them."""

    images: int
    vectors: int
    blocks: Divisor
    strips: Divisor
    turns: Divisor
    all_turns: int
    share: int
    first_turn: int
    pad_top: int
    pad_left: int


class Stretch(NamedTuple):
    """The turns that a part slides down one chunk, and where a thread's strip lies in y."""

    first: tl.tensor
    stop: tl.tensor
    image: tl.tensor
    vector: tl.tensor
    column: tl.tensor


@triton.jit
def _stretch(
    done: tl.tensor, last: tl.tensor, block: tl.tensor, sizes: Sizes, tuning: Tuning
) -> Stretch:
    """From the block's turn `done` to the end of its chunk, or to the turn before `last`."""
    chunk, skipped = divide(done, sizes.turns)
    thread = thread_numbers(tuning)
    vector = block * tuning.lanes + thread % tuning.lanes
    place = chunk * (tuning.threads // tuning.lanes) + thread // tuning.lanes
    image, strip = divide(place, sizes.strips)
    # A spare thread takes a strip far beyond the left border, where every load is masked.
    spare = (image >= sizes.images) | (vector >= sizes.vectors)
    column = tl.where(spare, -4 * tuning.span, strip * tuning.patch)
    first = sizes.first_turn + skipped
    turns = tl.minimum(sizes.turns.value - skipped, last - done)
    return Stretch(first, first + turns, image, vector, column)


@triton.jit
def _strip(stretch: Stretch, plane: Plane, column: tl.tensor, tuning: Tuning) -> Strip:
    return strip_of(plane, stretch.image, stretch.vector * tuning.vector, column)


@triton.jit
def _ends(stretch: Stretch, planes: tl.tuple, sizes: Sizes, tuning: Tuning) -> tl.tuple:
    """The first rows of x and of y that a stretch does not reach."""
    end_x = tl.minimum(stretch.stop * tuning.stride - sizes.pad_top, planes[0].height)
    return end_x, tl.minimum(stretch.stop, planes[1].height)


@triton.jit
def _prefetch_turn(
    tensors: tl.tuple,
    turn: tl.tensor,
    stretch: Stretch,
    planes: tl.tuple,
    sizes: Sizes,
    fusion: Fusion,
    tuning: Tuning,
) -> None:
    ends = _ends(stretch, planes, sizes, tuning)
    sharer = stretch.vector % tuning.sharers
    own = _strip(stretch, planes[0], stretch.column * tuning.stride + sharer, tuning)
    row = turn * tuning.stride - sizes.pad_top
    prefetch_rows(tensors[0], row, tuning.stride, ends[0], own, planes[0], fusion, tuning)
    own = _strip(stretch, planes[1], stretch.column + sharer, tuning)
    prefetch_rows(tensors[1], turn, 1, ends[1], own, planes[1], fusion, tuning)


@triton.jit
def _add_filter_row(sums: tl.tuple, row: tl.tuple, ys: tl.tuple, stride: tl.constexpr) -> tl.tuple:
    added: tl.tuple = ()
    for tap in tl.static_range(len(sums)):
        added = added + (add_products(sums[tap], row[tap::stride][: len(ys)], ys),)
    return added


@triton.jit
def _add_filter_rows(sums: tl.tuple, rows: tl.tuple, ys: tl.tuple, tuning: Tuning) -> tl.tuple:
    """A turn's rows of x and one row of y, added to as many filter rows."""
    added: tl.tuple = ()
    for r in tl.static_range(len(sums) // tuning.filter):
        taps, row = sums[len(added) :][: tuning.filter], rows[r * tuning.span :][: tuning.span]
        added = added + _add_filter_row(taps, row, ys, tuning.stride)
    return added


@triton.jit
def _add_turn(
    sums: tl.tuple, rows: tl.tuple, history: tl.tuple, turn: tl.tensor, height: int, tuning: Tuning
) -> tl.tuple:
    """`history` is rows of y, oldest first. The newest, row `turn`, meets the filter's first."""
    added: tl.tuple = ()
    for age in tl.static_range(tuning.depth):
        ys = history[(tuning.depth - 1 - age) * tuning.patch :][: tuning.patch]
        taps = sums[len(added) :][: tuning.stride * tuning.filter]
        if not tuning.trim or is_inside(turn - age, height):
            taps = _add_filter_rows(taps, rows, ys, tuning)
        added = added + taps
    return added


@triton.jit
def _store_sums(
    partials: tl.tensor, sums: tl.tuple, block: tl.tensor, sizes: Sizes, tuning: Tuning
) -> None:
    """Add up the threads that share a vector of groups. Its filters are one run in memory."""
    by_tap: tl.tuple = ()
    for tap in tl.static_range(len(sums)):
        by_tap = by_tap + unzip(sums[tap])
    run: tl.tuple = ()
    for group in tl.static_range(tuning.vector):
        run = run + by_tap[group :: tuning.vector]
    padded = run + unzip(tl.zeros((tuning.threads, BUNDLE), tl.float32))
    vector = block * tuning.lanes + tl.arange(0, tuning.lanes)[:, None]
    for first in tl.static_range(0, len(run), BUNDLE):
        total = add_places(zip_columns(padded[first:][:BUNDLE]), tuning.lanes)
        within = first + tl.arange(0, BUNDLE)[None, :]
        mask = (vector < sizes.vectors) & (within < len(run))
        tl.store(partials + (vector * len(run) + within), total, mask=mask)


@triton.jit
def depthwise_weight(
    x: tl.tensor,
    partials: tl.tensor,
    y: tl.tensor,
    inputs: Plane,
    outputs: Plane,
    sizes: Sizes,
    fusion: Fusion,
    tuning: Tuning,
    overlaps: tl.constexpr,
) -> None:
    if overlaps:
        release_next()
    part, block = divide(tl.program_id(0), sizes.blocks)
    step: tl.constexpr = tuning.stride
    planes = (inputs, outputs)
    sums = zeros_of(tuning.filter * tuning.filter, tuning)
    done = part * sizes.share
    last = tl.minimum(done + sizes.share, sizes.all_turns)
    while done < last:
        stretch = _stretch(done, last, block, sizes, tuning)
        first, stop = stretch.first, stretch.stop
        xs = _strip(stretch, inputs, stretch.column * step - sizes.pad_left, tuning)
        ys = _strip(stretch, outputs, stretch.column, tuning)
        end_x, end_y = _ends(stretch, planes, sizes, tuning)
        row = first * step - sizes.pad_top
        next_x = load_rows(x, row, step, end_x, tuning.span, xs, inputs, fusion, tuning, ())
        oldest = first - (tuning.depth - 1)
        older = load_rows(
            y, oldest, tuning.depth, end_y, tuning.patch, ys, outputs, fusion, tuning, ()
        )
        if tuning.lead:
            for turn in range(first + 1, tl.minimum(first + tuning.lead, stop)):
                _prefetch_turn((x, y), turn, stretch, planes, sizes, fusion, tuning)
        done += stop - first
        # Every warp would wait at once for the next stretch's first rows.
        handover = tl.where(done < last, tl.maximum(stop - (tuning.lead + 1) // 2, first), -1)
        history, next_y = widened(y, older[: -tuning.patch], tuning), older[-tuning.patch :]
        for turn in tl.range(first, stop, loop_unroll_factor=tuning.unroll):
            if tuning.lead:
                if turn == handover:
                    following = _stretch(done, last, block, sizes, tuning)
                    for early in range(sizes.first_turn + 2):
                        _prefetch_turn((x, y), early, following, planes, sizes, fusion, tuning)
                _prefetch_turn((x, y), turn + tuning.lead, stretch, planes, sizes, fusion, tuning)
            rows_x, rows_y = widened(x, next_x, tuning), history + widened(y, next_y, tuning)
            row = (turn + 1) * step - sizes.pad_top
            next_x = load_rows(
                x, row, step, end_x, tuning.span, xs, inputs, fusion, tuning, next_x[: tuning.span]
            )
            next_y = load_rows(y, turn + 1, 1, end_y, tuning.patch, ys, outputs, fusion, tuning, ())
            sums = _add_turn(sums, rows_x, rows_y, turn, outputs.height, tuning)
            history = rows_y[tuning.patch :]
    part_size = sizes.vectors * (tuning.vector * tuning.filter * tuning.filter)
    _store_sums(partials + part.to(tl.int64) * part_size, sums, block, sizes, tuning)


def weight_calls(
    algorithm: Depthwise, problem: Problem, target: Target, operands: Operands
) -> list[KernelCall]:
    x, _, y, workspace, _, parts = operands
    work, partials = algorithm.weight_work(problem, target), sums_in(workspace, problem)
    sizes = Sizes(
        problem.N,
        problem.G // algorithm.vector,
        divisor(work.blocks),
        divisor(work.strips),
        divisor(len(work.turns)),
        work.all_turns,
        triton.cdiv(work.all_turns, parts),
        work.turns.start,
        *problem.left_pad,
    )
    call = KernelCall(
        depthwise_weight,
        work.blocks * parts,
        (
            *(x, partials, y),
            *(plane_of(problem, index, algorithm) for index in (0, 2)),
            sizes,
            fusion_of(problem, target, ()),
            tuning_of(algorithm, problem, target),
            tl.constexpr(overlaps_launches(target)),
        ),
        options_of(algorithm, problem, target),
        work=Work(work.blocks * work.all_turns * algorithm.turn_multiply_adds(target)),
    )
    # A strip runs past the edges of y, whose zeros there meet values of x.
    return [call, cast_call(problem, target, partials, operands, added_zeros=True)]
