"""The WAVELET kernel, for any direction (see `tiling`): some warps load, the others multiply."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

from ckprof.instances.fusion import Fusion
from ckprof.instances.im2col import Geometry
from ckprof.instances.overlap import release_next
from ckprof.instances.phases import phase_of
from ckprof.instances.wavelet.loads import (
    LOAD_WARPS,
    Sizes,
    Tuning,
    advance,
    before,
    load_waves,
    origin_of,
    ring_barriers,
)
from ckprof.instances.wavelet.pieces import Schedule, collect, hand_over, piece, piece_range
from ckprof.instances.wavelet.stores import (
    Output,
    allocate_slabs,
    matrix,
    prefetch_extras,
    store_tile,
    swizzled,
)

# Hopper adds fp8 products in about 14 bits, so their sum moves to fp32 after this many terms.
FP8_TERMS = gl.constexpr(512)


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
def _factors(
    gathered: gl.shared_memory_descriptor, plain: gl.shared_memory_descriptor, tuning: Tuning
) -> gl.tuple:
    if tuning.direction == "fwd":
        return gathered, plain.permute((1, 0))
    elif tuning.direction == "bwd_data":
        return gathered, plain
    else:
        return plain.permute((1, 0)), gathered


@gluon.jit
def _multiply(
    ring: gl.tuple, slot: gl.tensor, phase: gl.tensor, steps: gl.tensor, tuning: Tuning
) -> gl.tuple:
    """The sums of the ring's next `steps` slots, and the slot and phase that follow them."""
    gathered, plains, filled, drained = ring
    total = _no_sums(gathered, tuning)
    for step in range(steps):
        mbarrier.wait(filled.index(slot), phase)
        if tuning.gathers:
            # The gather's copies are ordinary writes, which the multiply may not see yet.
            hopper.fence_async_shared()
        a, b = _factors(matrix(gathered.index(slot)), matrix(plains.index(slot)), tuning)
        pending = hopper.warpgroup_mma(a, b, total, is_async=True)
        # One multiply stays in flight, so only the slot before it is free to refill.
        total = hopper.warpgroup_mma_wait(1, deps=[pending])
        mbarrier.arrive(drained.index(before(slot, tuning.stages)), pred=step > 0)
        slot, phase = advance(slot, phase, tuning.stages)
    total = hopper.warpgroup_mma_wait(0, deps=[total])
    # A phase that no tap reaches has taken no slot.
    took = steps > 0 if tuning.layered else True
    mbarrier.arrive(drained.index(before(slot, tuning.stages)), pred=took)
    return total, slot, phase


@gluon.jit
def _math_waves(
    y: gl.tensor,
    ring: gl.tuple,
    places: Geometry,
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
        layer, group, row, column = origin_of(tile, sizes, tuning)
        if output.scatters:
            own = phase_of(layer, places)
            scatter, high = own.scatter, own.taps * sizes.per_tap.value
        else:
            scatter, group = 0, group + layer * sizes.groups.value
        origin = (group, row, column)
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
            slab = store_tile(total, y, slabs, slab, origin, scatter, output, fusion)
        elif low > 0:
            hand_over(total, tile, schedule)
        else:
            if high < schedule.steps.value:
                total = collect(total, tile, schedule)
            slab = store_tile(total, y, slabs, slab, origin, scatter, output, fusion)
    if output.writes:
        tma.store_wait(0)


@gluon.jit
def wavelet(
    plain: tma.tensor_descriptor,
    source: gl.tensor,
    y: gl.tensor,
    places: Geometry,
    sizes: Sizes,
    schedule: Schedule,
    output: Output,
    fusion: Fusion,
    tuning: Tuning,
) -> None:
    """`source` and the result y are descriptors where the copy engine moves them, or pointers."""
    stages: gl.constexpr = tuning.stages
    across: gl.constexpr = tuning.direction == "bwd_weight"
    if across and tuning.layered:
        release_next()
    height: gl.constexpr = tuning.depth if across else tuning.rows
    width: gl.constexpr = tuning.columns if across else tuning.depth
    layout: gl.constexpr = swizzled(width, fusion.compute[0].primitive_bitwidth, rank=3)
    shape: gl.constexpr = [stages, 1, height, width]
    plain_shape: gl.constexpr = [stages, 1, plain.block_shape[1], plain.block_shape[2]]
    if tuning.im2col:
        # One buffer, in KiB: see `engine`.
        first: gl.constexpr = stages * height * width // tuning.vector // 64
        last: gl.constexpr = first + stages * plain.block_type.nbytes // 1024
        whole = gl.allocate_shared_memory(gl.int8, [last + 1, 8, 128], gl.NVMMASharedLayout(128, 8))
        gathered = whole.index(0)._reinterpret(fusion.compute[0], shape, layout)
        plains = whole.index(first)._reinterpret(plain.dtype, plain_shape, plain.layout)
        room: gl.tuple = (whole.index(last),)
    else:
        gathered = gl.allocate_shared_memory(fusion.compute[0], shape, layout)
        plains = gl.allocate_shared_memory(plain.dtype, plain_shape, plain.layout)
        room = ()
    ring = (gathered, plains) + ring_barriers(stages, tuning.gathers, room)
    gl.warp_specialize(
        [
            (_math_waves, (y, ring, places, sizes, schedule, output, fusion, tuning)),
            (load_waves, ((source, plain), ring, places, sizes, schedule, tuning)),
        ],
        worker_num_warps=[LOAD_WARPS if tuning.gathers else 1],
        worker_num_regs=[tuning.load_registers],
    )
