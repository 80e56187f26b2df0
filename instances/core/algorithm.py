"""What every kernel family's algorithm has in common."""

import operator
from abc import ABC, abstractmethod
from dataclasses import MISSING, dataclass, field
from math import prod
from typing import Any, ClassVar

from ckprof.instances.core.contract import Splitting
from ckprof.instances.core.target import Target
from ckprof.ops import InputError, Problem, Signature
from ckprof.ops.dtypes import DTYPES
from ckprof.ops.signature import DIRECTIONS

# 32-bit kernels round sizes up to whole tiles, which must not overflow either.
LARGEST_32_BIT_SIZE = 2**31 - 2**20
# The types that the gradients are computed in.
GRADIENT_DTYPES = ("fp32", "tf32", "fp16", "bf16", "int8", "bf16_fp32weight", "fp16_fp8compute")


def knob(
    tag: str = "", default: Any = MISSING, choices: tuple[Any, ...] = (), kw_only: bool = False
) -> Any:
    """A field of an algorithm. In a name it is `tag` and its value, or absent at its default.

    Stored names rely on that, so a released tag or default never changes.
    """
    return field(default=default, metadata={"tag": tag, "choices": choices}, kw_only=kw_only)


@dataclass(frozen=True)
class Algorithm(ABC):
    """The knobs of one kernel family. An invalid combination cannot be constructed."""

    family: ClassVar[str]
    dtypes: ClassVar[tuple[str, ...]] = tuple(DTYPES)
    directions: ClassVar[tuple[str, ...]] = DIRECTIONS
    # Every algorithm adds a sum's terms in an order that the problem and the device alone decide.
    deterministic: ClassVar[bool] = True
    # A knob that tuning sets as high as will fit, whenever it changes another.
    fills: ClassVar[str] = ""

    def __post_init__(self) -> None:
        for name, spec in self.__dataclass_fields__.items():
            if isinstance(getattr(self, name), list):
                object.__setattr__(self, name, tuple(getattr(self, name)))
            if (choices := spec.metadata.get("choices")) and getattr(self, name) not in choices:
                self.require(False, name, f"must be one of {', '.join(map(str, choices))}")

    @property
    def offset_bits(self) -> int:
        """A family that offers a choice has the field `index_bits`."""
        return getattr(self, "index_bits", 32)

    def require(self, holds: bool, name: str, rule: str) -> None:
        if not holds:
            raise InputError(f"{self.family}: {name} {rule}")

    def check(self, signature: Signature) -> None:
        """Raise InputError if this algorithm cannot be built for `signature`."""
        forward = signature.direction == "fwd"
        directions = " or ".join(self.directions)
        self.require(signature.direction in self.directions, "direction", f"must be {directions}")
        dtypes = [dtype for dtype in self.dtypes if forward or dtype in GRADIENT_DTYPES]
        self.require(signature.dtype in dtypes, "dtype", f"must be one of {', '.join(dtypes)}")
        self.require(forward or not signature.fused, "direction", "must be fwd to fuse anything")

    def require_direction(self, signature: Signature, name: str, *directions: str) -> None:
        """A field that only some directions use must be at its default in the others."""
        unused = getattr(self, name) == self.__dataclass_fields__[name].default
        rule = f"needs the direction {' or '.join(directions)}"
        self.require(unused or signature.direction in directions, name, rule)

    def require_plain_operands(self, signature: Signature, name: str) -> None:
        self.require(
            signature.fused != "scaleadd_ab" and not signature.converts,
            name,
            "only copies the operands, so it cannot convert them or apply scaleadd_ab",
        )

    def require_group_vector(self, signature: Signature, vector: int) -> None:
        self.require(vector == 1 or signature.layout == "NHWGC", "vector", "of groups needs NHWGC")
        self.require_one_access(signature, vector)

    def require_one_access(self, signature: Signature, vector: int) -> None:
        self.require(
            vector * max(signature.types.x.bytes, signature.types.y.bytes) <= 16,
            "vector",
            "must not pass 16 bytes, the widest access",
        )

    @abstractmethod
    def why_not(self, problem: Problem, target: Target) -> str | None:
        """The rule that these sizes or this device break, given that the signature matches."""

    def splitting(self, problem: Problem, target: Target) -> Splitting | None:
        """Asked of gradients only."""
        return None

    def workspace_bytes(self, problem: Problem, target: Target, split_k: int) -> int:
        return 0


@dataclass(frozen=True)
class PortableAlgorithm(Algorithm):
    """Plain Triton, which runs on any GPU that Triton supports and in its interpreter."""

    def why_not(self, problem: Problem, target: Target) -> str | None:
        if target.kind == "cpu":
            return "it needs a GPU, or --device interpreter"
        if self.offset_bits == 32 and not fits_32_bits(problem):
            return "32-bit offsets cannot reach across these tensors"
        if 0 < target.capability < 89 and problem.signature.types.multiplies_fp8:
            return "Triton has fp8 on NVIDIA from sm_89 on"
        return None


def is_power_of_two(value: int) -> bool:
    return isinstance(value, int) and value > 0 and value & (value - 1) == 0


def fits_32_bits(problem: Problem) -> bool:
    padded = map(sum, zip(problem.input, problem.left_pad, problem.right_pad, strict=True))
    elements = [tensor.elements for tensor in problem.tensors]
    if problem.direction == "bwd_data":
        # Its taps run backwards, so a window may start beyond the end of y.
        axes = zip(problem.input, problem.left_pad, problem.stride, problem.output, strict=True)
        beyond = (max(0, (size + pad) // stride + 1 - output) for size, pad, stride, output in axes)
        elements[2] += sum(map(operator.mul, beyond, problem.tensors[2].strides[3:]))
    return max(*elements, *padded, *problem.stride, *problem.dilation) <= LARGEST_32_BIT_SIZE


def why_not_specialization(specialization: str, problem: Problem) -> str | None:
    """CK's filter specialisations, at any rank."""
    unpadded_point = problem.taps == 1 and not any(problem.left_pad + problem.right_pad)
    if specialization == "Filter3x3" and set(problem.filter) != {3}:
        return "Filter3x3 needs a filter of 3 in every dimension"
    if specialization == "Filter1x1Pad0" and not unpadded_point:
        return "Filter1x1Pad0 needs a filter of 1 and no padding"
    if specialization == "Filter1x1Stride1Pad0" and not (
        unpadded_point and set(problem.stride) == {1}
    ):
        return "Filter1x1Stride1Pad0 needs a filter of 1, a stride of 1 and no padding"
    return None


def why_not_vector(problem: Problem, access: str, vector: int) -> str | None:
    """For `loads` of x or `stores` of y, whose vectors run along the innermost axis in memory."""
    loads = access == "loads"
    if problem.signature.channels_last:
        what, size = ("C", problem.C) if loads else ("K", problem.K)
    else:
        what, size = "an image's pixels", prod(problem.input if loads else problem.output)
    if size % vector:
        return f"{access} of {vector} elements need {what} divisible by {vector}"
    return None
