"""The convolution as its definition reads: one multiply-add for each tap and input channel."""

from typing import NamedTuple

import triton
import triton.language as tl

from ckprof.instances.core.arguments import Multiple, Operands
from ckprof.instances.core.costs import Work
from ckprof.instances.core.target import Target
from ckprof.instances.device.dot import no_sums
from ckprof.instances.device.fusion import Fusion, fusion_of, load_operand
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
from ckprof.instances.device.pixels import Pixels, pixels_of, place_of, store
from ckprof.instances.kernels.direct.algorithm import Direct
from ckprof.instances.runtime.calls import KernelCall, compiled_in
from ckprof.ops import Problem


class Tuning(NamedTuple):
    """Compiled in."""

    rows: int
    columns: int
    spans_groups: bool
    vector: int
    wide_index: bool


class Sizes(NamedTuple):
    """`columns` is the output channels that the tiles cover: one group's, or all of them."""

    C: int
    K: Divisor
    taps: int
    columns: int
    column_tiles: Divisor
    groups: Divisor
    x_channel_pitch: int


@triton.jit
def direct_forward(
    x: tl.tensor,
    w: tl.tensor,
    y: tl.tensor,
    geometry: Geometry,
    filters: Filters,
    outputs: Pixels,
    sizes: Sizes,
    fusion: Fusion,
    tuning: Tuning,
) -> None:
    index: tl.constexpr = tl.int64 if tuning.wide_index else tl.int32
    row_tile, column_tile = divide(tl.program_id(0).to(index), sizes.column_tiles)
    columns = column_tile * tuning.columns + tl.arange(0, tuning.columns)[None, :]
    is_column = columns < sizes.columns
    if not tuning.spans_groups:
        row_tile, group = divide(row_tile, sizes.groups)
        across, loads = group * geometry.group_pitch, True
    elif tuning.vector == 1:
        group, columns = divide(columns, sizes.K)
        across, loads = group * geometry.group_pitch, is_column
    else:
        group, across, loads = 0, columns, is_column
    rows = row_tile * tuning.rows + tl.arange(0, tuning.rows)[:, None]
    window, corner = windows(tl.minimum(rows, geometry.rows - 1), geometry)
    start = (group * sizes.K.value + columns) * filters.filter_pitch

    total = no_sums(tuning.rows, tuning.columns, fusion)
    for tap in range(sizes.taps):
        offset, positions = taps(tl.cast(tap, index), geometry)
        mask = off_padding(loads, corner, positions, geometry)
        within = tl.cast(tap, index) * filters.tap_pitch
        for _ in range(sizes.C):
            a = load_operand(x, window + across, offset, mask, fusion, 0, outputs.lanes)
            b = load_operand(w, start, within, is_column, fusion, 1)
            total += a.to(total.dtype) * b.to(total.dtype)
            if not tuning.spans_groups:
                offset += sizes.x_channel_pitch
                within += filters.channel_pitch
    store(y, total, place_of(rows, group, columns, is_column, outputs), fusion, outputs.lanes)


def kernel_calls(
    algorithm: Direct, problem: Problem, target: Target, operands: Operands
) -> list[KernelCall]:
    spans, vector = algorithm.spans_groups, algorithm.channel_vector
    columns, groups = (problem.G * problem.K, 1) if spans else (problem.K, problem.G)
    column_tiles = triton.cdiv(columns, algorithm.tile[1])
    sizes = Sizes(
        tl.constexpr(1) if spans else problem.C,
        divisor(problem.K),
        problem.taps,
        Multiple(columns, vector),
        divisor(column_tiles),
        divisor(groups),
        problem.tensors[0].strides[2],
    )
    tuning = Tuning(*algorithm.tile, spans, vector, wide_index=algorithm.index_bits == 64)
    tiles = triton.cdiv(problem.pixels, algorithm.tile[0]) * groups * column_tiles
    call = KernelCall(
        direct_forward,
        tiles,
        (
            *operands[:3],
            geometry_of(problem, vector, "Default"),
            filters_of(problem, 1),
            pixels_of(problem.tensors[2], problem.signature.channels_last, vector, merged=True),
            sizes,
            fusion_of(problem, target, operands.extras),
            compiled_in(tuning),
        ),
        {"num_warps": algorithm.warps, "num_stages": 1},
        work=Work(tiles * algorithm.tile[0] * algorithm.tile[1] * problem.taps * problem.C),
    )
    return [call]
