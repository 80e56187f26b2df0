"""The named fields of a shape, as a CSV row or a `key=value` line has them."""

import re
from collections.abc import Mapping
from decimal import Decimal
from typing import Any

from ckprof.ops import InputError
from ckprof.ops.problem import SPATIAL_FIELDS
from ckprof.profiler.core.csvtext import not_text
from ckprof.profiler.core.row import COUNT_COLUMNS, SHAPE_COLUMNS

FIELDS = (*SHAPE_COLUMNS, "pad")
REQUIRED = ("N", "K", "C", "filter", "input")
# Other names that people give the fields.
ALIASES = {
    "group": "G",
    "groups": "G",
    "batch": "N",
    "batch_size": "N",
    "strides": "stride",
    "dilations": "dilation",
    "pads": "pad",
    "padding": "pad",
    "left_pads": "left_pad",
    "pad_left": "left_pad",
    "right_pads": "right_pad",
    "pad_right": "right_pad",
    "data_type": "dtype",
    "memory_format": "layout",
    "data_format": "layout",
    "data_layout": "layout",
    "fuse": "fused",
    "fusion": "fused",
    "fused_op": "fused",
    "kernel_size": "filter",
    "filter_size": "filter",
    "input_size": "input",
}
# These can mean something else, so each is read only where its field has no other column.
LOOSE_ALIASES = {
    "precision": "dtype",
    "type": "dtype",
    "format": "layout",
    "dir": "direction",
    "calls": "count",
}
# How torch and cuDNN spell the values.
_SPELLINGS = {
    "dtype": {"float": "fp32", "f32": "fp32", "f16": "fp16"},
    "layout": dict.fromkeys(("channels_last", "channels_last_3d"), "NHWC")
    | dict.fromkeys(("contiguous", "contiguous_format", "channels_first"), "NCHW"),
    "direction": dict.fromkeys(("dgrad", "backward_data"), "bwd_data")
    | dict.fromkeys(("wgrad", "backward_weight"), "bwd_weight")
    | {"fprop": "fwd"},
    "fused": {"none": ""},
}
_THOUSANDS_SPACE = re.compile(r"[\xa0\u202f](?=[0-9]{3})")
_BRACKETED = re.compile(r"[(\[](.*?),?[)\]]")


def whole_numbers(name: str, text: str) -> list[int]:
    """Separated by commas."""
    return [whole_number(name, part) for part in text.split(",")]


def arguments_of(cells: Mapping[str, str]) -> dict[str, Any]:
    """Problem's arguments, for the cells that are not empty."""
    given = {name: cells[name] for name in FIELDS if cells.get(name)}
    if missing := [name for name in REQUIRED if name not in given]:
        raise InputError(f"{', '.join(missing)} must be given")
    arguments: dict[str, Any] = dict(given)
    for name, text in given.items():
        if name in (*COUNT_COLUMNS, "count"):
            arguments[name] = whole_number(name, text)
        elif name in (*SPATIAL_FIELDS, "pad"):
            arguments[name] = _sizes(name, text)
        elif name in _SPELLINGS:
            word = text.removeprefix("torch.")
            arguments[name] = _SPELLINGS[name].get(word.lower(), word)
    checked_name(given.get("name", ""))
    if pad := arguments.pop("pad", None):
        for side in ("left_pad", "right_pad"):
            if arguments.setdefault(side, pad) != pad:
                raise InputError(f"pad and {side} disagree; give one of them")
    return arguments


def _sizes(name: str, text: str) -> tuple[int, ...]:
    """`3x3`, or `(3, 3)` as Python prints it."""
    listed = _BRACKETED.fullmatch(text)
    parts = listed[1].split(",") if listed else re.split("[xX\N{MULTIPLICATION SIGN}*]", text)
    # Where 0 is a valid size, `1,0` is two of them as likely as one with a decimal comma.
    ambiguous = "pad" in name and re.fullmatch(r"[1-9]\d*,0", text)
    if ambiguous or not all(map(str.strip, parts)) or re.fullmatch(r"\d+(, ?[1-9]\d?)+", text):
        raise InputError(f"{name} must be whole numbers joined by x, not {text[:40]!r}")
    return tuple(whole_number(name, part) for part in parts)


def checked_name(name: str) -> str:
    """Bytes that were not UTF-8 are read as surrogates."""
    if not name.isascii() and re.search("[\ud800-\udfff]", name):
        raise not_text(f"the name {name[:40]!r}")
    return name


def per_group(name: str, channels: int, groups: int) -> int:
    """Other tools count channels over all groups."""
    if groups < 1:
        raise InputError(f"the number of groups must be positive, not {groups}")
    if channels % groups:
        raise InputError(f"{name} is {channels}, which is not divisible by the {groups} groups")
    return channels // groups


def whole_number(name: str, text: str) -> int:
    """`8.0` is 8, as a spreadsheet may save it. `1.000` is 1 or 1000, so it is refused."""
    if len(text) <= 18 and text.isascii() and text.isdecimal():
        return int(text)
    plain = _THOUSANDS_SPACE.sub("", text.strip())
    if number := re.fullmatch(r"([+-]?[0-9]{1,18})(?:[.,]00?)?", plain):
        return int(number[1])
    hint = "; write it without separators" if re.fullmatch(r"\d+([.,\s']\d{3})+", text) else ""
    if re.fullmatch(r"[0-9]([.,][0-9]{1,20})?[eE]\+?[01]?[0-9]", plain):
        value = Decimal(plain.replace(",", "."))
        # A spreadsheet saves 1024 as 1.02E+03, so every digit must be there.
        if value == int(value) and int(value.as_tuple().exponent) <= 0:
            return int(value)
        hint = "; write all its digits, with no exponent"
    raise InputError(f"{name} must be a whole number, not {text[:40]!r}{hint}")
