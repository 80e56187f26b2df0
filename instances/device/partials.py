"""Joining the parts of split sums: in 32 bits, and always in the same order.

Within a launch, the last program to finish a tile adds its parts. With two stages, each part goes
whole into the workspace, and a second kernel adds and casts them.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from ckprof.instances.core.arguments import Counters, Multiple, Operands, Pointer, Table
from ckprof.instances.core.target import Target
from ckprof.instances.device.fusion import Fusion, Place, fusion_of, narrow
from ckprof.instances.device.im2col import Divisor, divide
from ckprof.instances.device.lanes import ANY
from ckprof.instances.device.mending import Definition, definition_of, is_suspect, mend
from ckprof.instances.device.overlap import await_previous, overlaps_launches
from ckprof.instances.device.pixels import store
from ckprof.instances.planning.packing import VECTOR_BYTES
from ckprof.instances.runtime.calls import KernelCall, compiled_in
from ckprof.ops import Problem

# What a short and a long program of the cast stage load. A short one waits for the cache once.
_FEW_VALUES, _MANY_VALUES = 2048, 8192
# Beyond this many a multiprocessor, short programs take longer to start than they save.
_MOST_SHORT_PROGRAMS = 4
_NARROWEST_CHUNK, _WIDEST_CHUNK = 8, 1024
# How many parts the cast stage can load side by side.
_LANES = (2, 8, 32, 128, 512)
_MENDING_LANES = tl.constexpr(256)


class Joint(NamedTuple):
    """A tile of sums for each part, and for each tile a counter that a launch leaves at zero."""

    partials: Pointer
    arrivals: Counters


def sums_in(workspace: Pointer, problem: Problem) -> Pointer:
    return workspace.view(torch.int32 if problem.dtype == "int8" else torch.float32)


def joint_of(workspace: Pointer, problem: Problem, tiles: int) -> Joint:
    return Joint(sums_in(workspace, problem), Counters(tiles))


@triton.jit
def store_joined(
    result: tl.tensor,
    sums: tl.tensor,
    place: Place,
    tile: tl.tensor,
    portion: tl.tuple,
    joint: Joint,
    fusion: Fusion,
    lanes: tl.constexpr = ANY,
) -> tl.tensor:
    """`portion` is the tile's first place in `partials`, this part's number, and the parts in all.

    Returns the sums that it stored, or zeros.
    """
    first, part, parts = portion
    rows, columns = tl.arange(0, sums.shape[0])[:, None], tl.arange(0, sums.shape[1])[None, :]
    pointers = joint.partials + first.to(tl.int64) * sums.numel + (rows * sums.shape[1] + columns)
    tl.store(pointers + part * sums.numel, sums)
    tl.debug_barrier()
    total = tl.zeros_like(sums)
    if tl.atomic_add(joint.arrivals + tile, 1, sem="acq_rel") == parts - 1:
        tl.store(joint.arrivals + tile, 0)
        for other in range(parts):
            total += tl.load(pointers + other * sums.numel, cache_modifier=".cg")
        store(result, total, place, fusion, lanes)
    return total


class Order(NamedTuple):
    """Where a part that is not laid out like w belongs in it. The part is groups x rows x columns.

    `places` has each column's offset in w, or -1 for padding. `row_places` may do the same for the
    rows, in place of their pitch.
    """

    places: Table
    columns: Divisor
    rows: Divisor
    row_pitch: int
    group_pitch: int
    row_places: Table | Any = tl.constexpr(None)


class Tuning(NamedTuple):
    """Compiled in. A program loads `lanes` parts of `chunk` weights at a time.

    The widest chunk is `copies` of this one. It `loops` if there are more parts than lanes.
    """

    lanes: int
    chunk: int
    copies: int
    loops: bool
    reorders: bool
    overlaps: bool
    wide_index: bool


@triton.jit
def _places(weights: tl.tensor, size: int, order: Order, tuning: Tuning) -> tl.tuple:
    """The offsets in w of these sums of a part, and which of them belong there."""
    places, kept = weights, weights < size
    if tuning.reorders:
        rest, column = divide(weights, order.columns)
        group, row = divide(rest, order.rows)
        across = tl.load(order.places + column)
        kept = kept & (across >= 0)
        if order.row_places is None:
            down = row * order.row_pitch
        else:
            down = tl.load(order.row_places + row)
            kept = kept & (down >= 0)
        places = group * order.group_pitch + down + across
    return places, kept


@triton.jit
def cast_stage(
    partials: tl.tensor,
    w: tl.tensor,
    size: int,
    parts: int,
    order: Order,
    definition: Definition,
    fusion: Fusion,
    tuning: Tuning,
) -> None:
    index: tl.constexpr = tl.int64 if tuning.wide_index else tl.int32
    start = tl.program_id(0).to(index) * tuning.chunk
    weights = start + tl.arange(0, tuning.chunk)
    places, kept = _places(weights, size, order, tuning)
    if tuning.overlaps:
        await_previous()
    total = tl.zeros((tuning.chunk,), partials.dtype.element_ty)
    for first in range(0, parts if tuning.loops else 1, tuning.lanes):
        part = first + tl.arange(0, tuning.lanes)[:, None]
        pointers = partials + (part.to(index) * size + weights[None, :])
        mask = (part < parts) & (weights < size)[None, :]
        total += tl.sum(tl.load(pointers, mask=mask, other=0), 0)
    if tuning.reorders:
        tl.store(w + places, narrow(total, w.dtype.element_ty), mask=kept)
    else:
        # Triton would spread a short chunk over all the threads, an element each. As the first row
        # of a full one, it leaves in whole vectors.
        copy = tl.arange(0, tuning.copies)[:, None]
        targets, values = tl.broadcast(w + places[None, :] + 0 * copy, total[None, :])
        tl.store(targets, narrow(values, w.dtype.element_ty), mask=(copy == 0) & kept[None, :])
    if definition is not None and is_suspect(total):
        tl.debug_barrier()
        lanes = tl.arange(0, _MENDING_LANES)
        for weight in range(tuning.chunk):
            place, exists = _places(start + weight + lanes * 0, size, order, tuning)
            mend(place, exists, lanes, definition, fusion)


def _chunk(size: int, lanes: int, target: Target) -> int:
    short, long = (
        min(max(values // lanes, _NARROWEST_CHUNK), _WIDEST_CHUNK)
        for values in (_FEW_VALUES, _MANY_VALUES)
    )
    return short if size <= short * _MOST_SHORT_PROGRAMS * target.multiprocessors else long


def cast_call(
    problem: Problem,
    target: Target,
    partials: Pointer,
    operands: Operands,
    order: Order | None = None,
    added_zeros: bool = False,
) -> KernelCall:
    """Without an `order`, each part is laid out like w. `operands` are as the caller gave them."""
    w, parts = operands.w, operands.split_k
    size = problem.G * order.rows.value * order.columns.value if order else problem.result.elements
    lanes = next((lanes for lanes in _LANES if parts <= lanes), _LANES[-1])
    chunk, overlaps = _chunk(size, lanes, target), overlaps_launches(target)
    tuning = Tuning(
        lanes,
        chunk,
        copies=_WIDEST_CHUNK // chunk,
        loops=parts > lanes,
        reorders=order is not None,
        overlaps=overlaps,
        wide_index=size * parts >= 2**30,
    )
    # One binary moves whole vectors of w, and one other anything else.
    vector = max(VECTOR_BYTES // w.itemsize, 4)
    return KernelCall(
        cast_stage,
        triton.cdiv(size, chunk),
        (
            *(partials, w, Multiple(size, 1 if size % vector else vector), parts),
            order or tl.constexpr(0),
            definition_of(problem, operands, added_zeros),
            fusion_of(problem, target, ()) if added_zeros else tl.constexpr(None),
            compiled_in(tuning),
        ),
        {"num_stages": 1},
        early=overlaps,
    )
