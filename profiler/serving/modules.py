"""The means by which a layer's convolutions reach their site.

Only a layer that has a winner is changed, and only by attributes: its class stays what it was.
"""

from collections.abc import Callable, Sequence
from types import CodeType, MethodType
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import pad
from torch.overrides import TorchFunctionMode

from ckprof.profiler.serving.calls import Arguments, frozen
from ckprof.profiler.serving.site import Site

_CLASSES = (nn.Conv1d, nn.Conv2d, nn.Conv3d)
_REPLICATE = "_replicate_for_data_parallel"


def _spellings(name: str) -> list[Any]:
    """torch's function, and the operators that an exported model calls instead."""
    packet = getattr(torch.ops.aten, name)
    overloads = {"default", "padding", "input"} & set(packet.overloads())
    return [getattr(torch, name), *(getattr(packet, overload) for overload in overloads)]


# Each function's rank, and whether it is transposed.
CONVOLUTIONS: dict[Any, tuple[int, bool]] = {
    function: (rank, transposed)
    for rank in (1, 2, 3)
    for transposed in (False, True)
    for function in _spellings(f"conv{'_transpose' * transposed}{rank}d")
}


def is_sealed(module: nn.Module) -> bool:
    """A scripted or compiled module runs code that is bound to it, so no twin can stand in."""
    compiled = "_orig_mod" in module._modules or module._compiled_call_impl is not None
    return compiled or isinstance(module, torch.jit.ScriptModule)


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
        vars(module)["_conv_forward"] = _Layer(module, site).convolve
    elif not is_sealed(module):
        scope = _Scope(module, site, vars(module).get("forward"))
        vars(module).update({"forward": scope, _REPLICATE: scope.replicate})


def unconnected_state(module: nn.Module) -> dict[str, Any]:
    """Its attributes, as they were before `connect`."""
    state = dict(vars(module))
    if isinstance(getattr(state.get("_conv_forward"), "__self__", None), _Layer):
        del state["_conv_forward"]
    if isinstance(scope := state.get("forward"), _Scope):
        del state["forward"], state[_REPLICATE]
        state |= {"forward": scope.own} if scope.own else {}
    return state


class _Layer:
    """`convolve` replaces `_conv_forward`, which torch calls after the hooks and parametrisations.

    It runs even in a layer that stays with torch, and Python calls a method faster than an object.
    """

    def __init__(self, module: Any, site: Site) -> None:
        self.module, self.site = module, site
        self.rank = len(module.kernel_size)

    def convolve(self, x: Tensor, w: Tensor, bias: Tensor | None) -> Tensor:
        module = self.module
        stride, padding, dilation = module.stride, module.padding, module.dilation
        if module.padding_mode != "zeros":
            x, padding = pad(x, module._reversed_padding_repeated_twice, module.padding_mode), 0
        if not self.site.is_idle():
            arguments = (self.rank, False, stride, padding, dilation, module.groups)
            if (y := self.site.convolve(x, w, bias, arguments)) is not None:
                return y
        return _FUNCTIONS[self.rank](x, w, bias, stride, padding, dilation, module.groups)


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

    @property
    def __code__(self) -> CodeType:
        """`torch.export` reads this."""
        return type(self.module).forward.__code__

    def __call__(self, *inputs: Any, **keywords: Any) -> Any:
        if torch.compiler.is_compiling():
            # Dynamo cannot trace the binding of a method.
            if self.own:
                return self.own(*inputs, **keywords)
            return type(self.module).forward(self.module, *inputs, **keywords)
        forward = self.__wrapped__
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
    sizes = {name: frozen(value) for name, value in given.items() if name in Arguments._fields}
    return x, w, bias, Arguments(rank, transposed, **sizes)
