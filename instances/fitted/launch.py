"""The host's half of fitted WAVELET: how many programs run, and the kernel's arguments."""

import functools
import math
from typing import Any

from triton.experimental.gluon import language as gl

from ckprof.instances.algorithm import Operands
from ckprof.instances.calls import KernelCall
from ckprof.instances.fitted.algorithm import SLAB, Fitted
from ckprof.instances.fitted.geometry import Walk
from ckprof.instances.fitted.kernel import wavelet_fitted
from ckprof.instances.fitted.loads import UNIT, VECTOR, Sizes
from ckprof.instances.fitted.ptx import Tuning, copy_ptx, multiply_ptx
from ckprof.instances.fitted.stores import Output
from ckprof.instances.fusion import fusion_of
from ckprof.instances.im2col import Axis, Geometry, divisor
from ckprof.instances.pixels import pixels_of
from ckprof.instances.repack import repacked
from ckprof.instances.target import Target
from ckprof.instances.tiling import cdiv
from ckprof.instances.wavelet.engine import windows_words
from ckprof.instances.wavelet.launch import as_pixels, matrices
from ckprof.ops import Problem

# Keeping w in the ring is worth this much more work for the busiest program.
_WORTH_OF_KEEPING = 1.05


def fitted_calls(
    algorithm: Fitted, problem: Problem, target: Target, operands: Operands
) -> list[KernelCall]:
    walk = algorithm.walk(problem)
    copies, operands = repacked(walk.packing, operands, target)
    source, result = (operands.y, operands.x) if walk.backward else (operands.x, operands.y)
    pixels, channels, depth = algorithm.tile
    gathered: Any = source
    box_rows: tuple[int, ...] = (depth if walk.backward else channels,)
    if not algorithm.gathers:
        gathered = matrices(source, walk.source, (UNIT.value, depth))
        box_rows += (pixels,)
    elif walk.im2col:
        gathered = windows_words(source, walk.source, walk.spans, (pixels, depth))
    box = (depth, SLAB) if walk.backward else (UNIT.value, depth)
    w = matrices(operands.w, as_pixels(walk.packing.seen[1].tensors[1]), box)
    programs, keeps = _programs(algorithm, walk, target)
    arguments = (
        *(w, gathered, result, _geometry(walk), _sizes(algorithm, walk, keeps), _output(walk)),
        fusion_of(problem, target, operands.extras),
        _tuning(algorithm, problem.dtype, walk.backward, walk.im2col),
    )
    options = {"num_warps": algorithm.warps, "maxnreg": algorithm.registers.entry}
    call = KernelCall(wavelet_fitted, programs, arguments, options, bool(copies), box_rows)
    return [*copies, call]


def _programs(algorithm: Fitted, walk: Walk, target: Target) -> tuple[int, bool]:
    """And whether w stays in the ring: it must fit, and a program's tiles must all share it."""
    most = min(walk.tiles, target.multiprocessors * algorithm.occupancy)
    aligned = most - most % (walk.column_tiles * walk.result.shape[1])
    keeps = (
        walk.steps <= algorithm.stages
        and aligned > 0
        and cdiv(walk.tiles, aligned) <= _WORTH_OF_KEEPING * cdiv(walk.tiles, most)
    )
    return aligned if keeps else most, keeps


def _geometry(walk: Walk) -> Geometry:
    axes = (Axis(divisor(span.output), divisor(span.filter), *span[2:]) for span in walk.spans)
    return Geometry(tuple(axes), walk.rows, *walk.source.strides[:2])


def _sizes(algorithm: Fitted, walk: Walk, keeps: bool) -> Sizes:
    slots = algorithm.stages - (algorithm.stages % walk.steps if keeps else 0)
    inner_taps, filters = math.prod(span.filter for span in walk.inside), walk.packing.seen[1]
    return Sizes(
        walk.tiles,
        walk.steps,
        divisor(slots),
        slots if keeps else walk.tiles * walk.steps,
        divisor(walk.column_tiles),
        divisor(walk.result.shape[1]),
        walk.reduction // VECTOR.value,
        divisor(walk.tap_channels // VECTOR.value),
        walk.source.shape[2],
        divisor(math.prod(span.filter for span in walk.spans[1:])),
        divisor(walk.run_steps),
        filters.C,
        walk.line.stride * inner_taps * filters.C,
        (filters.taps - 1) * filters.C,
    )


def _output(walk: Walk) -> Output:
    vector = math.gcd(walk.result.shape[2], VECTOR.value)
    return Output(
        pixels_of(walk.result, True, vector),
        divisor(walk.spans[0].output),
        walk.line.output,
        divisor(math.prod(span.output for span in walk.inside)),
        gl.constexpr(vector),
    )


@functools.cache
def _tuning(algorithm: Fitted, dtype: str, backward: bool, im2col: bool) -> Tuning:
    rows, columns = algorithm.product
    chunk = math.gcd(columns, SLAB)
    tuning = Tuning(
        *algorithm.tile,
        stages=algorithm.stages,
        stage_rows=algorithm.stage_rows,
        halo=algorithm.halo,
        gathers=algorithm.gathers and not im2col,
        im2col=im2col,
        copy_bytes=algorithm.copy_bytes,
        row_lanes=algorithm.row_lanes,
        swap=algorithm.swap,
        teams=algorithm.teams,
        backward=backward,
        blocks=rows // (16 * algorithm.warps),
        chunks=columns // chunk,
        chunk=chunk,
        load_registers=algorithm.registers.load,
        math_registers=algorithm.registers.math,
        copy=copy_ptx(algorithm),
        multiply=multiply_ptx(algorithm, dtype, backward, chunk),
    )
    return Tuning(*map(gl.constexpr, tuning))
