"""The multiply of one stage: Gluon's, or PTX for the tiles that are not powers of two.

The accumulators are a tuple of tensors (see `Mma`). One multiply stays in flight.
"""

from typing import Any

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper

from ckprof.instances.kernels.hopper.ring import Ring, shared_base
from ckprof.instances.kernels.hopper.tuning import Tuning


@gluon.jit
def no_sums(ring: Ring, tuning: Tuning) -> gl.tuple:
    integers: gl.constexpr = ring.buffers[0].dtype.is_int()
    # Triton has no int8 instruction of 256 columns.
    columns: gl.constexpr = min(tuning.mma.chunk, 128 if integers else 256)
    layout: gl.constexpr = gl.NVMMADistributedLayout(
        [3, 0], [gl.num_warps(), 1], [16, columns, 2 * tuning.vector]
    )
    dtype: gl.constexpr = gl.int32 if integers else gl.float32
    sums: gl.tuple = ()
    for _ in gl.static_range(tuning.mma.blocks * tuning.mma.chunks):
        sums = sums + (gl.zeros([tuning.mma.rows, tuning.mma.chunk], dtype, layout),)
    return sums


@gluon.jit
def _warp_group() -> gl.tensor:
    """Through a shuffle, the assembler knows that a warp's threads agree on it."""
    ptx: gl.constexpr = (
        "{.reg .b32 t; mov.u32 t, %tid.x; shr.u32 t, t, 7; shfl.sync.idx.b32 $0, t, 0, 31, -1;}"
    )
    return gl.inline_asm_elementwise(ptx, "=r", [], gl.int32, False, 1)


@gluon.jit
def operands_of(ring: Ring, tuning: Tuning) -> gl.tuple:
    """For Gluon, the buffers. For PTX, the ring's address / 16, with and without the rows of the
    warp groups before this one."""
    if tuning.mma.ptx == "":
        return ring.buffers
    else:
        base = ((shared_base() + ring.layout.gathered) >> 4) & 0x3FFF
        above = _warp_group() * (64 * tuning.depth // tuning.vector) if gl.num_warps() > 4 else 0
        return base + above, base


@gluon.constexpr_function
def _constraints(sums: int, others: int) -> str:
    return ",".join(["=f"] * sums + [str(tied) for tied in range(sums)] + ["r"] * others)


@gluon.constexpr_function
def _floats(count: int) -> Any:
    return (gl.float32,) * count


@gluon.jit
def _on_sums(ptx: gl.constexpr, sums: gl.tuple, others: gl.tuple, tuning: Tuning) -> gl.tuple:
    pack: gl.constexpr = tuning.mma.chunk // 2
    constraints: gl.constexpr = _constraints(len(sums) * pack, len(others) * pack)
    return gl.inline_asm_elementwise(
        ptx, constraints, sums + others, _floats(len(sums)), False, pack
    )


@gluon.jit
def multiply(sums: gl.tuple, operands: gl.tuple, stage: gl.tensor, tuning: Tuning) -> gl.tuple:
    """It returns when the multiply before has ended."""
    if tuning.mma.ptx == "":
        gathered, plain = operands[0].index(stage), operands[1].index(stage)
        if tuning.direction == "fwd":
            a, b = gathered, plain.permute((1, 0))
        elif tuning.direction == "bwd_data":
            a, b = gathered, plain
        else:
            a, b = plain.permute((1, 0)), gathered
        pending = hopper.warpgroup_mma(a, b, sums[0], is_async=True)
        return (hopper.warpgroup_mma_wait(1, deps=[pending]),)
    else:
        offset = stage * (tuning.stage[0].pitch // 16)
        return _on_sums(tuning.mma.ptx, sums, (operands[0] + offset, operands[1] + offset), tuning)


@gluon.jit
def completed(sums: gl.tuple, tuning: Tuning) -> gl.tuple:
    if tuning.mma.ptx == "":
        return (hopper.warpgroup_mma_wait(0, deps=[sums[0]]),)
    else:
        return _on_sums("wgmma.wait_group.sync.aligned 0;", sums, (), tuning)
