"""Write the filters as lines, from which a tile of a Toeplitz matrix is loaded in whole vectors.

Along an axis, value d of the source and result i meet at position d * spread + pad - i * stride of
the dilated filter. Copy c of a line holds the positions c, c + spread, and so on.
"""

from math import prod
from typing import NamedTuple

import triton
import triton.language as tl

from ckprof.instances.core.arguments import Pointer
from ckprof.instances.core.target import Target
from ckprof.instances.device.dot import precision_of
from ckprof.instances.device.fusion import to_tf32
from ckprof.instances.device.im2col import Divisor, divide, divisor
from ckprof.instances.device.overlap import overlaps_launches, release_next
from ckprof.instances.kernels.depthwise.toeplitz.algorithm import ToeplitzDepthwise
from ckprof.instances.kernels.depthwise.toeplitz.boxes import digits_of
from ckprof.instances.runtime.calls import KernelCall, compiled_in
from ckprof.ops import Problem

_ELEMENTS = tl.constexpr(1024)


class Filter(NamedTuple):
    """`shape` is a group's lines: the outer axes' positions, the copies and their length.

    Along each axis the lines start at `starts` of the dilated filter.
    A group's first weight is at `first_tap`, and the `pitches` are negative for a reversed filter.
    """

    elements: int
    shape: tuple[Divisor, ...]
    spread: int
    starts: tuple[int, ...]
    taps: int
    first_tap: int
    sizes: tuple[int, ...]
    dilations: tuple[Divisor, ...]
    pitches: tuple[int, ...]


@triton.jit
def toeplitz_lines(
    w: tl.tensor,
    lines: tl.tensor,
    filter: Filter,
    vector: tl.constexpr,
    precision: tl.constexpr,
    overlaps: tl.constexpr,
) -> None:
    if overlaps:
        release_next()
    vectors = tl.program_id(0) * (_ELEMENTS // vector) + tl.arange(0, _ELEMENTS // vector)
    first, within = vectors[:, None] * vector, tl.arange(0, vector)[None, :]
    group, digits = digits_of(first, filter.shape)
    rank: tl.constexpr = len(filter.sizes)
    column = (digits[rank] + within) * filter.spread + digits[rank - 1]
    positions = digits[: rank - 1] + (column,)
    offsets, is_tap = group * filter.taps + filter.first_tap, first < filter.elements
    for a in tl.static_range(rank):
        position = positions[a] + filter.starts[a]
        tap, between = divide(tl.maximum(position, 0), filter.dilations[a])
        is_tap = is_tap & (position >= 0) & (between == 0) & (tap < filter.sizes[a])
        offsets = offsets + tap * filter.pitches[a]
    weights = tl.load(w + offsets, mask=is_tap, other=0.0)
    if precision == "tf32":
        weights = to_tf32(weights)
    tl.store(lines + (first + within), weights, mask=first < filter.elements)


def lines_call(
    algorithm: ToeplitzDepthwise, problem: Problem, target: Target, w: Pointer, lines: Pointer
) -> KernelCall:
    covers, shape = algorithm.covers(problem), algorithm.lines(problem)
    *outer, columns = covers
    reverses = problem.direction == "bwd_data"
    elements = problem.G * prod(shape)
    described = Filter(
        elements,
        tuple(map(divisor, (*(cover.meetings for cover in outer), shape.copies, shape.length))),
        columns.axis.spread,
        tuple(cover.earliest for cover in covers),
        problem.taps,
        (problem.taps - 1) * reverses,
        problem.filter,
        tuple(divisor(cover.axis.dilation) for cover in covers),
        tuple(-pitch if reverses else pitch for pitch in problem.tensors[1].strides[3:]),
    )
    constants = compiled_in(
        (algorithm.vector, precision_of(problem, target), overlaps_launches(target))
    )
    programs = triton.cdiv(elements, _ELEMENTS.value)
    return KernelCall(toeplitz_lines, programs, (w, lines, described, *constants))
