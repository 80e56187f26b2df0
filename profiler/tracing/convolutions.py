"""The convolutions and their gradients that torch is asked for, as Problems named for layers."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch._prims_common import suggest_memory_format
from torch._subclasses.fake_tensor import FakeTensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from ckprof.ops import Fused, InputError, Problem
from ckprof.ops.errors import located
from ckprof.ops.signature import RANKS

# Every convolution ends as one of these, after autocast. Their first nine arguments are the same.
_CONVOLUTIONS = (torch.ops.aten.convolution, torch.ops.aten._convolution)
# In inference mode these arrive instead, because autograd has not reduced them.
_FRONT_ENDS = (
    *(
        getattr(torch.ops.aten, f"conv{kind}{rank}d")
        for kind in ("", "_transpose")
        for rank in RANKS
    ),
    torch.ops.aten._convolution_mode,
)
_PADDING_FUNCTIONS = (torch.conv1d, torch.conv2d, torch.conv3d)
_DTYPES = {torch.float32: "fp32", torch.float16: "fp16", torch.bfloat16: "bf16", torch.int8: "int8"}


class _Call(NamedTuple):
    """The arguments of `aten.convolution`."""

    input: Tensor
    weight: Tensor
    bias: object
    stride: Sequence[int]
    padding: Sequence[int]
    dilation: Sequence[int]
    transposed: bool
    output_padding: Sequence[int]
    groups: int


class Notes:
    """What one run of `model` asked for."""

    def __init__(self, model: Callable[..., Any], keep_bias: bool = False) -> None:
        self._keep_bias = keep_bias
        self._counts: Counter[Problem] = Counter()
        self._names: dict[int, str] = {}
        self._layers = [getattr(model, "__name__", type(model).__name__)]
        # For a convolution as torch runs it, the layer's own: named, and without a padded copy.
        self._of_layer: dict[Problem, Problem] = {}
        # What the conv1d, conv2d or conv3d in progress was given.
        self.own_input: Tensor | None = None

    @property
    def layer(self) -> str:
        return self._layers[-1]

    def problems(self) -> list[Problem]:
        return [replace(problem, count=count) for problem, count in self._counts.items()]

    @contextmanager
    def taking(self) -> Iterator[None]:
        with (
            nn.modules.module.register_module_forward_pre_hook(self._enter),
            nn.modules.module.register_module_forward_hook(self._leave, always_call=True),
            _OwnInputs(self),
            _Convolutions(self),
        ):
            yield

    def _enter(self, module: nn.Module, inputs: object) -> None:
        if id(module) not in self._names:
            for name, part in module.named_modules():
                self._names.setdefault(id(part), name or type(part).__name__)
        self._layers.append(self._names[id(module)])
        own = (*module.parameters(recurse=False), *module.buffers(recurse=False))
        if any(map(nn.parameter.is_lazy, own)):
            raise InputError(f"{self.layer} is lazy; run it once, so that it has sizes")

    def _leave(self, module: nn.Module, inputs: object, output: object) -> None:
        # If an earlier hook raised, the module was never entered.
        del self._layers[max(len(self._layers) - 1, 1) :]

    def convolution(self, call: _Call, output: Tensor) -> None:
        problem = as_run = self._problem(call, output, call.input)
        if self.own_input is not None:
            problem = self._problem(call, output, self.own_input)
        elif torch._C._current_graph_task_id() != -1:
            # Checkpointing repeats it during the backward pass.
            problem = self._of_layer.get(as_run, as_run)
        self._of_layer.setdefault(as_run, problem)
        if self._keep_bias and call.bias is not None and not call.transposed:
            problem = replace(problem, fused=Fused.parse("bias"))
        self._counts[problem] += 1

    def gradients(self, call: _Call, output: Tensor, wanted: Sequence[bool]) -> None:
        as_run = self._problem(call, output, call.input)
        problem = self._of_layer.get(as_run, as_run)
        directions = ("fwd" if call.transposed else "bwd_data", "bwd_weight")
        for direction, computed in zip(directions, wanted[:2], strict=True):
            if computed:
                self._counts[replace(problem, direction=direction)] += 1

    def _problem(self, call: _Call, output: Tensor, own_input: Tensor) -> Problem:
        with located(self.layer):
            return Problem(
                **_sizes(call, output, own_input),
                dtype=_dtype(call.input, call.weight),
                layout="NHWC" if _is_channels_last(call) else "NCHW",
                name=self.layer,
            )


class _OwnInputs(TorchFunctionMode):
    """For an even filter with padding="same", torch pads a copy of x. An instance needs no copy."""

    def __init__(self, notes: Notes) -> None:
        self._notes = notes

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        if func not in _PADDING_FUNCTIONS:
            return func(*args, **kwargs or {})
        self._notes.own_input = args[0] if args else kwargs["input"]
        try:
            return func(*args, **kwargs or {})
        finally:
            self._notes.own_input = None


class _Convolutions(TorchDispatchMode):
    def __init__(self, notes: Notes) -> None:
        super().__init__()
        self._notes = notes

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        if func.overloadpacket in _FRONT_ENDS:
            with self:
                return func.decompose(*args, **kwargs or {})
        if func.overloadpacket in _CONVOLUTIONS:
            return self._convolution(_Call(*args[:9]))
        # An empty batch, as of a detector that found nothing, launches no kernel.
        if func.overloadpacket is torch.ops.aten.convolution_backward and args[1].numel():
            self._notes.gradients(_Call(*args[1:10]), args[0], args[10])
        return func(*args, **kwargs or {})

    def _convolution(self, call: _Call) -> Tensor:
        with located(self._notes.layer):
            _dtype(call.input, call.weight)
        output = torch.ops.aten.convolution(*call)
        if call.input.numel():
            self._notes.convolution(call, output)
        if not isinstance(output, FakeTensor):
            return output
        # A GPU's library passes the layout on, which a fake convolution does not always do.
        spatial = range(2, output.dim())
        order = [0, *spatial, 1] if _is_channels_last(call) else [0, 1, *spatial]
        return torch.empty_permuted(output.shape, order, dtype=output.dtype, device=output.device)


def _is_channels_last(call: _Call) -> bool:
    """torch takes channels-last from either operand, and passes it on."""
    operands = [call.input, call.weight]
    # It runs 1D as 2D of height 1, having made the input contiguous.
    if call.weight.dim() == 3:
        operands = [call.input.contiguous().unsqueeze(2), call.weight.unsqueeze(2)]
    return any(suggest_memory_format(tensor) != torch.contiguous_format for tensor in operands)


def _sizes(call: _Call, output: Tensor, own_input: Tensor) -> dict[str, Any]:
    weight = call.weight
    rank = weight.dim() - 2
    x = output if call.transposed else own_input
    if call.transposed:
        extra = [-pad for pad in call.output_padding]
    else:
        extra = [a - b for a, b in zip(call.input.shape[2:], x.shape[-rank:], strict=True)]
    # torch lets one number stand for every dimension.
    pads, extra = (list(sizes) * (rank // len(sizes)) for sizes in (call.padding, extra))
    return {
        "G": call.groups,
        "N": call.input.shape[0],
        "K": weight.shape[0] // call.groups,
        "C": weight.shape[1],
        "filter": weight.shape[2:],
        "input": x.shape[-rank:],
        "stride": call.stride,
        "dilation": call.dilation,
        "left_pad": pads,
        "right_pad": [pad + more for pad, more in zip(pads, extra, strict=True)],
        "direction": "bwd_data" if call.transposed else "fwd",
    }


def _dtype(input: Tensor, weight: Tensor) -> str:
    """The type that torch would compute in, which for float32 on a GPU is tf32 by default."""
    if input.dtype != weight.dtype:
        raise InputError(f"its input is {input.dtype}, but its weight is {weight.dtype}")
    if input.dtype not in _DTYPES:
        raise InputError(f"ckprof has no convolution in {input.dtype}")
    cudnn: Any = torch.backends.cudnn
    if input.dtype == torch.float32 and input.is_cuda and cudnn.conv.fp32_precision == "tf32":
        return "tf32"
    return _DTYPES[input.dtype]
