"""The CPU algorithms. They multiply and add in fp32; for int8 in fp64, which is exact."""

from dataclasses import dataclass
from typing import ClassVar

from ckprof.instances.core.algorithm import Algorithm, why_not_specialization
from ckprof.instances.core.contract import Splitting
from ckprof.instances.core.target import Target
from ckprof.ops import Problem


@dataclass(frozen=True)
class CpuAlgorithm(Algorithm):
    index_bits: ClassVar[int] = 64

    def why_not(self, problem: Problem, target: Target) -> str | None:
        return self.why_not_sizes(problem) if target.kind == "cpu" else "it needs --device cpu"

    def why_not_sizes(self, problem: Problem) -> str | None:
        return None

    def splitting(self, problem: Problem, target: Target) -> Splitting | None:
        """Each GEMM's reduction is cut. One thread pool runs the parts in turn, so none is best."""
        return Splitting(1, problem.K if problem.direction == "bwd_data" else problem.pixels)


@dataclass(frozen=True)
class CpuIm2col(CpuAlgorithm):
    """Copy every window out, then one GEMM for each group."""

    family: ClassVar[str] = "cpu_im2col"


@dataclass(frozen=True)
class CpuTaps(CpuAlgorithm):
    """One GEMM for each filter tap, on the shifted input."""

    family: ClassVar[str] = "cpu_taps"


@dataclass(frozen=True)
class CpuPointwise(CpuAlgorithm):
    """The input is already the GEMM's matrix."""

    family: ClassVar[str] = "cpu_pointwise"

    def why_not_sizes(self, problem: Problem) -> str | None:
        return why_not_specialization("Filter1x1Stride1Pad0", problem)


@dataclass(frozen=True)
class CpuDepthwise(CpuAlgorithm):
    """One multiply-add over all the groups for each tap, with no GEMM."""

    family: ClassVar[str] = "cpu_depthwise"

    def why_not_sizes(self, problem: Problem) -> str | None:
        return None if problem.C == 1 else "depthwise needs C = 1"

    def splitting(self, problem: Problem, target: Target) -> Splitting | None:
        return None
