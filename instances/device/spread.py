"""The data gradient of a strided 1x1 filter: that of stride 1, spread out among zeros.

With the channels first, a matrix kernel would store each of these elements on its own.
"""

from math import prod

import triton
import triton.language as tl

from ckprof.instances.core.arguments import Multiple, Pointer
from ckprof.instances.device.im2col import divide, divisor
from ckprof.instances.planning.packing import VECTOR_BYTES
from ckprof.instances.runtime.calls import KernelCall
from ckprof.ops import Problem

_BLOCK = tl.constexpr(2048)


@triton.jit
def spread(compact: tl.tensor, x: tl.tensor, elements: int, axes: tl.tuple, pixels: int) -> None:
    """`axes` are x's size, the stride and `compact`'s pitch, innermost first."""
    offsets = tl.program_id(0) * _BLOCK + tl.arange(0, _BLOCK)
    rest, source, reached = offsets, 0, offsets < elements
    for a in tl.static_range(len(axes)):
        rest, position = divide(rest, axes[a][0])
        place, phase = divide(position, axes[a][1])
        source, reached = source + place * axes[a][2], reached & (phase == 0)
    values = tl.load(compact + (rest * pixels + source), mask=reached, other=0)
    tl.store(x + offsets, values, mask=offsets < elements)


def spread_call(problem: Problem, compact: Pointer, x: Pointer) -> KernelCall:
    pitches = (prod(problem.output[a + 1 :]) for a in range(len(problem.output)))
    axes = zip(map(divisor, problem.input), map(divisor, problem.stride), pitches, strict=True)
    elements, vector = problem.result.elements, VECTOR_BYTES // x.itemsize
    count = Multiple(elements, 1 if elements % vector else vector)
    arguments = (compact, x, count, tuple(axes)[::-1], prod(problem.output))
    return KernelCall(spread, triton.cdiv(elements, _BLOCK.value), arguments)
