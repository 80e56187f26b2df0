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

from ckprof.instances.fusion import Fusion
from ckprof.instances.im2col import Divisor, Geometry, divide, taps, windows
from ckprof.instances.wavelet import algorithm
from ckprof.instances.wavelet.pieces import Schedule, collect, hand_over, piece, piece_range
from ckprof.instances.wavelet.stores import (
    Output,
    allocate_slabs,
    matrix,
    prefetch_extras,
    store_tile,
)

LOAD_WARPS = gl.constexpr(algorithm.LOAD_WARPS)
# Hopper adds fp8 products in about 14 bits, so their sum moves to fp32 after this many terms.
FP8_TERMS = gl.constexpr(512)


class Tuning(NamedTuple):
    """Compiled in. `vector` is the elements in 16 bytes of x."""

    rows: int
    columns: int
    depth: int
    vector: int
    stages: int
    gathers: bool
    load_registers: int


class Sizes(NamedTuple):
    tap_vectors: Divisor
    column_tiles: Divisor
    groups: Divisor


@gluon.jit
def _origin(tile: gl.tensor, sizes: Sizes, tuning: Tuning) -> gl.tuple:
    """Channels, then groups, vary fastest: neighbouring tiles find their input in L2."""
    tile, column_tile = divide(tile, sizes.column_tiles)
    row_tile, group = divide(tile, sizes.groups)
    return group, row_tile * tuning.rows, column_tile * tuning.columns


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
    lanes: gl.constexpr = tuning.depth // tuning.vector
    layout: gl.constexpr = gl.BlockedLayout(
        [1, tuning.vector], [32 // lanes, lanes], [LOAD_WARPS, 1], [1, 0]
    )
    copied_rows: gl.constexpr = tuning.columns + (0 if tuning.gathers else tuning.rows)
    slot = 0
    # The flipped phase lets the first lap through: every slot starts out empty.
    phase = 1
    start, stop = piece_range(schedule)
    for turn in range(start, stop, gl.num_programs(0)):
        tile, low, high = piece(turn, schedule)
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
            mbarrier.expect(done, copied_rows * lanes * 16)
            depth = step * tuning.depth
            tma.async_copy_global_to_shared(w, [group, column, depth], done, weights.index(slot))
            if tuning.gathers:
                tap, vector = divide(step * lanes + lane // tuning.vector, sizes.tap_vectors)
                offset, positions = taps(tap, geometry)
                async_copy.async_copy_global_to_shared(
                    matrix(inputs.index(slot)),
                    corners + (offset + vector * tuning.vector + lane % tuning.vector),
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
def _no_sums(inputs: gl.shared_memory_descriptor, tuning: Tuning) -> gl.tensor:
    # Triton has no int8 instruction of 256 columns.
    columns: gl.constexpr = min(tuning.columns, 128 if inputs.dtype.is_int() else 256)
    layout: gl.constexpr = gl.NVMMADistributedLayout(
        [3, 0], [gl.num_warps(), 1], [16, columns, 2 * tuning.vector]
    )
    dtype: gl.constexpr = gl.int32 if inputs.dtype.is_int() else gl.float32
    return gl.zeros([tuning.rows, tuning.columns], dtype, layout)


@gluon.jit
def _multiply(
    ring: gl.tuple, slot: gl.tensor, phase: gl.tensor, steps: gl.tensor, tuning: Tuning
) -> gl.tuple:
    """The sums of the ring's next `steps` slots, and the slot and phase that follow them."""
    inputs, weights, filled, drained = ring
    total = _no_sums(inputs, tuning)
    for step in range(steps):
        mbarrier.wait(filled.index(slot), phase)
        if tuning.gathers:
            # The gather's copies are ordinary writes, which the multiply may not see yet.
            hopper.fence_async_shared()
        a = matrix(inputs.index(slot))
        b = matrix(weights.index(slot)).permute((1, 0))
        pending = hopper.warpgroup_mma(a, b, total, is_async=True)
        # One multiply stays in flight, so only the slot before it is free to refill.
        total = hopper.warpgroup_mma_wait(1, deps=[pending])
        mbarrier.arrive(drained.index(_before(slot, tuning.stages)), pred=step > 0)
        slot, phase = _advance(slot, phase, tuning.stages)
    total = hopper.warpgroup_mma_wait(0, deps=[total])
    mbarrier.arrive(drained.index(_before(slot, tuning.stages)))
    return total, slot, phase


@gluon.jit
def _math_waves(
    y: gl.tensor,
    ring: gl.tuple,
    sizes: Sizes,
    schedule: Schedule,
    output: Output,
    fusion: Fusion,
    tuning: Tuning,
) -> None:
    slabs = allocate_slabs(y, tuning.rows, output)
    slab = 0
    slot = 0
    phase = 0
    start, stop = piece_range(schedule)
    for turn in range(start, stop, gl.num_programs(0)):
        tile, low, high = piece(turn, schedule)
        origin = _origin(tile, sizes, tuning)
        prefetch_extras(origin, output, fusion)
        if ring[0].dtype.is_fp8():
            total = _no_sums(ring[0], tuning)
            for first in range(low, high, FP8_TERMS // tuning.depth):
                steps = gl.minimum(high - first, FP8_TERMS // tuning.depth)
                part, slot, phase = _multiply(ring, slot, phase, steps, tuning)
                total += part
        else:
            total, slot, phase = _multiply(ring, slot, phase, high - low, tuning)

        if not schedule.stream_k:
            slab = store_tile(total, y, slabs, slab, origin, output, fusion)
        elif low > 0:
            hand_over(total, tile, schedule)
        else:
            if high < schedule.steps.value:
                total = collect(total, tile, schedule)
            slab = store_tile(total, y, slabs, slab, origin, output, fusion)
    if output.writes:
        tma.store_wait(0)


@gluon.jit
def wavelet_forward(
    x: gl.tensor,
    w: tma.tensor_descriptor,
    y: gl.tensor,
    geometry: Geometry,
    sizes: Sizes,
    schedule: Schedule,
    output: Output,
    fusion: Fusion,
    tuning: Tuning,
) -> None:
    """x and y are descriptors where the copy engine moves them, and pointers elsewhere."""
    stages: gl.constexpr = tuning.stages
    inputs = gl.allocate_shared_memory(
        fusion.compute[0], [stages, 1, tuning.rows, tuning.depth], w.layout
    )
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
            (_math_waves, (y, ring, sizes, schedule, output, fusion, tuning)),
            (_load_waves, (x, w, ring, geometry, sizes, schedule, tuning)),
        ],
        worker_num_warps=[LOAD_WARPS if tuning.gathers else 1],
        worker_num_regs=[tuning.load_registers],
    )
