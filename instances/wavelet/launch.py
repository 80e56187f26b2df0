"""The host's half of WAVELET: descriptors for the copy engine, and the kernel's arguments."""

import math
from typing import Any

import torch
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from ckprof.instances.algorithm import Operands
from ckprof.instances.calls import KernelCall, Multiple
from ckprof.instances.fusion import fusion_of
from ckprof.instances.im2col import divisor, geometry_of
from ckprof.instances.packing import VECTOR_BYTES
from ckprof.instances.partials import cast_call, joint_of
from ckprof.instances.phases import phases_of
from ckprof.instances.pixels import pixels_of
from ckprof.instances.repack import repacked
from ckprof.instances.target import Target
from ckprof.instances.tiling import Tiling, cdiv
from ckprof.instances.wavelet.algorithm import ROW_BYTES, Budget, Wavelet
from ckprof.instances.wavelet.engine import windows_words
from ckprof.instances.wavelet.kernel import wavelet
from ckprof.instances.wavelet.loads import Raster, Sizes, Tuning
from ckprof.instances.wavelet.order import order_of
from ckprof.instances.wavelet.pieces import Schedule
from ckprof.instances.wavelet.spans import spans_of, suits_engine
from ckprof.instances.wavelet.stores import Output, swizzled
from ckprof.ops import Problem
from ckprof.ops.layouts import TensorSpec


def wavelet_calls(
    algorithm: Wavelet, problem: Problem, target: Target, operands: Operands
) -> list[KernelCall]:
    packing, parts = algorithm.packing(problem), operands.split_k
    if algorithm.mirror:
        operands = operands._replace(x=operands.y, y=operands.x)
    copies, operands = repacked(packing, operands, target)
    budget, plan = Budget(algorithm, problem.signature), algorithm.plan(problem, target, parts)
    tiling, (seen_x, seen_w, seen_y) = algorithm.tiling(problem), packing.seen
    vector = VECTOR_BYTES // problem.signature.elements[0].bytes
    partials, arrivals = joint_of(operands.workspace, problem, plan.cut_tiles)
    result = partials if algorithm.two_stage else problem.signature.by_role(operands[:3])[2]
    scatters = problem.direction == "bwd_data" and max(problem.stride) > 1
    result, output = _output(budget, problem, result, parts, scatters)
    places: Any
    per_tap, unused = seen_x.C // vector, gl.constexpr(0)
    row_tiles = divisor(tiling.row_tiles) if scatters or algorithm.two_stage else unused
    if problem.direction == "bwd_data":
        x_vector = output.vector.value if problem.signature.channels_last else 1
        places = phases_of(problem, seen_y.tensors[2], (vector, x_vector), partials.device)
        per_tap, channels = (
            cdiv(problem.K, algorithm.tile[2]),
            (seen_w.C, Multiple(seen_y.K, vector)),
        )
    else:
        places, channels = geometry_of(seen_x, vector, algorithm.specialization), (unused, unused)
    divisors = (divisor(per_tap), divisor(tiling.column_tiles), divisor(problem.G))
    raster = _raster(packing.inner, tiling) if problem.direction == "bwd_weight" else unused
    sizes = Sizes(*divisors, row_tiles, *channels, raster)
    schedule = Schedule(
        plan.tiles,
        divisor(plan.steps),
        plan.cut_tiles,
        divisor(plan.share or plan.steps),
        partials,
        arrivals,
        stream_k=gl.constexpr(algorithm.stream_k > 1),
    )
    plain, gathered = _operands(budget, problem, operands)
    im2col = isinstance(gathered, tuple)
    tuning = Tuning(
        *algorithm.tile,
        vector=vector,
        stages=algorithm.stages,
        gathers=algorithm.gathers and not im2col,
        im2col=im2col,
        load_registers=budget.registers.load,
        direction=problem.direction,
        layered=scatters or algorithm.two_stage,
    )
    call = KernelCall(
        wavelet,
        plan.programs,
        (
            *(plain, gathered, result, places, sizes, schedule, output),
            fusion_of(problem, target, operands.extras),
            Tuning(*map(gl.constexpr, tuning)),
        ),
        {"num_warps": algorithm.warps, "maxnreg": budget.registers.entry},
        early=bool(copies),
    )
    if not algorithm.two_stage:
        return [*copies, call]
    order = order_of(algorithm, problem, partials.device)
    return [*copies, call, cast_call(problem, target, partials, operands.w, parts, order)]


def _raster(inner: Problem, tiling: Tiling) -> Raster:
    """Neighbouring programs should share the larger operand: on 1x1 filters that is worth 9%."""
    rows, columns = tiling.row_tiles * tiling.groups, tiling.column_tiles
    return Raster(divisor(rows * columns), divisor(rows if inner.C > inner.K else 1))


def _operands(budget: Budget, problem: Problem, operands: Operands) -> tuple[Any, Any]:
    """The plain one and the gathered one."""
    algorithm = budget.algorithm
    packing, (rows, columns, depth) = algorithm.packing(problem), algorithm.tile
    x, w, y = (seen.tensors[index] for index, seen in enumerate(packing.seen))
    gathered, plain = {
        "fwd": ((operands.x, x, (rows, depth)), (operands.w, as_pixels(w), (columns, depth))),
        "bwd_data": ((operands.y, y, (rows, depth)), (operands.w, as_pixels(w), (depth, columns))),
        "bwd_weight": ((operands.x, x, (depth, columns)), (operands.y, y, (depth, rows))),
    }[problem.direction]
    if algorithm.gathers:
        return matrices(*plain), _windows(budget, packing.inner, *gathered)
    return matrices(*plain), matrices(*gathered)


def _windows(
    budget: Budget, inner: Problem, source: torch.Tensor, spec: TensorSpec, box: tuple[int, int]
) -> Any:
    """A descriptor if the copy engine can gather them, in whole boxes of a tap. Else a pointer."""
    channels = min(box[1], ROW_BYTES // source.itemsize)
    if inner.direction == "bwd_data" or inner.C % channels or not budget.has_room_for_engine:
        return source
    spans = spans_of(inner, spec, inner.output, inner.left_pad)[::-1]
    if not suits_engine(spec, spans):
        return source
    return windows_words(source, spec, spans, (box[0], channels))


def _output(
    budget: Budget, problem: Problem, result: torch.Tensor, parts: int, scatters: bool
) -> tuple[Any, Output]:
    """The weight gradient's parts are like further groups."""
    spec, channels_last = problem.result, problem.signature.channels_last
    if problem.direction == "bwd_weight":
        inner = budget.algorithm.packing(problem).inner
        shape = (parts * inner.G, inner.K, inner.C, *inner.filter)
        spec, channels_last = as_pixels(TensorSpec(shape, (), spec.element)), True
    run = spec.shape[2] if channels_last else spec.elements // math.prod(spec.shape[:3])
    if scatters and not channels_last:
        run = 1
    vector = math.gcd(run, budget.algorithm.store_bytes // result.itemsize)
    writes = channels_last and not scatters and vector * result.itemsize == VECTOR_BYTES
    slabs = (writes, scatters, vector, budget.slab_columns, budget.slab_buffers if writes else 1)
    output = Output(pixels_of(spec, channels_last, vector), *map(gl.constexpr, slabs))
    box = (budget.algorithm.tile[0], budget.slab_columns)
    return matrices(result, spec, box) if writes else result, output


def as_pixels(w: TensorSpec) -> TensorSpec:
    """Dense filters as one channels-last image: a filter is a pixel, and (tap, C) its channels."""
    groups, filters = w.shape[:2]
    width = w.elements // (groups * filters)
    return TensorSpec(
        (1, groups, width, filters), (w.elements, filters * width, 1, width), w.element
    )


def matrices(tensor: torch.Tensor, spec: TensorSpec, box: tuple[int, int]) -> TensorDescriptor:
    """Pixels x channels for each group. Past an edge, zeros are read and nothing is written."""
    _, groups, channels, *_ = spec.shape
    shape = [groups, spec.elements // (groups * channels), channels]
    layout = swizzled(box[1], 8 * tensor.itemsize, rank=3)
    return TensorDescriptor(
        tensor, shape, [spec.strides[1], spec.strides[-1], 1], [1, *box], layout
    )
