"""benchdnn's descriptor of one convolution, such as `g32mb1_ic32ih112_oc32oh56_kh3sh2ph1n"a*4"`."""

import re
from typing import Any

from ckprof.ops import InputError
from ckprof.profiler.shapes.fields import checked_name, per_group

_KEY = r"g|mb|[io]c|[iokspd][dhw]"
_ITEM = re.compile(rf"({_KEY})([0-9]{{1,18}})(?![0-9])_?")
# Loose on purpose: a mistyped descriptor must be an error, not a line of other text.
_LIKE = re.compile(rf"(?:{_KEY})-?\d+_?[a-z]|\w{{0,40}}[io]c\d\w{{0,40}}[ik][dhw]\d", re.IGNORECASE)
_COUNTED = re.compile(r"(.*)\*([0-9]{1,18})")
_UNSET = {"i": 0, "k": 0, "o": 0, "d": 0, "s": 1}


class Cropped(Exception):
    """The descriptor's output is smaller than its input gives, which needs a negative pad."""


def recognises(line: str) -> bool:
    return bool(_LIKE.match(line))


def arguments_of(descriptor: str) -> dict[str, Any]:
    """Problem's arguments."""
    values, at = {}, 0
    while item := _ITEM.match(descriptor, at):
        values[item[1]], at = int(item[2]), item.end()
    rest = descriptor[at:]
    if rest and (not at or rest[0] != "n"):
        raise InputError(
            f"cannot read the benchdnn descriptor at {rest[:40]!r}; expected a lower-case key and"
            " a number of 0 or more, as in ic64"
        )
    if missing := [key for key in ("ic", "oc") if not values.get(key)]:
        raise InputError(f"the descriptor needs a positive {' and '.join(missing)}")
    groups = values.get("g") or 1
    axes = [_axis(values, axis) for axis in _axes(values)]
    name = checked_name(rest[1:].strip('"'))
    counted = _COUNTED.fullmatch(name)
    return {
        "G": groups,
        "N": values.get("mb", 2),
        "K": per_group("oc", values["oc"], groups),
        "C": per_group("ic", values["ic"], groups),
        **{field: [axis[field] for axis in axes] for field in axes[0]},
        "name": counted[1] if counted else name,
        "count": int(counted[2]) if counted else 1,
    }


def _axes(values: dict[str, int]) -> str:
    """Whose values each dimension takes: h alone is a square, and d alone a cube."""
    present = "".join(
        axis
        for axis in "dhw"
        if values.get(f"p{axis}")
        or any(values.get(key + axis, unset) != unset for key, unset in _UNSET.items())
    )
    if not present:
        raise InputError("the descriptor has no spatial size, such as ih and kh")
    if present in ("dh", "dw"):
        raise InputError("a descriptor with d sizes needs both h and w sizes, or neither")
    return {"h": "hh", "d": "ddd"}.get(present, present)


def _axis(values: dict[str, int], axis: str) -> dict[str, int]:
    input, filter, output, gap, stride = (
        values.get(key + axis, unset) for key, unset in _UNSET.items()
    )
    for key, size in (("i", input), ("k", filter), ("s", stride)):
        if not size:
            raise InputError(f"the descriptor needs a positive {key}{axis}")
    window = (filter - 1) * (gap + 1) + 1
    pad = values.get(f"p{axis}")
    if not output:
        pad = pad or 0
        output = _c_quotient(input - window + 2 * pad, stride) + 1
        if output < 1:
            raise InputError(f"k{axis} spans {window}, which is more than the padded i{axis}")
    both_pads = (output - 1) * stride - input + window
    if pad is None:
        pad = _c_quotient(both_pads, 2)
    if pad < 0 or both_pads - pad <= -stride:
        raise Cropped
    sizes = {"filter": filter, "input": input, "stride": stride, "dilation": gap + 1}
    return sizes | {"left_pad": pad, "right_pad": both_pads - pad}


def _c_quotient(dividend: int, divisor: int) -> int:
    """Rounded toward zero."""
    return dividend // divisor if dividend >= 0 else -(-dividend // divisor)
