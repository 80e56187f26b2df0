"""A twin of a model, and the means by which its layers' convolutions reach their sites.

Only a layer that has a winner is changed, and only by attributes: its class stays what it was.
"""

import copy
import functools
import operator
from collections import OrderedDict
from collections.abc import Callable, Iterable, Sequence
from types import CellType, FunctionType, MethodType
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import pad
from torch.overrides import TorchFunctionMode

from ckprof.profiler.serving.calls import Arguments
from ckprof.profiler.serving.site import Site

_CLASSES = (nn.Conv1d, nn.Conv2d, nn.Conv3d)
# Each function's rank, and whether it is transposed.
CONVOLUTIONS: dict[Any, tuple[int, bool]] = {
    getattr(torch, f"conv{'_transpose' * transposed}{rank}d"): (rank, transposed)
    for rank in (1, 2, 3)
    for transposed in (False, True)
}
_REPLICATE = "_replicate_for_data_parallel"


def is_sealed(module: nn.Module) -> bool:
    """A scripted or compiled module runs code that is bound to it, so no twin can stand in."""
    compiled = "_orig_mod" in module._modules or module._compiled_call_impl is not None
    return compiled or isinstance(module, torch.jit.ScriptModule)


def twin_of(model: nn.Module) -> nn.Module:
    """New modules around the same tables of parameters, buffers and hooks, with no site in them."""
    modules = [module for module in model.modules() if not is_sealed(module)]
    twins = {id(module): object.__new__(type(module)) for module in modules}
    for module in modules:
        state = dict(vars(module))
        if isinstance(state.get("_conv_forward"), _Layer):
            del state["_conv_forward"]
        if isinstance(scope := state.get("forward"), _Scope):
            del state["forward"], state[_REPLICATE]
            state |= {"forward": scope.own} if scope.own else {}
        state["_modules"] = copy.copy(module._modules)
        vars(twins[id(module)]).update({k: _moved(value, twins) for k, value in state.items()})
    return twins[id(model)]


def _moved(value: Any, twins: dict[int, nn.Module], depth: int = 3) -> Any:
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


def _moved_cell(cell: CellType, twins: dict[int, nn.Module]) -> CellType:
    try:
        return CellType(twins[id(cell.cell_contents)])
    except (KeyError, ValueError):
        return cell


def is_plain(module: nn.Module) -> bool:
    """Whether all that it runs is torch's own Conv1d, Conv2d or Conv3d."""
    methods = ("forward", "_conv_forward")
    return not vars(module).keys() & methods and any(
        all(getattr(type(module), name, None) is getattr(kind, name) for name in methods)
        for kind in _CLASSES
    )


def connect(module: nn.Module, site: Site | None) -> None:
    """With no site, the module steps out of the scope of the one that calls it."""
    if site and is_plain(module):
        vars(module)["_conv_forward"] = _Layer(module, site)
    elif not is_sealed(module):
        scope = _Scope(module, site, vars(module).get("forward"))
        vars(module).update({"forward": scope, _REPLICATE: scope.replicate})


class _Layer:
    """In place of `_conv_forward`, which torch calls after the hooks and parametrisations."""

    def __init__(self, module: Any, site: Site) -> None:
        self.module, self.site = module, site
        self.rank = len(module.kernel_size)

    def __call__(self, x: Tensor, w: Tensor, bias: Tensor | None) -> Tensor:
        module = self.module
        if self.site.is_idle():
            return type(module)._conv_forward(module, x, w, bias)
        padding = module.padding
        if module.padding_mode != "zeros":
            x, padding = pad(x, module._reversed_padding_repeated_twice, module.padding_mode), 0
        sizes = (module.stride, padding, module.dilation, module.groups)
        y = self.site.convolve(x, w, bias, (self.rank, False, *sizes))
        return _FUNCTIONS[self.rank](x, w, bias, *sizes) if y is None else y


_FUNCTIONS: dict[int, Any] = {1: torch.conv1d, 2: torch.conv2d, 3: torch.conv3d}


class _Scope:
    """In place of `forward`, in a module that calls torch's functions itself.

    A function mode costs every call that is made under it, so it is on for this module alone.
    `own` is a `forward` that the module already had as an attribute.
    """

    def __init__(self, module: nn.Module, site: Site | None, own: Any) -> None:
        self.module, self.site, self.own = module, site, own

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        """`inspect.signature` follows this."""
        return self.own or MethodType(type(self.module).forward, self.module)

    def __call__(self, *inputs: Any, **keywords: Any) -> Any:
        forward = self.__wrapped__
        if torch.compiler.is_compiling():
            return forward(*inputs, **keywords)
        outer = torch.overrides._get_current_function_mode()
        if outer := (outer if isinstance(outer, _Interceptor) else None):
            torch._C._pop_torch_function_stack()
        try:
            if not self.site or self.site.is_idle():
                return forward(*inputs, **keywords)
            with _Interceptor(self.site):
                return forward(*inputs, **keywords)
        finally:
            if outer:
                torch._C._push_on_torch_function_stack(outer)

    def replicate(self) -> nn.Module:
        """DataParallel copies the attributes, and this one would run the module on its old GPU."""
        replica = type(self.module)._replicate_for_data_parallel(self.module)
        vars(replica)["forward"] = _Scope(replica, self.site, self.own)
        return replica


class _Interceptor(TorchFunctionMode):
    def __init__(self, site: Site) -> None:
        self._site = site

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        if func in CONVOLUTIONS and not self._site.is_idle():
            y = self._site.convolve(*parts_of(func, args, kwargs))
            if y is not None:
                return y
        return func(*args, **kwargs) if kwargs else func(*args)


def parts_of(func: Any, args: Sequence[Any], kwargs: Any) -> tuple[Any, Any, Any, Arguments]:
    """The input, the weight, the bias and the rest. torch parses them before it asks a mode."""
    rank, transposed = CONVOLUTIONS[func]
    last = ("output_padding", "groups", "dilation") if transposed else ("dilation", "groups")
    given = dict(zip(("input", "weight", "bias", "stride", "padding", *last), args, strict=False))
    given |= kwargs or {}
    x, w, bias = (given.pop(name, None) for name in ("input", "weight", "bias"))
    sizes = {
        name: tuple(value) if isinstance(value, list) else value
        for name, value in given.items()
        if name in Arguments._fields
    }
    return x, w, bias, Arguments(rank, transposed, **sizes)
