"""A convolution's input seen as a matrix, without ever building it. Triton and Gluon share this.

A row is an output pixel (image, position), and a column a (filter tap, input channel). The element
lies at the row's window offset plus the column's tap offset, unless it falls on padding.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from ckprof.instances.core.arguments import Multiple, Unsigned
from ckprof.ops import Problem


class Divisor(NamedTuple):
    """Division by `value` as a multiply and a shift, exact for dividends below 2^31."""

    value: int
    magic: int
    shift: int


def divisor(value: int, compiled_in: bool = False) -> Divisor:
    shift = 31 + (value - 1).bit_length()
    numbers = (value, Unsigned(-(-(2**shift) // value)), shift)
    return Divisor(*(tl.constexpr(int(n)) for n in numbers)) if compiled_in else Divisor(*numbers)


class Axis(NamedTuple):
    """One spatial dimension. `pitch` is x's stride along it."""

    output: Divisor
    filter: Divisor
    input: int
    stride: int
    dilation: int
    pad: int
    pitch: int


class Geometry(NamedTuple):
    """`axes` run innermost first. The pitches are x's strides, in elements."""

    axes: tuple[Axis, ...]
    rows: int
    image_pitch: int
    group_pitch: int


def geometry_of(problem: Problem, vector: int, specialization: str) -> Geometry:
    """`vector` elements are loaded at once, which may be of several groups."""
    image_pitch, group_pitch, _, *pitches = problem.tensors[0].strides
    axes = tuple(
        Axis(
            divisor(problem.output[axis]),
            divisor(problem.filter[axis], compiled_in=specialization != "Default"),
            problem.input[axis],
            problem.stride[axis],
            problem.dilation[axis],
            problem.left_pad[axis],
            Multiple(pitches[axis], vector),
        )
        for axis in reversed(range(problem.rank))
    )
    return Geometry(
        axes,
        problem.pixels,
        Multiple(image_pitch, vector),
        Multiple(group_pitch, 1 if problem.C % vector else vector),
    )


@triton.jit
def divide(dividend: tl.tensor, by: Divisor) -> tuple[tl.tensor, tl.tensor]:
    if dividend.dtype == tl.int64:
        quotient = dividend // by.value
    else:
        quotient = ((dividend.to(tl.uint32).to(tl.uint64) * by.magic) >> by.shift).to(tl.int32)
    return quotient, dividend - quotient * by.value


@triton.jit
def windows(rows: tl.tensor, geometry: Geometry) -> tuple[tl.tensor, tl.tuple]:
    """The offset in x of each row's first tap, and its position along each axis."""
    offset = 0
    corner: tl.tuple = ()
    for a in tl.static_range(len(geometry.axes)):
        axis = geometry.axes[a]
        rows, position = divide(rows, axis.output)
        start = position * axis.stride - axis.pad
        offset += start * axis.pitch
        corner = corner + (start,)
    return offset + rows * geometry.image_pitch, corner


@triton.jit
def taps(tap: tl.tensor, geometry: Geometry) -> tuple[tl.tensor, tl.tuple]:
    """The offset of each tap from its window's first, and its position in the filter."""
    offset = 0
    positions: tl.tuple = ()
    for a in tl.static_range(len(geometry.axes)):
        axis = geometry.axes[a]
        if a == len(geometry.axes) - 1:
            position = tap
        else:
            tap, position = divide(tap, axis.filter)
        offset += position * axis.dilation * axis.pitch
        positions = positions + (position,)
    return offset, positions


@triton.jit
def off_padding(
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


class Filters(NamedTuple):
    """w's strides, in elements. A group's filters follow the last of the group before."""

    filter_pitch: int
    channel_pitch: int
    tap_pitch: int


def filters_of(problem: Problem, vector: int) -> Filters:
    """`vector` channels are loaded at once."""
    _, filter_pitch, channel_pitch, *_, tap_pitch = problem.tensors[1].strides
    if problem.layout == "NGCHW_GKCYX" and vector == 1:
        return Filters(filter_pitch, channel_pitch, tap_pitch)
    # With one tap, GKCYX is GKYXC.
    return Filters(Multiple(filter_pitch, vector), tl.constexpr(1), Multiple(problem.C, vector))
