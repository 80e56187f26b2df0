"""The instructions that Gluon offers only for powers of two, written out in PTX.

An operand in shared memory is named by a descriptor: its address, two strides and its swizzle.
The swizzle is a function of the address alone, so an operand may start at any row.
"""

import itertools
from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ckprof.instances.fitted import algorithm

_SWIZZLE_MODES = {128: 1, 64: 2}


class Tuning(NamedTuple):
    """Compiled in. A team's sums are `blocks` x `chunks` tensors, each `chunk` columns wide."""

    pixels: int
    channels: int
    depth: int
    stages: int
    stage_rows: int
    halo: int
    gathers: bool
    im2col: bool
    copy_bytes: int
    row_lanes: int
    swap: bool
    teams: int
    backward: bool
    blocks: int
    chunks: int
    chunk: int
    load_registers: int
    math_registers: int
    copy: str
    multiply: str


def copy_ptx(fitted: algorithm.Fitted) -> str:
    """Only whole vectors can bypass the L1 cache."""
    level = "ca" if fitted.narrow else "cg"
    return (
        "{.reg .pred zeros, wanted; setp.ne.u32 zeros, $3, 0; setp.ne.u32 wanted, $4, 0; @wanted"
        f" cp.async.{level}.shared.global [$1], [$2], {fitted.copy_bytes}, zeros; mov.u32 $0, 0;}}"
    )


def multiply_ptx(fitted: algorithm.Fitted, dtype: str, backward: bool, chunk: int) -> str:
    """One step's multiplies. It returns when the step before has ended.

    Its operands are the sums, out and in, and then the addresses / 16 of the slot for the rows and
    for the columns. Triton repeats each of those for every register of a chunk.
    """
    (rows, columns), (pixels, channels, depth) = fitted.product, fitted.tile
    row_bytes, block_rows = 2 * depth, 16 * fitted.warps
    sums = rows // block_rows * columns // 2
    high = _SWIZZLE_MODES[row_bytes] << 30 | 8 * row_bytes >> 4
    kind = "bf16" if dtype == "bf16" else "f16"
    transposed = (int(backward and fitted.swap), int(backward and not fitted.swap))

    def descriptor(name: str, address: int, of_w: bool, row: int, shift: int, term: int) -> str:
        across = of_w and backward
        row += pixels + shift * channels if of_w else shift
        offset = row * row_bytes + term * (row_bytes if across else 2)
        leading = algorithm.SLAB * row_bytes >> 4 if across else 1
        low = leading << 16 | offset >> 4
        return f"add.u32 low, ${address}, {low}; mov.b64 {name}, {{low, {high}}};"

    lines = ["{.reg .b32 low; .reg .b64 a, b; .reg .pred adds; setp.eq.u32 adds, 0, 0;"]
    lines.append("wgmma.fence.sync.aligned;")
    for shift, term, block in itertools.product(
        range(fitted.halo), range(0, depth, 16), range(rows // block_rows)
    ):
        own = ", ".join(f"${block * columns // 2 + i}" for i in range(columns // 2))
        lines += [
            descriptor("a", 2 * sums, fitted.swap, block * block_rows, shift, term),
            descriptor("b", 2 * sums + chunk // 2, not fitted.swap, 0, shift, term),
            f"wgmma.mma_async.sync.aligned.m64n{columns}k16.f32.{kind}.{kind}"
            f" {{{own}}}, a, b, adds, 1, 1, {transposed[0]}, {transposed[1]};",
        ]
    return "\n".join([*lines, "wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 1;}"])


@gluon.constexpr_function
def _constraints(sums: int, others: int) -> str:
    return ",".join(["=f"] * sums + [str(tied) for tied in range(sums)] + ["r"] * others)


@gluon.constexpr_function
def _floats(count: int) -> Any:
    return (gl.float32,) * count


@gluon.jit
def _on_sums(ptx: gl.constexpr, sums: gl.tuple, others: gl.tuple, tuning: Tuning) -> gl.tuple:
    pack: gl.constexpr = tuning.chunk // 2
    constraints: gl.constexpr = _constraints(len(sums) * pack, len(others) * pack)
    return gl.inline_asm_elementwise(
        ptx, constraints, sums + others, _floats(len(sums)), False, pack
    )


@gluon.jit
def multiply(sums: gl.tuple, slot: gl.tensor, own_rows: gl.tensor, tuning: Tuning) -> gl.tuple:
    """`slot` is an address, and `own_rows` how far down this warp group's rows start, both / 16."""
    return _on_sums(tuning.multiply, sums, (slot + own_rows, slot), tuning)


@gluon.jit
def completed(sums: gl.tuple, tuning: Tuning) -> gl.tuple:
    return _on_sums("wgmma.wait_group.sync.aligned 0;", sums, (), tuning)


@gluon.jit
def warp_group() -> gl.tensor:
    """Through a shuffle, the assembler knows that a warp's threads agree on it."""
    ptx: gl.constexpr = (
        "{.reg .b32 t; mov.u32 t, %tid.x; shr.u32 t, t, 7; shfl.sync.idx.b32 $0, t, 0, 31, -1;}"
    )
    return gl.inline_asm_elementwise(ptx, "=r", [], gl.int32, False, 1)


@gluon.jit
def copy(
    addresses: gl.tensor, pointers: gl.tensor, padding: gl.tensor, wanted: gl.tensor, tuning: Tuning
) -> None:
    """To each `wanted` address in shared memory: zeros where `padding` has a bit set."""
    arguments = [addresses, pointers, padding, wanted.to(gl.int32)]
    gl.inline_asm_elementwise(tuning.copy, "=r,r,l,r,r", arguments, gl.int32, False, 1)
