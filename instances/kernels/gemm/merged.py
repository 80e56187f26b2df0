"""The rules of the merged-groups family."""

from dataclasses import dataclass
from typing import ClassVar

from ckprof.instances.core.algorithm import why_not_vector
from ckprof.instances.core.target import Target
from ckprof.instances.kernels.gemm.algorithm import MatrixTiles
from ckprof.instances.kernels.gemm.gradient_work import GradientWork
from ckprof.instances.planning.merging import groups_to_merge
from ckprof.ops import Problem, Signature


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
        _, columns, depth = self.tile
        vectors = self.channel_vectors(problem)
        return groups_to_merge(problem, (depth, columns), vectors, ragged=True)

    def gradient_work(self, problem: Problem) -> GradientWork:
        rows, columns, depth = self.tile
        room = (columns, rows if problem.direction == "bwd_weight" else depth)
        merged = groups_to_merge(problem, room, self.vectors[::-1])
        return GradientWork(self, problem, self.packing(problem), merged)

    def why_not(self, problem: Problem, target: Target) -> str | None:
        if reason := super().why_not(problem, target):
            return reason
        if problem.direction != "fwd":
            if (work := self.gradient_work(problem)).merged < 2:
                return "its tile must hold two or more groups that divide G, in whole vectors"
            return work.why_not()
        load, store = self.channel_vectors(problem)
        if problem.G * problem.C % load or problem.G * problem.K % store:
            return f"its vectors need G * C divisible by {load} and G * K by {store}"
        if self.groups_merged(problem) < 2:
            return "its tile must hold two or more groups, in whole vectors"
        if problem.signature.channels_last:
            return None
        return why_not_vector(problem, "stores", self.vectors[1])
