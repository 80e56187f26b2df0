"""The weight gradient as a product of two matrices of windows, summed over their rows."""

from math import prod
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from ckprof.instances.core.arguments import Multiple, Operands, Pointer, Table
from ckprof.instances.core.costs import Work
from ckprof.instances.core.target import Target
from ckprof.instances.device.dot import multiply_add, precision_of, steps_between
from ckprof.instances.device.im2col import Divisor, divide, divisor
from ckprof.instances.device.overlap import overlaps_launches, release_next
from ckprof.instances.device.partials import Order, cast_call, sums_in
from ckprof.instances.device.repack import repacked
from ckprof.instances.device.views import Matrix, column_part, load_part, matrix_of, row_part
from ckprof.instances.kernels.gemm.dual import SUMS_A_STORE, DualGemm
from ckprof.instances.planning.tiling import cdiv
from ckprof.instances.planning.views import View
from ckprof.instances.runtime.calls import KernelCall, compiled_in
from ckprof.ops import Problem

_PADDING = -1


class Tuning(NamedTuple):
    """Compiled in. The second operand may be `rounded` to tf32 already."""

    rows: int
    columns: int
    depth: int
    swap: bool
    rounded: bool
    overlaps: bool
    precision: str


class Operand(NamedTuple):
    tensor: Pointer
    matrix: Matrix


class Sizes(NamedTuple):
    """A part is `share` steps. Each of its groups has `height` x `width` sums: y's x x's."""

    column_tiles: Divisor
    row_tiles: Divisor
    groups: Divisor
    steps: int
    share: int
    height: int
    width: int


@triton.jit
def dual_weight(a: Operand, b: Operand, partials: tl.tensor, sizes: Sizes, tuning: Tuning) -> None:
    if tuning.overlaps:
        release_next()
    rest, column_tile = divide(tl.program_id(0), sizes.column_tiles)
    product, row_tile = divide(rest, sizes.row_tiles)
    part, group = divide(product, sizes.groups)
    rows = row_tile * tuning.rows + tl.arange(0, tuning.rows)[:, None]
    columns = column_tile * tuning.columns + tl.arange(0, tuning.columns)[None, :]
    of_a, of_b = column_part(rows, a.matrix), column_part(columns, b.matrix)

    total = tl.zeros((tuning.rows, tuning.columns), tl.float32)
    first, steps = steps_between(part * sizes.share, (part + 1) * sizes.share, sizes.steps)
    for step in range(steps):
        pixels = (first + step) * tuning.depth + tl.arange(0, tuning.depth)
        left = load_part(a.tensor, row_part(pixels[None, :], group, a.matrix), of_a, a.matrix, True)
        right = load_part(
            b.tensor, row_part(pixels[:, None], group, b.matrix), of_b, b.matrix, False
        )
        total = multiply_add(left, right, total, tuning.precision, False, tuning.rounded)

    if tuning.swap:
        down, across = columns, rows
    else:
        down, across = rows, columns
    partials += product.to(tl.int64) * (sizes.height * sizes.width)
    inside = (down < sizes.height) & (across < sizes.width)
    tl.store(partials + (down * sizes.width + across), total, mask=inside)


def _places(view: View, axis: int, count: int, problem: Problem) -> torch.Tensor:
    """Where the first `count` columns lie in w, whose `axis` has the view's channels."""
    w, columns = problem.result, torch.arange(count, dtype=torch.int32, device="cpu")
    if view.taps_fastest:
        channels, taps = columns // view.taps, columns % view.taps
    else:
        channels, taps = columns % view.channels, columns // view.channels
    # A repacked operand may have more channels than w.
    exists = (columns < view.columns) & (channels < w.shape[axis])
    places = channels * w.strides[axis]
    for span, pitch in zip(view.spans[::-1], w.strides[::-1], strict=False):
        places, taps = places + taps % span.taps * pitch, taps // span.taps
    return places.where(exists, _PADDING)


def _order(algorithm: DualGemm, problem: Problem) -> Order | None:
    """None if a part lies like w already."""
    (x, y), (height, width) = algorithm.views(problem), algorithm.part_shape(problem)
    rows, columns = _places(y, 1, height, problem), _places(x, 2, width, problem)
    if rows.tolist() == [*range(0, height * width, width)] and columns.tolist() == [*range(width)]:
        return None
    sizes = (divisor(width), divisor(height), 0, problem.result.strides[0])
    return Order(Table(columns), *sizes, row_places=Table(rows))


def dual_calls(
    algorithm: DualGemm, problem: Problem, target: Target, operands: Operands
) -> list[KernelCall]:
    packing, tiling, parts = algorithm.packing(problem), algorithm.tiling(problem), operands.split_k
    copies, (x, _, y, workspace, _, _) = repacked(packing, operands, target)
    of_x, of_y = (matrix_of(view.in_runs()) for view in algorithm.views(problem))
    pair = (Operand(y, of_y), Operand(x, of_x))
    partials, precision = sums_in(workspace, problem), precision_of(problem, target)
    height, width = algorithm.part_shape(problem)
    sizes = Sizes(
        *(divisor(tiling.column_tiles), divisor(tiling.row_tiles), divisor(tiling.groups)),
        *(tiling.steps, cdiv(tiling.steps, parts), height, Multiple(width, SUMS_A_STORE)),
    )
    tuning = Tuning(
        *algorithm.tile,
        swap=algorithm.swap,
        rounded=packing.copies and precision == "tf32",
        overlaps=overlaps_launches(target),
        precision=precision,
    )
    call = KernelCall(
        dual_weight,
        tiling.tiles * parts,
        (*(pair[::-1] if algorithm.swap else pair), partials, sizes, compiled_in(tuning)),
        algorithm.options(target),
        work=Work(tiling.tiles * tiling.steps * prod(algorithm.tile), algorithm.tile[:2]),
    )
    # In a mirror, the padding of y meets values of x.
    order = _order(algorithm, problem)
    cast = cast_call(problem, target, partials, operands, order, added_zeros=algorithm.mirror > 0)
    return [*copies, call, cast]
