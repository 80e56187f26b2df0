"""The builder: a signature and an algorithm, validated together, make an instance."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import TYPE_CHECKING

from ckprof.instances.core.algorithm import Algorithm
from ckprof.instances.core.arguments import Operands, Pointer
from ckprof.instances.core.contract import Instance, Launch, Splitting
from ckprof.instances.core.target import Target, target_of
from ckprof.instances.library.families import entry_of
from ckprof.instances.library.naming import name_of, parse_name
from ckprof.ops import InputError, Problem, Signature
from ckprof.ops.errors import located

if TYPE_CHECKING:
    import torch
    from torch import Tensor

    from ckprof.instances.runtime.calls import KernelCall
    from ckprof.instances.runtime.plan import Plan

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
        if problem.fused and (reason := problem.fused.why_not_in_fp32()):
            return reason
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

    def _operands(self, problem: Problem, target: Target) -> Operands:
        import torch

        from ckprof.ops.tensors import dtype_on

        x, w, y, *extras = (
            dtype_on(spec.element, target.arch) for spec in (*problem.tensors, *problem.extras)
        )
        pointers = [Pointer(*pair) for pair in enumerate((x, w, y, torch.uint8, *extras))]
        return Operands._make((*pointers[:4], tuple(pointers[4:]), self._parts(problem, target)))

    def calls(self, problem: Problem, target: Target) -> "list[KernelCall]":
        """A GPU instance's kernels, to compile or to count. This needs no device and no memory."""
        operands = self._operands(problem, target)
        return entry_of(self.algorithm).kernel_calls(self.algorithm, problem, target, operands)

    def plan(self, problem: Problem, device: "torch.device | str") -> "Plan":
        """All that depends on the problem and the device alone. Recent plans are kept."""
        import torch

        device = torch.device(device)
        if device.type == "cuda" and device.index is None:
            device = torch.device("cuda", torch.cuda.current_device())
        return _plan(self, problem, device)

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
        return self.plan(problem, x.device).bind(x, w, y, extras=extras, workspace=workspace)


@lru_cache(maxsize=1024)
def _plan(instance: BuiltInstance, problem: Problem, device: "torch.device") -> "Plan":
    from ckprof.instances.runtime.plan import Plan

    target = target_of(device)
    if reason := instance.why_not(problem, target):
        raise InputError(f"{instance.name} cannot run this problem: {reason}")
    if target.kind == "cpu":
        parts = instance._parts(problem, target)
        runner = entry_of(instance.algorithm).CpuRunner(instance.family, problem, parts)
    else:
        from ckprof.instances.runtime.launchers import launcher_of
        from ckprof.instances.runtime.releases import why_unbuildable

        try:
            runner = launcher_of(instance.calls(problem, target), target, device)
        except Exception as error:
            if reason := why_unbuildable(instance.family):
                error.add_note(reason)
            raise
    return Plan(instance.name, problem, device, instance.workspace_bytes(problem, target), runner)


def build(signature: Signature, algorithm: Algorithm) -> BuiltInstance:
    """An invalid pair raises InputError, which names the field and the rule."""
    return BuiltInstance(signature, algorithm)


def by_name(name: str) -> BuiltInstance:
    """Rebuild a built-in instance from its name, whether or not a pool lists it."""
    with located(f"no instance is named {name!r}"):
        return build(*parse_name(name))
