"""A winner, loaded on a device, that takes and returns tensors in torch's shapes."""

import functools
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from ckprof.instances import BuiltInstance, Instance, by_name
from ckprof.instances.core.target import target_of
from ckprof.instances.library import plugins
from ckprof.instances.runtime.toolchain import usual_toolchain
from ckprof.ops import InputError, Problem
from ckprof.ops.layouts import TensorSpec
from ckprof.ops.tensors import torch_dtype

# From a direction's operands A and B and its result, the places of x, w and y.
_PLACES = {"fwd": (0, 1, 2), "bwd_data": (2, 1, 0), "bwd_weight": (1, 2, 0)}


class Form:
    """How a problem's tensor looks to torch, whose channels include the groups at `axis`."""

    def __init__(self, spec: TensorSpec, axis: int, device: torch.device | str) -> None:
        self.spec, self.dtype = spec, torch_dtype(spec.element, device)
        groups, channels = spec.shape[axis : axis + 2]
        outer, inner = spec.strides[axis : axis + 2]
        if min(groups, channels) > 1 and outer != channels * inner:
            raise InputError("this layout keeps the groups apart, which no torch tensor does")
        self.shape = (*spec.shape[:axis], groups * channels, *spec.shape[axis + 2 :])
        step = outer if channels == 1 and groups > 1 else inner
        self.strides = (*spec.strides[:axis], step, *spec.strides[axis + 2 :])
        self._fitting = {self.strides}

    def fits(self, strides: Sequence[int]) -> bool:
        """The stride of an axis of size 1 is never used, so it may be anything."""
        axes = zip(self.shape, self.strides, strides, strict=True)
        return all(size == 1 or wanted == actual for size, wanted, actual in axes)

    def suits(self, tensor: Tensor) -> bool:
        """Unless its strides or its alignment would mislead a kernel."""
        if (strides := tensor.stride()) not in self._fitting and self.fits(strides):
            self._fitting.add(strides)
        return strides in self._fitting and not tensor.data_ptr() % 16

    def conformed(self, tensor: Tensor) -> Tensor:
        """`tensor`, or a copy that suits."""
        if self.suits(tensor):
            return tensor
        return tensor.new_empty_strided(self.shape, self.strides).copy_(tensor)

    def grouped(self, tensor: Tensor) -> Tensor:
        return tensor.detach().as_strided(self.spec.shape, self.spec.strides)


def forms_of(problem: Problem, device: torch.device | str) -> list[Form]:
    """Those of the operands A and B, of the result, and then of the fused operation's tensors."""
    x, w, y = (Form(*pair, device) for pair in zip(problem.tensors, (1, 0, 1), strict=True))
    extents = problem.fused.extras.values() if problem.fused else ()
    axes = (0 if extent in ("w", "channel") else 1 for extent in extents)
    extras = (Form(*pair, device) for pair in zip(problem.extras, axes, strict=True))
    return [*problem.signature.by_role((x, w, y)), *extras]


class Kernel:
    """The operands are (x, w) for `fwd`, (y, w) for `bwd_data` and (y, x) for `bwd_weight`.

    Autograd does not see a call. It may be made from any thread and on any stream, or be captured.
    """

    def __init__(self, problem: Problem, instance: Instance, device: torch.device) -> None:
        self.problem, self.instance, self.device = problem, instance, device
        self.a, self.b, self.result, *self.extras = forms_of(problem, device)
        self._places = _PLACES[problem.direction]
        target = target_of(device)
        if reason := instance.why_not(problem, target):
            raise InputError(f"{instance.name} cannot run this problem: {reason}")
        self.workspace_bytes = instance.workspace_bytes(problem, target)
        self._enqueue: Callable[[Tensor, Tensor, Tensor, Sequence[Tensor]], None] = self._prepared
        if isinstance(instance, BuiltInstance):
            self._plan = instance.plan(problem, device)
            if target.is_gpu:
                self._enqueue = self._plan.enqueue
        else:
            # A plugin compiles in its first launch, and a failure must come to light now.
            forms = (self.a, self.b, *self.extras)
            a, b, *extras = (torch.zeros(f.shape, dtype=f.dtype, device=device) for f in forms)
            self.run(a, b, extras)

    def check(self, operands: Sequence[Tensor]) -> None:
        """Refuse an A, B and extras that `run` would misread."""
        found = [(tensor.shape, tensor.dtype, tensor.device) for tensor in operands]
        wanted = [(form.shape, form.dtype, self.device) for form in (self.a, self.b, *self.extras)]
        if found != wanted:
            raise InputError(f"{self.instance.name} takes the tensors {wanted}, not {found}")

    def run(
        self, a: Tensor, b: Tensor, extras: Sequence[Tensor] = (), out: Tensor | None = None
    ) -> Tensor:
        """The caller vouches for the shapes, types and device. `out` is used if it suits."""
        form, result = self.result, out
        if result is None or not form.suits(result):
            result = a.new_empty_strided(form.shape, form.strides, dtype=form.dtype)
        tensors = (self.a.conformed(a), self.b.conformed(b), result)
        if extras:
            extras = tuple(map(Form.conformed, self.extras, extras))
        x, w, y = self._places
        self._enqueue(tensors[x], tensors[w], tensors[y], extras)
        return result

    def release(self) -> None:
        """Free what this thread's calls have kept on the device."""
        if isinstance(self.instance, BuiltInstance):
            self._plan.release()

    def _prepared(self, x: Tensor, w: Tensor, y: Tensor, extras: Sequence[Tensor]) -> None:
        """Through the instance contract, for kernels that read the tensors' shapes."""
        forms = (self.a, self.b, self.result)
        x, w, y = (forms[p].grouped(t) for p, t in zip(self._places, (x, w, y), strict=True))
        extras = list(map(Form.grouped, self.extras, extras))
        workspace = x.new_empty(self.workspace_bytes, dtype=torch.uint8)
        # Triton launches on the current device, wherever the tensors are.
        with (
            torch.accelerator.device_index(self.device.index if x.is_cuda else None),
            torch.autocast(self.device.type, enabled=False),
            torch.no_grad(),
        ):
            self.instance.prepare(self.problem, x, w, y, extras=extras, workspace=workspace)()


@usual_toolchain()
def kernel_of(problem: Problem, name: str, split_k: int | None, device: torch.device) -> Kernel:
    """Compile and load it, once. A plugin's must be registered in this process."""
    if plugin := plugins.registered_as(name):
        return Kernel(problem, plugin.with_split(split_k or 1), device)
    return _built_in(problem, name, split_k, device)


@functools.cache
def _built_in(problem: Problem, name: str, split_k: int | None, device: torch.device) -> Kernel:
    """Kept for good, because a CUDA graph may outlive its model and still read a plan's tables."""
    return Kernel(problem, by_name(name).with_split(split_k or 1), device)
