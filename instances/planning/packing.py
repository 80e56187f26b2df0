"""Restate a convolution so that a matrix kernel can load it in whole channels-last vectors.

The operands are copied into the workspace, inside the timed launch, and only if they need it:
channels-first ones are transposed, and channels are padded with zeros. With a tiny C, such as a
stem's, the pixels of one stride are first folded into channels, leaving less to pad.
"""

import functools
import operator
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

from ckprof.instances.planning.merging import as_wide_groups, groups_to_merge
from ckprof.instances.planning.tiling import cdiv
from ckprof.ops import Problem
from ckprof.ops.layouts import TensorSpec

VECTOR_BYTES = 16
_ALIGNMENT = 256


@dataclass(frozen=True)
class Packing:
    """For each of x, w and y: the problem in which the kernel finds it, and how it gets there.

    A copy is the im2col matrix of its view. A view is None where the tensor serves as it is.
    With `merged` groups seen as one, w is copied onto the diagonal of a larger filter of zeros.
    Those, and the taps that round a folded filter up, are `added_zeros`: see `mending`.
    """

    seen: tuple[Problem, Problem, Problem]
    views: tuple[Problem | None, Problem | None, Problem | None] = (None, None, None)
    merged: int = 1
    added_zeros: bool = False

    @classmethod
    def none(cls, problem: Problem) -> Self:
        return cls((problem, problem, problem))

    @property
    def inner(self) -> Problem:
        """Forward, x and w are both this problem's, and it has the same output."""
        return self.seen[0]

    @property
    def gathered(self) -> TensorSpec:
        """The tensor that the kernel sees as an im2col matrix: x, or y for the data gradient."""
        index = 2 if self.inner.direction == "bwd_data" else 0
        return self.seen[index].tensors[index]

    @property
    def copies(self) -> bool:
        return any(self.views)

    @property
    def sizes(self) -> list[int]:
        """The bytes of workspace that x, w and y take."""
        return [
            _round_up(seen.tensors[index].bytes, _ALIGNMENT) if view else 0
            for index, (seen, view) in enumerate(zip(self.seen, self.views, strict=True))
        ]


def why_not_packing(problem: Problem) -> str | None:
    channels = problem.C if problem.direction == "fwd" else min(problem.C, problem.K)
    if problem.G > 1 and 2 * channels < _vector(problem):
        return "padding each group's channels to a whole vector would more than double them"
    return None


@functools.lru_cache(maxsize=16)
def packing_of(problem: Problem, copies_x: bool = False) -> Packing:
    """With `copies_x`, a forward problem's x is copied even if it could serve as it is."""
    return _forward(problem, copies_x) if problem.direction == "fwd" else _gradient(problem)


@functools.lru_cache(maxsize=64)
def merged_packing(problem: Problem, width: int) -> Packing:
    """See as one the most groups that fit `width` channels, in whole vectors. In NHWGC, x and y
    then serve as they are."""
    vector = _vector(problem)
    vectors = (vector, 1 if problem.direction == "fwd" else vector)
    merged = groups_to_merge(problem, (width, width), vectors)
    if merged == 1 or problem.layout != "NHWGC":
        return packing_of(problem)
    seen = as_wide_groups(problem, merged)
    return Packing((seen, seen, seen), (None, _filters_view(problem), None), merged, True)


def narrow_packing(problem: Problem) -> Packing:
    """For a forward kernel that pads x's channels itself, as it loads them."""
    wide = replace(problem, C=_round_up(problem.C, _vector(problem)))
    return Packing((problem, wide, problem), (None, _filters_view(problem), None))


@functools.lru_cache(maxsize=16)
def folded_packing(problem: Problem) -> Packing:
    """For a weight gradient whose sums are put in place afterwards, so that x may be folded."""
    plain = _gradient(problem)
    if fold_of(problem)[0] == 1:
        return plain
    folded = _forward(problem)
    return Packing((folded.inner, problem, plain.seen[2]), (folded.views[0], None, plain.views[2]))


def fold_of(problem: Problem) -> tuple[int, int]:
    """How many taps of a filter's row become one, and how many taps of zeros lead the row."""
    stride = problem.stride[-1]
    # A window must reach the input, or the folded input would be empty.
    reaches = problem.left_pad[-1] < problem.filter[-1]
    folds = problem.dilation[-1] == 1 and stride <= problem.filter[-1] and reaches
    fold = stride if problem.C < _vector(problem) and folds else 1
    return fold, -problem.left_pad[-1] % fold


def _gradient(problem: Problem) -> Packing:
    vector, first = _vector(problem), not problem.signature.channels_last
    ragged = problem.C % vector != 0
    x_view = w_view = y_view = None
    if problem.direction == "bwd_weight" and (first or ragged):
        x_view = _view(problem, problem.G, problem.N, problem.input, [1], problem.layout)
    if problem.direction == "bwd_data" and (ragged or problem.taps_innermost):
        w_view = _filters_view(problem)
    if first or problem.K % vector:
        outputs = _view(problem, problem.G, problem.N, problem.output, [1], problem.layout)
        y_view = replace(outputs, C=problem.K)
    wide_c = replace(problem, C=_round_up(problem.C, vector), layout="NHWGC")
    wide_k = replace(problem, K=_round_up(problem.K, vector), layout="NHWGC")
    seen = (
        wide_c if x_view else problem,
        wide_c if w_view else problem,
        wide_k if y_view else problem,
    )
    return Packing(seen, (x_view, w_view, y_view))


def _forward(problem: Problem, copies_x: bool = False) -> Packing:
    vector = _vector(problem)
    ragged = problem.C % vector != 0
    if problem.signature.channels_last and not ragged and not copies_x:
        return Packing.none(problem)
    # Along an axis with one tap and no padding, only the pixels that the stride lands on are kept.
    axes = zip(problem.filter, problem.left_pad, problem.right_pad, problem.stride, strict=True)
    steps = [
        stride if (taps, left, right) == (1, 0, 0) else 1 for taps, left, right, stride in axes
    ]
    fold, shift = fold_of(problem)
    left = cdiv(problem.left_pad[-1], fold)
    steps[-1] *= fold
    x_view = _view(problem, problem.G, problem.N, problem.input, steps, problem.layout)
    w_view = _filters_view(problem)
    right = problem.right_pad[-1]
    if fold > 1:
        w_view = _folded(w_view, fold, shift, fold - 1)
        reach = problem.output[-1] + w_view.output[-1] - 1 - left
        width = min(reach, cdiv(problem.input[-1], fold))
        x_view = _folded(x_view, fold, 0, max(0, width * fold - problem.input[-1]))
        right = reach - width
    inner = replace(
        problem,
        C=_round_up(fold * problem.C, vector),
        input=x_view.output,
        filter=w_view.output,
        stride=tuple(map(operator.floordiv, problem.stride, steps)),
        left_pad=(*problem.left_pad[:-1], left),
        right_pad=(*problem.right_pad[:-1], right),
        layout="NHWGC",
    )
    moves_w = ragged or problem.taps_innermost
    views = (x_view, w_view if moves_w else None, None)
    return Packing((inner, inner, problem), views, 1, inner.filter[-1] * fold > problem.filter[-1])


def _filters_view(problem: Problem) -> Problem:
    layout = "NGCHW_GKCYX" if problem.layout == "NGCHW_GKCYX" else "NHWGC"
    return _view(problem, 1, problem.G * problem.K, problem.filter, [1], layout)


def _view(
    problem: Problem, G: int, N: int, input: Sequence[int], stride: Sequence[int], layout: str
) -> Problem:
    C, dtype = problem.C, problem.dtype
    return Problem(
        G=G, N=N, K=1, C=C, filter=1, input=input, stride=stride, dtype=dtype, layout=layout
    )


def _folded(view: Problem, fold: int, left: int, right: int) -> Problem:
    zeros = [0] * (view.rank - 1)
    return replace(
        view,
        filter=(*view.filter[:-1], fold),
        stride=(*view.stride[:-1], fold),
        left_pad=(*zeros, left),
        right_pad=(*zeros, right),
    )


def _vector(problem: Problem) -> int:
    return VECTOR_BYTES // problem.signature.elements[0].bytes


def _round_up(size: int, multiple: int) -> int:
    return cdiv(size, multiple) * multiple
