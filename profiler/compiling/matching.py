"""Find a graph's convolutions, and the steps after each that a kernel could take over."""

import operator
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx
from torch._prims_common import is_non_overlapping_and_dense_or_false
from torch.fx.experimental.symbolic_shapes import has_free_symbols
from torch.fx.operator_schemas import normalize_function

from ckprof.ops import Fused, InputError, Problem
from ckprof.profiler.serving.calls import Arguments, Call, call_of

aten = torch.ops.aten
FORWARD, BACKWARD = aten.convolution.default, aten.convolution_backward.default
BATCH_NORM = aten._native_batch_norm_legit_no_training.default
# From an operator's arguments, its step as `--fuse` takes it.
ACTIVATIONS: dict[Any, Callable[..., str | None]] = {
    aten.relu.default: lambda: "relu",
    aten.silu.default: lambda: "silu",
    aten.hardswish.default: lambda: "hardswish",
    aten.sigmoid.default: lambda: "sigmoid",
    aten.tanh.default: lambda: "tanh",
    aten.gelu.default: lambda approximate: "gelu_tanh" if approximate == "tanh" else "gelu",
    aten.leaky_relu.default: lambda negative_slope: f"leaky_relu:alpha={negative_slope}",
    aten.hardtanh.default: lambda min_val, max_val: (
        "relu6" if (min_val, max_val) == (0, 6) else f"clamp:floor={min_val},ceil={max_val}"
    ),
    aten.elu.default: lambda alpha, scale, input_scale: (
        f"elu:alpha={alpha}" if scale == input_scale == 1 else None
    ),
}


class Step(NamedTuple):
    """`text` is as `--fuse` takes it, and `tensors` are its extras, with None for a default."""

    text: str
    result: fx.Node
    tensors: tuple[Any, ...] = ()

    @property
    def name(self) -> str:
        return self.text.partition(":")[0]


@dataclass(frozen=True, eq=False)
class Job:
    """An output or a gradient of the convolution `node`. With no `problem`, it is `refused`.

    `result` is the node with its value, and `steps` follow it; the first may be its own bias.
    """

    node: fx.Node
    layer: str
    direction: str
    result: fx.Node
    operands: tuple[fx.Node, fx.Node]
    problem: Problem | None = None
    steps: tuple[Step, ...] = ()
    refused: str = ""
    dynamic: bool = False

    @property
    def device(self) -> torch.device:
        return value_of(self.result).device

    def result_after(self, steps: int) -> fx.Node:
        return self.steps[steps - 1].result if steps else self.result

    def problems(self) -> list[Problem]:
        """With no step fused, with the first, and so on."""
        if not (plain := self.problem):
            return []
        chains = (_chain(self.steps[: last + 1]) for last in range(len(self.steps)))
        return [plain, *(replace(plain, fused=chain) for chain in chains)]


def value_of(node: fx.Node) -> Tensor:
    return node.meta["val"]


def has_convolutions(module: fx.GraphModule) -> bool:
    return any(node.target in (FORWARD, BACKWARD) for node in module.graph.nodes)


def jobs_in(module: fx.GraphModule, channels_last: bool) -> list[Job]:
    """In the graph's order. With `channels_last`, Inductor would run every 2D convolution so."""
    jobs: list[Job] = []
    taken: set[fx.Node] = set()
    for node in module.graph.nodes:
        if node.target in (FORWARD, BACKWARD):
            jobs += _jobs(node, channels_last, taken)
    return jobs


def _jobs(node: fx.Node, channels_last: bool, taken: set[fx.Node]) -> Iterator[Job]:
    given = arguments_of(node)
    x, w, transposed = given["input"], given["weight"], given["transposed"]
    directions = ("bwd_data", "fwd") if transposed else ("fwd", "bwd_data")
    # By their index in `Call.problems`.
    wanted = {0: (node, (x, w))}
    if node.target is BACKWARD:
        dy = given["grad_output"]
        operands = {0: (dy, w), 1: (x, dy) if transposed else (dy, x)}
        parts: Any = ((user.args[1], user) for user in node.users)
        wanted = {index + 1: (user, operands[index]) for index, user in parts if index in operands}
    layer = _layer(node)
    for index, (result, pair) in wanted.items():
        job = Job(node, layer, (*directions, "bwd_weight")[index], result, pair)
        if not all(map(_is_static, node.all_input_nodes)):
            yield replace(job, refused="its sizes are dynamic", dynamic=True)
            continue
        try:
            problem = replace(_call(given).problems[index], name=layer)
        except InputError as error:
            yield replace(job, refused=str(error))
            continue
        if channels_last and problem.rank == 2:
            problem = replace(problem, layout="NHWC")
        steps = tuple(_steps(node, taken)) if node.target is FORWARD and not transposed else ()
        taken.update(step.result for step in steps)
        yield replace(job, problem=problem, steps=steps)


def arguments_of(node: Any) -> dict[str, Any]:
    """By their names in the operator's schema, defaults included. `self` is called `input`."""
    named: Any = normalize_function(
        node.target, node.args, node.kwargs, normalize_to_only_use_kwargs=True
    )
    return dict(named.kwargs)


def _is_static(node: fx.Node) -> bool:
    return not has_free_symbols(node.meta["val"])


def _call(given: dict[str, Any]) -> Call:
    x, w, bias = fx.map_arg((given["input"], given["weight"], given.get("bias")), value_of)
    sizes = {name: given[name] for name in Arguments._fields[1:]}
    return call_of(x, w, bias, Arguments(w.dim() - 2, **sizes))


def _layer(node: fx.Node) -> str:
    """Its name in the model. Dynamo's is Python, such as L['self']._modules['stem'].conv."""
    stack = node.meta.get("nn_module_stack") or node.meta.get("fwd_nn_module_stack") or {}
    path = next((path for path, _ in reversed(stack.values())), "")
    words = re.findall(r"\w+", re.sub(r"^.*?\['\w+'\]", "", path))
    return ".".join(word for word in words if word not in ("_modules", "_orig_mod")) or node.name


def _steps(node: fx.Node, taken: set[fx.Node]) -> Iterator[Step]:
    """Each is the only user of the one before. Where two chains meet, the first takes the add."""
    if bias := arguments_of(node)["bias"]:
        yield Step("bias", node, (bias,))
    last = node
    for stage in (_batch_norm, _add, _activation):
        (user, *others), value = last.users or [None], value_of(last)
        if others or not user or user in taken or not (step := stage(user, last)):
            continue
        result = value_of(step.result)
        same = _is_static(step.result) and (result.shape, result.dtype) == (
            value.shape,
            value.dtype,
        )
        if same and _can_run(step) and not _mutates_between(last, step.result):
            yield step
            last = step.result


def _batch_norm(node: fx.Node, source: fx.Node) -> Step | None:
    if node.target is not BATCH_NORM or len(node.users) != 1:
        return None
    given, (result,) = arguments_of(node), node.users
    if given["input"] is not source or (result.target, result.args[1]) != (operator.getitem, 0):
        return None
    stats = tuple(given[name] for name in ("running_mean", "running_var", "weight", "bias"))
    values = [value_of(each) for each in stats if each]
    if any(each.shape != value_of(source).shape[1:2] for each in values):
        return None
    wide = any(each.dtype != value_of(source).dtype for each in values)
    return Step(f"bnorm:epsilon={given['eps']}" + ",stats=fp32" * wide, result, stats)


def _add(node: fx.Node, source: fx.Node) -> Step | None:
    if node.target is not aten.add.Tensor or node.kwargs.get("alpha", 1) != 1:
        return None
    other = node.args[node.args[0] is source]
    if not isinstance(other, fx.Node) or other is source:
        return None
    addend, value = value_of(other), value_of(source)
    if not isinstance(addend, Tensor) or not _is_static(other):
        return None
    # A broadcast addend would first have to be written out.
    fits = (addend.shape, addend.dtype, addend.device) == (value.shape, value.dtype, value.device)
    whole = is_non_overlapping_and_dense_or_false(addend)
    return Step("add", node, (other,)) if fits and whole else None


def _activation(node: fx.Node, source: fx.Node) -> Step | None:
    if node.target not in ACTIVATIONS:
        return None
    given = arguments_of(node)
    del given["input"]
    text = ACTIVATIONS[node.target](**given)
    return Step(text, node) if text else None


def _can_run(step: Step) -> bool:
    """A number may be a node of the graph, or out of range."""
    try:
        return bool(Fused.parse(step.text))
    except InputError:
        return False


def _mutates_between(first: fx.Node, last: fx.Node) -> bool:
    """The fused kernel runs in the last step's place, and reads all its operands there."""
    while (first := first.next) is not last:
        if isinstance(first.target, torch._ops.OpOverload) and first.target._schema.is_mutable:
            return True
    return False


def _chain(steps: tuple[Step, ...]) -> Fused:
    """A bias before a batch norm is taken off the mean."""
    parts = [step.text.partition(":") for step in steps]
    parts = parts[1:] if [step.name for step in steps[:2]] == ["bias", "bnorm"] else parts
    names, _, values = zip(*parts, strict=True)
    return Fused.parse(f"{'+'.join(names)}:{','.join(values)}")
