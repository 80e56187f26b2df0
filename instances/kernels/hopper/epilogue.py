"""The epilogue: a finished tile leaves in slabs of columns, through shared memory."""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import tma

from ckprof.instances.device.fusion import Fusion, Place, finish
from ckprof.instances.device.im2col import Divisor, divide
from ckprof.instances.device.mending import Definition, mend
from ckprof.instances.device.phases import data_place
from ckprof.instances.device.pixels import Pixels
from ckprof.instances.device.prefetch import prefetch
from ckprof.instances.kernels.hopper.ring import swizzled
from ckprof.instances.kernels.hopper.tuning import Tuning
from ckprof.instances.runtime.releases import reinterpret, tma_store


class Lines(NamedTuple):
    """A halo's line has `rows`, of which the first `outputs` are pixels `inner` apart."""

    rows: Divisor
    outputs: int
    inner: Divisor


class Output(NamedTuple):
    """The result of any direction, as rows x columns. With a `definition`, it is mended."""

    pixels: Pixels
    definition: Definition
    lines: Any = gl.constexpr(None)


class Origin(NamedTuple):
    """Where a tile starts in the result. Only a strided data gradient has a `scatter`."""

    group: gl.tensor
    row: gl.tensor
    column: gl.tensor
    scatter: Any


@gluon.jit
def allocate_slabs(y: gl.tensor, tuning: Tuning) -> gl.shared_memory_descriptor:
    """TMA reads its slabs later, so they need lasting buffers."""
    if tuning.epilogue.tma_buffers:
        return gl.allocate_shared_memory(
            y.dtype, [tuning.epilogue.tma_buffers, 1, tuning.rows, y.block_shape[2]], y.layout
        )
    else:
        return 0


@gluon.jit
def prefetch_extras(origin: Origin, output: Output, fusion: Fusion, tuning: Tuning) -> None:
    """An extra first asked for after the last multiply would come all the way from memory."""
    if fusion.adds:
        _prefetch_addend(origin, output, fusion, tuning)
    if fusion.per_channel:
        layout: gl.constexpr = gl.BlockedLayout([1], [32], [gl.num_warps()], [0])
        column = origin.column + gl.arange(0, 256, layout)
        channel = origin.group * output.pixels.channels + column
        for i in gl.static_range(len(fusion.extras)):
            if (fusion.per_channel >> i) & 1:
                prefetch(fusion.extras[i] + channel, column < output.pixels.channels, 1, fusion)


@gluon.jit
def _rows(down: gl.tensor, origin: Origin, output: Output, tuning: Tuning) -> gl.tensor:
    """The result's rows for these of the tile. A halo's row that is no output is past the end."""
    row = origin.row + down
    if tuning.halo > 1:
        line, position = divide(row, output.lines.rows)
        outer, inner = divide(line, output.lines.inner)
        row = (outer * output.lines.outputs + position) * output.lines.inner.value + inner
        whole = (position < output.lines.outputs) & (down <= tuning.rows - tuning.halo)
        row = gl.where(whole, row, output.pixels.rows)
    return row


@gluon.jit
def _place(
    like: gl.tensor,
    corner: gl.tuple,
    origin: Origin,
    output: Output,
    shared: gl.constexpr,
    tuning: Tuning,
) -> Place:
    """Of a slab at this `corner` of the tile. If `shared`, one thread works out each row."""
    layout: gl.constexpr = gl.SliceLayout(1, like.type.layout)
    spread: gl.constexpr = gl.BlockedLayout([1], [32], [gl.num_warps()], [0])
    down = corner[0] + gl.arange(0, like.shape[0], spread if shared else layout)
    rows = gl.convert_layout(_rows(down, origin, output, tuning), layout)[:, None]
    across = corner[1] + gl.arange(0, like.shape[1], gl.SliceLayout(0, like.type.layout))
    columns = origin.column + across[None, :]
    scatters: gl.constexpr = tuning.epilogue.scatters
    return data_place(rows, origin.group, columns, origin.scatter, output.pixels, scatters)


@gluon.constexpr_function
def _runs_layout(run: int, vector: int, warps: int, channels_last: bool) -> gl.BlockedLayout:
    """In which a warp writes contiguous runs of the result."""
    lanes, way = min(32, run // vector), 1 if channels_last else -1
    return gl.BlockedLayout(
        [1, vector][::way], [32 // lanes, lanes][::way], [warps, 1][::way], [1, 0][::way]
    )


@gluon.constexpr_function
def _power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()


@gluon.jit
def _prefetch_addend(origin: Origin, output: Output, fusion: Fusion, tuning: Tuning) -> None:
    """The whole tile's, into L2. A thread asks for one sector of 32 bytes at a time."""
    addend = fusion.extras[len(fusion.extras) - 1]
    last: gl.constexpr = output.pixels.channels_last
    sector: gl.constexpr = 256 // addend.dtype.element_ty.primitive_bitwidth
    pitch: gl.constexpr = (1, sector) if last else (sector, 1)
    height: gl.constexpr = _power_of_two(tuning.rows) // pitch[0]
    width: gl.constexpr = _power_of_two(tuning.columns) // pitch[1]
    layout: gl.constexpr = _runs_layout(width if last else height, 1, gl.num_warps(), last)
    down = pitch[0] * gl.arange(0, height, gl.SliceLayout(1, layout))[:, None]
    across = pitch[1] * gl.arange(0, width, gl.SliceLayout(0, layout))[None, :]
    rows = _rows(down, origin, output, tuning)
    place = data_place(rows, origin.group, origin.column + across, 0, output.pixels, False)
    inside = place.inside & (down < tuning.rows) & (across < tuning.columns)
    prefetch(addend + place.offsets, inside, 2, fusion)


@gluon.jit
def _finished(
    sums: gl.tensor,
    corner: gl.tuple,
    dtype: gl.constexpr,
    slab: gl.shared_memory_descriptor,
    origin: Origin,
    output: Output,
    fusion: Fusion,
    tuning: Tuning,
) -> gl.tensor:
    """An addend is read in whole runs, and comes to the sums through `slab`, or else a new one."""
    place = _place(sums, corner, origin, output, False, tuning)
    # The addend of an 8-bit result is fp32, for which a slab has no room.
    if not fusion.adds or dtype.primitive_bitwidth == 8:
        return finish(sums, fusion, place, dtype)
    else:
        last: gl.constexpr = output.pixels.channels_last
        run: gl.constexpr = sums.shape[1] if last else sums.shape[0]
        runs: gl.constexpr = _runs_layout(run, tuning.epilogue.vector, gl.num_warps(), last)
        at = _place(gl.zeros(sums.shape, dtype, runs), corner, origin, output, False, tuning)
        addend = gl.load(fusion.extras[len(fusion.extras) - 1] + at.offsets, mask=at.inside)
        if slab is None:
            layout: gl.constexpr = swizzled(run, dtype.primitive_bitwidth, transposed=not last)
            addend = gl.allocate_shared_memory(dtype, sums.shape, layout, addend).load(
                sums.type.layout
            )
        else:
            tma.store_wait(tuning.epilogue.tma_buffers - 1)
            slab.store(addend)
            addend = slab.load(sums.type.layout)
        return finish(sums, fusion, place, dtype, None, addend)


@gluon.jit
def _halves(sums: gl.tensor) -> gl.tuple:
    """The left and the right. No value leaves its register."""
    return gl.split(sums.reshape([sums.shape[0], 2, sums.shape[1] // 2]).permute((0, 2, 1)))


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
def _store_slab(
    sums: gl.tensor,
    corner: gl.tuple,
    y: gl.tensor,
    slabs: gl.tuple,
    origin: Origin,
    output: Output,
    fusion: Fusion,
    tuning: Tuning,
) -> gl.tuple:
    """Send off one slab. `slabs` are TMA's buffers and the next."""
    buffers, turn = slabs
    if tuning.epilogue.tma_buffers:
        buffer = buffers.index(turn)
        matrix: gl.constexpr = swizzled(sums.shape[1], y.dtype.primitive_bitwidth)
        slab = reinterpret(buffer, y.dtype, sums.shape, matrix)
        result = _finished(sums, corner, y.dtype, slab, origin, output, fusion, tuning)
        tma.store_wait(tuning.epilogue.tma_buffers - 1)
        slab.store(result)
        hopper.fence_async_shared()
        tma_store(y, (origin.group, origin.row, origin.column + corner[1]), buffer)
        return buffers, gl.where(turn == tuning.epilogue.tma_buffers - 1, 0, turn + 1)
    else:
        dtype: gl.constexpr = y.dtype.element_ty
        last: gl.constexpr = output.pixels.channels_last
        run: gl.constexpr = sums.shape[1] if last else sums.shape[0]
        result = _finished(sums, corner, dtype, None, origin, output, fusion, tuning)
        layout: gl.constexpr = swizzled(run, dtype.primitive_bitwidth, transposed=not last)
        slab = gl.allocate_shared_memory(dtype, result.shape, layout, result)
        values = slab.load(_runs_layout(run, tuning.epilogue.vector, gl.num_warps(), last))
        # Narrow stores leave a thread many rows, and a halo's rows take two divisions each.
        shared: gl.constexpr = last and tuning.halo > 1 and tuning.epilogue.vector < 4
        place = _place(values, corner, origin, output, shared, tuning)
        gl.store(y + place.offsets, values, mask=place.inside)
        return slabs


@gluon.jit
def _store(
    sums: gl.tensor,
    corner: gl.tuple,
    y: gl.tensor,
    slabs: gl.tuple,
    origin: Origin,
    output: Output,
    fusion: Fusion,
    tuning: Tuning,
) -> gl.tuple:
    """Halve the sums down to slabs. Their `corner` is among the accumulators."""
    if sums.shape[1] > tuning.epilogue.slab_columns:
        left, right = _halves(sums)
        slabs = _store(left, corner, y, slabs, origin, output, fusion, tuning)
        corner = (corner[0], corner[1] + left.shape[1])
        return _store(right, corner, y, slabs, origin, output, fusion, tuning)
    else:
        if tuning.mma.swap:
            sums, corner = sums.permute((1, 0)), (corner[1], corner[0])
        return _store_slab(sums, corner, y, slabs, origin, output, fusion, tuning)


@gluon.constexpr_function
def _slab_chunks(first: int, chunks: int, most: int) -> int:
    """How many chunks the slab that starts at `first` has: a power of two, or 0 if none starts."""
    start = 0
    while True:
        count = min(max(most, 1), 1 << (chunks - start).bit_length() - 1)
        if start + count > first:
            return count * (start == first)
        start += count


@gluon.jit
def store_tile(
    sums: gl.tuple,
    y: gl.tensor,
    slabs: gl.tuple,
    origin: Origin,
    output: Output,
    fusion: Fusion,
    tuning: Tuning,
) -> gl.tuple:
    most: gl.constexpr = tuning.epilogue.slab_columns // tuning.mma.chunk
    for block in gl.static_range(tuning.mma.blocks):
        for first in gl.static_range(tuning.mma.chunks):
            if _slab_chunks(first, tuning.mma.chunks, most) > 0:
                slab = _joined(
                    sums,
                    block * tuning.mma.chunks + first,
                    _slab_chunks(first, tuning.mma.chunks, most),
                )
                down, across = block * tuning.mma.rows, first * tuning.mma.chunk
                slabs = _store(slab, (down, across), y, slabs, origin, output, fusion, tuning)
    return slabs


@gluon.jit
def _narrowed(sums: gl.tensor, adds: gl.constexpr) -> gl.tensor:
    """To 8 columns: the first ones or, if it `adds`, the sum of all."""
    if sums.shape[1] == 8:
        return sums
    else:
        left, right = _halves(sums)
        return _narrowed(left + right if adds else left, adds)


@gluon.jit
def witness_of(sums: gl.tuple, tuning: Tuning) -> gl.tensor:
    """A few values a thread, of which one is Inf or NaN if the gathered operand held one.

    Such a value reaches all the channels of its pixel, so a few channels are enough.
    """
    witness = _narrowed(sums[0], tuning.mma.swap)
    for i in gl.static_range(1, len(sums)):
        if (i < tuning.mma.chunks) if tuning.mma.swap else (i % tuning.mma.chunks == 0):
            witness += _narrowed(sums[i], tuning.mma.swap)
    return witness


@gluon.jit
def mend_tile(origin: Origin, output: Output, fusion: Fusion, tuning: Tuning) -> None:
    layout: gl.constexpr = gl.BlockedLayout([1], [32], [gl.num_warps()], [0])
    lanes = gl.arange(0, 32 * gl.num_warps(), layout)
    for first in range(0, tuning.rows * tuning.columns, lanes.shape[0]):
        down, across = (first + lanes) // tuning.columns, (first + lanes) % tuning.columns
        rows = _rows(down, origin, output, tuning)
        place = data_place(rows, origin.group, origin.column + across, 0, output.pixels, False)
        mend(place.offsets, place.inside & (down < tuning.rows), lanes, output.definition, fusion)
