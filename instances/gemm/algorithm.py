"""The knobs of the portable implicit GEMM, and the rules that they obey."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar

from ckprof.instances.algorithm import (
    Algorithm,
    Operands,
    fits_32_bits,
    is_power_of_two,
    knob,
    why_not_specialization,
    why_not_vectors,
)
from ckprof.instances.target import Target
from ckprof.ops import Problem, Signature

if TYPE_CHECKING:
    from ckprof.instances.calls import KernelCall

SPECIALIZATIONS = ("Default", "Filter1x1Pad0", "Filter1x1Stride1Pad0", "Filter3x3")


@dataclass(frozen=True)
class Gemm(Algorithm):
    """`tile` is output pixels x output channels x reduction step.

    `vectors` is the channels in one load and in one store. With `flat`, the reduction runs over
    tap and channel as one axis, so that a tiny C does not leave most of each step empty.
    """

    family: ClassVar[str] = "gemm"
    dtypes: ClassVar[tuple[str, ...]] = ("fp32", "tf32", "fp16", "bf16")
    single_group: ClassVar[bool] = False

    tile: tuple[int, int, int] = knob()
    warps: int = knob("w", 4, (1, 2, 4, 8, 16))
    stages: int = knob("s", 3, (1, 2, 3, 4, 5, 6, 7, 8))
    vectors: tuple[int, int] = knob("v", (1, 1))
    specialization: str = knob("", "Default", SPECIALIZATIONS)
    flat: bool = knob("flat", False)
    index_bits: int = knob("i", 32, (32, 64))

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require(
            len(self.tile) == 3 and all(is_power_of_two(n) and 16 <= n <= 512 for n in self.tile),
            "tile",
            "must be three powers of two from 16, a matrix instruction's size, to 512",
        )
        self.require(
            self.tile[0] * self.tile[1] <= min(self.warps, 8) * 32 * 128,
            "tile",
            "must not pass 128 sums a thread or 32,768 in all: the rest of the registers is needed",
        )
        self.require(
            len(self.vectors) == 2 and all(map(is_power_of_two, self.vectors)),
            "vectors",
            "must be two powers of two: the channels in a load and in a store",
        )
        self.require(
            not (self.flat and self.pointwise), "flat", "needs a filter of more than one tap"
        )

    @property
    def pointwise(self) -> bool:
        return self.specialization.startswith("Filter1x1")

    def check(self, signature: Signature) -> None:
        super().check(signature)
        self.require(
            signature.dtype in self.dtypes, "dtype", f"must be one of {', '.join(self.dtypes)}"
        )
        self.require(
            max(self.vectors) * signature.types.x.bytes <= 16,
            "vectors",
            "must not pass 16 bytes, the widest access",
        )
        self.require(
            signature.channels_last or max(self.vectors) == 1,
            "vectors",
            "of channels need a channels-last layout",
        )

    def why_not(self, problem: Problem, target: Target) -> str | None:
        if target.kind == "cpu":
            return "it needs a GPU, or --device interpreter"
        if self.single_group and problem.G != 1:
            return "the large tiles are compiled for G = 1"
        if self.index_bits == 32 and not fits_32_bits(problem):
            return "32-bit offsets cannot reach across these tensors"
        if target.is_gpu and (need := self.shared_bytes(problem, target)) > target.shared_bytes:
            return f"it needs {need} bytes of shared memory; the device has {target.shared_bytes}"
        return why_not_specialization(self.specialization, problem) or why_not_vectors(
            *self.vectors, problem
        )

    def shared_bytes(self, problem: Problem, target: Target) -> int:
        """An upper bound on what Triton allocates, known without compiling."""
        rows, columns, depth = self.tile
        # From Hopper on, a multiply reads its stage in place while the others fill.
        in_place = target.kind == "cuda" and int(target.arch.removeprefix("sm_")) >= 90
        buffers = self.stages if in_place else max(self.stages - 1, 1)
        size = problem.signature.types.x.bytes
        return size * max(buffers * (rows + columns) * depth, rows * columns)

    def calls(self, problem: Problem, target: Target, operands: Operands) -> "list[KernelCall]":
        from ckprof.instances.gemm.kernel import forward_call

        return [forward_call(self, problem, operands)]


@dataclass(frozen=True)
class LargeGemm(Gemm):
    """The largest tiles whose sums fit in registers, for 16-bit problems of one group."""

    family: ClassVar[str] = "gemm_large"
    dtypes: ClassVar[tuple[str, ...]] = ("fp16", "bf16")
    single_group: ClassVar[bool] = True
