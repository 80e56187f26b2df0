"""The data gradient as one forward convolution of y for each phase, so no zero is multiplied.

Along an axis, input position `start + j * stride` is reached by the taps `first_tap + m * period`,
from the output positions `j + reach - m * dilation / gcd(stride, dilation)`. That is an im2col of y
with a stride of 1 and a negative dilation. A phase that no tap reaches has no steps, and its zeros
are stored like any other sums.
"""

from math import gcd, prod
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from ckprof.instances.core.arguments import Multiple, Table
from ckprof.instances.device.fusion import Place
from ckprof.instances.device.im2col import (
    Axis,
    Divisor,
    Geometry,
    divide,
    divisor,
    off_padding,
    windows,
)
from ckprof.instances.device.pixels import Pixels, place_of
from ckprof.instances.planning.tiling import phase_counts, phase_extents
from ckprof.ops import Problem
from ckprof.ops.layouts import TensorSpec

# The table has these fields of each phase of each axis, and then its taps as a Divisor.
_START, _FIRST_TAP, _TAPS, _REACH, _DIVISOR = map(tl.constexpr, range(5))
_ENTRY = tl.constexpr(7)


class PhaseAxis(NamedTuple):
    """Its `phases` are the `table`'s entries from `first` on. `tap_pitch` counts taps."""

    phases: Divisor
    first: int
    period: int
    tap_pitch: int


class Phases(NamedTuple):
    """The geometries are the first phase's, which is the only one unless `strided`."""

    gather: Geometry
    scatter: Geometry
    taps: int
    axes: tuple[PhaseAxis, ...]
    table: Table
    strided: bool


class Phase(NamedTuple):
    """Where its rows find y (`gather`) and belong in x (`scatter`)."""

    gather: Geometry
    scatter: Geometry
    taps: int
    first_tap: int


def _entries(problem: Problem, axis: int) -> list[tuple[int, int, int, int]]:
    """Each phase's start, first tap, taps and reach. Those with the most taps come first."""
    stride, dilation, pad = problem.stride[axis], problem.dilation[axis], problem.left_pad[axis]
    reaching: dict[int, list[int]] = {}
    for tap in range(problem.filter[axis]):
        reaching.setdefault((tap * dilation - pad) % stride, []).append(tap)
    entries = [
        (start, taps[0], len(taps), (start + pad - taps[0] * dilation) // stride)
        if (taps := reaching.get(start))
        else (start, 0, 0, 0)
        for start in range(phase_counts(problem)[axis])
    ]
    return sorted(entries, key=lambda entry: -entry[2])


def phases_of(problem: Problem, y: TensorSpec, vectors: tuple[int, int]) -> Phases:
    """`y` is as the kernel finds it. `vectors` channels of y and of x move at once."""
    x, extents = problem.tensors[0], phase_extents(problem)
    gathers, scatters, axes = [], [], []
    table: list[tuple[int, ...]] = []
    for axis in reversed(range(problem.rank)):
        stride, dilation = problem.stride[axis], problem.dilation[axis]
        common, entries = gcd(stride, dilation), _entries(problem, axis)
        start, _, taps, reach = entries[0]
        sizes = (divisor(extents[axis]), divisor(max(taps, 1)))
        y_pitch, x_pitch = map(Multiple, (y.strides[3 + axis], x.strides[3 + axis]), vectors)
        gathers.append(Axis(*sizes, problem.output[axis], 1, -dilation // common, -reach, y_pitch))
        scatters.append(Axis(*sizes, problem.input[axis], stride, 0, -start, x_pitch))
        tap_pitch = prod(problem.filter[axis + 1 :])
        axes.append(PhaseAxis(divisor(len(entries)), len(table), stride // common, tap_pitch))
        table += [(*entry, *divisor(max(entry[2], 1))) for entry in entries]
    rows, strided = problem.N * prod(extents), max(problem.stride) > 1
    gather, scatter = (
        Geometry(tuple(some), rows, *(Multiple(pitch, vector) for pitch in spec.strides[:2]))
        for some, spec, vector in zip((gathers, scatters), (y, x), vectors, strict=True)
    )
    return Phases(
        gather,
        scatter,
        problem.taps,
        tuple(axes),
        Table(torch.tensor(table, dtype=torch.int64, device="cpu")),
        tl.constexpr(strided),
    )


@triton.jit
def _axis(axis: Axis, entry: tl.tensor, origin: tl.constexpr, like: tl.tensor) -> Axis:
    """With a phase's taps, and with the table's field `origin` as its first position."""
    at = entry + _DIVISOR
    value, magic, shift = tl.load(at), tl.load(at + 1), tl.load(at + 2)
    taps = Divisor(value.to(tl.int32), magic.to(tl.uint32), shift.to(tl.int32))
    pad = -tl.load(entry + origin).to(like.dtype)
    return Axis(axis.output, taps, axis.input, axis.stride, axis.dilation, pad, axis.pitch)


@triton.jit
def _geometry(
    geometry: Geometry, entries: tl.tuple, origin: tl.constexpr, like: tl.tensor
) -> Geometry:
    """Adding tuples in a loop would lose their fields' names."""
    axes: tl.tuple = (_axis(geometry.axes[0], entries[0], origin, like),)
    if len(entries) > 1:
        axes = (axes[0], _axis(geometry.axes[1], entries[1], origin, like))
    if len(entries) > 2:
        axes = (axes[0], axes[1], _axis(geometry.axes[2], entries[2], origin, like))
    return Geometry(axes, geometry.rows, geometry.image_pitch, geometry.group_pitch)


@triton.jit
def phase_of(number: tl.tensor, phases: Phases) -> Phase:
    if phases.strided:
        entries: tl.tuple = ()
        taps = 1
        first_tap = 0
        for a in tl.static_range(len(phases.axes)):
            number, own = divide(number, phases.axes[a].phases)
            entry = phases.table + (phases.axes[a].first + own) * _ENTRY
            first_tap += tl.load(entry + _FIRST_TAP).to(tl.int32) * phases.axes[a].tap_pitch
            taps *= tl.load(entry + _TAPS).to(tl.int32)
            entries = entries + (entry,)
        gather = _geometry(phases.gather, entries, _REACH, number)
        return Phase(gather, _geometry(phases.scatter, entries, _START, number), taps, first_tap)
    else:
        return Phase(phases.gather, phases.scatter, phases.taps, phases.taps * 0)


@triton.jit
def filter_tap(positions: tl.tuple, phase: Phase, phases: Phases) -> tl.tensor:
    """Which of w's taps lies at these positions of the phase's filter."""
    tap = phase.first_tap
    for a in tl.static_range(len(phases.axes)):
        tap += positions[a] * (phases.axes[a].period * phases.axes[a].tap_pitch)
    return tap


@triton.jit
def data_place(
    rows: tl.tensor,
    group: tl.tensor,
    columns: tl.tensor,
    scatter: Geometry,
    pixels: Pixels,
    strided: tl.constexpr,
) -> Place:
    """Where a phase's rows lie in x. If `strided`, a smaller phase has rows past the border."""
    is_column = columns < pixels.channels
    if strided:
        offsets, corner = windows(tl.minimum(rows, scatter.rows - 1), scatter)
        # The scatter's dilation is 0, so any positions will do.
        inside = off_padding(rows < scatter.rows, corner, corner, scatter)
        across = group * pixels.group_pitch + columns * pixels.channel_pitch
        return Place(offsets + across, inside & is_column, columns, is_column)
    else:
        return place_of(rows, group, columns, is_column, pixels)
