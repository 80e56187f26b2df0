"""Running a model on fake tensors, which have sizes, types and devices but no data."""

import builtins
import functools
import gc
import inspect
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch._subclasses import fake_tensor
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from ckprof.profiler.tracing.convolutions import Notes
from ckprof.profiler.tracing.tensors import EXPOSING, tensors_in

_NEEDS_DATA = (
    fake_tensor.DataDependentOutputException,
    fake_tensor.DynamicOutputShapeException,
    fake_tensor.UnsupportedOperatorException,
)
_SET_DATA = vars(torch._C.TensorBase)["data"].__set__
_AUTOCAST_KEYS = {"cuda": "AutocastCUDA", "cpu": "AutocastCPU"}


class Dataless:
    """Afterwards, `need` says what first needed values, and `on_meta` that there are none."""

    def __init__(self, notes: Notes) -> None:
        self.need = ""
        self.on_meta = False
        self._notes = notes

    @contextmanager
    def running(self) -> Iterator[None]:
        fakes = FakeTensorMode(allow_non_fake_inputs=True)
        try:
            with fakes, _Operations(self, fakes), _Functions(self):
                yield
        finally:
            _purge_caches(fakes)

    def refuse(self, operation: object) -> NoReturn:
        need = f"{self._notes.layer} needs the values in a tensor ({operation})"
        self.need = self.need or need
        raise RuntimeError(need)


class _Operations(TorchDispatchMode):
    """Keeps real tensors out: torch would really compute `batches_tracked += 1`."""

    def __init__(self, run: Dataless, fakes: FakeTensorMode) -> None:
        super().__init__()
        self._run = run
        self._fakes = fakes
        self._scalars: dict[int, tuple[Tensor, Tensor]] = {}

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        self._run.on_meta |= any(tensor.is_meta for tensor in tensors_in(args, kwargs))
        # Only a fake copy would change its shape, and the model goes on with the real one.
        if torch.Tag.inplace_view in func.tags and not isinstance(args[0], FakeTensor):
            self._run.refuse(func)
        if func not in self._fakes.lift_fns:
            args, kwargs = tree_map_only(Tensor, self._emptied, (args, kwargs))
        try:
            return func(*args, **kwargs or {})
        except _NEEDS_DATA:
            self._run.refuse(func)

    def _emptied(self, tensor: Tensor) -> Tensor:
        if isinstance(tensor, FakeTensor):
            return tensor
        if tensor.dim() or not tensor.is_cpu or tensor.requires_grad:
            return self._fakes.from_tensor(tensor, static_shapes=True)
        # A counter, such as an optimiser's step, is read back. A copy of it keeps its value.
        if id(tensor) not in self._scalars:
            with fake_tensor.unset_fake_temporarily():
                copy = tensor.clone()
            self._scalars[id(tensor)] = tensor, torch.ops.aten.lift_fresh(copy)
        return self._scalars[id(tensor)][1]


class _Functions(TorchFunctionMode):
    def __init__(self, run: Dataless) -> None:
        self._run = run

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        on_meta = any(tensor.is_meta for tensor in tensors_in(args, kwargs))
        self._run.on_meta |= on_meta
        # A kernel that is given a fake tensor's address would fault. On meta, none is launched.
        if func in EXPOSING and not (on_meta and func is Tensor.data_ptr):
            self._run.refuse(func.__name__)
        if func is Tensor.__format__ and args[1]:
            self._run.refuse("format")
        if func == _SET_DATA and not isinstance(args[0], FakeTensor):
            # A real tensor cannot take a fake one's place, and need not if only values change.
            if len({(t.shape, t.stride(), t.dtype, t.device) for t in args}) > 1:
                self._run.refuse("setting data")
            return None
        device = next(filter(torch.is_autocast_enabled, _AUTOCAST_KEYS), None)
        if not (on_meta and device and _may_autocast(func, device)):
            return func(*args, **kwargs)
        # Autocast passes over the meta device, so this one call moves to the device that it is for.
        args, kwargs = tree_map_only(Tensor, lambda tensor: tensor.to(device), (args, kwargs))
        return tree_map_only(Tensor, lambda tensor: tensor.to("meta"), func(*args, **kwargs))


def _purge_caches(fakes: FakeTensorMode) -> None:
    """A library that keeps its masks or grids for later calls must not keep fake ones."""

    def tainted(value: Any, depth: int = 3) -> bool:
        if depth and type(value) in (tuple, list, dict):
            return any(tainted(part, depth - 1) for part in gc.get_referents(value))
        return type(value) is FakeTensor and value.fake_mode is fakes

    memoised = type(functools.cache(len))
    for function in [thing for thing in gc.get_objects() if type(thing) is memoised]:
        if tainted(gc.get_referents(function)):
            function.cache_clear()
    for module in list(sys.modules.values()):
        for table in list(getattr(module, "__dict__", {}).values()):
            if type(table) is dict and table is not vars(builtins):
                for key in [key for key, value in table.items() if tainted(value, 1)]:
                    del table[key]


def _may_autocast(func: Any, device: str) -> bool:
    """Whether autocast has a rule for it, or it is Python that may call what has one."""
    composite = inspect.isfunction(func) and func.__module__.endswith(".functional")
    return composite or getattr(func, "__name__", "").partition(".")[0] in _autocast_names(device)


@functools.cache
def _autocast_names(device: str) -> set[str]:
    operators = torch._C._dispatch_get_registrations_for_dispatch_key(_AUTOCAST_KEYS[device])
    return {name.partition("::")[2].partition(".")[0] for name in operators}
