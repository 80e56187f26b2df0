"""Fused operations and type conversions inside a kernel. Every GPU family shares them."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import triton
import triton.language as tl

from ckprof.instances.core.arguments import Pointer
from ckprof.instances.core.target import Target
from ckprof.instances.device.activations import activated, clamp, curve_of, dynamic
from ckprof.instances.device.lanes import ANY, load_tile
from ckprof.instances.runtime.releases import triton_dtype
from ckprof.ops import Fused, Problem
from ckprof.ops.tensors import dtype_on

_ABSENT = tl.constexpr(0)
# A weight that is always 1 is compiled in, which saves its multiply.
_ONE: Any = tl.constexpr(1.0)
_LARGEST = {"int8": 127, "fp8e4nv": 448, "fp8e4b8": 240, "fp8e5": 57344, "fp8e5b16": 57344}


class Fusion(NamedTuple):
    """Most operations are `linear`: weigh the sums and each extra by `numbers`, add, then clamp.

    `per_channel` has a bit for each extra that is not output-sized. A chain that `adds` has its
    addend last. Its `curve` is compiled in, and its `numbers` are the curve's and then epsilon.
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
    adds: Any
    converts: Any
    compute: Any


def fusion_of(problem: Problem, target: Target, extras: Sequence[Pointer]) -> Fusion:
    fused, types = problem.fused, problem.signature.types
    form, curve, numbers, limits = _lowered(fused) if fused else ("plain", _ABSENT, (), ())
    extents = fused.extras.values() if fused else ()
    compute = (triton_dtype(dtype_on(e, target.arch)) for e in (types.compute_a, types.compute_b))
    return Fusion(
        tl.constexpr(form),
        curve,
        tuple(n if n is _ONE else float(n) for n in numbers) or _ABSENT,
        tl.constexpr(bool(limits)),
        tl.constexpr(target.capability >= 80),
        tuple(map(float, limits)) or _ABSENT,
        tuple(extras) or _ABSENT,
        tl.constexpr(sum(1 << i for i, extent in enumerate(extents) if extent == "channel")),
        tl.constexpr(form == "chain" and "full" in extents),
        tl.constexpr(problem.signature.converts),
        tuple(map(tl.constexpr, compute)),
    )


def _lowered(fused: Fused) -> tuple[str, Any, tuple[float, ...], tuple[float, ...]]:
    """The form, curve, numbers and limits that compute an operation."""
    v, inf = fused.numbers, math.inf
    if fused.kind == "dynamic":
        return "dynamic", *curve_of(fused.name, **v), ()
    limits = (v["floor"], v["ceil"]) if "floor" in v else ()
    if fused.kind == "chain":
        clipped = (v.get("alpha", 0), v.get("beta", 0))
        clamps = {"relu": (0, inf), "relu6": (0, 6), "clipped_relu": clipped}
        limits = clamps.get(fused.steps[-1], limits)
        epsilon = v.pop("epsilon", 0)
        curve, values = curve_of(None) if limits else curve_of(fused.activation, **v)
        return "chain", tl.constexpr(curve), (*values, epsilon), limits
    if fused.name == "bias_bnorm_clamp":
        return "normalised", _ABSENT, (v["epsilon"],), limits
    if fused.name == "scaleadd_ab":
        return "operands", _ABSENT, (v["scale"],), ()
    if fused.name == "bias_relu_add":
        return "residual", _ABSENT, (), ()
    if fused.name == "scaleadd_scaleadd_relu":
        return "linear", _ABSENT, (v["alpha1"], v["alpha2"], _ONE), (0, inf)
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
    return "linear", _ABSENT, weights, limits


@triton.constexpr_function
def _largest(dtype: Any) -> float:
    return float(_LARGEST[dtype.name])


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
        values = clamp(values, -128.0, 127.0) + 12582912.0 - 12582912.0
    elif dtype.primitive_bitwidth == 8:
        values = clamp(values, -_largest(dtype), _largest(dtype)) + values * 0.0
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
def channel_terms(fusion: Fusion, channels: tl.tensor, is_channel: tl.tensor) -> tl.tuple:
    """A chain's bias, or its batch norm as an offset and a factor. Anything else has none."""
    place = Place(channels, is_channel, channels, is_channel)
    if fusion.form != "chain" or fusion.per_channel == 0:
        return ()
    elif fusion.per_channel == 1:
        return (_extra(fusion, 0, place),)
    else:
        factor = _extra(fusion, 2, place) * tl.rsqrt(_extra(fusion, 1, place) + fusion.numbers[5])
        return _extra(fusion, 3, place) - _extra(fusion, 0, place) * factor, factor


@triton.jit
def _chain(
    sums: tl.tensor, fusion: Fusion, place: Place, terms: tl.tuple, addend: tl.tensor
) -> tl.tensor:
    loaded = channel_terms(fusion, place.channels, place.is_channel) if terms is None else terms
    if len(loaded) == 2:
        sums = tl.fma(sums, loaded[1], loaded[0])
    elif len(loaded) == 1:
        sums += loaded[0]
    if addend is not None:
        sums += addend.to(tl.float32)
    elif fusion.adds:
        sums += _extra(fusion, len(fusion.extras) - 1, place)
    return activated(sums, fusion.curve, fusion.numbers, fusion.has_ptx)


@triton.jit
def finish(
    sums: tl.tensor,
    fusion: Fusion,
    place: Place,
    dtype: tl.constexpr,
    terms: tl.tuple = None,
    addend: tl.tensor = None,
) -> tl.tensor:
    """From sums to what is stored.

    It loads what it needs, but for the `channel_terms` or a chain's `addend` that it is given: a
    kernel may hoist the first out of a loop, and read the second in wider runs.
    """
    if fusion.form == "chain":
        sums = _chain(sums.to(tl.float32), fusion, place, terms, addend)
    elif fusion.form == "linear":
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
        sums = dynamic(sums.to(tl.float32), fusion.curve, fusion.numbers, fusion.has_ptx)
    if fusion.clamps and fusion.has_ptx and dtype.primitive_bitwidth == 16:
        return _clamp_pairs(sums.to(dtype), fusion.limits[0].to(dtype), fusion.limits[1].to(dtype))
    else:
        if fusion.clamps:
            sums = clamp(sums, fusion.limits[0], fusion.limits[1])
        return narrow(sums, dtype)
