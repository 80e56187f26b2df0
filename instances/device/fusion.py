"""Fused operations and type conversions inside a kernel. Every GPU family shares them."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import triton
import triton.language as tl

from ckprof.instances.core.arguments import Pointer
from ckprof.instances.core.target import Target
from ckprof.instances.device.lanes import ANY, load_tile
from ckprof.instances.runtime.releases import triton_dtype
from ckprof.ops import Fused, Problem
from ckprof.ops.tensors import dtype_on

_ABSENT = tl.constexpr(0)
# A weight that is always 1 is compiled in, which saves its multiply.
_ONE: Any = tl.constexpr(1.0)
_LN_2 = tl.constexpr(math.log(2))
_LARGEST = {"int8": 127, "fp8e4nv": 448, "fp8e4b8": 240, "fp8e5": 57344, "fp8e5b16": 57344}
# The dynamic operations come down to five curves.
_BENT, _SIGMOID, _SOFT, _ELU, _POWER = map(tl.constexpr, range(5))


class Fusion(NamedTuple):
    """Most operations are `linear`: weigh the sums and each extra by `numbers`, add, then clamp.

    `per_channel` has a bit for each extra that is not output-sized.
    `compute` is what x and w are converted to.
    """

    form: Any
    curve: Any
    numbers: Any
    clamps: Any
    has_ptx: Any
    limits: Any
    extras: Any
    per_channel: Any
    converts: Any
    compute: Any


def fusion_of(problem: Problem, target: Target, extras: Sequence[Pointer]) -> Fusion:
    fused, types = problem.fused, problem.signature.types
    form, curve, numbers, limits = _lowered(fused) if fused else ("plain", None, (), ())
    extents = fused.extras.values() if fused else ()
    compute = (triton_dtype(dtype_on(e, target.arch)) for e in (types.compute_a, types.compute_b))
    return Fusion(
        tl.constexpr(form),
        _ABSENT if curve is None else curve.value,
        tuple(n if n is _ONE else float(n) for n in numbers) or _ABSENT,
        tl.constexpr(bool(limits)),
        tl.constexpr(target.capability >= 80),
        tuple(map(float, limits)) or _ABSENT,
        tuple(extras) or _ABSENT,
        tl.constexpr(sum(1 << i for i, extent in enumerate(extents) if extent == "channel")),
        tl.constexpr(problem.signature.converts),
        tuple(map(tl.constexpr, compute)),
    )


def _lowered(fused: Fused) -> tuple[str, Any, tuple[float, ...], tuple[float, ...]]:
    """The form, curve, numbers and limits that compute an operation."""
    v, inf = fused.numbers, math.inf
    if fused.kind == "dynamic":
        curve, *values = _curve(fused.name, **v)
        return "dynamic", curve, (*values, *[0] * (5 - len(values))), ()
    limits = (v["floor"], v["ceil"]) if "floor" in v else ()
    if fused.name == "bias_bnorm_clamp":
        return "normalised", None, (v["epsilon"],), limits
    if fused.name == "scaleadd_ab":
        return "operands", None, (v["scale"],), ()
    if fused.name == "bias_relu_add":
        return "residual", None, (), ()
    if fused.name == "scaleadd_scaleadd_relu":
        return "linear", None, (v["alpha1"], v["alpha2"], _ONE), (0, inf)
    scale = math.prod(value for key, value in v.items() if key.startswith("scale"))
    outer = v.get("scale_out", 1)
    if fused.name.endswith("_relu"):
        limits = (0, inf) if outer >= 0 else (-inf, 0)
    weights = {
        "clamp": (_ONE,),
        "bias_clamp": (_ONE, _ONE),
        "bilinear": (v.get("alpha", 1), v.get("beta", 1)),
        "convscale_add": (scale, outer),
    }.get(fused.name, (1 / scale if fused.name == "convinvscale" else scale,))
    return "linear", None, weights, limits


def _curve(name: str, alpha: float = 0, beta: float = 0, gamma: float = 0) -> tuple[Any, ...]:
    """A dynamic operation's curve, and the coefficients that `_dynamic` gives it."""
    inf = math.inf
    of_minus_one = {0: 1, 1: -1}.get(gamma % 2, math.nan)  # type: ignore[call-overload]
    return {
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
    }[name]


@triton.constexpr_function
def _largest(dtype: Any) -> float:
    return float(_LARGEST[dtype.name])


@triton.jit
def _clamp(values: tl.tensor, low: tl.tensor, high: tl.tensor) -> tl.tensor:
    """NaN goes through, as it does in torch."""
    values = tl.maximum(values, low, propagate_nan=tl.PropagateNan.ALL)
    return tl.minimum(values, high, propagate_nan=tl.PropagateNan.ALL)


@triton.constexpr_function
def _pair_clamp_ptx(dtype: Any) -> str:
    pair = "bf16x2" if dtype.is_bf16() else "f16x2"
    return f"{{.reg .b32 t; max.NaN.{pair} t, $1, $2; min.NaN.{pair} $0, t, $3;}}"


@triton.jit
def _clamp_pairs(values: tl.tensor, low: tl.tensor, high: tl.tensor) -> tl.tensor:
    """Rounding keeps order, so clamping after it gives the same, in half the instructions."""
    ptx: tl.constexpr = _pair_clamp_ptx(values.dtype)
    return tl.inline_asm_elementwise(ptx, "=r,r,r,r", [values, low, high], values.dtype, True, 2)


@triton.jit
def narrow(values: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """Round to nearest. The 8-bit types saturate, but an Inf becomes NaN, not a number."""
    if dtype.is_int() and values.dtype.is_int():
        values = tl.minimum(tl.maximum(values, -128), 127)
    elif dtype.is_int():
        # Past 1.5 * 2^23 an fp32 has no fraction, so the sum rounds. The cast would truncate.
        values = _clamp(values, -128.0, 127.0) + 12582912.0 - 12582912.0
    elif dtype.primitive_bitwidth == 8:
        values = _clamp(values, -_largest(dtype), _largest(dtype)) + values * 0.0
    return values.to(dtype)


@triton.jit
def to_tf32(values: tl.tensor) -> tl.tensor:
    """Round to nearest, ties away from zero. The matrix units would truncate."""
    rounded = (values.to(tl.int32, bitcast=True) + 0x1000) & -0x2000
    return tl.where(values == values, rounded.to(tl.float32, bitcast=True), values)


@triton.jit
def load_operand(
    tensor: tl.tensor,
    fixed: tl.tensor,
    moving: tl.tensor,
    mask: tl.tensor,
    fusion: Fusion,
    which: tl.constexpr,
    lanes: tl.constexpr = ANY,
) -> tl.tensor:
    """Of x (`which` is 0) or w (1), as it is multiplied. The `fixed` offsets leave the loop."""
    values = load_tile(tensor + fixed + moving, mask, lanes)
    if fusion.form == "operands":
        second = load_tile(fusion.extras[which] + fixed + moving, mask, lanes)
        total = tl.fma(values.to(tl.float32), fusion.numbers[0], second.to(tl.float32))
        values = narrow(total, values.dtype)
    if fusion.converts:
        values = narrow(values.to(tl.float32), fusion.compute[which])
    return values


class Place(NamedTuple):
    """Where sums lie in y and among all G * K channels, each with its mask."""

    offsets: tl.tensor
    inside: tl.tensor
    channels: tl.tensor
    is_channel: tl.tensor


@triton.jit
def _extra(fusion: Fusion, index: tl.constexpr, place: Place) -> tl.tensor:
    if (fusion.per_channel >> index) & 1:
        return tl.load(fusion.extras[index] + place.channels, mask=place.is_channel).to(tl.float32)
    else:
        return tl.load(fusion.extras[index] + place.offsets, mask=place.inside).to(tl.float32)


@triton.jit
def _log2(values: tl.tensor, fusion: Fusion) -> tl.tensor:
    """Triton's is a long polynomial, which would be most of a tile's code and compile time."""
    if fusion.has_ptx:
        ptx: tl.constexpr = "lg2.approx.f32 $0, $1;"
        return tl.inline_asm_elementwise(ptx, "=f,f", [values], tl.float32, True, 1)
    else:
        return tl.log2(values)


@triton.jit
def _dynamic(c: tl.tensor, fusion: Fusion) -> tl.tensor:
    curve, v = fusion.curve, fusion.numbers
    if curve == _BENT:
        c = _clamp(tl.where(c > 0, c, c * v[0]), v[1], v[2])
    elif curve == _SIGMOID:
        c = (c * v[0] + v[1]) / (tl.exp(-c * v[3]) * v[2] + 1) + v[4]
    elif curve == _SOFT:
        c *= v[0]
        c = (tl.maximum(c, 0.0) + _log2(1 + tl.exp(-tl.abs(c)), fusion) * _LN_2) / v[0]
    elif curve == _ELU:
        c = tl.where(c > 0, c, (tl.exp(c) - 1) * v[0])
    else:
        base = c * v[1] + v[0]
        size = tl.exp2(_log2(tl.abs(base), fusion) * v[2])
        c = tl.where(base == 0, v[4], tl.where(base < 0, size * v[3], size))
    return c


@triton.jit
def finish(sums: tl.tensor, fusion: Fusion, place: Place, dtype: tl.constexpr) -> tl.tensor:
    """From sums to what is stored."""
    if fusion.form == "linear":
        sums = sums.to(tl.float32) * fusion.numbers[0]
        for i in tl.static_range(1, len(fusion.numbers)):
            sums += _extra(fusion, i - 1, place) * fusion.numbers[i]
    elif fusion.form == "normalised":
        bias, mean = _extra(fusion, 0, place), _extra(fusion, 1, place)
        factor = _extra(fusion, 3, place) * tl.rsqrt(_extra(fusion, 2, place) + fusion.numbers[0])
        sums = (sums.to(tl.float32) + (bias - mean)) * factor + _extra(fusion, 4, place)
    elif fusion.form == "residual":
        sums = sums.to(tl.float32) + _extra(fusion, 0, place)
        sums = tl.maximum(sums, 0.0, propagate_nan=tl.PropagateNan.ALL) + _extra(fusion, 1, place)
    elif fusion.form == "dynamic":
        sums = _dynamic(sums.to(tl.float32), fusion)
    if fusion.clamps and fusion.has_ptx and dtype.primitive_bitwidth == 16:
        return _clamp_pairs(sums.to(dtype), fusion.limits[0].to(dtype), fusion.limits[1].to(dtype))
    else:
        if fusion.clamps:
            sums = _clamp(sums, fusion.limits[0], fusion.limits[1])
        return narrow(sums, dtype)
