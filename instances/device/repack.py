"""Carry out a `Packing`: write the im2col matrices of its views, in one launch."""

from typing import NamedTuple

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


class Tuning(NamedTuple):
    """Compiled in. A `dense` view keeps every pixel, so its rows are the source's.

    Loaded `by_columns`, a row belongs to one thread, which works out its window once. A `tf32`
    copy is rounded.
    """

    rows: int
    columns: int
    dense: bool
    folds: bool
    diagonal: bool
    by_columns: bool
    tf32: bool


class Copy(NamedTuple):
    """`target` is pixels x groups x `width`, of which the first `filled` columns are not zero.

    On a diagonal, those columns move right with each `group_rows` rows, `merged` times over.
    """

    source: Pointer
    target: Pointer
    geometry: Geometry
    pixels: Pixels
    channels: Divisor
    filled: int
    width: int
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
    tl.store(
        copy.target + ((rows[:, None] * copy.groups.value + group) * copy.width + columns),
        values,
        mask=(rows[:, None] < copy.geometry.rows) & (columns < copy.width),
    )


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
            tensors[index], workspace = workspace.view(source.dtype), workspace.after(size)
            copy = _copy_of(packing, index, view, source, tensors[index])
            # The filters go first: their scattered reads then hide behind the input's.
            copies.insert(0 if index == 1 else len(copies), copy)
    arguments = (tuple(copies), tl.constexpr(overlaps_launches(target)))
    call = KernelCall(repack, sum(copy.programs for copy in copies), arguments)
    x, w, y = tensors
    return [call], operands._replace(x=x, w=w, y=y, workspace=workspace)


def _copy_of(packing: Packing, index: int, view: Problem, source: Pointer, target: Pointer) -> Copy:
    seen, merged = packing.seen[index], packing.merged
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
        folds and columns * size <= VECTOR_BYTES,
        view.dtype == "tf32",
    )
    # Each width of load is another binary, so there is one besides single elements.
    vector, contiguous = (
        (2, view.C) if channels_last else (_RUN_BYTES // size, view.pixels // view.N)
    )
    if not (vectors and dense) or contiguous % vector:
        vector = 1
    column_tiles = triton.cdiv(width, columns)
    return Copy(
        source,
        target,
        geometry_of(view, 1, "Default"),
        pixels_of(view.tensors[0], channels_last, vector),
        divisor(view.C),
        Multiple(view.taps * view.C, vector if channels_last else 1),
        Multiple(width, VECTOR_BYTES // size),
        divisor(column_tiles),
        divisor(view.G),
        triton.cdiv(view.pixels, tuning.rows) * view.G * column_tiles,
        divisor(seen.K // merged * seen.taps),
        divisor(merged),
        compiled_in(tuning),
    )
