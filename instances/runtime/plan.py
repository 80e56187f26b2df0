"""A plan: an instance made ready for one problem on one device, which then runs on any tensors."""

import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor
from torch._C._dynamo.guards import TensorGuards

from ckprof.instances.core.costs import Resources
from ckprof.ops import InputError, Problem
from ckprof.ops.layouts import TensorSpec
from ckprof.ops.tensors import has_strides, torch_dtype


class Runner(Protocol):
    """Launches `kernels` on x, w, y, the workspace, the extras and `counters` zeros of 32 bits."""

    kernels: int
    counters: int
    resources: Sequence[Resources]

    def __call__(self, tensors: Sequence[Tensor]) -> None: ...


@dataclass(frozen=True, eq=False)
class Bound:
    """A plan's launch on fixed tensors, which it keeps alive."""

    runner: Runner
    tensors: tuple[Tensor, ...]

    def __call__(self) -> None:
        self.runner(self.tensors)


class Plan:
    """It may run from any thread, on any stream, and on several at once.

    It holds a few constants on the device, so keep it until its work, or a graph of it, has ended.
    """

    def __init__(
        self,
        name: str,
        problem: Problem,
        device: torch.device,
        workspace_bytes: int,
        runner: Runner,
    ) -> None:
        self.name, self.problem, self.device = name, problem, device
        self.workspace_bytes = workspace_bytes
        self._runner = runner
        self._tensor_count = len(problem.tensors) + len(problem.extras)
        self._like_the_last: Callable[..., bool] = lambda *tensors: False
        self._nothing = torch.empty(0, dtype=torch.uint8, device=device)
        self._threads = threading.local()
        self._gpu_index = device.index if device.type == "cuda" else None

    def run(
        self,
        x: Tensor,
        w: Tensor,
        y: Tensor,
        *,
        extras: Sequence[Tensor] = (),
        workspace: Tensor | None = None,
    ) -> None:
        """Enqueue the convolution on the current stream. With no `workspace`, one is allocated."""
        self._check(x, w, y, *extras)
        counters = self._stream_counters() if self._runner.counters else self._nothing
        self._runner((x, w, y, self._workspace(workspace), *extras, counters))

    def enqueue(self, x: Tensor, w: Tensor, y: Tensor, extras: Sequence[Tensor]) -> None:
        """`run` with no checks. On a GPU only the addresses are read, so any shape will do."""
        counters = self._stream_counters() if self._runner.counters else self._nothing
        self._runner((x, w, y, self._workspace(None), *extras, counters))

    def release(self) -> None:
        """Free what this thread's runs have kept on the device. The next run allocates it again."""
        vars(self._threads).clear()

    def bind(
        self,
        x: Tensor,
        w: Tensor,
        y: Tensor,
        *,
        extras: Sequence[Tensor] = (),
        workspace: Tensor | None = None,
    ) -> Bound:
        self._check(x, w, y, *extras)
        tensors = (x, w, y, self._workspace(workspace), *extras, self._counters())
        return Bound(self._runner, tensors)

    def _check(self, *tensors: Tensor) -> None:
        """torch's guard compares types, sizes, strides and devices in a fifth of Python's time."""
        addresses = 0
        if len(tensors) == self._tensor_count and self._like_the_last(*tensors):
            for tensor in tensors:
                addresses |= tensor.data_ptr()
            if addresses % 16 == 0:
                return
        check_operands(self.name, self.problem, *tensors)
        if tensors[0].device != self.device:
            raise InputError(f"the plan is for {self.device}, but x is on {tensors[0].device}")
        guard = TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None)
        self._like_the_last = guard.check

    def _workspace(self, given: Tensor | None) -> Tensor:
        size, device = self.workspace_bytes, self.device
        if given is None:
            return torch.empty(size, dtype=torch.uint8, device=device) if size else self._nothing
        if given.nbytes < size or given.device != device or given.data_ptr() % 16:
            raise InputError(f"the workspace must be {size} bytes on {device}, aligned to 16")
        if given.dtype != torch.uint8 or not given.is_contiguous():
            raise InputError("the workspace must be a contiguous tensor of uint8")
        return given

    def _counters(self) -> Tensor:
        return torch.zeros(self._runner.counters, dtype=torch.int32, device=self.device)

    def _stream_counters(self) -> Tensor:
        """A graph gets its own, because it may be replayed on any stream."""
        index = self._gpu_index
        if index is not None and torch._C._cuda_getDevice() != index:
            with torch.cuda.device(index):
                return self._stream_counters()
        if index is None or torch._C._cuda_isCurrentStreamCapturing():
            return self._counters()
        kept: dict[Any, Tensor] = vars(self._threads)
        if (stream := torch._C._cuda_getCurrentRawStream(index)) not in kept:
            kept[stream] = self._counters()
        return kept[stream]


def check_operands(instance: str, problem: Problem, *tensors: Tensor) -> None:
    """x, w, y and the extras must be just what `problem` says, or a kernel would misread them."""
    names = list(problem.fused.extras) if problem.fused else []
    if len(tensors[3:]) != len(names):
        wanted = f"the extras {', '.join(names)}" if names else "no extras"
        raise InputError(f"{instance} takes {wanted}, but got {len(tensors[3:])}")
    specs = (*problem.tensors, *problem.extras)
    for name, tensor, spec in zip((*"xwy", *names), tensors, specs, strict=True):
        _check_tensor(name, tensor, spec, tensors[0])


def _check_tensor(name: str, tensor: Tensor, spec: TensorSpec, x: Tensor) -> None:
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
