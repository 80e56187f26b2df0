"""Write w into the workspace as the matrix that `packed_product` multiplies."""

from math import prod
from typing import NamedTuple

import triton
import triton.language as tl

from ckprof.instances.core.arguments import Multiple, Pointer
from ckprof.instances.core.target import Target
from ckprof.instances.device.dot import precision_of
from ckprof.instances.device.fusion import to_tf32
from ckprof.instances.device.im2col import Divisor, divide, divisor
from ckprof.instances.device.lanes import ACROSS, DOWN, load_tile
from ckprof.instances.device.overlap import await_previous, overlaps_launches, release_next
from ckprof.instances.device.views import Order, channel_and_tap
from ckprof.instances.kernels.gemm.packed import PackedWork
from ckprof.instances.runtime.calls import KernelCall, compiled_in

# Every packed filter is whole tiles of this side.
_SIDE = tl.constexpr(16)


class Tuning(NamedTuple):
    """Compiled in. `lanes` run along C."""

    depth_innermost: bool
    lanes: int
    tf32: bool
    overlaps: bool


class Join(NamedTuple):
    """One axis of `Blocks`. `taps`, `dilation` and `pitch` are w's."""

    sources: Divisor
    results: Divisor
    first: int
    per_source: int
    per_result: int
    taps: int
    dilation: Divisor
    pitch: int


class Sizes(NamedTuple):
    """The `pitches` are w's, for a group, a source's channel and a result's."""

    depth_tiles: Divisor
    column_tiles: Divisor
    depth: int
    columns: int
    width: Divisor
    slots: Divisor
    shifts: int
    pitches: tuple[int, int, int]


@triton.jit
def pack_filters(
    w: tl.tensor,
    packed: tl.tensor,
    sources: Order,
    results: Order,
    joins: tl.tuple,
    sizes: Sizes,
    tuning: Tuning,
) -> None:
    if tuning.overlaps:
        release_next()
    rest, depth_tile = divide(tl.program_id(0), sizes.depth_tiles)
    group, column_tile = divide(rest, sizes.column_tiles)
    depths = depth_tile * _SIDE + tl.arange(0, _SIDE)[:, None]
    columns = column_tile * _SIDE + tl.arange(0, _SIDE)[None, :]
    rest, within = divide(columns, sizes.width)
    rest, shift = divide(rest, sizes.slots)
    source, window = channel_and_tap(depths, sources)
    result, block = channel_and_tap(rest * sizes.width.value + within, results)
    offsets = group * sizes.pitches[0] + source * sizes.pitches[1] + result * sizes.pitches[2]
    joined = (source < sources.channels) & (result < results.channels) & (shift < sizes.shifts)
    for a in tl.static_range(len(joins)):
        join = joins[a]
        window, m = divide(window, join.sources)
        block, u = divide(block, join.results)
        dilated = join.first + (m + shift * (a == 0)) * join.per_source + u * join.per_result
        tap, between = divide(tl.maximum(dilated, 0), join.dilation)
        joined = joined & (dilated >= 0) & (between == 0) & (tap < join.taps)
        offsets += tap * join.pitch
    values = load_tile(w + offsets, joined, tuning.lanes)
    if tuning.tf32:
        values = to_tf32(values)
    if tuning.depth_innermost:
        tl.store(packed + ((group * sizes.columns + columns) * sizes.depth + depths), values)
    else:
        tl.store(packed + ((group * sizes.depth + depths) * sizes.columns + columns), values)
    # The product waits for this kernel alone, so this one must outlast the source's copy.
    if tuning.overlaps:
        await_previous()


def pack_call(
    work: PackedWork, target: Target, w: Pointer, packed: Pointer, depth_innermost: bool
) -> KernelCall:
    problem, (source, result), side = work.problem, work.views, _SIDE.value
    group_pitch, k_pitch, c_pitch, *tap_pitches = problem.tensors[1].strides
    axes = zip(
        source.spans, work.blocks, problem.filter, problem.dilation, tap_pitches, strict=True
    )
    joins = [
        Join(
            sources=divisor(span.taps),
            results=divisor(blocks.result.taps),
            first=blocks.first,
            per_source=blocks.per_source,
            per_result=blocks.per_result,
            taps=taps,
            dilation=divisor(dilation),
            pitch=pitch,
        )
        for span, blocks, taps, dilation, pitch in axes
    ]
    columns, depth = work.filter_shape
    sizes = Sizes(
        *(divisor(depth // side), divisor(columns // side)),
        *(Multiple(depth, side), Multiple(columns, side)),
        *(divisor(work.width), divisor(work.slots)),
        work.shifted.taps,
        (group_pitch, c_pitch, k_pitch) if work.forward else (group_pitch, k_pitch, c_pitch),
    )
    # Nothing here is compiled in, so that a few binaries serve every layer.
    sources, results = (
        Order(divisor(1 if view.taps_fastest else view.channels), divisor(view.taps), view.channels)
        for view in (source, result)
    )
    sources = sources._replace(channels=problem.C if work.forward else problem.K)
    if not work.flat:
        sources = sources._replace(together=divisor(work.algorithm.tile[2]))
    overlaps, lanes = overlaps_launches(target), DOWN if work.forward else ACROSS
    tuning = Tuning(depth_innermost, lanes, precision_of(problem, target) == "tf32", overlaps)
    return KernelCall(
        pack_filters,
        problem.G * prod(work.filter_shape) // side**2,
        (w, packed, sources, results, tuple(joins[::-1]), sizes, compiled_in(tuning)),
        {"num_warps": 1},
        early=overlaps and work.packing.copies,
    )
