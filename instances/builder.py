"""The builder: a signature and an algorithm, validated together, make an instance."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING

from ckprof.instances.algorithm import Algorithm, Operands
from ckprof.instances.contract import Instance, Launch, Splitting
from ckprof.instances.naming import name_of, parse_name
from ckprof.instances.target import Target, target_of
from ckprof.ops import InputError, Problem, Signature
from ckprof.ops.errors import located
from ckprof.ops.layouts import TensorSpec

if TYPE_CHECKING:
    from torch import Tensor

    from ckprof.instances.calls import KernelCall

_MOST_PARTIAL_BYTES = 2**30


@dataclass(frozen=True)
class BuiltInstance(Instance):
    """With no `split_k`, a gradient is split as the device's occupancy suggests."""

    signature: Signature
    algorithm: Algorithm
    split_k: int | None = None

    def __post_init__(self) -> None:
        self.algorithm.check(self.signature)

    @cached_property
    def name(self) -> str:
        return name_of(self.signature, self.algorithm)

    @property
    def family(self) -> str:
        return self.algorithm.family

    @property
    def deterministic(self) -> bool:
        return self.algorithm.deterministic

    def why_not(self, problem: Problem, target: Target) -> str | None:
        if problem.signature != self.signature:
            return f"it is built for {self.signature}, not {problem.signature}"
        reason = self.algorithm.why_not(problem, target)
        if reason or self.split_k is None or self.split_k == 1:
            return reason
        if not (splitting := self.splitting(problem, target)):
            return "it does not split its sums"
        if self.split_k * splitting.part_bytes > _MOST_PARTIAL_BYTES:
            return f"the partial sums of {self.split_k} parts would pass 1 GiB"
        return None

    def splitting(self, problem: Problem, target: Target) -> Splitting | None:
        return None if problem.direction == "fwd" else self.algorithm.splitting(problem, target)

    def with_split(self, factor: int) -> Instance:
        if factor < 1:
            raise InputError(f"a split factor must be positive, not {factor}")
        if self.signature.direction == "fwd":
            return super().with_split(factor)
        return replace(self, split_k=factor)

    def _parts(self, problem: Problem, target: Target) -> int:
        splitting = self.splitting(problem, target)
        return (self.split_k or splitting.auto) if splitting else 1

    def workspace_bytes(self, problem: Problem, target: Target) -> int:
        return self.algorithm.workspace_bytes(problem, target, self._parts(problem, target))

    def calls(self, problem: Problem, target: Target) -> "list[KernelCall]":
        """The kernels of a launch, to compile or to count. This needs no device and no memory."""
        import torch

        from ckprof.ops.tensors import dtype_on

        x, w, y, *extras = (
            torch.empty_strided(
                spec.shape, spec.strides, dtype=dtype_on(spec.element, target.arch), device="meta"
            )
            for spec in (*problem.tensors, *problem.extras)
        )
        size = self.workspace_bytes(problem, target)
        workspace = torch.empty(size, dtype=torch.uint8, device="meta")
        operands = Operands(x, w, y, workspace, tuple(extras), self._parts(problem, target))
        return self.algorithm.calls(problem, target, operands)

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
        import torch

        target = target_of(x.device)
        if reason := self.why_not(problem, target):
            raise InputError(f"{self.name} cannot run this problem: {reason}")
        check_operands(self.name, problem, x, w, y, *extras)
        size = self.workspace_bytes(problem, target)
        if workspace is None:
            workspace = torch.empty(size, dtype=torch.uint8, device=x.device)
        elif workspace.nbytes < size or workspace.device != x.device or workspace.data_ptr() % 16:
            raise InputError(f"the workspace must be {size} bytes on {x.device}, aligned to 16")
        operands = Operands(x, w, y, workspace, tuple(extras), self._parts(problem, target))
        return self.algorithm.bind(problem, target, operands)


def build(signature: Signature, algorithm: Algorithm) -> BuiltInstance:
    """An invalid pair raises InputError, which names the field and the rule."""
    return BuiltInstance(signature, algorithm)


def by_name(name: str) -> BuiltInstance:
    """Rebuild a built-in instance from its name, whether or not a pool lists it."""
    with located(f"no instance is named {name!r}"):
        return build(*parse_name(name))


def check_operands(instance: str, problem: Problem, *tensors: "Tensor") -> None:
    """x, w, y and the extras must be just what `problem` says, or a kernel would misread them."""
    names = list(problem.fused.extras) if problem.fused else []
    if len(tensors[3:]) != len(names):
        wanted = f"the extras {', '.join(names)}" if names else "no extras"
        raise InputError(f"{instance} takes {wanted}, but got {len(tensors[3:])}")
    specs = (*problem.tensors, *problem.extras)
    for name, tensor, spec in zip((*"xwy", *names), tensors, specs, strict=True):
        _check_tensor(name, tensor, spec, tensors[0])


def _check_tensor(name: str, tensor: "Tensor", spec: TensorSpec, x: "Tensor") -> None:
    from ckprof.ops.tensors import has_strides, torch_dtype

    if tensor.shape != spec.shape:
        raise InputError(f"{name} must have shape {spec.shape}, not {tuple(tensor.shape)}")
    if tensor.dtype != (dtype := torch_dtype(spec.element, x.device)):
        raise InputError(f"{name} must be {dtype}, not {tensor.dtype}")
    if not has_strides(tensor, spec):
        raise InputError(f"{name} must have strides {spec.strides}, not {tensor.stride()}")
    if tensor.device != x.device:
        raise InputError(f"{name} is on {tensor.device}, but x is on {x.device}")
    if tensor.data_ptr() % 16:
        raise InputError(f"{name} must start at a multiple of 16 bytes")
