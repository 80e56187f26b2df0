"""Windows times packed filters (see `blocks`): the forward convolution, or the data gradient."""

from math import prod
from typing import NamedTuple

import triton
import triton.language as tl

from ckprof.instances.core.arguments import Multiple, Operands
from ckprof.instances.core.costs import Work
from ckprof.instances.core.target import Target
from ckprof.instances.device.dot import multiply_add, precision_of, some_steps
from ckprof.instances.device.fusion import Fusion, Place, fusion_of
from ckprof.instances.device.im2col import Divisor, divide, divisor
from ckprof.instances.device.lanes import ACROSS, NEEDS_TRANSPOSING
from ckprof.instances.device.mending import Definition, definition_of, mend_tile
from ckprof.instances.device.overlap import await_previous, overlaps_launches
from ckprof.instances.device.pixels import store
from ckprof.instances.device.repack import repacked
from ckprof.instances.device.views import (
    Matrix,
    Order,
    channel_and_tap,
    column_part,
    load_part,
    matrix_of,
    on_tensor,
    order_of,
    row_part,
    tap_part,
)
from ckprof.instances.kernels.gemm.packed import PackedWork
from ckprof.instances.kernels.gemm.packed_filters import pack_call
from ckprof.instances.runtime.calls import KernelCall, compiled_in


class Tuning(NamedTuple):
    """Compiled in. The columns are `slots` shifts of `width`.

    The result is stored in stretches of `stretch` columns, which are neighbours in memory.
    """

    rows: int
    slots: int
    width: int
    depth: int
    stretch: int
    swap: bool
    flat: bool
    depth_innermost: bool
    rounded: bool
    overlaps: bool
    precision: str


class Sizes(NamedTuple):
    """`columns` and `depth` are a group's packed filter's. The rest is as in `RowTiles`."""

    column_tiles: Divisor
    groups: Divisor
    steps: int
    columns: int
    depth: int
    advance: int
    origin: int
    lag: int


class Shifts(NamedTuple):
    """Each of `taps` is `dilation` rows after the last. A `line` of rows has `size` pixels."""

    line: Divisor
    size: int
    taps: int
    dilation: int
    pad: int
    lead: int


class Result(NamedTuple):
    """`order` counts single columns, where the matrix may count runs."""

    matrix: Matrix
    order: Order


@triton.jit
def _sums(
    source: tl.tensor,
    filters: tl.tensor,
    corner: tl.tuple,
    group: tl.tensor,
    sources: Matrix,
    sizes: Sizes,
    tuning: Tuning,
) -> tl.tensor:
    """Rows x columns, whichever way round they are multiplied."""
    first: tl.constexpr = 1 if tuning.swap else 0
    second: tl.constexpr = 1 - first
    rows = row_part(tl.expand_dims(corner[0] + tl.arange(0, tuning.rows), second), group, sources)
    columns = tl.expand_dims(corner[1] + tl.arange(0, tuning.slots * tuning.width), first)
    depths = tl.expand_dims(tl.arange(0, tuning.depth), second)
    if tuning.depth_innermost:
        filters += (group * sizes.columns + columns) * sizes.depth + depths
    else:
        filters += (group * sizes.depth + depths) * sizes.columns + columns
    if tuning.swap:
        total = tl.zeros((tuning.slots * tuning.width, tuning.rows), tl.float32)
    else:
        total = tl.zeros((tuning.rows, tuning.slots * tuning.width), tl.float32)
    if tuning.overlaps:
        await_previous()
    for turn in range(some_steps(sizes.steps)):
        step, lanes = tl.cast(turn, tl.int32), tl.expand_dims(tl.arange(0, tuning.depth), first)
        if tuning.flat:
            terms = column_part(step * tuning.depth + lanes, sources)
        else:
            # Taps count faster than channels, so that they find their pixels in the cache.
            block, tap = divide(step, sources.order.taps)
            channels = block * tuning.depth + lanes
            terms = tap_part(channels // sources.column_run, tap, channels, sources)
        windows = load_part(source, rows, terms, sources, tuning.swap)
        weights = tl.load(
            filters + step * tuning.depth * (1 if tuning.depth_innermost else sizes.columns)
        )
        if tuning.swap:
            total = multiply_add(weights, windows, total, tuning.precision, True, tuning.rounded)
        else:
            total = multiply_add(windows, weights, total, tuning.precision, tuning.rounded, True)
    return total.T if tuning.swap else total


@triton.jit
def _shifted_and_added(
    sums: tl.tensor, row: tl.tensor, shifts: Shifts, sizes: Sizes, tuning: Tuning
) -> tl.tensor:
    """Of slots x stretches x rows x columns, for the result's rows from `row` on.

    A flat gather goes through shared memory, where a shift is only another address.
    """
    numbers = tl.arange(0, sums.numel)
    slot, down = numbers // (sums.numel // tuning.slots), numbers // tuning.stretch % tuning.rows
    pixel = divide(row + down, shifts.line)[1] + slot * shifts.dilation - shifts.pad
    is_term = (slot < shifts.taps) & (pixel >= 0) & (pixel < shifts.size) & (down < sizes.advance)
    numbers += (shifts.lead + slot * shifts.dilation) * tuning.stretch
    terms = tl.gather(sums.reshape(sums.numel), tl.where(is_term, numbers, 0), 0)
    return tl.sum(tl.where(is_term, terms, 0.0).reshape(sums.shape), 0)


@triton.jit
def _place(
    rows: tl.tensor, columns: tl.tensor, group: tl.tensor, stop: tl.tensor, result: Result
) -> Place:
    """Rows from `stop` on are the next tile's."""
    down, across = row_part(rows, group, result.matrix), column_part(columns, result.matrix)
    inside = on_tensor(down, across, result.matrix) & (rows < stop)
    channels = group * result.order.channels + channel_and_tap(columns, result.order)[0]
    return Place(down.offsets + across.offsets, inside, channels, across.exists)


@triton.jit
def packed_product(
    source: tl.tensor,
    filters: tl.tensor,
    target: tl.tensor,
    sources: Matrix,
    result: Result,
    sizes: Sizes,
    shifts: Shifts,
    definition: Definition,
    fusion: Fusion,
    tuning: Tuning,
) -> None:
    row_tile, column_tile = divide(tl.program_id(0), sizes.column_tiles)
    row_tile, group = divide(row_tile, sizes.groups)
    row, column = row_tile * sizes.advance + sizes.origin, column_tile * tuning.width
    sums = _sums(source, filters, (row, column * tuning.slots), group, sources, sizes, tuning)
    stretches: tl.constexpr = tuning.width // tuning.stretch
    if tuning.slots > 1:
        row += sizes.lag
        sums = sums.reshape(tuning.rows, tuning.slots, stretches, tuning.stretch)
        sums = _shifted_and_added(sums.permute(1, 2, 0, 3), row, shifts, sizes, tuning)
    else:
        sums = sums.reshape(tuning.rows, stretches, tuning.stretch).permute(1, 0, 2)
    rows = row + tl.arange(0, tuning.rows)[None, :, None]
    starts, within = tl.arange(0, stretches) * tuning.stretch, tl.arange(0, tuning.stretch)
    # A warp's lanes run along a stretch, and then down the rows.
    if NEEDS_TRANSPOSING == ACROSS:
        sums, columns = sums.permute(2, 1, 0), within[:, None, None] + starts[None, None, :]
    else:
        columns = starts[:, None, None] + within[None, None, :]
    stop = row + sizes.advance
    store(target, sums, _place(rows, column + columns, group, stop, result), fusion)
    mend_tile(sums, (row, column), tuning.width, _place, (group, stop, result), definition, fusion)


def packed_calls(work: PackedWork, target: Target, operands: Operands) -> list[KernelCall]:
    algorithm, problem, tiles, taps = work.algorithm, work.problem, work.row_tiles, work.shifted
    definition = definition_of(problem, operands, work.density < 1)
    copies, operands = repacked(work.packing, operands, target)
    source, w, stored = problem.signature.by_role(operands[:3])
    filters, precision = operands.workspace.view(w.dtype), precision_of(problem, target)
    # FMAs read their operands across the tile, and the matrix units along the reduction.
    depth_innermost = precision == "tf32" or w.itemsize == 2
    view = work.views[1]
    stretch = view.spans[-1].taps if view.taps_fastest else view.columns
    rows, _, depth = algorithm.tile
    tuning = Tuning(
        *(rows, work.slots, work.width, depth, min(triton.next_power_of_2(stretch), work.width)),
        swap=algorithm.swap,
        flat=work.flat,
        depth_innermost=depth_innermost,
        rounded=work.packing.copies and precision == "tf32",
        overlaps=overlaps_launches(target),
        precision=precision,
    )
    run = work.loaded.row_run if algorithm.shift_add else rows
    sizes = Sizes(
        *(divisor(work.column_tiles), divisor(problem.G)),
        tl.constexpr(1) if work.steps == 1 else work.steps,
        *(Multiple(work.filter_shape[0], 16), Multiple(work.filter_shape[1], 16)),
        *(Multiple(tiles.advance, run), Multiple(tiles.origin, run), tiles.lag),
    )
    line = divisor(view.spans[-1].windows)
    in_runs = view if algorithm.shift_add else view.in_runs()
    call = KernelCall(
        packed_product,
        work.programs,
        (
            *(source, filters, stored, matrix_of(work.loaded, fixed_taps=work.flat)),
            Result(matrix_of(in_runs, fixed_taps=True), order_of(view, fixed_taps=True)),
            sizes,
            Shifts(line, taps.size, taps.taps, taps.dilation, taps.pad, tiles.lead),
            definition,
            fusion_of(problem, target, operands.extras),
            compiled_in(tuning),
        ),
        algorithm.options(target),
        early=tuning.overlaps,
        work=Work(work.programs * work.steps * prod(algorithm.tile), algorithm.tile[:2]),
    )
    return [*copies, pack_call(work, target, w, filters, depth_innermost), call]
