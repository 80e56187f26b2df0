"""Carry out a `Packing`: write the im2col matrices of its views, in one launch."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from ckprof.instances.algorithm import Operands
from ckprof.instances.calls import KernelCall, Multiple
from ckprof.instances.im2col import (
    Divisor,
    Geometry,
    divide,
    divisor,
    geometry_of,
    off_padding,
    taps,
    windows,
)
from ckprof.instances.overlap import overlaps_launches, release_next
from ckprof.instances.packing import VECTOR_BYTES, Packing
from ckprof.instances.pixels import Pixels, pixels_of, row_offsets
from ckprof.instances.target import Target
from ckprof.ops import Problem

_TILE_BYTES = 8192
_WIDEST_TILE = 64
_RUN_BYTES = 8


class Tuning(NamedTuple):
    """Compiled in. A `dense` view keeps every pixel, so its rows are the source's."""

    rows: int
    columns: int
    dense: bool
    folds: bool
    diagonal: bool


class Copy(NamedTuple):
    """`target` is pixels x groups x `width`, of which the first `filled` columns are not zero.

    On a diagonal, those columns move right with each `group_rows` rows, `merged` times over.
    """

    source: torch.Tensor
    target: torch.Tensor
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
def _copy(program: tl.tensor, copy: Copy) -> None:
    row_tile, column_tile = divide(program, copy.column_tiles)
    row_tile, group = divide(row_tile, copy.groups)
    rows = row_tile * copy.tuning.rows + tl.arange(0, copy.tuning.rows)[:, None]
    columns = column_tile * copy.tuning.columns + tl.arange(0, copy.tuning.columns)[None, :]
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
            tap, channel = divide(columns, copy.channels)
            offset, positions = taps(tap, copy.geometry)
            across = offset + channel * copy.pixels.channel_pitch
            mask = off_padding(mask, corner, positions, copy.geometry)
    pointers = copy.source + group * copy.pixels.group_pitch + down + across
    values = tl.load(pointers, mask=mask, other=0.0)
    tl.store(
        copy.target + ((rows * copy.groups.value + group) * copy.width + columns),
        values,
        mask=(rows < copy.geometry.rows) & (columns < copy.width),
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
            tensors[index], workspace = workspace[:size].view(source.dtype), workspace[size:]
            copy = _copy_of(packing, index, view, source, tensors[index])
            # The filters go first: their scattered reads then hide behind the input's.
            copies.insert(0 if index == 1 else len(copies), copy)
    arguments = (tuple(copies), tl.constexpr(overlaps_launches(target)))
    call = KernelCall(repack, sum(copy.programs for copy in copies), arguments)
    x, w, y = tensors
    return [call], operands._replace(x=x, w=w, y=y, workspace=workspace)


def _copy_of(
    packing: Packing, index: int, view: Problem, source: torch.Tensor, target: torch.Tensor
) -> Copy:
    seen, merged = packing.seen[index], packing.merged
    width, vectors = seen.tensors[index].shape[2], index != 1
    size, channels_last = source.itemsize, view.signature.channels_last
    columns = min(_WIDEST_TILE, triton.next_power_of_2(width))
    dense = view.taps == 1 and set(view.stride) == {1}
    tuning = Tuning(_TILE_BYTES // size // columns, columns, dense, view.taps > 1, merged > 1)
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
        Tuning(*map(tl.constexpr, tuning)),
    )
