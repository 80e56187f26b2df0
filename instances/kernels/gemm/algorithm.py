"""The knobs of the portable implicit GEMM, and the rules that they obey."""

from abc import abstractmethod
from dataclasses import dataclass
from typing import ClassVar

from ckprof.instances.core.algorithm import (
    PortableAlgorithm,
    fits_32_bits,
    is_power_of_two,
    knob,
    why_not_specialization,
    why_not_vector,
)
from ckprof.instances.core.contract import Splitting
from ckprof.instances.core.target import Target
from ckprof.instances.kernels.gemm.gradient_work import GradientWork
from ckprof.instances.planning.packing import VECTOR_BYTES, Packing, packing_of, why_not_packing
from ckprof.ops import Problem, Signature

SPECIALIZATIONS = ("Default", "Filter1x1Pad0", "Filter1x1Stride1Pad0", "Filter3x3")
# The generations of NVIDIA's chips with wgmma, and then those with tcgen05, which needs barriers.
_ASYNCHRONOUS, _BARRIER_BYTES = (9, 10, 11), 16


@dataclass(frozen=True)
class MatrixTiles(PortableAlgorithm):
    """`tile` is output pixels x output channels x reduction step.

    `vectors` is the elements in one load and in one store. They are neighbours in memory: channels
    in a channels-last tensor, and pixels in a channels-first one.

    A gradient's `tile` is the rows, columns and step of its own GEMM (see `tiling`), and its
    `vectors` run along K and along C. With `two_stage`, the weight gradient's parts go into an fp32
    workspace, and a second kernel adds and casts them.
    """

    tile: tuple[int, int, int] = knob()
    warps: int = knob("w", 4, (1, 2, 4, 8, 16))
    stages: int = knob("s", 3, (1, 2, 3, 4, 5, 6, 7, 8))
    vectors: tuple[int, int] = knob("v", (1, 1))
    two_stage: bool = knob("two_stage", False, kw_only=True)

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

    def why_not(self, problem: Problem, target: Target) -> str | None:
        if target.is_gpu and (need := self.shared_bytes(problem, target)) > target.shared_bytes:
            return f"it needs {need} bytes of shared memory; the device has {target.shared_bytes}"
        return super().why_not(problem, target)

    def shared_bytes(self, problem: Problem, target: Target) -> int:
        """An upper bound on what Triton allocates, known without compiling."""
        rows, columns, depth = self.tile
        a, b, result = problem.signature.elements
        # The asynchronous multiplies of these chips read a stage while the others fill.
        generation = target.capability // 10
        buffers = self.stages if generation in _ASYNCHRONOUS else max(self.stages - 1, 1)
        barriers = _BARRIER_BYTES * (generation in _ASYNCHRONOUS[1:])
        # An operand that is computed from what was loaded goes through a buffer of its own.
        loads = 2 if problem.signature.fused == "scaleadd_ab" else 1
        buffers = buffers * loads + (loads > 1 or problem.signature.converts)
        stage = (rows * a.bytes + columns * b.bytes) * depth
        if target.arch == "gfx950":
            # From Triton 3.8 on its copies are asynchronous too, into padded buffers.
            buffers, stage = buffers + 1, stage + stage // 16
        if problem.direction == "fwd":
            return max(buffers * stage, rows * columns * result.bytes) + barriers
        # Matrix units read only 16-bit operands transposed in place, and parts leave in 32 bits.
        return max((buffers + (a.bytes != 2)) * stage, rows * columns * 4) + barriers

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
