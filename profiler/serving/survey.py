"""What one run of a model asks of its layers, and how much other work it does."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from ckprof.ops import InputError
from ckprof.profiler.serving.calls import Arguments, Call, autocast_operands, call_of
from ckprof.profiler.serving.modules import CONVOLUTIONS, is_sealed, parts_of
from ckprof.profiler.tracing.convolutions import Notes
from ckprof.profiler.tracing.tensors import tensors_in


@dataclass
class Use:
    """`gradients` says whether the input's and the weight's are needed."""

    count: int = 0
    gradients: tuple[bool, bool] = (False, False)
    autocasts: bool = False

    def need(self, data: bool, weight: bool) -> None:
        self.gradients = (self.gradients[0] or data, self.gradients[1] or weight)


@dataclass
class Layer:
    """A module of the model. `functions` counts its own calls of torch, `callees` its modules."""

    uses: dict[Call, Use] = field(default_factory=dict)
    refusals: Counter[str] = field(default_factory=Counter)
    functions: int = 0
    callees: dict[str, None] = field(default_factory=dict)


class Survey(Notes):
    """`layers` are by name. `moved_bytes` has an item for each operation, 0 for a convolution."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__(model)
        self.layers: defaultdict[str, Layer] = defaultdict(Layer)
        self.moved_bytes: list[int] = []
        self.counting = True
        named = dict(model.named_modules())
        sealed = {id(part) for m in named.values() if is_sealed(m) for part in m.modules()}
        self._paths = {id(module): name for name, module in named.items()}
        self._sealed = {name for name, module in named.items() if id(module) in sealed}
        self._open = [""]
        self._root = type(model).__name__

    @contextmanager
    def taking(self) -> Iterator[None]:
        with (
            nn.modules.module.register_module_forward_pre_hook(self._enter),
            nn.modules.module.register_module_forward_hook(self._leave, always_call=True),
            _Functions(self),
            _Operations(self),
        ):
            yield

    def _enter(self, module: nn.Module, inputs: object) -> None:
        super()._enter(module, inputs)
        # A module from outside the model counts as a part of the one that calls it.
        name = self._paths.get(id(module), self._open[-1])
        if name != self._open[-1]:
            self.current.callees[name] = None
        self._open.append(name)

    def _leave(self, module: nn.Module, inputs: object, output: object) -> None:
        super()._leave(module, inputs, output)
        del self._open[len(self._layers) :]

    @property
    def current(self) -> Layer:
        return self.layers[self._open[-1]]

    def note(self, x: Any, w: Any, bias: Any, arguments: Arguments) -> None:
        try:
            if self._open[-1] in self._sealed:
                raise InputError("it is part of a scripted or compiled module")
            if any(type(t) not in (Tensor, nn.Parameter) for t in (x, w)):
                raise InputError("a tensor is of a subclass")
            operands = autocast_operands(x, w, bias)
            call = call_of(operands[0], operands[1], operands[2], arguments)
        except InputError as error:
            self.current.refusals[str(error)] += 1
            return
        call = replace(call, problem=replace(call.problem, name=self._open[-1] or self._root))
        use = self.current.uses.setdefault(call, Use())
        if torch.is_grad_enabled():
            use.need(x.requires_grad, w.requires_grad)
        use.count, use.autocasts = use.count + 1, operands[1] is not w


class _Functions(TorchFunctionMode):
    def __init__(self, survey: Survey) -> None:
        self._survey = survey

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        survey = self._survey
        survey.current.functions += 1
        output = func(*args, **kwargs or {})
        if func in CONVOLUTIONS:
            survey.counting = False
            survey.note(*parts_of(func, args, kwargs))
            survey.counting = True
        return output


class _Operations(TorchDispatchMode):
    def __init__(self, survey: Survey) -> None:
        super().__init__()
        self._survey = survey

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **kwargs or {})
        written = tensors_in(result)
        # A view, or an allocation, launches nothing.
        idle = func.is_view or "empty" in func.__name__ or not written
        if self._survey.counting and not idle:
            tensors = [] if "conv" in func.__name__ else [*tensors_in(args, kwargs), *written]
            self._survey.moved_bytes.append(sum(map(_stored_bytes, tensors)))
        return result


def _stored_bytes(tensor: Tensor) -> int:
    if tensor.layout != torch.strided or tensor.is_nested:
        return 0
    return min(tensor.nbytes, tensor.untyped_storage().nbytes())
