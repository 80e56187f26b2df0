"""What tuning is told of WAVELET: the work of a launch."""

from ckprof.instances.core.target import Target
from ckprof.instances.kernels.hopper.estimate import Load, Step, outside_rows, time_us
from ckprof.instances.kernels.hopper.wavelet.algorithm import Wavelet
from ckprof.instances.planning.tiling import cdiv
from ckprof.ops import Problem


def estimate_us(algorithm: Wavelet, problem: Problem, target: Target, split_k: int) -> float:
    return time_us(_load(algorithm, problem, target, split_k))


def _load(algorithm: Wavelet, problem: Problem, target: Target, split_k: int) -> Load:
    sources, shares = algorithm.sources(problem), algorithm.shares(problem, target, split_k)
    packing, (rows, columns, depth) = sources.packing, algorithm.tile
    gathered, plain = (columns, rows) if problem.direction == "bwd_weight" else (rows, columns)
    outside = outside_rows(problem.K, plain, shares.programs) if problem.direction == "fwd" else 0
    depth_bytes = depth * algorithm.budget(problem).operand_bytes * packing.planes
    step = Step(
        *algorithm.product,
        # Three planes make six products.
        depth_bytes=depth_bytes * (1 + algorithm.bf16x6),
        loader=sources.kind,
        gathered_bytes=gathered * depth_bytes,
        plain_bytes=plain * depth_bytes,
        outside=outside,
        copy_bytes=sources.copy_bytes,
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
        stages=max(algorithm.stages * streams // packing.planes, 2),
        streams=streams,
        warps=algorithm.warps,
        necessary_bytes=problem.necessary_bytes,
        further=(2 * sum(packing.sizes), partial_bytes),
        parts=cdiv(shares.steps, shares.share),
    )
