"""Cases with a few NaNs and infinities planted in an activation or a gradient.

An output with such a term must be non-finite, and every other must be right. Which is which follows
from the geometry.
"""

import itertools
import math
import random
from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import torch

from ckprof.ops import bounds
from ckprof.ops.case import Case, Recipe, Reference
from ckprof.ops.data import Inputs
from ckprof.ops.dtypes import INT8
from ckprof.ops.expected import Expected
from ckprof.ops.problem import Problem
from ckprof.ops.tensors import bits_of

_RANDOM_SITES = 4
_MOST_DRAWS = 2
# The extras that are activations.
_RESIDUALS = ("d", "d0")


class Plant(NamedTuple):
    """Along each spatial axis, `taps` meet `site` at `positions` of the other one of x and y."""

    site: tuple[int, ...]
    value: float
    taps: list[list[int]]
    positions: list[list[int]]


def planted(signs: Reference, seed: int) -> Iterator[Recipe]:
    """Each case spoils at most half of the result, unless one value alone spoils more."""
    problem = signs.problem
    compute = problem.signature.types.compute_a
    if compute == INT8:
        return
    # The 8-bit types saturate, so an infinity need not stay one.
    values = (math.nan,) if compute.bytes == 1 else (math.nan, math.inf, math.nan, -math.inf)
    names = problem.signature.by_role("xwy")
    for which, name in enumerate(names[:2]):
        if name == "w":
            continue
        draws: list[list[Plant]] = [[]]
        reaching, spoilt = 0, 0
        for site in _sites(signs.inputs.tensors[which].shape, random.Random(seed)):
            plant = Plant(site, values[reaching % len(values)], *_reach(problem, name, site[3:]))
            outputs = (problem.K if name == "x" else problem.C) * math.prod(map(len, plant.taps))
            if spoilt and outputs and spoilt + outputs > problem.result.elements / 2:
                if len(draws) == _MOST_DRAWS:
                    continue
                draws.append([])
                spoilt = 0
            draws[-1].append(plant)
            reaching, spoilt = reaching + bool(outputs), spoilt + outputs
        yield from (partial(_case, signs, which, plants) for plants in draws)


def _sites(shape: tuple[int, ...], chance: random.Random) -> list[tuple[int, ...]]:
    """Where a tile, a vector or a halo runs on into the next channel, group, row or image."""
    image, group, channel, *last = (size - 1 for size in shape)
    first, middle = [0] * len(last), [end // 2 for end in last]
    beside = [min(at + 1, end) for at, end in zip(middle, last, strict=True)]
    sites = [
        (0, 0, channel, *last),
        (image, group, 0, *middle),
        (image, min(1, group), 0, *first),
        (image // 2, group // 2, channel, *beside),
        (0, group // 2, channel // 2, *middle[:-1], last[-1]),
        (image // 2, 0, min(1, channel), *beside[:-1], 0),
        (image, group, channel, *last),
        (0, 0, 0, *first),
        *(tuple(map(chance.randrange, shape)) for _ in range(_RANDOM_SITES)),
    ]
    return list(dict.fromkeys(sites))


def _reach(
    problem: Problem, name: str, position: tuple[int, ...]
) -> tuple[list[list[int]], list[list[int]]]:
    taps: list[list[int]] = [[] for _ in position]
    others: list[list[int]] = [[] for _ in position]
    for axis, at in enumerate(position):
        for tap in range(problem.filter[axis]):
            offset = tap * problem.dilation[axis] - problem.left_pad[axis]
            if name == "x":
                other, between = divmod(at - offset, problem.stride[axis])
                meets = not between and 0 <= other < problem.output[axis]
            else:
                other = at * problem.stride[axis] + offset
                meets = 0 <= other < problem.input[axis]
            if meets:
                taps[axis].append(tap)
                others[axis].append(other)
    return taps, others


def _case(signs: Reference, which: int, plants: list[Plant]) -> Case:
    problem, sums, unjudged = signs.problem, signs.sums.clone(), None
    operands = [signs.inputs.a, signs.inputs.b]
    operands[which] = operands[which].clone()
    if problem.direction == "bwd_weight" and which == 0:
        unjudged = torch.zeros(sums.shape[:2], dtype=torch.bool, device=sums.device)
    for site, value, *reach in plants:
        _plant(operands[which], site, value)
        image, group, channel = site[:3]
        taps, positions = (_grid(lists, sums.device) for lists in reach)
        if problem.direction == "fwd":
            # A fused function may tell +Inf from -Inf.
            weights = operands[1][group, :, channel].to(sums.dtype)[taps]
            sums[image, group][positions] += value * weights
        elif problem.direction == "bwd_data":
            sums[image, group][positions] = math.nan
        elif unjudged is None:
            sums[group, :, channel][taps] = math.nan
        else:
            sums[group, channel][taps] = math.nan
            # This filter's other taps meet the value on the padding.
            unjudged[group, channel] = True
    if unjudged is not None:
        unjudged = unjudged.view(*unjudged.shape, *[1] * (1 + problem.rank))
    extras = tuple(itertools.starmap(_with_nan, _named_extras(signs)))
    tolerance = bounds.for_signs(problem, signs.deviation)
    expected = Expected(problem, sums, extras, tolerance, planted=True, unjudged=unjudged)
    return Case(Inputs(operands[0], operands[1], extras), expected)


def _plant(tensor: torch.Tensor, site: tuple[int, ...], value: float) -> None:
    if math.isnan(value) and tensor.itemsize > 1:
        # The NaN that a GPU makes, with every bit set. Rounding it by an integer add gives zero.
        bits = bits_of(tensor)
        bits[site] = torch.iinfo(bits.dtype).max
    else:
        tensor[site] = value


def _grid(lists: list[list[int]], device: torch.device) -> tuple[slice | torch.Tensor, ...]:
    """An index of every channel at these spatial positions."""
    indices = [torch.tensor(items, dtype=torch.long, device=device) for items in lists]
    return (slice(None), *torch.meshgrid(indices, indexing="ij"))


def _named_extras(signs: Reference) -> Iterator[tuple[str, torch.Tensor]]:
    fused = signs.problem.fused
    return zip(fused.extras if fused else (), signs.inputs.extras, strict=True)


def _with_nan(name: str, extra: torch.Tensor) -> torch.Tensor:
    if name in _RESIDUALS:
        extra = extra.clone()
        extra[tuple(size // 3 for size in extra.shape)] = math.nan
    return extra
