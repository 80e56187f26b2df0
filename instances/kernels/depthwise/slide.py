"""A depthwise convolution, or its data gradient, that reads each input row of a strip once.

An input row adds to the partial sums of all the output rows that it touches, and the oldest of
those is stored. The data gradient is the same slide over y, in which each position stands for
`spread` x `spread` positions of the padded x: its phases. Here x is what is read, and y the result.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from ckprof.instances.core.arguments import Operands
from ckprof.instances.core.costs import Work
from ckprof.instances.core.target import Target
from ckprof.instances.device.columns import unzip, zip_columns
from ckprof.instances.device.fusion import (
    Fusion,
    Place,
    channel_terms,
    finish,
    fusion_of,
    load_operand,
)
from ckprof.instances.device.im2col import Divisor, divide, divisor
from ckprof.instances.kernels.depthwise.algorithm import Depthwise
from ckprof.instances.kernels.depthwise.loads import load_rows, prefetch_rows, widened
from ckprof.instances.kernels.depthwise.strips import (
    Plane,
    Strip,
    Tuning,
    add_products,
    is_inside,
    options_of,
    plane_of,
    strip_of,
    thread_numbers,
    tuning_of,
    zeros_of,
)
from ckprof.instances.runtime.calls import KernelCall
from ckprof.ops import Problem


class Sizes(NamedTuple):
    """A block is the `lanes` vectors of groups that neighbouring threads take.

    A spread result is `height` positions high, and starts with some padding to crop.
    """

    images: int
    vectors: int
    blocks: Divisor
    strips: Divisor
    bands: Divisor
    band_rows: int
    pad_top: int
    pad_left: int
    height: int
    crop_top: int
    crop_left: int


@triton.jit
def _assignment(thread: tl.tensor, sizes: Sizes, tuning: Tuning) -> tl.tuple:
    """A thread's image, strip and vector of groups. What is nearest in memory varies fastest."""
    if tuning.flat:
        place, vector = divide(thread, sizes.blocks)
        image, strip = divide(place, sizes.strips)
        return image, strip, vector
    elif tuning.interleaved:
        places: tl.constexpr = tuning.warp // tuning.lanes
        place, block = divide(thread // tuning.warp, sizes.blocks)
        image, strip = divide(place * places + thread // tuning.lanes % places, sizes.strips)
        return image, strip, block * tuning.lanes + thread % tuning.lanes
    else:
        plane, strip = divide(thread, sizes.strips)
        image, group = divide(plane, sizes.blocks)
        return image, strip, group


@triton.jit
def _load_columns(w: tl.tensor, start: tl.tensor, offset: tl.tensor, fusion: Fusion) -> tl.tuple:
    return unzip(load_operand(w, start, offset, True, fusion, 1).to(tl.float32))


@triton.jit
def _own_run(w: tl.tensor, vector: tl.tensor, fusion: Fusion, tuning: Tuning) -> tl.tuple:
    """A thread's filters are one run, which it loads in whole vectors."""
    taps: tl.constexpr = tuning.filter * tuning.filter
    start = vector * (tuning.vector * taps) + tl.arange(0, tuning.vector)[None, :]
    run: tl.tuple = ()
    for i in tl.static_range(taps):
        run = run + _load_columns(w, start, tl.cast(i * tuning.vector, tl.int32), fusion)
    return run


@triton.jit
def _staged_run(
    w: tl.tensor, chunk: tl.tensor, sizes: Sizes, fusion: Fusion, tuning: Tuning
) -> tl.tuple:
    """The same, in fewer cache lines a load: a warp reads its threads' runs as one."""
    length: tl.constexpr = tuning.vector * tuning.filter * tuning.filter
    padded: tl.constexpr = triton.next_power_of_2(length)
    width: tl.constexpr = tuning.lanes * padded
    warp = tl.arange(0, tuning.threads // tuning.warp)[:, None]
    first = _assignment(chunk * tuning.threads + warp * tuning.warp, sizes, tuning)[2]
    within = tl.arange(0, width)[None, :]
    inside, left = within < tuning.lanes * length, (sizes.vectors - first) * length
    if tuning.flat:
        within = tl.where(within < left, within, within - sizes.vectors * length)
    else:
        inside = inside & (within < left)
    runs = load_operand(w, first * length, within, inside, fusion, 1)
    thread = thread_numbers(tuning)
    own = thread // tuning.warp * width + thread % tuning.lanes * length + tl.arange(0, padded)
    run = tl.gather(runs.ravel(), own.ravel(), 0)
    return unzip(run.reshape(tuning.threads, padded).to(tl.float32))[:length]


@triton.jit
def _by_tap(run: tl.tuple, tuning: Tuning) -> tl.tuple:
    taps: tl.constexpr = tuning.filter * tuning.filter
    weights: tl.tuple = ()
    for tap in tl.static_range(taps):
        weights = weights + (zip_columns(run[tap::taps]),)
    return weights


@triton.jit
def _add_row(sums: tl.tuple, row: tl.tuple, weights: tl.tuple, stride: tl.constexpr) -> tl.tuple:
    """One input row and one filter row, added to one row of sums."""
    added: tl.tuple = ()
    for i in tl.static_range(len(sums)):
        added = added + (add_products(sums[i], row[i * stride :][: len(weights)], weights),)
    return added


@triton.jit
def _add_turn(sums: tl.tuple, values: tl.tuple, weights: tl.tuple, tuning: Tuning) -> tl.tuple:
    """A turn's rows and as many filter rows, added to one row of sums."""
    for r in tl.static_range(len(weights) // tuning.filter):
        taps = weights[r * tuning.filter :][: tuning.filter]
        sums = _add_row(sums, values[r * tuning.span :][: tuning.span], taps, tuning.stride)
    return sums


@triton.jit
def _add_rows(
    sums: tl.tuple, values: tl.tuple, weights: tl.tuple, band: tl.tuple, tuning: Tuning
) -> tl.tuple:
    """Add a turn's rows to `depth` rows of sums, oldest first.

    `band` is the oldest row's number in its band, and the band's height.
    """
    taps: tl.constexpr = tuning.stride * tuning.filter
    added: tl.tuple = ()
    # A trimmed row is never stored. It keeps what its registers held, which costs no move.
    row = zeros_of(tuning.patch, tuning)
    for i in tl.static_range(tuning.depth):
        before = sums[i * tuning.patch :][: tuning.patch]
        if not tuning.trim or is_inside(band[0] + i, band[1]):
            row = _add_turn(before, values, weights[(tuning.depth - 1 - i) * taps :][:taps], tuning)
        added, row = added + row, before
    return added


@triton.jit
def _spread_row(sums: tl.tuple, row: tl.tuple, weights: tl.tuple, tuning: Tuning) -> tl.tuple:
    """One row of y and one filter row, added to one row of the data gradient."""
    added: tl.tuple = ()
    for position in tl.static_range(tuning.patch):
        values = row[position:][: tuning.depth][::-1]
        for phase in tl.static_range(tuning.spread):
            taps = weights[phase :: tuning.spread]
            added = added + (add_products(sums[len(added)], values[: len(taps)], taps),)
    return added


@triton.jit
def _spread_rows(sums: tl.tuple, values: tl.tuple, weights: tl.tuple, tuning: Tuning) -> tl.tuple:
    """Each filter row adds to one row of sums, oldest first."""
    width: tl.constexpr = tuning.spread * tuning.patch
    added: tl.tuple = ()
    for r in tl.static_range(tuning.filter):
        taps = weights[r * tuning.filter :][: tuning.filter]
        added = added + _spread_row(sums[r * width :][:width], values, taps, tuning)
    return added + sums[tuning.filter * width :]


@triton.jit
def _store_row(
    y: tl.tensor,
    sums: tl.tuple,
    terms: tl.tuple,
    row: tl.tensor,
    strip: Strip,
    plane: Plane,
    fusion: Fusion,
) -> None:
    within = tl.arange(0, sums[0].shape[1])[None, :]
    start = strip.offset + row * plane.row_pitch + within
    pointers = y + start
    for c in tl.static_range(len(sums)):
        inside = is_inside(strip.column + c, plane.width)
        place = Place(start + c * plane.column_pitch, inside, strip.group + within, True)
        tl.store(pointers, finish(sums[c], fusion, place, y.dtype.element_ty, terms), mask=inside)
        pointers += plane.column_pitch


@triton.jit
def _store_oldest(
    y: tl.tensor,
    sums: tl.tuple,
    terms: tl.tuple,
    position: tl.tensor,
    strip: Strip,
    plane: Plane,
    sizes: Sizes,
    fusion: Fusion,
    tuning: Tuning,
) -> None:
    width: tl.constexpr = tuning.spread * tuning.patch
    if tuning.spread == 1:
        _store_row(y, sums[:width], terms, position, strip, plane, fusion)
    else:
        for r in tl.static_range(tuning.spread):
            row = position * tuning.spread + r - sizes.crop_top
            if (row >= 0) & (row < plane.height):
                _store_row(y, sums[r * width :][:width], terms, row, strip, plane, fusion)


@triton.jit
def depthwise_slide(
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
    thread = chunk * tuning.threads + thread_numbers(tuning)
    image, strip, vector = _assignment(thread, sizes, tuning)
    # A spare thread takes a strip far beyond the left border, where every access is masked.
    spare = (image >= sizes.images) | (vector >= sizes.vectors)
    vector = tl.minimum(vector, sizes.vectors - 1)
    group = vector * tuning.vector
    column = tl.where(spare, -4 * tuning.span, strip * tuning.patch)
    reads = strip_of(inputs, image, group, column * tuning.stride - sizes.pad_left)
    writes = strip_of(outputs, image, group, column * tuning.spread - sizes.crop_left)
    height = outputs.height if tuning.spread == 1 else sizes.height

    top = band * sizes.band_rows
    # Turn t reads input rows from t * stride - pad_top on, and ends output row t - lag.
    lag: tl.constexpr = tuning.depth - 1
    first = tl.minimum(tl.maximum(top, sizes.pad_top // tuning.stride), top + lag)
    stop = tl.minimum(top + sizes.band_rows, height) + lag
    below = tl.minimum(tl.cdiv(inputs.height + sizes.pad_top, tuning.stride), stop)
    end = tl.maximum(tl.minimum(below * tuning.stride - sizes.pad_top, inputs.height), 0)
    row = first * tuning.stride - sizes.pad_top
    ahead = load_rows(x, row, tuning.stride, end, tuning.span, reads, inputs, fusion, tuning, ())
    own = strip_of(inputs, image, group, column * tuning.stride + vector % tuning.sharers)
    if tuning.lead:
        for turn in range(first + 1, first + tuning.lead):
            row = turn * tuning.stride - sizes.pad_top
            prefetch_rows(x, row, tuning.stride, end, own, inputs, fusion, tuning)
    if tuning.staged:
        run = _staged_run(w, chunk, sizes, fusion, tuning)
    else:
        run = _own_run(w, vector, fusion, tuning)
    weights = _by_tap(run, tuning)
    terms = channel_terms(fusion, writes.group + tl.arange(0, tuning.vector)[None, :], True)
    ended: tl.constexpr = tuning.spread * tuning.spread * tuning.patch
    zeros, pending = zeros_of(ended, tuning), zeros_of(lag * ended, tuning)
    for turn in range(first, below):
        if tuning.lead:
            row = (turn + tuning.lead) * tuning.stride - sizes.pad_top
            prefetch_rows(x, row, tuning.stride, end, own, inputs, fusion, tuning)
        values = widened(x, ahead, tuning)
        row = (turn + 1) * tuning.stride - sizes.pad_top
        ahead = load_rows(
            x,
            row,
            tuning.stride,
            end,
            tuning.span,
            reads,
            inputs,
            fusion,
            tuning,
            ahead[: tuning.span],
        )
        if tuning.transposed:
            sums = _spread_rows(pending + zeros, values, weights, tuning)
        else:
            oldest = (turn - lag - top, stop - lag - top)
            sums = _add_rows(pending + zeros, values, weights, oldest, tuning)
        if turn >= top + lag:
            _store_oldest(y, sums, terms, turn - lag, writes, outputs, sizes, fusion, tuning)
        pending = sums[ended:]
    # Below the image there is nothing more to add.
    for turn in range(tl.maximum(first, below), stop):
        if turn >= top + lag:
            _store_oldest(y, pending, terms, turn - lag, writes, outputs, sizes, fusion, tuning)
        pending = pending[ended:] + zeros


def slide_call(
    algorithm: Depthwise, problem: Problem, target: Target, operands: Operands
) -> KernelCall:
    warp, spread = target.warp_threads, algorithm.window(problem.direction).spread
    (height, width), pads, crops = problem.output, problem.left_pad, [0, 0]
    if problem.direction == "bwd_data":
        crops = [pad % spread for pad in pads]
        height, width = (
            triton.cdiv(n + crop, spread) for n, crop in zip(problem.input, crops, strict=True)
        )
        pads = tuple(algorithm.depth - 1 - pad // spread for pad in pads)
    vectors = problem.G // algorithm.vector
    blocks = triton.cdiv(vectors, algorithm.lanes)
    strips = triton.cdiv(width, algorithm.patch)
    threads = problem.N * strips * blocks
    if problem.layout == "NHWGC" and not algorithm.flat:
        threads = triton.cdiv(problem.N * strips * algorithm.lanes, warp) * warp * blocks
    band_rows = algorithm.band_rows(problem, target, threads, height)
    bands = triton.cdiv(height, band_rows)
    sizes = Sizes(
        problem.N,
        vectors,
        divisor(blocks),
        divisor(strips),
        divisor(bands),
        band_rows,
        *pads,
        *((height, *crops) if spread > 1 else [tl.constexpr(0)] * 3),
    )
    source, _, result = problem.signature.by_role(range(3))
    programs = triton.cdiv(threads, algorithm.warps * warp) * bands
    return KernelCall(
        depthwise_slide,
        programs,
        (
            *problem.signature.by_role(operands[:3]),
            *(plane_of(problem, index, algorithm) for index in (source, result)),
            sizes,
            fusion_of(problem, target, operands.extras),
            tuning_of(algorithm, problem, target),
        ),
        options_of(algorithm, problem, target),
        work=Work(programs * band_rows * algorithm.turn_multiply_adds(target)),
    )
