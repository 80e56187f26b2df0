"""Each direction as a GEMM, cut into tiles, and how many parts its sums should have.

| direction  | rows                      | columns        | reduction          |
| fwd        | output pixels             | K              | (tap, C)           |
| bwd_data   | input pixels of one phase | C              | (phase's tap, K)   |
| bwd_weight | K                         | (tap, C)       | output pixels      |

A phase is the input positions that are equal modulo the stride: the same taps reach them all.
"""

from math import isqrt, prod
from typing import NamedTuple

from ckprof.instances.contract import Splitting
from ckprof.ops import Problem

# A part shorter than this spends most of its time filling the pipeline and storing.
_FEWEST_STEPS = 4
# Adding one part's tile of sums, on one multiprocessor, takes about as long as this many steps.
_STEPS_TO_JOIN = 2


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
        """Fill the device's `slots`. Within one launch a single program joins a tile's parts."""
        worthwhile = (
            self.steps // _FEWEST_STEPS if two_stage else isqrt(self.steps // _STEPS_TO_JOIN)
        )
        parts = max(1, min(slots // self.tiles, worthwhile))
        return Splitting(cdiv(self.steps, cdiv(self.steps, parts)), self.steps, part_bytes)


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


def cdiv(dividend: int, divisor: int) -> int:
    return -(-dividend // divisor)
