"""Run a plan's kernels on any tensors: through CUDA's driver, or through Triton's launcher."""

import ctypes
import threading
from collections.abc import Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import torch
import triton.language as tl

from ckprof.instances.core.arguments import (
    Counters,
    Pointer,
    SharedOffset,
    Table,
    TensorMap,
    mapped,
)
from ckprof.instances.core.costs import Resources
from ckprof.instances.core.target import Target
from ckprof.instances.runtime import driver, releases
from ckprof.instances.runtime.binaries import resources_of
from ckprof.instances.runtime.calls import C_TYPES, KernelCall
from ckprof.instances.runtime.cubin import parameter_offsets

# The public `torch.cuda.current_stream` builds an object, which takes several microseconds.
_current_device = getattr(torch._C, "_cuda_getDevice", None)
_current_stream = getattr(torch._C, "_cuda_getCurrentRawStream", None)


class _Loaded(NamedTuple):
    function: ctypes.c_void_p
    threads: int
    shared_bytes: int
    shared_offsets: list[int]
    parameter_offsets: list[int]
    resources: Resources


# By a call's key and the device's number.
_binaries: dict[tuple[str, int], Any] = {}


class Launcher:
    """A `Runner` of kernel calls."""

    resources: Sequence[Resources] = ()

    def __init__(self, calls: Sequence[KernelCall], device: torch.device) -> None:
        self._calls, self.kernels = calls, len(calls)
        parameters = [value for call in calls for value in call.parameters]
        self._tables = {t: t.values.to(device) for t in parameters if isinstance(t, Table)}
        self.counters = max((c.count for c in parameters if isinstance(c, Counters)), default=0)

    def __call__(self, tensors: Sequence[torch.Tensor]) -> None:
        raise NotImplementedError


def launcher_of(calls: Sequence[KernelCall], target: Target, device: torch.device) -> Launcher:
    return (_CudaLauncher if target.kind == "cuda" else _TritonLauncher)(calls, target, device)


class _TritonLauncher(Launcher):
    """For AMD's GPUs and the interpreter."""

    def __init__(self, calls: Sequence[KernelCall], target: Target, device: torch.device) -> None:
        super().__init__(calls, device)
        self._interprets = target.kind == "interpreter"
        self._device = -1 if self._interprets else device.index
        with torch.cuda.device(self._device):
            self._kernels = [self._kernel(c, target)[(c.programs, 1, 1)] for c in calls]
        if not self._interprets:
            self.resources = [resources_of(self._kernel(call, target)) for call in calls]

    def _kernel(self, call: KernelCall, target: Target) -> Any:
        if self._interprets:
            return call.kernel
        if (key := (f"triton {call.key}", self._device)) not in _binaries:
            _binaries[key] = call.compile(target)
        return _binaries[key]

    def __call__(self, tensors: Sequence[torch.Tensor]) -> None:
        def value_of(argument: Any) -> Any:
            match argument:
                case Pointer():
                    tensor = tensors[argument.tensor]
                    if tensor.dtype == argument.dtype:
                        return tensor
                    size = (tensor.nbytes - argument.offset) // 4 * 4
                    return tensor.view(-1)[argument.offset :][:size].view(argument.dtype)
                case Table():
                    return self._tables[argument]
                case Counters():
                    return tensors[-1]
                # The interpreter would make a tensor of a bare integer.
                case tl.constexpr() if self._interprets and not isinstance(argument.value, int):
                    return argument.value
            return argument

        with torch.cuda.device(self._device):
            for kernel, call in zip(self._kernels, self._calls, strict=True):
                kernel(*mapped(value_of, call.args))


class _CudaLauncher(Launcher):
    """Each thread builds the kernels' parameters once, and then only changes their addresses."""

    def __init__(self, calls: Sequence[KernelCall], target: Target, device: torch.device) -> None:
        super().__init__(calls, device)
        self._device = device.index
        self._launch = driver.library().cuLaunchKernelEx
        self._threads = threading.local()
        with torch.cuda.device(device):
            driver.ensure_context(self._device)
            self._loaded = [self._load(call, target) for call in calls]
        self.resources = [kernel.resources for kernel in self._loaded]

    def _load(self, call: KernelCall, target: Target) -> _Loaded:
        if (key := (call.key, self._device)) not in _binaries:
            binary = call.compile(target)
            threads, shared = 32 * binary.metadata.num_warps, binary.metadata.shared
            function = driver.load(binary.asm["cubin"], binary.name, shared)
            offsets = (call.shared_offsets(binary), parameter_offsets(binary))
            _binaries[key] = _Loaded(function, threads, shared, *offsets, resources_of(binary))
        return _binaries[key]

    def __call__(self, tensors: Sequence[torch.Tensor]) -> None:
        if _current_device() != self._device:  # type: ignore[misc]
            with torch.cuda.device(self._device):
                return self(tensors)
        try:
            block = self._threads.block
        except AttributeError:
            driver.ensure_context(self._device)
            block = self._threads.block = _Block(self._calls, self._loaded, self._tables, tensors)
        for value, tensor, offset in block.pointers:
            value.value = tensors[tensor].data_ptr() + offset
        stream = _current_stream(self._device)  # type: ignore[misc]
        for config, arguments in block.launches:
            config.stream = stream
            if status := self._launch(*arguments):
                driver.check(status)


class _Block:
    """The parameters of all of a plan's kernels. `tensors` are the first run's."""

    def __init__(
        self,
        calls: Sequence[KernelCall],
        loaded: Sequence[_Loaded],
        tables: dict[Table, torch.Tensor],
        tensors: Sequence[torch.Tensor],
    ) -> None:
        self.pointers: list[tuple[ctypes.c_void_p, int, int]] = []
        self.launches: list[tuple[driver.LaunchConfig, tuple[Any, ...]]] = []
        self._tables, self._bases = tables, [tensor.data_ptr() for tensor in tensors]
        self._blocks = [self._filled(*pair) for pair in zip(calls, loaded, strict=True)]
        for call, kernel, block in zip(calls, loaded, self._blocks, strict=True):
            sizes = (call.programs, kernel.threads, kernel.shared_bytes)
            config = driver.launch_config(*sizes, call.early)
            arguments = (ctypes.byref(config), kernel.function, None, block.extra)
            self.launches.append((config, arguments))

    def _filled(self, call: KernelCall, kernel: _Loaded) -> driver.ParameterBlock:
        """The sizes after a descriptor, and the scratch pointers, are unread and stay 0."""
        counts = [
            len(releases.MAP_PARAMETERS) if isinstance(value, TensorMap) else 1
            for value in call.parameters
        ]
        offsets = [kernel.parameter_offsets[n] for n in accumulate(counts, initial=0)]
        placed = list(zip(call.parameters, offsets, strict=False))
        aligned = next((at for value, at in placed if isinstance(value, TensorMap)), 0)
        size = kernel.parameter_offsets[-1] + releases.SCRATCH_PARAMETERS[-1]
        block = driver.ParameterBlock(size, aligned)
        for value, at in placed:
            self._put(value, block, at, kernel)
        return block

    def _put(self, argument: Any, block: driver.ParameterBlock, at: int, kernel: _Loaded) -> None:
        def slot(kind: Any = ctypes.c_void_p) -> Any:
            return kind.from_buffer(block.bytes, at)

        match argument:
            case Pointer():
                self.pointers.append((slot(), argument.tensor, argument.offset))
            case Counters():
                self.pointers += [(slot(), -1, 0)] if argument.count else []
            case Table():
                slot().value = self._tables[argument].data_ptr()
            case SharedOffset():
                slot(ctypes.c_int32).value = kernel.shared_offsets[argument.buffer]
            case TensorMap():
                tensor, offset = argument.base.tensor, argument.base.offset
                driver.put_descriptor(argument, self._bases[tensor] + offset, block, at)
                self.pointers.append((slot(), tensor, offset))
            case _:
                slot(C_TYPES[releases.type_of(argument)]).value = argument
