"""What tuning is told of fitted WAVELET: tiles that fit a problem, and the work of a launch."""

from collections.abc import Iterator, Mapping
from typing import Any

from ckprof.instances.core.target import Target
from ckprof.instances.kernels.hopper.estimate import Load, Step, outside_rows, time_us
from ckprof.instances.kernels.hopper.fitted.algorithm import Fitted
from ckprof.instances.kernels.hopper.fitted.walk import Walk
from ckprof.instances.planning.tiling import cdiv
from ckprof.ops import Problem

_SMALLEST, _LARGEST = 16, 256
_MULTIPLY_ROWS = 64


def fitting_changes(
    algorithm: Fitted, problem: Problem, target: Target
) -> Iterator[Mapping[str, Any]]:
    walk, slots = algorithm.walk(problem), target.multiprocessors * algorithm.occupancy
    channels = 16 if problem.direction == "fwd" else _MULTIPLY_ROWS
    for swap, units in ((False, (_MULTIPLY_ROWS, channels)), (True, (8, _MULTIPLY_ROWS))):
        yield from ({"swap": swap, "tile": tile} for tile in _tiles(walk, slots, units))
    yield from ({"halo": halo} for halo in map(cdiv, problem.filter, problem.stride))


def _tiles(walk: Walk, slots: int, units: tuple[int, int]) -> Iterator[tuple[int, int, int]]:
    """Near the walk's own, with little padding and a last wave that is nearly full.

    `units` are what a tile's pixels and its channels are multiples of.
    """
    (pixels, _, depth), (groups, width) = walk.tile, walk.result.shape[1:3]
    overlap, across = walk.halo - 1, walk.column_tiles
    for columns in filter(None, {across, across + 1, 2 * across, across - 1, across // 2}):
        channels = _whole(cdiv(width, columns), units[1])
        beside = cdiv(width, channels) * groups
        now = cdiv(cdiv(walk.rows, pixels - overlap) * beside, slots)
        for waves in {now, now - 1, now + 1, now // 2, 2 * now}:
            if down := waves * slots // beside:
                yield _whole(cdiv(walk.rows - overlap, down) + overlap, units[0]), channels, depth


def _whole(size: int, unit: int) -> int:
    return min(max(cdiv(size, unit) * unit, _SMALLEST), _LARGEST)


def estimate_us(algorithm: Fitted, problem: Problem, target: Target, split_k: int) -> float:
    return time_us(_load(algorithm, problem, target))


def _load(algorithm: Fitted, problem: Problem, target: Target) -> Load:
    walk, (pixels, channels, depth) = algorithm.walk(problem), algorithm.tile
    depth_bytes = depth * problem.signature.elements[0].bytes
    tiles = cdiv(walk.tiles, target.multiprocessors)
    programs = min(walk.tiles, target.multiprocessors)
    # A short w may be loaded once, and kept.
    reloaded = 1 / tiles if walk.steps <= algorithm.stages else 1
    step = Step(
        *algorithm.product,
        depth_bytes=depth_bytes * algorithm.halo,
        loader="im2col" if walk.im2col else "gather" if algorithm.gathers else "tiled",
        gathered_bytes=depth_bytes * pixels,
        plain_bytes=depth_bytes * algorithm.halo * channels * reloaded,
        outside=outside_rows(walk.result.shape[2], channels, programs) * reloaded,
        copy_bytes=algorithm.copy_bytes,
    )
    return Load(
        step,
        tiles=tiles,
        steps=tiles * walk.steps,
        all_steps=walk.tiles * walk.steps,
        stages=algorithm.stages * min(algorithm.occupancy, tiles),
        streams=min(algorithm.teams * algorithm.occupancy, tiles),
        warps=algorithm.warps,
        necessary_bytes=problem.necessary_bytes,
        further=(2 * sum(walk.packing.sizes),),
    )
