"""The contract that built-in kernels, users' kernels and the vendor library all meet."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, NamedTuple

from ckprof.instances.core.target import Target
from ckprof.ops import InputError, Problem

if TYPE_CHECKING:
    from torch import Tensor

# Enqueues all the device work of one convolution on the current stream, and never synchronises.
Launch = Callable[[], object]


class Splitting(NamedTuple):
    """Split-K: the factor that suits the device, the most that have work, and each one's memory."""

    auto: int
    most: int
    part_bytes: int = 0


class Instance(ABC):
    """One way to compute convolutions. A subclass needs only `name` and `prepare`."""

    @property
    @abstractmethod
    def name(self) -> str: ...

    @property
    def family(self) -> str:
        return "plugin"

    @property
    def deterministic(self) -> bool:
        """Whether equal inputs always give the same bits. The verifier holds it to that."""
        return False

    def why_not(self, problem: Problem, target: Target) -> str | None:
        """The rule that keeps this instance from running `problem` on `target`, if any."""
        if problem.direction != "fwd" or problem.fused:
            return "it computes plain forward convolutions only"
        return None

    def workspace_bytes(self, problem: Problem, target: Target) -> int:
        return 0

    def splitting(self, problem: Problem, target: Target) -> Splitting | None:
        """How a gradient's sums can be cut into parts, if `with_split` can do that."""
        return None

    def with_split(self, factor: int) -> "Instance":
        """This instance with its sums cut into `factor` parts, instead of what it would choose."""
        if factor != 1:
            raise InputError(f"{self.name} does not split its sums")
        return self

    @abstractmethod
    def prepare(
        self,
        problem: Problem,
        x: "Tensor",
        w: "Tensor",
        y: "Tensor",
        *,
        extras: Sequence["Tensor"] = (),
        workspace: "Tensor | None" = None,
    ) -> Launch:
        """Bind the tensors. This is not timed, so it must not depend on what they hold.

        `extras` are a fused operation's tensors, and `workspace` is `workspace_bytes` of uint8.
        """
