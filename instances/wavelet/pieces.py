"""The device's half of a `schedule.Plan`: a program's pieces of work, and joining cut tiles."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ckprof.instances.im2col import Divisor, divide


class Schedule(NamedTuple):
    """A `schedule.Plan`, with what stream-K needs in device memory."""

    tiles: int
    steps: Divisor
    cut_tiles: int
    share: Divisor
    partials: gl.tensor
    arrivals: gl.tensor
    stream_k: bool


@gluon.jit
def _rank() -> gl.tensor:
    """Reversed, so that a program waits only for ones that the device started before it."""
    return gl.num_programs(0) - 1 - gl.program_id(0)


@gluon.jit
def _cut_range(schedule: Schedule) -> gl.tuple:
    """This program's run of the cut tiles' steps, its first tile, and how many it touches."""
    total = schedule.cut_tiles * schedule.steps.value
    begin = gl.minimum(_rank() * schedule.share.value, total)
    end = gl.minimum(begin + schedule.share.value, total)
    first, _ = divide(begin, schedule.steps)
    after, _ = divide(end + schedule.steps.value - 1, schedule.steps)
    return begin, end, first, after - first


@gluon.jit
def piece_range(schedule: Schedule) -> gl.tuple:
    """The start and stop of this program's turns, which advance by the number of programs."""
    if schedule.stream_k:
        _, _, _, cut = _cut_range(schedule)
        return schedule.cut_tiles + _rank() - cut * gl.num_programs(0), schedule.tiles
    else:
        return gl.program_id(0), schedule.tiles


@gluon.jit
def piece(turn: gl.tensor, schedule: Schedule) -> gl.tuple:
    """A turn's tile and its range of steps. Turns below `cut_tiles` are pieces of cut tiles."""
    steps = schedule.steps.value
    if schedule.stream_k:
        begin, end, first, _ = _cut_range(schedule)
        start, _ = piece_range(schedule)
        cut = turn < schedule.cut_tiles
        # A share is shorter than a tile, so it touches two at most.
        tile = gl.where(cut, first + (turn != start).to(gl.int32), turn)
        low = gl.where(cut, gl.maximum(begin - tile * steps, 0), 0)
        return tile, low, gl.where(cut, gl.minimum(end - tile * steps, steps), steps)
    else:
        return turn, 0, steps


@gluon.jit
def _partial(like: gl.tensor, rank: gl.tensor, schedule: Schedule) -> gl.tensor:
    """Where a program's partial sums lie: in register order, so each warp moves whole lines."""
    row = gl.arange(0, like.shape[0], gl.SliceLayout(1, like.type.layout))[:, None]
    column = gl.arange(0, like.shape[1], gl.SliceLayout(0, like.type.layout))[None, :]
    first = schedule.partials + rank * like.numel + row * 8
    return first + (column // 8 * (like.shape[0] * 8) + column % 8)


@gluon.jit
def hand_over(total: gl.tensor, tile: gl.tensor, schedule: Schedule) -> None:
    gl.store(_partial(total, _rank(), schedule), total)
    gl.thread_barrier()
    gl.atomic_add(schedule.arrivals + tile, 1, sem="release")


@gluon.jit
def collect(total: gl.tensor, tile: gl.tensor, schedule: Schedule) -> gl.tensor:
    """The program with a tile's first steps adds the others' sums, always in the same order."""
    last, _ = divide((tile + 1) * schedule.steps.value - 1, schedule.share)
    helpers = last - _rank()
    # The swap that ends the wait also zeroes the counter for the next launch.
    while gl.atomic_cas(schedule.arrivals + tile, helpers, 0, sem="acquire") != helpers:
        pass
    for helper in range(_rank() + 1, last + 1):
        total += gl.load(_partial(total, helper, schedule), cache_modifier=".cg")
    return total
