"""Fused operations: their names, values and extra tensors. `elementwise` has their maths."""

import math
from dataclasses import dataclass

from ckprof.ops.errors import InputError, choose

_SCALES = {"scale_in": 1.0, "scale_wei": 1.0, "scale_out": 1.0}
_LARGEST_FP32 = 3.40282347e38
_SMALLEST_NORMAL_FP32 = 2.0**-126
_BIAS_EXTENTS = ("channel", "full")

# Each operation's values, with ckProfiler's defaults.
_DEFAULTS: dict[str, dict[str, float | str]] = {
    "clamp": {"floor": 0.0, "ceil": float("inf")},
    "bias_clamp": {"floor": 0.0, "ceil": 256.0, "bias": "channel"},
    "bias_bnorm_clamp": {"floor": 0.0, "ceil": 2048.0, "epsilon": 1e-4, "bias": "channel"},
    "bilinear": {"alpha": 1.0, "beta": 1.0},
    "scale": {"scale": 1.0},
    "convscale": {**_SCALES},
    "convinvscale": {**_SCALES},
    "convscale_add": {**_SCALES},
    "convscale_relu": {**_SCALES},
    "comb_convscale": {"scale_in": 1.0, "scale_wei": 1.0},
    "comb_convscale_relu": {"scale_in": 1.0, "scale_wei": 1.0},
    "scaleadd_ab": {"scale": 1.0},
    "scaleadd_scaleadd_relu": {"alpha1": 1.0, "alpha2": 2.0},
    "bias_relu_add": {},
}
# One instance, of the kind `dynamic`, computes whichever of these the problem names.
_DYNAMIC: dict[str, dict[str, float | str]] = {
    "swish": {"beta": 1.0},
    "sigmoid": {},
    "passthrough": {},
    "logistic": {"alpha": 1.0},
    "tanh": {},
    "relu": {},
    "soft_relu": {"alpha": 1.0},
    "abs": {},
    "power": {"alpha": 0.0, "beta": 1.0, "gamma": 2.0},
    "clipped_relu": {"alpha": 0.0, "beta": 1.0},
    "leaky_relu": {"alpha": 0.01},
    "elu": {"alpha": 1.0},
}


KINDS = (*_DEFAULTS, "dynamic")
_DEFAULTS |= _DYNAMIC

# Each extra tensor and what it is shaped like. `bias` is `channel` or `full`, as the problem says.
_EXTRAS = {
    "bias_clamp": {"bias": "bias"},
    "bias_bnorm_clamp": dict.fromkeys(("bias", "mean", "variance", "scale", "shift"), "bias"),
    "bilinear": {"d": "full"},
    "convscale_add": {"d": "full"},
    "scaleadd_ab": {"x1": "x", "w1": "w"},
    "scaleadd_scaleadd_relu": {"d0": "full", "d1": "channel"},
    "bias_relu_add": {"bias": "channel", "d": "full"},
}
_LIMITS = {"clipped_relu": ("alpha", "beta")}
_DIVISORS = {"convinvscale": tuple(_SCALES), "soft_relu": ("alpha",)}


def fused_named(text: str) -> str:
    return choose("fused operation", text, _DEFAULTS)


def kind_named(text: str) -> str:
    """The kind of instance that computes an operation."""
    return choose("fused operation", text, KINDS, dict.fromkeys(_DYNAMIC, "dynamic"))


@dataclass(frozen=True)
class Fused:
    """A fused operation with every one of its values. Make one with `Fused.parse`."""

    name: str
    values: tuple[tuple[str, float | str], ...]

    @classmethod
    def parse(cls, text: str) -> "Fused":
        head, _, assignments = text.partition(":")
        name = fused_named(head)
        values = dict(_DEFAULTS[name])
        for assignment in filter(None, assignments.split(",")):
            if not values:
                raise InputError(f"{name} takes no values, but got {assignment!r}")
            key, _, value = assignment.partition("=")
            key = choose(f"value of {name}", key, values)
            values[key] = choose(key, value, _BIAS_EXTENTS) if key == "bias" else _real(key, value)
        return cls(name, tuple(values.items()))

    def __post_init__(self) -> None:
        numbers = self.numbers
        low, high = _LIMITS.get(self.name, ("floor", "ceil"))
        if low in numbers and not numbers[low] < numbers[high]:
            raise InputError(f"{self.name}: {low} must be below {high}, or the output is constant")
        for key, number in numbers.items():
            if math.isinf(number) and key not in (low, high):
                raise InputError(f"{self.name}: {key} must be finite")
            if not number and key in _DIVISORS.get(self.name, ()):
                raise InputError(f"{self.name}: {key} is a divisor, so it cannot be 0")
        if numbers.get("epsilon", 0) < 0:
            raise InputError(f"{self.name}: epsilon must be 0 or more")

    @property
    def kind(self) -> str:
        return kind_named(self.name)

    @property
    def numbers(self) -> dict[str, float]:
        return {key: value for key, value in self.values if not isinstance(value, str)}

    @property
    def extras(self) -> dict[str, str]:
        """Each extra tensor, in order, and its extent: `channel`, `full`, `x` or `w`."""
        chosen = dict(self.values)
        extents = _EXTRAS.get(self.name, {})
        return {name: str(chosen.get(extent, extent)) for name, extent in extents.items()}

    def why_not_in_fp32(self) -> str | None:
        """A kernel folds the scales, or the divisors, into one fp32 factor."""
        numbers, divisors = self.numbers, _DIVISORS.get(self.name)
        keys = divisors or [key for key in numbers if key.startswith("scale")]
        if not all(values := [numbers[key] for key in keys]):
            return None
        factor = math.prod(1 / value if divisors else value for value in values)
        if _SMALLEST_NORMAL_FP32 <= abs(factor) <= _LARGEST_FP32:
            return None
        return f"the factor made of {', '.join(keys)} is {factor:g}, outside fp32's normal range"

    def __str__(self) -> str:
        defaults = _DEFAULTS[self.name]
        changed = ",".join(f"{key}={value}" for key, value in self.values if value != defaults[key])
        return f"{self.name}:{changed}" if changed else self.name


def _real(key: str, text: str) -> float:
    try:
        value = float(text)
    except ValueError:
        value = float("nan")
    if value != value:
        raise InputError(f"{key} must be a number, not {text!r}")
    if math.isfinite(value) and abs(value) > _LARGEST_FP32:
        raise InputError(f"{key} must fit in fp32, which {text} does not")
    return value
