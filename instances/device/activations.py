"""Activation functions inside a kernel, on fp32 values."""

import math
from typing import Any

import triton
import triton.language as tl

# The dynamic operations come down to the first five curves. Only a chain has the others.
_BENT, _SIGMOID, _SOFT, _ELU, _POWER = map(tl.constexpr, range(5))
_NONE, _SILU, _GELU, _GELU_TANH, _HARDSWISH = map(tl.constexpr, range(5, 10))
_COEFFICIENTS = 5
_LN_2 = tl.constexpr(math.log(2))
_LOG2_E = tl.constexpr(1 / math.log(2))
# (1 + tanh(u)) / 2 is sigmoid(2u).
_GELU_SLOPE = tl.constexpr(2 * math.sqrt(2 / math.pi))


def curve_of(
    name: str | None, alpha: float = 0, beta: float = 0, gamma: float = 0
) -> tuple[int, tuple[float, ...]]:
    """An activation's curve, and its five coefficients."""
    inf = math.inf
    of_minus_one = {0: 1, 1: -1}.get(gamma % 2, math.nan)  # type: ignore[call-overload]
    curves: dict[str | None, tuple[Any, ...]] = {
        "passthrough": (_BENT, 1, -inf, inf),
        "relu": (_BENT, 1, 0, inf),
        "abs": (_BENT, -1, -inf, inf),
        "clipped_relu": (_BENT, 1, alpha, beta),
        "leaky_relu": (_BENT, alpha, -inf, inf),
        "swish": (_SIGMOID, 1, 0, 1, beta, 0),
        "sigmoid": (_SIGMOID, 0, 1, 1, 1, 0),
        "logistic": (_SIGMOID, 0, alpha, alpha, 1, 0),
        "tanh": (_SIGMOID, 0, 2, 1, 2, -1),
        "soft_relu": (_SOFT, alpha),
        "elu": (_ELU, alpha),
        "power": (_POWER, alpha, beta, gamma, of_minus_one, 0**gamma if gamma >= 0 else inf),
        "silu": (_SILU,),
        "gelu": (_GELU,),
        "gelu_tanh": (_GELU_TANH,),
        "hardswish": (_HARDSWISH,),
        None: (_NONE,),
    }
    curve, *values = curves[name]
    return curve.value, (*values, *[0] * (_COEFFICIENTS - len(values)))


@triton.jit
def clamp(values: tl.tensor, low: tl.tensor, high: tl.tensor) -> tl.tensor:
    """NaN goes through, as it does in torch."""
    values = tl.maximum(values, low, propagate_nan=tl.PropagateNan.ALL)
    return tl.minimum(values, high, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def _special(ptx: tl.constexpr, values: tl.tensor) -> tl.tensor:
    return tl.inline_asm_elementwise(ptx, "=f,f", [values], tl.float32, True, 1)


@triton.jit
def _log2(values: tl.tensor, has_ptx: tl.constexpr) -> tl.tensor:
    """Triton's is a long polynomial, which would be most of a tile's code and compile time."""
    return _special("lg2.approx.f32 $0, $1;", values) if has_ptx else tl.log2(values)


@triton.jit
def _exp2(values: tl.tensor, has_ptx: tl.constexpr) -> tl.tensor:
    """This and the next are one instruction, because they flush subnormals."""
    return _special("ex2.approx.ftz.f32 $0, $1;", values) if has_ptx else tl.exp2(values)


@triton.jit
def _reciprocal(values: tl.tensor, has_ptx: tl.constexpr) -> tl.tensor:
    return _special("rcp.approx.ftz.f32 $0, $1;", values) if has_ptx else 1 / values


@triton.jit
def _normal_cdf(c: tl.tensor, has_ptx: tl.constexpr) -> tl.tensor:
    """To within 1e-7, by Abramowitz and Stegun's 26.2.17, with 1 / sqrt(2 pi) multiplied in."""
    t = _reciprocal(tl.abs(c) * 0.2316419 + 1, has_ptx)
    series = (((0.530702714 * t - 0.726576013) * t + 0.710706871) * t - 0.142248368) * t
    tail = (series + 0.127414796) * t * _exp2(c * c * (-_LOG2_E / 2), has_ptx)
    return tl.where(c > 0, 1 - tail, tail)


@triton.jit
def dynamic(c: tl.tensor, curve: tl.tensor, v: tl.tuple, has_ptx: tl.constexpr) -> tl.tensor:
    """One of the first five curves, which may be chosen at run time."""
    if curve == _BENT:
        c = clamp(tl.where(c > 0, c, c * v[0]), v[1], v[2])
    elif curve == _SIGMOID:
        c = (c * v[0] + v[1]) / (tl.exp(-c * v[3]) * v[2] + 1) + v[4]
    elif curve == _SOFT:
        c *= v[0]
        c = (tl.maximum(c, 0.0) + _log2(1 + tl.exp(-tl.abs(c)), has_ptx) * _LN_2) / v[0]
    elif curve == _ELU:
        c = tl.where(c > 0, c, (tl.exp(c) - 1) * v[0])
    else:
        base = c * v[1] + v[0]
        size = tl.exp2(_log2(tl.abs(base), has_ptx) * v[2])
        c = tl.where(base == 0, v[4], tl.where(base < 0, size * v[3], size))
    return c


@triton.jit
def activated(c: tl.tensor, curve: tl.constexpr, v: tl.tuple, has_ptx: tl.constexpr) -> tl.tensor:
    """Any curve, compiled in."""
    if curve == _SILU:
        c *= _reciprocal(1 + _exp2(c * -_LOG2_E, has_ptx), has_ptx)
    elif curve == _GELU:
        c *= _normal_cdf(c, has_ptx)
    elif curve == _GELU_TANH:
        slope: tl.constexpr = -_LOG2_E * _GELU_SLOPE
        c *= _reciprocal(1 + _exp2(c * (c * c * (0.044715 * slope) + slope), has_ptx), has_ptx)
    elif curve == _HARDSWISH:
        c *= clamp(c + 3, 0.0, 6.0) * (1 / 6)
    elif curve != _NONE:
        c = dynamic(c, curve, v, has_ptx)
    return c
