"""The convolutions in a trace that torch's profiler wrote with `record_shapes=True`."""

import contextlib
import functools
import json
from collections import Counter
from collections.abc import Iterator
from typing import Any, NamedTuple

from ckprof.ops import InputError
from ckprof.profiler.shapes import limits
from ckprof.profiler.shapes.entries import Entry, Reading, Replaced, Shape
from ckprof.profiler.shapes.tensors import is_channels_last, transposed_sizes
from ckprof.profiler.shapes.variety import Lack, varied

_GEOMETRY = "stride padding dilation transposed output_padding groups"
_BACKWARD = "aten::convolution_backward"
# Each operator's arguments. A TorchScript model starts at `_convolution`.
_ARGUMENTS = {
    "aten::convolution": f"x w bias {_GEOMETRY}",
    "aten::_convolution": f"x w bias {_GEOMETRY}",
    _BACKWARD: f"dy x w bias {_GEOMETRY} mask",
} | {
    f"aten::{library}_convolution_{name}": f"x w {extras} stride padding dilation groups"
    for library in ("cudnn", "miopen")
    for name, extras in (("relu", "bias"), ("add_relu", "z alpha bias"))
}
# Their last argument is `allow_tf32`, which no gradient's event has.
_OF_CUDNN = ("aten::cudnn_convolution", "aten::cudnn_convolution_transpose")
# What torch.compile and quantisation call instead, with arguments of their own.
_UNREAD = ("mkldnn::_convolution", "quantized::conv", "onednn::qconv")
_COLUMNS = ("Input Dims", "Input Strides", "Input type", "Concrete Inputs")
_DTYPES = {"float": "fp32", "c10::Half": "fp16", "c10::BFloat16": "bf16", "signed char": "int8"}
_MALFORMED = (LookupError, TypeError, ValueError, AttributeError, ArithmeticError, RecursionError)


class _Call(NamedTuple):
    """`columns` is the JSON of the event's `_COLUMNS`. `tf32` is None until it is known."""

    operator: str
    columns: str
    tf32: bool | None


class _Span(NamedTuple):
    start: float
    length: float

    def encloses(self, other: "_Span") -> bool:
        """By the middle, because times are rounded."""
        middle = other.start + other.length / 2
        return other.length < self.length and self.start <= middle <= self.start + self.length


def entries_in(events: Iterator[Any], source: str, reading: Reading) -> Iterator[Entry]:
    """An entry's line is the number of its first event."""
    calls = _Calls(reading)
    for number, event in enumerate(events, 1):
        if isinstance(event, dict) and "conv" in str(event.get("name")):
            with _about_event(source, number):
                calls.add(event, number)
    for call, count in (+calls.counts).items():
        with _about_event(source, calls.firsts[call]):
            shape = _shape(calls.settled(call), reading.replaced)
        yield Entry(source, calls.firsts[call], shape, repeats=count)
    if not calls.counts:
        unread = ", ".join(name for name in reading.remarks.ignored if name.startswith(_UNREAD))
        raise InputError(
            f"{source} has no aten::convolution; profile with CPU activity and record_shapes=True,"
            f" outside a CUDA graph{unread and f' ({unread} is not read)'}"
        )


@contextlib.contextmanager
def _about_event(source: str, number: int) -> Iterator[None]:
    try:
        yield
    except _MALFORMED as error:
        cause = error if isinstance(error, InputError) else "it is not as torch writes it"
        raise InputError(f"{source}: event {number:,}: {cause}") from None


class _Calls:
    """One call nests several events. The outermost is counted."""

    def __init__(self, reading: Reading) -> None:
        self.counts: Counter[_Call] = Counter()
        self.firsts: dict[_Call, int] = {}
        self._ignored = reading.remarks.ignored
        # By thread: the last call, with its time and its x and w.
        self._open: dict[tuple[Any, Any], tuple[_Span, _Call, str]] = {}
        # Whether the forward call of this x and w used tf32, and whether cuDNN's last one did.
        self._tf32: dict[str, bool] = {}
        self._last_tf32 = False

    def add(self, event: dict[str, Any], number: int) -> None:
        name = event["name"]
        if event.get("cat") != "cpu_op":
            return
        if name.startswith(_UNREAD):
            self._ignored[name[:60]] = None
        if name not in _ARGUMENTS and name not in _OF_CUDNN:
            return
        thread, arguments = (event.get("pid"), event.get("tid")), event.get("args", {})
        span = _Span(float(event.get("ts", 0)), float(event.get("dur", 0)))
        last = self._open.get(thread)
        if last and (last[0].encloses(span) or span.encloses(last[0])):
            self._open[thread] = max(last[0], span, key=lambda span: span.length), *last[1:]
            if name in _OF_CUDNN:
                self._set_tf32(thread, arguments["Concrete Inputs"][-1] == "True")
        elif name in _ARGUMENTS:
            if not (arguments.get("Input Dims") and arguments.get("Concrete Inputs")):
                raise InputError(
                    f"{name} has no sizes; profile with record_shapes=True, in torch 2.1 or later"
                )
            operands = _operands(name, arguments["Input Dims"])
            if name.endswith("convolution"):
                self._tf32[operands] = False
            tf32 = self._tf32.get(operands)
            call = _Call(name, json.dumps([arguments.get(key) for key in _COLUMNS]), tf32)
            self._open[thread] = span, call, operands
            self.counts[call] += 1
            self.firsts.setdefault(call, number)
            if len(self.counts) > 2 * limits.PROBLEMS:
                raise InputError(
                    f"there are more distinct problems than the limit of {limits.PROBLEMS:,}"
                )

    def settled(self, call: _Call) -> _Call:
        """On a GPU, a trace lists autograd's thread first: a gradient precedes its forward call."""
        if call.tf32 is not None:
            return call
        operands = _operands(call.operator, json.loads(call.columns)[0])
        return call._replace(tf32=self._tf32.get(operands, self._last_tf32))

    def _set_tf32(self, thread: tuple[Any, Any], tf32: bool) -> None:
        span, call, operands = self._open[thread]
        self._tf32[operands] = self._last_tf32 = tf32
        known = call._replace(tf32=tf32)
        self.counts[call] -= 1
        self.counts[known] += 1
        self.firsts.setdefault(known, self.firsts[call])
        self._open[thread] = span, known, operands


def _operands(operator: str, dims: list[Any]) -> str:
    """The sizes of x and w."""
    return str(dims[operator == _BACKWARD :][:2])


def _shape(call: _Call, replaced: Replaced) -> Shape:
    names = _ARGUMENTS[call.operator].split()
    dims, strides, types, texts = (
        dict(zip(names, column or (), strict=False)) for column in json.loads(call.columns)
    )
    value = functools.partial(_value, texts)
    (N, channels, *input), (rows, columns, *filter) = dims["x"], dims["w"]
    if 0 in (*dims["x"], *dims["w"]):
        return Shape((), lacking=("an empty tensor",))

    def each_axis(name: str) -> list[int]:
        """torch lets one number stand for every dimension."""
        return value(name) * (len(input) // len(value(name)))

    groups = value("groups")
    sizes = {"G": groups, "N": N, "C": channels // groups, "input": input, "filter": filter}
    sizes |= {"stride": each_axis("stride"), "dilation": each_axis("dilation")}
    forward, data = "fwd", "bwd_data"
    if value("transposed", False):
        pads = each_axis("padding"), each_axis("output_padding")
        sizes, forward, data = transposed_sizes(sizes | {"K": columns}, *pads), data, forward
    else:
        sizes |= {"K": rows // groups, "left_pad": each_axis("padding")}
    directions = [forward]
    if call.operator == _BACKWARD:
        wanted = zip((data, "bwd_weight"), value("mask"), strict=False)
        if not (directions := [direction for direction, asked in wanted if asked]):
            return Shape((), lacking=("a gradient of the bias alone",))
    elif "z" in names:
        sizes["fused"] = f"scaleadd_scaleadd_relu:alpha2={value('alpha', 1)}"
    elif call.operator.endswith("_relu"):
        sizes["fused"] = "bias_clamp:ceil=inf"
    dtype = _DTYPES.get(types["x"], Lack(types["x"]))
    last = bool(strides) and any(is_channels_last(dims[name], strides[name]) for name in "xw")
    dtypes = ["tf32" if dtype == "fp32" and call.tf32 else dtype]
    shape = varied(sizes, directions, dtypes, ["NHWC" if last else "NCHW"], replaced)
    unknown = not (strides or replaced.layout)
    return shape._replace(ignored=("the layout (the trace has no strides: NCHW)",) * unknown)


def _value(texts: dict[str, str], name: str, default: Any = None) -> Any:
    """A concrete input is Python's text for a number, a truth value or a list of them."""
    if default is not None and not texts.get(name):
        return default
    return json.loads(texts[name].lower().removesuffix("."))
