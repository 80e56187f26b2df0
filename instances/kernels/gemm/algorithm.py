"""The knobs of the portable implicit GEMM, and the rules that they obey."""

from abc import abstractmethod
from dataclasses import dataclass
from typing import ClassVar

from ckprof.instances.core.algorithm import (
    fits_32_bits,
    is_power_of_two,
    knob,
    why_not_specialization,
    why_not_vector,
)
from ckprof.instances.core.contract import Splitting
from ckprof.instances.core.target import Target
from ckprof.instances.kernels.gemm.gradient_work import GradientWork
from ckprof.instances.kernels.gemm.tiles import Tiles
from ckprof.instances.planning.packing import VECTOR_BYTES, Packing, packing_of, why_not_packing
from ckprof.ops import Problem, Signature

SPECIALIZATIONS = ("Default", "Filter1x1Pad0", "Filter1x1Stride1Pad0", "Filter3x3")


@dataclass(frozen=True)
class MatrixTiles(Tiles):
    """`tile` is output pixels x output channels x reduction step.

    `vectors` is the elements in one load and in one store. They are neighbours in memory: channels
    in a channels-last tensor, and pixels in a channels-first one.

    A gradient's `tile` is the rows, columns and step of its own GEMM (see `tiling`), and its
    `vectors` run along K and along C. With `two_stage`, the weight gradient's parts go into an fp32
    workspace, and a second kernel adds and casts them.
    """

    vectors: tuple[int, int] = knob("v", (1, 1))
    two_stage: bool = knob("two_stage", False, kw_only=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require(
            len(self.vectors) == 2 and all(map(is_power_of_two, self.vectors)),
            "vectors",
            "must be two powers of two: the elements in a load and in a store",
        )

    def check(self, signature: Signature) -> None:
        super().check(signature)
        self.require_direction(signature, "two_stage", "bwd_weight")
        types, (a, b, result) = signature.types, signature.elements
        second = result if signature.direction == "fwd" else b
        self.require(
            max(self.vectors[0] * a.bytes, self.vectors[1] * second.bytes) <= VECTOR_BYTES,
            "vectors",
            "must not pass 16 bytes, the widest access",
        )
        self.require(
            types.compute_a.bytes > 1 or self.tile[2] >= 32,
            "tile",
            "needs a step of 32 or more, the depth of an 8-bit matrix instruction",
        )

    @abstractmethod
    def gradient_work(self, problem: Problem) -> GradientWork: ...

    def splitting(self, problem: Problem, target: Target) -> Splitting | None:
        return self.gradient_work(problem).splitting(target)

    def workspace_bytes(self, problem: Problem, target: Target, split_k: int) -> int:
        if problem.direction == "fwd":
            return sum(self.packing(problem).sizes)
        return self.gradient_work(problem).workspace_bytes(target, split_k)

    def packing(self, problem: Problem) -> Packing:
        return Packing.none(problem)


@dataclass(frozen=True)
class Gemm(MatrixTiles):
    """With `flat`, the reduction runs over tap and channel as one axis, so that a tiny C does not
    leave most of each step empty. With `repack`, the operands first go through a `Packing`.
    With `stream_k`, programs take equal shares of all the weight gradient's steps.
    """

    family: ClassVar[str] = "gemm"
    single_group: ClassVar[bool] = False

    specialization: str = knob("", "Default", SPECIALIZATIONS)
    flat: bool = knob("flat", False)
    repack: bool = knob("repack", False)
    index_bits: int = knob("i", 32, (32, 64))
    stream_k: bool = knob("stream_k", False)

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require(
            not (self.flat and self.pointwise), "flat", "needs a filter of more than one tap"
        )
        self.require(
            not self.repack or (self.index_bits == 32 and self.specialization != "Filter3x3"),
            "repack",
            "has 32-bit offsets and may fold the filter: it rules out index_bits 64 and Filter3x3",
        )
        self.require(
            not (self.stream_k and self.two_stage),
            "stream_k",
            "joins its parts within the launch: it rules out two_stage",
        )

    @property
    def pointwise(self) -> bool:
        return self.specialization.startswith("Filter1x1")

    def check(self, signature: Signature) -> None:
        super().check(signature)
        self.require_direction(signature, "flat", "fwd")
        self.require_direction(signature, "stream_k", "bwd_weight")
        in_place = not (signature.channels_last or self.repack)
        dense = self.specialization == "Filter1x1Stride1Pad0"
        if signature.direction == "fwd":
            self.require(
                not in_place or self.vectors[0] == 1 or dense,
                "vectors",
                "cannot load a channels-first input, except with repack or Filter1x1Stride1Pad0",
            )
        else:
            rule = "of channels need a channels-last layout, or repack"
            self.require(not in_place or self.vectors == (1, 1), "vectors", rule)
            rule = "of a gradient must be Default or Filter1x1Stride1Pad0, its explicit GEMM"
            self.require(dense or self.specialization == "Default", "specialization", rule)
        if self.repack:
            self.require_plain_operands(signature, "repack")

    def why_not(self, problem: Problem, target: Target) -> str | None:
        if reason := super().why_not(problem, target):
            return reason
        if self.single_group and problem.G != 1:
            return "the large tiles are compiled for G = 1"
        packing = self.packing(problem)
        if self.repack and not packing.copies:
            return "these tensors need no repacking"
        if self.repack and not fits_32_bits(packing.inner):
            return "32-bit offsets cannot reach across the repacked tensors"
        if problem.direction != "fwd":
            return (
                why_not_specialization(self.specialization, problem)
                or (why_not_packing(problem) if self.repack else None)
                or self.gradient_work(problem).why_not()
            )
        load, store = self.vectors
        if packing.inner.C % load:
            return f"loads of {load} elements need C divisible by {load}"
        return (
            why_not_specialization(self.specialization, problem)
            or (why_not_packing(problem) if self.repack else why_not_vector(problem, "loads", load))
            or why_not_vector(problem, "stores", store)
        )

    def packing(self, problem: Problem) -> Packing:
        return packing_of(problem) if self.repack else Packing.none(problem)

    def gradient_work(self, problem: Problem) -> GradientWork:
        packing = self.packing(problem)
        return GradientWork(self, problem, packing, 1, self.pointwise, self.stream_k)


@dataclass(frozen=True)
class LargeGemm(Gemm):
    """The largest tiles whose sums fit in registers, for 16-bit problems of one group."""

    family: ClassVar[str] = "gemm_large"
    dtypes: ClassVar[tuple[str, ...]] = ("fp16", "bf16")
    directions: ClassVar[tuple[str, ...]] = ("fwd",)
    single_group: ClassVar[bool] = True
