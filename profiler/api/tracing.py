"""`trace`: run a model on tensors that have no data, and note each convolution that it asks for."""

import contextlib
import copy
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch._prims_common import suggest_memory_format
from torch._subclasses import fake_tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from ckprof.ops import InputError, Problem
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
_NEEDS_DATA = (fake_tensor.DataDependentOutputException, fake_tensor.DynamicOutputShapeException)


def trace(model: Callable[..., Any], /, *inputs: Any, **keywords: Any) -> list[Problem]:
    """The distinct convolutions of `model(*inputs, **keywords)`, in order and with their counts.

    No maths runs and the model is left as it was, so both may be on the `meta` device. A
    transposed convolution is the `bwd_data` problem whose x is the layer's output.
    """
    if not callable(model):
        raise InputError(f"trace takes a module or a function, not {type(model).__name__}")
    names = {}
    if isinstance(model, nn.Module):
        names = {module: name for name, module in model.named_modules()}
    for module, name in names.items():
        if any(map(nn.parameter.is_lazy, module.parameters(recurse=False))):
            raise InputError(f"{name or 'the model'} is lazy; run it once, so that it has sizes")
    notes = _Notes(getattr(model, "__name__", type(model).__name__), names)
    try:
        with (
            notes.following_modules(),
            _without_data() as fakes,
            _OwnInputs(notes),
            _Convolutions(notes, fakes),
        ):
            model(*inputs, **keywords)
    except _NEEDS_DATA as error:
        raise InputError(
            f"{notes.layer} needs the values in a tensor ({error.func}), and trace computes none;"
            " trace the parts of the model that do not"
        ) from None
    return [replace(problem, count=count) for problem, count in notes.counts.items()]


class _Notes:
    def __init__(self, model: str, names: Mapping[nn.Module, str]) -> None:
        self.counts: Counter[Problem] = Counter()
        # What the conv1d, conv2d or conv3d in progress was given.
        self.own_input: Tensor | None = None
        self._names = names
        self._layers = [model]

    @property
    def layer(self) -> str:
        return self._layers[-1]

    @contextlib.contextmanager
    def following_modules(self) -> Iterator[None]:
        """Afterwards, put back what any module stored on itself: such tensors have no data."""
        states: dict[nn.Module, dict[str, Any]] = {}

        def protect(module: nn.Module) -> None:
            if module not in states:
                states[module] = state = dict(vars(module))
                held = {k: v for k, v in state.items() if isinstance(v, dict | list | set)}
                vars(module).update({key: copy.copy(value) for key, value in held.items()})

        def enter(module: nn.Module, inputs: object) -> None:
            protect(module)
            unnamed = self.layer if module in self._names else type(module).__name__
            self._layers.append(self._names.get(module) or unnamed)

        def leave(module: nn.Module, inputs: object, output: object) -> None:
            self._layers.pop()

        try:
            for module in self._names:
                protect(module)
            with (
                nn.modules.module.register_module_forward_pre_hook(enter),
                nn.modules.module.register_module_forward_hook(leave),
            ):
                yield
        finally:
            for module, state in states.items():
                vars(module).clear()
                vars(module).update(state)


@contextlib.contextmanager
def _without_data() -> Iterator[fake_tensor.FakeTensorMode]:
    try:
        with (
            torch.no_grad(),
            torch.compiler.set_stance("force_eager"),
            fake_tensor.FakeTensorMode(allow_non_fake_inputs=True) as fakes,
        ):
            yield fakes
    finally:
        # Autocast would hand its empty copies of the weights to the next real call.
        torch.clear_autocast_cache()


class _OwnInputs(TorchFunctionMode):
    """For an even filter with padding="same", torch pads a copy of x. An instance needs no copy."""

    def __init__(self, notes: _Notes) -> None:
        self._notes = notes

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        if func in _PADDING_FUNCTIONS:
            self._notes.own_input = args[0] if args else kwargs["input"]
        try:
            return func(*args, **kwargs or {})
        finally:
            self._notes.own_input = None


class _Convolutions(TorchDispatchMode):
    def __init__(self, notes: _Notes, fakes: fake_tensor.FakeTensorMode) -> None:
        super().__init__()
        self._notes = notes
        self._fakes = fakes

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        if func not in self._fakes.lift_fns:
            # torch would really compute `batches_tracked += 1`, which has no fake operand.
            args, kwargs = tree_map_only(Tensor, self._emptied, (args, kwargs))
        if func.overloadpacket in _CONVOLUTIONS:
            return self._convolution(args)
        if func.overloadpacket in _FRONT_ENDS:
            with self:
                return func.decompose(*args, **kwargs or {})
        return func(*args, **kwargs or {})

    def _emptied(self, tensor: Tensor) -> Tensor:
        if isinstance(tensor, fake_tensor.FakeTensor):
            return tensor
        return self._fakes.from_tensor(tensor, static_shapes=True)

    def _convolution(self, args: Sequence[Any]) -> Tensor:
        output = torch.ops.aten.convolution(*args[:9])
        # A GPU's library takes channels-last from either operand, and passes it on.
        orders = {suggest_memory_format(operand) for operand in args[:2]}
        order = next(iter(orders - {torch.contiguous_format}), torch.contiguous_format)
        layout = "NCHW" if order == torch.contiguous_format else "NHWC"
        notes = self._notes
        with located(notes.layer):
            sizes = _sizes(notes.own_input, output, *args[:9])
            problem = Problem(**sizes, dtype=_dtype(*args[:2]), layout=layout, name=notes.layer)
        notes.counts[problem] += 1
        return torch.empty_like(output, memory_format=order)


def _sizes(
    own_input: Tensor | None,
    output: Tensor,
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    transposed: bool,
    output_padding: Sequence[int],
    groups: int,
) -> dict[str, Any]:
    rank = weight.dim() - 2
    x = output if transposed else input if own_input is None else own_input
    if transposed:
        extra = [-pad for pad in output_padding]
    else:
        extra = [a - b for a, b in zip(input.shape[2:], x.shape[-rank:], strict=True)]
    # torch lets one number stand for every dimension.
    pads, extra = (list(sizes) * (rank // len(sizes)) for sizes in (padding, extra))
    return {
        "G": groups,
        "N": input.shape[0],
        "K": weight.shape[0] // groups,
        "C": weight.shape[1],
        "filter": weight.shape[2:],
        "input": x.shape[-rank:],
        "stride": stride,
        "dilation": dilation,
        "left_pad": pads,
        "right_pad": [pad + more for pad, more in zip(pads, extra, strict=True)],
        "direction": "bwd_data" if transposed else "fwd",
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
