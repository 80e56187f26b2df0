"""A winner is for one size, so a graph with dynamic sizes gets a static twin for sizes that recur.

Dynamo sees none of this: it keeps one graph, and its guards hold for the twins too.
"""

import copy
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch._guards import CompileContext, TracingContext, tracing
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import ShapeEnv, has_free_symbols

from ckprof.profiler.serving.choice import FallbackWarning

Compiled = Callable[..., Any]


class Specialiser:
    """Make it before `traced` is compiled, which changes it. It makes at most `most` twins."""

    def __init__(
        self, traced: fx.GraphModule, compiler: Callable[..., Compiled], most: int
    ) -> None:
        values = [node.meta.get("example_value") for node in _inputs(traced)]
        self._dynamic = [
            index
            for index, value in enumerate(values)
            if isinstance(value, Tensor | torch.SymInt) and has_free_symbols(value)
        ]
        self._traced = _copy(traced) if self._dynamic else traced
        self._compiler, self._most = compiler, most
        self._twins: dict[tuple[Any, ...], Compiled] = {}
        self._last: tuple[Any, ...] | None = None
        # A function's first sizes are profiled at once, as they would be in a static graph.
        identity = CompileContext.current_compile_id()
        self._first = bool(identity and not identity.frame_compile_id)

    def around(self, general: Compiled) -> Compiled:
        def call(*inputs: Any) -> Any:
            sizes = tuple(_sizes(inputs[index]) for index in self._dynamic)
            try:
                compiled = self._twins.get(sizes)
            except TypeError:
                # The sizes are symbols: DDP runs each of its parts on fake tensors first.
                return general(*inputs)
            if not compiled and (self._first or sizes == self._last) and self._may_compile():
                compiled = self._twins[sizes] = self._twin(inputs) or general
            self._last, self._first = sizes, False
            return (compiled or general)(*inputs)

        return call if self._dynamic else general

    def _may_compile(self) -> bool:
        captures = torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()
        return len(self._twins) < self._most and not captures

    def _twin(self, inputs: Sequence[Any]) -> Compiled | None:
        mode = FakeTensorMode(shape_env=ShapeEnv(), static_shapes=True, allow_non_fake_inputs=True)
        try:
            with torch._dynamo.convert_frame.compile_lock, tracing(TracingContext(mode)):
                return self._compiler(_copy(self._traced), inputs, ignore_shape_env=True)
        except Exception as error:
            self._most = 0
            cause = f"{type(error).__name__}: {error}".partition("\n")[0]
            text = f"no static graph could be compiled ({cause}); torch runs the dynamic sizes"
            warnings.warn(text, FallbackWarning, stacklevel=2)
            return None


def _sizes(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.shape, value.stride(), value.storage_offset()
    return value


def _inputs(module: fx.GraphModule) -> list[fx.Node]:
    return module.graph.find_nodes(op="placeholder")


def _copy(module: fx.GraphModule) -> fx.GraphModule:
    """With what tells CUDA graphs that a parameter keeps its address, and need not be copied."""
    twin = fx.GraphModule(module, copy.deepcopy(module.graph))
    twin.meta = dict(module.meta)
    for node in twin.graph.nodes:
        # These are symbols of the dynamic graph, and would clash with the twin's own.
        node.meta.pop("unbacked_bindings", None)
    for name, part in module.named_children():
        if isinstance(part, fx.GraphModule):
            setattr(twin, name, _copy(part))
    pairs: list[Any] = [(module, twin, "_param_name_to_source")]
    pairs += [
        (*pair, "_dynamo_source") for pair in zip(_inputs(module), _inputs(twin), strict=True)
    ]
    for old, new, name in pairs:
        if hasattr(old, name):
            setattr(new, name, getattr(old, name))
    return twin
