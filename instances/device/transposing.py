"""The cast stage for a large w whose taps are innermost, from parts whose channels are.

The usual stage would store each weight a filter away from its neighbour's. Here a thread adds up
all the taps of one filter, and a program's filters leave as one run of w.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from ckprof.instances.core.arguments import Operands, Pointer
from ckprof.instances.core.target import Target
from ckprof.instances.device.columns import zip_columns
from ckprof.instances.device.fusion import narrow
from ckprof.instances.device.im2col import Divisor, divide, divisor
from ckprof.instances.device.overlap import await_previous, overlaps_launches
from ckprof.instances.runtime.calls import KernelCall, compiled_in
from ckprof.ops import Problem

# One for each thread.
_FILTERS = tl.constexpr(128)
# A thread has about this many loads in flight, and waits for the cache once for each such round.
_LOADS, _MOST_ROUNDS = 36, 2
# Fewer filters would leave most multiprocessors idle.
_FEWEST_FILTERS = 2**14


class Tuning(NamedTuple):
    """Compiled in. A round loads `unroll` parts. `columns` is `taps` as a power of two."""

    taps: int
    columns: int
    unroll: int
    overlaps: bool


@triton.jit
def transposing_cast(
    partials: tl.tensor,
    w: tl.tensor,
    filters: int,
    channels: Divisor,
    tap_pitch: int,
    part_pitch: int,
    parts: int,
    tuning: Tuning,
) -> None:
    own = tl.program_id(0) * _FILTERS + tl.arange(0, _FILTERS)
    row, channel = divide(own, channels)
    pointers = partials + (row * (tuning.taps * tap_pitch) + channel)
    if tuning.overlaps:
        await_previous()
    sums: tl.tuple = ()
    for _ in tl.static_range(tuning.columns):
        sums = sums + (tl.zeros((_FILTERS,), partials.dtype.element_ty),)
    for first in range(0, parts, tuning.unroll):
        added: tl.tuple = ()
        for tap in tl.static_range(tuning.taps):
            total = sums[tap]
            for i in tl.static_range(tuning.unroll):
                offset = (first + i) * part_pitch + tap * tap_pitch
                total += tl.load(pointers + offset, (own < filters) & (first + i < parts), 0)
            added = added + (total,)
        sums = added + sums[tuning.taps :]
    values = zip_columns(sums)
    taps = tl.arange(0, tuning.columns)[None, :]
    inside = (own < filters)[:, None] & (taps < tuning.taps)
    tl.store(w + (own[:, None] * tuning.taps + taps), narrow(values, w.dtype.element_ty), inside)


def transposing_call(
    problem: Problem, target: Target, partials: Pointer, operands: Operands, tap_pitch: int
) -> KernelCall | None:
    """A part is groups x K x taps x `tap_pitch`. None where the usual stage is as good."""
    rows, taps, parts = problem.G * problem.K, problem.taps, operands.split_k
    filters, part_pitch, unroll = rows * problem.C, rows * taps * tap_pitch, _LOADS // taps
    if not problem.taps_innermost or filters < _FEWEST_FILTERS or parts > _MOST_ROUNDS * unroll:
        return None
    if (parts + unroll) * part_pitch >= 2**31:
        return None
    overlaps = overlaps_launches(target)
    tuning = Tuning(taps, triton.next_power_of_2(taps), unroll, overlaps)
    sizes = (filters, divisor(problem.C), tap_pitch, part_pitch, parts)
    return KernelCall(
        transposing_cast,
        triton.cdiv(filters, _FILTERS.value),
        (partials, operands.w, *sizes, compiled_in(tuning)),
        {"num_stages": 1},
        early=overlaps,
    )
