"""The instructions that fill the ring: TMA's tiled and im2col loads, and cp.async.

The last two are PTX: Gluon offers them only for tiles in powers of two, and im2col only from
Triton 3.8 on.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import tma

from ckprof.instances.device.im2col import Geometry, divide
from ckprof.instances.kernels.hopper.ring import GATHER_WARPS, UNIT, Ring, shared_base
from ckprof.instances.kernels.hopper.tuning import Tuning
from ckprof.instances.runtime.releases import reinterpret, tma_load

GATHERED, PLAIN = gl.constexpr(0), gl.constexpr(1)
# The vectors of 16 bytes in a row of one block of a stage.
BLOCK_VECTORS = gl.constexpr(8)


@gluon.jit
def load_matrix(
    matrix: tma.tensor_descriptor,
    at: gl.tuple,
    ring: Ring,
    stage: gl.tensor,
    operand: gl.constexpr,
    shift: gl.constexpr,
    tuning: Tuning,
) -> None:
    """An `operand`'s part of a stage, or that of one `shift` of a halo, from `at` on."""
    filled = ring.filled.index(stage)
    if tuning.mma.ptx == "":
        room = ring.buffers[operand].index(stage)
        tma_load(
            matrix, at, filled, reinterpret(room, room.dtype, matrix.block_shape, matrix.layout)
        )
    else:
        # Triton takes each box for one unit of the buffer, but the descriptor knows its true rows.
        top: gl.constexpr = operand * (tuning.rows + shift * tuning.columns)
        first = stage * ((tuning.rows + tuning.halo * tuning.columns) // UNIT) + top // UNIT
        for column in gl.static_range(0, tuning.stage[operand].width, tuning.depth):
            room = ring.buffers[0].index(first + column // UNIT)
            room = reinterpret(room, room.dtype, matrix.block_shape, matrix.layout)
            tma_load(matrix, (at[0], at[1], at[2] + column), filled, room)


@gluon.jit
def _address(ring: Ring, stage: gl.tensor, operand: gl.constexpr, tuning: Tuning) -> gl.tensor:
    first = ring.layout.gathered if operand == GATHERED else ring.layout.plain
    return shared_base() + first + stage * tuning.stage[operand].pitch


@gluon.constexpr_function
def _im2col_ptx(rank: int, threads: bool) -> str:
    """Operands: the addresses in the ring and of the barrier, the coordinates and the offsets.

    The descriptor is the kernel's first parameter. Of several warps' `threads`, one issues it.
    """
    at = ", ".join(f"${3 + i}" for i in range(rank + 2))
    narrowed = "".join(f" cvt.u16.u32 o{i}, ${5 + rank + i};" for i in range(rank))
    tap = ", ".join(f"o{i}" for i in range(rank))
    first = ".reg .b32 t; mov.u32 t, %tid.x; and.b32 t, t, 96; setp.eq.and.u32 one, t, 0, one;"
    return (
        "{.reg .pred one; .reg .b64 map; .reg .b16 o<3>; elect.sync _|one, -1;"
        f"{first if threads else ''}{narrowed}"
        " mov.u64 map, hopper_convolution_param_0; cvta.param.u64 map, map;"
        f" @one cp.async.bulk.tensor.{rank + 2}d.shared::cluster.global.im2col"
        f".mbarrier::complete_tx::bytes [$1], [map, {{{at}}}], [$2], {{{tap}}}; mov.u32 $0, 0;}}"
    )


@gluon.jit
def load_windows(
    at: gl.tuple,
    ring: Ring,
    stage: gl.tensor,
    block: gl.constexpr,
    geometry: Geometry,
    tuning: Tuning,
) -> None:
    """A `block` of a stage: one tap of the windows. `at` is their first row, a channel and the
    tap's positions. Padding, and what lies past the end, read as zeros."""
    row, channel, positions = at
    start = _address(ring, stage, GATHERED, tuning)
    start += block * 16 * BLOCK_VECTORS * tuning.stage[GATHERED].rows
    operands: gl.tuple = (start, shared_base() + ring.layout.filled + 8 * stage, channel)
    offsets: gl.tuple = ()
    for a in gl.static_range(len(geometry.axes)):
        axis = geometry.axes[a]
        row, place = divide(row, axis.output)
        operands = operands + (place * axis.stride - axis.pad,)
        offsets = offsets + (positions[a] * axis.dilation,)
    operands = operands + (row,) + offsets
    constraints: gl.constexpr = "=r" + ",r" * len(operands)
    ptx: gl.constexpr = _im2col_ptx(len(offsets), tuning.loader.threads)
    gl.inline_asm_elementwise(ptx, constraints, operands, gl.int32, False, 1)


@gluon.constexpr_function
def gather_layout(lanes: int) -> gl.BlockedLayout:
    """For a tensor of rows x copies, of which `lanes` threads share a row."""
    return gl.BlockedLayout([1, 1], [32 // lanes, lanes], [GATHER_WARPS.value, 1], [1, 0])


@gluon.constexpr_function
def _copy_ptx(size: int) -> str:
    """Only whole vectors can bypass the L1 cache."""
    return (
        "{.reg .pred zeros, wanted; setp.ne.u32 zeros, $3, 0; setp.ne.u32 wanted, $4, 0; @wanted"
        f" cp.async.{'cg' if size == 16 else 'ca'}.shared.global [$1], [$2], {size}, zeros;"
        " mov.u32 $0, 0;}"
    )


@gluon.jit
def gather(
    pointers: gl.tensor,
    padding: gl.tensor,
    ring: Ring,
    stage: gl.tensor,
    operand: gl.constexpr,
    tuning: Tuning,
) -> None:
    """Copy rows x copies into an `operand`'s part of a stage: zeros where `padding` is not 0."""
    size: gl.constexpr = tuning.stage[operand].width // tuning.vector * 16 // pointers.shape[1]
    lanes: gl.constexpr = min(tuning.stage[operand].width // tuning.vector, BLOCK_VECTORS)
    layout: gl.constexpr = pointers.type.layout
    row = gl.arange(0, pointers.shape[0], gl.SliceLayout(1, layout))[:, None]
    byte = gl.arange(0, pointers.shape[1], gl.SliceLayout(0, layout))[None, :] * size
    # A thread's copies are constants apart, which keeps their addresses out of its registers.
    period: gl.constexpr = max(8, GATHER_WARPS * layout.threads_per_warp[0])
    own_row, own_byte = row % period, byte % (16 * lanes)
    swizzled = own_row * (16 * lanes) + (own_byte ^ (own_row * lanes // 8 % lanes * 16))
    apart = (byte // (16 * lanes) * tuning.stage[operand].rows + (row - own_row)) * (16 * lanes)
    wanted = (row < tuning.stage[operand].rows).to(gl.int32)
    operands = [
        _address(ring, stage, operand, tuning) + swizzled + apart,
        pointers,
        padding,
        wanted,
    ]
    gl.inline_asm_elementwise(_copy_ptx(size), "=r,r,l,r,r", operands, gl.int32, False, 1)
