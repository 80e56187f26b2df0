"""`accelerate`: a model whose convolutions run on their winners."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any, TypeVar, cast

import torch
from torch import nn

from ckprof.ops import Fused, InputError, Problem
from ckprof.profiler.api.choosing import Chooser, File
from ckprof.profiler.api.tracing import observe
from ckprof.profiler.serving.budget import Claim, settle
from ckprof.profiler.serving.calls import Call
from ckprof.profiler.serving.choice import Choice
from ckprof.profiler.serving.ledger import Ledger, ledger_of
from ckprof.profiler.serving.modules import is_plain, is_sealed
from ckprof.profiler.serving.route import Decision
from ckprof.profiler.serving.survey import Survey, Use
from ckprof.profiler.serving.twin import twin_of
from ckprof.profiler.tracing.tensors import tensors_in

Model = TypeVar("Model", bound=nn.Module)
_BIAS = Fused.parse("bias")
_VARIES = Choice("with one channel or pixel, the layout of torch's gradient cannot be foreseen")


def accelerate(
    model: Model,
    /,
    *inputs: Any,
    store: File | None = None,
    profile: bool = True,
    force: bool = False,
    search: str = "quick",
    plugin: File | Iterable[File] = (),
    **keywords: Any,
) -> Model:
    """A module to use in place of `model`, with the same parameters, buffers and hooks.

    A convolution of `model(*inputs, **keywords)` runs on a verified instance where that beats
    torch, and so do its gradients if the model is in training mode. Any other call stays with
    torch. Call this under the autocast and the tf32 switches that the model will run under.

    `store` is the folder of winners, and what it lacks is profiled unless `profile` is False.
    `force` uses the best instance even where torch is faster. `search` and `plugin` are a sweep's.
    """
    if not isinstance(model, nn.Module):
        raise InputError(f"accelerate takes a torch.nn.Module, not {type(model).__name__}")
    if is_sealed(model):
        raise InputError(
            "accelerate takes no scripted or compiled module; give it the plain one, or use"
            ' torch.compile(model, backend="ckprof")'
        )
    if not (inputs or keywords):
        raise InputError("accelerate needs an example of the model's input, for its sizes")
    if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
        raise InputError("accelerate runs the model and loads kernels; call it before the capture")
    chooser = Chooser(store=store, profile=profile, force=force, search=search, plugin=plugin)
    twin = twin_of(model)
    # A run without data would be cheaper, but fake tensors do not always get the real strides.
    survey = Survey(twin)
    trains = model.training or any(t.requires_grad for t in tensors_in(inputs, keywords))
    with torch.set_grad_enabled(trains and not torch.is_inference_mode_enabled()):
        observe(twin, inputs, keywords, survey, None)
    earlier = ledger_of(model) or Ledger()
    earlier.remind(survey)
    earlier.extended(survey, _decide(twin, survey, chooser)).attach(twin)
    return cast(Model, twin)


def _decide(twin: nn.Module, survey: Survey, chooser: Chooser) -> dict[str, dict[Call, Decision]]:
    decided: dict[str, dict[Call, Decision]] = {name: {} for name in survey.layers}
    uses = [(name, *use) for name, layer in survey.layers.items() for use in layer.uses.items()]
    for device in dict.fromkeys(call.device for _, call, _ in uses):
        here = [(name, call, use) for name, call, use in uses if call.device == device]
        choices = _choices([(call, use) for _, call, use in here], device, chooser)
        claims = []
        for (name, call, use), own in zip(here, choices, strict=True):
            decided[name][call] = decision = Decision(call, use.count, own)
            layer = survey.layers[name]
            share = layer.functions / sum(use.count for use in layer.uses.values())
            functions = None if is_plain(twin.get_submodule(name)) else share
            claims.append(Claim(decision, use.autocasts, functions))
        settle(claims, survey.moved_bytes, device)
        if chooser.force:
            for claim in claims:
                claim.decision.eager = (True, True)
    return decided


def _choices(
    uses: list[tuple[Call, Use]], device: torch.device, chooser: Chooser
) -> list[list[Choice | None]]:
    """A bias is fused. A plugin, or a sweep that left it out, may still win with it added after."""
    wanted: list[list[Problem | Choice | None]] = []
    for call, use in uses:
        output, *gradients = call.problems
        if call.bias and not call.transposed:
            output = replace(output, fused=_BIAS)
        wanted.append([output])
        for problem, needed, varies in zip(
            gradients, use.gradients, call.unforeseeable[1:], strict=True
        ):
            wanted[-1].append(None if not needed else _VARIES if varies else problem)
    problems = [each for own in wanted for each in own if isinstance(each, Problem)]
    unfused = {p: replace(p, fused=None) for p in problems if p.fused}
    chosen = chooser.choose([*problems, *(unfused.values() if chooser.plugins else ())], device)
    spare = chooser.choose(unfused.values(), device, profile=False)
    for fused, plain in unfused.items():
        chosen[fused] = max(chosen[fused], spare[plain], key=_merit)
    return [[chosen[each] if isinstance(each, Problem) else each for each in own] for own in wanted]


def _merit(choice: Choice) -> tuple[bool, float, bool]:
    gain_us = choice.entry.gain_us if choice.entry and choice.chosen else 0.0
    return choice.chosen, gain_us, bool(choice.entry)
