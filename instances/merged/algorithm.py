"""The rules of the merged-groups family."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar

from ckprof.instances.algorithm import why_not_vector
from ckprof.instances.gemm.algorithm import MatrixTiles
from ckprof.instances.gemm.plan import GradientPlan
from ckprof.instances.runtime.arguments import Operands
from ckprof.instances.target import Target
from ckprof.ops import Problem, Signature

if TYPE_CHECKING:
    from ckprof.instances.runtime.calls import KernelCall


@dataclass(frozen=True)
class MergedGroups(MatrixTiles):
    """As many groups as fit share a tile, and each tap is one step of the reduction.

    The zeros between the groups' filters are multiplied too, but every load is a whole run.
    """

    family: ClassVar[str] = "merged_groups"

    def check(self, signature: Signature) -> None:
        super().check(signature)
        loads = self.vectors[0] if signature.direction == "fwd" else max(self.vectors)
        self.require(
            signature.layout != "GNHWC", "layout", "must keep a pixel's groups side by side"
        )
        self.require(
            signature.channels_last or loads == 1,
            "vectors",
            "cannot load a channels-first input",
        )

    def channel_vectors(self, problem: Problem) -> tuple[int, int]:
        return self.vectors if problem.signature.channels_last else (1, 1)

    def groups_merged(self, problem: Problem) -> int:
        """The most that fit in the tile and leave every vector aligned, or 1."""
        _, columns, depth = self.tile
        load, store = self.channel_vectors(problem)
        most = min(depth // problem.C, columns // problem.K, problem.G)
        aligned = (
            n for n in range(most, 1, -1) if n * problem.C % load == n * problem.K % store == 0
        )
        return next(aligned, 1)

    def gradient_plan(self, problem: Problem) -> GradientPlan:
        """Whole bundles only: the most groups that fit, divide G and keep the vectors aligned."""
        rows, columns, depth = self.tile
        filters = rows if problem.direction == "bwd_weight" else depth
        most = min(filters // problem.K, columns // problem.C)
        y_vector, vector = self.vectors
        aligned = (
            n
            for n in range(most, 1, -1)
            if problem.G % n == n * problem.K % y_vector == n * problem.C % vector == 0
        )
        return GradientPlan(self, problem, self.packing(problem), merged=next(aligned, 1))

    def why_not(self, problem: Problem, target: Target) -> str | None:
        if reason := super().why_not(problem, target):
            return reason
        if problem.direction != "fwd":
            if (plan := self.gradient_plan(problem)).merged < 2:
                return "its tile must hold two or more groups that divide G, in whole vectors"
            return plan.why_not()
        load, store = self.channel_vectors(problem)
        if problem.G * problem.C % load or problem.G * problem.K % store:
            return f"its vectors need G * C divisible by {load} and G * K by {store}"
        if self.groups_merged(problem) < 2:
            return "its tile must hold two or more groups, in whole vectors"
        if problem.signature.channels_last:
            return None
        return why_not_vector(problem, "stores", self.vectors[1])

    def forward_calls(
        self, problem: Problem, target: Target, operands: Operands
    ) -> "list[KernelCall]":
        from ckprof.instances.merged.kernel import forward_call

        return [forward_call(self, problem, target, operands)]
