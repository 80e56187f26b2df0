"""The depthwise weight gradient: a thread keeps a whole filter's sums while it slides down strips.

A turn reads `stride` rows of x and one of y, and multiplies them with the last `depth` rows of y.
A program is one part of one block of groups; the cast stage adds the parts.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from ckprof.instances.algorithm import Operands
from ckprof.instances.calls import KernelCall
from ckprof.instances.depthwise.algorithm import Depthwise
from ckprof.instances.depthwise.strips import (
    Plane,
    Tuning,
    add_products,
    load_rows,
    plane_of,
    prefetch_rows,
    strip_of,
    tuning_of,
    unzip,
    widened,
    zeros_of,
    zip_columns,
)
from ckprof.instances.fusion import Fusion, fusion_of
from ckprof.instances.im2col import Divisor, divide, divisor
from ckprof.instances.partials import cast_call, overlaps_launches, release_cast_stage, sums_in
from ckprof.instances.target import Target
from ckprof.ops import Problem

# This many of a thread's sums cross the program together.
_BUNDLE = tl.constexpr(8)


class Sizes(NamedTuple):
    """An item is a band of turns, of as many strips as a program has places for."""

    images: int
    vectors: int
    blocks: Divisor
    strips: Divisor
    bands: Divisor
    items: int
    parts: int
    band_turns: int
    first_turn: int
    stop_turn: int
    pad_top: int
    pad_left: int


@triton.jit
def _add_filter_row(sums: tl.tuple, row: tl.tuple, ys: tl.tuple, stride: tl.constexpr) -> tl.tuple:
    added: tl.tuple = ()
    for tap in tl.static_range(len(sums)):
        added = added + (add_products(sums[tap], row[tap::stride][: len(ys)], ys),)
    return added


@triton.jit
def _add_turn(sums: tl.tuple, rows: tl.tuple, history: tl.tuple, tuning: Tuning) -> tl.tuple:
    """`history` is rows of y, oldest first. The newest meets the filter's first rows."""
    added: tl.tuple = ()
    for age in tl.static_range(tuning.depth):
        ys = history[(tuning.depth - 1 - age) * tuning.patch :][: tuning.patch]
        for r in tl.static_range(tuning.stride):
            if age * tuning.stride + r < tuning.filter:
                taps, row = sums[len(added) :][: tuning.filter], rows[r * tuning.span :]
                added = added + _add_filter_row(taps, row[: tuning.span], ys, tuning.stride)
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
    padded = run + run[:_BUNDLE]
    vector = block * tuning.lanes + tl.arange(0, tuning.lanes)[:, None]
    for first in tl.static_range(0, len(run), _BUNDLE):
        bundle = zip_columns(padded[first:][:_BUNDLE])
        total = tl.sum(bundle.reshape(tuning.threads // tuning.lanes, tuning.lanes, _BUNDLE), 0)
        within = first + tl.arange(0, _BUNDLE)[None, :]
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
        release_cast_stage()
    part, block = divide(tl.program_id(0), sizes.blocks)
    thread = tl.arange(0, tuning.threads)[:, None]
    vector = block * tuning.lanes + thread % tuning.lanes
    groups = vector * tuning.vector + tl.arange(0, tuning.vector)[None, :]
    step: tl.constexpr = tuning.stride
    sums = zeros_of(tuning.filter * tuning.filter, tuning)
    for item in range(part, sizes.items, sizes.parts):
        chunk, band = divide(tl.cast(item, tl.int32), sizes.bands)
        place = chunk * (tuning.threads // tuning.lanes) + thread // tuning.lanes
        image, strip = divide(place, sizes.strips)
        # A spare thread takes a strip far beyond the left border, where every load is masked.
        spare = (image >= sizes.images) | (vector >= sizes.vectors)
        column = tl.where(spare, -4 * tuning.span, strip * tuning.patch)
        xs = strip_of(inputs, image, groups, column * step - sizes.pad_left)
        ys = strip_of(outputs, image, groups, column)

        first = sizes.first_turn + band * sizes.band_turns
        stop = tl.minimum(first + sizes.band_turns, sizes.stop_turn)
        oldest = first - (tuning.depth - 1)
        history = widened(load_rows(y, oldest, tuning.depth - 1, tuning.patch, ys, outputs, fusion))
        next_y = load_rows(y, first, 1, tuning.patch, ys, outputs, fusion)
        next_x = load_rows(x, first * step - sizes.pad_top, step, tuning.span, xs, inputs, fusion)
        sharer = vector % tuning.sharers
        own_x = strip_of(inputs, image, vector * tuning.vector, column * step + sharer)
        own_y = strip_of(outputs, image, vector * tuning.vector, column + sharer)
        end_x = tl.minimum(stop * step - sizes.pad_top, inputs.height)
        end_y = tl.minimum(stop, outputs.height)
        for turn in range(first + 1, first + tuning.lead):
            prefetch_rows(
                x, turn * step - sizes.pad_top, step, end_x, own_x, inputs, fusion, tuning
            )
            prefetch_rows(y, turn, 1, end_y, own_y, outputs, fusion, tuning)
        for turn in range(first, stop):
            if tuning.lead:
                row = (turn + tuning.lead) * step - sizes.pad_top
                prefetch_rows(x, row, step, end_x, own_x, inputs, fusion, tuning)
                prefetch_rows(y, turn + tuning.lead, 1, end_y, own_y, outputs, fusion, tuning)
            row = tl.where(turn + 1 < stop, turn + 1, outputs.height)
            loaded_y = load_rows(y, row, 1, tuning.patch, ys, outputs, fusion)
            row = tl.where(turn + 1 < stop, (turn + 1) * step - sizes.pad_top, inputs.height)
            loaded_x = load_rows(x, row, step, tuning.span, xs, inputs, fusion)
            rows = history + widened(next_y)
            sums = _add_turn(sums, widened(next_x), rows, tuning)
            history, next_y, next_x = rows[tuning.patch :], loaded_y, loaded_x
    part_size = sizes.vectors * (tuning.vector * tuning.filter * tuning.filter)
    _store_sums(partials + part.to(tl.int64) * part_size, sums, block, sizes, tuning)


def weight_calls(
    algorithm: Depthwise, problem: Problem, target: Target, operands: Operands
) -> list[KernelCall]:
    x, w, y, workspace, _, parts = operands
    work, partials = algorithm.weight_work(problem, target), sums_in(workspace, problem)
    band_turns = work.band_turns(parts)
    bands = triton.cdiv(len(work.turns), band_turns)
    sizes = Sizes(
        problem.N,
        problem.G // algorithm.vector,
        divisor(work.blocks),
        divisor(work.strips),
        divisor(bands),
        work.chunks * bands,
        parts,
        band_turns,
        work.turns.start,
        work.turns.stop,
        *problem.left_pad,
    )
    call = KernelCall(
        depthwise_weight,
        work.blocks * parts,
        (
            *(x, partials, y),
            *(plane_of(problem, index, algorithm.vector) for index in (0, 2)),
            sizes,
            fusion_of(problem, target, ()),
            tuning_of(algorithm, problem, target),
            tl.constexpr(overlaps_launches(target)),
        ),
        {"num_warps": algorithm.warps, "num_stages": 1},
    )
    return [call, cast_call(problem, target, partials, w, parts)]
