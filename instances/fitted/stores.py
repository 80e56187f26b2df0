"""How a team's sums leave: in slabs, regrouped so that a warp writes runs of channels."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ckprof.instances.fitted import algorithm
from ckprof.instances.fitted.ptx import Tuning
from ckprof.instances.fusion import Fusion, Place, finish
from ckprof.instances.im2col import Divisor, divide
from ckprof.instances.pixels import Pixels, place_of
from ckprof.instances.wavelet.stores import swizzled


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
def _pixels(
    row: gl.tensor,
    first: gl.tensor,
    count: gl.constexpr,
    layout: gl.constexpr,
    output: Output,
    tuning: Tuning,
) -> gl.tensor:
    """Of the tile's rows from `first` on. A row that is no output gets a pixel past the end."""
    down = first + gl.arange(0, count, layout)
    pixel = row + down
    if tuning.halo > 1:
        line, position = divide(pixel, output.line_rows)
        outer, inner = divide(line, output.inner)
        pixel = (outer * output.line_outputs + position) * output.inner.value + inner
        whole = (position < output.line_outputs) & (down <= tuning.pixels - tuning.halo)
        pixel = gl.where(whole, pixel, output.pixels.rows)
    return pixel


@gluon.jit
def _place(
    pixels: gl.tensor, group: gl.tensor, column: gl.tensor, like: gl.tensor, output: Output
) -> Place:
    columns = column + gl.arange(0, like.shape[1], gl.SliceLayout(0, like.type.layout))[None, :]
    is_column = columns < output.pixels.channels
    return place_of(pixels[:, None], group, columns, is_column, output.pixels)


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
    """`corner` is the slab's place in the tile."""
    group, row, column = origin
    down, column = corner[0], column + corner[1]
    height: gl.constexpr = slab.shape[0]
    runs: gl.constexpr = _runs_layout(slab.shape[1], output.vector, gl.num_warps())
    pixels = _pixels(row, down, height, gl.SliceLayout(1, slab.type.layout), output, tuning)
    result = finish(slab, fusion, _place(pixels, group, column, slab, output), y.dtype.element_ty)
    # Narrow stores leave a thread many rows. One thread then divides for all that share a row.
    shared: gl.constexpr = tuning.halo > 1 and output.vector < 4
    spread: gl.constexpr = gl.BlockedLayout([1], [32], [gl.num_warps()], [0])
    pixels = _pixels(
        row, down, height, spread if shared else gl.SliceLayout(1, runs), output, tuning
    )
    pixels = gl.convert_layout(pixels, gl.SliceLayout(1, runs))
    layout: gl.constexpr = swizzled(slab.shape[1], 16, rank=2)
    values = gl.allocate_shared_memory(result.dtype, result.shape, layout, result).load(runs)
    place = _place(pixels, group, column, values, output)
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
