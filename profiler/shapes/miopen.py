"""MIOpenDriver's arguments, as lists of commands and MIOpen's logs have them."""

import re
from collections.abc import Collection
from typing import Any

from ckprof.ops import InputError
from ckprof.ops.dtypes import DTYPES
from ckprof.ops.errors import choose
from ckprof.ops.signature import DIRECTIONS
from ckprof.profiler.shapes.entries import Replaced, Shape
from ckprof.profiler.shapes.fields import per_group, whole_number
from ckprof.profiler.shapes.tensors import transposed_sizes
from ckprof.profiler.shapes.variety import Lack, varied

# What follows `conv` or `CBAInfer`. rocMLIR names the types of both 8-bit operands.
_DTYPES = {"": "fp32", "fp16": "fp16", "bfp16": "bf16", "int8": "int8", "fp8": "fp8", "bfp8": "bf8"}
_DTYPES |= {"fp8_fp8": "fp8", "bf8_bf8": "bf8", "fp8_bf8": "fp8_bf8", "bf8_fp8": "bf8_fp8"}
_CASTS = ("fp32", "fp16", "bf16", "fp8", "bf8", "-1")
_CAST_FLAGS = ("in_cast_type", "wei_cast_type", "out_cast_type")
# Which of x, w and y each direction multiplies, in the order of `Types.compute_a` and `compute_b`.
_OPERANDS = {"fwd": (0, 1), "bwd_data": (2, 1), "bwd_weight": (2, 0)}
# MIOpen's and rocMLIR's names for x, w and y, with S for the spatial axes.
_LAYOUTS = {
    "NGCHW_GKCYX": (("NCS", "NGCS"), ("NCS", "GNCS"), ("NCS", "NGCS")),
    "NHWGC": (("NSC", "NSGC"), ("NSC", "GNSC"), ("NSC", "NSGC")),
    "NGCHW_GKYXC": (("NCS", "NGCS"), ("NSC", "GNSC"), ("NCS", "NGCS")),
    "GNHWC": (("GNSC",),) * 3,
}
_LAYOUT_FLAGS = ("in_layout", "fil_layout", "out_layout")
# A stem gives a flag for each of d, h and w. These are their short forms, and their default.
_SPATIAL = {
    "in": ("!HW", 32),
    "fil": ("@yx", 3),
    "pad": ("$pq", 0),
    "conv_stride": ("#uv", 1),
    "dilation": ("^lj", 1),
    "trans_output_pad": ("%YX", 0),
}
_NUMBERS = {
    "batchsize": ("n", 100),
    "in_channels": ("c", 3),
    "out_channels": ("k", 32),
    "group_count": ("g", 1),
    "spatial_dim": ("_", 2),
    "forw": ("F", 0),
    "math_type": ("M", 1),
} | {
    f"{stem}_{axis}": (letter, default)
    for stem, (letters, default) in _SPATIAL.items()
    for axis, letter in zip("dhw", letters, strict=True)
}
# After the first five, these say how the driver runs and not what it computes.
_OTHERS = """
    I in_layout  f fil_layout  O out_layout  m mode  z pad_mode  t time  V verify  i iter  b bias
    r pad_val  w wall  s search  P printconv  o dump_output  d in_data  e weights  a in_bias
    D dout_data  C verification_cache  Z tensor_vect  L vector_length  S solution  G gpualloc
    U in_cast_type  R wei_cast_type  T out_cast_type  N init_output_nan  & tuning_policy
"""
_DEFAULTS = {name: default for name, (_, default) in _NUMBERS.items()}
# CBAInfer gives these letters other meanings. Its log has -F, and newer drivers take -J.
_OF_FUSION = """
    F fusion_mode  J fusion_mode  m activMode  M bnMode  A alpha  B beta  G gamma  D dot_graph
"""
_NO_CLAMP, _RELU = "floor=-inf,ceil=inf", "floor=0,ceil=inf"
# By fusion mode, with whether it ends in an activation. Mode 2 has no convolution.
_FUSIONS = {
    "0": ("bias_bnorm_clamp", True),
    "1": ("bias_bnorm_clamp", True),
    "3": ("bias_bnorm_clamp", False),
    "4": ("bias_clamp", True),
    "5": ("clamp", True),
    "6": ("bias_clamp", False),
}
_NEWER_FLAG = re.compile(r"--\w*(?:gpu_?buffer|hip_?graph)\w*", re.IGNORECASE)
_QUOTING = re.compile(r"""["'\\]""")


def _by_flag(table: str) -> dict[str, str]:
    pairs = re.findall(r"(\S) (\w+)", table)
    return {flag: name for letter, name in pairs for flag in (f"-{letter}", f"--{name}")}


_FLAGS = _by_flag(_OTHERS + " ".join(f"{letter} {name}" for name, (letter, _) in _NUMBERS.items()))
_FUSION_FLAGS = _FLAGS | _by_flag(_OF_FUSION)


def shape_of(arguments: str, replaced: Replaced, logged: bool) -> Shape | None:
    """`arguments` start at the operation, such as `convfp16`. None if it is another one."""
    operation, *words = _QUOTING.sub("", arguments).replace("=", " ").split() or [""]
    stem = next((s for s in ("conv", "CBAInfer") if operation.lower().startswith(s.lower())), "")
    if not stem:
        return None
    if stem == "CBAInfer" and re.search(r"(?:-[FJ]|--fusion_mode) 2(?!\S)", " ".join(words)):
        return None
    name = _choice("MIOpenDriver convolution", operation, [stem + end for end in _DTYPES])
    dtype = _DTYPES[name.removeprefix(stem)]
    given = _flags(words, _FLAGS if stem == "conv" else _FUSION_FLAGS)
    fused, ignored = None, list[str]()
    if stem == "CBAInfer":
        given = {"batchsize": "32", "in_d": "1"} | given | {"forw": "1"}
        fused, ignored = _fused(given)

    numbers = _DEFAULTS | {
        name: whole_number(f"--{name}", text) for name, text in given.items() if name in _DEFAULTS
    }
    if not 0 <= (mask := numbers["forw"]) <= 7:
        raise InputError(f"-F must be a sum of 1, 2 and 4, or 0 for all three, not {mask}")
    transposed = _choice("--mode", given.get("mode", "conv"), ("conv", "trans")) == "trans"
    pad_mode = _choice("--pad_mode", given.get("pad_mode", "default"), ("default", "same", "valid"))
    sizes = _sizes(numbers, pad_mode, transposed, logged) | {"fused": fused}
    dtype = "tf32" if dtype == "fp32" and numbers["math_type"] == 0 else dtype
    layout = _layout(given, numbers["spatial_dim"])
    directions = ("bwd_data", "fwd", "bwd_weight") if transposed else DIRECTIONS
    shapes = [
        varied(sizes, [direction], [_cast(dtype, given, asked)], [layout], replaced)
        for bit, (asked, direction) in enumerate(zip(DIRECTIONS, directions, strict=True))
        if (mask or 7) >> bit & 1
    ]
    return Shape(
        tuple(problem for shape in shapes for problem in shape.problems),
        lacking=tuple(lack for shape in shapes for lack in shape.lacking),
        ignored=tuple(ignored),
    )


def _sizes(
    numbers: dict[str, int], pad_mode: str, transposed: bool, logged: bool
) -> dict[str, Any]:
    rank, groups = numbers["spatial_dim"], numbers["group_count"] or 1
    if rank not in (1, 2, 3):
        raise InputError(f"--spatial_dim must be 1, 2 or 3, not {rank}")
    # Lists of 2D commands carry depth flags, often as 0, that the driver never looks at.
    spatial = {stem: [numbers[f"{stem}_{axis}"] for axis in "dhw"[-rank:]] for stem in _SPATIAL}
    for stem in ("in", "fil", "conv_stride", "dilation"):
        if min(spatial[stem]) < 1:
            raise InputError(f"each --{stem}_ size must be positive, not {min(spatial[stem])}")
    C = per_group("--in_channels", numbers["in_channels"], groups)
    # The driver reads -k as a total, but the log has a transposed convolution's per group.
    if transposed and not logged and numbers["out_channels"] % groups:
        raise InputError(
            f"-k is not divisible by the {groups} groups; if this is from a log, keep the"
            " [LogCmdConvolution] before it, which says that -k is per group"
        )
    K = per_group("--out_channels", numbers["out_channels"], 1 if transposed and logged else groups)
    sizes: dict[str, Any] = {"G": groups, "N": numbers["batchsize"], "filter": spatial["fil"]}
    sizes |= {"stride": spatial["conv_stride"], "dilation": spatial["dilation"]}
    if transposed:
        pads = spatial["pad"], spatial["trans_output_pad"]
        return transposed_sizes(sizes | {"C": C, "K": K, "input": spatial["in"]}, *pads)
    return sizes | {"C": C, "K": K, "input": spatial["in"], "left_pad": _pads(spatial, pad_mode)}


def _fused(given: dict[str, str]) -> tuple[str, list[str]]:
    """The fused operation, and what it does not express. Activation 0 is none, and 3 is ReLU."""
    name, activates = _FUSIONS[_choice("fusion mode", given.get("fusion_mode", "0"), _FUSIONS)]
    activation = whole_number("--activMode", given.get("activMode", "3")) if activates else 0
    ignored = [f"CBAInfer's activation {activation} (read as ReLU)"] * (activation not in (0, 3))
    return f"{name}:{_RELU if activation else _NO_CLAMP}", ignored


def _cast(dtype: str, given: dict[str, str], direction: str) -> str | Lack:
    """A cast flag names the type that a tensor is multiplied in. It is stored as before."""
    types = DTYPES[dtype]
    stored = (types.x.name, types.w.name, types.y.name)
    casts = [_choice(f"--{flag}", given.get(flag, "-1"), _CASTS) for flag in _CAST_FLAGS]
    operands = [stored[at] if casts[at] == "-1" else casts[at] for at in _OPERANDS[direction]]
    if operands == [stored[at] for at in _OPERANDS[direction]]:
        return dtype
    if (dtype, operands) == ("fp16", ["bf8", "fp8"]):
        return "fp16_fp8compute"
    return Lack(f"{dtype} multiplied as {' by '.join(operands)}")


def _choice(what: str, text: str, names: Collection[str]) -> str:
    return text if text in names else choose(what, text[:40], names)


def _flags(words: list[str], flags: dict[str, str]) -> dict[str, str]:
    given = {}
    for flag, value in zip(words[::2], [*words[1::2], None], strict=False):
        if flag not in flags and not _NEWER_FLAG.fullmatch(flag[:80]):
            raise InputError(f"{flag[:40]!r} is not a flag of MIOpenDriver's convolution")
        if value is None or value in flags:
            raise InputError(f"{flag} needs a value")
        given[flags.get(flag, flag)] = value
    return given


def _pads(spatial: dict[str, list[int]], pad_mode: str) -> list[int]:
    """The driver applies a pad mode only where no dilation spreads the filter."""
    if pad_mode == "default" or (max(spatial["dilation"]) > 1 and max(spatial["fil"]) > 1):
        return spatial["pad"]
    return [
        max(filter - (input % stride or stride), 0) // 2 if pad_mode == "same" else 0
        for filter, input, stride in zip(
            spatial["fil"], spatial["in"], spatial["conv_stride"], strict=True
        )
    ]


def _layout(given: dict[str, str], rank: int) -> str | Lack:
    """Real lists give as little as `--out_layout`, and mean all three tensors."""
    named = {at: given[flag].upper() for at, flag in enumerate(_LAYOUT_FLAGS) if flag in given}
    for at, name in named.items():
        if not re.fullmatch(r"(?=.*N)(?=.*C)(?=.*[W01])[NGCDHW0-2]{3,6}(?:_VECT_C)?", name):
            raise InputError(f"unknown --{_LAYOUT_FLAGS[at]} {name[:40]!r}; try NCHW or NHWC")
        if rank < 3 and "D" in name:
            raise InputError(f"the layout {name} needs --spatial_dim 3")
    orders = {at: re.sub(r"D?H?W|012?", "S", name) for at, name in named.items()}
    for layout, names in _LAYOUTS.items():
        if all(order in names[at] for at, order in orders.items()):
            return layout
    return Lack("/".join(dict.fromkeys(named.values())))
