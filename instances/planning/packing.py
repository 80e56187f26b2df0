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
# Three bf16 values hold the 24 bits of an fp32.
PLANES = 3
_ALIGNMENT = 256


@dataclass(frozen=True)
class Packing:
    """For each of x, w and y: the problem in which the kernel finds it, and how it gets there.

    A copy is the im2col matrix of its view. A view is None where the tensor serves as it is.
    With `merged` groups seen as one, w is copied onto the diagonal of a larger filter of zeros.
    Those, and the taps that round a folded filter up, are `added_zeros`: see `mending`.
    If it `transposes_w`, the copy of w has K innermost. With several `planes`, an fp32 operand is
    copied as that many bf16 ones, which follow each other like further groups. `fold` is a weight
    gradient's, as `_fold_of` gives it.
    """

    seen: tuple[Problem, Problem, Problem]
    views: tuple[Problem | None, Problem | None, Problem | None] = (None, None, None)
    merged: int = 1
    added_zeros: bool = False
    transposes_w: bool = False
    planes: int = 1
    fold: tuple[int, int] = (1, 0)

    @classmethod
    def none(cls, problem: Problem) -> Self:
        return cls((problem, problem, problem))

    @property
    def inner(self) -> Problem:
        """Forward, x and w are both this problem's, and it has the same output."""
        return self.seen[0]

    def stored(self, index: int) -> Problem:
        """As `seen`, with the planes of a copy among its groups."""
        seen, split = self.seen[index], self.planes > 1 and self.views[index]
        return replace(seen, G=self.planes * seen.G) if split else seen

    @property
    def gathered_index(self) -> int:
        """Of the tensor that the kernel sees as an im2col matrix: x, or y for the data gradient."""
        return 2 if self.inner.direction == "bwd_data" else 0

    @property
    def gathered(self) -> TensorSpec:
        return self.stored(self.gathered_index).tensors[self.gathered_index]

    @property
    def copies(self) -> bool:
        return any(self.views)

    @property
    def sizes(self) -> list[int]:
        """The bytes of workspace that x, w and y take."""
        return [
            aligned(self.stored(index).tensors[index].bytes) if view else 0
            for index, view in enumerate(self.views)
        ]

    def with_tensor(self, index: int, seen: Problem, view: Problem | None) -> Self:
        problems, views = list(self.seen), list(self.views)
        problems[index], views[index] = seen, view
        return replace(self, seen=tuple(problems), views=tuple(views))  # type: ignore[arg-type]

    def copying(self, index: int) -> Self:
        """With this tensor copied even if it could serve as it is. A copy rounds, or splits."""
        seen = self.seen[index]
        if self.views[index]:
            return self
        return self.with_tensor(index, replace(seen, layout="NHWGC"), _whole_view(seen, index))


def aligned(size: int) -> int:
    """The bytes that a tensor of this size takes in the workspace."""
    return _round_up(size, _ALIGNMENT)


def why_not_packing(problem: Problem) -> str | None:
    channels = problem.C if problem.direction == "fwd" else min(problem.C, problem.K)
    if problem.G > 1 and 2 * channels < _vector(problem):
        return "padding each group's channels to a whole vector would more than double them"
    return None


@functools.lru_cache(maxsize=16)
def packing_of(problem: Problem) -> Packing:
    return _forward(problem) if problem.direction == "fwd" else _gradient(problem)


@functools.lru_cache(maxsize=16)
def hopper_packing(problem: Problem) -> Packing:
    """For a kernel that honours `transposes_w`."""
    packing = packing_of(problem)
    if not _transposes_w(problem):
        return packing
    seen = replace(problem, C=_round_up(problem.K, _vector(problem)), K=problem.C, layout="NHWGC")
    # A group's filters are the channels of one channels-first image.
    image = _view(problem, problem.G, 1, [problem.C * problem.taps], [1], "NGCHW_GKCYX")
    return replace(packing.with_tensor(1, seen, replace(image, C=problem.K)), transposes_w=True)


@functools.lru_cache(maxsize=16)
def planes_packing(problem: Problem, folds: bool) -> Packing:
    """Both operands of an fp32 problem as planes of bf16."""
    twin = replace(problem, dtype="bf16", fused=None)
    packing = (folded_packing if folds else packing_of)(twin)
    for index in problem.signature.by_role(range(3))[:2]:
        packing = packing.copying(index)
    x, w, y = (view and replace(view, dtype="fp32") for view in packing.views)
    return replace(packing, views=(x, w, y), planes=PLANES)


@functools.lru_cache(maxsize=64)
def merged_packing(problem: Problem, width: int) -> Packing:
    """See as one the most groups that fit `width` channels, in whole vectors. In NHWGC, x and y
    then serve as they are."""
    vector = _vector(problem)
    vectors = (vector, 1 if problem.direction == "fwd" else vector)
    merged = groups_to_merge(problem, (width, width), vectors)
    if merged == 1 or problem.layout != "NHWGC" or _transposes_w(problem):
        return hopper_packing(problem)
    seen = as_wide_groups(problem, merged)
    return Packing((seen, seen, seen), (None, _whole_view(problem, 1), None), merged, True)


def narrow_packing(problem: Problem) -> Packing:
    """For a forward kernel that reads x where it lies, and pads its channels as it loads them."""
    wide = replace(problem, C=_round_up(problem.C, _vector(problem)), layout="NHWGC")
    moves_w = wide.C != problem.C or problem.taps_innermost
    return Packing(
        (problem, wide, problem), (None, _whole_view(problem, 1) if moves_w else None, None)
    )


@functools.lru_cache(maxsize=16)
def folded_packing(problem: Problem) -> Packing:
    """For a weight gradient whose sums are put in place afterwards, so that x may be folded."""
    plain, fold = _gradient(problem), _fold_of(problem)
    if fold[0] == 1:
        return plain
    folded = _forward(problem)
    return replace(plain.with_tensor(0, folded.inner, folded.views[0]), fold=fold)


def _fold_of(problem: Problem) -> tuple[int, int]:
    """How many taps of a filter's row become one, and how many taps of zeros lead the row."""
    stride = problem.stride[-1]
    # A window must reach the input, or the folded input would be empty.
    reaches = problem.left_pad[-1] < problem.filter[-1]
    folds = problem.dilation[-1] == 1 and stride <= problem.filter[-1] and reaches
    fold = stride if problem.C < _vector(problem) and folds else 1
    return fold, -problem.left_pad[-1] % fold


def _transposes_w(problem: Problem) -> bool:
    """Matrix units read an operand of 32 bits only along the reduction, which here is K."""
    return problem.direction == "bwd_data" and problem.signature.elements[0].bytes == 4


def _gradient(problem: Problem) -> Packing:
    vector, first = _vector(problem), not problem.signature.channels_last
    C, K = _round_up(problem.C, vector), _round_up(problem.K, vector)
    packing, last = Packing.none(problem), replace(problem, layout="NHWGC")
    if problem.direction == "bwd_weight" and (first or C != problem.C):
        steps = _kept_steps(problem)
        view = _view(problem, problem.G, problem.N, problem.input, steps, problem.layout)
        stride = tuple(map(operator.floordiv, problem.stride, steps))
        packing = packing.with_tensor(0, replace(last, C=C, input=view.output, stride=stride), view)
    if problem.direction == "bwd_data" and (C != problem.C or problem.taps_innermost):
        packing = packing.with_tensor(1, replace(last, C=C), _whole_view(problem, 1))
    if first or K != problem.K:
        packing = packing.with_tensor(2, replace(last, K=K), _whole_view(problem, 2))
    return packing


def _kept_steps(problem: Problem) -> list[int]:
    """Along an axis with one tap and no padding, a copy keeps only the pixels that are read."""
    axes = zip(problem.filter, problem.left_pad, problem.right_pad, problem.stride, strict=True)
    return [stride if (taps, left, right) == (1, 0, 0) else 1 for taps, left, right, stride in axes]


def _forward(problem: Problem) -> Packing:
    vector = _vector(problem)
    ragged = problem.C % vector != 0
    if problem.signature.channels_last and not ragged:
        return Packing.none(problem)
    steps = _kept_steps(problem)
    fold, shift = _fold_of(problem)
    left = cdiv(problem.left_pad[-1], fold)
    steps[-1] *= fold
    x_view = _view(problem, problem.G, problem.N, problem.input, steps, problem.layout)
    w_view = _whole_view(problem, 1)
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


def _whole_view(problem: Problem, index: int) -> Problem:
    """Of x, w or y. Each of w's filters is an image."""
    if index == 1:
        layout = "NGCHW_GKCYX" if problem.layout == "NGCHW_GKCYX" else "NHWGC"
        return _view(problem, 1, problem.G * problem.K, problem.filter, [1], layout)
    N, G, channels, *sizes = problem.tensors[index].shape
    return replace(_view(problem, G, N, sizes, [1], problem.layout), C=channels)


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
