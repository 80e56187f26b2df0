"""The load waves of each direction, and the ring that they fill.

One operand is a plain matrix, which comes through the copy engine: w, or y for the weight
gradient. The other is an im2col matrix. The engine gathers that too where it can (see `engine`),
and otherwise the load waves do, with 16-byte asynchronous copies. Both fill padding with zeros, so
a tile is any run of pixels, at any stride, dilation and rank.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import async_copy, mbarrier, tma

from ckprof.instances.im2col import Divisor, Geometry, divide, off_padding, taps, windows
from ckprof.instances.overlap import await_previous
from ckprof.instances.packing import VECTOR_BYTES
from ckprof.instances.phases import Phases, filter_tap, phase_of
from ckprof.instances.wavelet import algorithm
from ckprof.instances.wavelet.engine import load_plain, load_windows
from ckprof.instances.wavelet.pieces import Schedule, piece, piece_range
from ckprof.instances.wavelet.stores import matrix

LOAD_WARPS = gl.constexpr(algorithm.LOAD_WARPS)
_BOX_VECTORS = gl.constexpr(algorithm.ROW_BYTES // VECTOR_BYTES)
_KERNEL = gl.constexpr("wavelet")
_PAST_THE_CHANNELS = gl.constexpr(2**31 - 2**10)


class Tuning(NamedTuple):
    """Compiled in. `vector` is the elements in 16 bytes of an operand.

    Either a load wave `gathers`, or the copy engine does in its `im2col` mode, or neither need.
    Tiles are `layered` by the data gradient's phases, or by the weight gradient's two-stage parts.
    """

    rows: int
    columns: int
    depth: int
    vector: int
    stages: int
    gathers: bool
    im2col: bool
    load_registers: int
    direction: str
    layered: bool


class Raster(NamedTuple):
    """In a layer's `tiles`, `downwards` of them follow in one column."""

    tiles: Divisor
    downwards: Divisor


class Sizes(NamedTuple):
    """`per_tap` is a tap's vectors of x, or its steps of the data gradient.

    Only layers need `row_tiles`, only the data gradient its operands' padded C and K, and only the
    weight gradient a `raster`.
    """

    per_tap: Divisor
    column_tiles: Divisor
    groups: Divisor
    row_tiles: Divisor
    C: int
    K: int
    raster: Raster


@gluon.jit
def origin_of(tile: gl.tensor, sizes: Sizes, tuning: Tuning) -> gl.tuple:
    """The layer, group, row and column. Neighbouring tiles find their input in L2."""
    if tuning.direction == "bwd_weight":
        _, within = divide(tile, sizes.raster.tiles)
        across, down = divide(within, sizes.raster.downwards)
        tile += down * sizes.column_tiles.value + across - within
    tile, column_tile = divide(tile, sizes.column_tiles)
    row_tile, group = divide(tile, sizes.groups)
    layer = 0
    if tuning.layered:
        layer, row_tile = divide(row_tile, sizes.row_tiles)
    return layer, group, row_tile * tuning.rows, column_tile * tuning.columns


@gluon.jit
def advance(slot: gl.tensor, phase: gl.tensor, slots: gl.constexpr) -> gl.tuple:
    wraps = slot == slots - 1
    return gl.where(wraps, 0, slot + 1), gl.where(wraps, phase ^ 1, phase)


@gluon.jit
def before(slot: gl.tensor, slots: gl.constexpr) -> gl.tensor:
    """Computed, not remembered: Triton does not carry `previous = slot` round a loop."""
    return gl.where(slot == 0, slots - 1, slot - 1)


@gluon.jit
def ring_barriers(stages: gl.constexpr, gathers: gl.constexpr, room: gl.tuple) -> gl.tuple:
    """For each slot, one that says it is filled and one that says it is drained.

    Given a `room`, they lie there, each kind together and in that order.
    """
    layout: gl.constexpr = mbarrier.MBarrierLayout()
    if len(room) == 0:
        filled = gl.allocate_shared_memory(gl.int64, [stages, 1], layout)
        drained = gl.allocate_shared_memory(gl.int64, [stages, 1], layout)
    else:
        kinds = room[0]._reinterpret(gl.int64, [2, 16], gl.SwizzledSharedLayout(1, 1, 1, [0]))
        filled = kinds.index(0)._reinterpret(gl.int64, [stages, 1], layout)
        drained = kinds.index(1)._reinterpret(gl.int64, [stages, 1], layout)
    for slot in gl.static_range(stages):
        # Each gathering thread arrives when its own copies have landed.
        mbarrier.init(filled.index(slot), count=1 + (32 * LOAD_WARPS if gathers else 0))
        mbarrier.init(drained.index(slot), count=1)
    return filled, drained


@gluon.constexpr_function
def _gather_layout(width: int, vector: int) -> gl.BlockedLayout:
    lanes = width // vector
    return gl.BlockedLayout([1, vector], [32 // lanes, lanes], [algorithm.LOAD_WARPS, 1], [1, 0])


@gluon.jit
def padding_bits(corner: gl.tuple, geometry: Geometry) -> gl.tensor:
    """For each row, a bit for each filter position of each axis, set where that is padding.

    One AND with `tap_bits` then tests a copy; comparing positions took four times the
    instructions. The spare bits are set too, which masks the taps past the filter's end.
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
def tap_bits(positions: gl.tuple, geometry: Geometry) -> gl.tensor:
    bits = 0
    first = 0
    for a in gl.static_range(len(geometry.axes)):
        bits |= 1 << gl.minimum(first + positions[a], 31)
        first += geometry.axes[a].filter.value
    return bits


@gluon.jit
def _row_windows(
    source: gl.tensor, group: gl.tensor, row: gl.tensor, geometry: Geometry, tuning: Tuning
) -> gl.tuple:
    """A tile's windows and their padding, and each thread's place in a step."""
    layout: gl.constexpr = _gather_layout(tuning.depth, tuning.vector)
    rows = row + gl.arange(0, tuning.rows, gl.SliceLayout(1, layout))[:, None]
    # Rows past the end repeat the last one; they are never stored.
    window, corner = windows(gl.minimum(rows, geometry.rows - 1), geometry)
    corners = source + (window + group * geometry.group_pitch)
    padding = padding_bits(corner, geometry)
    return corners, padding, gl.arange(0, tuning.depth, gl.SliceLayout(0, layout))[None, :]


@gluon.jit
def _to(
    ring: gl.tuple, which: gl.constexpr, slot: gl.tensor, column: gl.constexpr, tuning: Tuning
) -> gl.tuple:
    """The bytes into the ring of an operand's box that starts at `column`, and of its barrier."""
    size: gl.constexpr = 16 // tuning.vector
    start = which * ring[0].numel + slot * (ring[which].numel // tuning.stages)
    barriers: gl.constexpr = (ring[0].numel + ring[1].numel) * size
    return (start + column * ring[which].shape[2]) * size, barriers + 8 * slot


@gluon.jit
def _start_step(
    ring: gl.tuple,
    slot: gl.tensor,
    phase: gl.tensor,
    plain: tma.tensor_descriptor,
    at: gl.tuple,
    tuning: Tuning,
) -> None:
    """Wait for the slot, and send for the plain operand's box `at` these coordinates."""
    gathered, plains, filled, drained = ring
    elements: gl.constexpr = (
        plains.numel + (0 if tuning.gathers else gathered.numel)
    ) // tuning.stages
    mbarrier.wait(drained.index(slot), phase)
    mbarrier.expect(filled.index(slot), elements // tuning.vector * 16)
    if tuning.im2col:
        width: gl.constexpr = plains.shape[3]
        for first in gl.static_range(0, width, _BOX_VECTORS * tuning.vector):
            load_plain(_KERNEL, _to(ring, 1, slot, first, tuning), (at[0], at[1], at[2] + first))
    else:
        tma.async_copy_global_to_shared(plain, at, filled.index(slot), plains.index(slot))


@gluon.jit
def _gather(ring: gl.tuple, slot: gl.tensor, pointers: gl.tensor, mask: gl.tensor) -> None:
    async_copy.async_copy_global_to_shared(matrix(ring[0].index(slot)), pointers, mask)
    async_copy.mbarrier_arrive(ring[2].index(slot), increment_count=False)


@gluon.jit
def _copy(ring: gl.tuple, slot: gl.tensor, source: tma.tensor_descriptor, at: gl.tuple) -> None:
    """An im2col matrix that is the tensor itself."""
    tma.async_copy_global_to_shared(source, at, ring[2].index(slot), ring[0].index(slot))


@gluon.jit
def _copy_windows(
    ring: gl.tuple, slot: gl.tensor, at: gl.tuple, geometry: Geometry, sizes: Sizes, tuning: Tuning
) -> None:
    """Any other im2col matrix, in boxes of up to 128 bytes of one tap."""
    group, row, column = at
    width: gl.constexpr = ring[0].shape[3]
    count = 1
    for a in gl.static_range(len(geometry.axes)):
        count *= geometry.axes[a].filter.value
    for first in gl.static_range(0, width, _BOX_VECTORS * tuning.vector):
        tap, vector = divide((column + first) // tuning.vector, sizes.per_tap)
        _, positions = taps(gl.minimum(tap, count - 1), geometry)
        channel = (group * sizes.per_tap.value + vector) * tuning.vector
        channel = gl.where(tap < count, channel, _PAST_THE_CHANNELS)
        load_windows(_KERNEL, _to(ring, 0, slot, first, tuning), row, channel, positions, geometry)


@gluon.jit
def _forward_piece(
    operands: gl.tuple,
    ring: gl.tuple,
    cursor: gl.tuple,
    work: gl.tuple,
    geometry: Geometry,
    sizes: Sizes,
    tuning: Tuning,
) -> gl.tuple:
    x, w = operands
    slot, phase = cursor
    _, group, row, column, low, high = work
    if tuning.gathers:
        corners, padding, lane = _row_windows(x, group, row, geometry, tuning)
    for step in range(low, high):
        _start_step(ring, slot, phase, w, (group, column, step * tuning.depth), tuning)
        if tuning.gathers:
            first = step * (tuning.depth // tuning.vector)
            tap, vector = divide(first + lane // tuning.vector, sizes.per_tap)
            offset, positions = taps(tap, geometry)
            pointers = corners + (offset + vector * tuning.vector + lane % tuning.vector)
            _gather(ring, slot, pointers, (padding & tap_bits(positions, geometry)) == 0)
        elif tuning.im2col:
            _copy_windows(ring, slot, (group, row, step * tuning.depth), geometry, sizes, tuning)
        else:
            _copy(ring, slot, x, (group, row, step * tuning.depth))
        slot, phase = advance(slot, phase, tuning.stages)
    return slot, phase


@gluon.jit
def _data_piece(
    operands: gl.tuple,
    ring: gl.tuple,
    cursor: gl.tuple,
    work: gl.tuple,
    phases: Phases,
    sizes: Sizes,
    tuning: Tuning,
) -> gl.tuple:
    """w's box is K x C of one tap. Columns past C hold the next tap, and are never stored."""
    y, w = operands
    slot, phase = cursor
    layer, group, row, column, low, high = work
    own = phase_of(layer, phases)
    if tuning.layered:
        high = own.taps * sizes.per_tap.value
    if tuning.gathers:
        corners, padding, lane = _row_windows(y, group, row, own.gather, tuning)
    for step in range(low, high):
        tap, block = divide(step, sizes.per_tap)
        offset, positions = taps(tap, own.gather)
        if tuning.layered:
            tap = filter_tap(positions, own, phases)
        k = block * tuning.depth
        _start_step(ring, slot, phase, w, (group, k, tap * sizes.C + column), tuning)
        if tuning.gathers:
            bits = gl.where(k + lane < sizes.K, tap_bits(positions, own.gather), -1)
            _gather(ring, slot, corners + (offset + k + lane), (padding & bits) == 0)
        else:
            _copy(ring, slot, y, (group, row, k))
        slot, phase = advance(slot, phase, tuning.stages)
    return slot, phase


@gluon.jit
def _weight_piece(
    operands: gl.tuple,
    ring: gl.tuple,
    cursor: gl.tuple,
    work: gl.tuple,
    geometry: Geometry,
    sizes: Sizes,
    tuning: Tuning,
) -> gl.tuple:
    """Pixels past the end read as zeros, so a part's steps may run past it."""
    x, y = operands
    slot, phase = cursor
    layer, group, row, column, low, high = work
    # Few lanes across a pixel leave each thread few windows to work out at each step.
    layout: gl.constexpr = _gather_layout(min(tuning.columns, 8 * tuning.vector), tuning.vector)
    if tuning.gathers:
        columns = column + gl.arange(0, tuning.columns, gl.SliceLayout(0, layout))[None, :]
        tap, vector = divide(columns // tuning.vector, sizes.per_tap)
        offset, positions = taps(tap, geometry)
        channel = vector * tuning.vector + columns % tuning.vector
        across = offset + channel + group * geometry.group_pitch
    for step in range(layer * high + low, layer * high + high):
        pixel = step * tuning.depth
        _start_step(ring, slot, phase, y, (group, pixel, row), tuning)
        if tuning.gathers:
            pixels = pixel + gl.arange(0, tuning.depth, gl.SliceLayout(1, layout))[:, None]
            window, corner = windows(pixels, geometry)
            mask = off_padding(pixels < geometry.rows, corner, positions, geometry)
            _gather(ring, slot, x + (window + across), mask)
        elif tuning.im2col:
            _copy_windows(ring, slot, (group, pixel, column), geometry, sizes, tuning)
        else:
            _copy(ring, slot, x, (group, pixel, column))
        slot, phase = advance(slot, phase, tuning.stages)
    return slot, phase


@gluon.jit
def load_waves(
    operands: gl.tuple,
    ring: gl.tuple,
    places: Geometry,
    sizes: Sizes,
    schedule: Schedule,
    tuning: Tuning,
) -> None:
    """`operands` are the gathered and the plain one. The data gradient's `places` are Phases."""
    slot = 0
    # The flipped phase lets the first lap through: every slot starts out empty.
    phase = 1
    start, stop = piece_range(schedule)
    await_previous()
    for turn in range(start, stop, gl.num_programs(0)):
        tile, low, high = piece(turn, schedule)
        work = origin_of(tile, sizes, tuning) + (low, high)
        cursor = (slot, phase)
        if tuning.direction == "fwd":
            slot, phase = _forward_piece(operands, ring, cursor, work, places, sizes, tuning)
        elif tuning.direction == "bwd_data":
            slot, phase = _data_piece(operands, ring, cursor, work, places, sizes, tuning)
        else:
            slot, phase = _weight_piece(operands, ring, cursor, work, places, sizes, tuning)
