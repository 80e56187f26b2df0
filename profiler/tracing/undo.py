"""Whatever a run of a model changes is put back, also if it raises.

What the model or the function can reach is noted beforehand. Tensors, modules and optimisers that
it finds in some other way are noted when torch first sees them, before they change.
"""

import random
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from typing import Any

import numpy
import torch
from torch import Tensor, nn
from torch._functorch.pyfunctorch import temporarily_clear_interpreter_stack
from torch._subclasses.fake_tensor import FakeTensor
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from ckprof.profiler.tracing.objects import is_stateful, parts_of, undos_for
from ckprof.profiler.tracing.tensors import (
    EXPOSING,
    Undo,
    place_of,
    storage_of,
    tensors_in,
    undo_for_state,
    undo_for_values,
)

_BACKWARD = (Tensor.backward, torch.autograd.backward, torch.autograd.grad)
_PLAIN = (type(None), bool, int, float, str, bytes)


@contextmanager
def undone(
    model: object, inputs: object, computes: bool
) -> Iterator[Callable[[], AbstractContextManager[None]]]:
    """Gives the context to run in, which must be the innermost of torch's modes.

    Unless the run `computes`, its operations write to no real tensor.
    """
    with ExitStack() as undos:
        undos.enter_context(torch.set_grad_enabled(torch.is_grad_enabled()))
        # Autocast keeps its copies of the weights, and would hand them to the next call.
        torch.clear_autocast_cache()
        undos.callback(torch.clear_autocast_cache)
        undos.callback(random.setstate, random.getstate())
        undos.callback(numpy.random.set_state, numpy.random.get_state(legacy=False))
        log = _Log(undos.callback, computes)
        log.keep([torch.default_generator, *torch.cuda.default_generators])
        log.keep_inputs(inputs)
        log.keep([model])
        yield log.watching


@contextmanager
def _unobserved() -> Iterator[None]:
    """Outside torch's modes, and outside any `vmap` or `grad` that the model is in."""
    with _disable_current_modes(), temporarily_clear_interpreter_stack():
        yield


class _Log:
    """The undos run in reverse order, so each object ends as it was first recorded."""

    def __init__(self, add: Callable[[Undo], object], computes: bool) -> None:
        self._add = add
        self._computes = computes
        # Holding each object keeps its id from being used again.
        self._seen: dict[tuple[int, bool], object] = {}
        self._copied: set[tuple[object, ...]] = set()
        self._new_storages: set[int | None] = set()

    @contextmanager
    def watching(self) -> Iterator[None]:
        with (
            nn.modules.module.register_module_forward_pre_hook(lambda it, _: self.keep([it])),
            register_optimizer_step_pre_hook(lambda it, *_: self.keep([it])),
            _Functions(self),
            _Operations(self),
        ):
            yield

    def keep_inputs(self, inputs: object) -> None:
        """Only these arrays are copied. Any other may be a whole data set."""
        self.keep([inputs], in_model=True)
        for value in self._seen.values():
            if isinstance(value, numpy.ndarray) and value.flags.writeable:
                self._add(partial(numpy.copyto, value, value.copy()))
        if self._computes:
            self.keep_values(tensors_in(inputs))

    def keep(self, values: Iterable[object], in_model: bool = False) -> None:
        """Note these, and all that they lead to."""
        with torch._C.DisableTorchFunction():
            waiting = [(value, in_model) for value in values if self._is_due(value, in_model)]
            if not waiting:
                return
            with _unobserved():
                while waiting:
                    value, inside = waiting.pop()
                    if self._is_due(value, inside):
                        inside = inside or is_stateful(value)
                        self._seen[id(value), inside] = value
                        self._note(value, inside)
                        waiting += [(part, inside) for part in parts_of(value, inside)]

    def _is_due(self, value: object, in_model: bool) -> bool:
        if type(value) in _PLAIN or {(id(value), True), (id(value), in_model)} & self._seen.keys():
            return False
        return not isinstance(value, Tensor) or self._is_callers(value)

    def _is_callers(self, tensor: Tensor) -> bool:
        if isinstance(tensor, FakeTensor) or nn.parameter.is_lazy(tensor):
            return False
        wrapped = torch._C._functorch.is_functorch_wrapped_tensor(tensor)
        return not wrapped and storage_of(tensor) not in self._new_storages

    def _note(self, value: object, in_model: bool) -> None:
        if isinstance(value, Tensor):
            self._add(undo_for_state(value))
            return
        for undo in undos_for(value, in_model):
            self._add(undo)
        # An extension's kernel writes without telling torch. So does another thread, as of
        # DataParallel, which computes even in a run without data.
        if isinstance(value, nn.Module):
            self.keep_values(value.buffers(recurse=False))
            self.keep_values(value.parameters(recurse=False) if self._computes else ())
        if isinstance(value, torch.optim.Optimizer) and self._computes:
            self.keep_values(tensors_in(value.param_groups, list(value.state.values())))
        if isinstance(value, nn.parallel.DistributedDataParallel):
            # Turn off its gradient exchange, which cannot be undone and waits for other ranks.
            self.keep([vars(value)], in_model=True)
            vars(value)["forward"] = value.module

    def keep_values(self, tensors: Iterable[Tensor]) -> None:
        with torch._C.DisableTorchFunction():
            for tensor in filter(self._is_callers, tensors):
                if not tensor.is_meta and (place := place_of(tensor)) not in self._copied:
                    self._copied.add(place)
                    with _unobserved():
                        self._add(undo_for_values(tensor))

    def keep_written(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        if self._computes:
            declared = func._schema.arguments
            given = dict(zip((argument.name for argument in declared), args, strict=False)) | kwargs
            # The normalisations do not declare that they write their running statistics.
            written = [a.name for a in declared if a.is_write or a.name.startswith("running_")]
            self.keep_values(tensors_in([given.get(name) for name in written]))

    def note_new(self, results: object, operands: Sequence[Tensor]) -> None:
        """What the run itself allocates need not be put back."""
        if self._computes:
            storages = set(map(storage_of, tensors_in(results)))
            self._new_storages |= storages - {None, *map(storage_of, operands)}


class _Functions(TorchFunctionMode):
    """Sees the calls that reach no torch operator too, such as `weight.grad = None`."""

    def __init__(self, log: _Log) -> None:
        self._log = log

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        tensors = tensors_in(args, kwargs)
        self._log.keep([*tensors, kwargs.get("generator")])
        if func in EXPOSING:
            self._log.keep_values(tensors)
        if func in _BACKWARD:
            self._log.keep(_leaves_of(tensors))
            # The pass may go on into a graph that the caller built, and still needs.
            kwargs = kwargs | {"retain_graph": True}
        return func(*args, **kwargs)


class _Operations(TorchDispatchMode):
    def __init__(self, log: _Log) -> None:
        super().__init__()
        self._log = log

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        operands = tensors_in(args, kwargs)
        self._log.keep(operands)
        self._log.keep_written(func, args, kwargs)
        results = func(*args, **kwargs)
        self._log.note_new(results, operands)
        return results


def _leaves_of(outputs: Sequence[Tensor]) -> Iterator[Tensor]:
    """The tensors that a backward pass from these gives gradients to."""
    with torch._C.DisableTorchFunction():
        waiting: list[Any] = [output.grad_fn for output in outputs]
    seen = {None}
    while waiting:
        if (node := waiting.pop()) not in seen:
            seen.add(node)
            waiting += [following for following, _ in node.next_functions]
            if hasattr(node, "variable"):
                yield node.variable
