"""A call of torch's convolution as Problems, with the layout and the precision that torch uses."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from numbers import Integral
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._prims_common import make_contiguous_strides_for

from ckprof.ops import InputError, Problem
from ckprof.profiler.serving.kernel import forms_of

_DTYPES = {torch.float32: "fp32", torch.float16: "fp16", torch.bfloat16: "bf16"}
_LIBRARIES = ("Cudnn", "Miopen")


class Arguments(NamedTuple):
    """What follows the tensors in a call, as the caller gave it."""

    rank: int
    transposed: bool = False
    stride: Any = 1
    padding: Any = 0
    dilation: Any = 1
    groups: Any = 1
    output_padding: Any = 0


@dataclass(frozen=True)
class Call:
    """`problem` computes the output: it is `bwd_data` for a transposed convolution.

    `copies` says whether the input and the weight must first be copied into its layout.
    """

    problem: Problem
    device: torch.device
    bias: bool
    copies: tuple[bool, bool]

    @property
    def transposed(self) -> bool:
        return self.problem.direction == "bwd_data"

    @property
    def problems(self) -> tuple[Problem, Problem, Problem]:
        """Those of the output, of the input's gradient and of the weight's."""
        opposite = "fwd" if self.transposed else "bwd_data"
        data, weight = (replace(self.problem, direction=d) for d in (opposite, "bwd_weight"))
        return self.problem, data, weight

    @property
    def unforeseeable(self) -> tuple[bool, bool, bool]:
        """For each of `problems`, whether the strides that torch gives its result may vary.

        For a gradient, torch's cuDNN path guesses the layout anew, and a tensor with one channel or
        one pixel is in both. It lays the incoming gradient out by its guess for the input.
        """
        if self.device.type != "cuda" or not self.problem.signature.channels_last:
            return False, False, False
        forms = forms_of(self.problem, "cpu")
        x, w, y = (form.fits(make_contiguous_strides_for(form.shape)) for form in forms)
        return False, y and not x, x and not w


def frozen(sizes: Any) -> Any:
    return tuple(sizes) if isinstance(sizes, list) else sizes


def autocast_operands(*tensors: Any) -> list[Any]:
    """The input, the weight and the bias as torch's convolution gets them."""
    kind = tensors[0].device.type
    if kind not in ("cuda", "cpu") or not torch.is_autocast_enabled(kind):
        return list(tensors)
    dtype = torch.get_autocast_dtype(kind)
    return [t.to(dtype) if t is not None and t.dtype in _DTYPES else t for t in tensors]


def call_of(x: Tensor, w: Tensor, bias: Tensor | None, arguments: Arguments) -> Call:
    """The tensors may be fake. InputError says why a call is torch's, as any bad one is."""
    rank, transposed, groups = arguments.rank, arguments.transposed, arguments.groups
    x = x.unsqueeze(0) if x.dim() == rank + 1 else x
    _check_tensors(x, w, bias, rank)
    stride, dilation, spare = (
        _per_axis(sizes, rank)
        for sizes in (arguments.stride, arguments.dilation, arguments.output_padding)
    )
    spans = [(size - 1) * step for size, step in zip(w.shape[2:], dilation, strict=True)]
    left, right = _pads(arguments, spans, stride)
    try:
        sizes = (stride, left, dilation, transposed, spare, groups)
        # This also checks the shapes against the arguments.
        backend: Any = torch._C._select_conv_backend(_padded(x, left, right), w, bias, *sizes)
    except (RuntimeError, TypeError) as error:
        raise InputError(f"torch refuses it: {error}") from None
    extents = list(x.shape[2:])
    if transposed:
        if any(more >= step for more, step in zip(spare, stride, strict=True)):
            raise InputError("its output_padding is not below its stride")
        axes = zip(extents, stride, left, spans, spare, strict=True)
        extents = [(n - 1) * step - 2 * pad + span + more + 1 for n, step, pad, span, more in axes]
    problem = Problem(
        G=groups,
        N=x.shape[0],
        K=w.shape[0] // groups,
        C=w.shape[1],
        filter=w.shape[2:],
        input=extents,
        stride=stride,
        dilation=dilation,
        left_pad=left,
        right_pad=right,
        direction="bwd_data" if transposed else "fwd",
        dtype=_dtype(w, groups, backend.name),
        layout="NHWC" if _is_channels_last(x, w, backend) else "NCHW",
    )
    a, b = forms_of(problem, x.device)[:2]
    copies = (not a.fits(x.stride()), not b.fits(w.stride()))
    return Call(problem, x.device, bias is not None, copies)


def uses_tf32() -> bool:
    return torch._C._get_fp32_precision_getter("cuda", "conv") == "tf32"


def _check_tensors(x: Tensor, w: Tensor, bias: Tensor | None, rank: int) -> None:
    if x.dim() != rank + 2 or w.dim() != rank + 2:
        raise InputError(f"its tensors are not those of a {rank}D convolution")
    if len({(t.dtype, t.device) for t in (x, w, bias) if t is not None}) > 1:
        raise InputError("its tensors differ in type or device")
    if x.device.type not in ("cuda", "cpu"):
        raise InputError(f"no instance runs on {x.device.type}")
    if x.dtype not in _DTYPES:
        raise InputError(f"ckprof has no convolution in {x.dtype}")
    if not (x.numel() and w.numel()):
        raise InputError("it is empty")
    if x.is_cuda and not torch.backends.cudnn.enabled:
        raise InputError("torch.backends.cudnn is off, and the winners were measured against it")


def _per_axis(sizes: Any, rank: int) -> list[int]:
    listed = list(sizes) if isinstance(sizes, Sequence) else [sizes]
    whole = all(isinstance(size, Integral) and not isinstance(size, bool) for size in listed)
    if len(listed) not in (1, rank) or not whole:
        raise InputError(f"{sizes!r} is not a whole number for each of {rank} dimensions")
    return list(map(int, listed)) * (rank // len(listed))


def _pads(
    arguments: Arguments, spans: Sequence[int], stride: Sequence[int]
) -> tuple[list[int], list[int]]:
    padding = arguments.padding
    if isinstance(padding, str) and not arguments.transposed:
        if padding == "same" and set(stride) == {1}:
            return [span // 2 for span in spans], [span - span // 2 for span in spans]
        padding = 0 if padding == "valid" else padding
    pads = _per_axis(padding, arguments.rank)
    return pads, pads


def _padded(x: Tensor, left: Sequence[int], right: Sequence[int]) -> Tensor:
    more = extra_padding(left, right)
    return torch.constant_pad_nd(x, more) if any(more) else x


def extra_padding(left: Sequence[int], right: Sequence[int]) -> list[int]:
    """torch's kernels pad both sides alike, so for "same" it may first pad a copy by this."""
    return [pad for a, b in zip(left[::-1], right[::-1], strict=True) for pad in (0, b - a)]


def _dtype(w: Tensor, groups: int, backend: str) -> str:
    """Whatever the switch says, torch multiplies a depthwise layer in full fp32."""
    depthwise = groups > 1 and w.shape[1] == 1
    if w.dtype == torch.float32 and backend.startswith(_LIBRARIES) and not depthwise:
        return "tf32" if uses_tf32() else "fp32"
    return _DTYPES[w.dtype]


def _is_channels_last(x: Tensor, w: Tensor, backend: Any) -> bool:
    # torch runs 1D as 2D of height 1, having made the input contiguous.
    if w.dim() == 3:
        x, w = x.contiguous().unsqueeze(2), w.unsqueeze(2)
    order = torch._C._conv_determine_backend_memory_format(x, w, backend)
    return order != torch.contiguous_format
