"""`decisions`: what runs each convolution of an accelerated model, and why."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from torch import nn

from ckprof.ops import InputError, Problem
from ckprof.profiler.serving.choice import wants_determinism
from ckprof.profiler.serving.compiled import Outcome, outcomes_of
from ckprof.profiler.serving.ledger import Ledger, ledger_of
from ckprof.profiler.serving.modules import is_sealed
from ckprof.profiler.serving.route import Decision

if TYPE_CHECKING:
    import pandas

_COLUMNS = (
    *("layer", "direction", "instance", "reason", "time_us", "vendor_us", "host_us", "gain_us"),
    *("count", "in_graph", "shape", "dtype", "layout", "fused"),
)


def decisions(model: nn.Module) -> "pandas.DataFrame":
    """What runs each layer of an accelerated model in each direction, and why.

    `model` may be wrapped, as by DistributedDataParallel. docs/models.md has the columns.
    """
    import pandas

    parts = model.modules() if isinstance(model, nn.Module) else ()
    ledger = next(filter(None, map(ledger_of, parts)), None)
    # Under torch.compile an accelerated layer is torch's, unless the backend takes it.
    compiled = isinstance(model, nn.Module) and (not ledger or is_sealed(model))
    ledger, outcomes = (None, outcomes_of(model)) if compiled else (ledger, None)
    if ledger is None and outcomes is None:
        raise InputError(
            "decisions takes the module that accelerate returned, or one that has run under"
            ' torch.compile(backend="ckprof")'
        )
    ledger, rows = ledger or Ledger(), [_compiled_row(outcome) for outcome in outcomes or ()]
    for site in ledger.sites.values():
        rows += [row for decision in site.decisions.values() for row in _rows(decision)]
        for reason, call in site.unforeseen.items():
            layer = next(iter(site.decisions)).problem.name
            rows.append(_row(layer, f"unforeseen: {reason}", None, call.problem if call else None))
    for name, refusals in ledger.refusals.items():
        rows += [_row(name or type(model).__name__, *refusal, None) for refusal in refusals.items()]
    numbers = dict.fromkeys(("time_us", "vendor_us", "host_us", "gain_us"), float)
    return pandas.DataFrame(rows, columns=list(_COLUMNS)).astype(numbers | {"count": "Int64"})


def _rows(decision: Decision) -> Iterator[dict[str, Any]]:
    eager, host_us = decision.eager[decision.trains], decision.host_us[decision.trains]
    for problem, choice in zip(decision.call.problems, decision.choices, strict=True):
        if not choice:
            continue
        row = _row(problem.name, choice.reason, decision.count, problem)
        if entry := choice.entry:
            row |= {"time_us": entry.time_us, "vendor_us": entry.vendor_us}
            row |= {"fused": str(entry.problem.fused or "")}
            if choice.chosen and not entry.deterministic and wants_determinism():
                yield row | {"reason": "the winner is not deterministic, and torch is set to be"}
                continue
            if choice.chosen:
                row |= {"host_us": host_us}
                row |= {"in_graph": choice.instance} if decision.call.device.type == "cuda" else {}
            if choice.chosen and eager:
                row |= {"instance": choice.instance, "gain_us": decision.count * entry.gain_us}
            elif choice.chosen:
                row |= {"reason": f"the host's cost of {host_us:.0f} µs a call outweighs the gain"}
        yield row


def _compiled_row(outcome: Outcome) -> dict[str, Any]:
    choice = outcome.choice
    row = _row(outcome.layer, choice.reason, 1, outcome.problem)
    row |= {"direction": outcome.direction, "host_us": outcome.host_us}
    row |= {"instance": choice.instance, "in_graph": choice.instance}
    if entry := choice.entry:
        row |= {"time_us": entry.time_us, "vendor_us": entry.vendor_us}
        if choice.chosen:
            row |= {"fused": str(entry.problem.fused or ""), "gain_us": entry.gain_us}
    return row


def _row(layer: str, reason: str, count: int | None, problem: Problem | None) -> dict[str, Any]:
    """The row of a call that stays with torch."""
    row = dict.fromkeys(("shape", "dtype", "layout", "fused"), "")
    if problem:
        row |= {"shape": problem.shape_text, "dtype": problem.dtype, "layout": problem.layout}
    return row | {
        "layer": layer,
        "direction": problem.direction if problem else "fwd",
        "instance": "torch",
        "in_graph": "torch",
        "reason": reason,
        "gain_us": 0.0,
        "count": count,
    }
