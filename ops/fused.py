"""Fused operations: their names, values and extra tensors. `elementwise` has their maths."""

import itertools
import math
import re
from dataclasses import dataclass

from ckprof.ops.errors import InputError, choose

_SCALES = {"scale_in": 1.0, "scale_wei": 1.0, "scale_out": 1.0}
_LARGEST_FP32 = 3.40282347e38
_SMALLEST_NORMAL_FP32 = 2.0**-126
# The values that are words.
_CHOICES = {"bias": ("channel", "full"), "stats": ("output", "fp32")}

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
# A chain is at most one step of each of these stages, in order. Its instances are of kind `chain`.
_STAGES: tuple[dict[str, dict[str, float | str]], ...] = (
    {"bias": {}, "bnorm": {"epsilon": 1e-5, "stats": "output"}},
    {"add": {}},
    {name: {} for name in ("silu", "gelu", "gelu_tanh", "hardswish", "relu6")}
    | _DYNAMIC
    | {"clamp": _DEFAULTS["clamp"]},
)
_STAGE_OF = {name: index for index, stage in enumerate(_STAGES) for name in stage}

KINDS = (*_DEFAULTS, "chain", "dynamic")
_KIND_OF = dict.fromkeys(_STAGE_OF, "chain") | dict.fromkeys(_DYNAMIC, "dynamic")
_KIND_OF |= {name: name for name in _DEFAULTS}
_DEFAULTS |= {name: values for stage in _STAGES for name, values in stage.items()}

# Each extra tensor and what it is shaped like. `bias` is `channel` or `full`, as the problem says.
_EXTRAS = {
    "bias_clamp": {"bias": "bias"},
    "bias_bnorm_clamp": dict.fromkeys(("bias", "mean", "variance", "scale", "shift"), "bias"),
    "bilinear": {"d": "full"},
    "convscale_add": {"d": "full"},
    "scaleadd_ab": {"x1": "x", "w1": "w"},
    "scaleadd_scaleadd_relu": {"d0": "full", "d1": "channel"},
    "bias_relu_add": {"bias": "channel", "d": "full"},
    "bias": {"bias": "channel"},
    "bnorm": dict.fromkeys(("mean", "variance", "scale", "shift"), "channel"),
    "add": {"d": "full"},
}
_LIMITS = {"clipped_relu": ("alpha", "beta")}
_DIVISORS = {"convinvscale": tuple(_SCALES), "soft_relu": ("alpha",)}


def fused_named(text: str) -> str:
    """An operation, or a chain of steps joined by `+`."""
    if "+" not in text:
        return choose("fused operation", text, _DEFAULTS)
    steps = [choose("step of a chain", step, _STAGE_OF) for step in text.split("+")]
    if any(_STAGE_OF[step] >= _STAGE_OF[after] for step, after in itertools.pairwise(steps)):
        raise InputError(
            f"a chain is bias or bnorm, then add, then one activation; {text.strip()!r} is not"
        )
    return "+".join(steps)


def kind_named(text: str) -> str:
    """The kind of instance that computes an operation."""
    if "+" in text and fused_named(text):
        return "chain"
    return choose("fused operation", text, KINDS, _KIND_OF)


def _defaults(name: str) -> dict[str, float | str]:
    return {key: value for step in name.split("+") for key, value in _DEFAULTS[step].items()}


@dataclass(frozen=True)
class Fused:
    """A fused operation with every one of its values. Make one with `Fused.parse`."""

    name: str
    values: tuple[tuple[str, float | str], ...]

    @classmethod
    def parse(cls, text: str) -> "Fused":
        head, _, assignments = text.partition(":")
        name = fused_named(head)
        if re.search(r"\+\s*(?!inf)[a-z]", assignments.lower()):
            raise InputError("a chain's values follow its last step, as in bnorm+relu:epsilon=1e-3")
        values = _defaults(name)
        for assignment in filter(None, assignments.split(",")):
            if not values:
                raise InputError(f"{name} takes no values, but got {assignment!r}")
            key, _, value = assignment.partition("=")
            key = choose(f"value of {name}", key, values)
            words = _CHOICES.get(key)
            values[key] = choose(key, value, words) if words else _real(key, value)
        return cls(name, tuple(values.items()))

    def __post_init__(self) -> None:
        numbers = self.numbers
        low, high = _LIMITS.get(self.steps[-1], ("floor", "ceil"))
        if low in numbers and not numbers[low] < numbers[high]:
            raise InputError(f"{self.name}: {low} must be below {high}, or the output is constant")
        for key, number in numbers.items():
            if math.isinf(number) and key not in (low, high):
                raise InputError(f"{self.name}: {key} must be finite")
            if not number and key in _DIVISORS.get(self.steps[-1], ()):
                raise InputError(f"{self.name}: {key} is a divisor, so it cannot be 0")
        if numbers.get("epsilon", 0) < 0:
            raise InputError(f"{self.name}: epsilon must be 0 or more")

    @property
    def kind(self) -> str:
        return kind_named(self.name)

    @property
    def steps(self) -> list[str]:
        """Only a chain has more than one."""
        return self.name.split("+")

    @property
    def activation(self) -> str | None:
        """The last step, if that is a function of one value."""
        return last if (last := self.steps[-1]) in _STAGES[-1] else None

    @property
    def numbers(self) -> dict[str, float]:
        return {key: value for key, value in self.values if not isinstance(value, str)}

    @property
    def extras(self) -> dict[str, str]:
        """Each extra tensor, in order, and its extent: `channel`, `full`, `x` or `w`."""
        chosen = dict(self.values)
        extents = (item for step in self.steps for item in _EXTRAS.get(step, {}).items())
        return {name: str(chosen.get(extent, extent)) for name, extent in extents}

    def why_not_in_fp32(self) -> str | None:
        """A kernel folds the scales, or the divisors, into one fp32 factor."""
        numbers, divisors = self.numbers, _DIVISORS.get(self.steps[-1])
        keys = divisors or [key for key in numbers if key.startswith("scale")]
        if not all(values := [numbers[key] for key in keys]):
            return None
        factor = math.prod(1 / value if divisors else value for value in values)
        if _SMALLEST_NORMAL_FP32 <= abs(factor) <= _LARGEST_FP32:
            return None
        return f"the factor made of {', '.join(keys)} is {factor:g}, outside fp32's normal range"

    def __str__(self) -> str:
        defaults = _defaults(self.name)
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
