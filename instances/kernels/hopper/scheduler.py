"""The tile scheduler: a program's turns of work, and joining the tiles that stream-K has cut."""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ckprof.instances.device.im2col import Divisor, divide
from ckprof.instances.device.partials import Joint
from ckprof.instances.device.phases import Phases, phase_of
from ckprof.instances.kernels.hopper.tuning import Tuning
from ckprof.instances.runtime.releases import barrier


class Cuts(NamedTuple):
    """Stream-K: each program takes a `share` of the first `tiles` tiles' steps."""

    tiles: int
    share: Divisor
    joint: Joint


class Raster(NamedTuple):
    """In a layer's `tiles`, `downwards` of them follow in one column."""

    tiles: Divisor
    downwards: Divisor


class Interleave(NamedTuple):
    """A tile's `phases` follow each other, so that their scattered stores meet in the cache.

    They are unequal, so their order turns by one after each `wave` of tiles.
    """

    phases: Divisor
    wave: Divisor


class Schedule(NamedTuple):
    """Only layered tiles need `row_tiles`, and only phases `tap_steps`, the steps of one tap."""

    tiles: int
    steps: Divisor
    column_tiles: Divisor
    groups: Divisor
    row_tiles: Any = gl.constexpr(None)
    tap_steps: Any = gl.constexpr(None)
    raster: Any = gl.constexpr(None)
    cuts: Any = gl.constexpr(None)
    interleave: Any = gl.constexpr(None)


class Work(NamedTuple):
    """A turn: the steps from `low` to `high` of a tile, and where that tile starts."""

    tile: gl.tensor
    low: gl.tensor
    high: gl.tensor
    layer: gl.tensor
    group: gl.tensor
    row: gl.tensor
    column: gl.tensor


@gluon.jit
def _rank() -> gl.tensor:
    """Reversed, so that a program waits only for ones that the device started before it."""
    return gl.num_programs(0) - 1 - gl.program_id(0)


@gluon.jit
def _cut_range(schedule: Schedule) -> gl.tuple:
    """This program's run of the cut tiles' steps, its first tile, and how many it touches."""
    total = schedule.cuts.tiles * schedule.steps.value
    begin = gl.minimum(_rank() * schedule.cuts.share.value, total)
    end = gl.minimum(begin + schedule.cuts.share.value, total)
    first, _ = divide(begin, schedule.steps)
    after, _ = divide(end + schedule.steps.value - 1, schedule.steps)
    return begin, end, first, after - first


@gluon.jit
def turn_range(schedule: Schedule) -> gl.tuple:
    """The start and stop of this program's turns, which advance by the number of programs."""
    if schedule.cuts is None:
        return gl.program_id(0), schedule.tiles
    else:
        cut = _cut_range(schedule)[3]
        return schedule.cuts.tiles + _rank() - cut * gl.num_programs(0), schedule.tiles


@gluon.jit
def work_of(turn: gl.tensor, schedule: Schedule, phases: Phases, tuning: Tuning) -> Work:
    """Turns below the number of cut tiles are pieces of those. Neighbouring tiles share input."""
    tile, low, high = turn, 0, schedule.steps.value
    if schedule.cuts is not None:
        begin, end, first, _ = _cut_range(schedule)
        cut = turn < schedule.cuts.tiles
        # A share is shorter than a tile, so it touches two at most.
        tile = gl.where(cut, first + (turn != turn_range(schedule)[0]).to(gl.int32), turn)
        low = gl.where(cut, gl.maximum(begin - tile * high, 0), 0)
        high = gl.where(cut, gl.minimum(end - tile * high, high), high)
    place, layer = tile, 0
    if schedule.interleave is not None:
        phase_count, wave = schedule.interleave
        place = divide(tile, phase_count)[0]
        layer = divide(tile + divide(tile, wave)[0], phase_count)[1]
    if schedule.raster is not None:
        _, within = divide(tile, schedule.raster.tiles)
        across, down = divide(within, schedule.raster.downwards)
        place += down * schedule.column_tiles.value + across - within
    place, column_tile = divide(place, schedule.column_tiles)
    row_tile, group = divide(place, schedule.groups)
    if tuning.layered and schedule.interleave is None:
        layer, row_tile = divide(row_tile, schedule.row_tiles)
    if tuning.epilogue.scatters:
        high = phase_of(layer, phases).taps * schedule.tap_steps
    # A tile's last `halo` - 1 rows only serve the rows before them.
    row = row_tile * (tuning.rows - tuning.halo + 1)
    return Work(tile, low, high, layer, group, row, column_tile * tuning.columns)


@gluon.jit
def _partial(like: gl.tensor, rank: gl.tensor, schedule: Schedule) -> gl.tensor:
    """Where a program's partial sums lie: in register order, so each warp moves whole lines."""
    row = gl.arange(0, like.shape[0], gl.SliceLayout(1, like.type.layout))[:, None]
    column = gl.arange(0, like.shape[1], gl.SliceLayout(0, like.type.layout))[None, :]
    first = schedule.cuts.joint.partials + rank * like.numel + row * 8
    return first + (column // 8 * (like.shape[0] * 8) + column % 8)


@gluon.jit
def hand_over(total: gl.tensor, work: Work, schedule: Schedule) -> None:
    gl.store(_partial(total, _rank(), schedule), total)
    barrier()
    gl.atomic_add(schedule.cuts.joint.arrivals + work.tile, 1, sem="release")


@gluon.jit
def collect(total: gl.tensor, work: Work, schedule: Schedule) -> gl.tensor:
    """The program with a tile's first steps adds the others' sums, always in the same order."""
    if work.high < schedule.steps.value:
        last, _ = divide((work.tile + 1) * schedule.steps.value - 1, schedule.cuts.share)
        helpers, arrivals = last - _rank(), schedule.cuts.joint.arrivals + work.tile
        # The swap that ends the wait also zeroes the counter for the next launch.
        while gl.atomic_cas(arrivals, helpers, 0, sem="acquire") != helpers:
            pass
        for helper in range(_rank() + 1, last + 1):
            total += gl.load(_partial(total, helper, schedule), cache_modifier=".cg")
    return total
