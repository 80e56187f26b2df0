"""The forms of CK's instance strings, and reading one into named fields.

Config files have the long forms. ckProfiler prints the short ones for its classic instances.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from ckprof.ops import InputError
from ckprof.ops.errors import choose


class Form(NamedTuple):
    """Each field's name, in order; `_` is one that says how CK moves data between its threads."""

    direction: str
    long: str
    short: str = ""
    implied: Mapping[str, str] = {}


_OPS = "op_a op_b op_c specialization"
_TILE = "threads m n k k1 _ mfma_m mfma_n _ _"
_TRANSFERS = "_ _ _ _ vector_a _ _  _ _ _ _ vector_b _ _  _ _ _ vector_c"
_COMPUTE = "compute_a compute_b"
_FWD = f"rank x_layout w_layout _ y_layout x_type w_type _ _ _ y_type {_OPS} padding"
_FWD_XDL = f"{_FWD} prefetch {_TILE} {_TRANSFERS} {_COMPUTE} scheduler"
_FWD_SHORT = "threads m n k specialization mfma_m mfma_n _ _ vector_a vector_b vector_c _ _"
_WEIGHT = (
    f"rank x_layout w_layout y_layout x_type w_type y_type _ {_OPS}"
    f" threads m n {{}} k1 mfma_m mfma_n _ _ {_TRANSFERS}"
)
_WEIGHT_SHORT = "threads m n {} specialization k1 _ _ vector_a _ vector_b _ _ _ vector_c"
_DATA = Form(
    "bwd_data",
    f"rank y_layout w_layout _ x_layout y_type w_type _ _ x_type {_OPS} _ _ prefetch"
    f" {_TILE} {_TRANSFERS} _ scheduler {_COMPUTE} _ _",
    "threads m n k k1 _ specialization mfma_m mfma_n _ _ vector_a vector_b _ _",
)
_NATIVE = (
    "rank specialization x_layout w_layout _ y_layout vector_a vector_b vector_c merged large"
    " explicit m n k warps_m warps_n warps_k mfma_m mfma_n k1 {}_type {}_type pipeline scheduler"
    " double_buffer wave_groups _ {}_type _ op_c"
)
_EXPLICIT = "DeviceGroupedConvBwdWeight_Explicit_Xdl"
DEPTHWISE = "GroupedConvolutionForwardDepthwise"
NATIVE_WEIGHT = "GroupedConvolutionBackwardWeightKernel"

_FORMS = {
    "DeviceGroupedConvFwdMultipleABD_Xdl_CShuffle": Form(
        "fwd", f"{_FWD_XDL} merged", f"{_FWD_SHORT} merged"
    ),
    "DeviceGroupedConvFwdMultipleD_Xdl_CShuffle_Large_Tensor": Form(
        "fwd", _FWD_XDL, _FWD_SHORT, {"large": "1"}
    ),
    "DeviceGroupedConvFwdMultipleABD_Xdl_CShuffle_V3": Form(
        "fwd",
        f"{_FWD} {_TILE} {_TRANSFERS} scheduler pipeline {_COMPUTE} direct_load merged",
        f"{_FWD_SHORT} scheduler pipeline",
    ),
    "DeviceGroupedConvBwdWeight_Xdl_CShuffle": Form(
        "bwd_weight", f"{_WEIGHT.format('k0')} {_COMPUTE} _ _", _WEIGHT_SHORT.format("k0")
    ),
    "DeviceGroupedConvBwdWeight_Xdl_CShuffleV3": Form(
        "bwd_weight",
        f"{_WEIGHT.format('k')} scheduler pipeline {_COMPUTE} direct_load merged",
        _WEIGHT_SHORT.format("k_or_k0"),
    ),
    "DeviceGroupedConvBwdWeightTwoStage_Xdl_CShuffle": Form(
        "bwd_weight",
        f"{_WEIGHT.format('k')} scheduler pipeline merged {_COMPUTE} _ _",
        f"{_WEIGHT_SHORT.format('k_or_k0')} scheduler pipeline merged",
        {"two_stage": "1"},
    ),
    _EXPLICIT: Form("bwd_weight", "", implied={"explicit": "1"}),
    "DeviceGroupedConvBwdDataMultipleD_Xdl_CShuffle": _DATA,
    "DeviceGroupedConvBwdDataMultipleD_Xdl_CShuffle_v1": _DATA,
    "GroupedConvolutionForwardKernel": Form("fwd", _NATIVE.format(*"xwy")),
    "GroupedConvolutionBackwardDataKernel": Form("bwd_data", _NATIVE.format(*"ywx")),
    NATIVE_WEIGHT: Form("bwd_weight", f"{_NATIVE.format(*'yxw')} stream_k reduction persistent"),
    DEPTHWISE: Form(
        "fwd",
        "tile_h tile_w filter stride_h stride_w pad_h pad_w images subtile_h subtile_w"
        " vector_a vector_c",
    ),
}
# The explicit form labels its fields, and joins several by x.
_LABELS = {
    "BlkSize": "threads",
    "BlkTile": "m n k",
    "WaveTile": "mfma_m mfma_n",
    "VmemReadVec": "vector_a vector_b vector_c",
    "BlkGemmPipelineScheduler": "scheduler",
    "BlkGemmPipelineVersion": "pipeline",
    "BlkGemmPipelinePrefetchStages": "prefetch",
}
# CK's families for hardware without XDL. Their fields are in an order of their own.
_OTHER_FAMILIES = re.compile(r"DeviceGroupedConv\w*(Wmma|Dl|_DL)\w*")
_STRING = re.compile(r"\b(\w+)\s*<(.*)>(.*)")
_TABLE_ROW = re.compile(r'\s*"?(?:\w+\s+){8,}\w*"?\s*;([^;]*<[^;]*)')
# A comma that is not inside Seq(...) or Tuple(...).
_SEPARATOR = re.compile(r",(?![^()]*\))")


@dataclass(frozen=True)
class CkInstance:
    """A string of a family whose fields are not known has no `direction`."""

    name: str
    direction: str = ""
    fields: Mapping[str, str] = field(default_factory=dict)

    def number(self, name: str, default: int | None = None, least: int = 1) -> int:
        if name not in self.fields and default is not None:
            return default
        text = self.fields[name]
        if not re.fullmatch(r"[0-9]{1,6}", text) or int(text) < least:
            raise InputError(f"{name} must be a whole number of {least} or more, not {text!r}")
        return int(text)

    def flag(self, name: str) -> bool:
        text = self.fields.get(name, "0")
        return choose(f"value of {name}", text, ("0", "1", "false", "true")) in ("1", "true")


def is_ck_string(text: str) -> bool:
    return bool(re.search(r"<|DeviceGroupedConv|GroupedConvolution", text))


def without_arguments(line: str) -> str:
    """CK's table of best instances has rows of `ckProfiler arguments; instance; TFLOP/s`."""
    row = _TABLE_ROW.match(line)
    return row[1] if row else line


def read_string(text: str) -> CkInstance:
    """What stands around the string is passed over, so a whole Perf line will do."""
    found = _STRING.search(text)
    if not found or any(found[2].count(a) != found[2].count(b) for a, b in ("<>", "()")):
        raise InputError("a CK instance is Name<fields>, and this one's brackets do not pair up")
    if _OTHER_FAMILIES.fullmatch(found[1]):
        return CkInstance(found[1])
    name = choose("CK instance", found[1], _FORMS)
    form = _FORMS[name]
    fields = _labelled(found[2]) if name == _EXPLICIT else _positional(name, form, found[2])
    if split := re.search(r"SplitK\W*([0-9]+)", found[3]):
        fields["split_k"] = split[1]
    return CkInstance(name, form.direction, {**form.implied, **fields})


def _positional(name: str, form: Form, text: str) -> dict[str, str]:
    values = [value.rpartition(":")[2].strip() for value in _SEPARATOR.split(text)]
    # The second field of a long form is a layout.
    is_short = bool(form.short) and len(values) > 1 and values[1].isdecimal()
    names = (form.short if is_short else form.long).split()
    if name == NATIVE_WEIGHT and len(values) in (len(names) - 3, len(names) - 2):
        # Stream-K's settings follow only if its flag is set.
        names = names[: len(values)] if values[-1].lower() not in ("1", "true") else names
    # Newer builds of ckProfiler add fields to the short names.
    if len(values) < len(names) or (len(values) > len(names) and not is_short):
        kind = "the short name of " * is_short
        raise InputError(f"{kind}{name} has {len(names)} fields, but this has {len(values)}")
    if "" in values:
        raise InputError(f"field {values.index('') + 1} of {name} is empty")
    fields = dict(zip(names, values, strict=False))
    return fields | ({"surplus": ", ".join(values[len(names) :])} if values[len(names) :] else {})


def _labelled(text: str) -> dict[str, str]:
    fields: dict[str, str] = {}
    for label, names in _LABELS.items():
        found = re.search(rf"\b{label}\s*:\s*([^\s,]+)", text, re.IGNORECASE)
        values = re.sub(r"Seq\(|\)", "", found[1]).lower().split("x") if found else []
        if len(values) != len(names.split()):
            raise InputError(f"{_EXPLICIT} needs {label}: {'x'.join(names.upper().split())}")
        fields.update(zip(names.split(), values, strict=True))
    return fields
