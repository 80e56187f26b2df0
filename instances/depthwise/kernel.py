"""A depthwise convolution that reads each input row of a strip once.

Every tensor here is threads x vector, and tuples of them are a thread's registers. An input row
adds to the partial sums of all the output rows that it touches, and the oldest of those is stored.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from ckprof.instances.algorithm import Operands
from ckprof.instances.calls import KernelCall, Multiple
from ckprof.instances.depthwise.algorithm import Depthwise
from ckprof.instances.fusion import Fusion, Place, fusion_of, load_operand
from ckprof.instances.im2col import Divisor, divide, divisor
from ckprof.instances.pixels import store
from ckprof.instances.prefetch import prefetch
from ckprof.instances.target import Target
from ckprof.ops import Problem
from ckprof.ops.layouts import TensorSpec

_SECTOR_BYTES = 32


class Tuning(NamedTuple):
    """Compiled in. Rows are prefetched `lead` turns early, and `sharers` threads share a sector."""

    filter: int
    stride: int
    patch: int
    vector: int
    lanes: int
    depth: int
    span: int
    threads: int
    warp: int
    interleaved: bool
    lead: int
    sharers: int


class Plane(NamedTuple):
    """x or y. The pitches are in elements."""

    height: int
    width: int
    image_pitch: int
    group_pitch: int
    row_pitch: int
    column_pitch: int


class Sizes(NamedTuple):
    """A block is the `lanes` vectors of groups that neighbouring threads take."""

    images: int
    vectors: int
    blocks: Divisor
    strips: Divisor
    bands: Divisor
    band_rows: int
    pad_top: int
    pad_left: int


class Strip(NamedTuple):
    """A thread's offset in a tensor, its first column there, and its groups."""

    offset: tl.tensor
    column: tl.tensor
    groups: tl.tensor


@triton.jit
def _assignment(thread: tl.tensor, sizes: Sizes, tuning: Tuning) -> tl.tuple:
    """A thread's image, strip and vector of groups. What is nearest in memory varies fastest."""
    if tuning.interleaved:
        places: tl.constexpr = tuning.warp // tuning.lanes
        place, block = divide(thread // tuning.warp, sizes.blocks)
        image, strip = divide(place * places + thread // tuning.lanes % places, sizes.strips)
        return image, strip, block * tuning.lanes + thread % tuning.lanes
    else:
        plane, strip = divide(thread, sizes.strips)
        image, group = divide(plane, sizes.blocks)
        return image, strip, group


@triton.jit
def _strip(plane: Plane, image: tl.tensor, groups: tl.tensor, column: tl.tensor) -> Strip:
    offset = image * plane.image_pitch + column * plane.column_pitch + groups * plane.group_pitch
    return Strip(offset, column, groups)


@triton.jit
def _unzip(values: tl.tensor) -> tl.tuple:
    """The columns of a threads x vector tensor."""
    if values.shape[1] == 1:
        return (values.reshape(values.shape[0]),)
    else:
        even, odd = tl.split(values.reshape(values.shape[0], values.shape[1] // 2, 2))
        evens, odds = _unzip(even), _unzip(odd)
        columns: tl.tuple = ()
        for i in tl.static_range(len(evens)):
            columns = columns + (evens[i], odds[i])
        return columns


@triton.jit
def _zip(columns: tl.tuple) -> tl.tensor:
    if len(columns) == 1:
        return columns[0].reshape(columns[0].shape[0], 1)
    else:
        pairs = tl.join(_zip(columns[::2]), _zip(columns[1::2]))
        return pairs.reshape(pairs.shape[0], len(columns))


@triton.jit
def _load_columns(w: tl.tensor, start: tl.tensor, offset: tl.tensor, fusion: Fusion) -> tl.tuple:
    return _unzip(load_operand(w, start, offset, True, fusion, 1).to(tl.float32))


@triton.jit
def _weights(w: tl.tensor, vector: tl.tensor, fusion: Fusion, tuning: Tuning) -> tl.tuple:
    """Each tap's weights. A thread's filters are one run, which it loads in whole vectors."""
    taps: tl.constexpr = tuning.filter * tuning.filter
    start = vector * (tuning.vector * taps) + tl.arange(0, tuning.vector)[None, :]
    run: tl.tuple = ()
    for i in tl.static_range(taps):
        run = run + _load_columns(w, start, tl.cast(i * tuning.vector, tl.int32), fusion)
    weights: tl.tuple = ()
    for tap in tl.static_range(taps):
        weights = weights + (_zip(run[tap::taps]),)
    return weights


@triton.jit
def _load_rows(
    x: tl.tensor, row: tl.tensor, strip: Strip, plane: Plane, fusion: Fusion, tuning: Tuning
) -> tl.tuple:
    """The `stride` input rows from `row` on, each `span` wide. Padding reads as zero."""
    values: tl.tuple = ()
    for r in tl.static_range(tuning.stride):
        # With no width, one comparison masks a row of padding too.
        width = tl.where((row + r >= 0) & (row + r < plane.height), plane.width, 0).to(tl.uint32)
        start = strip.offset + (row + r) * plane.row_pitch
        for c in tl.static_range(tuning.span):
            mask = (strip.column + c).to(tl.uint32) < width
            offsets = start + c * plane.column_pitch
            values = values + (load_operand(x, 0, offsets, mask, fusion, 0),)
    return values


@triton.jit
def _prefetch_rows(
    x: tl.tensor,
    row: tl.tensor,
    end: tl.tensor,
    own: Strip,
    plane: Plane,
    fusion: Fusion,
    tuning: Tuning,
) -> None:
    """Threads that share a sector ask for different columns of it."""
    for r in tl.static_range(tuning.stride):
        width = tl.where((row + r >= 0) & (row + r < end), plane.width, 0).to(tl.uint32)
        for c in tl.static_range(0, tuning.patch * tuning.stride, tuning.sharers):
            offsets = own.offset + ((row + r) * plane.row_pitch + c * plane.column_pitch)
            prefetch(x + offsets, (own.column + c).to(tl.uint32) < width, 2, fusion)


# Triton translates a function once for each list of argument types, and that is most of this
# kernel's compile time. Small functions of equal slices more than halve it.
@triton.jit
def _add_products(total: tl.tensor, values: tl.tuple, weights: tl.tuple) -> tl.tensor:
    for i in tl.static_range(len(weights)):
        total += values[i] * weights[i]
    return total


@triton.jit
def _add_row(sums: tl.tuple, row: tl.tuple, weights: tl.tuple, stride: tl.constexpr) -> tl.tuple:
    """One input row and one filter row, added to one row of sums."""
    added: tl.tuple = ()
    for i in tl.static_range(len(sums)):
        added = added + (_add_products(sums[i], row[i * stride :][: len(weights)], weights),)
    return added


@triton.jit
def _add_rows(sums: tl.tuple, rows: tl.tuple, weights: tl.tuple, tuning: Tuning) -> tl.tuple:
    """Add `_load_rows` to `depth` rows of sums, oldest first."""
    values: tl.tuple = ()
    for i in tl.static_range(len(rows)):
        values = values + (rows[i].to(tl.float32),)
    added: tl.tuple = ()
    for age in tl.static_range(tuning.depth):
        row = sums[(tuning.depth - 1 - age) * tuning.patch :][: tuning.patch]
        for r in tl.static_range(tuning.stride):
            if age * tuning.stride + r < tuning.filter:
                taps = weights[(age * tuning.stride + r) * tuning.filter :][: tuning.filter]
                row = _add_row(row, values[r * tuning.span :][: tuning.span], taps, tuning.stride)
        added = row + added
    return added


@triton.jit
def _zeros(count: tl.constexpr, tuning: Tuning) -> tl.tuple:
    zero = tl.zeros((tuning.threads, tuning.vector), tl.float32)
    zeros: tl.tuple = ()
    for _ in tl.static_range(count):
        zeros = zeros + (zero,)
    return zeros


@triton.jit
def _store_row(
    y: tl.tensor, sums: tl.tuple, row: tl.tensor, strip: Strip, plane: Plane, fusion: Fusion
) -> None:
    for c in tl.static_range(len(sums)):
        offsets = strip.offset + (row * plane.row_pitch + c * plane.column_pitch)
        inside = (strip.column + c).to(tl.uint32) < tl.cast(plane.width, tl.uint32)
        store(y, sums[c], Place(offsets, inside, strip.groups, True), fusion)


@triton.jit
def depthwise_forward(
    x: tl.tensor,
    w: tl.tensor,
    y: tl.tensor,
    inputs: Plane,
    outputs: Plane,
    sizes: Sizes,
    fusion: Fusion,
    tuning: Tuning,
) -> None:
    chunk, band = divide(tl.program_id(0), sizes.bands)
    thread = chunk * tuning.threads + tl.arange(0, tuning.threads)[:, None]
    image, strip, vector = _assignment(thread, sizes, tuning)
    # A spare thread takes a strip far beyond the left border, where every access is masked.
    spare = (image >= sizes.images) | (vector >= sizes.vectors)
    vector = tl.minimum(vector, sizes.vectors - 1)
    groups = vector * tuning.vector + tl.arange(0, tuning.vector)[None, :]
    column = tl.where(spare, -4 * tuning.span, strip * tuning.patch)
    reads = _strip(inputs, image, groups, column * tuning.stride - sizes.pad_left)
    writes = _strip(outputs, image, groups, column)

    top = band * sizes.band_rows
    # Turn t reads input rows from t * stride - pad_top on, and ends output row t - lag.
    lag: tl.constexpr = tuning.depth - 1
    first = tl.minimum(tl.maximum(top, sizes.pad_top // tuning.stride), top + lag)
    stop = tl.minimum(top + sizes.band_rows, outputs.height) + lag
    ahead = _load_rows(x, first * tuning.stride - sizes.pad_top, reads, inputs, fusion, tuning)
    below = tl.minimum(tl.cdiv(inputs.height + sizes.pad_top, tuning.stride), stop)
    end = tl.minimum(below * tuning.stride - sizes.pad_top, inputs.height)
    own = _strip(
        inputs, image, vector * tuning.vector, column * tuning.stride + vector % tuning.sharers
    )
    for turn in range(first + 1, first + tuning.lead):
        _prefetch_rows(x, turn * tuning.stride - sizes.pad_top, end, own, inputs, fusion, tuning)
    weights = _weights(w, vector, fusion, tuning)
    zeros, pending = _zeros(tuning.patch, tuning), _zeros(lag * tuning.patch, tuning)
    for turn in range(first, below):
        if tuning.lead:
            row = (turn + tuning.lead) * tuning.stride - sizes.pad_top
            _prefetch_rows(x, row, end, own, inputs, fusion, tuning)
        row = tl.where(turn + 1 < below, (turn + 1) * tuning.stride - sizes.pad_top, inputs.height)
        loaded = _load_rows(x, row, reads, inputs, fusion, tuning)
        sums = _add_rows(pending + zeros, ahead, weights, tuning)
        if turn >= top + lag:
            _store_row(y, sums[: tuning.patch], turn - lag, writes, outputs, fusion)
        pending, ahead = sums[tuning.patch :], loaded
    # Below the image there is nothing more to add.
    for turn in range(tl.maximum(first, below), stop):
        if turn >= top + lag:
            _store_row(y, pending[: tuning.patch], turn - lag, writes, outputs, fusion)
        pending = pending[tuning.patch :] + zeros


def forward_call(
    algorithm: Depthwise, problem: Problem, target: Target, operands: Operands
) -> KernelCall:
    warp, interleaved = target.warp_threads, problem.layout == "NHWGC"
    tuning = Tuning(
        algorithm.filter,
        algorithm.stride,
        algorithm.patch,
        algorithm.vector,
        algorithm.lanes,
        algorithm.depth,
        algorithm.span,
        algorithm.warps * warp,
        warp,
        interleaved,
        algorithm.lead,
        sharers=max(
            1, min(algorithm.lanes, _SECTOR_BYTES // (algorithm.vector * operands.x.itemsize))
        ),
    )
    vectors = problem.G // algorithm.vector
    blocks = triton.cdiv(vectors, algorithm.lanes)
    strips = triton.cdiv(problem.output[1], algorithm.patch)
    threads = problem.N * strips * blocks
    if interleaved:
        threads = triton.cdiv(problem.N * strips * algorithm.lanes, warp) * warp * blocks
    band_rows = algorithm.band_rows(problem, target, threads)
    bands = triton.cdiv(problem.output[0], band_rows)
    sizes = Sizes(
        problem.N,
        vectors,
        divisor(blocks),
        divisor(strips),
        divisor(bands),
        band_rows,
        *problem.left_pad,
    )
    return KernelCall(
        depthwise_forward,
        triton.cdiv(threads, tuning.threads) * bands,
        (
            *operands[:3],
            _plane(problem.tensors[0], algorithm.vector, interleaved),
            _plane(problem.tensors[2], algorithm.vector, interleaved),
            sizes,
            fusion_of(problem, target, operands.extras),
            Tuning(*map(tl.constexpr, tuning)),
        ),
        {"num_warps": algorithm.warps, "num_stages": 1},
    )


def _plane(spec: TensorSpec, vector: int, interleaved: bool) -> Plane:
    image, group, _, row, column = spec.strides
    unit = tl.constexpr(1)
    return Plane(
        spec.shape[3],
        spec.shape[4],
        Multiple(image, vector),
        unit if interleaved else group,
        Multiple(row, vector),
        Multiple(column, vector) if interleaved else unit,
    )
