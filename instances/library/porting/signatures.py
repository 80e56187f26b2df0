"""The rank, layout, types and fused operation that a CK string, or its file's name, states."""

import re

from ckprof.instances.library.porting.forms import DEPTHWISE, CkInstance
from ckprof.instances.library.porting.remarks import NoCounterpart, Remarks
from ckprof.ops import InputError
from ckprof.ops.dtypes import DTYPES
from ckprof.ops.errors import choose
from ckprof.ops.signature import RANKS

Limits = dict[str, tuple[str, ...]]

# Of x, w and y, with S for the spatial axes.
_LAYOUTS = {
    ("NSGC", "GKSC", "NSGK"): "NHWGC",
    ("GNSC", "GKSC", "GNSK"): "GNHWC",
    ("NGCS", "GKSC", "NGKS"): "NGCHW_GKYXC",
    ("NGCS", "GKCS", "NGKS"): "NGCHW_GKCYX",
}
_ELEMENTS = ("fp64", "fp32", "tf32", "fp16", "bf16", "int8", "int32", "fp8", "bf8")
_ELEMENT_ALIASES = {"f32": "fp32", "f16": "fp16", "f8": "fp8", "s8": "int8", "i8": "int8"}
_PLAIN = "passthrough"
_OUTPUT_OPS = {
    "clamp": "clamp",
    "addclamp": "bias_clamp",
    "biasnormalizeininferclamp": "bias_bnorm_clamp",
    "bilinear": "bilinear",
    "scale": "scale",
    "convscale": "convscale",
    "convinvscale": "convinvscale",
    "convscaleadd": "convscale_add",
    "convscalerelu": "convscale_relu",
    "scaleaddscaleaddrelu": "scaleadd_scaleadd_relu",
    "dynamicunaryop": "dynamic",
}
_FUSED = {(_PLAIN, _PLAIN, op): kind for op, kind in _OUTPUT_OPS.items()}
_FUSED["scaleadd", "scaleadd", _PLAIN] = "scaleadd_ab"


def limits_of(ck: CkInstance, file_name: str, remarks: Remarks) -> Limits:
    """CK's files are named like nhwgc_bf16.conf, which fills in for a string that has no types."""
    limits: Limits = {"direction": (ck.direction,)}
    if ck.name == DEPTHWISE:
        limits |= {"rank": ("2",), "layout": ("NGCHW_GKYXC", "NGCHW_GKCYX")}
    elif "rank" in ck.fields:
        rank = choose("rank", ck.fields["rank"], map(str, RANKS))
        limits |= {"rank": (rank,), "layout": (_layout(ck),), "dtype": (_dtype(ck, remarks),)}
        limits |= _fused(ck)
    remarks.carried.append(_text(limits))
    words = re.split(r"[\W_]+", file_name.lower())
    dtypes = tuple(word for word in ("fp32", "fp16", "bf16") if word in words)
    named: Limits = {"dtype": dtypes} if len(dtypes) == 1 else {}
    if ranks := tuple(rank for rank, word in (("2", "nhwgc"), ("3", "ndhwgc")) if word in words):
        named |= {"rank": ranks, "layout": ("NHWGC",)}
    if named := {key: values for key, values in named.items() if key not in limits}:
        remarks.carried.append(f"{_text(named)} from the file's name")
    if "dtype" not in limits | named:
        remarks.adapted.append("the string names no type, so the line is for all that it builds in")
    return limits | named


def _text(limits: Limits) -> str:
    return " ".join(f"{key}={','.join(values)}" for key, values in limits.items())


def _layout(ck: CkInstance) -> str:
    names = [ck.fields[f"{tensor}_layout"].upper() for tensor in "xwy"]
    if odd := [name for name in names if not re.fullmatch(r"[NGKCDHWZYX_]{4,9}", name)]:
        raise InputError(f"{odd[0]!r} is not a layout")
    x, w, y = (re.sub(r"D?H?W|Z?Y?X", "S", name) for name in names)
    if (x, w, y) not in _LAYOUTS:
        raise NoCounterpart(f"ckprof has no layout {', '.join(names)}")
    return _LAYOUTS[x, w, y]


def _dtype(ck: CkInstance, remarks: Remarks) -> str:
    def elements(*keys: str) -> list[str]:
        given = (ck.fields[key] for key in keys if key in ck.fields)
        return [choose("type", text, _ELEMENTS, _ELEMENT_ALIASES) for text in given]

    stored, computed = elements("x_type", "w_type", "y_type"), elements("compute_a", "compute_b")
    matches = [name for name, t in DTYPES.items() if [t.x.name, t.w.name, t.y.name] == stored]
    if not matches:
        raise NoCounterpart(f"ckprof has no data type whose x, w and y are {', '.join(stored)}")
    for name in matches:
        if computed in ([], [DTYPES[name].compute_a.name, DTYPES[name].compute_b.name]):
            return name
    remarks.adapted.append(f"compute types {', '.join(computed)} to those of dtype={matches[0]}")
    return matches[0]


def _fused(ck: CkInstance) -> Limits:
    """A plain instance is left open: its tile serves the fused operations too."""
    names = [ck.fields.get(key, "PassThrough") for key in ("op_a", "op_b", "op_c")]
    a, b, c = map(str.lower, names)
    if {a, b, c} == {_PLAIN}:
        return {}
    if (a, b, c) not in _FUSED:
        raise NoCounterpart(f"ckprof has no fused operation {', '.join(names)}")
    return {"fused": (_FUSED[a, b, c],)}
