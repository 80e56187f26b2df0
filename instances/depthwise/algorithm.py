"""The knobs of the depthwise family, and how it cuts an image into bands."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar

from ckprof.instances.algorithm import Operands, PortableAlgorithm, knob
from ckprof.instances.target import Target
from ckprof.ops import Problem, Signature

if TYPE_CHECKING:
    from ckprof.instances.calls import KernelCall

_MOST_VALUES = 224
# Offsets, masks and conversions take about this many registers more.
_OTHER_REGISTERS = 40
_REGISTERS = 65536
# Loading the filter takes about as long as this many rows.
_SET_UP_ROWS = 2


@dataclass(frozen=True)
class Depthwise(PortableAlgorithm):
    """A thread slides down a strip, `patch` outputs wide, of `vector` groups.

    `lanes` neighbouring threads take neighbouring vectors. More of them read longer runs of the
    input; fewer share more of their filter loads. With `lead`, a thread asks the L2 cache for its
    rows that many output rows early.
    """

    family: ClassVar[str] = "depthwise"
    dtypes: ClassVar[tuple[str, ...]] = ("fp32", "tf32", "fp16", "bf16")

    filter: int = knob("f", choices=(3, 5, 7, 9))
    stride: int = knob("s", choices=(1, 2))
    patch: int = knob("p", choices=tuple(range(1, 17)))
    vector: int = knob("v", 1, (1, 2, 4, 8))
    lanes: int = knob("l", 1, (1, 2, 4, 8, 16, 32))
    warps: int = knob("w", 2, (1, 2, 4, 8))
    lead: int = knob("a", 0, tuple(range(17)))

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require(
            self.values_held <= _MOST_VALUES,
            "patch",
            "and vector leave the filter and the sums too few registers",
        )

    @property
    def depth(self) -> int:
        """The output rows that one input row adds to."""
        return -(-self.filter // self.stride)

    @property
    def span(self) -> int:
        """The input columns that a patch reads."""
        return (self.patch - 1) * self.stride + self.filter

    @property
    def values_held(self) -> int:
        return self.vector * (
            self.filter**2 + self.depth * self.patch + self.stride * self.span // 2
        )

    def check(self, signature: Signature) -> None:
        super().check(signature)
        self.require(signature.rank == 2, "rank", "must be 2")
        self.require_group_vector(signature, self.vector)
        self.require(
            self.lanes == 1 or signature.layout == "NHWGC", "lanes", "over groups need NHWGC"
        )

    def why_not(self, problem: Problem, target: Target) -> str | None:
        if (problem.C, problem.K) != (1, 1):
            return "it needs C = 1 and K = 1"
        wanted = ({self.filter}, {self.stride}, {1})
        if (set(problem.filter), set(problem.stride), set(problem.dilation)) != wanted:
            return f"it is compiled for filter {self.filter}, stride {self.stride} and dilation 1"
        if problem.G % self.vector:
            return f"vectors of {self.vector} groups need G divisible by {self.vector}"
        return super().why_not(problem, target)

    def band_rows(self, problem: Problem, target: Target, threads_a_band: int) -> int:
        """Short bands fill the device, but each loads the filter and its first rows again."""
        height = problem.output[0]
        resident = _REGISTERS // (self.values_held + _OTHER_REGISTERS)
        resident *= max(target.multiprocessors, 1)

        def cost(rows: int) -> float:
            waves = threads_a_band * -(-height // rows) / resident
            # The last wave leaves the device half empty, on average.
            return (rows + self.depth - 1 + _SET_UP_ROWS) * max(waves + 0.5, 1)

        return min((-(-height // bands) for bands in range(1, min(height, 1024) + 1)), key=cost)

    def calls(self, problem: Problem, target: Target, operands: Operands) -> "list[KernelCall]":
        from ckprof.instances.depthwise.kernel import forward_call

        return [forward_call(self, problem, target, operands)]
