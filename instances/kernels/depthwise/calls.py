"""The entry of the depthwise family."""

from ckprof.instances.core.arguments import Operands
from ckprof.instances.core.target import Target
from ckprof.instances.kernels.depthwise.algorithm import Depthwise
from ckprof.instances.kernels.depthwise.slide import slide_call
from ckprof.instances.kernels.depthwise.weight import weight_calls
from ckprof.instances.runtime.calls import KernelCall
from ckprof.ops import Problem


def kernel_calls(
    algorithm: Depthwise, problem: Problem, target: Target, operands: Operands
) -> list[KernelCall]:
    if problem.direction == "bwd_weight":
        return weight_calls(algorithm, problem, target, operands)
    return [slide_call(algorithm, problem, target, operands)]
