"""The forward convolution as a GEMM: im2col rows times filters, one output tile a program."""

from typing import NamedTuple

import triton
import triton.language as tl

from ckprof.instances.algorithm import Operands
from ckprof.instances.calls import KernelCall, Multiple
from ckprof.instances.gemm.algorithm import Gemm
from ckprof.instances.im2col import (
    Divisor,
    Geometry,
    divide,
    divisor,
    geometry_of,
    taps,
    windows,
)
from ckprof.ops import Problem


class Tuning(NamedTuple):
    """Compiled in."""

    rows: int
    columns: int
    depth: int
    vector: int
    flat: bool
    across_lanes: bool
    pointwise: bool
    dense_rows: bool
    single_group: bool
    wide_index: bool
    precision: str


class Sizes(NamedTuple):
    """`per_tap` is what one tap takes of the reduction: steps, or vectors if it is flat."""

    C: int
    K: int
    taps: int
    steps: int
    per_tap: Divisor
    image_rows: Divisor
    column_tiles: Divisor
    groups: Divisor


class Pitches(NamedTuple):
    """The strides that Geometry does not hold, in elements."""

    x_channel: int
    w_group: int
    w_filter: int
    w_channel: int
    w_tap: int
    y_image: int
    y_group: int
    y_channel: int
    y_pixel: int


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
def _off_padding(
    mask: tl.tensor, corner: tl.tuple, positions: tl.tuple, geometry: Geometry
) -> tl.tensor:
    """`mask`, less the elements that fall on padding."""
    for a in tl.static_range(len(geometry.axes)):
        axis = geometry.axes[a]
        at = corner[a] + positions[a] * axis.dilation
        # Unsigned, a negative position is too large: one comparison tests both borders.
        unsigned = at.to(tl.uint64 if at.dtype == tl.int64 else tl.uint32)
        mask = mask & (unsigned < axis.input.to(unsigned.dtype))
    return mask


@triton.jit
def gemm_forward(
    x: tl.tensor,
    w: tl.tensor,
    y: tl.tensor,
    geometry: Geometry,
    sizes: Sizes,
    pitches: Pitches,
    tuning: Tuning,
) -> None:
    index: tl.constexpr = tl.int64 if tuning.wide_index else tl.int32
    # Channels, then groups, vary fastest: neighbouring programs find their input in L2.
    row_tile, column_tile = divide(tl.program_id(0).to(index), sizes.column_tiles)
    if not tuning.single_group:
        row_tile, group = divide(row_tile, sizes.groups)
        x += group * geometry.group_pitch
        w += group * pitches.w_group
        y += group * pitches.y_group
    rows = row_tile * tuning.rows + tl.arange(0, tuning.rows)[:, None]
    columns = column_tile * tuning.columns + tl.arange(0, tuning.columns)[None, :]

    # Rows and columns past the end repeat the last one, so only the store masks them.
    loaded_rows = tl.minimum(rows, geometry.rows - 1)
    if tuning.dense_rows:
        image, pixel = divide(loaded_rows, sizes.image_rows)
        window = image * geometry.image_pitch + pixel * geometry.axes[0].pitch
    else:
        window, corner = windows(loaded_rows, geometry)
    corners = x + window
    filters = w + tl.minimum(columns, sizes.K - 1) * pitches.w_filter

    total = tl.zeros((tuning.rows, tuning.columns), tl.float32)
    for step in range(sizes.steps):
        tap, channel, exists = _reduction_step(tl.cast(step, index), sizes, tuning)
        offset = channel[None, :] * pitches.x_channel
        mask = exists[None, :]
        if not tuning.pointwise:
            tap_offset, positions = taps(tap[None, :], geometry)
            offset += tap_offset
            mask = _off_padding(mask, corner, positions, geometry)
        if tuning.across_lanes:
            a = tl.load((corners + offset).T, mask=mask.T, other=0.0).T
        else:
            a = tl.load(corners + offset, mask=mask, other=0.0)
        within = tap * pitches.w_tap + channel * pitches.w_channel
        b = tl.load(filters + within[:, None], mask=exists[:, None], other=0.0)
        total = tl.dot(a, b, total, input_precision=tuning.precision)

    image, pixel = divide(rows, sizes.image_rows)
    tl.store(
        y + (image * pitches.y_image + pixel * pitches.y_pixel + columns * pitches.y_channel),
        total.to(y.dtype.element_ty),
        mask=(rows < geometry.rows) & (columns < sizes.K),
    )


def forward_call(algorithm: Gemm, problem: Problem, operands: Operands) -> KernelCall:
    rows, columns, depth = algorithm.tile
    load, store = algorithm.vectors
    tuning = Tuning(
        *algorithm.tile,
        vector=load,
        flat=algorithm.flat,
        across_lanes=algorithm.flat and load == 1 and problem.signature.channels_last,
        pointwise=algorithm.pointwise,
        dense_rows=algorithm.specialization == "Filter1x1Stride1Pad0",
        single_group=algorithm.single_group,
        wide_index=algorithm.index_bits == 64,
        precision="tf32" if problem.dtype == "tf32" else "ieee",
    )
    if algorithm.flat:
        per_tap, steps = problem.C // load, triton.cdiv(problem.taps * problem.C, depth)
    else:
        per_tap = triton.cdiv(problem.C, depth)
        steps = problem.taps * per_tap
    column_tiles = triton.cdiv(problem.K, columns)
    sizes = Sizes(
        Multiple(problem.C, load),
        Multiple(problem.K, store),
        problem.taps,
        steps,
        *map(divisor, (per_tap, problem.pixels // problem.N, column_tiles, problem.G)),
    )
    return KernelCall(
        gemm_forward,
        triton.cdiv(problem.pixels, rows) * problem.G * column_tiles,
        (
            *operands[:3],
            geometry_of(problem, load, algorithm.specialization),
            sizes,
            _pitches(problem, load, store),
            Tuning(*map(tl.constexpr, tuning)),
        ),
        {"num_warps": algorithm.warps, "num_stages": algorithm.stages},
    )


def _pitches(problem: Problem, load: int, store: int) -> Pitches:
    x, w, y = (tensor.strides for tensor in problem.tensors)
    loaded = [Multiple(pitch, load) for pitch in (w[0], w[1], w[-1])]
    stored = [Multiple(pitch, store) for pitch in (y[0], y[1], y[-1])]
    channel = (x[2], w[2], y[2])
    if problem.signature.channels_last:
        channel = (tl.constexpr(1),) * 3
    return Pitches._make(
        [channel[0], *loaded[:2], channel[1], loaded[2], *stored[:2], channel[2], stored[2]]
    )
