"""What every kernel family's algorithm has in common."""

from abc import ABC, abstractmethod
from dataclasses import MISSING, dataclass, field
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

from ckprof.instances.contract import Launch
from ckprof.instances.target import Target
from ckprof.ops import InputError, Problem, Signature

if TYPE_CHECKING:
    from torch import Tensor

    from ckprof.instances.calls import KernelCall

# 32-bit kernels round sizes up to whole tiles, which must not overflow either.
_LARGEST_32_BIT_SIZE = 2**31 - 2**20


class Operands(NamedTuple):
    x: "Tensor"
    w: "Tensor"
    y: "Tensor"
    workspace: "Tensor"


def knob(tag: str = "", default: Any = MISSING, choices: tuple[Any, ...] = ()) -> Any:
    """A field of an algorithm. In a name it is `tag` and its value, or absent at its default.

    Stored names rely on that, so a released tag or default never changes.
    """
    return field(default=default, metadata={"tag": tag, "choices": choices})


@dataclass(frozen=True)
class Algorithm(ABC):
    """The knobs of one kernel family. An invalid combination cannot be constructed."""

    family: ClassVar[str]
    # Every algorithm so far adds a sum's terms in an order that the problem alone decides.
    deterministic: ClassVar[bool] = True

    def __post_init__(self) -> None:
        for name, spec in self.__dataclass_fields__.items():
            if isinstance(getattr(self, name), list):
                object.__setattr__(self, name, tuple(getattr(self, name)))
            if choices := spec.metadata.get("choices"):
                listed = ", ".join(map(str, choices))
                self.require(getattr(self, name) in choices, name, f"must be one of {listed}")

    def require(self, holds: bool, name: str, rule: str) -> None:
        if not holds:
            raise InputError(f"{self.family}: {name} {rule}")

    def check(self, signature: Signature) -> None:
        """Raise InputError if this algorithm cannot be built for `signature`."""
        self.require(signature.direction == "fwd", "direction", "must be fwd")
        self.require(not signature.fused, "fused", "operations are not supported")

    @abstractmethod
    def why_not(self, problem: Problem, target: Target) -> str | None:
        """The rule that these sizes or this device break, given that the signature matches."""

    def workspace_bytes(self, problem: Problem, target: Target) -> int:
        return 0

    def calls(self, problem: Problem, target: Target, operands: Operands) -> "list[KernelCall]":
        """The kernels of one launch, in order. Meta tensors are enough to compile them."""
        return []

    def bind(self, problem: Problem, target: Target, operands: Operands) -> Launch:
        launches = [call.bind(target) for call in self.calls(problem, target, operands)]

        def launch() -> None:
            for kernel in launches:
                kernel()

        return launch


def is_power_of_two(value: int) -> bool:
    return isinstance(value, int) and value > 0 and value & (value - 1) == 0


def fits_32_bits(problem: Problem) -> bool:
    padded = map(sum, zip(problem.input, problem.left_pad, problem.right_pad, strict=True))
    elements = (tensor.elements for tensor in problem.tensors)
    return max(*elements, *padded, *problem.stride, *problem.dilation) <= _LARGEST_32_BIT_SIZE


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


def why_not_vectors(load: int, store: int, problem: Problem) -> str | None:
    if problem.C % load:
        return f"loads of {load} channels need C divisible by {load}"
    if problem.K % store:
        return f"stores of {store} channels need K divisible by {store}"
    return None
