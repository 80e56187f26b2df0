"""The producer: the warps that fill the ring, for each direction (see `tiling`).

One operand is a plain matrix: w, or y for the weight gradient. The other is an im2col matrix,
which is gathered. Its padding reads as zeros, so a tile is any run of pixels, at any stride,
dilation and rank.
"""

from typing import Any, NamedTuple

import triton
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ckprof.instances.device.im2col import Divisor, Geometry, divide, off_padding, taps, windows
from ckprof.instances.device.overlap import await_previous
from ckprof.instances.device.phases import Phase, filter_tap, phase_of
from ckprof.instances.kernels.hopper.channels_first import gather_images, load_images
from ckprof.instances.kernels.hopper.copies import (
    BLOCK_VECTORS,
    GATHERED,
    PLAIN,
    gather,
    gather_layout,
    load_matrix,
    load_windows,
)
from ckprof.instances.kernels.hopper.ring import (
    GATHER_WARPS,
    Ring,
    acquire,
    advance,
    commit,
    commit_copies,
)
from ckprof.instances.kernels.hopper.scheduler import Schedule, Work, turn_range, work_of
from ckprof.instances.kernels.hopper.tuning import Tuning

_PAST_THE_CHANNELS = gl.constexpr(2**31 - 2**10)


class Halo(NamedTuple):
    """The other axes have `other_taps`. In w, a shift is `pitch` columns, and the halo's shifts
    are skipped after each `run_steps`."""

    other_taps: Divisor
    run_steps: Divisor
    pitch: int


class Reduction(NamedTuple):
    """A row of the im2col matrix has `vectors`, `per_tap` to a tap, which hold its `channels`.

    In w, the taps start at column `first_tap` and are `tap_pitch` apart. A program loads w in its
    first `fresh_steps` only. `phases` are a strided data gradient's. An operand that is read
    channels-first has `images`, and by TMA also steps `per_image`. A plane is `plane_groups` on.
    """

    geometry: Geometry
    vectors: int
    per_tap: Divisor
    channels: int
    first_tap: int
    tap_pitch: int
    fresh_steps: Any = gl.constexpr(None)
    halo: Any = gl.constexpr(None)
    phases: Any = gl.constexpr(None)
    images: Any = (gl.constexpr(None), gl.constexpr(None))
    per_image: Any = gl.constexpr(None)
    plane_groups: Any = gl.constexpr(0)


@gluon.jit
def _padding_bits(corner: gl.tuple, geometry: Geometry) -> gl.tensor:
    """For each row, a bit for each filter position of each axis, set where that is padding.

    One AND with `_tap_bits` then tests a copy; comparing positions took four times the
    instructions. The spare bits are set too, so that all ones mask any copy.
    """
    bits = gl.zeros_like(corner[0])
    bit = 1
    for a in gl.static_range(len(geometry.axes)):
        axis = geometry.axes[a]
        for position in range(axis.filter.value):
            at = (corner[a] + position * axis.dilation).to(gl.uint32)
            bits |= gl.where(at < axis.input.to(gl.uint32), 0, bit)
            bit <<= 1
    return bits | -bit


@gluon.jit
def _tap_bits(positions: gl.tuple, geometry: Geometry) -> gl.tensor:
    bits = 0
    first = 0
    for a in gl.static_range(len(geometry.axes)):
        bits |= 1 << gl.minimum(first + positions[a], 31)
        first += geometry.axes[a].filter.value
    return bits


@gluon.constexpr_function
def _whole(rows: int) -> int:
    return triton.next_power_of_2(rows)


@gluon.jit
def _row_windows(row: gl.tensor, geometry: Geometry, tuning: Tuning) -> gl.tuple:
    """The window of each row of a tile, and its padding mask or, for a long filter, its corner.

    Rows past the end repeat the last one.
    """
    copies: gl.constexpr = tuning.depth // tuning.vector * 16 // tuning.loader.copy_bytes
    layout: gl.constexpr = gl.SliceLayout(1, gather_layout(copies))
    spread: gl.constexpr = gl.BlockedLayout([1], [32], [GATHER_WARPS], [0])
    rows = gl.arange(0, _whole(tuning.rows), spread if tuning.loader.shares_windows else layout)
    window, corner = windows(gl.minimum(row + rows, geometry.rows - 1), geometry)
    if tuning.loader.long_filter:
        padding: gl.tuple = ()
        for a in gl.static_range(len(corner)):
            padding = padding + (gl.convert_layout(corner[a], layout)[:, None],)
    else:
        padding = gl.convert_layout(_padding_bits(corner, geometry), layout)[:, None]
    return gl.convert_layout(window, layout)[:, None], padding


@gluon.jit
def _term(flat: gl.tensor, geometry: Geometry, reduction: Reduction, tuning: Tuning) -> gl.tuple:
    """For a vector of an im2col row: its tap's offset and positions, and its first channel."""
    tap, vector = divide(flat, reduction.per_tap)
    if tuning.halo > 1:
        # In w a strided halo's axis is the slowest, and in the geometry the fastest.
        position, tap = divide(tap, reduction.halo.other_taps)
        tap = tap * geometry.axes[0].stride + position
    offset, positions = taps(tap, geometry)
    return offset, positions, vector * tuning.vector


@gluon.jit
def _gather_step(
    source: gl.tensor,
    ring: Ring,
    stage: gl.tensor,
    rows: gl.tuple,
    step: gl.tensor,
    geometry: Geometry,
    reduction: Reduction,
    tuning: Tuning,
) -> None:
    window, padding = rows
    lanes: gl.constexpr = tuning.depth // tuning.vector
    copies: gl.constexpr = 16 // tuning.loader.copy_bytes
    across = gl.arange(0, lanes * copies, gl.SliceLayout(0, window.type.layout))[None, :]
    if tuning.direction == "bwd_data":
        # A step lies within one tap.
        offset, positions, channel = _term(step * lanes, geometry, reduction, tuning)
        channel += across * tuning.vector
        real = channel < reduction.channels
    else:
        flat = step * lanes + across // copies
        offset, positions, channel = _term(flat, geometry, reduction, tuning)
        real = flat < reduction.vectors
        if copies > 1:
            channel += across % copies * (tuning.vector // copies)
            real = real & (channel < reduction.channels)
    if tuning.loader.long_filter:
        zeros = gl.where(off_padding(real, padding, positions, geometry), 0, 1)
    else:
        zeros = padding & gl.where(real, _tap_bits(positions, geometry), -1)
    # A thread that knows its own windows keeps them as pointers, or it would work them out again.
    if tuning.loader.shares_windows:
        pointers = source + (window + (offset + channel))
    else:
        pointers = source + window + (offset + channel)
    gather(pointers, zeros, ring, stage, GATHERED, tuning)


@gluon.jit
def _load_by_tma(
    source: gl.tensor,
    at: gl.tuple,
    ring: Ring,
    stage: gl.tensor,
    reduction: Reduction,
    tuning: Tuning,
) -> None:
    """The im2col matrix `at` a group, row and column. An im2col box lies within one tap."""
    if tuning.loader.kind == "tiled":
        load_matrix(source, at, ring, stage, GATHERED, 0, tuning)
    else:
        geometry = reduction.geometry
        lanes: gl.constexpr = tuning.stage[GATHERED].width // tuning.vector
        for first in gl.static_range(0, lanes, BLOCK_VECTORS):
            flat = at[2] // tuning.vector + first
            # Only the later boxes of a stage can lie past the last tap.
            real = flat < reduction.vectors if first else True
            _, positions, channel = _term(gl.where(real, flat, 0), geometry, reduction, tuning)
            channel = gl.where(real, at[0] * reduction.channels + channel, _PAST_THE_CHANNELS)
            box = (at[1], channel, positions)
            load_windows(box, ring, stage, first // BLOCK_VECTORS, geometry, tuning)


@gluon.jit
def _load_filters(
    w: gl.tensor,
    ring: Ring,
    stage: gl.tensor,
    at: gl.tuple,
    phase: Phase,
    reduction: Reduction,
    tuning: Tuning,
) -> None:
    """`at` is a group, the tile's column and a step. A box is the columns x that step of one tap.

    Past w's edges TMA reads zeros, which fill a halo's last shift.
    """
    group, column, step = at
    tap, vector = divide(step * (tuning.depth // tuning.vector), reduction.per_tap)
    if tuning.epilogue.scatters:
        tap = filter_tap(taps(tap, phase.gather)[1], phase, reduction.phases)
    first = reduction.first_tap + tap * reduction.tap_pitch
    if tuning.halo > 1:
        passed = divide(step, reduction.halo.run_steps)[0] * (tuning.halo - 1)
        first += passed * reduction.halo.pitch
    for shift in gl.static_range(tuning.halo):
        if tuning.stage[PLAIN].across:
            box = (group, vector * tuning.vector, first + column)
        elif tuning.loader.tap_axis == 2:
            box = (group, column, first + vector * tuning.vector)
        elif tuning.loader.tap_axis == 1:
            box = (group, first + column, vector * tuning.vector)
        else:
            box = (first + group, column, vector * tuning.vector)
        load_matrix(w, box, ring, stage, PLAIN, shift, tuning)
        if tuning.halo > 1:
            first += reduction.halo.pitch


@gluon.jit
def _pixel_rows(
    operands: gl.tuple,
    ring: Ring,
    cursor: gl.tuple,
    work: Work,
    steps_done: gl.tensor,
    reduction: Reduction,
    tuning: Tuning,
) -> gl.tuple:
    """Forward and the data gradient, whose tiles' rows are pixels."""
    source, w = operands
    if tuning.epilogue.scatters:
        phase = phase_of(work.layer, reduction.phases)
        geometry = phase.gather
    else:
        phase, geometry = 0, reduction.geometry
    if tuning.loader.kind == "gather" and not tuning.stage[GATHERED].across:
        rows = _row_windows(work.row, geometry, tuning)
    await_previous()
    for step in range(work.low, work.high):
        for plane in gl.static_range(tuning.planes):
            group, stage = work.group + plane * reduction.plane_groups, cursor[0]
            acquire(ring, cursor)
            if not tuning.loader.keeps_plain or steps_done + step < reduction.fresh_steps:
                commit(ring, cursor, tuning.halo * tuning.stage[PLAIN].bytes, tuning)
                _load_filters(w, ring, stage, (group, work.column, step), phase, reduction, tuning)
            else:
                commit(ring, cursor, 0, tuning)
            if tuning.stage[GATHERED].across:
                tap, vector = divide(step * (tuning.depth // tuning.vector), reduction.per_tap)
                at: gl.tuple = (group, vector * tuning.vector, work.row, tap)
                gather_images(source, at, reduction.images[0], ring, stage, GATHERED, tuning)
            elif tuning.loader.kind == "gather":
                own = source + group * geometry.group_pitch
                _gather_step(own, ring, stage, rows, step, geometry, reduction, tuning)
            else:
                at = (group, work.row, step * tuning.depth)
                _load_by_tma(source, at, ring, stage, reduction, tuning)
            commit_copies(ring, cursor, tuning)
            cursor = advance(ring, cursor)
    return cursor


@gluon.jit
def _step_of_images(
    source: gl.tensor,
    at: gl.tuple,
    ring: Ring,
    stage: gl.tensor,
    operand: gl.constexpr,
    reduction: Reduction,
    tuning: Tuning,
) -> None:
    """`at` is a group, a channel, the step and its first pixel."""
    group, channel, step, pixel = at
    images = reduction.images[operand]
    if tuning.loader.gathers_plain if operand == PLAIN else tuning.loader.kind == "gather":
        gather_images(source, (group, channel, pixel, 0), images, ring, stage, operand, tuning)
    else:
        box = (group, channel, step)
        load_images(source, box, images, reduction.per_image, ring, stage, operand, tuning)


@gluon.jit
def _pixel_steps(
    operands: gl.tuple,
    ring: Ring,
    cursor: gl.tuple,
    work: Work,
    reduction: Reduction,
    tuning: Tuning,
) -> gl.tuple:
    """The weight gradient, whose steps are pixels. Those past the end read as zeros."""
    x, y = operands
    geometry = reduction.geometry
    plain_bytes: gl.constexpr = 0 if tuning.loader.gathers_plain else tuning.stage[PLAIN].bytes
    lanes: gl.constexpr = tuning.columns // tuning.vector
    # Few lanes across a pixel leave each thread few windows to work out at each step.
    layout: gl.constexpr = gather_layout(min(lanes, BLOCK_VECTORS))
    if tuning.loader.kind == "gather" and tuning.stage[GATHERED].across:
        flat = work.column // tuning.vector + gl.arange(0, lanes, gl.SliceLayout(0, layout))
        offset, positions, channel = _term(flat[None, :], geometry, reduction, tuning)
        across = offset + channel + work.group * geometry.group_pitch
    await_previous()
    for step in range(work.layer * work.high + work.low, work.layer * work.high + work.high):
        pixel = step * tuning.depth
        if reduction.per_image is not None:
            # x's pixels past an image's end meet zeros of y, in sums of which they are terms.
            image, own = divide(step, reduction.per_image.steps)
            pixel = image * reduction.per_image.pixels + own * tuning.depth
        for plane in gl.static_range(tuning.planes):
            further, stage = plane * reduction.plane_groups, cursor[0]
            group = work.group + further
            acquire(ring, cursor)
            commit(ring, cursor, plain_bytes, tuning)
            if tuning.stage[PLAIN].across:
                load_matrix(y, (group, pixel, work.row), ring, stage, PLAIN, 0, tuning)
            else:
                at = (group, work.row, step, pixel)
                _step_of_images(y, at, ring, stage, PLAIN, reduction, tuning)
            if not tuning.stage[GATHERED].across:
                at = (group, work.column, step, pixel)
                _step_of_images(x, at, ring, stage, GATHERED, reduction, tuning)
            elif tuning.loader.kind == "gather":
                pixels = pixel + gl.arange(0, tuning.depth, gl.SliceLayout(1, layout))[:, None]
                window, corner = windows(pixels, geometry)
                inside = off_padding(pixels < geometry.rows, corner, positions, geometry)
                pointers = x + further * geometry.group_pitch + (window + across)
                gather(pointers, gl.where(inside, 0, 1), ring, stage, GATHERED, tuning)
            else:
                _load_by_tma(x, (group, pixel, work.column), ring, stage, reduction, tuning)
            commit_copies(ring, cursor, tuning)
            cursor = advance(ring, cursor)
    return cursor


@gluon.jit
def produce(
    operands: gl.tuple, ring: Ring, reduction: Reduction, schedule: Schedule, tuning: Tuning
) -> None:
    """`operands` are the gathered and the plain one."""
    cursor, steps_done = (0, 0), 0
    start, stop = turn_range(schedule)
    for turn in range(start, stop, gl.num_programs(0)):
        work = work_of(turn, schedule, reduction.phases, tuning)
        if tuning.direction == "bwd_weight":
            cursor = _pixel_steps(operands, ring, cursor, work, reduction, tuning)
        else:
            cursor = _pixel_rows(operands, ring, cursor, work, steps_done, reduction, tuning)
        steps_done += work.high
