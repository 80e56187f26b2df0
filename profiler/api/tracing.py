"""`trace`: run a model, without data if it can be, and note each convolution that it asks for."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from ckprof.ops import InputError, Problem
from ckprof.profiler.tracing.convolutions import Notes
from ckprof.profiler.tracing.dataless import Dataless
from ckprof.profiler.tracing.undo import undone


def trace(
    model: Callable[..., Any], /, *inputs: Any, keep_bias: bool = False, **keywords: Any
) -> list[Problem]:
    """The distinct convolutions of `model(*inputs, **keywords)`, in order and with their counts.

    If it calls `backward()`, their gradients are among them. A transposed convolution is the
    `bwd_data` problem whose x is the layer's output. With `keep_bias`, any other layer that has a
    bias fuses it.

    No maths runs, so the model and the inputs may be on the `meta` device. A model that needs its
    tensors' values is really run. Either way, what it changed is put back.
    """
    if not callable(model):
        raise InputError(f"trace takes a module or a function, not {type(model).__name__}")
    notes = Notes(model, keep_bias)
    dataless = Dataless(notes)
    try:
        observe(model, inputs, keywords, notes, dataless)
    except InputError:
        raise
    except Exception:
        # Code fails in many ways for want of values. A real run tells those from its own errors.
        if dataless.on_meta and not dataless.need:
            raise
    else:
        # The model may have caught the error, and taken a path that it otherwise would not.
        if not dataless.need:
            return notes.problems()
    if dataless.on_meta:
        raise InputError(
            f"{dataless.need}, and the meta device has none; put the model and its inputs on a"
            " real device, or trace the parts of the model that need no values"
        )
    notes = Notes(model, keep_bias)
    observe(model, inputs, keywords, notes, None)
    return notes.problems()


def observe(
    model: Callable[..., Any],
    inputs: Sequence[Any],
    keywords: Mapping[str, Any],
    notes: Notes,
    dataless: Dataless | None,
) -> None:
    """Run the model for `notes`, and put back what it changed."""
    stand_ins: dict[int, Tensor] = {}

    def stand_in(tensor: Tensor) -> Tensor:
        """An operation in place rewrites a tensor's autograd history, which cannot be put back."""
        if tensor.requires_grad and tensor.is_leaf:
            return tensor
        if id(tensor) not in stand_ins:
            stand_ins[id(tensor)] = tensor.clone() if tensor.requires_grad else tensor.detach()
            vars(stand_ins[id(tensor)]).update(vars(tensor))
        return stand_ins[id(tensor)]

    with (
        torch.compiler.set_stance("force_eager"),
        # Autograd has a thread for each GPU, and neither fake tensors nor the notes have a lock.
        torch.autograd.set_multithreading_enabled(False),
        undone(model, (inputs, keywords), computes=dataless is None) as watching,
        dataless.running() if dataless else nullcontext(),
        notes.taking(),
        watching(),
    ):
        inputs, keywords = tree_map_only(Tensor, stand_in, (inputs, keywords))
        model(*inputs, **keywords)
