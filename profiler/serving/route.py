"""One kind of call, with a kernel or torch for its output and for each of its gradients."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ckprof.profiler.serving.calls import Call, extra_padding, uses_tf32
from ckprof.profiler.serving.choice import Choice, failed, wants_determinism
from ckprof.profiler.serving.kernel import Kernel, forms_of

_will_run = torch._C._will_engine_execute_node
_dispatch_modes = torch._C._len_torch_dispatch_stack


@dataclass
class Decision:
    """`choices` are for the output, the input's gradient and the weight's; None if not wanted.

    `host_us` is what a call adds to the host's time, and `eager` whether that is worth it outside
    a CUDA graph. Each is for a call that autograd does not record, and then for one that it does.
    """

    call: Call
    count: int
    choices: list[Choice | None]
    host_us: tuple[float, float] = (0.0, 0.0)
    eager: tuple[bool, bool] = (True, True)

    @property
    def has_winner(self) -> bool:
        return any(choice and choice.chosen for choice in self.choices)

    @property
    def trains(self) -> bool:
        return any(self.choices[1:])


class _Leg:
    """One of a decision's choices. A kernel that fails is given up for good."""

    def __init__(self, decision: Decision, index: int, kernel: Kernel) -> None:
        self._decision, self._index = decision, index
        self._kernel: Kernel | None = kernel
        self._deterministic = kernel.instance.deterministic
        self.fused = bool(kernel.problem.fused)

    def run(self, a: Tensor, b: Tensor, extras: tuple[Tensor, ...] = ()) -> Tensor | None:
        """None leaves the work to torch."""
        if not self._kernel or (not self._deterministic and wants_determinism()):
            return None
        try:
            return self._kernel.run(a, b, extras)
        except torch.OutOfMemoryError:
            # torch may need no workspace, and otherwise raises this itself.
            return None
        except Exception as error:
            self._kernel, choices = None, self._decision.choices
            if (choice := choices[self._index]) and choice.entry:
                choices[self._index] = Choice(failed(choice.entry, "run", error), choice.entry)
            return None


class Route:
    def __init__(self, decision: Decision) -> None:
        self.eager = decision.eager
        self.output_leg, self._data_leg, self._weight_leg = (
            _Leg(decision, index, choice.kernel) if choice and choice.kernel else None
            for index, choice in enumerate(decision.choices)
        )
        problem, self._transposed = decision.call.problem, decision.call.transposed
        self._output_form = forms_of(problem, decision.call.device)[2]
        self._tf32 = problem.dtype == "tf32"
        self._bias_shape = (-1, *(1,) * problem.rank)
        self._pixel_axes = (0, *range(2, problem.rank + 2))
        pads = (problem.left_pad, problem.right_pad)
        self._extra_padding = extra_padding(*pads) if pads[0] != pads[1] else []
        axes = zip(problem.input, problem.left_pad, problem.window, problem.stride, strict=True)
        spare = [(n + 2 * pad - window) % step * self._transposed for n, pad, window, step in axes]
        sizes = (problem.stride, problem.left_pad, problem.dilation)
        self._arguments = (*sizes, self._transposed, spare, problem.G)

    def output(self, x: Tensor, w: Tensor, bias: Tensor | None) -> Tensor:
        if leg := self.output_leg:
            y = leg.run(x, w, (bias,) if leg.fused and bias is not None else ())
            if y is not None:
                return y if bias is None or leg.fused else y.add_(bias.reshape(self._bias_shape))
        return torch.convolution(self._padded(x), w, bias, *self._arguments)

    def gradients(
        self, dy: Tensor, x: Tensor, w: Tensor, wanted: tuple[bool, bool, bool]
    ) -> tuple[Tensor | None, Tensor | None, Tensor | None]:
        dx = dw = None
        if self._is_ordinary(dy):
            if (wanted[0] and self._data_leg) or (wanted[1] and self._weight_leg):
                # An expanded or strided gradient is copied once, for both kernels.
                dy = self._output_form.conformed(dy)
            if wanted[0] and self._data_leg:
                dx = self._data_leg.run(dy, w)
            if wanted[1] and self._weight_leg:
                dw = self._weight_leg.run(*((x, dy) if self._transposed else (dy, x)))
        rest = (wanted[0] and dx is None, wanted[1] and dw is None, False)
        if rest[0] or rest[1]:
            own_dx, own_dw, _ = torch.ops.aten.convolution_backward.default(
                dy, self._padded(x), w, None, *self._arguments, rest
            )
            if rest[0] and self._extra_padding:
                own_dx = torch.constant_pad_nd(own_dx, [-pad for pad in self._extra_padding])
            dx, dw = own_dx if rest[0] else dx, own_dw if rest[1] else dw
        # Autograd rounds the sum to the bias's type.
        return dx, dw, dy.sum(self._pixel_axes, dtype=torch.float32) if wanted[2] else None

    def _is_ordinary(self, dy: Tensor) -> bool:
        """Not a double backward, a batch of gradients, or one whose operations are being traced."""
        if torch.is_grad_enabled() or type(dy) is not Tensor or _dispatch_modes():
            return False
        return torch._C._has_storage(dy) and dy.data_ptr() != 0 and (not self._tf32 or uses_tf32())

    def _padded(self, x: Tensor) -> Tensor:
        return torch.constant_pad_nd(x, self._extra_padding) if self._extra_padding else x


class Convolution(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: Tensor, w: Tensor, bias: Tensor | None, route: Route) -> Tensor:
        context.save_for_backward(x, w)
        context.route = route
        return route.output(x, w, bias)

    @staticmethod
    def backward(context: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        (x_node, _), (w_node, _), *_ = context.next_functions
        wanted = (_is_wanted(x_node), _is_wanted(w_node), context.needs_input_grad[2])
        return *context.route.gradients(dy, *context.saved_tensors, wanted), None


def _is_wanted(node: Any) -> bool:
    """`torch.autograd.grad` may ask for fewer gradients than the tensors require."""
    try:
        return node is not None and _will_run(node)
    except RuntimeError:
        # torch does not answer for a leaf whose gradient it is to return.
        return True


# `Function.apply` first spends microseconds on functorch's transforms, which never come here.
recorded = super(torch.autograd.Function, Convolution).apply
