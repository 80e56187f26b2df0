"""Cut a batch that is too large for a kernel's offsets into pieces, which it takes in turn."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from math import gcd, lcm

from ckprof.instances.core.arguments import Operands, Pointer
from ckprof.instances.planning.packing import VECTOR_BYTES
from ckprof.instances.planning.tiling import cdiv
from ckprof.ops import Problem
from ckprof.ops.layouts import TensorSpec

_MOST_PIECES = 64


def pieces_of(problem: Problem, fits: Callable[[Problem], bool]) -> list[Problem]:
    """The fewest that fit, or the problem itself if none do. Each starts at a whole vector."""
    x, _, y = problem.tensors
    if fits(problem) or x.strides[0] * problem.N != x.elements:
        return [problem]
    image_bytes = (spec.bytes // problem.N for spec in (x, y))
    unit = lcm(*(VECTOR_BYTES // gcd(size, VECTOR_BYTES) for size in image_bytes))
    for count in range(2, min(problem.N, _MOST_PIECES) + 1):
        images = min(cdiv(problem.N, count * unit) * unit, problem.N)
        if fits(replace(problem, N=images)):
            starts = range(0, problem.N, images)
            return [replace(problem, N=min(images, problem.N - first)) for first in starts]
    return [problem]


def with_operands(
    problem: Problem, pieces: Sequence[Problem], whole: Operands
) -> Iterator[tuple[Problem, Operands]]:
    """Each piece, with the tensors that have a batch starting at its first image."""

    def moved(pointer: Pointer, spec: TensorSpec) -> Pointer:
        return pointer.after(first * spec.strides[0] * pointer.itemsize)

    (x, _, y), first = problem.tensors, 0
    extents = problem.fused.extras.values() if problem.fused else ()
    for piece in pieces:
        extras = zip(whole.extras, problem.extras, extents, strict=True)
        own = tuple(moved(p, spec) if extent == "full" else p for p, spec, extent in extras)
        yield piece, whole._replace(x=moved(whole.x, x), y=moved(whole.y, y), extras=own)
        first += piece.N
