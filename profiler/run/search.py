"""Find a problem's fastest instance: a first look at each, then a final among the closest.

The least of many short looks is biased low, so the finalists and the vendor library are timed
afresh, in turns, and only those samples are reported.
"""

import math
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Protocol

from ckprof.profiler.measure.outcomes import VENDOR, Failure, FirstLook, Samples
from ckprof.profiler.workers.requests import (
    Answer,
    Confirm,
    InstanceRequest,
    TakeFirstLook,
    TakeSamples,
)

_CLOSE = 1.10
_MOST_FINALISTS = 5
_STEADY_PCT = 0.25
_FEWEST_SAMPLES, _STEADY_SAMPLES, _MOST_SAMPLES = 5, 25, 100
_BUDGET_S = 0.25
# On an H200, turns of 10 samples read about 0.5 us more than turns of 5 and than the first looks.
_BATCH, _BATCH_US = 5, 20_000


class Ask(Protocol):
    def __call__(self, request: InstanceRequest[Answer]) -> Answer: ...


@dataclass
class Entrant:
    """An instance in the search. `samples` are its first look's until it enters the `final`."""

    name: str
    family: str
    look: FirstLook = field(default_factory=lambda: FirstLook(Samples()))
    samples: Samples = field(default_factory=Samples)
    final: bool = False
    failure: Failure | None = None
    tuned: bool = False

    @property
    def timed(self) -> bool:
        return not self.failure and bool(self.samples.times_us)


def ranking(entrants: Sequence[Entrant]) -> list[Entrant]:
    """Those that compete, fastest first. The vendor library does not."""
    timed = (entrant for entrant in entrants if entrant.timed and entrant.name != VENDOR)
    return sorted(timed, key=lambda entrant: entrant.samples.median_us)


def search(
    entrants: list[Entrant],
    ask: Ask,
    full: bool,
    clock: Callable[[], float] = time.monotonic,
    more: Callable[[Sequence[Entrant]], list[Entrant]] = lambda _: [],
) -> None:
    """Fill in the entrants, and add `more` until it has none. With `full`, all reach the final."""
    _look(entrants, ask)
    while fresh := more(entrants):
        _look(fresh, ask)
        entrants += fresh
    vendor = [entrant for entrant in entrants if entrant.name == VENDOR]
    finalists = ranking(entrants) if full else _closest(ranking(entrants))
    while finalists:
        _final([e for e in (*finalists, *vendor) if e.timed], ask, clock)
        # If the finalists slowed or failed, the leader has had only a first look: time it in full.
        ranked = ranking(entrants)
        finalists = [] if not ranked or ranked[0].final else _closest(ranked)


def _look(entrants: Iterable[Entrant], ask: Ask) -> None:
    for entrant in (entrant for entrant in entrants if not entrant.failure):
        try:
            entrant.look = ask(TakeFirstLook(entrant.name))
            entrant.samples = entrant.look.samples
        except Failure as failure:
            entrant.failure = failure


def _closest(ranked: list[Entrant]) -> list[Entrant]:
    """Those near the leader, and the best of another family, which the margin is measured from.

    Tuned instances displace none of the others, so one wins only by beating those afresh.
    """
    chosen = _near_leader(ranked) + _near_leader([e for e in ranked if not e.tuned])
    return [entrant for entrant in ranked if entrant in chosen]


def _near_leader(ranked: list[Entrant]) -> list[Entrant]:
    if not ranked:
        return []
    limit = _CLOSE * ranked[0].samples.median_us
    close = [e for e in ranked[:_MOST_FINALISTS] if e.samples.median_us <= limit]
    rival = next((e for e in ranked if e.family != ranked[0].family), ranked[0])
    return [*close, rival]


def _final(finalists: list[Entrant], ask: Ask, clock: Callable[[], float]) -> None:
    batches = {e.name: max(1, min(_BATCH, int(_BATCH_US / e.samples.median_us))) for e in finalists}
    while finalists:
        for entrant in finalists:
            entrant.samples, entrant.final = Samples(), True
        deadline = math.inf
        try:
            while not all(_enough(e.samples, clock() > deadline) for e in finalists):
                for entrant in finalists:
                    entrant.samples += ask(TakeSamples(entrant.name, batches[entrant.name]))
                # The first round also binds and verifies each launch, which is not sampling.
                deadline = min(deadline, clock() + _BUDGET_S * len(finalists))
            for entrant in finalists:
                ask(Confirm(entrant.name))
            return
        except Failure as failure:
            # A crash loses the other finalists' launches before they are confirmed, so start again.
            entrant.failure = failure
            finalists.remove(entrant)


def _enough(samples: Samples, late: bool) -> bool:
    count = len(samples.times_us)
    steady = count >= _STEADY_SAMPLES and samples.noise_pct <= _STEADY_PCT
    return steady or count >= (_FEWEST_SAMPLES if late else _MOST_SAMPLES)
