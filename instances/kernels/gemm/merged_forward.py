"""A GEMM over a few neighbouring groups at once, whose filters form a block-diagonal matrix."""

import math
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
from ckprof.instances.device.lanes import ANY, DOWN
from ckprof.instances.device.mending import Definition, definition_of, mend_tile
from ckprof.instances.device.pixels import Pixels, pixels_of, place_of, store
from ckprof.instances.kernels.gemm.merged import MergedGroups
from ckprof.instances.runtime.calls import KernelCall, compiled_in
from ckprof.ops import Problem


class Tuning(NamedTuple):
    """Compiled in."""

    rows: int
    columns: int
    depth: int
    precision: str


class Sizes(NamedTuple):
    """A bundle is the groups of one tile. Its channels are counted among those of all groups."""

    C: int
    K: Divisor
    taps: int
    bundles: Divisor
    bundle_inputs: int
    bundle_outputs: int
    all_inputs: int
    all_outputs: int
    x_channel_pitch: int


@triton.jit
def _place(rows: tl.tensor, columns: tl.tensor, last: tl.tensor, outputs: Pixels) -> Place:
    return place_of(rows, 0, columns, columns < last, outputs)


@triton.jit
def merged_forward(
    x: tl.tensor,
    w: tl.tensor,
    y: tl.tensor,
    geometry: Geometry,
    filters: Filters,
    outputs: Pixels,
    sizes: Sizes,
    definition: Definition,
    fusion: Fusion,
    tuning: Tuning,
) -> None:
    row_tile, bundle = divide(tl.program_id(0), sizes.bundles)
    rows = row_tile * tuning.rows + tl.arange(0, tuning.rows)[:, None]
    first_input, first_output = bundle * sizes.bundle_inputs, bundle * sizes.bundle_outputs
    channels = first_input + tl.arange(0, tuning.depth)
    columns = first_output + tl.arange(0, tuning.columns)[None, :]
    is_channel = channels < tl.minimum(first_input + sizes.bundle_inputs, sizes.all_inputs)
    last_output = tl.minimum(first_output + sizes.bundle_outputs, sizes.all_outputs)
    is_column = columns < last_output

    window, corner = windows(tl.minimum(rows, geometry.rows - 1), geometry)
    window += channels[None, :] * sizes.x_channel_pitch
    group, _ = divide(columns, sizes.K)
    own = channels[:, None] - group * sizes.C
    on_diagonal = (own >= 0) & (own < sizes.C) & is_column
    start = columns * filters.filter_pitch + own * filters.channel_pitch

    total = no_sums(tuning.rows, tuning.columns, fusion)
    for tap in range(sizes.taps):
        offset, positions = taps(tl.cast(tap, tl.int32), geometry)
        mask = off_padding(is_channel[None, :], corner, positions, geometry)
        a = load_operand(x, window, offset, mask, fusion, 0, ANY if outputs.channels_last else DOWN)
        b = load_operand(w, start, tap * filters.tap_pitch, on_diagonal, fusion, 1)
        total = multiply_add(a, b, total, tuning.precision)
    store(y, total, _place(rows, columns, last_output, outputs), fusion, outputs.lanes)
    origin = (row_tile * tuning.rows, first_output)
    mend_tile(total, origin, tuning.columns, _place, (last_output, outputs), definition, fusion)


def merged_call(
    algorithm: MergedGroups, problem: Problem, target: Target, operands: Operands
) -> KernelCall:
    load, store = algorithm.channel_vectors(problem)
    merged = algorithm.groups_merged(problem)
    bundles = triton.cdiv(problem.G, merged)
    channels_last = problem.signature.channels_last
    filter_vector = math.gcd(problem.C, load)
    sizes = Sizes(
        Multiple(problem.C, filter_vector),
        divisor(problem.K),
        problem.taps,
        divisor(bundles),
        Multiple(merged * problem.C, load),
        Multiple(merged * problem.K, store),
        Multiple(problem.G * problem.C, load),
        Multiple(problem.G * problem.K, store),
        tl.constexpr(1) if channels_last else problem.tensors[0].strides[2],
    )
    tiles = triton.cdiv(problem.pixels, algorithm.tile[0]) * bundles
    return KernelCall(
        merged_forward,
        tiles,
        (
            *operands[:3],
            geometry_of(problem, load, "Default"),
            filters_of(problem, filter_vector),
            pixels_of(problem.tensors[2], channels_last, algorithm.vectors[1], merged=True),
            sizes,
            definition_of(problem, operands, needed=True),
            fusion_of(problem, target, operands.extras),
            compiled_in(Tuning(*algorithm.tile, precision_of(problem, target))),
        ),
        {"num_warps": algorithm.warps, "num_stages": algorithm.stages},
        work=Work(tiles * problem.taps * math.prod(algorithm.tile), algorithm.tile[:2]),
    )
