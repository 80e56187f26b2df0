"""Compute again, from the definition, the results that a kernel has left as NaN.

Some kernels multiply by zeros that are no term of the convolution: between merged groups, in a
folded filter, past the edge of y. Zero times Inf or NaN is NaN, so one such value would spoil
results that do not depend on it. Those kernels test their sums once, and mend what they stored
only if the test fails. Finite data pays for the test alone.
"""

from math import prod
from typing import Any, NamedTuple

import triton
import triton.language as tl

from ckprof.instances.core.arguments import Operands
from ckprof.instances.device.fusion import Fusion, Place, finish, load_operand
from ckprof.instances.device.im2col import Divisor, divide, divisor
from ckprof.ops import Problem

_X, _W, _Y = map(tl.constexpr, range(3))
# Between two looks at whether anything is left to mend, each thread adds this many terms.
_TERMS_A_LOOK = tl.constexpr(16)
# The results of a portable tile that are mended at once.
_TILE_LANES = tl.constexpr(128)


class Definition(NamedTuple):
    """The problem as it was given. `tensors` and their `strides` are of x, w and y, of which it
    `computes` one.

    `result` is each axis's stride and size. A term's number counts through `term_sizes`, fastest
    first. Each of `axes` is the input's size, the output's, the stride, the dilation and the pad.
    """

    tensors: Any
    strides: Any
    result: Any
    terms: int
    term_sizes: tuple[Divisor, ...]
    axes: Any
    computes: Any


def definition_of(problem: Problem, operands: Operands, needed: bool) -> Definition | Any:
    """A constant None unless it is `needed`. Integers have no NaN."""
    if not needed or problem.dtype == "int8":
        return tl.constexpr(None)
    sizes = {
        "fwd": (problem.C, *problem.filter[::-1]),
        "bwd_data": (problem.K, *problem.filter[::-1]),
        "bwd_weight": (*problem.output[::-1], problem.N),
    }[problem.direction]
    result, strides = problem.result, map(divisor, problem.stride)
    axes = (problem.input, problem.output, strides, problem.dilation, problem.left_pad)
    return Definition(
        operands[:3],
        tuple(spec.strides for spec in problem.tensors),
        tuple(zip(map(divisor, result.strides), map(divisor, result.shape), strict=True)),
        prod(sizes),
        tuple(map(divisor, sizes)),
        tuple(zip(*axes, strict=True)),
        tl.constexpr(problem.signature.by_role(range(3))[2]),
    )


@triton.jit
def is_suspect(sums: tl.tensor) -> tl.tensor:
    """Whether any is Inf or NaN."""
    # Reducing an axis at a time crashes Triton 3.6 for sm_100.
    return tl.sum((sums * 0.0).reshape(sums.numel), 0) != 0.0


@triton.jit
def _any(flags: tl.tensor) -> tl.tensor:
    return tl.max(flags.to(tl.int32), 0) > 0


@triton.jit
def _offset(indices: tl.tuple, strides: tl.tuple) -> tl.tensor:
    offset = 0
    for axis in tl.static_range(len(indices)):
        offset += indices[axis] * strides[axis]
    return offset


@triton.jit
def _product(
    at: tl.tuple, term: tl.tensor, wanted: tl.tensor, definition: Definition, fusion: Fusion
) -> tl.tensor:
    """Term number `term` of the result that has the indices `at`, or zero if it is on padding."""
    wanted = wanted & (term < definition.terms)
    digits: tl.tuple = ()
    for i in tl.static_range(len(definition.term_sizes)):
        term, digit = divide(term, definition.term_sizes[i])
        digits = (digit,) + digits
    if definition.computes == _Y:
        n, g, k, c = at[0], at[1], at[2], digits[len(digits) - 1]
    elif definition.computes == _X:
        n, g, k, c = at[0], at[1], digits[len(digits) - 1], at[2]
    else:
        n, g, k, c = digits[0], at[0], at[1], at[2]
    in_x: tl.tuple = (n, g, c)
    in_w: tl.tuple = (g, k, c)
    in_y: tl.tuple = (n, g, k)
    for a in tl.static_range(len(definition.axes)):
        inputs, outputs, stride, dilation, pad = definition.axes[a]
        if definition.computes == _X:
            tap, position = digits[a], at[3 + a]
            start = position + pad - tap * dilation
            output, between = divide(tl.maximum(start, 0), stride)
            wanted = wanted & (start >= 0) & (between == 0)
        else:
            if definition.computes == _Y:
                tap, output = digits[a], at[3 + a]
            else:
                tap, output = at[3 + a], digits[1 + a]
            position = output * stride.value + tap * dilation - pad
        wanted = wanted & (position >= 0) & (position < inputs) & (output < outputs)
        in_x, in_w, in_y = in_x + (position,), in_w + (tap,), in_y + (output,)
    indices = (in_x, in_w, in_y)
    first: tl.constexpr = _X if definition.computes == _Y else _Y
    second: tl.constexpr = _X if definition.computes == _W else _W
    offsets = _offset(indices[first], definition.strides[first])
    left = load_operand(definition.tensors[first], 0, offsets, wanted, fusion, 0)
    offsets = _offset(indices[second], definition.strides[second])
    right = load_operand(definition.tensors[second], 0, offsets, wanted, fusion, 1)
    return left.to(tl.float32) * right.to(tl.float32)


@triton.jit
def mend(
    offsets: tl.tensor, inside: tl.tensor, lanes: tl.tensor, definition: Definition, fusion: Fusion
) -> None:
    """Of the results at these offsets, those that are NaN. All three are vectors.

    `lanes` count from 0. Each takes a result of its own, except in the weight gradient, whose sums
    are long: there all the offsets are equal, and the lanes share the terms.
    """
    shared: tl.constexpr = definition.computes == _W
    pointers = definition.tensors[definition.computes] + offsets
    stored = tl.load(pointers, mask=inside, other=0.0, cache_modifier=".cg").to(tl.float32)
    wanted = stored != stored
    if _any(wanted):
        at: tl.tuple = ()
        for axis in tl.static_range(len(definition.result)):
            stride, size = definition.result[axis]
            at = at + (divide(divide(offsets, stride)[0], size)[1],)
        step: tl.constexpr = lanes.shape[0] if shared else 1
        total = (lanes * 0).to(tl.float32)
        first = 0
        while first < definition.terms:
            stop = tl.minimum(first + _TERMS_A_LOOK * step, definition.terms)
            for term in range(first, stop, step):
                total += _product(at, term + lanes * shared, wanted, definition, fusion)
            # A sum that has met a NaN of its own stays NaN.
            settled = _any(total != total) if shared else not _any(wanted & (total == total))
            first = tl.where(settled, definition.terms, stop)
        if shared:
            total, wanted = tl.sum(total, 0) + (lanes * 0).to(tl.float32), wanted & (lanes == 0)
        place = Place(offsets, wanted, at[1] * definition.result[2][1].value + at[2], wanted)
        tl.store(pointers, finish(total, fusion, place, pointers.dtype.element_ty), mask=wanted)


@triton.jit
def mend_tile(
    sums: tl.tensor,
    corner: tl.tuple,
    columns: tl.constexpr,
    locate: tl.constexpr,
    where: tl.tuple,
    definition: Definition,
    fusion: Fusion,
) -> None:
    """After a portable kernel has stored `sums`: a tile of `columns`, from this `corner` on.

    `locate(rows, columns, *where)` is the `Place` of some results.
    """
    if definition is not None and is_suspect(sums):
        tl.debug_barrier()
        lanes = tl.arange(0, min(_TILE_LANES, sums.numel))
        for first in range(0, sums.numel, _TILE_LANES):
            down, across = (first + lanes) // columns, (first + lanes) % columns
            place = locate(corner[0] + down, corner[1] + across, *where)
            mend(place.offsets, place.inside, lanes, definition, fusion)
