"""What the backend of `torch.compile` has decided. It never sees a model, only its parameters."""

import itertools
from collections.abc import Iterable
from typing import Any, NamedTuple

from torch import nn
from torch.utils.weak import WeakIdKeyDictionary

from ckprof.ops import Problem
from ckprof.profiler.serving.choice import Choice


class Outcome(NamedTuple):
    """One call in a graph. The `vendor_us` of its choice's entry is Inductor's time."""

    layer: str
    direction: str
    problem: Problem | None
    choice: Choice
    host_us: float | None


# For each parameter, the outcomes of each graph that reads it, by the graphs' numbers.
_graphs = WeakIdKeyDictionary()
_numbers = itertools.count()


def outcomes_for(inputs: Iterable[Any]) -> list[Outcome]:
    """The list to fill for a graph with these inputs."""
    number, outcomes = next(_numbers), list[Outcome]()
    for value in inputs:
        if isinstance(value, nn.Parameter):
            _graphs.setdefault(value, {})[number] = outcomes
    return outcomes


def outcomes_of(model: nn.Module) -> list[Outcome] | None:
    """In the order in which its graphs were compiled. None if there is no such graph."""
    graphs = dict(item for each in model.parameters() for item in _graphs.get(each, {}).items())
    return [outcome for number in sorted(graphs) for outcome in graphs[number]] if graphs else None
