"""The entry of `depthwise_blocked`."""

from ckprof.instances.core.arguments import Operands
from ckprof.instances.core.target import Target
from ckprof.instances.kernels.depthwise.blocked.algorithm import BlockedDepthwise
from ckprof.instances.kernels.depthwise.blocked.convolve import convolve_calls
from ckprof.instances.kernels.depthwise.blocked.weight import weight_calls
from ckprof.instances.runtime.calls import KernelCall
from ckprof.ops import Problem


def kernel_calls(
    algorithm: BlockedDepthwise, problem: Problem, target: Target, operands: Operands
) -> list[KernelCall]:
    calls_of = weight_calls if problem.direction == "bwd_weight" else convolve_calls
    return calls_of(algorithm, problem, target, operands)
