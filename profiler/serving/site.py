"""One layer's convolutions: tell a call that was foreseen, and leave any other to torch."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad
from torch.utils._device import DeviceContext

from ckprof.ops import InputError
from ckprof.profiler.serving.calls import (
    Arguments,
    Call,
    autocast_operands,
    call_of,
    frozen,
    uses_tf32,
)
from ckprof.profiler.serving.route import Decision, Route, recorded

_PLAIN = (Tensor, nn.Parameter, type(None))
# A model whose sizes never repeat must not fill the memory with them.
_MOST_KEYS, _MOST_NOTES = 1024, 8

# Cheaper than `is_compiling`, and enough to keep Dynamo from the question about a capture.
_dynamo_traces = torch.compiler.is_dynamo_compiling
_is_compiling = torch.compiler.is_compiling
_dispatch_modes = torch._C._len_torch_dispatch_stack
_function_modes = torch._C._len_torch_function_stack
_transforms_active = torch._C._are_functorch_transforms_active
_jit_trace = torch._C._get_tracing_state
_any_autocast = torch._C._is_any_autocast_enabled
_cudnn_enabled = torch._C._get_cudnn_enabled
_grad_enabled = torch.is_grad_enabled
_is_capturing = torch._C._cuda_isCurrentStreamCapturing
_current_stream: Any = getattr(torch._C, "_cuda_getCurrentRawStream", None)
_CURRENT_DEVICE = -1
_FP32 = torch.float32

# A route, the type that autocast casts to, and whether the input lacks a batch.
_Found = tuple[Route, torch.dtype | None, bool]


class Site:
    """`unforeseen` has the reason for each other kind of call that has come."""

    def __init__(self, decisions: dict[Call, Decision]) -> None:
        self.decisions = decisions
        self.unforeseen: dict[str, Call | None] = {}
        self._found: dict[tuple[Any, ...], _Found | None] = {}
        winning = [decision for decision in decisions.values() if decision.has_winner]
        self._eager = [any(decision.eager[records] for decision in winning) for records in (0, 1)]
        # With autograd on, a frozen layer's call is still not recorded.
        frozen_runs = any(decision.eager[0] and not decision.trains for decision in winning)
        self._by_grad_mode = (self._eager[0], self._eager[1] or frozen_runs)
        self._on_gpu = any(decision.call.device.type == "cuda" for decision in winning)

    def __reduce__(self) -> tuple[Any, ...]:
        return Site, (self.decisions,)

    def is_idle(self) -> bool:
        """Whether every call made now is torch's. Tracers must see torch's own operator."""
        return (
            _dynamo_traces()
            or not (self._by_grad_mode[_grad_enabled()] or self._is_captured())
            or bool(_is_compiling() or _dispatch_modes() or _transforms_active() or _jit_trace())
            or forward_ad._current_level >= 0
            or (_function_modes() > 0 and _is_watched())
        )

    def _is_captured(self) -> bool:
        """The default stream is never captured, and that test is quicker than asking CUDA."""
        return self._on_gpu and _current_stream(_CURRENT_DEVICE) != 0 and _is_capturing()

    def convolve(self, x: Any, w: Any, bias: Any, arguments: tuple[Any, ...]) -> Tensor | None:
        """None leaves the call to torch. `arguments` are the fields of `Arguments`."""
        if type(x) not in _PLAIN or type(w) not in _PLAIN or type(bias) not in _PLAIN:
            return None
        try:
            records = _grad_enabled() and (
                w.requires_grad or x.requires_grad or (bias is not None and bias.requires_grad)
            )
            if not (self._eager[records] or self._is_captured()):
                return None
            dtype = w.dtype
            key = (
                (x.shape, x.stride(), x.dtype, x.device, w.shape, w.stride(), dtype, w.device),
                bias is not None and (bias.shape, bias.dtype, bias.device),
                (x.data_ptr() | w.data_ptr()) & 15,
                arguments,
                _any_autocast() and _autocast_dtype(x),
                dtype is _FP32 and uses_tf32(),
                _cudnn_enabled(),
            )
            found = self._found[key]
        except KeyError:
            found = self._find(key, x, w, bias, Arguments(*arguments))
        except (RuntimeError, TypeError, AttributeError):
            if list in map(type, arguments):
                return self.convolve(x, w, bias, tuple(map(frozen, arguments)))
            # A tensor with no strides or no memory, or an argument that torch will complain of.
            return None
        if found is None:
            return None
        route, cast, unbatched = found
        if not (records or route.output_leg) or not (route.eager[records] or self._is_captured()):
            return None
        if cast:
            x, w = x if x.dtype is cast else x.to(cast), w.to(cast)
            bias = None if bias is None else bias.to(cast)
        if unbatched:
            x = x.unsqueeze(0)
        y = recorded(x, w, bias, route) if records else route.output(x, w, bias)
        return y.squeeze(0) if unbatched else y

    def _find(
        self, key: tuple[Any, ...], x: Tensor, w: Tensor, bias: Any, arguments: Arguments
    ) -> _Found | None:
        found = None
        if (decision := self._decision(x, w, bias, arguments)) and decision.has_winner:
            found = (Route(decision), _autocast_dtype(x), x.dim() == arguments.rank + 1)
        if len(self._found) >= _MOST_KEYS:
            self._found.clear()
        self._found[key] = found
        return found

    def _decision(self, x: Tensor, w: Tensor, bias: Any, arguments: Arguments) -> Decision | None:
        call = None
        try:
            with torch.no_grad():
                x, w, bias = autocast_operands(x, w, bias)
                call = call_of(x, w, bias, arguments)
        except InputError as error:
            reason = str(error)
        else:
            problem = call.problem
            if call not in self.decisions:
                reason = f"{problem.shape_text} {problem.dtype} {problem.layout} on {call.device}"
                reason += ", from other strides" * any(call.copies)
            elif x.data_ptr() % 16 or w.data_ptr() % 16:
                reason = "a tensor does not start at a multiple of 16 bytes"
            else:
                return self.decisions[call]
        if len(self.unforeseen) < _MOST_NOTES:
            self.unforeseen[reason] = call
        return None


def _is_watched() -> bool:
    """A function mode may replace the convolution, unless it only sets the default device."""
    modes = torch.overrides._get_current_function_mode_stack()
    return not all(isinstance(mode, DeviceContext) for mode in modes)


def _autocast_dtype(x: Tensor) -> torch.dtype | None:
    kind = "cuda" if x.is_cuda else "cpu"
    return torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None
