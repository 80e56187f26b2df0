"""Addressing a `View`: a tile's offsets are a part for each row plus a part for each column.

Both parts are worked out for whole runs, so the compiler sees that a run is contiguous and that
its elements share a mask.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from ckprof.instances.core.arguments import Multiple
from ckprof.instances.device.im2col import (
    Axis,
    Divisor,
    Geometry,
    divide,
    divisor,
    off_padding,
    taps,
    windows,
)
from ckprof.instances.device.lanes import ACROSS, ANY, DOWN, load_tile
from ckprof.instances.planning.views import View

# Fewer channels are compiled in with the taps.
_FEW_CHANNELS = 8


class Order(NamedTuple):
    """Columns count through `together` channels, then through the taps, then the next channels."""

    together: Divisor
    taps: Divisor
    channels: int


def order_of(view: View, fixed_taps: bool = False) -> Order:
    together = 1 if view.taps_fastest else view.channels
    fixed = view.taps_fastest or (fixed_taps and view.taps > 1 and together < _FEW_CHANNELS)
    return Order(divisor(together, fixed), divisor(view.taps, fixed_taps), view.channels)


class Matrix(NamedTuple):
    """Its sizes count runs. `lanes` is the axis for a warp's lanes in a tile of rows x columns."""

    geometry: Geometry
    order: Order
    channel_pitch: int
    row_run: int
    column_run: int
    plain: bool
    lanes: int


def matrix_of(view: View, fixed_taps: bool = False) -> Matrix:
    """With `fixed_taps`, the numbers of taps are compiled in, and most of a column's part folds."""
    run = view.row_run * view.column_run
    axes = tuple(
        Axis(divisor(span.windows), divisor(span.taps, fixed_taps), *span[2:], Multiple(pitch, run))
        for span, pitch in zip(view.spans[::-1], view.pitches[::-1], strict=True)
    )
    # A pitch that is never taken may be any number.
    pitches = (view.image_pitch, view.group_pitch, view.channel_pitch)
    image, group, channel = (Multiple(0 if pitch % run else pitch, run) for pitch in pitches)
    return Matrix(
        Geometry(axes, view.rows, image, group),
        order_of(view, fixed_taps),
        channel,
        tl.constexpr(view.row_run),
        tl.constexpr(view.column_run),
        tl.constexpr(view.is_plain),
        ANY if run > 1 else DOWN if view.rows_are_near else ACROSS,
    )


class Part(NamedTuple):
    """What rows, or columns, add to an offset and to a position on each axis."""

    offsets: tl.tensor
    positions: tl.tuple
    exists: tl.tensor


@triton.jit
def channel_and_tap(columns: tl.tensor, order: Order) -> tl.tuple:
    rest, channel = divide(columns, order.together)
    rest, tap = divide(rest, order.taps)
    return rest * order.together.value + channel, tap


@triton.jit
def row_part(rows: tl.tensor, group: tl.tensor, matrix: Matrix) -> Part:
    """Rows before the first or past the last do not exist."""
    exists = (rows >= 0) & (rows // matrix.row_run < matrix.geometry.rows)
    offsets, corner = windows(rows // matrix.row_run, matrix.geometry)
    offsets += group * matrix.geometry.group_pitch
    return Part(offsets + rows % matrix.row_run, corner, exists)


@triton.jit
def tap_part(channels: tl.tensor, tap: tl.tensor, columns: tl.tensor, matrix: Matrix) -> Part:
    offsets, positions = taps(tap, matrix.geometry)
    own = channels * matrix.channel_pitch + columns % matrix.column_run
    return Part(own if matrix.plain else offsets + own, positions, channels < matrix.order.channels)


@triton.jit
def column_part(columns: tl.tensor, matrix: Matrix) -> Part:
    channels, tap = channel_and_tap(columns // matrix.column_run, matrix.order)
    return tap_part(channels, tap, columns, matrix)


@triton.jit
def on_tensor(rows: Part, columns: Part, matrix: Matrix) -> tl.tensor:
    mask = rows.exists & columns.exists
    if not matrix.plain:
        mask = off_padding(mask, rows.positions, columns.positions, matrix.geometry)
    return mask


@triton.jit
def load_part(
    tensor: tl.tensor, rows: Part, columns: Part, matrix: Matrix, transposed: tl.constexpr
) -> tl.tensor:
    """Zeros off the tensor. If `transposed`, the parts make a tile of columns x rows."""
    lanes: tl.constexpr = 1 - matrix.lanes if transposed and matrix.lanes != ANY else matrix.lanes
    pointers = tensor + (rows.offsets + columns.offsets)
    return load_tile(pointers, on_tensor(rows, columns, matrix), lanes)
