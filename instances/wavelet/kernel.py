"""The WAVELET forward kernel: four warps load, the others multiply.

The GEMM's rows are output pixels, its columns output channels, and its reduction runs over
(tap, channel) as one axis. Filters come through the copy engine. The load waves gather im2col rows
with 16-byte asynchronous copies, which fill padding with zeros; a tile is therefore any run of
pixels, at any stride, dilation and rank, and none is lost to a partly filled box.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import async_copy, mbarrier, tma

from ckprof.instances.im2col import Divisor, Geometry, divide, taps, windows
from ckprof.instances.wavelet import algorithm

VECTOR = gl.constexpr(algorithm.LOAD_VECTOR)
LOAD_WARPS = gl.constexpr(algorithm.LOAD_WARPS)


class Tuning(NamedTuple):
    """Compiled in."""

    rows: int
    columns: int
    depth: int
    stages: int
    gathers: bool
    store_vector: int
    slab_columns: int
    slab_buffers: int
    stream_k: bool
    load_registers: int


class Sizes(NamedTuple):
    K: int
    tap_vectors: Divisor
    column_tiles: Divisor
    groups: Divisor
    y_group_pitch: int
    y_row_pitch: int


class Schedule(NamedTuple):
    """A `schedule.Plan`, with what stream-K needs in device memory."""

    tiles: int
    steps: Divisor
    cut_tiles: int
    share: Divisor
    partials: gl.tensor
    arrivals: gl.tensor


@gluon.jit
def _rank() -> gl.tensor:
    """Reversed, so that a program waits only for ones that the device started before it."""
    return gl.num_programs(0) - 1 - gl.program_id(0)


@gluon.jit
def _cut_range(schedule: Schedule) -> gl.tuple:
    """This program's run of the cut tiles' steps, its first tile, and how many it touches."""
    total = schedule.cut_tiles * schedule.steps.value
    begin = gl.minimum(_rank() * schedule.share.value, total)
    end = gl.minimum(begin + schedule.share.value, total)
    first, _ = divide(begin, schedule.steps)
    after, _ = divide(end + schedule.steps.value - 1, schedule.steps)
    return begin, end, first, after - first


@gluon.jit
def _piece_range(schedule: Schedule, tuning: Tuning) -> gl.tuple:
    """The start and stop of this program's turns, which advance by the number of programs."""
    if tuning.stream_k:
        _, _, _, cut = _cut_range(schedule)
        return schedule.cut_tiles + _rank() - cut * gl.num_programs(0), schedule.tiles
    else:
        return gl.program_id(0), schedule.tiles


@gluon.jit
def _piece(turn: gl.tensor, schedule: Schedule, tuning: Tuning) -> gl.tuple:
    """A turn's tile and its range of steps. Turns below `cut_tiles` are pieces of cut tiles."""
    steps = schedule.steps.value
    if tuning.stream_k:
        begin, end, first, _ = _cut_range(schedule)
        start, _ = _piece_range(schedule, tuning)
        cut = turn < schedule.cut_tiles
        # A share is shorter than a tile, so it touches two at most.
        tile = gl.where(cut, first + (turn != start).to(gl.int32), turn)
        low = gl.where(cut, gl.maximum(begin - tile * steps, 0), 0)
        return tile, low, gl.where(cut, gl.minimum(end - tile * steps, steps), steps)
    else:
        return turn, 0, steps


@gluon.jit
def _origin(tile: gl.tensor, sizes: Sizes, tuning: Tuning) -> gl.tuple:
    """Channels, then groups, vary fastest: neighbouring tiles find their input in L2."""
    tile, column_tile = divide(tile, sizes.column_tiles)
    row_tile, group = divide(tile, sizes.groups)
    return group, row_tile * tuning.rows, column_tile * tuning.columns


@gluon.jit
def _matrix(buffer: gl.shared_memory_descriptor) -> gl.shared_memory_descriptor:
    """The copy engine's (1 group, rows, columns) box as a plain matrix."""
    layout: gl.constexpr = gl.NVMMASharedLayout(buffer.layout.swizzle_byte_width, 16, rank=2)
    return buffer._reinterpret(buffer.dtype, [buffer.shape[1], buffer.shape[2]], layout)


@gluon.jit
def _padding_bits(corner: gl.tuple, geometry: Geometry) -> gl.tensor:
    """For each row, a bit for each filter position of each axis, set where that is padding.

    One AND with `_tap_bits` then tests a copy; comparing positions took four times the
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
def _tap_bits(positions: gl.tuple, geometry: Geometry) -> gl.tensor:
    bits = 0
    first = 0
    for a in gl.static_range(len(geometry.axes)):
        bits |= 1 << gl.minimum(first + positions[a], 31)
        first += geometry.axes[a].filter.value
    return bits


@gluon.jit
def _load_waves(
    x: gl.tensor,
    w: tma.tensor_descriptor,
    ring: gl.tuple,
    geometry: Geometry,
    sizes: Sizes,
    schedule: Schedule,
    tuning: Tuning,
) -> None:
    inputs, weights, filled, drained = ring
    lanes: gl.constexpr = tuning.depth // VECTOR
    layout: gl.constexpr = gl.BlockedLayout(
        [1, VECTOR], [32 // lanes, lanes], [LOAD_WARPS, 1], [1, 0]
    )
    copied_rows: gl.constexpr = tuning.columns + (0 if tuning.gathers else tuning.rows)
    slot = 0
    # The flipped phase lets the first lap through: every slot starts out empty.
    phase = 1
    start, stop = _piece_range(schedule, tuning)
    for turn in range(start, stop, gl.num_programs(0)):
        tile, low, high = _piece(turn, schedule, tuning)
        group, row, column = _origin(tile, sizes, tuning)
        if tuning.gathers:
            rows = row + gl.arange(0, tuning.rows, gl.SliceLayout(1, layout))[:, None]
            # Rows past the end repeat the last one; they are never stored.
            window, corner = windows(gl.minimum(rows, geometry.rows - 1), geometry)
            corners = x + (window + group * geometry.group_pitch)
            padding = _padding_bits(corner, geometry)
            lane = gl.arange(0, tuning.depth, gl.SliceLayout(0, layout))[None, :]
        for step in range(low, high):
            mbarrier.wait(drained.index(slot), phase)
            done = filled.index(slot)
            mbarrier.expect(done, copied_rows * tuning.depth * 2)
            depth = step * tuning.depth
            tma.async_copy_global_to_shared(w, [group, column, depth], done, weights.index(slot))
            if tuning.gathers:
                tap, vector = divide(step * lanes + lane // VECTOR, sizes.tap_vectors)
                offset, positions = taps(tap, geometry)
                async_copy.async_copy_global_to_shared(
                    _matrix(inputs.index(slot)),
                    corners + (offset + vector * VECTOR + lane % VECTOR),
                    (padding & _tap_bits(positions, geometry)) == 0,
                )
                async_copy.mbarrier_arrive(done, increment_count=False)
            else:
                tma.async_copy_global_to_shared(x, [group, row, depth], done, inputs.index(slot))
            slot, phase = _advance(slot, phase, tuning.stages)


@gluon.jit
def _advance(slot: gl.tensor, phase: gl.tensor, slots: gl.constexpr) -> gl.tuple:
    wraps = slot == slots - 1
    return gl.where(wraps, 0, slot + 1), gl.where(wraps, phase ^ 1, phase)


@gluon.jit
def _before(slot: gl.tensor, slots: gl.constexpr) -> gl.tensor:
    """Computed, not remembered: Triton does not carry `previous = slot` round a loop."""
    return gl.where(slot == 0, slots - 1, slot - 1)


@gluon.jit
def _math_waves(
    y: gl.tensor, ring: gl.tuple, rows: gl.tensor, sizes: Sizes, schedule: Schedule, tuning: Tuning
) -> None:
    inputs, weights, filled, drained = ring
    registers: gl.constexpr = gl.NVMMADistributedLayout(
        [3, 0], [gl.num_warps(), 1], [16, tuning.columns, 16]
    )
    slabs = gl.allocate_shared_memory(
        inputs.dtype,
        [tuning.slab_buffers, 1, tuning.rows, tuning.slab_columns],
        gl.NVMMASharedLayout(tuning.slab_columns * 2, 16, rank=3),
    )
    slab = 0
    slot = 0
    phase = 0
    start, stop = _piece_range(schedule, tuning)
    for turn in range(start, stop, gl.num_programs(0)):
        tile, low, high = _piece(turn, schedule, tuning)
        total = gl.zeros([tuning.rows, tuning.columns], gl.float32, registers)
        for step in range(low, high):
            mbarrier.wait(filled.index(slot), phase)
            if tuning.gathers:
                # The gather's copies are ordinary writes, which the multiply may not see yet.
                hopper.fence_async_shared()
            a = _matrix(inputs.index(slot))
            b = _matrix(weights.index(slot)).permute((1, 0))
            pending = hopper.warpgroup_mma(a, b, total, is_async=True)
            # One multiply stays in flight, so only the slot before it is free to refill.
            total = hopper.warpgroup_mma_wait(1, deps=[pending])
            mbarrier.arrive(drained.index(_before(slot, tuning.stages)), pred=step > low)
            slot, phase = _advance(slot, phase, tuning.stages)
        total = hopper.warpgroup_mma_wait(0, deps=[total])
        mbarrier.arrive(drained.index(_before(slot, tuning.stages)))

        origin = _origin(tile, sizes, tuning)
        if not tuning.stream_k:
            slab = _store(total.to(inputs.dtype), y, slabs, slab, origin, rows, sizes, tuning)
        elif low > 0:
            _hand_over(total, tile, schedule)
        else:
            if high < schedule.steps.value:
                total = _collect(total, tile, schedule)
            slab = _store(total.to(inputs.dtype), y, slabs, slab, origin, rows, sizes, tuning)
    if tuning.store_vector == 8:
        tma.store_wait(0)


@gluon.jit
def _partial(like: gl.tensor, rank: gl.tensor, schedule: Schedule) -> gl.tensor:
    """Where a program's partial sums lie: in register order, so each warp moves whole lines."""
    row = gl.arange(0, like.shape[0], gl.SliceLayout(1, like.type.layout))[:, None]
    column = gl.arange(0, like.shape[1], gl.SliceLayout(0, like.type.layout))[None, :]
    first = schedule.partials + rank * like.numel + row * 8
    return first + (column // 8 * (like.shape[0] * 8) + column % 8)


@gluon.jit
def _hand_over(total: gl.tensor, tile: gl.tensor, schedule: Schedule) -> None:
    gl.store(_partial(total, _rank(), schedule), total)
    gl.thread_barrier()
    gl.atomic_add(schedule.arrivals + tile, 1, sem="release")


@gluon.jit
def _collect(total: gl.tensor, tile: gl.tensor, schedule: Schedule) -> gl.tensor:
    """The program with a tile's first steps adds the others' sums, always in the same order."""
    last, _ = divide((tile + 1) * schedule.steps.value - 1, schedule.share)
    helpers = last - _rank()
    # The swap that ends the wait also zeroes the counter for the next launch.
    while gl.atomic_cas(schedule.arrivals + tile, helpers, 0, sem="acquire") != helpers:
        pass
    for helper in range(_rank() + 1, last + 1):
        total += gl.load(_partial(total, helper, schedule), cache_modifier=".cg")
    return total


@gluon.jit
def _store(
    result: gl.tensor,
    y: gl.tensor,
    slabs: gl.shared_memory_descriptor,
    slab: gl.tensor,
    origin: gl.tuple,
    rows: gl.tensor,
    sizes: Sizes,
    tuning: Tuning,
) -> gl.tensor:
    """Halve the tile down to slabs, and send each through shared memory. Returns the next slab."""
    group, row, column = origin
    if result.shape[1] > tuning.slab_columns:
        half: gl.constexpr = result.shape[1] // 2
        left, right = gl.split(result.reshape([tuning.rows, 2, half]).permute((0, 2, 1)))
        slab = _store(left, y, slabs, slab, origin, rows, sizes, tuning)
        return _store(right, y, slabs, slab, (group, row, column + half), rows, sizes, tuning)
    else:
        buffer = slabs.index(slab)
        if tuning.store_vector == 8:
            tma.store_wait(tuning.slab_buffers - 1)
            _matrix(buffer).store(result)
            hopper.fence_async_shared()
            tma.async_copy_shared_to_global(y, origin, buffer)
        else:
            _matrix(buffer).store(result)
            _store_narrow(_matrix(buffer), y, origin, rows, sizes, tuning.store_vector)
        return gl.where(slab == tuning.slab_buffers - 1, 0, slab + 1)


@gluon.jit
def _store_narrow(
    slab: gl.shared_memory_descriptor,
    y: gl.tensor,
    origin: gl.tuple,
    rows: gl.tensor,
    sizes: Sizes,
    vector: gl.constexpr,
) -> None:
    """Rows that are not 16-byte aligned: regroup them so that a warp writes contiguous runs."""
    lanes: gl.constexpr = min(32, slab.shape[1] // vector)
    layout: gl.constexpr = gl.BlockedLayout(
        [1, vector], [32 // lanes, lanes], [gl.num_warps(), 1], [1, 0]
    )
    row = origin[1] + gl.arange(0, slab.shape[0], gl.SliceLayout(1, layout))[:, None]
    column = origin[2] + gl.arange(0, slab.shape[1], gl.SliceLayout(0, layout))[None, :]
    gl.store(
        y + (origin[0] * sizes.y_group_pitch + row * sizes.y_row_pitch) + column,
        slab.load(layout),
        mask=(row < rows) & (column < sizes.K),
    )


@gluon.jit
def wavelet_forward(
    x: gl.tensor,
    w: tma.tensor_descriptor,
    y: gl.tensor,
    geometry: Geometry,
    sizes: Sizes,
    schedule: Schedule,
    tuning: Tuning,
) -> None:
    """x and y are descriptors where the copy engine moves them, and pointers elsewhere."""
    stages: gl.constexpr = tuning.stages
    inputs = gl.allocate_shared_memory(w.dtype, [stages, 1, tuning.rows, tuning.depth], w.layout)
    weights = gl.allocate_shared_memory(
        w.dtype, [stages, 1, tuning.columns, tuning.depth], w.layout
    )
    filled = gl.allocate_shared_memory(gl.int64, [stages, 1], mbarrier.MBarrierLayout())
    drained = gl.allocate_shared_memory(gl.int64, [stages, 1], mbarrier.MBarrierLayout())
    for slot in gl.static_range(stages):
        # Each gathering thread arrives when its own copies have landed.
        mbarrier.init(filled.index(slot), count=1 + (32 * LOAD_WARPS if tuning.gathers else 0))
        mbarrier.init(drained.index(slot), count=1)
    ring = (inputs, weights, filled, drained)
    gl.warp_specialize(
        [
            (_math_waves, (y, ring, geometry.rows, sizes, schedule, tuning)),
            (_load_waves, (x, w, ring, geometry, sizes, schedule, tuning)),
        ],
        worker_num_warps=[LOAD_WARPS if tuning.gathers else 1],
        worker_num_regs=[tuning.load_registers],
    )
