"""The forward convolution as a GEMM: im2col rows times filters, one output tile a program."""

from typing import NamedTuple

import triton
import triton.language as tl

from ckprof.instances.core.arguments import Multiple, Operands
from ckprof.instances.core.costs import Work
from ckprof.instances.core.target import Target
from ckprof.instances.device.dot import multiply_add, no_sums, precision_of
from ckprof.instances.device.fusion import Fusion, Place, fusion_of, load_operand
from ckprof.instances.device.im2col import (
    Divisor,
    Filters,
    Geometry,
    divide,
    divisor,
    filters_of,
    geometry_of,
    off_padding,
    taps,
    windows,
)
from ckprof.instances.device.lanes import ACROSS, ANY, DOWN
from ckprof.instances.device.mending import Definition, definition_of, mend_tile
from ckprof.instances.device.pixels import Pixels, pixels_of, place_of, row_offsets, store
from ckprof.instances.device.repack import repacked
from ckprof.instances.kernels.gemm.algorithm import Gemm
from ckprof.instances.runtime.calls import KernelCall, compiled_in
from ckprof.ops import Problem


class Tuning(NamedTuple):
    """Compiled in."""

    rows: int
    columns: int
    depth: int
    vector: int
    flat: bool
    x_lanes: int
    w_lanes: int
    pointwise: bool
    dense_rows: bool
    single_group: bool
    wide_index: bool
    precision: str


class Sizes(NamedTuple):
    """`per_tap` is what one tap takes of the reduction: steps, or vectors if it is flat."""

    C: int
    taps: int
    steps: int
    per_tap: Divisor
    column_tiles: Divisor
    groups: Divisor


@triton.jit
def _reduction_step(step: tl.tensor, sizes: Sizes, tuning: Tuning) -> tl.tuple:
    """The tap and channel of each element of this step, and which of them exist."""
    lane = tl.arange(0, tuning.depth).to(step.dtype)
    if tuning.flat:
        tap, vector = divide((step * tuning.depth + lane) // tuning.vector, sizes.per_tap)
        return tap, vector * tuning.vector + lane % tuning.vector, tap < sizes.taps
    elif tuning.pointwise:
        channel = step * tuning.depth + lane
        return tl.zeros_like(lane), channel, channel < sizes.C
    else:
        tap, block = divide(step, sizes.per_tap)
        channel = block * tuning.depth + lane
        return tap + tl.zeros_like(lane), channel, channel < sizes.C


@triton.jit
def _place(rows: tl.tensor, columns: tl.tensor, group: tl.tensor, outputs: Pixels) -> Place:
    return place_of(rows, group, columns, columns < outputs.channels, outputs)


@triton.jit
def gemm_forward(
    x: tl.tensor,
    w: tl.tensor,
    y: tl.tensor,
    geometry: Geometry,
    inputs: Pixels,
    filters: Filters,
    outputs: Pixels,
    sizes: Sizes,
    definition: Definition,
    fusion: Fusion,
    tuning: Tuning,
) -> None:
    index: tl.constexpr = tl.int64 if tuning.wide_index else tl.int32
    # Channels, then groups, vary fastest: neighbouring programs find their input in L2.
    row_tile, column_tile = divide(tl.program_id(0).to(index), sizes.column_tiles)
    group = 0
    if not tuning.single_group:
        row_tile, group = divide(row_tile, sizes.groups)
    rows = row_tile * tuning.rows + tl.arange(0, tuning.rows)[:, None]
    columns = column_tile * tuning.columns + tl.arange(0, tuning.columns)[None, :]

    # Rows and columns past the end repeat the last one, so only the store masks them.
    if tuning.dense_rows:
        window = row_offsets(rows, inputs)
    else:
        window, corner = windows(tl.minimum(rows, geometry.rows - 1), geometry)
    window += group * inputs.group_pitch
    channel_of_all = group * outputs.channels + tl.minimum(columns, outputs.channels - 1)
    start = channel_of_all * filters.filter_pitch

    total = no_sums(tuning.rows, tuning.columns, fusion)
    for step in range(sizes.steps):
        tap, channel, exists = _reduction_step(tl.cast(step, index), sizes, tuning)
        offset = channel[None, :] * inputs.channel_pitch
        mask = exists[None, :]
        if not tuning.pointwise:
            tap_offset, positions = taps(tap[None, :], geometry)
            offset += tap_offset
            mask = off_padding(mask, corner, positions, geometry)
        a = load_operand(x, window, offset, mask, fusion, 0, tuning.x_lanes)
        within = tap * filters.tap_pitch + channel * filters.channel_pitch
        b = load_operand(w, start, within[:, None], exists[:, None], fusion, 1, tuning.w_lanes)
        total = multiply_add(a, b, total, tuning.precision)
    store(y, total, _place(rows, columns, group, outputs), fusion, outputs.lanes)
    origin = (row_tile * tuning.rows, column_tile * tuning.columns)
    mend_tile(total, origin, tuning.columns, _place, (group, outputs), definition, fusion)


def forward_calls(
    algorithm: Gemm, problem: Problem, target: Target, operands: Operands
) -> list[KernelCall]:
    packing = algorithm.packing(problem)
    definition, inner = definition_of(problem, operands, packing.added_zeros), packing.inner
    copies, operands = repacked(packing, operands, target)
    rows, columns, depth = algorithm.tile
    load, store = algorithm.vectors
    channels_last = inner.signature.channels_last
    inputs = pixels_of(inner.tensors[0], channels_last, load)
    tuning = Tuning(
        *algorithm.tile,
        vector=load,
        flat=algorithm.flat,
        # Reading along a filter row made a flat C = 3 stem 1.4 times as fast.
        x_lanes=ACROSS if algorithm.flat and load == 1 and channels_last else inputs.lanes,
        w_lanes=DOWN if load == 1 and (algorithm.flat or not channels_last) else ANY,
        pointwise=algorithm.pointwise,
        dense_rows=algorithm.specialization == "Filter1x1Stride1Pad0",
        single_group=algorithm.single_group,
        wide_index=algorithm.index_bits == 64,
        precision=precision_of(problem, target),
    )
    if algorithm.flat:
        per_tap, steps = inner.C // load, triton.cdiv(inner.taps * inner.C, depth)
    else:
        per_tap = triton.cdiv(inner.C, depth)
        steps = inner.taps * per_tap
    column_tiles = triton.cdiv(problem.K, columns)
    sizes = Sizes(
        Multiple(inner.C, load),
        inner.taps,
        steps,
        *map(divisor, (per_tap, column_tiles, problem.G)),
    )
    tiles = triton.cdiv(problem.pixels, rows) * problem.G * column_tiles
    call = KernelCall(
        gemm_forward,
        tiles,
        (
            *operands[:3],
            geometry_of(inner, load if channels_last else 1, algorithm.specialization),
            inputs,
            filters_of(inner, load),
            pixels_of(problem.tensors[2], problem.signature.channels_last, store),
            sizes,
            definition,
            fusion_of(problem, target, operands.extras),
            compiled_in(tuning),
        ),
        {"num_warps": algorithm.warps, "num_stages": algorithm.stages},
        work=Work(tiles * steps * rows * columns * depth, (rows, columns)),
    )
    return [*copies, call]
