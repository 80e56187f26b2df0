"""Fitted WAVELET as a preset of the Hopper kernel: its policies and its arguments."""

import functools
import math
from dataclasses import replace
from typing import Any

from triton.experimental.gluon import language as gl

from ckprof.instances.core.arguments import ROW_BYTES, Operands, SharedOffset, TensorMap
from ckprof.instances.core.costs import Work
from ckprof.instances.core.target import Target
from ckprof.instances.device.fusion import fusion_of
from ckprof.instances.device.im2col import Axis, Geometry, divisor
from ckprof.instances.device.mending import definition_of
from ckprof.instances.device.pixels import pixels_of
from ckprof.instances.device.repack import repacked
from ckprof.instances.kernels.hopper.epilogue import Lines, Output
from ckprof.instances.kernels.hopper.fitted.algorithm import Fitted
from ckprof.instances.kernels.hopper.fitted.walk import Walk
from ckprof.instances.kernels.hopper.fitted.wgmma import multiply_ptx
from ckprof.instances.kernels.hopper.kernel import hopper_convolution
from ckprof.instances.kernels.hopper.limits import has_long_filter
from ckprof.instances.kernels.hopper.maps import filters_of, tensor_map
from ckprof.instances.kernels.hopper.producer import Halo, Reduction
from ckprof.instances.kernels.hopper.ring import UNIT, Layout
from ckprof.instances.kernels.hopper.scheduler import Schedule
from ckprof.instances.kernels.hopper.tuning import Epilogue, Loader, Mma, Stage, Tuning
from ckprof.instances.planning.batches import with_operands
from ckprof.instances.planning.packing import VECTOR_BYTES
from ckprof.instances.planning.tiling import cdiv
from ckprof.instances.runtime.calls import KernelCall, compiled_in
from ckprof.ops import Problem, Signature

# Keeping w in the ring is worth this much more work for the busiest program.
_WORTH_OF_KEEPING = 1.05


def kernel_calls(
    algorithm: Fitted, problem: Problem, target: Target, whole: Operands
) -> list[KernelCall]:
    pieces = with_operands(problem, algorithm.pieces(problem), whole)
    return [call for piece, own in pieces for call in _piece_calls(algorithm, piece, target, own)]


def _piece_calls(
    algorithm: Fitted, problem: Problem, target: Target, operands: Operands
) -> list[KernelCall]:
    walk = algorithm.walk(problem)
    definition = definition_of(problem, operands, walk.added_zeros)
    copies, operands = repacked(walk.packing, operands, target)
    source, w, result = problem.signature.by_role(operands[:3])
    filters, tf32 = filters_of(walk.packing), problem.dtype == "tf32"
    channels_last, size = problem.signature.channels_last, source.itemsize
    # A halo's lines end anywhere in a run of pixels.
    pixels = math.prod(walk.result.shape[3:]) if algorithm.halo == 1 else 1
    vector = math.gcd(walk.result.shape[2] if channels_last else pixels, VECTOR_BYTES // size)
    kind = "im2col" if walk.im2col else "gather" if algorithm.gathers else "tiled"
    loader = Loader(
        *(kind, kind == "gather", algorithm.registers(size).producer, algorithm.copy_bytes),
        shares_windows=True,
        keeps_plain=True,
        long_filter=kind == "gather" and has_long_filter(walk.packing.inner),
        tap_axis=filters.tap_axis,
    )
    tuning = _tuning(algorithm, problem.signature, loader, vector)
    gathered: Any = source
    if kind != "gather":
        spans = walk.spans if walk.im2col else ()
        gathered = _in_units(tensor_map(source, walk.source, tuning.stage[0][:2], tf32, spans))
    programs, keeps = _programs(algorithm, walk, target)
    stages = algorithm.stages - (algorithm.stages % walk.steps if keeps else 0)
    counts = (walk.steps, walk.column_tiles, walk.result.shape[1])
    inner = math.prod(span.output for span in walk.inside)
    lines = Lines(divisor(walk.spans[0].output), walk.line.output, divisor(inner))
    arguments = (
        gathered,
        _in_units(tensor_map(w, filters.spec, tuning.stage[1][:2], tf32)),
        *(result, Layout(SharedOffset(1), SharedOffset(0), divisor(stages))),
        _reduction(walk, stages if keeps else walk.tiles * walk.steps),
        Schedule(walk.tiles, *map(divisor, counts)),
        Output(pixels_of(walk.result, channels_last, vector), definition, lines),
        *(fusion_of(problem, target, operands.extras), compiled_in(tuning)),
    )
    options = {"num_warps": algorithm.warps, "maxnreg": algorithm.registers(size).entry}
    steps = walk.tiles * walk.steps * algorithm.halo
    work = Work(steps * math.prod(algorithm.tile), algorithm.tile[:2], walk.tiles)
    call = KernelCall(hopper_convolution, programs, arguments, options, bool(copies), work)
    return [*copies, call]


def _in_units(matrix: TensorMap) -> TensorMap:
    return replace(matrix, block=(UNIT.value, matrix.box[1]))


def _programs(algorithm: Fitted, walk: Walk, target: Target) -> tuple[int, bool]:
    """How many programs run, and whether w is loaded once and kept in the ring.

    To be kept it must fit, and all of a program's tiles must share it.
    """
    most = min(walk.tiles, target.multiprocessors * algorithm.occupancy)
    aligned = most - most % (walk.column_tiles * walk.result.shape[1])
    keeps = (
        walk.steps <= algorithm.stages
        and aligned > 0
        and cdiv(walk.tiles, aligned) <= _WORTH_OF_KEEPING * cdiv(walk.tiles, most)
    )
    return aligned if keeps else most, keeps


def _reduction(walk: Walk, fresh_steps: int) -> Reduction:
    """The data gradient walks w's taps from the last to the first."""
    axes = (Axis(divisor(span.output), divisor(span.filter), *span[2:]) for span in walk.spans)
    pitch, vector = filters_of(walk.packing).tap_pitch, VECTOR_BYTES // walk.source.element.bytes
    tap_pitch = -pitch if walk.backward else pitch
    shift_taps = walk.line.stride * math.prod(span.filter for span in walk.inside)
    other_taps = math.prod(span.filter for span in walk.spans[1:])
    return Reduction(
        Geometry(tuple(axes), walk.rows, *walk.source.strides[:2]),
        walk.reduction // vector,
        divisor(walk.tap_channels // vector),
        walk.source.shape[2],
        (walk.packing.inner.taps - 1) * pitch if walk.backward else gl.constexpr(0),
        tap_pitch,
        fresh_steps,
        Halo(divisor(other_taps), divisor(walk.run_steps), shift_taps * tap_pitch),
    )


@functools.cache
def _tuning(algorithm: Fitted, signature: Signature, loader: Loader, vector: int) -> Tuning:
    (pixels, channels, depth), (rows, columns) = algorithm.tile, algorithm.product
    size, block = signature.elements[0].bytes, 16 * algorithm.warps
    across, slab = signature.direction == "bwd_data" and size == 2, ROW_BYTES // size
    chunk, pitch = math.gcd(columns, slab), size * depth * algorithm.stage_rows
    ptx = multiply_ptx(algorithm, signature.dtype, across, chunk)
    plain = (depth, channels) if across else (channels, depth)
    return Tuning(
        *(signature.direction, *algorithm.tile, VECTOR_BYTES // size, algorithm.stages),
        (
            Stage(pixels, depth, size * pixels * depth, pitch),
            Stage(*plain, size * channels * depth, pitch, across),
        ),
        loader,
        Mma(block, chunk, rows // block, columns // chunk, ptx, algorithm.swap),
        Epilogue(slab, vector),
        algorithm.registers(size).consumer,
        halo=algorithm.halo,
        teams=algorithm.teams,
    )
