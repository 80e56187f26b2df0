"""The baseline: torch's own convolution (cuDNN, MIOpen, oneDNN or its own kernel) at its best.

A fused operation is torch's own operations before or after it, or cuDNN's fused call if that is
faster.
"""

import math
import statistics
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import batch_norm, pad

from ckprof.instances.core.contract import Instance, Launch
from ckprof.instances.core.target import Target
from ckprof.ops import Fused, Problem
from ckprof.ops.elementwise import activated, acts_on_operands, finished
from ckprof.ops.precision import fp32_precision
from ckprof.ops.tensors import allocate, has_strides

_Compute = Callable[[], Tensor]
# By how the name of torch's backend starts.
_LIBRARIES = {
    "Cudnn": "cuDNN",
    "Miopen": "MIOpen",
    "Mkldnn": "oneDNN",
    "Nnpack": "NNPACK",
    "Xnnpack": "XNNPACK",
}
# torch's defaults, and `benchmark`. Some builds and releases lack a switch, or have it as None.
_SWITCHES = (
    (torch.backends.cudnn, "enabled", True),
    (torch.backends.cudnn, "benchmark", True),
    (torch.backends.cudnn, "benchmark_limit", 10),
    (torch.backends.cudnn, "deterministic", False),
    (torch.backends.cudnn, "depthwise_kernel", "auto"),
    (torch.backends.mkldnn, "enabled", True),
    (torch.backends.mkldnn, "deterministic", False),
)
# Two ways to compute a problem are each timed this often, behind a wait of this many GPU cycles.
_RACES, _HEAD_START = 9, 2_000_000


class Vendor(Instance):
    """torch allocates its own output, so this launch returns the result instead of writing it.

    Copying it into the caller's tensor would charge the library for work that its users never do.
    """

    name = "vendor"
    family = "vendor"

    def __init__(self) -> None:
        self._takes_fused_call: dict[Problem, bool] = {}

    def why_not(self, problem: Problem, target: Target) -> str | None:
        types = problem.signature.types
        if types.x.bytes == 1 or types.x != types.w or problem.signature.converts:
            return f"torch has no convolution in {problem.dtype}"
        return None

    def library(self, problem: Problem, device: torch.device) -> str:
        """What torch hands this problem to. It depends on the sizes, the layout and the type."""
        x, w = (allocate(spec, device) for spec in problem.tensors[:2])
        with _at_its_best(problem):
            backend = _Call(problem).backend(x, w)
        names = (name for start, name in _LIBRARIES.items() if backend.startswith(start))
        return next(names, "torch's own kernel")

    def note(self, problem: Problem) -> str:
        """The extra work that torch needs for this problem, and is timed with."""
        needs = {
            "a padded copy of the input": problem.left_pad != problem.right_pad,
            "layout copies of x and y": _splits_groups(problem),
            "a layout copy of w": problem.layout == "NGCHW_GKYXC"
            and min(problem.C, problem.taps) > 1,
        }
        extra = " and ".join(work for work, needed in needs.items() if needed)
        notes = {
            "timed as cuDNN's fused call": self._takes_fused_call.get(problem),
            f"timed with {extra}": extra,
        }
        return "; ".join(note for note, holds in notes.items() if holds)

    def prepare(
        self,
        problem: Problem,
        x: Tensor,
        w: Tensor,
        y: Tensor,
        *,
        extras: Sequence[Tensor] = (),
        workspace: Tensor | None = None,
    ) -> Launch:
        call = _Call(problem)
        directions = {"fwd": call.forward, "bwd_data": call.data, "bwd_weight": call.weight}
        compute = directions[problem.direction](x, w, y, extras)
        if x.is_cuda and not torch.version.hip and (fused := call.fused(x, w, extras)):
            if problem not in self._takes_fused_call:
                with _at_its_best(problem):
                    self._takes_fused_call[problem] = _time_ms(fused) < _time_ms(compute)
            compute = fused if self._takes_fused_call[problem] else compute
        spec, target = problem.result, problem.signature.by_role((x, w, y))[2]

        def launch() -> Tensor:
            with _at_its_best(problem):
                result = compute()
            return result if has_strides(result, spec) else target.copy_(result)

        return launch


def _time_ms(compute: _Compute) -> float:
    """The GPU's time, without the host's. Infinite if cuDNN has no kernel for the call."""
    with suppress(RuntimeError):
        compute()
        times = []
        for _ in range(_RACES):
            start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
            torch.cuda._sleep(_HEAD_START)
            start.record()
            compute()
            end.record()
            end.synchronize()
            times.append(start.elapsed_time(end))
        return statistics.median(times)
    return math.inf


def _ends_in_relu(fused: Fused) -> bool:
    """Whether it is relu(factor * c + alpha * addend + bias), with a factor for each channel."""
    if fused.name == "scaleadd_scaleadd_relu":
        return fused.numbers["alpha1"] == 1
    if fused.activation == "clamp" or fused.name == "bias_clamp":
        limits = fused.numbers["floor"], fused.numbers["ceil"]
        return limits == (0, math.inf) and fused.extras.get("bias") != "full"
    return fused.activation == "relu"


@contextmanager
def _at_its_best(problem: Problem) -> Iterator[None]:
    """What a plugin or a caller has switched must not slow the baseline, nor be lost."""
    with fp32_precision(tf32=problem.dtype == "tf32"), ExitStack() as undo:
        for module, name, wanted in _SWITCHES:
            if (before := getattr(module, name, None)) not in (None, wanted):
                undo.callback(setattr, module, name, before)
                setattr(module, name, wanted)
        if torch.are_deterministic_algorithms_enabled():
            warn_only = torch.is_deterministic_algorithms_warn_only_enabled()
            undo.callback(torch._C._set_deterministic_algorithms, True, warn_only=warn_only)
            torch._C._set_deterministic_algorithms(False)
        yield


class _Call:
    """A problem in torch's terms. Each direction's method returns what computes its result."""

    def __init__(self, problem: Problem) -> None:
        self._problem = problem
        # torch has no channels-last path in 1D, so 1D runs as 2D of height 1.
        self._flat = problem.rank == 1
        ones, zeros = (1,) * self._flat, (0,) * self._flat
        pads = list(zip(problem.left_pad, problem.right_pad, strict=True))
        self._extra_pad = [side - min(pair) for pair in reversed(pads) for side in pair]
        self._order = torch.contiguous_format
        if problem.signature.channels_last:
            self._order = torch.channels_last_3d if problem.rank == 3 else torch.channels_last
        self._sizes: dict[str, Any] = {
            "stride": ones + problem.stride,
            "padding": zeros + tuple(map(min, pads)),
            "dilation": ones + problem.dilation,
            "transposed": False,
            "output_padding": zeros + (0,) * problem.rank,
            "groups": problem.G,
        }

    def backend(self, x: Tensor, w: Tensor) -> str:
        forward = self._problem.direction == "fwd"
        # Some backends have no gradients, and torch passes over them if one is needed.
        filters = self._merged(w, 0).detach().requires_grad_(not forward)
        inputs = self._padded(self._merged(x, 1))
        chosen: Any = torch._C._select_conv_backend(inputs, filters, None, **self._sizes)
        # NNPACK is chosen for gradients too, and leaves them to torch.
        return "Slow2d" if chosen.name == "NnpackSpatial" and not forward else chosen.name

    def forward(self, x: Tensor, w: Tensor, y: Tensor, extras: Sequence[Tensor]) -> _Compute:
        fused, spatial = self._problem.fused, (1,) * self._problem.rank
        after = [e.view(*e.shape, *spatial) if e.dim() == 2 else e for e in extras]

        def operand(tensor: Tensor, which: int) -> Tensor:
            if fused and acts_on_operands(fused):
                tensor = torch.add(extras[which], tensor, alpha=fused.numbers["scale"])
            return self._merged(tensor, 1 - which)

        def compute() -> Tensor:
            inputs = self._padded(operand(x, 0))
            result = torch.convolution(inputs, operand(w, 1), bias=None, **self._sizes)
            return finished(fused, self._grouped(result, 1), after)

        return self._chain(fused, x, w, extras) if fused and fused.kind == "chain" else compute

    def _chain(self, fused: Fused, x: Tensor, w: Tensor, extras: Sequence[Tensor]) -> _Compute:
        """As a model's layers would call torch."""
        named = dict(zip(fused.extras, extras, strict=True))
        addend = named.pop("d", None)
        vectors = {name: tensor.flatten() for name, tensor in named.items()}

        def compute() -> Tensor:
            inputs, filters = self._padded(self._merged(x, 1)), self._merged(w, 0)
            result = torch.convolution(inputs, filters, vectors.get("bias"), **self._sizes)
            if "mean" in vectors:
                mean, variance, scale, shift = vectors.values()
                epsilon = fused.numbers["epsilon"]
                # torch refuses an epsilon of 0.
                epsilon = max(epsilon, torch.finfo(torch.float32).tiny)
                result = batch_norm(result, mean, variance, scale, shift, eps=epsilon)
            result = self._grouped(result, 1)
            return activated(fused, result if addend is None else result.add_(addend))

        return compute

    def fused(self, x: Tensor, w: Tensor, extras: Sequence[Tensor]) -> _Compute | None:
        """cuDNN's one call for a bias, an addend and a ReLU. A batch norm is folded into w."""
        fused = self._problem.fused
        if not fused or not _ends_in_relu(fused):
            return None
        named = dict(zip(fused.extras, extras, strict=True))
        addend, alpha = named.get("d", named.get("d0")), fused.numbers.get("alpha2", 1.0)
        sizes = [self._sizes[key] for key in ("stride", "padding", "dilation", "groups")]

        def compute() -> Tensor:
            filters, bias = w, named.get("bias", named.get("d1"))
            if "mean" in named:
                variance = named["variance"].float() + fused.numbers["epsilon"]
                factor = variance.rsqrt_().mul_(named["scale"])
                bias = torch.addcmul(named["shift"], named["mean"], factor, value=-1).to(w.dtype)
                factor = factor.view(*factor.shape, *[1] * (w.dim() - 2))
                filters = torch.mul(w, factor, out=torch.empty_like(w))
            operands = self._padded(self._merged(x, 1)), self._merged(filters, 0)
            bias = bias if bias is None else bias.flatten()
            if addend is None:
                return self._grouped(torch.cudnn_convolution_relu(*operands, bias, *sizes), 1)
            added: Any = self._merged(addend, 1), alpha, bias
            return self._grouped(torch.cudnn_convolution_add_relu(*operands, *added, *sizes), 1)

        return compute

    def data(self, x: Tensor, w: Tensor, y: Tensor, extras: Sequence[Tensor]) -> _Compute:
        # torch takes only the sizes and the layout of the tensor whose gradient it computes.
        like = self._padded(self._merged(x, 1))
        crop = [-side for side in self._extra_pad]

        def compute() -> Tensor:
            result = self._gradient(like, self._merged(w, 0), y, 0)
            return self._grouped(pad(result, crop) if any(crop) else result, 1)

        return compute

    def weight(self, x: Tensor, w: Tensor, y: Tensor, extras: Sequence[Tensor]) -> _Compute:
        like = self._merged(w, 0)
        return lambda: self._grouped(
            self._gradient(self._padded(self._merged(x, 1)), like, y, 1), 0
        )

    def _gradient(self, x: Tensor, w: Tensor, y: Tensor, which: int) -> Tensor:
        wanted = [index == which for index in range(3)]
        return torch.ops.aten.convolution_backward(
            self._merged(y, 1), x, w, None, **self._sizes, output_mask=wanted
        )[which]

    def _padded(self, x: Tensor) -> Tensor:
        return pad(x, self._extra_pad) if any(self._extra_pad) else x

    def _merged(self, tensor: Tensor, axis: int) -> Tensor:
        """Merge the groups into the channels, copying only if the layout is not torch's."""
        tensor = tensor.unsqueeze(3) if self._flat else tensor
        if self._order == torch.contiguous_format:
            return tensor.flatten(axis, axis + 1).contiguous()
        if axis == 0:
            return tensor.movedim(2, -1).flatten(0, 1).contiguous().movedim(-1, 1)
        return tensor.movedim((1, 2), (-2, -1)).flatten(-2).contiguous().movedim(-1, 1)

    def _grouped(self, tensor: Tensor, axis: int) -> Tensor:
        return (tensor.squeeze(2) if self._flat else tensor).unflatten(axis, (self._problem.G, -1))


def _splits_groups(problem: Problem) -> bool:
    """GNHWC keeps a pixel's groups apart, which no layout of torch's does."""
    return problem.layout == "GNHWC" and problem.G > 1
