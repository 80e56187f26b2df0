"""Both gradients as GEMMs (see `tiling`), for the gemm and the merged-groups families.

Merged groups are one wide group whose filters are block-diagonal. The data gradient masks the
blocks off the diagonal as it loads w, and the weight gradient as it stores it.
"""

from math import gcd
from typing import NamedTuple

import triton
import triton.language as tl

from ckprof.instances.core.arguments import Multiple, Operands
from ckprof.instances.core.target import Target
from ckprof.instances.device.dot import multiply_add, no_sums, precision_of, steps_between
from ckprof.instances.device.fusion import Fusion, Place, fusion_of, load_operand
from ckprof.instances.device.im2col import (
    Divisor,
    Geometry,
    divide,
    divisor,
    filters_of,
    geometry_of,
    off_padding,
    taps,
    windows,
)
from ckprof.instances.device.mending import Definition, definition_of, mend_tile
from ckprof.instances.device.overlap import overlaps_launches, release_next
from ckprof.instances.device.partials import Joint, cast_call, joint_of, store_joined
from ckprof.instances.device.phases import (
    Phase,
    Phases,
    data_place,
    filter_tap,
    phase_of,
    phases_of,
)
from ckprof.instances.device.pixels import Pixels, pixels_of, row_offsets, store
from ckprof.instances.device.repack import repacked
from ckprof.instances.kernels.gemm.gradient_work import GradientWork
from ckprof.instances.planning.tiling import cdiv, tiled_work
from ckprof.instances.runtime.calls import KernelCall, compiled_in


class Tuning(NamedTuple):
    """Compiled in. `vector` channels of x are loaded at once."""

    rows: int
    columns: int
    depth: int
    vector: int
    dense_rows: bool
    merged: bool
    joins: bool
    two_stage: bool
    stream_k: bool
    overlaps: bool
    wide_index: bool
    precision: str


class Blocks(NamedTuple):
    """w: a wide group has `filters` rows, and each real group's block is K x C."""

    filter_pitch: int
    channel_pitch: int
    tap_pitch: int
    filters: int
    K: Divisor
    C: int
    taps: int
    size: int


class Sizes(NamedTuple):
    """`per_tap` is one tap's steps of the data gradient, or its vectors of the weight gradient."""

    parts: int
    per_tap: Divisor
    column_tiles: Divisor
    groups: Divisor
    row_tiles: Divisor
    tiles: Divisor
    steps: Divisor
    share: Divisor


@triton.jit
def _origin(tile: tl.tensor, sizes: Sizes, tuning: Tuning) -> tl.tuple:
    """The phase, the group, the first row and the first column."""
    tile, column_tile = divide(tile, sizes.column_tiles)
    tile, group = divide(tile, sizes.groups)
    phase, row_tile = divide(tile, sizes.row_tiles)
    return phase, group, row_tile * tuning.rows, column_tile * tuning.columns


@triton.jit
def _weights(
    group: tl.tensor, k: tl.tensor, c: tl.tensor, tap: tl.tensor, blocks: Blocks, tuning: Tuning
) -> tl.tuple:
    """The offsets in w, and which of them exist."""
    if tuning.merged:
        c = c - divide(k, blocks.K)[0] * blocks.C
        exists = (c >= 0) & (c < blocks.C)
    else:
        exists = c < blocks.C
    within = tap * blocks.tap_pitch + c * blocks.channel_pitch
    offsets = (group * blocks.filters + k) * blocks.filter_pitch + within
    return offsets, exists & (k < blocks.filters)


@triton.jit
def _data_place(
    rows: tl.tensor, columns: tl.tensor, group: tl.tensor, phase: Phase, phases: Phases, x: Pixels
) -> Place:
    return data_place(rows, group, columns, phase.scatter, x, phases.strided)


@triton.jit
def gemm_data(
    x: tl.tensor,
    w: tl.tensor,
    y: tl.tensor,
    phases: Phases,
    inputs: Pixels,
    blocks: Blocks,
    outputs: Pixels,
    sizes: Sizes,
    joint: Joint,
    definition: Definition,
    fusion: Fusion,
    tuning: Tuning,
) -> None:
    index: tl.constexpr = tl.int64 if tuning.wide_index else tl.int32
    part, tile = divide(tl.program_id(0).to(index), sizes.tiles)
    number, group, row, column = _origin(tile, sizes, tuning)
    rows = row + tl.arange(0, tuning.rows)[:, None]
    columns = column + tl.arange(0, tuning.columns)[None, :]
    phase = phase_of(number, phases)
    if tuning.dense_rows:
        window = row_offsets(rows, outputs)
    else:
        window, corner = windows(tl.minimum(rows, phase.gather.rows - 1), phase.gather)
    window += group * outputs.group_pitch

    steps = phase.taps * sizes.per_tap.value
    share = tl.cdiv(steps, sizes.parts) if tuning.joins else steps
    total = no_sums(tuning.rows, tuning.columns, fusion)
    for step in range(part * share, tl.minimum(part * share + share, steps)):
        tap, block = divide(tl.cast(step, index), sizes.per_tap)
        k = block * tuning.depth + tl.arange(0, tuning.depth)
        offset, mask = k[None, :] * outputs.channel_pitch, k[None, :] < outputs.channels
        if not tuning.dense_rows:
            tap_offset, positions = taps(tap, phase.gather)
            offset += tap_offset
            mask = off_padding(mask, corner, positions, phase.gather)
            if phases.strided:
                tap = filter_tap(positions, phase, phases)
        a = load_operand(y, window, offset, mask, fusion, 0, outputs.lanes)
        within, exists = _weights(group, k[:, None], columns, tap, blocks, tuning)
        total = multiply_add(
            a, load_operand(w, 0, within, exists, fusion, 1), total, tuning.precision
        )

    place = _data_place(rows, columns, group, phase, phases, inputs)
    if tuning.joins:
        portion = (tile * sizes.parts, part, sizes.parts)
        total = store_joined(x, total, place, tile, portion, joint, fusion, inputs.lanes)
    else:
        store(x, total, place, fusion, inputs.lanes)
    # Triton 3.6 makes tensors of the constants in a tuple that is given a name.
    mend_tile(
        total,
        (row, column),
        tuning.columns,
        _data_place,
        (group, phase, phases, inputs),
        definition,
        fusion,
    )


@triton.jit
def _weight_sums(
    x: tl.tensor,
    y: tl.tensor,
    piece: tl.tuple,
    geometry: Geometry,
    inputs: Pixels,
    blocks: Blocks,
    outputs: Pixels,
    sizes: Sizes,
    fusion: Fusion,
    tuning: Tuning,
) -> tl.tuple:
    """The sums of some steps of a tile, and their place in w."""
    tile, low, high = piece
    _, group, row, column = _origin(tile, sizes, tuning)
    k = row + tl.arange(0, tuning.rows)[:, None]
    columns = column + tl.arange(0, tuning.columns)[None, :]
    tap, vector = divide(columns // tuning.vector, sizes.per_tap)
    c = vector * tuning.vector + columns % tuning.vector
    is_column = tap < blocks.taps
    across = group * inputs.group_pitch + c * inputs.channel_pitch
    if not tuning.dense_rows:
        tap_offset, positions = taps(tap, geometry)
        across += tap_offset
    filters = group * outputs.group_pitch + k * outputs.channel_pitch

    total = no_sums(tuning.rows, tuning.columns, fusion)
    low, steps = steps_between(low, high, sizes.steps.value)
    for step in range(steps):
        pixels = (low + step) * tuning.depth + tl.arange(0, tuning.depth)
        exists = pixels < geometry.rows
        mask = exists[None, :] & (k < outputs.channels)
        a = load_operand(y, filters, row_offsets(pixels[None, :], outputs), mask, fusion, 0)
        mask = exists[:, None] & is_column
        if tuning.dense_rows:
            window = row_offsets(pixels[:, None], inputs)
        else:
            window, corner = windows(pixels[:, None], geometry)
            mask = off_padding(mask, corner, positions, geometry)
        b = load_operand(x, across, window, mask, fusion, 1, inputs.lanes)
        total = multiply_add(a, b, total, tuning.precision)
    offsets, inside = _weights(group, k, c, tap, blocks, tuning)
    return total, Place(offsets, inside & is_column, c, is_column)


@triton.jit
def gemm_weight(
    x: tl.tensor,
    w: tl.tensor,
    y: tl.tensor,
    geometry: Geometry,
    inputs: Pixels,
    blocks: Blocks,
    outputs: Pixels,
    sizes: Sizes,
    joint: Joint,
    definition: Definition,
    fusion: Fusion,
    tuning: Tuning,
) -> None:
    program = tl.program_id(0).to(tl.int64 if tuning.wide_index else tl.int32)
    share, steps = sizes.share.value, sizes.steps.value
    if tuning.stream_k:
        # The tiles' steps are laid end to end, and each program takes an equal share.
        begin = program * share
        stop = tl.minimum(divide(begin + share - 1, sizes.steps)[0] + 1, sizes.tiles.value)
        for turn in range(divide(begin, sizes.steps)[0], stop):
            tile = tl.cast(turn, program.dtype)
            piece = (tile, tl.maximum(begin - tile * steps, 0), begin + share - tile * steps)
            total, place = _weight_sums(
                x, y, piece, geometry, inputs, blocks, outputs, sizes, fusion, tuning
            )
            first = divide(tile * steps, sizes.share)[0]
            parts = divide(tile * steps + steps - 1, sizes.share)[0] + 1 - first
            if parts == 1:
                store(w, total, place, fusion)
            else:
                portion = (tile + first, program - first, parts)
                store_joined(w, total, place, tile, portion, joint, fusion)
    else:
        if tuning.overlaps:
            release_next()
        part, tile = divide(program, sizes.tiles)
        piece = (tile, part * share, part * share + share)
        total, place = _weight_sums(
            x, y, piece, geometry, inputs, blocks, outputs, sizes, fusion, tuning
        )
        if tuning.two_stage:
            partials = joint.partials + part.to(tl.int64) * blocks.size
            tl.store(partials + place.offsets, total, mask=place.inside)
        elif tuning.joins:
            portion = (tile * sizes.parts, part, sizes.parts)
            store_joined(w, total, place, tile, portion, joint, fusion)
        else:
            store(w, total, place, fusion)


def gradient_calls(work: GradientWork, target: Target, operands: Operands) -> list[KernelCall]:
    algorithm, problem, tiling = work.algorithm, work.problem, work.tiling
    of_data, parts = problem.direction == "bwd_data", operands.split_k
    copies, (x, w, y, workspace, _, _) = repacked(work.packing, operands, target)
    seen_x, seen_w, seen_y = work.seen
    y_vector, vector = algorithm.vectors
    # The result is not repacked, so its vectors are only as wide as its own layout allows.
    x_vector = gcd(vector, seen_x.C) if seen_x.signature.channels_last else 1
    w_vector = 1 if seen_w.taps_innermost else gcd(vector, seen_w.C)
    shares = work.shares(target)
    share = shares.share if work.stream_k else cdiv(tiling.steps, parts)
    joins = parts > 1 and not algorithm.two_stage
    joint = joint_of(workspace, problem, tiling.tiles if joins or work.stream_k else 0)
    tuning = Tuning(
        *algorithm.tile,
        vector=vector,
        dense_rows=work.dense_rows,
        merged=work.merged > 1,
        joins=joins,
        two_stage=algorithm.two_stage,
        stream_k=work.stream_k,
        overlaps=algorithm.two_stage and overlaps_launches(target),
        wide_index=algorithm.offset_bits == 64,
        precision=precision_of(problem, target),
    )
    blocks = Blocks(
        *filters_of(seen_w, w_vector),
        problem.K * work.merged,
        divisor(problem.K),
        Multiple(seen_w.C, w_vector),
        problem.taps,
        Multiple(seen_w.tensors[1].elements, w_vector),
    )
    per_tap = cdiv(seen_y.K, algorithm.tile[2]) if of_data else seen_x.C // vector
    counts = (tiling.column_tiles, tiling.groups, tiling.row_tiles, tiling.tiles, tiling.steps)
    if of_data:
        places = phases_of(seen_x, seen_y.tensors[2], (y_vector, x_vector))
    call = KernelCall(
        gemm_data if of_data else gemm_weight,
        shares.programs if work.stream_k else tiling.tiles * parts,
        (
            *(x, w, y),
            places if of_data else geometry_of(seen_x, vector, "Default"),
            pixels_of(seen_x.tensors[0], seen_x.signature.channels_last, x_vector),
            blocks,
            pixels_of(seen_y.tensors[2], seen_y.signature.channels_last, y_vector),
            Sizes(parts, *map(divisor, (per_tap, *counts, share))),
            joint,
            definition_of(problem, operands, of_data and work.merged > 1),
            fusion_of(problem, target, ()),
            compiled_in(tuning),
        ),
        {"num_warps": algorithm.warps, "num_stages": algorithm.stages},
        work=tiled_work(seen_x, algorithm.tile, streamed=work.stream_k),
    )
    cast = [cast_call(problem, target, joint.partials, operands)] if algorithm.two_stage else []
    return [*copies, call, *cast]
