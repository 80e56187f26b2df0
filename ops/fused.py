"""How a fused operation is named in a problem: `NAME[:key=value,...]`."""

from dataclasses import dataclass

from ckprof.ops.errors import InputError, choose

_SCALES = {"scale_in": 1.0, "scale_wei": 1.0, "scale_out": 1.0}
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


def fused_named(text: str) -> str:
    return choose("fused operation", text, _DEFAULTS)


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
    return value
