"""The Hopper kernel, for any direction: a producer fills the ring, and consumers multiply."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

from ckprof.instances.device.fusion import Fusion
from ckprof.instances.device.im2col import divide
from ckprof.instances.device.mending import is_suspect
from ckprof.instances.device.overlap import release_next
from ckprof.instances.device.phases import Phases, phase_of
from ckprof.instances.kernels.hopper.epilogue import (
    Origin,
    Output,
    allocate_slabs,
    mend_tile,
    prefetch_extras,
    store_tile,
    witness_of,
)
from ckprof.instances.kernels.hopper.mma import completed, multiply, no_sums, operands_of
from ckprof.instances.kernels.hopper.planes import multiply_planes
from ckprof.instances.kernels.hopper.producer import Reduction, produce
from ckprof.instances.kernels.hopper.ring import (
    GATHER_WARPS,
    Layout,
    Ring,
    advance,
    allocate_ring,
    release_previous,
    wait,
)
from ckprof.instances.kernels.hopper.scheduler import (
    Schedule,
    Work,
    collect,
    hand_over,
    turn_range,
    work_of,
)
from ckprof.instances.kernels.hopper.tuning import Tuning
from ckprof.instances.runtime.releases import barrier

# Hopper adds fp8 products in about 14 bits, so their sum moves to fp32 after this many terms.
_FP8_TERMS = gl.constexpr(512)


@gluon.jit
def _mainloop(
    ring: Ring,
    operands: gl.tuple,
    cursor: gl.tuple,
    steps: gl.tensor,
    next_team: gl.shared_memory_descriptor,
    tuning: Tuning,
) -> gl.tuple:
    """The sums of the ring's next `steps` stages, and the cursor that follows them."""
    sums = no_sums(ring, tuning)
    for step in range(steps):
        wait(ring, cursor, tuning)
        sums = multiply(sums, operands, cursor[0], step, tuning)
        release_previous(ring, cursor, step > 0)
        cursor = advance(ring, cursor)
    if tuning.teams > 1:
        mbarrier.arrive(next_team)
    sums = completed(sums, tuning)
    # A phase that no tap reaches has taken no stage.
    release_previous(ring, cursor, steps > 0 if tuning.layered else True)
    return sums, cursor


@gluon.jit
def _origin(work: Work, schedule: Schedule, phases: Phases, tuning: Tuning) -> Origin:
    """The weight gradient's parts are like further groups."""
    if not tuning.epilogue.scatters:
        return Origin(work.group + work.layer * schedule.groups.value, work.row, work.column, 0)
    else:
        return Origin(work.group, work.row, work.column, phase_of(work.layer, phases).scatter)


@gluon.jit
def _consume(
    team: gl.constexpr,
    y: gl.tensor,
    ring: Ring,
    turns: gl.shared_memory_descriptor,
    phases: Phases,
    schedule: Schedule,
    output: Output,
    fusion: Fusion,
    tuning: Tuning,
) -> None:
    """A team multiplies only in its turn, so the ring's stages are taken in order."""
    operands, zero = operands_of(ring, tuning), gl.to_tensor(0)
    slabs, cursor, number = (allocate_slabs(y, tuning), zero), (zero, zero), zero + team
    witness = witness_of(no_sums(ring, tuning), tuning)
    start, stop = turn_range(schedule)
    start, stride = start + team * gl.num_programs(0), tuning.teams * gl.num_programs(0)
    for turn in range(start, stop, stride):
        work = work_of(turn, schedule, phases, tuning)
        origin = _origin(work, schedule, phases, tuning)
        prefetch_extras(origin, output, fusion, tuning)
        if tuning.teams > 1:
            lap, stage = divide(number * schedule.steps.value, ring.layout.stages)
            mbarrier.wait(turns.index(team), ((number >> 1) & 1) ^ (1 - team))
            cursor, number = (stage, lap & 1), number + tuning.teams
        if tuning.planes > 1:
            sums, cursor = multiply_planes(ring, cursor, work.high - work.low, tuning)
        elif ring.buffers[0].dtype.is_fp8():
            sums = no_sums(ring, tuning)
            for first in range(work.low, work.high, _FP8_TERMS // tuning.depth):
                steps = gl.minimum(work.high - first, _FP8_TERMS // tuning.depth)
                part, cursor = _mainloop(ring, operands, cursor, steps, 0, tuning)
                sums = (sums[0] + part[0],)
        else:
            next_team = turns.index(1 - team)
            sums, cursor = _mainloop(
                ring, operands, cursor, work.high - work.low, next_team, tuning
            )
        if output.definition is not None:
            witness += witness_of(sums, tuning)
        if schedule.cuts is None:
            slabs = store_tile(sums, y, slabs, origin, output, fusion, tuning)
        elif work.low > 0:
            hand_over(sums[0], work, schedule)
        else:
            sums = (collect(sums[0], work, schedule),)
            if output.definition is not None:
                witness += witness_of(sums, tuning)
            slabs = store_tile(sums, y, slabs, origin, output, fusion, tuning)
    if tuning.epilogue.tma_buffers:
        tma.store_wait(0)
    if output.definition is not None and is_suspect(witness):
        barrier()
        for turn in range(start, stop, stride):
            own = work_of(turn, schedule, phases, tuning)
            if own.low == 0:
                mend_tile(_origin(own, schedule, phases, tuning), output, fusion, tuning)


@gluon.jit
def hopper_convolution(
    gathered: gl.tensor,
    plain: tma.tensor_descriptor,
    y: gl.tensor,
    layout: Layout,
    reduction: Reduction,
    schedule: Schedule,
    output: Output,
    fusion: Fusion,
    tuning: Tuning,
) -> None:
    """`gathered` and the result y are descriptors where TMA moves them, and otherwise pointers."""
    if tuning.direction == "bwd_weight" and tuning.layered:
        release_next()
    ring = allocate_ring(fusion.compute, layout, tuning)
    turns = gl.allocate_shared_memory(gl.int64, [2, 1], mbarrier.MBarrierLayout())
    producer_warps: gl.constexpr = GATHER_WARPS if tuning.loader.threads else 1
    if tuning.teams == 1:
        gl.warp_specialize(
            [
                (_consume, (0, y, ring, turns, reduction.phases, schedule, output, fusion, tuning)),
                (produce, ((gathered, plain), ring, reduction, schedule, tuning)),
            ],
            worker_num_warps=[producer_warps],
            worker_num_regs=[tuning.loader.registers],
        )
    else:
        for team in gl.static_range(2):
            mbarrier.init(turns.index(team), count=1)
        gl.warp_specialize(
            [
                (_consume, (0, y, ring, turns, reduction.phases, schedule, output, fusion, tuning)),
                (_consume, (1, y, ring, turns, reduction.phases, schedule, output, fusion, tuning)),
                (produce, ((gathered, plain), ring, reduction, schedule, tuning)),
            ],
            worker_num_warps=[4, producer_warps],
            worker_num_regs=[tuning.consumer_registers, tuning.loader.registers],
        )
