"""ckProfiler's operations as rows of data. One profiling loop serves them all."""

from dataclasses import dataclass

_FORWARD_DTYPES = ("fp32", "fp16", "bf16", "int8", "fp8", "bf8", "fp8_bf8", "bf8_fp8", "tf32")
_FORWARD_LAYOUTS = ("GNHWC", "NHWGC", "NGCHW_GKYXC", "NGCHW_GKCYX")


@dataclass(frozen=True)
class Operation:
    """`dtypes` and `layouts` are ckProfiler's enumerations. The pool decides the output dialect."""

    name: str
    description: str
    direction: str
    pool: str
    dtypes: tuple[str, ...] = _FORWARD_DTYPES
    layouts: tuple[str, ...] = _FORWARD_LAYOUTS


OPERATIONS = (
    Operation("grouped_conv_fwd", "Grouped Convolution Forward", "fwd", "classic"),
    Operation("grouped_conv_fwd_tile", "Grouped Convolution Forward (tile pool)", "fwd", "tile"),
)
