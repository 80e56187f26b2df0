"""WAVELET as a preset of the Hopper kernel: its policies and its arguments."""

import math
from typing import Any

from triton.experimental.gluon import language as gl

from ckprof.instances.core.arguments import Operands, Pointer, SharedOffset
from ckprof.instances.core.target import Target
from ckprof.instances.device.fusion import fusion_of
from ckprof.instances.device.im2col import divisor, geometry_of
from ckprof.instances.device.mending import definition_of
from ckprof.instances.device.partials import joint_of, sums_in
from ckprof.instances.device.phases import phases_of
from ckprof.instances.device.pixels import pixels_of
from ckprof.instances.device.repack import repacked
from ckprof.instances.device.spread import spread_call
from ckprof.instances.kernels.hopper.channels_first import ImageSteps, images_of
from ckprof.instances.kernels.hopper.epilogue import Output
from ckprof.instances.kernels.hopper.kernel import hopper_convolution
from ckprof.instances.kernels.hopper.limits import has_long_filter
from ckprof.instances.kernels.hopper.maps import as_lines, as_pixels, filters_of, tensor_map
from ckprof.instances.kernels.hopper.producer import Reduction
from ckprof.instances.kernels.hopper.ring import Layout
from ckprof.instances.kernels.hopper.scheduler import Cuts, Interleave, Raster, Schedule
from ckprof.instances.kernels.hopper.tuning import Epilogue, Loader, Mma, Stage, Tuning
from ckprof.instances.kernels.hopper.wavelet.algorithm import Wavelet, compact_bytes, compact_of
from ckprof.instances.kernels.hopper.wavelet.order import cast_of
from ckprof.instances.kernels.hopper.wavelet.sources import Sources
from ckprof.instances.planning.batches import with_operands
from ckprof.instances.planning.packing import VECTOR_BYTES
from ckprof.instances.planning.tiling import cdiv, tiled_work
from ckprof.instances.runtime.calls import KernelCall, compiled_in
from ckprof.ops import Problem
from ckprof.ops.layouts import TensorSpec


def kernel_calls(
    algorithm: Wavelet, problem: Problem, target: Target, whole: Operands
) -> list[KernelCall]:
    pieces = list(with_operands(problem, algorithm.pieces(problem), whole))
    if not (splitting := algorithm.splitting(problem, target)):
        return [call for piece, own in pieces for call in _calls(algorithm, piece, target, own)]
    size = whole.split_k * splitting.part_bytes
    start = algorithm.workspace_bytes(problem, target, whole.split_k) - size
    parts, calls = sums_in(whole.workspace.after(start), problem), []
    for number, (piece, own) in enumerate(pieces):
        calls += _calls(algorithm, piece, target, own, parts.after(number * size // len(pieces)))
    first, joined = pieces[0][0], whole._replace(split_k=whole.split_k * len(pieces))
    return [*calls, cast_of(algorithm, first, target, parts, joined)]


def _calls(
    algorithm: Wavelet,
    problem: Problem,
    target: Target,
    given: Operands,
    parts: Pointer | None = None,
) -> list[KernelCall]:
    """Of one piece of the batch. With two stages, the sums go into `parts`."""
    if compact := compact_of(problem):
        x, rest = given.workspace.view(given.x.dtype), given.workspace.after(compact_bytes(problem))
        calls = _calls(algorithm, compact, target, given._replace(x=x, workspace=rest))
        return [*calls, spread_call(problem, x, given.x)]
    sources, budget = algorithm.sources(problem), algorithm.budget(problem)
    packing = sources.packing
    operands = given._replace(x=given.y, y=given.x) if algorithm.mirror else given
    copies, operands = repacked(packing, operands, target)
    a, b, result = problem.signature.by_role(operands[:3])
    spec, channels_last = _result(algorithm, problem, operands.split_k)
    result = parts or result
    tuning = _tuning(algorithm, problem, spec, channels_last)
    pointers = (b, a) if problem.direction == "bwd_weight" else (a, b)
    y: Any = result
    if tuning.epilogue.tma_buffers:
        y = tensor_map(result, spec, (tuning.rows, budget.slab_columns))
    programs, schedule = _schedule(algorithm, problem, target, operands)
    definition = definition_of(problem, given, packing.added_zeros)
    layout = Layout(SharedOffset(1), SharedOffset(0), divisor(algorithm.stages, compiled_in=True))
    arguments = (
        *(*_operands(sources, pointers, tuning), y),
        layout._replace(plain=SharedOffset(2)) if sources.gathers_plain else layout,
        *(_reduction(algorithm, problem, tuning), schedule),
        Output(pixels_of(spec, channels_last, tuning.epilogue.vector), definition),
        *(fusion_of(problem, target, operands.extras), compiled_in(tuning)),
    )
    options = {"num_warps": algorithm.warps, "maxnreg": budget.registers.entry}
    work = tiled_work(packing.inner, algorithm.tile, schedule.tiles, algorithm.stream_k > 1)
    call = KernelCall(hopper_convolution, programs, arguments, options, bool(copies), work)
    return [*copies, call]


def _operands(sources: Sources, pointers: tuple[Pointer, Pointer], tuning: Tuning) -> list[Any]:
    """The gathered one and the plain one, each as a descriptor if TMA loads it."""
    packing, tf32 = sources.packing, sources.problem.dtype == "tf32"
    weighs = tuning.direction == "bwd_weight"
    specs = (packing.gathered, packing.stored(2).tensors[2] if weighs else filters_of(packing).spec)
    by_threads, spans = (sources.kind == "gather", sources.gathers_plain), (sources.spans, ())
    return [
        pointers[i]
        if by_threads[i]
        else tensor_map(
            pointers[i],
            as_lines(specs[i]) if sources.channels_first[i] else specs[i],
            tuning.stage[i][:2],
            tf32,
            spans[i],
        )
        for i in range(2)
    ]


def _result(algorithm: Wavelet, problem: Problem, parts: int) -> tuple[TensorSpec, bool]:
    """The result as pixels x channels, and whether its channels are last."""
    if problem.direction != "bwd_weight":
        return problem.result, problem.signature.channels_last
    inner = algorithm.packing(problem).inner
    shape = (parts * inner.G, inner.K, inner.C, *inner.filter)
    return as_pixels(TensorSpec(shape, (), problem.result.element)), True


def _stage(extent: int, depth: int, itemsize: int, across: bool) -> Stage:
    rows, width = (depth, extent) if across else (extent, depth)
    return Stage(rows, width, itemsize * rows * width, itemsize * rows * width, across)


def _tuning(
    algorithm: Wavelet, problem: Problem, result: TensorSpec, channels_last: bool
) -> Tuning:
    sources, budget = algorithm.sources(problem), algorithm.budget(problem)
    packing, size, (rows, columns, depth) = sources.packing, budget.operand_bytes, algorithm.tile
    extents = (columns, rows) if problem.direction == "bwd_weight" else (rows, columns)
    gathered, plain = (
        _stage(extent, depth, size, across)
        for extent, across in zip(extents, sources.across, strict=True)
    )
    gathers = sources.kind == "gather"
    loader = Loader(
        *(sources.kind, gathers or sources.gathers_plain, budget.registers.producer),
        copy_bytes=sources.copy_bytes,
        long_filter=gathers and has_long_filter(packing.inner),
        tap_axis=filters_of(packing).tap_axis,
        gathers_plain=sources.gathers_plain,
    )
    scatters = problem.direction == "bwd_data" and max(problem.stride) > 1
    run = result.shape[2] if channels_last else 1 if scatters else math.prod(result.shape[3:])
    vector = math.gcd(run, algorithm.store_bytes // budget.result_bytes)
    # A store by TMA could land after the result had been mended.
    by_tma = channels_last and not (scatters or packing.added_zeros or algorithm.swap)
    by_tma = by_tma and vector * budget.result_bytes == VECTOR_BYTES
    return Tuning(
        *(problem.direction, *algorithm.tile, VECTOR_BYTES // size, algorithm.stages),
        (gathered, plain),
        loader,
        Mma(
            *algorithm.product,
            swap=algorithm.swap,
            registers=budget.through_registers,
            scratch=budget.through_scratch,
        ),
        Epilogue(budget.slab_columns, vector, by_tma * budget.slab_buffers, scatters),
        budget.registers.consumer,
        layered=scatters or algorithm.two_stage,
        planes=packing.planes,
    )


def _reduction(algorithm: Wavelet, problem: Problem, tuning: Tuning) -> Reduction:
    sources, vector, zero = algorithm.sources(problem), tuning.vector, gl.constexpr(0)
    packing, tap_pitch = sources.packing, filters_of(sources.packing).tap_pitch
    x, y, channels = packing.stored(0), packing.stored(2).tensors[2], packing.gathered.shape[2]
    run = 1 if sources.channels_first[0] else vector
    per_tap = cdiv(channels, tuning.depth) * tuning.depth // vector
    if problem.direction == "bwd_data":
        x_vector = tuning.epilogue.vector if problem.signature.channels_last else 1
        phases = phases_of(problem, y, (run, x_vector))
        reduction = Reduction(phases.gather, zero, divisor(per_tap), channels, zero, tap_pitch)
        if tuning.epilogue.scatters:
            reduction = reduction._replace(phases=phases)
    else:
        geometry = geometry_of(x, run, algorithm.specialization)
        per_tap = per_tap if sources.channels_first[0] else channels // vector
        reduction = Reduction(
            geometry, x.taps * per_tap, divisor(per_tap), channels, zero, tap_pitch
        )
    if packing.planes > 1:
        return reduction._replace(plane_groups=problem.G)
    return _with_images(reduction, sources, y) if algorithm.native else reduction


def _with_images(reduction: Reduction, sources: Sources, y: TensorSpec) -> Reduction:
    run, images = sources.copy_bytes // y.element.bytes, list(reduction.images)
    if sources.channels_first[0]:
        geometry = None if sources.in_order else reduction.geometry
        images[0] = images_of(sources.packing.gathered, run, geometry)
    if sources.channels_first[1]:
        images[1] = images_of(y, run if sources.gathers_plain else 1)
    if sources.image_steps:
        steps = ImageSteps(divisor(sources.image_steps), math.prod(y.shape[3:]))
        reduction = reduction._replace(per_image=steps)
    return reduction._replace(images=tuple(images))


def _schedule(
    algorithm: Wavelet, problem: Problem, target: Target, operands: Operands
) -> tuple[int, Schedule]:
    shares, tiling = algorithm.shares(problem, target, operands.split_k), algorithm.tiling(problem)
    counts = (shares.steps, tiling.column_tiles, problem.G, tiling.row_tiles)
    schedule = Schedule(shares.tiles, *map(divisor, counts))
    if problem.direction == "bwd_data":
        schedule = schedule._replace(tap_steps=cdiv(problem.K, algorithm.tile[2]))
    if tiling.phases > 1 and not problem.signature.channels_last:
        # Where the two counts share no factor, a program meets every phase anyway.
        turns = math.gcd(shares.programs, tiling.phases) > 1
        wave = cdiv(shares.programs, tiling.phases) * tiling.phases if turns else shares.tiles
        schedule = schedule._replace(interleave=Interleave(divisor(tiling.phases), divisor(wave)))
    if problem.direction == "bwd_weight":
        # Neighbouring programs should share the larger operand: on 1x1 filters that is worth 9%.
        inner, rows = algorithm.packing(problem).inner, tiling.row_tiles * tiling.groups
        raster = map(divisor, (rows * tiling.column_tiles, rows if inner.C > inner.K else 1))
        schedule = schedule._replace(raster=Raster(*raster))
    if algorithm.stream_k > 1:
        joint = joint_of(operands.workspace, problem, shares.cut_tiles)
        schedule = schedule._replace(cuts=Cuts(shares.cut_tiles, divisor(shares.share), joint))
    return shares.programs, schedule
