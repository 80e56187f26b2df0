"""Where a thread's patch lies, and loading the values under it.

An index is a vector over the threads, a value is threads x groups, and tuples of them are a
thread's registers. Values are loaded as 32-bit words, which the compiler does not repack.
"""

from math import gcd
from typing import NamedTuple

import triton
import triton.language as tl

from ckprof.instances.core.arguments import Multiple
from ckprof.instances.device.columns import unzip, zip_columns
from ckprof.instances.device.im2col import Divisor, divide, divisor
from ckprof.instances.kernels.depthwise.axes import Axis, ends_of
from ckprof.instances.kernels.depthwise.blocked.algorithm import (
    BlockedDepthwise,
    Course,
    Cut,
    Cuts,
    whole_run,
)
from ckprof.instances.kernels.depthwise.strips import is_inside, log2, rounded_down
from ckprof.instances.runtime.calls import compiled_in
from ckprof.ops import Problem


class Extent(NamedTuple):
    """One axis of a tensor. A patch's positions lie `spacing` apart along it."""

    size: int
    pitch: int
    spacing: int


class View(NamedTuple):
    """x or y. An access takes `vector` groups if they are `interleaved`, or else columns.

    A row's first value is then number `lead` of its vector, or anywhere in it if the view `shifts`.
    """

    image_pitch: int
    group_pitch: int
    planes: Extent
    rows: Extent
    columns: Extent
    interleaved: bool
    vector: int
    lead: int
    shifts: bool


class Walk(NamedTuple):
    """One axis of the work. The source starts `pad` before the first patch's own position."""

    patches: Divisor
    spacing: Divisor
    pad: int
    dilation: int
    filter: int


class Depth(NamedTuple):
    """The outermost of three axes, along which a thread has one result."""

    results: Divisor
    stride: int
    spread: Divisor
    dilation: int
    pad: int
    filter: int


class Walks(NamedTuple):
    """`planes` is None below 3D."""

    planes: Depth
    rows: Walk
    columns: Walk


class Site(NamedTuple):
    """A patch's first position in a tensor. `offset` is that of its plane, if that `exists`."""

    offset: tl.tensor
    exists: tl.tensor
    row: tl.tensor
    column: tl.tensor


@triton.jit
def _first(patch: tl.tensor, walk: Walk, course: Course) -> tl.tensor:
    bundle, within = divide(patch, walk.spacing)
    return bundle * (walk.spacing.value * course.results) + within


@triton.jit
def position_of(place: tl.tensor, walks: Walks, rows: Course, columns: Course) -> tl.tuple:
    """What is left of a patch's number, and its first plane, row and column in the result."""
    rest, strip = divide(place, walks.columns.patches)
    rest, band = divide(rest, walks.rows.patches)
    plane = tl.zeros_like(rest)
    if walks.planes is not None:
        rest, plane = divide(rest, walks.planes.results)
    return rest, plane, _first(band, walks.rows, rows), _first(strip, walks.columns, columns)


@triton.jit
def source_start(first: tl.tensor, tap: tl.tensor, walk: Walk, course: Course) -> tl.tensor:
    """Of the values under the results from `first` on, for the block from `tap` on."""
    return (first * course.stride + tap * walk.dilation) // course.spread - walk.pad


@triton.jit
def source_plane(
    offset: tl.tensor, exists: tl.tensor, plane: tl.tensor, tap: tl.tensor, depth: Depth, view: View
) -> tl.tuple:
    """From an image's offset and mask, those of the plane that this tap reads."""
    if depth is not None:
        spread_out = plane * depth.stride + tap * depth.dilation - depth.pad
        plane, between = divide(tl.maximum(spread_out, 0), depth.spread)
        offset += plane * view.planes.pitch
        exists = exists & (spread_out >= 0) & (between == 0) & (plane < view.planes.size)
    return offset, exists


@triton.jit
def _load_words(pointers: tl.tensor, mask: tl.tensor, vector: tl.constexpr) -> tl.tuple:
    bits: tl.constexpr = vector * pointers.dtype.element_ty.primitive_bitwidth
    if bits == 16:
        return (tl.load(pointers.to(tl.pointer_type(tl.uint16)), mask, 0).to(tl.uint32),)
    else:
        words = pointers.to(tl.pointer_type(tl.uint32))[:, None] + tl.arange(0, bits // 32)[None, :]
        return unzip(tl.load(words, mask[:, None], 0))


@triton.jit
def _widen(word: tl.tensor, dtype: tl.constexpr) -> tl.tuple:
    if dtype.is_fp32():
        return (word.to(tl.float32, bitcast=True),)
    elif dtype.is_bf16():
        low, high = word << 16, word >> 16 << 16
        return low.to(tl.float32, bitcast=True), high.to(tl.float32, bitcast=True)
    else:
        low, high = word.to(tl.uint16), (word >> 16).to(tl.uint16)
        return (
            low.to(tl.float16, bitcast=True).to(tl.float32),
            high.to(tl.float16, bitcast=True).to(tl.float32),
        )


@triton.jit
def _widened(words: tl.tuple, dtype: tl.constexpr) -> tl.tuple:
    values: tl.tuple = ()
    for i in tl.static_range(len(words)):
        values = values + _widen(words[i], dtype)
    return values


@triton.jit
def load_vector(pointers: tl.tensor, mask: tl.tensor, vector: tl.constexpr) -> tl.tuple:
    """In fp32, and zeros where the mask is off."""
    return _widened(_load_words(pointers, mask, vector), pointers.dtype.element_ty)[:vector]


@triton.jit
def _skip_words(words: tl.tuple, skips: tl.tensor, count: tl.constexpr) -> tl.tuple:
    kept: tl.tuple = ()
    for i in tl.static_range(len(words) - count):
        kept = kept + (tl.where(skips, words[i + count], words[i]),)
    return kept + words[len(kept) :]


@triton.jit
def _halves_inside(
    low: tl.tensor, high: tl.tensor, bits: tl.tensor, column: tl.tensor, width: int
) -> tl.tensor:
    """The word that starts `bits` into a pair, with zeros for its columns outside the row."""
    word = ((high.to(tl.uint64) << 32 | low.to(tl.uint64)) >> bits).to(tl.uint32)
    first = tl.where(is_inside(column, width), 0xFFFF, 0)
    second = tl.where(is_inside(column + 1, width), -0x10000, 0)
    return word & (first | second).to(tl.uint32)


@triton.jit
def _shifted_run(
    x: tl.tensor,
    offset: tl.tensor,
    exists: tl.tensor,
    column: tl.tensor,
    span: tl.constexpr,
    view: View,
) -> tl.tuple:
    """Load the aligned vectors around a run, and move it to their start in registers."""
    vector: tl.constexpr = view.vector
    in_word: tl.constexpr = 32 // x.dtype.element_ty.primitive_bitwidth
    shift, width = offset & (vector - 1), view.columns.size
    pointers = x + rounded_down(offset, vector)
    # A vector is read if its last column is in the row, or less than a vector past it.
    last, limit = column - shift + (vector - 1), tl.where(exists, width + (vector - 1), 0)
    words: tl.tuple = ()
    for at in tl.static_range(0, span + vector - 1, vector):
        words = words + _load_words(pointers + at, is_inside(last + at, limit), vector)
    for bit in tl.static_range(log2(vector) - 1, in_word - 2, -1):
        words = _skip_words(words, (shift & (1 << bit)) != 0, (1 << bit) // in_word)
    inside: tl.tuple = ()
    words, bits = words + words[-1:], ((shift & 1) * 16).to(tl.uint64)
    for i in tl.static_range((span + in_word - 1) // in_word):
        if in_word == 2:
            word = _halves_inside(words[i], words[i + 1], bits, column + 2 * i, width)
        else:
            word = tl.where(is_inside(column + i, width), words[i], 0)
        inside = inside + (word,)
    return _widened(inside, x.dtype.element_ty)[:span]


@triton.jit
def _aligned_run(
    x: tl.tensor,
    offset: tl.tensor,
    exists: tl.tensor,
    column: tl.tensor,
    span: tl.constexpr,
    view: View,
) -> tl.tuple:
    pointers, width = x + rounded_down(offset, view.vector), tl.where(exists, view.columns.size, 0)
    values: tl.tuple = ()
    for at in tl.static_range(0, view.lead + span, view.vector):
        mask = is_inside(column + (at - view.lead), width)
        values = values + load_vector(pointers + at, mask, view.vector)
    return values[view.lead :][:span]


@triton.jit
def _load_run(
    x: tl.tensor,
    row_offset: tl.tensor,
    exists: tl.tensor,
    column: tl.tensor,
    span: tl.constexpr,
    view: View,
) -> tl.tuple:
    values: tl.tuple = ()
    if view.interleaved:
        # With no width, one comparison masks a row of padding too.
        width = tl.where(exists, view.columns.size, 0)
        pointers = x + (row_offset + column * view.columns.pitch)
        for i in tl.static_range(span):
            inside = is_inside(column + i * view.columns.spacing, width)
            groups = load_vector(pointers, inside, view.vector)
            pointers += view.columns.spacing * view.columns.pitch
            values = values + (zip_columns(groups),)
    else:
        if view.shifts:
            run = _shifted_run(x, row_offset + column, exists, column, span, view)
        else:
            run = _aligned_run(x, row_offset + column, exists, column, span, view)
        for i in tl.static_range(span):
            values = values + (run[i][:, None],)
    return values


@triton.jit
def load_row(
    x: tl.tensor,
    site: Site,
    number: tl.tensor,
    span: tl.constexpr,
    segments: tl.constexpr,
    dilation: int,
    view: View,
) -> tl.tuple:
    """Row `number` of a patch, in segments that start a dilation apart. Padding is zero."""
    row = site.row + number * view.rows.spacing
    offset = site.offset + row * view.rows.pitch
    exists = site.exists & is_inside(row, view.rows.size)
    values: tl.tuple = ()
    for segment in tl.static_range(segments):
        values = values + _load_run(x, offset, exists, site.column + segment * dilation, span, view)
    return values


def _spacing(cut: Cut) -> int:
    return cut.spacing if cut.spacing > 1 else tl.constexpr(1)


def _pad(cut: Cut) -> int:
    return (cut.axis.pad + cut.course.phase) // cut.axis.spread


def walks_of(cuts: Cuts) -> Walks:
    rows, columns = (
        Walk(
            divisor(cut.patches),
            divisor(cut.spacing, compiled_in=cut.spacing == 1),
            _pad(cut),
            cut.axis.dilation,
            cut.axis.filter,
        )
        for cut in (cuts.rows, cuts.columns)
    )
    p = cuts.planes
    depth = Depth(divisor(p.result), p.stride, divisor(p.spread), p.dilation, p.pad, p.filter)
    return Walks(tl.constexpr(None) if p == Axis() else depth, rows, columns)


def _row_access(
    algorithm: BlockedDepthwise, problem: Problem, cuts: Cuts, is_source: bool
) -> tuple[int, int, bool]:
    """A channels-first view's vector, lead, and whether it shifts."""
    cut, course = cuts.columns, cuts.columns.course
    if is_source:
        moves = [cut.axis.source, course.results * course.stride // course.spread]
        if course.segments > 1 or cut.blocks > 1:
            taps = 1 if course.segments > 1 else course.taps
            moves.append(taps * cut.axis.dilation // course.spread)
        run = None if cuts.ragged else whole_run(gcd(*moves), algorithm.vector)
    elif problem.direction == "bwd_weight":
        run = whole_run(cut.axis.result, algorithm.vector)
    else:
        return cuts.run, 0, cuts.ragged
    if run:
        return run, -_pad(cut) % run if is_source else 0, False
    # No vector may reach past the tensor's end.
    vector = gcd(algorithm.vector, problem.tensors[ends_of(problem)[not is_source]].elements)
    return vector, 0, vector > 1


def view_of(algorithm: BlockedDepthwise, problem: Problem, cuts: Cuts, is_source: bool) -> View:
    def extent(axis: Axis, spacing: int) -> Extent:
        size, pitch = (
            (axis.source, axis.source_pitch) if is_source else (axis.result, axis.result_pitch)
        )
        return Extent(size, Multiple(pitch, cuts.vector), spacing)

    image, group, *_ = problem.tensors[ends_of(problem)[not is_source]].strides
    interleaved = problem.layout == "NHWGC"
    access = (
        (cuts.vector, 0, False) if interleaved else _row_access(algorithm, problem, cuts, is_source)
    )
    return View(
        Multiple(image, cuts.vector),
        tl.constexpr(1) if interleaved else group,
        extent(cuts.planes, tl.constexpr(1)),
        extent(cuts.rows.axis, _spacing(cuts.rows)),
        extent(cuts.columns.axis, _spacing(cuts.columns)),
        *compiled_in((interleaved, *access)),
    )
