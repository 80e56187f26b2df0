"""The multiply of one stage: Gluon's, or PTX for the tiles that are not powers of two.

The accumulators are a tuple of tensors (see `Mma`). One multiply stays in flight.
"""

from typing import Any

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper

from ckprof.instances.kernels.hopper.ring import Ring, shared_base, swizzled
from ckprof.instances.kernels.hopper.tuning import Tuning
from ckprof.instances.runtime.releases import barrier

_ROUND = gl.constexpr("cvt.rn.tf32.f32 $0, $1;")
# The assembler moves a bare conversion up among the running multiplies, and then serialises them.
_ROUND_IN_PLACE = gl.constexpr("cvt.rn.tf32.f32 $0, $1; and.b32 $0, $0, 0xffffe000;")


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
    """For Gluon, the buffers and any scratch. For PTX, the ring's address / 16, with and without
    the rows of the warp groups before this one."""
    if tuning.mma.scratch:
        layout: gl.constexpr = swizzled(tuning.depth, 32)
        scratch = gl.allocate_shared_memory(gl.float32, [2, tuning.mma.chunk, tuning.depth], layout)
        return ring.buffers + (scratch,)
    elif tuning.mma.ptx == "":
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
def side_of(
    operands: gl.tuple, stage: gl.tensor, right: gl.constexpr, tuning: Tuning
) -> gl.shared_memory_descriptor:
    """The left or the `right` operand of a stage, with the reduction as its second axis."""
    index: gl.constexpr = (right + (tuning.direction == "bwd_weight") + tuning.mma.swap) % 2
    if tuning.stage[index].across:
        return operands[index].index(stage).permute((1, 0))
    else:
        return operands[index].index(stage)


@gluon.jit
def _rounded(values: gl.tensor, ptx: gl.constexpr) -> gl.tensor:
    return gl.inline_asm_elementwise(ptx, "=r,f", [values], gl.float32, True, 1)


@gluon.constexpr_function
def _scratch_layout(rows: int, warps: int) -> gl.BlockedLayout:
    """A thread writes 16 bytes of a row, and neighbours take neighbouring rows: whichever way the
    source lies, neither access then has a bank conflict."""
    lanes = min(rows, 32)
    down = min(rows // lanes, warps)
    return gl.BlockedLayout([1, 4], [lanes, 32 // lanes], [down, warps // down], [0, 1])


@gluon.jit
def multiply(
    sums: gl.tuple, operands: gl.tuple, stage: gl.tensor, step: gl.tensor, tuning: Tuning
) -> gl.tuple:
    """It returns when the multiply before has ended."""
    if tuning.mma.ptx == "":
        total = sums[0]
        left, right = side_of(operands, stage, 0, tuning), side_of(operands, stage, 1, tuning)
        if tuning.mma.scratch:
            values = right.load(_scratch_layout(tuning.mma.chunk, gl.num_warps()))
            right = operands[2].index(step & 1)
            right.store(_rounded(values, _ROUND))
            hopper.fence_async_shared()
            barrier()
        if tuning.mma.registers:
            values = left.load(gl.DotOperandLayout(0, total.type.layout, 1))
            # The multiply before reads the registers that the rounding will write.
            total, values = hopper.warpgroup_mma_wait(0, deps=[total, values])
            left = _rounded(values, _ROUND_IN_PLACE)
        pending = hopper.warpgroup_mma(left, right.permute((1, 0)), total, is_async=True)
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
