"""`torch.compile(model, backend="ckprof")`.

Inductor traces the model to ATen graphs as usual. Each is rewritten just before it is lowered, when
it is free of mutation, autocast and tensor subclasses, and when gradients are operators too.
"""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx
from torch._inductor import compile_fx, config, list_mode_options, list_options
from torch._inductor.graph import GraphLowering

from ckprof.ops import InputError
from ckprof.ops.errors import choose
from ckprof.profiler.api.choosing import Chooser
from ckprof.profiler.compiling.deferring import decompose_deferred, decompositions_for
from ckprof.profiler.compiling.lowering import teach_inductor
from ckprof.profiler.compiling.matching import has_convolutions, jobs_in
from ckprof.profiler.compiling.rewriting import Rewriter
from ckprof.profiler.compiling.specialising import Specialiser
from ckprof.profiler.compiling.weighing import Scales
from ckprof.profiler.serving.compiled import Outcome, outcomes_for

_KEYWORDS = tuple(inspect.signature(Chooser).parameters)
_STATIC_GRAPHS = 4
_LAYOUT_SWITCHES = ("layout_optimization", "force_layout_optimization")
_AUTOGRAD_CACHES = ("enable_autograd_cache", "enable_remote_autograd_cache")

teach_inductor()


def backend(
    graph: fx.GraphModule,
    inputs: Sequence[Any],
    *,
    mode: str | None = None,
    options: dict[str, Any] | None = None,
) -> Callable[..., Any]:
    """`options` are `accelerate`'s keywords, `mode`, `static_graphs`, and any of Inductor's."""
    given = {key.replace("-", "_"): value for key, value in (options or {}).items()}
    chooser = Chooser(**{key: given.pop(key) for key in _KEYWORDS if key in given})
    most = given.pop("static_graphs", _STATIC_GRAPHS)
    if type(most) is not int or most < 0:
        raise InputError(f"static_graphs must be a whole number, 0 or more, not {most!r}")
    # torch.compile refuses a mode and options together.
    mode = given.pop("mode", mode) or "default"
    if unknown := sorted(given.keys() - list_options()):
        own = ", ".join((*_KEYWORDS, "mode", "static_graphs"))
        raise InputError(f"{unknown[0]!r} is not an option of ckprof ({own}) or of Inductor")
    modes = list_mode_options()
    # DDP cuts a graph into parts, whose inputs are fake.
    parallel = torch.nn.parallel.DistributedDataParallel._get_active_ddp_module()
    outcomes = outcomes_for([*inputs, *(parallel.parameters() if parallel else ())])
    compiler = _Compiler(chooser, modes[choose("mode", mode, modes)] | given, outcomes)
    if not most:
        return compiler.compile(graph, inputs)
    specialiser = Specialiser(graph, compiler.compile, most)
    general = compiler.compile(graph, inputs)
    return specialiser.around(general) if compiler.met_dynamic_sizes else general


def _reset() -> None:
    """`torch.compiler.reset` calls this."""
    from torch._inductor.cudagraph_trees import reset_cudagraph_trees

    reset_cudagraph_trees()


backend.reset = _reset  # type: ignore[attr-defined]


class _Compiler:
    """`settings` are Inductor's. It adds to `outcomes` what it decides."""

    def __init__(self, chooser: Chooser, settings: dict[str, Any], outcomes: list[Outcome]) -> None:
        self._chooser, self._settings, self._outcomes = chooser, settings, outcomes
        self.met_dynamic_sizes = False

    def compile(self, graph: fx.GraphModule, inputs: Sequence[Any], **keywords: Any) -> Any:
        def lower(module: fx.GraphModule, examples: Sequence[Any], **facts: Any) -> Any:
            layout = {}
            if has_convolutions(module):
                # Inductor chooses the layout from the convolutions, so ask while it sees them all.
                inference = facts.get("is_inference", False)
                channels_last = GraphLowering.decide_layout_opt(module, is_inference=inference)
                layout = dict.fromkeys(_LAYOUT_SWITCHES, channels_last)
                self._outcomes += self._rewrite(module, examples, channels_last, facts)
            decompose_deferred(module)
            # From here on Inductor's own table applies. Ours could not be a part of a cache's key.
            facts.pop("get_decomp_fn", None)
            with config.patch(layout):
                return compile_fx.compile_fx_inner(module, examples, **facts)

        with config.patch(self._settings):
            decompositions = decompositions_for(graph)
        # AOTAutograd's cache is keyed by the graph before it is rewritten, so it would hand this
        # one to plain Inductor, and miss a change in the store. Inductor's own cache is safe.
        with torch._functorch.config.patch(dict.fromkeys(_AUTOGRAD_CACHES, False)):
            return compile_fx.compile_fx(
                graph,
                inputs,
                inner_compile=lower,
                config_patches=self._settings,
                decompositions=decompositions,
                **keywords,
            )

    def _rewrite(
        self,
        module: fx.GraphModule,
        examples: Sequence[Any],
        channels_last: bool,
        facts: dict[str, Any],
    ) -> list[Outcome]:
        if facts.get("is_backward"):
            # Only the inputs know the layout in which the forward graph saved its tensors.
            compile_fx.view_to_reshape(module)
            with torch.no_grad():
                compile_fx.fake_tensor_prop(module, examples)
        jobs, graphed = jobs_in(module, channels_last), bool(facts.get("cudagraphs"))
        self.met_dynamic_sizes |= any(job.dynamic for job in jobs)
        return Rewriter(module, graphed).rewrite(jobs, Scales(self._chooser, jobs, graphed))
