"""The entry of the portable matrix families."""

from ckprof.instances.core.arguments import Operands
from ckprof.instances.core.target import Target
from ckprof.instances.kernels.gemm.algorithm import Gemm
from ckprof.instances.kernels.gemm.dual import DualGemm
from ckprof.instances.kernels.gemm.dual_weight import dual_calls
from ckprof.instances.kernels.gemm.forward import forward_calls
from ckprof.instances.kernels.gemm.gradients import gradient_calls
from ckprof.instances.kernels.gemm.merged import MergedGroups
from ckprof.instances.kernels.gemm.merged_forward import merged_call
from ckprof.instances.kernels.gemm.packed import PackedGemm
from ckprof.instances.kernels.gemm.packed_product import packed_calls
from ckprof.instances.runtime.calls import KernelCall
from ckprof.ops import Problem


def kernel_calls(
    algorithm: Gemm | MergedGroups | PackedGemm | DualGemm,
    problem: Problem,
    target: Target,
    operands: Operands,
) -> list[KernelCall]:
    if isinstance(algorithm, PackedGemm):
        return packed_calls(algorithm.work(problem), target, operands)
    if isinstance(algorithm, DualGemm):
        return dual_calls(algorithm, problem, target, operands)
    if problem.direction != "fwd":
        return gradient_calls(algorithm.gradient_work(problem), target, operands)
    if isinstance(algorithm, MergedGroups):
        return [merged_call(algorithm, problem, target, operands)]
    return forward_calls(algorithm, problem, target, operands)
