"""The ring of stages in shared memory, and the barriers that pass a stage back and forth.

The producer acquires a stage and fills it. A consumer waits for it, multiplies, and releases it.
A cursor is a stage's number and the parity of the lap.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import async_copy, mbarrier

from ckprof.instances.core.arguments import ROW_BYTES, SharedOffset
from ckprof.instances.device.im2col import Divisor
from ckprof.instances.kernels.hopper import limits
from ckprof.instances.kernels.hopper.tuning import Stage, Tuning
from ckprof.instances.runtime.releases import barrier, reinterpret

GATHER_WARPS = gl.constexpr(limits.GATHER_WARPS)
# One buffer for both operands comes in units of this many rows, which divide every tile.
UNIT = gl.constexpr(8)


class Layout(NamedTuple):
    """Where the gathered operand's first stage and the `filled` barriers lie in shared memory.

    The ring uses `stages` of those that it has. Only a gather needs to know where the `plain` is.
    """

    gathered: SharedOffset
    filled: SharedOffset
    stages: Divisor
    plain: Any = gl.constexpr(0)


class Ring(NamedTuple):
    buffers: Any
    filled: gl.shared_memory_descriptor
    drained: gl.shared_memory_descriptor
    layout: Layout


@gluon.constexpr_function
def swizzled(run: int, bits: int, rank: int = 2, transposed: bool = False) -> gl.NVMMASharedLayout:
    """Shared memory in runs of that many elements, with the widest swizzle that they allow."""
    width = min(ROW_BYTES, run * bits // 8)
    return gl.NVMMASharedLayout(width if width >= 32 else 0, bits, rank, transposed)


@gluon.jit
def _buffer(
    dtype: gl.constexpr, count: gl.constexpr, rows: gl.constexpr, stage: Stage
) -> gl.shared_memory_descriptor:
    layout: gl.constexpr = swizzled(stage.width, dtype.primitive_bitwidth)
    return gl.allocate_shared_memory(dtype, [count, rows, stage.width], layout)


@gluon.jit
def allocate_ring(dtypes: gl.tuple, layout: Layout, tuning: Tuning) -> Ring:
    """Gluon's multiply needs a buffer for each operand. PTX finds both in one."""
    first: gl.constexpr = gl.bfloat16 if tuning.planes > 1 else dtypes[0]
    second: gl.constexpr = gl.bfloat16 if tuning.planes > 1 else dtypes[1]
    if tuning.mma.ptx == "":
        buffers: gl.tuple = (
            _buffer(first, tuning.stages, tuning.stage[0].rows, tuning.stage[0]),
            _buffer(second, tuning.stages, tuning.stage[1].rows, tuning.stage[1]),
        )
    else:
        units: gl.constexpr = tuning.stages * (tuning.rows + tuning.halo * tuning.columns) // UNIT
        buffers = (_buffer(first, units, UNIT, tuning.stage[0]),)
    filled = gl.allocate_shared_memory(gl.int64, [tuning.stages, 1], mbarrier.MBarrierLayout())
    drained = gl.allocate_shared_memory(gl.int64, [tuning.stages, 1], mbarrier.MBarrierLayout())
    # Never true. It shows the launch where these lie: see `releases.shared_offsets`.
    if gl.to_tensor(layout.filled) < 0:
        mbarrier.invalidate(filled.index(0))
        mbarrier.invalidate(_as_words(buffers[0].index(0)).index(0))
        if tuning.loader.gathers_plain:
            mbarrier.invalidate(_as_words(buffers[1].index(0)).index(0))
    # Each gathering thread arrives when its own copies have landed.
    arrivals: gl.constexpr = 1 + (32 * GATHER_WARPS if tuning.loader.threads else 0)
    for stage in gl.static_range(tuning.stages):
        mbarrier.init(filled.index(stage), count=arrivals)
        mbarrier.init(drained.index(stage), count=1)
    hopper.fence_async_shared()
    return Ring(buffers, filled, drained, layout)


@gluon.jit
def _as_words(buffer: gl.shared_memory_descriptor) -> gl.shared_memory_descriptor:
    words: gl.constexpr = buffer.numel * buffer.dtype.primitive_bitwidth // 64
    return reinterpret(buffer, gl.int64, [words, 1], mbarrier.MBarrierLayout())


@gluon.jit
def shared_base() -> gl.tensor:
    return gl.inline_asm_elementwise("mov.u32 $0, global_smem;", "=r", [], gl.int32, True, 1)


@gluon.jit
def advance(ring: Ring, cursor: gl.tuple) -> gl.tuple:
    stage, parity = cursor
    wraps = stage == ring.layout.stages.value - 1
    return gl.where(wraps, 0, stage + 1), gl.where(wraps, parity ^ 1, parity)


@gluon.jit
def acquire(ring: Ring, cursor: gl.tuple) -> None:
    # The flipped parity lets the first lap through: every stage starts out empty.
    mbarrier.wait(ring.drained.index(cursor[0]), cursor[1] ^ 1)


@gluon.jit
def commit(ring: Ring, cursor: gl.tuple, plain_bytes: gl.constexpr, tuning: Tuning) -> None:
    """The stage is filled once TMA has brought these bytes, and those of the gathered operand."""
    by_tma: gl.constexpr = 0 if tuning.loader.kind == "gather" else tuning.stage[0].bytes
    mbarrier.expect(ring.filled.index(cursor[0]), by_tma + plain_bytes)


@gluon.jit
def commit_copies(ring: Ring, cursor: gl.tuple, tuning: Tuning) -> None:
    """The stage also waits for all that this thread has asked of cp.async."""
    if tuning.loader.threads:
        async_copy.mbarrier_arrive(ring.filled.index(cursor[0]), increment_count=False)


@gluon.jit
def wait(ring: Ring, cursor: gl.tuple, tuning: Tuning) -> None:
    mbarrier.wait(ring.filled.index(cursor[0]), cursor[1])
    if tuning.loader.threads:
        # cp.async makes ordinary writes, which the multiply may not see yet.
        hopper.fence_async_shared()


@gluon.jit
def release_previous(ring: Ring, cursor: gl.tuple, held: gl.tensor) -> None:
    """Hand back the stage before the cursor's, if one is `held`, once every warp is done."""
    barrier()
    # Computed, not remembered: Triton does not carry `previous = stage` round a loop.
    previous = gl.where(cursor[0] == 0, ring.layout.stages.value - 1, cursor[0] - 1)
    mbarrier.arrive(ring.drained.index(previous), pred=held)
