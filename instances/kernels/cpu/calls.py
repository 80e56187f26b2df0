"""The entry of the CPU families, which call torch and have no kernels to compile."""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from ckprof.instances.kernels.cpu import forward, gradients
from ckprof.ops import Problem


@dataclass
class CpuRunner:
    family: str
    problem: Problem
    split_k: int
    kernels: int = 0
    counters: int = 0
    resources: tuple[()] = ()

    def __call__(self, tensors: Sequence[Tensor]) -> None:
        if self.problem.direction == "fwd":
            forward.compute(self.family, self.problem, tensors[:3], tensors[4:-1])
        else:
            gradients.compute(self.family, self.problem, tensors[:3], self.split_k)
