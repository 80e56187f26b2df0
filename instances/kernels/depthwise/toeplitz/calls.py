"""The entry of `depthwise_toeplitz`. In NHWGC, transposes come before and after the product."""

from math import prod

import torch

from ckprof.instances.core.arguments import Operands, Pointer
from ckprof.instances.core.target import Target
from ckprof.instances.device.fusion import fusion_of
from ckprof.instances.device.partials import cast_call
from ckprof.instances.kernels.depthwise.axes import ends_of
from ckprof.instances.kernels.depthwise.toeplitz.algorithm import ToeplitzDepthwise, planar
from ckprof.instances.kernels.depthwise.toeplitz.convolve import convolve_call
from ckprof.instances.kernels.depthwise.toeplitz.lines import lines_call
from ckprof.instances.kernels.depthwise.toeplitz.weight import weight_call
from ckprof.instances.kernels.depthwise.transpose import transpose_call
from ckprof.instances.runtime.calls import KernelCall
from ckprof.ops import Problem


def _pixels(problem: Problem, index: int) -> int:
    return prod(problem.tensors[index].shape[3:])


def _planar_operands(problem: Problem, operands: Operands, source_bytes: int) -> Operands:
    if problem.layout != "NHWGC":
        return operands
    source = operands.workspace.view(operands.x.dtype)
    result = source.after(source_bytes).view(torch.float32 if problem.fused else source.dtype)
    x, y = (result, source) if problem.direction == "bwd_data" else (source, result)
    return operands._replace(x=x, y=y, extras=())


def kernel_calls(
    algorithm: ToeplitzDepthwise, problem: Problem, target: Target, operands: Operands
) -> list[KernelCall]:
    scratch = algorithm.scratch(problem, operands.split_k)
    weights = operands.workspace.after(scratch.source + scratch.result)
    inner, transposes = (
        _planar_operands(problem, operands, scratch.source),
        problem.layout == "NHWGC",
    )
    given: tuple[Pointer, ...] = operands[:3]
    copies: tuple[Pointer, ...] = inner[:3]
    jobs = [(given[i], copies[i], (problem.N, _pixels(problem, i), problem.G)) for i in (0, 2)]
    if problem.direction == "bwd_weight":
        partials = weights.view(torch.float32)
        parts = inner._replace(split_k=inner.split_k * algorithm.folding(problem).sums_a_tap)
        return [
            *([transpose_call(jobs, target)] if transposes else []),
            weight_call(algorithm, planar(problem), target, inner, partials, transposes),
            # A patch runs past the edges of y, whose zeros there meet values of x.
            cast_call(planar(problem), target, partials, parts, added_zeros=True),
        ]
    lines = weights.view(operands.w.dtype)
    first = lines_call(algorithm, problem, target, operands.w, lines)
    product = convolve_call(algorithm, planar(problem), target, inner, lines)
    if not transposes:
        return [first, product]
    source, result = ends_of(problem)
    back = (copies[result], given[result], (problem.N, problem.G, _pixels(problem, result)))
    fusion = fusion_of(problem, target, operands.extras) if problem.fused else None
    return [
        first,
        transpose_call([jobs[source // 2]], target, early=True),
        product,
        transpose_call([back], target, fusion, early=True),
    ]
