"""Carry out a `Packing`: write the im2col matrices of its views, in one launch."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from ckprof.instances.core.arguments import Multiple, Operands, Pointer
from ckprof.instances.core.target import Target
from ckprof.instances.device.columns import zip_columns
from ckprof.instances.device.fusion import to_tf32
from ckprof.instances.device.im2col import (
    Divisor,
    Geometry,
    divide,
    divisor,
    geometry_of,
    windows,
)
from ckprof.instances.device.lanes import ANY, load_tile
from ckprof.instances.device.overlap import overlaps_launches, release_next
from ckprof.instances.device.pixels import Pixels, pixels_of, row_offsets
from ckprof.instances.planning.packing import VECTOR_BYTES, Packing
from ckprof.instances.runtime.calls import KernelCall, compiled_in
from ckprof.ops import Problem

_TILE_BYTES = 8192
_WIDEST_TILE = 64
_RUN_BYTES = 8
_LARGEST_BF16 = tl.constexpr(2.0**128 - 2.0**120)
# Each plane is scaled by this much more than the one above, so that none underflows.
PLANE_SCALE = tl.constexpr(256.0)


class Tuning(NamedTuple):
    """Compiled in. A `dense` view keeps every pixel, so its rows are the source's.

    Loaded `by_columns`, a row belongs to one thread, which works out its window once. A `tf32`
    copy is rounded, and one with several `planes` is split.
    """

    rows: int
    columns: int
    dense: bool
    folds: bool
    diagonal: bool
    by_columns: bool
    tf32: bool
    planes: int


class Copy(NamedTuple):
    """`target` is pixels x groups x `width`, of which the first `filled` columns are not zero.

    On a diagonal, those columns move right with each `group_rows` rows, `merged` times over.
    Its rows are `row_pitch` apart, and its planes `plane_pitch`.
    """

    source: Pointer
    target: Pointer
    geometry: Geometry
    pixels: Pixels
    channels: Divisor
    filled: int
    width: int
    row_pitch: int
    plane_pitch: int
    column_tiles: Divisor
    groups: Divisor
    programs: int
    group_rows: Divisor
    merged: Divisor
    tuning: Tuning


@triton.jit
def _load(rows: tl.tensor, group: tl.tensor, columns: tl.tensor, copy: Copy) -> tl.tensor:
    own = columns
    if copy.tuning.diagonal:
        own = columns - divide(divide(rows, copy.group_rows)[0], copy.merged)[1] * copy.filled
    mask = (own >= 0) & (own < copy.filled) if copy.tuning.diagonal else own < copy.filled
    across = own * copy.pixels.channel_pitch
    if copy.tuning.dense:
        down = row_offsets(rows, copy.pixels)
    else:
        down, corner = windows(tl.minimum(rows, copy.geometry.rows - 1), copy.geometry)
        if copy.tuning.folds:
            # Only the innermost axis has taps or padding.
            axis = copy.geometry.axes[0]
            tap, channel = divide(columns, copy.channels)
            across = tap * axis.pitch + channel * copy.pixels.channel_pitch
            mask = mask & (corner[0] + tap >= 0) & (corner[0] + tap < axis.input)
    pointers = copy.source + group * copy.pixels.group_pitch + down + across
    return load_tile(pointers, mask, ANY if copy.tuning.by_columns else copy.pixels.lanes)


@triton.jit
def _nearest_bf16(values: tl.tensor) -> tl.tensor:
    return tl.minimum(tl.maximum(values, -_LARGEST_BF16), _LARGEST_BF16).to(tl.bfloat16)


@triton.jit
def planes_of(values: tl.tensor) -> tl.tuple:
    """Low, middle and high: exactly, values = high + (middle + low / PLANE_SCALE) / PLANE_SCALE.

    Inf and NaN go into the low plane alone. It meets only the other operand's high plane, which
    has that operand's sign.
    """
    finite = tl.abs(values) < float("inf")
    rest = tl.where(finite, values, 0.0)
    high = _nearest_bf16(rest)
    rest = (rest - high.to(tl.float32)) * PLANE_SCALE
    middle = _nearest_bf16(rest)
    rest = (rest - middle.to(tl.float32)) * PLANE_SCALE
    return tl.where(finite, rest, values).to(tl.bfloat16), middle, high


@triton.jit
def _copy(program: tl.tensor, copy: Copy) -> None:
    row_tile, column_tile = divide(program, copy.column_tiles)
    row_tile, group = divide(row_tile, copy.groups)
    rows = row_tile * copy.tuning.rows + tl.arange(0, copy.tuning.rows)
    first = column_tile * copy.tuning.columns
    columns = first + tl.arange(0, copy.tuning.columns)[None, :]
    if copy.tuning.by_columns:
        loaded: tl.tuple = ()
        for column in tl.static_range(copy.tuning.columns):
            loaded = loaded + (_load(rows, group, first + column, copy),)
        values = zip_columns(loaded)
    else:
        values = _load(rows[:, None], group, columns, copy)
    if copy.tuning.tf32:
        values = to_tf32(values)
    planes = planes_of(values) if copy.tuning.planes > 1 else (values,)
    pointers = copy.target + (rows[:, None] * copy.row_pitch + group * copy.width + columns)
    mask = (rows[:, None] < copy.geometry.rows) & (columns < copy.width)
    for plane in tl.static_range(len(planes)):
        tl.store(pointers + plane * copy.plane_pitch, planes[plane], mask=mask)


@triton.jit
def repack(copies: tl.tuple, releases: tl.constexpr) -> None:
    if releases:
        release_next()
    program = tl.program_id(0)
    for i in tl.static_range(len(copies)):
        if (program >= 0) & (program < copies[i].programs):
            _copy(program, copies[i])
        program -= copies[i].programs


def repacked(
    packing: Packing, operands: Operands, target: Target
) -> tuple[list[KernelCall], Operands]:
    """The calls that fill the workspace, and the operands of the inner problem."""
    if not packing.copies:
        return [], operands
    tensors, workspace = list(operands[:3]), operands.workspace
    copies: list[Copy] = []
    for index, view in enumerate(packing.views):
        if view:
            source, size = tensors[index], packing.sizes[index]
            dtype = torch.bfloat16 if packing.planes > 1 else source.dtype
            tensors[index], workspace = workspace.view(dtype), workspace.after(size)
            copy = _copy_of(packing, index, view, source, tensors[index])
            # The filters go first: their scattered reads then hide behind the input's.
            copies.insert(0 if index == 1 else len(copies), copy)
    # Programs that start while the copy runs land wherever it ends first. A weight gradient's
    # neighbours share their loads, and scattered like that they take up to twice as long.
    releases = overlaps_launches(target) and packing.inner.direction != "bwd_weight"
    arguments = (tuple(copies), tl.constexpr(releases))
    call = KernelCall(repack, sum(copy.programs for copy in copies), arguments)
    x, w, y = tensors
    return [call], operands._replace(x=x, w=w, y=y, workspace=workspace)


def _copy_of(packing: Packing, index: int, view: Problem, source: Pointer, target: Pointer) -> Copy:
    seen, merged = packing.seen[index], packing.merged if index == 1 else 1
    width, vectors = seen.tensors[index].shape[2], index != 1
    size, channels_last = source.itemsize, view.signature.channels_last
    columns = min(_WIDEST_TILE, triton.next_power_of_2(width))
    folds = view.taps > 1
    dense = not folds and set(view.stride) == {1}
    tuning = Tuning(
        _TILE_BYTES // size // columns,
        columns,
        dense,
        folds,
        merged > 1,
        folds and columns * target.itemsize <= VECTOR_BYTES,
        view.dtype == "tf32",
        packing.planes,
    )
    # Each width of load is another binary, so there is one besides single elements.
    vector, contiguous = (
        (2, view.C) if channels_last else (_RUN_BYTES // size, view.pixels // view.N)
    )
    if not (vectors and dense) or contiguous % vector:
        vector = 1
    column_tiles, row = triton.cdiv(width, columns), view.G * width
    # Planes follow each other like groups, which in w are outermost.
    pitches = (row, view.pixels * row) if index == 1 else (packing.planes * row, row)
    stored = VECTOR_BYTES // target.itemsize
    return Copy(
        source,
        target,
        geometry_of(view, 1, "Default"),
        pixels_of(view.tensors[0], channels_last, vector),
        divisor(view.C),
        Multiple(view.taps * view.C, vector if channels_last else 1),
        Multiple(width, stored),
        Multiple(pitches[0], stored),
        Multiple(pitches[1], stored),
        divisor(column_tiles),
        divisor(view.G),
        triton.cdiv(view.pixels, tuning.rows) * view.G * column_tiles,
        divisor(seen.K // merged * seen.taps),
        divisor(merged),
        compiled_in(tuning),
    )
