"""The load waves of fitted WAVELET. A slot of the ring is the pixels' rows, and then w's."""

from typing import NamedTuple

import triton
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import async_copy, mbarrier, tma

from ckprof.instances.fitted.ptx import Tuning, copy
from ckprof.instances.im2col import Divisor, Geometry, divide, taps, windows
from ckprof.instances.overlap import await_previous
from ckprof.instances.wavelet.engine import load_plain, load_windows, ring_address
from ckprof.instances.wavelet.loads import LOAD_WARPS, advance, padding_bits, tap_bits

# The ring is allocated in units of this many rows, which every size of a tile is a multiple of.
UNIT = gl.constexpr(8)
VECTOR = gl.constexpr(8)
_KERNEL = gl.constexpr("wavelet_fitted")


class Sizes(NamedTuple):
    """The ring uses `slots`, and w is loaded for a program's first `fresh_steps` only.

    The reduction has `vectors`, `per_tap` to a tap, which hold its `channels`. In w, a tap is
    `tap_pitch` columns, a shift of the halo `shift_pitch`, and the data gradient starts at `last`.
    The axes other than the halo's have `other_taps`. After `run_steps`, w skips the halo's shifts.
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
    other_taps: Divisor
    run_steps: Divisor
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
def _term(flat: gl.tensor, geometry: Geometry, sizes: Sizes, tuning: Tuning) -> gl.tuple:
    """For a vector of the reduction: its tap's offset and positions, and its place in the tap."""
    tap, vector = divide(flat, sizes.per_tap)
    if tuning.halo > 1:
        # In w a strided halo's axis is the slowest, and in the geometry the fastest.
        position, tap = divide(tap, sizes.other_taps)
        tap = tap * geometry.axes[0].stride + position
    offset, positions = taps(tap, geometry)
    return offset, positions, vector


@gluon.jit
def _to(slot: gl.tensor, row: gl.constexpr, tuning: Tuning) -> gl.tuple:
    """The bytes into the ring of a slot's row, and of its barrier."""
    slot_bytes: gl.constexpr = tuning.stage_rows * tuning.depth * 2
    return slot * slot_bytes + row * tuning.depth * 2, tuning.stages * slot_bytes + 8 * slot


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
    offset, positions, vector = _term(flat, geometry, sizes, tuning)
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
    if tuning.im2col:
        load_plain(_KERNEL, _to(slot, row, tuning), at)
    else:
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
    box: gl.constexpr = w.block_shape[2]
    top: gl.constexpr = tuning.pixels
    passed = divide(step, sizes.run_steps)[0] * (tuning.halo - 1)
    for shift in gl.static_range(tuning.halo):
        shifted = (passed + shift) * sizes.shift_pitch
        if tuning.backward:
            across = sizes.last - shifted - tap * sizes.tap_pitch + column
            for first in gl.static_range(0, tuning.channels, box):
                at = (group, vector * VECTOR, across + first)
                _copy_box(w, at, ring, slot, shift * tuning.channels + first + top, tuning)
        else:
            term = tap * sizes.tap_pitch + vector * VECTOR if tuning.im2col else step * tuning.depth
            at = (group, column, shifted + term)
            _copy_box(w, at, ring, slot, shift * tuning.channels + top, tuning)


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
            elif tuning.im2col:
                flat = step * (tuning.depth // VECTOR)
                _offset, positions, vector = _term(flat, geometry, sizes, tuning)
                channel = group * sizes.channels + vector * VECTOR
                load_windows(_KERNEL, _to(slot, 0, tuning), row, channel, positions, geometry)
            else:
                _copy_box(source, (group, row, step * tuning.depth), ring, slot, 0, tuning)
            slot, phase = advance(slot, phase, sizes.slots.value)
        fresh_steps -= sizes.steps
