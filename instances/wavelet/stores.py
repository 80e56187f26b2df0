"""How a finished tile leaves the math waves: in slabs of channels, through shared memory."""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import tma

from ckprof.instances.fusion import Fusion, Place, finish
from ckprof.instances.im2col import Geometry
from ckprof.instances.phases import scattered
from ckprof.instances.pixels import Pixels, place_of
from ckprof.instances.prefetch import prefetch
from ckprof.instances.wavelet.algorithm import ROW_BYTES


@gluon.constexpr_function
def swizzled(run: int, bits: int, rank: int, transposed: bool = False) -> gl.NVMMASharedLayout:
    """Shared memory in runs of that many elements, with the widest swizzle that they allow."""
    return gl.NVMMASharedLayout(min(ROW_BYTES, run * bits // 8), bits, rank, transposed)


class Output(NamedTuple):
    """The fields after `pixels` are compiled in. y is a descriptor if the copy engine `writes`.

    Here y is the result of any direction. A strided data gradient `scatters` its rows.
    """

    pixels: Pixels
    writes: bool
    scatters: bool
    vector: Any
    slab_columns: int
    slab_buffers: int


@gluon.jit
def matrix(buffer: gl.shared_memory_descriptor) -> gl.shared_memory_descriptor:
    """The copy engine's (1 group, rows, columns) box as a plain matrix."""
    layout: gl.constexpr = gl.NVMMASharedLayout(
        buffer.layout.swizzle_byte_width, buffer.dtype.primitive_bitwidth, rank=2
    )
    return buffer._reinterpret(buffer.dtype, [buffer.shape[1], buffer.shape[2]], layout)


@gluon.jit
def allocate_slabs(y: gl.tensor, rows: gl.constexpr, output: Output) -> gl.shared_memory_descriptor:
    if output.writes:
        return gl.allocate_shared_memory(
            y.dtype, [output.slab_buffers, 1, rows, output.slab_columns], y.layout
        )
    else:
        bits: gl.constexpr = y.dtype.element_ty.primitive_bitwidth
        run: gl.constexpr = output.slab_columns if output.pixels.channels_last else rows
        layout: gl.constexpr = swizzled(
            run, bits, rank=2, transposed=not output.pixels.channels_last
        )
        return gl.allocate_shared_memory(y.dtype.element_ty, [1, rows, output.slab_columns], layout)


@gluon.jit
def prefetch_extras(origin: gl.tuple, output: Output, fusion: Fusion) -> None:
    """A bias first asked for after the last multiply would come all the way from memory."""
    if fusion.per_channel:
        layout: gl.constexpr = gl.BlockedLayout([1], [32], [gl.num_warps()], [0])
        column = origin[2] + gl.arange(0, 256, layout)
        channel = origin[0] * output.pixels.channels + column
        for i in gl.static_range(len(fusion.extras)):
            if (fusion.per_channel >> i) & 1:
                prefetch(fusion.extras[i] + channel, column < output.pixels.channels, 1, fusion)


@gluon.jit
def _place(origin: gl.tuple, like: gl.tensor, scatter: Geometry, output: Output) -> Place:
    layout: gl.constexpr = like.type.layout
    rows = origin[1] + gl.arange(0, like.shape[0], gl.SliceLayout(1, layout))[:, None]
    columns = origin[2] + gl.arange(0, like.shape[1], gl.SliceLayout(0, layout))[None, :]
    if output.scatters:
        return scattered(rows, origin[0], columns, scatter, output.pixels)
    else:
        return place_of(rows, origin[0], columns, columns < output.pixels.channels, output.pixels)


@gluon.jit
def store_tile(
    sums: gl.tensor,
    y: gl.tensor,
    slabs: gl.shared_memory_descriptor,
    slab: gl.tensor,
    origin: gl.tuple,
    scatter: Geometry,
    output: Output,
    fusion: Fusion,
) -> gl.tensor:
    """Halve the tile down to slabs, and send each on its way. Returns the next slab buffer."""
    group, row, column = origin
    if sums.shape[1] > output.slab_columns:
        half: gl.constexpr = sums.shape[1] // 2
        left, right = gl.split(sums.reshape([sums.shape[0], 2, half]).permute((0, 2, 1)))
        slab = store_tile(left, y, slabs, slab, origin, scatter, output, fusion)
        return store_tile(
            right, y, slabs, slab, (group, row, column + half), scatter, output, fusion
        )
    else:
        place = _place(origin, sums, scatter, output)
        result = finish(sums, fusion, place, slabs.dtype)
        buffer = slabs.index(slab)
        if output.writes:
            tma.store_wait(output.slab_buffers - 1)
            matrix(buffer).store(result)
            hopper.fence_async_shared()
            tma.async_copy_shared_to_global(y, origin, buffer)
        else:
            buffer.store(result)
            _store_runs(buffer, y, origin, scatter, output)
        return gl.where(slab == output.slab_buffers - 1, 0, slab + 1)


@gluon.jit
def _store_runs(
    slab: gl.shared_memory_descriptor,
    y: gl.tensor,
    origin: gl.tuple,
    scatter: Geometry,
    output: Output,
) -> None:
    """What the copy engine cannot write: regroup it so that a warp writes contiguous runs."""
    vector: gl.constexpr = output.vector
    if output.pixels.channels_last:
        lanes: gl.constexpr = min(32, slab.shape[1] // vector)
        layout: gl.constexpr = gl.BlockedLayout(
            [1, vector], [32 // lanes, lanes], [gl.num_warps(), 1], [1, 0]
        )
    else:
        lanes: gl.constexpr = min(32, slab.shape[0] // vector)  # type: ignore[no-redef]
        layout: gl.constexpr = gl.BlockedLayout(  # type: ignore[no-redef]
            [vector, 1], [lanes, 32 // lanes], [1, gl.num_warps()], [0, 1]
        )
    values = slab.load(layout)
    place = _place(origin, values, scatter, output)
    gl.store(y + place.offsets, values, mask=place.inside)
