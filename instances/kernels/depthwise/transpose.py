"""Transpose batches of matrices: groups from innermost to outermost, or back."""

from collections.abc import Sequence
from math import gcd
from typing import Any, NamedTuple

import triton
import triton.language as tl

from ckprof.instances.core.arguments import Multiple, Pointer
from ckprof.instances.core.target import Target
from ckprof.instances.device.fusion import Fusion, Place, finish
from ckprof.instances.device.im2col import Divisor, divide, divisor
from ckprof.instances.device.overlap import await_previous, overlaps_launches, release_next
from ckprof.instances.planning.packing import VECTOR_BYTES
from ckprof.instances.runtime.calls import KernelCall

_TILE = 64
# Narrow matrices, such as short filters, have tiles this wide.
_NARROW_TILE = 16


class Batch(NamedTuple):
    """`source` is matrices of `rows` x `columns`."""

    source: Any
    target: Any
    rows: int
    columns: int
    row_tiles: Divisor
    column_tiles: Divisor
    programs: int
    tile: tuple[int, int]


@triton.jit
def _transpose_tile(program: tl.tensor, batch: Batch, fusion: Fusion) -> None:
    rest, column_tile = divide(program, batch.column_tiles)
    matrix, row_tile = divide(rest, batch.row_tiles)
    rows = row_tile * batch.tile[0] + tl.arange(0, batch.tile[0])[:, None]
    columns = column_tile * batch.tile[1] + tl.arange(0, batch.tile[1])[None, :]
    start, inside = (
        matrix * batch.rows * batch.columns,
        (rows < batch.rows) & (columns < batch.columns),
    )
    values = tl.load(batch.source + (start + rows * batch.columns + columns), mask=inside)
    offsets = start + columns * batch.rows + rows
    if fusion is not None:
        place = Place(offsets, inside, rows, rows < batch.rows)
        values = finish(values, fusion, place, batch.target.dtype.element_ty)
    tl.store(batch.target + offsets, values, mask=inside)


@triton.jit
def transpose(batches: tl.tuple, fusion: Fusion, overlaps: tl.constexpr) -> None:
    if overlaps:
        release_next()
        await_previous()
    program = tl.program_id(0)
    for i in tl.static_range(len(batches)):
        if (program >= 0) & (program < batches[i].programs):
            _transpose_tile(program, batches[i], fusion)
        program -= batches[i].programs


def _batch(source: Pointer, target: Pointer, shape: tuple[int, int, int]) -> Batch:
    count, rows, columns = shape
    tile = (_TILE, _TILE if count > 1 or columns > _TILE else _NARROW_TILE)
    row_tiles, column_tiles = triton.cdiv(rows, tile[0]), triton.cdiv(columns, tile[1])
    return Batch(
        source,
        target,
        Multiple(rows, gcd(rows, VECTOR_BYTES // target.itemsize)),
        Multiple(columns, gcd(columns, VECTOR_BYTES // source.itemsize)),
        divisor(row_tiles),
        divisor(column_tiles),
        count * row_tiles * column_tiles,
        (tl.constexpr(tile[0]), tl.constexpr(tile[1])),
    )


def transpose_call(
    jobs: Sequence[tuple[Pointer, Pointer, tuple[int, int, int]]],
    target: Target,
    fusion: Fusion | None = None,
    early: bool = False,
) -> KernelCall:
    """A job is a source, a target and the source's shape. With a `fusion`, the rows are channels
    of sums, which it finishes."""
    batches, overlaps = tuple(_batch(*job) for job in jobs), overlaps_launches(target)
    arguments = (batches, fusion or tl.constexpr(None), tl.constexpr(overlaps))
    programs = sum(batch.programs for batch in batches)
    return KernelCall(transpose, programs, arguments, early=early and overlaps)
