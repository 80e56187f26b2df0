"""Each direction as a GEMM, cut into tiles, and how many parts its sums should have.

| direction  | rows                      | columns        | reduction          |
| fwd        | output pixels             | K              | (tap, C)           |
| bwd_data   | input pixels of one phase | C              | (phase's tap, K)   |
| bwd_weight | K                         | (tap, C)       | output pixels      |

A phase is the input positions that are equal modulo the stride: the same taps reach them all.
"""

import functools
from math import ceil, isqrt, prod
from typing import NamedTuple

from ckprof.instances.core.contract import Splitting
from ckprof.instances.core.costs import Work
from ckprof.ops import Problem

# What these take, in reduction steps: starting a part and storing its tile of sums, loading such a
# tile in the cast stage, and loading it in the one program that joins all of a tile's parts.
_STEPS_TO_STORE, _STEPS_TO_CAST, _STEPS_TO_JOIN = 4, 3, 2
_MOST_WAVES = 8


class Tiling(NamedTuple):
    """`steps` are the longest reduction's."""

    row_tiles: int
    column_tiles: int
    groups: int
    phases: int
    steps: int

    @property
    def tiles(self) -> int:
        return self.row_tiles * self.column_tiles * self.groups * self.phases

    def splitting(self, slots: int, two_stage: bool, part_bytes: int) -> Splitting:
        auto = _quickest_factor(self.tiles, self.steps, slots, two_stage)
        return Splitting(auto, self.steps, part_bytes)

    @property
    def shortest_share(self) -> int:
        """Below this many steps a part, joining a tile's parts costs more than cutting it saves."""
        return isqrt(self.steps * _STEPS_TO_JOIN)


# An instance is asked for its splitting several times for each factor that it is offered at.
@functools.lru_cache(maxsize=256)
def _quickest_factor(tiles: int, steps: int, slots: int, two_stage: bool) -> int:
    """The factor that ends soonest on a device that runs `slots` programs at once."""

    def cost(parts: int) -> float:
        waves = tiles * parts / slots
        joining = waves * _STEPS_TO_CAST if two_stage else (parts > 1) * parts * _STEPS_TO_JOIN
        return ceil(waves) * (cdiv(steps, parts) + _STEPS_TO_STORE) + joining

    return min(range(1, min(steps, cdiv(_MOST_WAVES * slots, tiles)) + 1), key=cost)


def phase_counts(problem: Problem) -> tuple[int, ...]:
    return tuple(map(min, problem.stride, problem.input))


def phase_extents(problem: Problem) -> tuple[int, ...]:
    """The positions of the largest phase."""
    return tuple(map(cdiv, problem.input, problem.stride))


def tiling_of(problem: Problem, tile: tuple[int, int, int]) -> Tiling:
    rows, columns, depth = tile
    flat, phases = problem.taps * problem.C, 1
    if problem.direction == "fwd":
        height, width, steps = problem.pixels, problem.K, cdiv(flat, depth)
    elif problem.direction == "bwd_weight":
        height, width, steps = problem.K, flat, cdiv(problem.pixels, depth)
    else:
        height, width = problem.N * prod(phase_extents(problem)), problem.C
        steps = prod(problem.phase_filter) * cdiv(problem.K, depth)
        phases = prod(phase_counts(problem))
    return Tiling(cdiv(height, rows), cdiv(width, columns), problem.G, phases, steps)


def tiled_work(
    problem: Problem, tile: tuple[int, int, int], tiles: int | None = None, streamed: bool = False
) -> Work:
    tiling = tiling_of(problem, tile)
    # The phases share out the taps.
    of_data = problem.direction == "bwd_data"
    steps = problem.taps * cdiv(problem.K, tile[2]) if of_data else tiling.steps
    return Work(tiling.tiles // tiling.phases * steps * prod(tile), tile[:2], tiles, streamed)


def cdiv(dividend: int, divisor: int) -> int:
    return -(-dividend // divisor)
