"""WAVELET as a preset of the Hopper kernel: its policies and its arguments."""

import math
from typing import Any

from triton.experimental.gluon import language as gl

from ckprof.instances.core.arguments import Operands, SharedOffset
from ckprof.instances.core.target import Target
from ckprof.instances.device.fusion import fusion_of
from ckprof.instances.device.im2col import divisor, geometry_of
from ckprof.instances.device.mending import definition_of
from ckprof.instances.device.partials import cast_call, joint_of, sums_in
from ckprof.instances.device.phases import phases_of
from ckprof.instances.device.pixels import pixels_of
from ckprof.instances.device.repack import repacked
from ckprof.instances.kernels.hopper.epilogue import Output
from ckprof.instances.kernels.hopper.kernel import hopper_convolution
from ckprof.instances.kernels.hopper.limits import has_long_filter
from ckprof.instances.kernels.hopper.maps import as_pixels, tensor_map
from ckprof.instances.kernels.hopper.producer import Reduction
from ckprof.instances.kernels.hopper.ring import Layout
from ckprof.instances.kernels.hopper.scheduler import Cuts, Raster, Schedule
from ckprof.instances.kernels.hopper.tuning import Epilogue, Loader, Mma, Stage, Tuning
from ckprof.instances.kernels.hopper.wavelet.algorithm import Budget, Wavelet
from ckprof.instances.kernels.hopper.wavelet.order import order_of
from ckprof.instances.planning.packing import VECTOR_BYTES
from ckprof.instances.planning.tiling import cdiv, tiled_work
from ckprof.instances.runtime.calls import KernelCall, compiled_in
from ckprof.ops import Problem
from ckprof.ops.layouts import TensorSpec


def kernel_calls(
    algorithm: Wavelet, problem: Problem, target: Target, given: Operands
) -> list[KernelCall]:
    packing, budget = algorithm.packing(problem), Budget(algorithm, problem.signature)
    operands = given._replace(x=given.y, y=given.x) if algorithm.mirror else given
    copies, operands = repacked(packing, operands, target)
    a, b, result = problem.signature.by_role(operands[:3])
    spec, channels_last = _result(algorithm, problem, operands.split_k)
    if algorithm.two_stage:
        result = sums_in(operands.workspace, problem)
    tuning, tf32 = _tuning(budget, problem, spec, channels_last), problem.dtype == "tf32"
    source, other, other_spec = a, b, as_pixels(packing.seen[1].tensors[1])
    if problem.direction == "bwd_weight":
        source, other, other_spec = b, a, packing.seen[2].tensors[2]
    gathered: Any = source
    if tuning.loader.kind != "gather":
        spans = algorithm.im2col_spans(packing)
        gathered = tensor_map(source, packing.gathered, tuning.stage[0][:2], tf32, spans)
    y: Any = result
    if tuning.epilogue.tma_buffers:
        y = tensor_map(result, spec, (tuning.rows, budget.slab_columns))
    programs, schedule = _schedule(algorithm, problem, target, operands)
    definition = definition_of(problem, given, packing.added_zeros)
    arguments = (
        *(gathered, tensor_map(other, other_spec, tuning.stage[1][:2], tf32), y),
        Layout(SharedOffset(1), SharedOffset(0), divisor(algorithm.stages, compiled_in=True)),
        *(_reduction(algorithm, problem, tuning), schedule),
        Output(pixels_of(spec, channels_last, tuning.epilogue.vector), definition),
        *(fusion_of(problem, target, operands.extras), compiled_in(tuning)),
    )
    options = {"num_warps": algorithm.warps, "maxnreg": budget.registers.entry}
    work = tiled_work(packing.inner, algorithm.tile, schedule.tiles, algorithm.stream_k > 1)
    call = KernelCall(hopper_convolution, programs, arguments, options, bool(copies), work)
    calls = [*copies, call]
    if algorithm.two_stage:
        # In the mirror, the padding of y meets values of x.
        order = order_of(algorithm, problem)
        calls.append(cast_call(problem, target, result, given, order, algorithm.mirror))
    return calls


def _result(algorithm: Wavelet, problem: Problem, parts: int) -> tuple[TensorSpec, bool]:
    """The result as pixels x channels, and whether its channels are last."""
    if problem.direction != "bwd_weight":
        return problem.result, problem.signature.channels_last
    inner = algorithm.packing(problem).inner
    shape = (parts * inner.G, inner.K, inner.C, *inner.filter)
    return as_pixels(TensorSpec(shape, (), problem.result.element)), True


def _tuning(budget: Budget, problem: Problem, result: TensorSpec, channels_last: bool) -> Tuning:
    algorithm, size = budget.algorithm, budget.operand_bytes
    packing, (rows, columns, depth) = algorithm.packing(problem), algorithm.tile
    boxes = {
        "fwd": ((rows, depth), (columns, depth)),
        "bwd_data": ((rows, depth), (depth, columns)),
        "bwd_weight": ((depth, columns), (depth, rows)),
    }[problem.direction]
    gathered, plain = (Stage(*box, *[size * math.prod(box)] * 2) for box in boxes)
    im2col = algorithm.im2col_spans(packing)
    kind = "im2col" if im2col else "gather" if algorithm.gathers else "tiled"
    long_filter = kind == "gather" and has_long_filter(packing.inner)
    scatters = problem.direction == "bwd_data" and max(problem.stride) > 1
    run = result.shape[2] if channels_last else 1 if scatters else math.prod(result.shape[3:])
    vector = math.gcd(run, algorithm.store_bytes // budget.result_bytes)
    # A store by TMA could land after the result had been mended.
    by_tma = channels_last and not (scatters or packing.added_zeros)
    by_tma = by_tma and vector * budget.result_bytes == VECTOR_BYTES
    return Tuning(
        *(problem.direction, *algorithm.tile, VECTOR_BYTES // size, algorithm.stages),
        (gathered, plain),
        Loader(kind, budget.registers.producer, long_filter=long_filter),
        Mma(rows, columns),
        Epilogue(budget.slab_columns, vector, by_tma * budget.slab_buffers, scatters),
        budget.registers.consumer,
        layered=scatters or algorithm.two_stage,
    )


def _reduction(algorithm: Wavelet, problem: Problem, tuning: Tuning) -> Reduction:
    seen_x, seen_w, seen_y = algorithm.packing(problem).seen
    vector, zero = tuning.vector, gl.constexpr(0)
    if problem.direction != "bwd_data":
        geometry = geometry_of(seen_x, vector, algorithm.specialization)
        per_tap, channels = seen_x.C // vector, seen_x.C
        return Reduction(
            geometry, seen_x.taps * per_tap, divisor(per_tap), channels, zero, channels
        )
    x_vector = tuning.epilogue.vector if problem.signature.channels_last else 1
    phases = phases_of(problem, seen_y.tensors[2], (vector, x_vector))
    per_tap = cdiv(problem.K, tuning.depth) * tuning.depth // vector
    reduction = Reduction(phases.gather, zero, divisor(per_tap), seen_y.K, zero, seen_w.C)
    return reduction._replace(phases=phases) if tuning.epilogue.scatters else reduction


def _schedule(
    algorithm: Wavelet, problem: Problem, target: Target, operands: Operands
) -> tuple[int, Schedule]:
    shares, tiling = algorithm.shares(problem, target, operands.split_k), algorithm.tiling(problem)
    counts = (shares.steps, tiling.column_tiles, problem.G, tiling.row_tiles)
    schedule = Schedule(shares.tiles, *map(divisor, counts))
    if problem.direction == "bwd_data":
        schedule = schedule._replace(tap_steps=cdiv(problem.K, algorithm.tile[2]))
    if problem.direction == "bwd_weight":
        # Neighbouring programs should share the larger operand: on 1x1 filters that is worth 9%.
        inner, rows = algorithm.packing(problem).inner, tiling.row_tiles * tiling.groups
        raster = map(divisor, (rows * tiling.column_tiles, rows if inner.C > inner.K else 1))
        schedule = schedule._replace(raster=Raster(*raster))
    if algorithm.stream_k > 1:
        joint = joint_of(operands.workspace, problem, shares.cut_tiles)
        schedule = schedule._replace(cuts=Cuts(shares.cut_tiles, divisor(shares.share), joint))
    return shares.programs, schedule
