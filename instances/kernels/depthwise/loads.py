"""Reading a strip's rows in few instructions, since each one displaces a multiply-add.

A loaded row is held as it lies in memory until `widened` makes it fp32. On NVIDIA it is held in
32-bit words and read by PTX. From `tl.load`, the compiler repacks 16-bit values, moves them
between registers, and so waits for a row long before it is needed.
"""

import triton
import triton.language as tl

from ckprof.instances.device.columns import zip_columns
from ckprof.instances.device.fusion import Fusion, load_operand
from ckprof.instances.device.prefetch import prefetch
from ckprof.instances.kernels.depthwise.strips import Plane, Strip, Tuning, is_inside

# The masks of this many columns are the bits of one register.
_MASK_BITS = tl.constexpr(24)


@triton.constexpr_function
def _load_ptx(words: int, bits: int, column: int) -> str:
    """Operands: the words, their address, and the masks. A masked load leaves the words alone."""
    kind = "u16" if bits == 16 else "b32" if words == 1 else f"v{words}.b32"
    targets = ", ".join(f"${i}" for i in range(words))
    return (
        f"{{.reg .pred p; .reg .b32 t; and.b32 t, ${words + 1}, {1 << column}; setp.ne.u32 p, t, 0;"
        f" @p ld.global.nc.L2::128B.{kind} {{{targets}}}, [${words}];}}"
    )


@triton.constexpr_function
def _load_constraints(words: int) -> str:
    return ",".join(["=r"] * words + ["l", "r", *map(str, range(words))])


@triton.jit
def _load_words(
    pointers: tl.tensor, masks: tl.tensor, column: tl.constexpr, over: tl.tuple, tuning: Tuning
) -> tl.tuple:
    bits: tl.constexpr = tuning.vector * pointers.dtype.element_ty.primitive_bitwidth
    return tl.inline_asm_elementwise(
        _load_ptx(tuning.words, bits, column),
        _load_constraints(tuning.words),
        (pointers, masks) + over,
        (tl.int32, tl.int32, tl.int32, tl.int32)[: tuning.words],
        False,
        1,
    )


@triton.jit
def _masks(column: tl.tensor, width: tl.tensor) -> tl.tensor:
    """A bit for each column from `column` on that is inside the image."""
    low = tl.minimum(tl.maximum(-column, 0), _MASK_BITS)
    high = tl.minimum(tl.maximum(width - column, low), _MASK_BITS)
    return (1 << high) - (1 << low)


@triton.jit
def _load_row(
    x: tl.tensor,
    row: tl.tensor,
    end: tl.tensor,
    span: tl.constexpr,
    over: tl.tuple,
    strip: Strip,
    plane: Plane,
    fusion: Fusion,
    tuning: Tuning,
) -> tl.tuple:
    exists = is_inside(row, end)
    start = strip.offset + row * plane.row_pitch
    loaded: tl.tuple = ()
    if tuning.words:
        pointers, zero = x + start, tl.zeros_like(start)
        for c in tl.static_range(span):
            if c % _MASK_BITS == 0:
                masks = tl.where(exists, _masks(strip.column + c, plane.width), 0)
            words = over[c] if len(over) else (zero, zero, zero, zero)[: tuning.words]
            loaded = loaded + (_load_words(pointers, masks, c % _MASK_BITS, words, tuning),)
            pointers += plane.column_pitch
    else:
        # With no width, one comparison masks a row of padding too.
        width = tl.where(exists, plane.width, 0)
        start += tl.arange(0, tuning.vector)[None, :]
        for c in tl.static_range(span):
            mask = is_inside(strip.column + c, width)
            loaded = loaded + (load_operand(x, 0, start + c * plane.column_pitch, mask, fusion, 0),)
    return loaded


@triton.jit
def load_rows(
    x: tl.tensor,
    first: tl.tensor,
    rows: tl.constexpr,
    end: tl.tensor,
    span: tl.constexpr,
    strip: Strip,
    plane: Plane,
    fusion: Fusion,
    tuning: Tuning,
    over: tl.tuple,
) -> tl.tuple:
    """`rows` rows from `first` on, each `span` wide. Padding, and all from `end` on, is zero.

    `over` is empty, or an earlier row of the strip, whose zeros then serve again for the first row.
    That row must be above `end`, or go unused.
    """
    loaded: tl.tuple = ()
    for r in tl.static_range(rows):
        held = over[r * span :]
        loaded = loaded + _load_row(x, first + r, end, span, held, strip, plane, fusion, tuning)
    return loaded


@triton.constexpr_function
def _widening_ptx(is_bf16: bool, half: int) -> str:
    if is_bf16:
        return ("shl.b32 $0, $1, 16;", "and.b32 $0, $1, 0xffff0000;")[half]
    return f"{{.reg .b16 h0, h1; mov.b32 {{h0, h1}}, $1; cvt.f32.f16 $0, h{half};}}"


@triton.jit
def _widen(words: tl.tuple, dtype: tl.constexpr, vector: tl.constexpr) -> tl.tensor:
    values: tl.tuple = ()
    for i in tl.static_range(vector):
        if dtype.is_fp32():
            value = words[i].to(tl.float32, bitcast=True)
        else:
            # As pure code it would sink below the next row's loads, which then need new registers.
            value = tl.inline_asm_elementwise(
                _widening_ptx(dtype.is_bf16(), i % 2), "=r,r", [words[i // 2]], tl.float32, False, 1
            )
        values = values + (value,)
    return zip_columns(values)


@triton.jit
def widened(x: tl.tensor, held: tl.tuple, tuning: Tuning) -> tl.tuple:
    wide: tl.tuple = ()
    for i in tl.static_range(len(held)):
        if tuning.words:
            wide = wide + (_widen(held[i], x.dtype.element_ty, tuning.vector),)
        else:
            wide = wide + (held[i].to(tl.float32),)
    return wide


@triton.jit
def prefetch_rows(
    x: tl.tensor,
    row: tl.tensor,
    rows: tl.constexpr,
    end: tl.tensor,
    own: Strip,
    plane: Plane,
    fusion: Fusion,
    tuning: Tuning,
) -> None:
    """What one turn newly covers. Threads that share a sector ask for different columns of it."""
    for r in tl.static_range(rows):
        width = tl.where(is_inside(row + r, end), plane.width, 0)
        for c in tl.static_range(0, tuning.patch * rows, tuning.sharers):
            offsets = own.offset + ((row + r) * plane.row_pitch + c * plane.column_pitch)
            prefetch(x + offsets, is_inside(own.column + c, width), 2, fusion)
