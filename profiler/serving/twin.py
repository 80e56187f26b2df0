"""A twin of a model: the same state, in modules that may be changed without changing the model."""

import copy
import functools
import operator
import weakref
from collections import OrderedDict
from collections.abc import Iterable
from types import CellType, FunctionType, MethodType
from typing import Any

from torch import nn
from torch.nn.utils.prune import BasePruningMethod
from torch.nn.utils.spectral_norm import SpectralNormStateDictHook
from torch.nn.utils.weight_norm import WeightNorm
from torch.utils.hooks import RemovableHandle

from ckprof.profiler.serving.modules import is_sealed, unconnected_state

_HOOK_TABLES = [name for name in vars(nn.Module()) if "_hooks" in name]
# Each is freed when its reparametrisation is removed. `SpectralNorm` itself is not.
_REPARAMETRISING = (WeightNorm, SpectralNormStateDictHook, BasePruningMethod)


def twin_of(model: nn.Module) -> nn.Module:
    """New modules around the same tables of parameters, buffers and hooks, with no site in them."""
    modules = [module for module in model.modules() if not is_sealed(module)]
    twins: dict[int, Any] = {id(module): object.__new__(type(module)) for module in modules}
    for module in modules:
        tables = [vars(module)[name] for name in _HOOK_TABLES if name in vars(module)]
        # A hook that leads to the model is the model's own, and the twin gets its own too.
        if any(_moved(table, twins) is not table for table in tables):
            twins |= {id(table): copy.copy(_moved(table, twins)) for table in tables}
    for module in modules:
        state, twin = unconnected_state(module), twins[id(module)]
        state["_modules"] = copy.copy(module._modules)
        vars(twin).update({name: _moved(value, twins) for name, value in state.items()})
        for hook in (*module._forward_pre_hooks.values(), *module._state_dict_hooks.values()):
            if isinstance(hook, _REPARAMETRISING):
                weakref.finalize(hook, _uncover_parameters, weakref.WeakSet([module, twin]))
    return twins[id(model)]


def _uncover_parameters(modules: Iterable[nn.Module]) -> None:
    """`remove_weight_norm` and its like delete their hook's last result from one module alone.

    In the other it would hide the new parameter, and never change again.
    """
    for module in modules:
        for name in module._parameters:
            vars(module).pop(name, None)


def _moved(value: Any, twins: dict[int, Any], depth: int = 3) -> Any:
    """`value` itself, or if it leads to any of the modules, a copy that leads to their twins.

    Otherwise a hook of the model's own would leave its result on the original.
    """

    def parts(values: Iterable[Any]) -> list[Any] | None:
        new = [_moved(part, twins, depth - 1) for part in values]
        return new if any(map(operator.is_not, values, new)) else None

    kind = type(value)
    if not depth or id(value) in twins:
        return twins.get(id(value), value)
    if kind is MethodType and id(value.__self__) in twins:
        return MethodType(value.__func__, twins[id(value.__self__)])
    if kind is RemovableHandle and id(value.hooks_dict_ref()) in twins:
        first, *rest = (
            _moved(ref(), twins) for ref in (value.hooks_dict_ref, *value.extra_dict_ref)
        )
        handle = RemovableHandle(first, extra_dict=rest)
        handle.id = value.id
        return handle
    if kind in (list, tuple) and (new := parts(value)):
        return kind(new)
    if kind in (dict, OrderedDict) and (new := parts(value.values())):
        return kind(zip(value, new, strict=True))
    if kind is functools.partial and (new := parts([value.func, *value.args])):
        moved: Any = functools.partial(new[0], *new[1:], **value.keywords)
    elif kind is FunctionType and (new := parts(value.__closure__ or ())):
        moved = FunctionType(value.__code__, value.__globals__, None, value.__defaults__, (*new,))
        moved.__kwdefaults__ = value.__kwdefaults__
    else:
        return _moved_cell(value, twins) if kind is CellType else value
    vars(moved).update(vars(value))
    return moved


def _moved_cell(cell: CellType, twins: dict[int, Any]) -> CellType:
    try:
        return CellType(twins[id(cell.cell_contents)])
    except (KeyError, ValueError):
        return cell
