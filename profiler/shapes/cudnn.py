"""The convolutions that cuDNN's API log shows being executed.

A record starts with `I! CuDNN (v...) function NAME() called:`. Its arguments follow on lines that
start with `i!`, as `name: type=...; val=...;`, and its process and thread come last.
"""

import functools
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from ckprof.ops import InputError, Problem
from ckprof.ops.dtypes import DTYPES
from ckprof.ops.errors import located
from ckprof.profiler.shapes import limits
from ckprof.profiler.shapes.entries import OTHER_TEXT, Entry, Reading, Replaced, Shape
from ckprof.profiler.shapes.fields import per_group, whole_numbers
from ckprof.profiler.shapes.statements import Statement
from ckprof.profiler.shapes.tensors import is_channels_last
from ckprof.profiler.shapes.variety import Lack, varied

HEADING = "I! CuDNN (v"
_EXECUTION = re.compile(
    r"function cudnn(?:BackendExecute"
    r"|Convolution(?:Forward|BiasActivationForward|BackwardData|BackwardFilter))\("
)
_ARGUMENT = re.compile(r"i! +(\w+): type=(\w+)(?:; val=(\[.*\]|[^\s;]*))?")
_THREAD = re.compile(r"Process=\d+; Thread=\d+")
# The arguments that say how a convolution is computed, and not which one it is.
_OF_PLAN = re.compile(r"engine_id|algo|mathType|CUDNN_(?:KNOB|NUMERICAL|BEHAVIOR)\w*")
_OF_GRAPH = re.compile(
    r"operation|(?:d?[xwy]|conv|activation)Desc|(?:dataT|t)ype|\w+A|format|isVirtual|alignment\w*"
)
_ELEMENTS = {"FLOAT": "fp32", "HALF": "fp16", "BFLOAT16": "bf16", "INT8": "int8"}
_ELEMENTS |= {"FP8_E4M3": "fp8", "FP8_E5M2": "bf8"}
# Of several types that store the same, the first.
_DTYPES = {(t.x.name, t.w.name, t.y.name): name for name, t in reversed(DTYPES.items())}
# torch and XLA run each candidate twice, and may try one twice over.
_LONGEST_TRIAL = 4
_TRIALS = "of cuDNN's algorithm search"

# Names with their values. A descriptor's value is its type.
Arguments = tuple[tuple[str, str], ...]


@dataclass
class _Run:
    """Executions of one graph with one plan, and no other between them on their thread."""

    line: int
    graph: Arguments
    plan: Arguments
    shapes: tuple[Shape, ...]
    calls: int = 0
    lines: int = 0


def entries_in(lines: Iterable[Statement], source: str, reading: Reading) -> Iterator[Entry]:
    """A short run that gives way to another plan for the same graph was a trial, not a call."""
    shapes_of = functools.lru_cache(limits.REMEMBERED)(_shapes)
    runs: dict[str, _Run] = {}

    def entries(run: _Run) -> Iterator[Entry]:
        return (Entry(source, run.line, shape, repeats=run.calls) for shape in run.shapes)

    for line, record in _executions(lines, source, reading):
        graph, plan = _arguments(record)
        with located(f"{source}:{line}"):
            shapes = shapes_of(graph, plan, reading.replaced)
        if not shapes:
            reading.remarks.skipped[OTHER_TEXT] += len(record)
            continue
        thread = found[0] if (found := _THREAD.search(record[-1])) else ""
        run = runs.get(thread)
        if not run or (run.graph, run.plan) != (graph, plan):
            if run and run.graph == graph and run.calls <= _LONGEST_TRIAL:
                reading.remarks.skipped[_TRIALS] += run.lines
            elif run:
                yield from entries(run)
            run = runs[thread] = _Run(line, graph, plan, shapes)
        run.calls += 1
        run.lines += len(record)
    for run in sorted(runs.values(), key=lambda run: run.line):
        yield from entries(run)


def _executions(
    lines: Iterable[Statement], source: str, reading: Reading
) -> Iterator[tuple[int, list[str]]]:
    """The lines of each record of an execution, with the number of its first."""
    first, kept, others = 0, list[str](), 0
    for number, line, _ in lines:
        if HEADING in line:
            if kept:
                yield first, kept
            first, kept = number, [line] if _EXECUTION.search(line) else []
        elif kept and "i! " in line:
            kept.append(line)
            if len(kept) > limits.RECORD_LINES:
                limit = f"the limit of {limits.RECORD_LINES:,} lines"
                raise InputError(f"{source}:{first}: the record passes {limit}")
            if "i! Process=" in line:
                yield first, kept
                kept = []
                continue
        others += not kept
    reading.remarks.skipped[OTHER_TEXT] += others
    if kept:
        reading.remarks.ignored[f"the record at line {first}, which is cut short"] = None


def _arguments(lines: list[str]) -> tuple[Arguments, Arguments]:
    """Those of the graph, and those of the plan."""
    graph: list[tuple[str, str]] = []
    plan: list[tuple[str, str]] = []
    for name, value, of_plan in filter(None, map(_argument, lines)):
        (plan if of_plan else graph).append((name, value))
    return tuple(graph), tuple(plan)


@functools.lru_cache(4096)
def _argument(line: str) -> tuple[str, str, bool] | None:
    found = _ARGUMENT.search(line[:2000])
    if not found:
        return None
    name, of_plan = found[1], bool(_OF_PLAN.fullmatch(found[1]))
    return (name, found[3] or found[2], of_plan) if of_plan or _OF_GRAPH.fullmatch(name) else None


def _shapes(graph: Arguments, plan: Arguments, replaced: Replaced) -> tuple[Shape, ...]:
    """The backend API has a graph of operations. The older one has the arguments of one."""
    operations: dict[int, dict[str, dict[str, str]]] = {}
    kinds, fields = ["CONVOLUTION"], dict[str, str]()
    for name, value in graph:
        if name == "operation":
            kinds.append(value)
            fields = {}
        elif name.endswith("Desc"):
            fields = operations.setdefault(len(kinds) - 1, {})[name.removesuffix("Desc")] = {}
        else:
            fields.setdefault(name, value)
    convolutions = [parts for at, parts in operations.items() if "CONVOLUTION" in kinds[at]]
    fused = len(kinds) - 1 > len(convolutions) or any("activation" in c for c in convolutions)
    ignored = ("the operations that cuDNN fused with a convolution",) * fused
    how = dict(plan)
    if "mathType" in how:
        tf32 = how["mathType"] != "CUDNN_FMA_MATH"
    else:
        tf32 = how.get("CUDNN_NUMERICAL_NOTE_TENSOR_CORE") == "true"
    try:
        return tuple(_shape(c, tf32, replaced)._replace(ignored=ignored) for c in convolutions)
    except KeyError as missing:
        raise InputError(f"this convolution's record has no {missing.args[0]}") from None


def _shape(parts: dict[str, dict[str, str]], tf32: bool, replaced: Replaced) -> Shape:
    direction = "bwd_data" if "dx" in parts else "bwd_weight" if "dw" in parts else "fwd"
    tensors = [parts.get(f"d{name}") or parts[name] for name in "xwy"]
    x, w, y = (_numbers(tensor["dimA"]) for tensor in tensors)
    conv = parts["conv"]
    stride = _numbers(conv["strideA"])
    if not len(x) == len(w) == len(y) == len(stride) + 2 or min(w) < 1:
        raise InputError(f"tensors of {x}, {w} and {y} do not fit a {len(stride)}D convolution")
    groups = per_group("the number of x's channels", x[1], w[1])
    sizes: dict[str, Any] = {"G": groups, "N": x[0], "C": w[1], "K": per_group("K", w[0], groups)}
    sizes |= {"input": x[2:], "filter": w[2:], "stride": stride}
    sizes["dilation"] = _numbers(conv["dilationA"])
    for side, name in (("left_pad", "lowerPadA"), ("right_pad", "upperPadA")):
        sizes[side] = _numbers(conv.get("padA") or conv[name])
    if list(output := Problem(**sizes).output) != y[2:]:
        raise InputError(f"y has the sizes {y[2:]}, but the convolution gives {list(output)}")
    last = any(map(_is_channels_last, tensors))
    return varied(
        sizes, [direction], [_dtype(tensors, tf32)], ["NHWC" if last else "NCHW"], replaced
    )


def _is_channels_last(tensor: dict[str, str]) -> bool:
    if "format" in tensor:
        return tensor["format"] == "CUDNN_TENSOR_NHWC"
    sizes, strides = _numbers(tensor["dimA"]), _numbers(tensor["strideA"])
    if len(sizes) != len(strides):
        raise InputError(f"a tensor of {sizes} has the strides {strides}")
    return strides[1] < strides[2] if len(sizes) == 3 else is_channels_last(sizes, strides)


def _dtype(tensors: list[dict[str, str]], tf32: bool) -> str | Lack:
    """A virtual tensor is passed on in registers, and says nothing of what is stored."""
    names = [(t.get("type") or t["dataType"]).removeprefix("CUDNN_DATA_") for t in tensors]
    stored = [name for name, t in zip(names, tensors, strict=True) if t.get("isVirtual") != "true"]
    if len(set(stored)) == 1:
        names = stored[:1] * 3
    x, w, y = (_ELEMENTS.get(name, name) for name in names)
    dtype = _DTYPES.get((x, w, y), Lack("/".join(dict.fromkeys(names))))
    return "tf32" if dtype == "fp32" and tf32 else dtype


def _numbers(text: str) -> list[int]:
    return whole_numbers("a size", text.strip("[]"))
