"""The maths of the fused operations, in torch. `c` is the convolution's result."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.nn import functional

from ckprof.ops.fused import Fused

_PIECEWISE_LINEAR = ("passthrough", "relu", "relu6", "abs", "clamp", "clipped_relu", "leaky_relu")


def _bias_bnorm_clamp(
    c: Tensor, *extras: Tensor, floor: float, ceil: float, epsilon: float
) -> Tensor:
    bias, mean, variance, scale, shift = extras
    factor = scale * torch.rsqrt(variance + epsilon)
    return _clamp(torch.addcmul(shift, c + (bias - mean), factor), floor, ceil)


def _clamp(c: Tensor, low: float, high: float) -> Tensor:
    """torch refuses a finite limit that the tensor's type cannot hold."""
    largest = torch.finfo(c.dtype).max
    return c.clamp(
        *(limit if abs(limit) <= largest else limit * torch.inf for limit in (low, high))
    )


# The arguments are c, the extra tensors, and then the operation's values by name.
_MATHS: dict[str, Callable[..., Tensor]] = {
    "clamp": lambda c, floor, ceil: _clamp(c, floor, ceil),
    "bias_clamp": lambda c, bias, floor, ceil: _clamp(c + bias, floor, ceil),
    "bias_bnorm_clamp": _bias_bnorm_clamp,
    "bilinear": lambda c, d, alpha, beta: alpha * c + beta * d,
    "scale": lambda c, scale: scale * c,
    "convscale": lambda c, scale_in, scale_wei, scale_out: c * (scale_in * scale_wei * scale_out),
    "convinvscale": lambda c, scale_in, scale_wei, scale_out: (
        c / (scale_in * scale_wei * scale_out)
    ),
    "convscale_add": lambda c, d, scale_in, scale_wei, scale_out: (
        (c * (scale_in * scale_wei) + d) * scale_out
    ),
    "convscale_relu": lambda c, scale_in, scale_wei, scale_out: (
        (c * (scale_in * scale_wei)).relu() * scale_out
    ),
    "comb_convscale": lambda c, scale_in, scale_wei: c * (scale_in * scale_wei),
    "comb_convscale_relu": lambda c, scale_in, scale_wei: (c * (scale_in * scale_wei)).relu(),
    "scaleadd_scaleadd_relu": lambda c, d0, d1, alpha1, alpha2: (
        alpha1 * c + alpha2 * d0 + d1
    ).relu(),
    "bias_relu_add": lambda c, bias, d: (c + bias).relu() + d,
    "swish": lambda c, beta: c * (beta * c).sigmoid(),
    "sigmoid": torch.sigmoid,
    "passthrough": lambda c: c,
    "logistic": lambda c, alpha: alpha / (1 + alpha * (-c).exp()),
    "tanh": torch.tanh,
    "relu": torch.relu,
    "soft_relu": lambda c, alpha: functional.softplus(alpha * c) / alpha,
    "abs": torch.abs,
    "power": lambda c, alpha, beta, gamma: (alpha + beta * c).pow(gamma),
    "clipped_relu": lambda c, alpha, beta: _clamp(c, alpha, beta),
    "leaky_relu": lambda c, alpha: functional.leaky_relu(c, alpha),
    "elu": lambda c, alpha: functional.elu(c, alpha),
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": lambda c: functional.gelu(c, approximate="tanh"),
    "hardswish": functional.hardswish,
    "relu6": functional.relu6,
}


def acts_on_operands(fused: Fused | None) -> bool:
    """ScaleAdd on A and B comes before the convolution. Every other operation comes after."""
    return fused is not None and fused.name == "scaleadd_ab"


def scaled_sum(fused: Fused, first: Tensor, second: Tensor) -> Tensor:
    """An operand of ScaleAdd on A and B, as one fused multiply-add in fp32 gives it."""
    scale = torch.tensor(fused.numbers["scale"], dtype=torch.float32).item()
    return (scale * first.double() + second.double()).float()


def finished(fused: Fused | None, c: Tensor, extras: Sequence[Tensor]) -> Tensor:
    """The output, before it is rounded to its type. `extras` must broadcast against `c`."""
    if fused is None or acts_on_operands(fused):
        return c
    if fused.kind != "chain":
        return _MATHS[fused.name](c, *extras, **fused.numbers)
    named = dict(zip(fused.extras, extras, strict=True))
    if "bias" in named:
        c = c + named["bias"]
    if "mean" in named:
        factor = named["scale"] * torch.rsqrt(named["variance"] + fused.numbers["epsilon"])
        c = torch.addcmul(named["shift"], c - named["mean"], factor)
    return activated(fused, c + named["d"] if "d" in named else c)


def activated(fused: Fused, c: Tensor) -> Tensor:
    """Through a chain's activation, if it has one."""
    if not fused.activation:
        return c
    numbers = {key: value for key, value in fused.numbers.items() if key != "epsilon"}
    return _MATHS[fused.activation](c, **numbers)


def is_curved(fused: Fused | None) -> bool:
    """Whether it ends in a function that is not piecewise linear."""
    return fused is not None and fused.activation not in (None, *_PIECEWISE_LINEAR)
