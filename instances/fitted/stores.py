"""How a team's sums leave: in slabs, regrouped so that a warp writes runs of channels."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ckprof.instances.fitted import algorithm
from ckprof.instances.fitted.ptx import Tuning
from ckprof.instances.fusion import Fusion, Place, finish
from ckprof.instances.im2col import Divisor, divide
from ckprof.instances.pixels import Pixels, place_of


class Output(NamedTuple):
    """With a halo, a line has `line_rows`, of which `line_outputs` are pixels `inner` apart."""

    pixels: Pixels
    line_rows: Divisor
    line_outputs: int
    inner: Divisor
    vector: int


@gluon.constexpr_function
def _slab_chunks(first: int, chunks: int, chunk: int) -> int:
    """How many chunks the slab that starts at `first` has: a power of two, or 0 if none starts."""
    start = 0
    while start < first:
        start += min(algorithm.SLAB // chunk, 1 << (chunks - start).bit_length() - 1)
    return min(algorithm.SLAB // chunk, 1 << (chunks - start).bit_length() - 1) * (start == first)


@gluon.constexpr_function
def _runs_layout(channels: int, vector: int, warps: int) -> gl.BlockedLayout:
    lanes = min(32, channels // vector)
    return gl.BlockedLayout([1, vector], [32 // lanes, lanes], [warps, 1], [1, 0])


@gluon.jit
def _joined(sums: gl.tuple, first: gl.constexpr, count: gl.constexpr) -> gl.tensor:
    """Neighbouring chunks side by side. No value leaves its register."""
    if count == 1:
        return sums[first]
    else:
        left = _joined(sums, first, count // 2)
        pair = gl.join(left, _joined(sums, first + count // 2, count // 2))
        both = pair.permute((0, 2, 1)).reshape([left.shape[0], 2 * left.shape[1]])
        return gl.convert_layout(both, sums[first].type.layout, assert_trivial=True)


@gluon.jit
def _place(
    origin: gl.tuple, corner: gl.tuple, like: gl.tensor, output: Output, tuning: Tuning
) -> Place:
    """`corner` is the slab's place in the tile."""
    layout: gl.constexpr = like.type.layout
    group, row, column = origin
    down = corner[0] + gl.arange(0, like.shape[0], gl.SliceLayout(1, layout))[:, None]
    columns = column + corner[1] + gl.arange(0, like.shape[1], gl.SliceLayout(0, layout))[None, :]
    pixel = row + down
    if tuning.halo > 1:
        line, position = divide(pixel, output.line_rows)
        outer, inner = divide(line, output.inner)
        pixel = (outer * output.line_outputs + position) * output.inner.value + inner
        whole = (position < output.line_outputs) & (down <= tuning.pixels - tuning.halo)
        pixel = gl.where(whole, pixel, output.pixels.rows)
    return place_of(pixel, group, columns, columns < output.pixels.channels, output.pixels)


@gluon.jit
def _store_slab(
    slab: gl.tensor,
    y: gl.tensor,
    origin: gl.tuple,
    corner: gl.tuple,
    output: Output,
    fusion: Fusion,
    tuning: Tuning,
) -> None:
    result = finish(slab, fusion, _place(origin, corner, slab, output, tuning), y.dtype.element_ty)
    layout: gl.constexpr = gl.NVMMASharedLayout(min(128, 2 * slab.shape[1]), 16, rank=2)
    buffer = gl.allocate_shared_memory(result.dtype, result.shape, layout, result)
    values = buffer.load(_runs_layout(slab.shape[1], output.vector, gl.num_warps()))
    place = _place(origin, corner, values, output, tuning)
    gl.store(y + place.offsets, values, mask=place.inside)


@gluon.jit
def store_tile(
    sums: gl.tuple, y: gl.tensor, origin: gl.tuple, output: Output, fusion: Fusion, tuning: Tuning
) -> None:
    for block in gl.static_range(tuning.blocks):
        for first in gl.static_range(tuning.chunks):
            if _slab_chunks(first, tuning.chunks, tuning.chunk) > 0:
                slab = _joined(
                    sums,
                    block * tuning.chunks + first,
                    _slab_chunks(first, tuning.chunks, tuning.chunk),
                )
                down, across = block * 16 * gl.num_warps(), first * tuning.chunk
                if tuning.swap:
                    slab, down, across = slab.permute((1, 0)), across, down
                _store_slab(slab, y, origin, (down, across), output, fusion, tuning)
