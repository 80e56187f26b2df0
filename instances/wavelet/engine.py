"""The copy engine's im2col mode, which Gluon lacks: one instruction gathers a tap of many pixels.

The instructions are PTX, which needs addresses that Gluon hides. So the ring is the largest buffer,
which Triton puts first, and the barriers lie at its end. The kernel's first parameter is the plain
operand's descriptor, and the im2col descriptor follows it as integers.
"""

import ctypes
import functools
from collections.abc import Sequence
from typing import Any

import torch
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ckprof.instances.calls import Word
from ckprof.instances.im2col import Geometry, divide
from ckprof.instances.wavelet.spans import Span
from ckprof.ops.layouts import TensorSpec

# A descriptor must be aligned to 64 bytes, and the first with its sizes and strides takes 168.
_ALIGNMENT, _FILLER_WORDS, WINDOWS_OFFSET = 64, 3, 192
_DESCRIPTOR_WORDS = 16
# The driver's enumerations, by bytes: unsigned types, swizzles, and fetches from memory.
_TYPES, _SWIZZLES, _FETCH_128 = {1: 0, 2: 1, 4: 2}, {32: 1, 64: 2, 128: 3}, 2


def windows_words(
    source: torch.Tensor, spec: TensorSpec, spans: Sequence[Span], box: tuple[int, int]
) -> tuple[Word, ...]:
    """The descriptor of a `box` of pixels x channels. Off the GPU, only the words' types matter."""
    room = ctypes.create_string_buffer(8 * _DESCRIPTOR_WORDS + _ALIGNMENT)
    aligned = -ctypes.addressof(room) % _ALIGNMENT
    words = (ctypes.c_int64 * _DESCRIPTOR_WORDS).from_buffer(room, aligned)
    if source.is_cuda:
        images, groups, channels = spec.shape[:3]
        size, pitches = source.itemsize, (*(span.pitch for span in spans), spec.strides[0])
        error = _driver().cuTensorMapEncodeIm2col(
            words,
            _TYPES[size],
            len(spans) + 2,
            ctypes.c_void_p(source.data_ptr()),
            _array(ctypes.c_uint64, groups * channels, *(span.input for span in spans), images),
            _array(ctypes.c_uint64, *(size * pitch for pitch in pitches)),
            _array(ctypes.c_int, *(-span.pad for span in spans)),
            _array(ctypes.c_int, *(span.overhang for span in spans)),
            *reversed(box),
            _array(ctypes.c_uint32, 1, *(span.stride for span in spans), 1),
            0,
            _SWIZZLES[size * box[1]],
            _FETCH_128,
            0,
        )
        if error:
            raise RuntimeError(f"the driver refused an im2col descriptor, with error {error}")
    return tuple(map(Word, (*[0] * _FILLER_WORDS, *words)))


@functools.cache
def _driver() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


def _array(kind: Any, *values: int) -> Any:
    return (kind * len(values))(*values)


@gluon.jit
def ring_address() -> gl.tensor:
    return gl.inline_asm_elementwise("mov.u32 $0, global_smem;", "=r", [], gl.int32, True, 1)


@gluon.constexpr_function
def _load_ptx(kernel: str, dimensions: int, offsets: int) -> str:
    at = ", ".join(f"${3 + i}" for i in range(dimensions))
    narrowed = "".join(f" cvt.u16.u32 o{i}, ${3 + dimensions + i};" for i in range(offsets))
    tap = ", {" + ", ".join(f"o{i}" for i in range(offsets)) + "}" if offsets else ""
    return (
        f"{{.reg .pred one; .reg .b64 map; .reg .b16 o<3>; elect.sync _|one, -1;{narrowed}"
        f" mov.u64 map, {kernel}_param_0; cvta.param.u64 map, map;"
        f" add.u64 map, map, {WINDOWS_OFFSET if offsets else 0};"
        f" @one cp.async.bulk.tensor.{dimensions}d.shared::cluster.global"
        f"{'.im2col' if offsets else ''}.mbarrier::complete_tx::bytes"
        f" [$1], [map, {{{at}}}], [$2]{tap}; mov.u32 $0, 0;}}"
    )


@gluon.jit
def _load(kernel: gl.constexpr, to: gl.tuple, at: gl.tuple, offsets: gl.tuple) -> None:
    operands = (ring_address() + to[0], ring_address() + to[1]) + at + offsets
    constraints: gl.constexpr = "=r" + ",r" * len(operands)
    ptx: gl.constexpr = _load_ptx(kernel, len(at), len(offsets))
    gl.inline_asm_elementwise(ptx, constraints, operands, gl.int32, False, 1)


@gluon.jit
def load_plain(kernel: gl.constexpr, to: gl.tuple, at: gl.tuple) -> None:
    """The box `at` a group, row and column. `to` is its place in the ring, and its barrier's."""
    _load(kernel, to, (at[2], at[1], at[0]), ())


@gluon.jit
def load_windows(
    kernel: gl.constexpr,
    to: gl.tuple,
    row: gl.tensor,
    channel: gl.tensor,
    positions: gl.tuple,
    geometry: Geometry,
) -> None:
    """One tap of the windows from `row` on. Padding, and what lies past the end, read as zeros."""
    at: gl.tuple = (channel,)
    offsets: gl.tuple = ()
    for a in gl.static_range(len(geometry.axes)):
        axis = geometry.axes[a]
        row, place = divide(row, axis.output)
        at = at + (place * axis.stride - axis.pad,)
        offsets = offsets + (positions[a] * axis.dilation,)
    _load(kernel, to, at + (row,), offsets)
