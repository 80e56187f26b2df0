"""The snippet of Python that torch prints with a cuDNN error, to repeat the convolution."""

import re
from collections.abc import Iterator
from typing import Any

from ckprof.ops import InputError
from ckprof.ops.signature import DIRECTIONS
from ckprof.profiler.shapes.entries import Replaced, Shape
from ckprof.profiler.shapes.fields import per_group, whole_number, whole_numbers
from ckprof.profiler.shapes.variety import Lack, varied

_PART = re.compile(
    r"""torch\.backends\.cudnn\.allow_tf32\s*=\s*(?P<tf32>True|False)
      | \bdata\s*=\s*torch\.randn\(\[(?P<data>[^\]]{0,200})\],
        \s*dtype=torch\.(?P<dtype>\w+)\b[^()]{0,200}\)(?P<last>\.to\(memory_format=torch\.channels_last)?
      | \bnet\s*=\s*torch\.nn\.Conv(?P<rank>[123])d\((?P<layer>[^()]{0,400}\))?""",
    re.VERBOSE,
)
_LAYER = re.compile(
    r"(?P<C>\d+),(?P<K>\d+),kernel_size=\[(?P<filter>.*?)\],padding=\[(?P<left_pad>.*?)\]"
    r",stride=\[(?P<stride>.*?)\],dilation=\[(?P<dilation>.*?)\],groups=(?P<G>\d+)\)"
)
# torch has no word here for bf16, the only other type that it gives to cuDNN.
_DTYPES = {"float": "fp32", "half": "fp16", "unsupported": "bf16", "bfloat16": "bf16"}
_DTYPES |= {"float32": "fp32", "float16": "fp16"}


class Snippets:
    """The lines of a snippet may have any text before them, such as a rank or a time."""

    def __init__(self, replaced: Replaced) -> None:
        self._replaced = replaced
        self._tf32 = False
        self._data: re.Match[str] | None = None

    def shapes(self, line: str) -> Iterator[Shape]:
        for part in _PART.finditer(line):
            if part["tf32"]:
                self._tf32 = part["tf32"] == "True"
            elif part["dtype"]:
                self._data = part
            elif self._data:
                yield self._shape(self._data, part)
                self._data = None

    def _shape(self, data: re.Match[str], net: re.Match[str]) -> Shape:
        layer = _LAYER.fullmatch("".join((net["layer"] or "").split()))
        if not layer:
            raise InputError(
                "expected the layer on one line, as torch prints it: Conv2d(C, K, kernel_size=[..],"
                " padding=[..], stride=[..], dilation=[..], groups=G)"
            )
        rank, dims = int(net["rank"]), whole_numbers("a size of data", data["data"])
        G, C, K = (whole_number(name, layer[name]) for name in "GCK")
        if len(dims) != rank + 2 or dims[1] != C:
            raise InputError(f"data of {dims} does not fit a Conv{rank}d of {C} input channels")
        sizes: dict[str, Any] = {"G": G, "N": dims[0], "input": dims[2:]}
        sizes |= {"C": per_group("in_channels", C, G), "K": per_group("out_channels", K, G)}
        # torch 1.7 printed three numbers whatever the rank.
        for name in ("filter", "left_pad", "stride", "dilation"):
            sizes[name] = whole_numbers(name, layer[name])[:rank]
        dtype = _DTYPES.get(data["dtype"], Lack(data["dtype"]))
        dtypes = ["tf32" if dtype == "fp32" and self._tf32 else dtype]
        layouts = ["NHWC" if data["last"] else "NCHW"]
        return varied(sizes, DIRECTIONS, dtypes, layouts, self._replaced)
