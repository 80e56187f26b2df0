"""What tuning is told of WAVELET: the work of a launch."""

from ckprof.instances.core.arguments import ROW_BYTES
from ckprof.instances.core.target import Target
from ckprof.instances.kernels.hopper.estimate import Load, Step, outside_rows, time_us
from ckprof.instances.kernels.hopper.wavelet.algorithm import Wavelet
from ckprof.instances.planning.tiling import cdiv
from ckprof.ops import Problem


def estimate_us(algorithm: Wavelet, problem: Problem, target: Target, split_k: int) -> float:
    return time_us(_load(algorithm, problem, target, split_k))


def _load(algorithm: Wavelet, problem: Problem, target: Target, split_k: int) -> Load:
    packing, shares = algorithm.packing(problem), algorithm.shares(problem, target, split_k)
    (rows, columns, depth), size = algorithm.tile, problem.signature.elements[0].bytes
    weighs = problem.direction == "bwd_weight"
    gathered, plain = (columns, rows) if weighs else (rows, columns)
    box = min(columns if weighs else depth, ROW_BYTES // size)
    im2col = problem.direction != "bwd_data" and packing.inner.C % box == 0
    outside = outside_rows(problem.K, plain, shares.programs) if problem.direction == "fwd" else 0
    loader = "tiled" if not algorithm.gathers else "im2col" if im2col else "gather"
    depth_bytes = depth * size
    step = Step(
        rows, columns, depth_bytes, loader, gathered * depth_bytes, plain * depth_bytes, outside
    )
    whole = cdiv(shares.tiles - shares.cut_tiles, target.multiprocessors)
    streams = cdiv(shares.programs, target.multiprocessors)
    cut = streams if shares.cut_tiles else 0
    partial_bytes = algorithm.two_stage * split_k * 4 * packing.inner.result.elements
    return Load(
        step,
        tiles=whole + cut,
        steps=whole * shares.steps + cut * shares.share,
        all_steps=shares.tiles * shares.steps,
        stages=algorithm.stages * streams,
        streams=streams,
        warps=algorithm.warps,
        necessary_bytes=problem.necessary_bytes,
        further=(2 * sum(packing.sizes), partial_bytes),
        parts=cdiv(shares.steps, shares.share),
    )
