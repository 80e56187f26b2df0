"""Addressing a tile whose rows are patches, and whose columns are places in a box under them."""

from collections.abc import Sequence
from math import gcd
from typing import NamedTuple

import triton
import triton.language as tl

from ckprof.instances.core.arguments import Multiple
from ckprof.instances.device.im2col import Divisor, divide, divisor
from ckprof.instances.kernels.depthwise.axes import ends_of
from ckprof.instances.kernels.depthwise.strips import is_inside, rounded_down
from ckprof.instances.kernels.depthwise.toeplitz.covers import Cover
from ckprof.ops import Problem

# A point that does not exist lies here, outside every tensor. A mask of its own would cost each
# load another instruction.
_NOWHERE = tl.constexpr(-(2**29))


class Boxes(NamedTuple):
    """The source or the result. Along each axis, patch p's box has `sides` positions, from
    p * `advances` + `firsts` on. The tensor's rows are whole vectors, and so are a box's."""

    image_pitch: int
    group_pitch: int
    sizes: tuple[int, ...]
    pitches: tuple[int, ...]
    sides: tuple[Divisor, ...]
    advances: tuple[int, ...]
    firsts: tuple[int, ...]
    vector: int


class Points(NamedTuple):
    """A vector of offsets, and the position of each along every axis."""

    offsets: tl.tensor
    positions: tl.tuple


@triton.jit
def digits_of(number: tl.tensor, sizes: tl.tuple) -> tl.tuple:
    """What is left over, and a digit for each size. The last counts fastest."""
    digits: tl.tuple = ()
    for a in tl.static_range(len(sizes) - 1, -1, -1):
        number, digit = divide(number, sizes[a])
        digits = (digit,) + digits
    return number, digits


@triton.jit
def _offsets(start: tl.tensor, positions: tl.tuple, boxes: Boxes) -> tl.tensor:
    for a in tl.static_range(len(positions)):
        start += positions[a] * boxes.pitches[a]
    return rounded_down(start, boxes.vector)


@triton.jit
def only(points: Points, exist: tl.tensor) -> Points:
    outermost = tl.where(exist, points.positions[0], _NOWHERE)
    return Points(points.offsets, (outermost,) + points.positions[1:])


@triton.jit
def corners_of(group: tl.tensor, image: tl.tensor, patch: tl.tuple, boxes: Boxes) -> Points:
    """Where the boxes of these patches would start, but for `firsts`."""
    positions: tl.tuple = ()
    for a in tl.static_range(len(patch)):
        positions = positions + (patch[a] * boxes.advances[a],)
    start = image * boxes.image_pitch + group * boxes.group_pitch
    return Points(_offsets(start, positions, boxes), positions)


@triton.jit
def places_of(numbers: tl.tensor, boxes: Boxes) -> Points:
    """Relative to a corner. A position is that of the whole vector, which shares one mask."""
    beyond, digits = digits_of(numbers // boxes.vector * boxes.vector, boxes.sides)
    positions: tl.tuple = ()
    for a in tl.static_range(len(digits)):
        positions = positions + (digits[a] + boxes.firsts[a],)
    offsets = _offsets(tl.zeros_like(numbers), positions, boxes) + numbers % boxes.vector
    return only(Points(offsets, positions), beyond == 0)


@triton.jit
def inside_of(corners: Points, places: Points, boxes: Boxes) -> tl.tensor:
    """Which of corners x places are inside the tensor."""
    inside = True
    for a in tl.static_range(len(boxes.sizes)):
        position = corners.positions[a][:, None] + places.positions[a][None, :]
        inside &= is_inside(position, boxes.sizes[a])
    return inside


@triton.jit
def load_boxes(tensor: tl.tensor, corners: Points, places: Points, boxes: Boxes) -> tl.tensor:
    """Corners x places. Padding is zero."""
    pointers = (tensor + corners.offsets)[:, None] + places.offsets[None, :]
    return tl.load(pointers, inside_of(corners, places, boxes), 0.0)


def boxes_of(
    problem: Problem, covers: Sequence[Cover], vector: int, is_source: bool, fixed: bool = False
) -> Boxes:
    """With `fixed`, a box's width is compiled in."""
    spec = problem.tensors[ends_of(problem)[not is_source]]
    vector = gcd(vector, spec.shape[-1])
    *outer, width = (cover.span if is_source else cover.results for cover in covers)
    return Boxes(
        Multiple(spec.strides[0], vector),
        Multiple(spec.strides[1], vector),
        spec.shape[3:],
        (*spec.strides[3:-1], tl.constexpr(1)),
        (*map(divisor, outer), divisor(width, compiled_in=fixed)),
        tuple(cover.advance if is_source else cover.results for cover in covers),
        tuple(cover.first if is_source else tl.constexpr(0) for cover in covers),
        tl.constexpr(vector),
    )
