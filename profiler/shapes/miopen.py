"""MIOpenDriver's arguments, as lists of commands and MIOpen's logs have them."""

import re
from collections.abc import Collection
from typing import Any

from ckprof.ops import InputError, Problem
from ckprof.ops.errors import choose
from ckprof.ops.signature import DIRECTIONS
from ckprof.profiler.shapes.entries import Shape
from ckprof.profiler.shapes.fields import per_group, whole_number

_DTYPES = {"conv": "fp32", "convfp16": "fp16", "convbfp16": "bf16", "convint8": "int8"}
_LAYOUTS = dict.fromkeys(("NCW", "NCHW", "NCDHW"), "NGCHW_GKCYX") | dict.fromkeys(
    ("NWC", "NHWC", "NDHWC"), "NHWGC"
)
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
_LETTERS = {name: letter for name, (letter, _) in _NUMBERS.items()} | {
    name: letter for letter, name in re.findall(r"(\S) (\w+)", _OTHERS)
}
_FLAGS = {flag: name for name, letter in _LETTERS.items() for flag in (f"-{letter}", f"--{name}")}
_NEWER_FLAG = re.compile(r"--\w*(?:gpu_?buffer|hip_?graph)\w*", re.IGNORECASE)
_QUOTING = re.compile(r"""["'\\]""")


def shape_of(arguments: str) -> Shape | None:
    """`arguments` start at the operation, such as `convfp16`. None if it is another one."""
    operation, *words = _QUOTING.sub("", arguments).replace("=", " ").split() or [""]
    if not operation.lower().startswith("conv"):
        return None
    dtype = _DTYPES[_choice("MIOpenDriver convolution", operation, _DTYPES)]
    given = _flags(words)

    numbers = _DEFAULTS | {
        name: whole_number(f"--{name}", text) for name, text in given.items() if name in _DEFAULTS
    }
    rank, mask, groups = numbers["spatial_dim"], numbers["forw"], numbers["group_count"]
    if rank not in (1, 2, 3):
        raise InputError(f"--spatial_dim must be 1, 2 or 3, not {rank}")
    if not 0 <= mask <= 7:
        raise InputError(f"-F must be a sum of 1, 2 and 4, or 0 for all three, not {mask}")
    # Lists of 2D commands carry depth flags, often as 0, that the driver never looks at.
    spatial = {stem: [numbers[f"{stem}_{axis}"] for axis in "dhw"[-rank:]] for stem in _SPATIAL}
    for stem in ("in", "fil", "conv_stride", "dilation"):
        if min(spatial[stem]) < 1:
            raise InputError(f"each --{stem}_ size must be positive, not {min(spatial[stem])}")
    C, K = (
        per_group(f"--{name}", numbers[name], groups) for name in ("in_channels", "out_channels")
    )
    sizes: dict[str, Any] = {"G": groups, "N": numbers["batchsize"], "filter": spatial["fil"]}
    sizes |= {"stride": spatial["conv_stride"], "dilation": spatial["dilation"]}
    pad_mode = _choice("--pad_mode", given.get("pad_mode", "default"), ("default", "same", "valid"))
    directions = list(DIRECTIONS)
    if _choice("--mode", given.get("mode", "conv"), ("conv", "trans")) == "trans":
        # A transposed convolution is the data gradient of the one that maps its output back.
        sizes |= {"C": K, "K": C, **_transposed(spatial)}
        directions[:2] = "bwd_data", "fwd"
    else:
        sizes |= {"C": C, "K": K, "input": spatial["in"], "left_pad": _pads(spatial, pad_mode)}
    sizes["dtype"] = "tf32" if dtype == "fp32" and numbers["math_type"] == 0 else dtype
    sizes["layout"] = _layout(given, rank)
    chosen = [direction for bit, direction in enumerate(directions) if (mask or 7) >> bit & 1]
    return Shape(tuple(Problem(**sizes, direction=direction) for direction in chosen))


def _choice(what: str, text: str, names: Collection[str]) -> str:
    return text if text in names else choose(what, text[:40], names)


def _flags(words: list[str]) -> dict[str, str]:
    given = {}
    for flag, value in zip(words[::2], [*words[1::2], None], strict=False):
        if flag not in _FLAGS and not _NEWER_FLAG.fullmatch(flag[:80]):
            raise InputError(f"{flag[:40]!r} is not a flag of MIOpenDriver's convolution")
        if value is None or value in _FLAGS:
            raise InputError(f"{flag} needs a value")
        given[_FLAGS.get(flag, flag)] = value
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


def _transposed(spatial: dict[str, list[int]]) -> dict[str, list[int]]:
    inputs, right_pads = [], []
    for input, filter, pad, stride, dilation, extra in zip(*spatial.values(), strict=True):
        if extra < 0:
            raise InputError(f"each --trans_output_pad_ size must be 0 or more, not {extra}")
        inputs.append((input - 1) * stride - 2 * pad + dilation * (filter - 1) + 1 + extra)
        right_pads.append(pad - extra)
    if min(inputs) < 1:
        raise InputError("the pads leave this transposed convolution no output")
    return {"input": inputs, "left_pad": spatial["pad"], "right_pad": right_pads}


def _layout(given: dict[str, str], rank: int) -> str:
    """Real lists give as little as `--out_layout`, and mean all three tensors."""
    named = {
        flag: _choice(f"--{flag}", given[flag], _LAYOUTS) for flag in _LAYOUT_FLAGS if flag in given
    }
    if rank < 3 and (deep := [name for name in named.values() if "D" in name]):
        raise InputError(f"the layout {deep[0]} needs --spatial_dim 3")
    layouts = {_LAYOUTS[name] for name in named.values()} or {_LAYOUTS["NCHW"]}
    if len(layouts) > 1:
        flags = ", ".join(f"--{flag} {name}" for flag, name in named.items())
        raise InputError(f"the layout flags must agree, but are {flags}")
    return layouts.pop()
