"""Signs with no zeros whose sums stay small at any length, so that the loss of one term shows.

One operand is constant along the axes that are summed over. In the other, each term has a partner
of the opposite sign that falls in the same sums.
"""

import itertools

import torch
from torch import Tensor

from ckprof.ops.problem import Problem


def summed_axes(problem: Problem) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """The axes along which the terms cancel: of the balanced operand, and of the constant one.

    The balanced one is w, or for its gradient y.
    """
    if problem.direction == "bwd_weight":
        axes = (0, *range(3, 3 + problem.rank))
        return axes, axes
    return (2 if problem.direction == "fwd" else 1,), (2,)


def balanced(problem: Problem, signs: Tensor, random: torch.Generator) -> Tensor:
    """From random int8 signs, ones whose total over each box of partners is 1, 2 or 3 in size."""
    partners, side = signs, signs
    starts = []
    axes = summed_axes(problem)[0]
    for axis in axes:
        cuts = _cuts(problem, axis, signs.shape[axis])
        partner = torch.cat([_pairing(*run, random) for run in itertools.pairwise(cuts)])
        ahead = (partner - torch.arange(len(partner), device=signs.device)).sign().to(torch.int8)
        shape = [-1 if i == axis else 1 for i in range(signs.dim())]
        partners = partners.index_select(axis, partner)
        side = torch.where(ahead.view(shape) != 0, ahead.view(shape), side)
        starts.append(cuts[:-1])
    # Partners have the same product, and opposite sides.
    result = partners.mul_(signs).mul_(side)
    # If a box came to nothing, so would the loss of all of it.
    grids = torch.meshgrid([torch.tensor(s, device=signs.device) for s in starts], indexing="ij")
    result.movedim(axes, tuple(range(len(axes))))[grids] *= -1
    return result


def _cuts(problem: Problem, axis: int, size: int) -> list[int]:
    """The ends of an axis, and the output positions at which a tap enters or leaves the padding."""
    cuts = {0, size}
    if (spatial := axis - 3) >= 0:
        for tap, edge in itertools.product(
            range(problem.filter[spatial]), (0, problem.input[spatial])
        ):
            offset = edge + problem.left_pad[spatial] - tap * problem.dilation[spatial]
            cuts.add(min(max(-(-offset // problem.stride[spatial]), 0), size))
    return sorted(cuts)


def _pairing(start: int, stop: int, random: torch.Generator) -> Tensor:
    """Each position's mirror image in a random point. Only one of an odd number is its own."""
    length = stop - start
    point = torch.randint(length, (), generator=random, device=random.device) * 2 + 1
    return (point - torch.arange(length, device=random.device)).remainder_(length).add_(start)
