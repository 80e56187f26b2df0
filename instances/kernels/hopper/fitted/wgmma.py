"""One step's multiplies in PTX, which offers any multiple of 8 columns.

An operand in shared memory is named by a descriptor: its address, two strides and its swizzle.
The swizzle is a function of the address alone, so an operand may start at any row.
"""

import itertools

from ckprof.instances.kernels.hopper.fitted.algorithm import SLAB, Fitted

_SWIZZLE_MODES = {128: 1, 64: 2}
# PTX's name of each type, and its bytes.
_KINDS = {"fp16": ("f16", 2), "bf16": ("bf16", 2), "tf32": ("tf32", 4)}


def multiply_ptx(fitted: Fitted, dtype: str, w_across: bool, chunk: int) -> str:
    """One step's multiplies. It returns when the step before has ended.

    Its operands are the accumulators, out and in, and then the stage's addresses / 16 for the rows
    and for the columns. Triton repeats each of those for every register of a chunk.
    """
    (rows, columns), (pixels, channels, depth) = fitted.product, fitted.tile
    kind, size = _KINDS[dtype]
    row_bytes, block_rows, terms = size * depth, 16 * fitted.warps, 32 // size
    sums = rows // block_rows * columns // 2
    high = _SWIZZLE_MODES[row_bytes] << 30 | 8 * row_bytes >> 4
    sides = (fitted.swap, not fitted.swap) if size == 2 else ()
    transposed = "".join(f", {int(w_across and of_w)}" for of_w in sides)

    def descriptor(name: str, address: int, of_w: bool, row: int, shift: int, term: int) -> str:
        across = of_w and w_across
        row += pixels + shift * channels if of_w else shift
        offset = row * row_bytes + term * (row_bytes if across else size)
        leading = SLAB * row_bytes >> 4 if across else 1
        low = leading << 16 | offset >> 4
        return f"add.u32 low, ${address}, {low}; mov.b64 {name}, {{low, {high}}};"

    lines = ["{.reg .b32 low; .reg .b64 a, b; .reg .pred adds; setp.eq.u32 adds, 0, 0;"]
    lines.append("wgmma.fence.sync.aligned;")
    for shift, term, block in itertools.product(
        range(fitted.halo), range(0, depth, terms), range(rows // block_rows)
    ):
        own = ", ".join(f"${block * columns // 2 + i}" for i in range(columns // 2))
        lines += [
            descriptor("a", 2 * sums, fitted.swap, block * block_rows, shift, term),
            descriptor("b", 2 * sums + chunk // 2, not fitted.swap, 0, shift, term),
            f"wgmma.mma_async.sync.aligned.m64n{columns}k{terms}.f32.{kind}.{kind}"
            f" {{{own}}}, a, b, adds, 1, 1{transposed};",
        ]
    return "\n".join([*lines, "wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 1;}"])
