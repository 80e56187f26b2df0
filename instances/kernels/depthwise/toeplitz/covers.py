"""How patches cover a result, and which values of the source lie under one.

A patch is a box of results. Every patch has the same weights between its results and the box of
values under it, so a group's convolution is a product of patches x values by values x results.
"""

from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import product
from math import gcd, prod
from typing import NamedTuple

from ckprof.instances.kernels.depthwise.axes import Axis
from ckprof.instances.planning.tiling import cdiv

# Setting a tile up and storing it take about as long as this many values of its reduction.
_SET_UP_VALUES = 96
# Each run of a row that is loaded costs about as much as this many more values.
_RUN_VALUES = 8
# Adding up a tile's diagonals takes about as long as this many patches of its reduction.
_FOLD_PATCHES = 256
_SLOTS = (8, 16, 32, 64, 128, 256)


class Cover(NamedTuple):
    """Along one axis, a patch has `results`. Under patch p are `span` values of the source, from
    p * `advance` + `first` on."""

    axis: Axis
    results: int
    first: int
    span: int

    @property
    def patches(self) -> int:
        return cdiv(self.axis.result, self.results)

    @property
    def advance(self) -> int:
        return self.results * self.axis.stride // self.axis.spread

    @property
    def reach(self) -> int:
        """How much earlier in the dilated filter a value meets the last result than the first."""
        return (self.results - 1) * self.axis.stride

    @property
    def earliest(self) -> int:
        """Where in the dilated filter the first value meets the last result."""
        return self.first * self.axis.spread + self.axis.pad - self.reach

    @property
    def meetings(self) -> int:
        """The positions, from the earliest on, at which some value meets some result."""
        return (self.span - 1) * self.axis.spread + self.reach + 1


class Folding(NamedTuple):
    """The weight gradient's patches. A row under one is `blocks` of the last cover's span.

    A step of the reduction takes a `box` of images, and of patches along each axis.
    """

    covers: tuple[Cover, ...]
    blocks: int
    box: tuple[int, ...]
    counts: tuple[int, ...]

    @property
    def values(self) -> int:
        return prod(cover.span for cover in self.covers)

    @property
    def results(self) -> int:
        return prod(cover.results for cover in self.covers)

    @property
    def steps(self) -> int:
        return prod(self.counts)

    @property
    def sums_a_tap(self) -> int:
        """A part has one for each block, and each row of a patch."""
        return self.blocks * self.results // self.covers[-1].results


def _whole(axis: Axis, results: int) -> Cover:
    first = -(axis.pad // axis.spread)
    last = ((results - 1) * axis.stride + axis.window - 1 - axis.pad) // axis.spread
    return Cover(axis, results, first, max(last + 1 - first, 1))


def _clipped(axis: Axis, results: int, vector: int = 1) -> Cover:
    """Without the values that are padding under every patch, and in whole vectors."""
    whole = _whole(axis, results)
    first = max(whole.first, -(whole.patches - 1) * whole.advance)
    first -= first % gcd(vector, axis.source)
    span = max(min(whole.first + whole.span, axis.source) - first, 1)
    return Cover(axis, results, first, cdiv(span, vector) * vector)


def _sizes(axis: Axis, most: int, vector: int = 1) -> Iterator[int]:
    """Those at which every patch starts at a whole vector of the source and of the result."""
    unit = axis.spread * max(gcd(vector, axis.source), gcd(vector, axis.result))
    if axis.result <= most:
        yield axis.result
    yield from reversed(range(unit, min(axis.result, most + 1), unit))


def _patches(axes: Sequence[Axis], most: int, vector: int) -> Iterator[tuple[Cover, ...]]:
    if not axes:
        yield ()
        return
    for size in _sizes(axes[-1], most, vector):
        cover = _clipped(axes[-1], size, vector)
        yield from ((*outer, cover) for outer in _patches(axes[:-1], most // size, 1))


@lru_cache(maxsize=256)
def best_covers(
    axes: tuple[Axis, ...], images: int, tile: tuple[int, int, int], vector: int
) -> tuple[Cover, ...] | None:
    """The patch that is quickest for a tile of patches x results x values, if any fits."""

    def cost(covers: tuple[Cover, ...]) -> float:
        tiles = cdiv(images * prod(cover.patches for cover in covers), tile[0])
        values = cdiv(prod(cover.span for cover in covers), tile[2]) * tile[2]
        return tiles * (values * (1 + _RUN_VALUES / covers[-1].span) + _SET_UP_VALUES)

    return min(_patches(axes, tile[1], vector), key=cost, default=None)


def _box(sizes: Sequence[int], step: int) -> tuple[int, ...]:
    """Powers of two whose product is `step`, and which cover `sizes` in few boxes."""
    box = [1] * len(sizes)
    while prod(box) < step:
        grown = [cdiv(n, 2 * side) / cdiv(n, side) for n, side in zip(sizes, box, strict=True)]
        box[min(reversed(range(len(box))), key=grown.__getitem__)] *= 2
    return tuple(box)


@lru_cache(maxsize=256)
def best_folding(
    axes: tuple[Axis, ...], images: int, tile: tuple[int, int, int], vector: int
) -> Folding:
    """For a tile of values x results x patches. Rows are not clipped, so each tap gets its sums."""

    def folding(width: int, slot: int) -> Folding:
        heights = (1, tile[1] // width)[3 - len(axes) :]
        columns = _clipped(axes[-1], width, vector)
        covers = (*map(_whole, axes[:-1], heights), columns._replace(span=slot))
        sizes = (images, *(cover.patches for cover in covers))
        box = _box(sizes, tile[2])
        return Folding(covers, cdiv(columns.span, slot), box, tuple(map(cdiv, sizes, box)))

    def cost(each: Folding) -> float:
        slot = each.covers[-1].span
        folds = cdiv(axes[-1].filter, slot) * _FOLD_PATCHES
        patches = each.steps * tile[2] * (1 + _RUN_VALUES / slot)
        return each.blocks * cdiv(each.values, tile[0]) * (patches + folds)

    widths = [width for width in _SLOTS if width <= tile[1]] if len(axes) > 1 else [tile[1]]
    slots = [slot for slot in _SLOTS if slot <= tile[0]]
    return min((folding(*pair) for pair in product(widths, slots)), key=cost)
