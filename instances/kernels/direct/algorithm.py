"""The knobs of the two families that take any sizes and use no matrix units."""

from dataclasses import dataclass
from typing import ClassVar

from ckprof.instances.core.algorithm import PortableAlgorithm, is_power_of_two, knob
from ckprof.instances.core.target import Target
from ckprof.ops import Problem, Signature


@dataclass(frozen=True)
class Direct(PortableAlgorithm):
    """CK's DL. `tile` is output pixels x output channels; a step adds one outer product to it."""

    family: ClassVar[str] = "direct"
    directions: ClassVar[tuple[str, ...]] = ("fwd",)
    spans_groups: ClassVar[bool] = False

    tile: tuple[int, int] = knob()
    warps: int = knob("w", 4, (1, 2, 4, 8))
    index_bits: int = knob("i", 32, (32, 64))

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require(
            len(self.tile) == 2 and all(map(is_power_of_two, self.tile)),
            "tile",
            "must be two powers of two",
        )
        self.require(
            self.tile[0] * self.tile[1] <= self.warps * 32 * 64,
            "tile",
            "must not pass 64 sums a thread: the rest of the registers is needed",
        )

    @property
    def channel_vector(self) -> int:
        return 1


@dataclass(frozen=True)
class GeneralDepthwise(Direct):
    """Any filter, dilation, rank and channel multiplier. A tile's channels span the groups.

    `vector` groups are loaded and stored at once.
    """

    family: ClassVar[str] = "depthwise_general"
    spans_groups: ClassVar[bool] = True

    vector: int = knob("v", 1, (1, 2, 4, 8, 16))

    @property
    def channel_vector(self) -> int:
        return self.vector

    def check(self, signature: Signature) -> None:
        super().check(signature)
        self.require_group_vector(signature, self.vector)
        self.require(self.vector <= self.tile[1], "vector", "must fit in the tile's channels")

    def why_not(self, problem: Problem, target: Target) -> str | None:
        if problem.C != 1:
            return "depthwise needs C = 1"
        if self.vector > 1 and (problem.K > 1 or problem.G % self.vector):
            return f"vectors of {self.vector} groups need K = 1 and G divisible by {self.vector}"
        return super().why_not(problem, target)
