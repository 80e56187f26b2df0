"""The kernel of fitted WAVELET: load waves, and one or two teams of math waves."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

from ckprof.instances.fitted.loads import UNIT, Sizes, load_waves, origin_of
from ckprof.instances.fitted.ptx import Tuning, completed, multiply, warp_group
from ckprof.instances.fitted.stores import Output, store_tile
from ckprof.instances.fusion import Fusion
from ckprof.instances.im2col import Geometry, divide
from ckprof.instances.wavelet.engine import ring_address
from ckprof.instances.wavelet.loads import LOAD_WARPS, advance, before, ring_barriers
from ckprof.instances.wavelet.stores import prefetch_extras, swizzled


@gluon.jit
def _no_sums(tuning: Tuning) -> gl.tuple:
    layout: gl.constexpr = gl.NVMMADistributedLayout(
        [3, 0], [gl.num_warps(), 1], [16, tuning.chunk, 16]
    )
    sums: gl.tuple = ()
    for _ in gl.static_range(tuning.blocks * tuning.chunks):
        sums = sums + (gl.zeros([16 * gl.num_warps(), tuning.chunk], gl.float32, layout),)
    return sums


@gluon.jit
def _math_waves(
    team: gl.constexpr,
    y: gl.tensor,
    ring: gl.tuple,
    turns: gl.shared_memory_descriptor,
    sizes: Sizes,
    output: Output,
    fusion: Fusion,
    tuning: Tuning,
) -> None:
    """A team multiplies only in its turn, so the ring's slots are taken in order."""
    _, filled, drained = ring
    row_pitch: gl.constexpr = tuning.depth * 2 // 16
    base = (ring_address() >> 4) & 0x3FFF
    own_rows = warp_group() * (64 * row_pitch) if gl.num_warps() > 4 else 0
    programs = gl.num_programs(0)
    own_tiles = gl.cdiv(sizes.tiles - gl.program_id(0), programs)
    for turn in range(team, own_tiles, tuning.teams):
        origin = origin_of(gl.program_id(0) + turn * programs, sizes, tuning)
        prefetch_extras(origin, output, fusion)
        lap, slot = divide(turn * sizes.steps, sizes.slots)
        phase = lap & 1
        sums = _no_sums(tuning)
        if tuning.teams > 1:
            mbarrier.wait(turns.index(team), ((turn >> 1) & 1) ^ (1 - team))
        for step in range(sizes.steps):
            mbarrier.wait(filled.index(slot), phase)
            if tuning.gathers:
                # The gather's copies are ordinary writes, which the multiply may not see yet.
                hopper.fence_async_shared()
            sums = multiply(sums, base + slot * (tuning.stage_rows * row_pitch), own_rows, tuning)
            gl.thread_barrier()
            mbarrier.arrive(drained.index(before(slot, sizes.slots.value)), pred=step > 0)
            slot, phase = advance(slot, phase, sizes.slots.value)
        if tuning.teams > 1:
            mbarrier.arrive(turns.index(1 - team))
        sums = completed(sums, tuning)
        gl.thread_barrier()
        mbarrier.arrive(drained.index(before(slot, sizes.slots.value)))
        store_tile(sums, y, origin, output, fusion, tuning)


@gluon.jit
def wavelet_fitted(
    w: tma.tensor_descriptor,
    source: gl.tensor,
    y: gl.tensor,
    geometry: Geometry,
    sizes: Sizes,
    output: Output,
    fusion: Fusion,
    tuning: Tuning,
) -> None:
    """`source` is x, or y of a data gradient, and here y is the result of either."""
    units: gl.constexpr = tuning.stages * tuning.stage_rows // UNIT + tuning.im2col
    layout: gl.constexpr = swizzled(tuning.depth, 16, rank=2)
    slots = gl.allocate_shared_memory(w.dtype, [units, UNIT, tuning.depth], layout)
    room = (slots.index(units - 1),) if tuning.im2col else ()
    ring = (slots,) + ring_barriers(tuning.stages, tuning.gathers, room)
    turns = gl.allocate_shared_memory(gl.int64, [2, 1], mbarrier.MBarrierLayout())
    load_warps: gl.constexpr = LOAD_WARPS if tuning.gathers else 1
    if tuning.teams == 1:
        gl.warp_specialize(
            [
                (_math_waves, (0, y, ring, turns, sizes, output, fusion, tuning)),
                (load_waves, (source, w, ring, geometry, sizes, tuning)),
            ],
            worker_num_warps=[load_warps],
            worker_num_regs=[tuning.load_registers],
        )
    else:
        for team in gl.static_range(2):
            mbarrier.init(turns.index(team), count=1)
        gl.warp_specialize(
            [
                (_math_waves, (0, y, ring, turns, sizes, output, fusion, tuning)),
                (_math_waves, (1, y, ring, turns, sizes, output, fusion, tuning)),
                (load_waves, (source, w, ring, geometry, sizes, tuning)),
            ],
            worker_num_warps=[4, load_warps],
            worker_num_regs=[tuning.math_registers, tuning.load_registers],
        )
