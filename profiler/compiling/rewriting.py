"""Put the winners' operator in the place of convolutions and of the steps that they take over."""

import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import fx
from torch._guards import detect_fake_mode
from torch._inductor.inductor_prims import force_stride_order
from torch._prims_common import is_non_overlapping_and_dense_or_false
from torch.fx.experimental.symbolic_shapes import has_free_symbols

from ckprof.profiler.compiling.matching import BACKWARD, Job, arguments_of, aten, value_of
from ckprof.profiler.compiling.weighing import Scales, Verdict
from ckprof.profiler.serving.compiled import Outcome
from ckprof.profiler.serving.kernel import Form, Kernel
from ckprof.profiler.serving.operator import run, winner_text

_SEE_STRIDES = (aten.as_strided.default, aten.as_strided_scatter.default, aten.resize.default)
# What tells a profile or an error where a node came from.
_ORIGINS = ("stack_trace", "nn_module_stack", "fwd_nn_module_stack", "source_fn_stack", "custom")


class Rewriter:
    def __init__(self, module: fx.GraphModule, graphed: bool) -> None:
        self._graph, self._graphed = module.graph, graphed
        self._output: Any = module.graph.output_node()
        # A forward graph's other results are for AOTAutograd: what it saves comes last.
        self._visible = self._output.meta.get("user_visible_output_idxs", ())
        self._origin: dict[str, Any] = {}

    def rewrite(self, jobs: Sequence[Job], scales: Scales) -> list[Outcome]:
        """Last to first, because a chain's worth depends on what reads its result."""
        places = {node: place for place, node in enumerate(self._graph.nodes)}
        outcomes: dict[Job, Outcome] = {}
        # Each result's node, and its strides in the graph that was traced.
        traced: dict[fx.Node, Any] = {}
        for job in sorted(jobs, key=lambda job: -places[job.result_after(len(job.steps))]):
            choice, steps, host_us = verdict = scales.weigh(job)
            outcomes[job] = Outcome(job.layer, job.direction, job.problem, choice, host_us)
            if choice.kernel:
                strides = value_of(job.result_after(steps)).stride()
                traced[self._replace(job, verdict, choice.kernel)] = strides
        if any(value_of(node).stride() != strides for node, strides in traced.items()):
            self._keep_visible_strides(traced)
        return [outcomes[job] for job in jobs]

    def _replace(self, job: Job, verdict: Verdict, kernel: Kernel) -> fx.Node:
        old, given = job.result_after(verdict.steps), arguments_of(job.node)
        self._origin = {key: job.node.meta[key] for key in _ORIGINS if key in job.node.meta}
        with self._graph.inserting_before(old):
            operands = [*map(self._saved_as, job.operands, (kernel.a, kernel.b))]
            operands += self._extras(job, verdict.steps, kernel.extras)
            entry: Any = verdict.choice.entry
            new = self._call(run, operands, winner_text(entry), self._graphed)
            # Inductor lays the operands out like these as it computes them.
            forms = (kernel.a, kernel.b, *kernel.extras)
            like = [value_of(new).new_empty_strided(form.shape, form.strides) for form in forms]
            new.meta["eager_input_vals"] = ((like, *new.args[1:]), {})
            if given.get("bias") and not verdict.steps:
                shape = [-1, *[1] * kernel.problem.rank]
                bias = self._call(aten.reshape.default, given["bias"], shape)
                new = self._call(aten.add.Tensor, new, bias)
        self._substitute(old, new)
        if job.node.target is BACKWARD:
            self._narrow(job.node, given["grad_output"])
        return new

    def _saved_as(self, operand: fx.Node, form: Form) -> fx.Node:
        """The backward pass gets an operand in the kernel's layout, and need not copy it again."""
        results = list(self._output.args[0])
        first = max(self._visible, default=len(results)) + 1
        if operand not in results[first:]:
            return operand
        laid_out = self._call(force_stride_order, operand, form.strides)
        results[first:] = [laid_out if each is operand else each for each in results[first:]]
        self._output.update_arg(0, tuple(results))
        return laid_out

    def _extras(self, job: Job, steps: int, forms: Sequence[Form]) -> list[fx.Node]:
        named = {step.name: step.tensors for step in job.steps[:steps]}
        if "bnorm" in named:
            size, dtype = forms[0].shape, forms[0].dtype
            stats = [
                self._cast(tensor, dtype)
                if tensor
                else self._call(aten.full.default, size, default, dtype=dtype, device=job.device)
                for tensor, default in zip(named["bnorm"], (0, 1, 1, 0), strict=True)
            ]
            for bias in named.pop("bias", ()):
                stats[0] = self._call(aten.sub.Tensor, stats[0], bias)
            named["bnorm"] = tuple(stats)
        return [tensor for tensors in named.values() for tensor in tensors]

    def _cast(self, node: fx.Node, dtype: torch.dtype) -> fx.Node:
        convert = torch.ops.prims.convert_element_type.default
        return node if value_of(node).dtype == dtype else self._call(convert, node, dtype)

    def _narrow(self, backward: Any, dy: fx.Node) -> None:
        """Leave torch only the gradients that are still its own. The bias's is a plain sum."""
        for user in [user for user in backward.users if user.args[1] == 2]:
            with self._graph.inserting_before(user):
                pixels = [0, *range(2, value_of(dy).dim())]
                self._substitute(user, self._call(aten.sum.dim_IntList, dy, pixels))
        if wanted := {user.args[1] for user in backward.users}:
            backward.update_arg(len(backward.args) - 1, [index in wanted for index in range(3)])

    def _keep_visible_strides(self, traced: dict[fx.Node, Any]) -> None:
        """A new layout spreads through the graph, but must not reach what can tell it."""
        visible = [self._output.args[0][index] for index in self._visible]
        visible += [node.args[0] for node in self._graph.nodes if node.target in _SEE_STRIDES]
        self._origin = {}
        for base in dict.fromkeys(map(_base, visible)):
            value = base.meta.get("val")
            if not isinstance(value, torch.Tensor) or value.dim() < 2 or base.op != "call_function":
                continue
            if not is_non_overlapping_and_dense_or_false(value):
                continue
            with self._graph.inserting_after(base):
                strides = traced.get(base, value.stride())
                if has_free_symbols(strides):
                    continue
                forced = self._call(force_stride_order, base, strides)
            for user in list(base.users):
                if user is self._output or user.target in _SEE_STRIDES or _is_view(user):
                    user.replace_input_with(base, forced)

    def _call(self, target: Any, *args: Any, **kwargs: Any) -> fx.Node:
        node = self._graph.call_function(target, args, kwargs)
        values, named = fx.map_arg((args, kwargs), value_of)
        with detect_fake_mode(values), torch.no_grad():  # type: ignore[union-attr]
            node.meta.update(self._origin, val=target(*values, **named))
        return node

    def _substitute(self, old: fx.Node, new: fx.Node) -> None:
        """What only `old` needed goes with it."""
        old.replace_all_uses_with(new)
        unused = [old]
        while unused:
            inputs = (node := unused.pop()).all_input_nodes
            self._graph.erase_node(node)
            unused += [each for each in inputs if not each.users and not each.is_impure()]


def _is_view(node: fx.Node) -> bool:
    source: Any = node.args[0] if node.target is operator.getitem else node
    return getattr(source.target, "is_view", False)


def _base(node: Any) -> fx.Node:
    while _is_view(node):
        node = node.args[0]
    return node
