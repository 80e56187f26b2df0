"""The load waves of fitted WAVELET. A slot of the ring is the pixels' rows, and then w's."""

from typing import NamedTuple

import triton
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import async_copy, mbarrier, tma

from ckprof.instances.fitted.ptx import Tuning, copy, ring_address
from ckprof.instances.im2col import Divisor, Geometry, divide, taps, windows
from ckprof.instances.overlap import await_previous
from ckprof.instances.wavelet.loads import LOAD_WARPS, advance, padding_bits, tap_bits

# The ring is allocated in units of this many rows, which every size of a tile is a multiple of.
UNIT = gl.constexpr(16)
VECTOR = gl.constexpr(8)


class Sizes(NamedTuple):
    """The ring uses `slots`, and w is loaded for a program's first `fresh_steps` only.

    The reduction has `vectors`, `per_tap` to a tap, which hold its `channels`. In w, a tap is
    `tap_pitch` columns, a shift of the halo `shift_pitch`, and the data gradient starts at `last`.
    """

    tiles: int
    steps: int
    slots: Divisor
    fresh_steps: int
    column_tiles: Divisor
    groups: Divisor
    vectors: int
    per_tap: Divisor
    channels: int
    inner_taps: Divisor
    tap_pitch: int
    shift_pitch: int
    last: int


@gluon.jit
def origin_of(tile: gl.tensor, sizes: Sizes, tuning: Tuning) -> gl.tuple:
    """The group, row and column."""
    tile, column_tile = divide(tile, sizes.column_tiles)
    row_tile, group = divide(tile, sizes.groups)
    return group, row_tile * (tuning.pixels - tuning.halo + 1), column_tile * tuning.channels


@gluon.constexpr_function
def _whole(rows: int) -> int:
    return triton.next_power_of_2(rows)


@gluon.constexpr_function
def _gather_layout(lanes: int) -> gl.BlockedLayout:
    return gl.BlockedLayout([1, 1], [32 // lanes, lanes], [LOAD_WARPS.value, 1], [1, 0])


@gluon.jit
def _row_windows(row: gl.tensor, geometry: Geometry, tuning: Tuning) -> gl.tuple:
    """Each row's window and padding: worked out by one thread, and passed to those that copy it."""
    spread: gl.constexpr = gl.BlockedLayout([1], [32], [LOAD_WARPS], [0])
    layout: gl.constexpr = gl.SliceLayout(1, _gather_layout(tuning.row_lanes))
    rows = row + gl.arange(0, _whole(tuning.pixels), spread)
    window, corner = windows(gl.minimum(rows, geometry.rows - 1), geometry)
    padding = gl.convert_layout(padding_bits(corner, geometry), layout)
    return gl.convert_layout(window, layout)[:, None], padding[:, None]


@gluon.jit
def _gather(
    source: gl.tensor,
    rows: gl.tuple,
    slot: gl.tensor,
    step: gl.tensor,
    geometry: Geometry,
    sizes: Sizes,
    tuning: Tuning,
) -> None:
    layout: gl.constexpr = _gather_layout(tuning.row_lanes)
    lanes: gl.constexpr = tuning.depth // VECTOR
    copies: gl.constexpr = 16 // tuning.copy_bytes
    window, padding = rows
    row = gl.arange(0, window.shape[0], gl.SliceLayout(1, layout))[:, None]
    across = gl.arange(0, lanes * copies, gl.SliceLayout(0, layout))[None, :]
    lane, byte = across // copies, across % copies * tuning.copy_bytes
    flat = step * lanes + lane
    tap, vector = divide(flat, sizes.per_tap)
    if tuning.halo > 1:
        # In w the halo's axis is the slowest, and in the geometry the fastest.
        position, tap = divide(tap, sizes.inner_taps)
        tap = tap * geometry.axes[0].stride + position
    offset, positions = taps(tap, geometry)
    channel = vector * VECTOR + byte // 2
    real = channel < sizes.channels if tuning.backward else flat < sizes.vectors
    if copies > 1:
        real = real & (channel < sizes.channels)
    bits = gl.where(real, tap_bits(positions, geometry), -1)
    swizzled = row * lanes + (lane ^ (row * lanes // 8 % lanes))
    addresses = ring_address() + slot * (tuning.stage_rows * lanes * 16) + swizzled * 16 + byte
    pointers = source + (window + (offset + channel))
    copy(addresses, pointers, padding & bits, row < tuning.pixels, tuning)


@gluon.jit
def _copy_box(
    matrix: tma.tensor_descriptor,
    at: gl.tuple,
    ring: gl.tuple,
    slot: gl.tensor,
    row: gl.constexpr,
    tuning: Tuning,
) -> None:
    unit = ring[0].index(slot * (tuning.stage_rows // UNIT) + row // UNIT)
    box = unit._reinterpret(matrix.dtype, matrix.block_shape, matrix.layout)
    tma.async_copy_global_to_shared(matrix, at, ring[1].index(slot), box)


@gluon.jit
def _copy_filters(
    w: tma.tensor_descriptor,
    origin: gl.tuple,
    ring: gl.tuple,
    slot: gl.tensor,
    step: gl.tensor,
    sizes: Sizes,
    tuning: Tuning,
) -> None:
    """Past w's edges the copy engine reads zeros, which fill the halo's last shift."""
    group, _, column = origin
    tap, vector = divide(step * (tuning.depth // VECTOR), sizes.per_tap)
    box: gl.constexpr = w.block_shape[1]
    for shift in gl.static_range(tuning.halo):
        for first in gl.static_range(0, tuning.channels, box):
            if tuning.backward:
                across = sizes.last - shift * sizes.shift_pitch - tap * sizes.tap_pitch
                at = (group, vector * VECTOR, across + column + first)
            else:
                at = (group, column + first, shift * sizes.shift_pitch + step * tuning.depth)
            _copy_box(w, at, ring, slot, tuning.pixels + shift * tuning.channels + first, tuning)


@gluon.jit
def load_waves(
    source: gl.tensor,
    w: tma.tensor_descriptor,
    ring: gl.tuple,
    geometry: Geometry,
    sizes: Sizes,
    tuning: Tuning,
) -> None:
    _, filled, drained = ring
    x_bytes: gl.constexpr = 0 if tuning.gathers else tuning.pixels * tuning.depth * 2
    w_bytes: gl.constexpr = tuning.halo * tuning.channels * tuning.depth * 2
    slot = 0
    # The flipped phase lets the first lap through: every slot starts out empty.
    phase = 1
    fresh_steps = sizes.fresh_steps
    for tile in range(gl.program_id(0), sizes.tiles, gl.num_programs(0)):
        origin = origin_of(tile, sizes, tuning)
        group, row, _column = origin
        if tuning.gathers:
            rows = _row_windows(row, geometry, tuning)
        await_previous()
        for step in range(sizes.steps):
            mbarrier.wait(drained.index(slot), phase)
            if step < fresh_steps:
                mbarrier.expect(filled.index(slot), x_bytes + w_bytes)
                _copy_filters(w, origin, ring, slot, step, sizes, tuning)
            else:
                mbarrier.expect(filled.index(slot), x_bytes)
            if tuning.gathers:
                own = source + group * geometry.group_pitch
                _gather(own, rows, slot, step, geometry, sizes, tuning)
                async_copy.mbarrier_arrive(filled.index(slot), increment_count=False)
            else:
                box: gl.constexpr = source.block_shape[1]
                for first in gl.static_range(0, tuning.pixels, box):
                    at = (group, row + first, step * tuning.depth)
                    _copy_box(source, at, ring, slot, first, tuning)
            slot, phase = advance(slot, phase, sizes.slots.value)
        fresh_steps -= sizes.steps
