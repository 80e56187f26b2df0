"""The rounds of a search beyond the listed instances: propose, compile in parallel, and admit."""

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import replace
from math import ceil

from ckprof.profiler.core.offers import Candidates, Offer, Report
from ckprof.profiler.core.row import Result
from ckprof.profiler.core.settings import DEFAULT_TIMEOUT_S, Settings
from ckprof.profiler.measure.outcomes import Failure
from ckprof.profiler.run.search import Entrant, ranking
from ckprof.profiler.workers.compiler import Compiler
from ckprof.profiler.workers.requests import Propose
from ckprof.profiler.workers.worker import Worker

# Not the number of cores, so that the search is the same on every machine.
_LARGEST_ROUND = 16
_FEWEST_ROUNDS = 3
# The errors for which Triton's own autotuner passes over a configuration.
_UNFIT = ("OutOfResources", "CompileTimeAssertionFailure", "PTXASError")


class Tuning:
    """`candidates` grows with each round."""

    def __init__(
        self, candidates: Candidates, settings: Settings, worker: Worker, compiler: Compiler | None
    ) -> None:
        self.candidates = candidates
        self._worker, self._compiler = worker, compiler
        searches = settings.search == "tune" or any(offer.space for offer in candidates.offers)
        self._left = settings.budget if searches else 0
        self._round = min(_LARGEST_ROUND, ceil(self._left / _FEWEST_ROUNDS))
        self._uncompiled: dict[str, Failure] = {}
        self._warnings: list[str] = []

    def more(self, entrants: Sequence[Entrant]) -> list[Entrant]:
        """The next round, or none if the budget or the neighbours are used up."""
        times_us = {entrant.name: entrant.samples.median_us for entrant in ranking(entrants)}
        if not (self._left and times_us):
            return []
        request = Propose(self.candidates, times_us, min(self._round, self._left))
        try:
            fresh = self._worker.ask(request, DEFAULT_TIMEOUT_S)
        except Failure as failure:
            name = self.candidates.problem.name
            self._warnings.append(f"the search on {name} ended early: {failure}")
            return []
        if not fresh.offers:
            return []
        self._left -= len(fresh.offers)
        if self._compiler and fresh.built:
            self._uncompiled |= self._compiler.failures(fresh)
        self.candidates = self.candidates.joined(fresh)
        # The first of them then loads all the candidates, and meets the failure if it lasts.
        with contextlib.suppress(Failure):
            self._worker.extend(self.candidates)
        return [
            Entrant(offer.key, offer.family, failure=self._uncompiled.get(offer.key), tuned=True)
            for offer in fresh.offers
        ]

    def report(
        self,
        listed: Sequence[Offer],
        entrants: Sequence[Entrant],
        rows_of: Callable[[list[Offer]], list[Result]],
    ) -> Report:
        """Nobody asked for an optional instance by itself, so if it cannot be built it declines.

        The `listed` offers' rows come last, which lets `--resume` see that a file was cut short.
        """
        unfit = {
            entrant.name: entrant.failure.reason
            for entrant in entrants
            if entrant.failure
            and (entrant.name in self._uncompiled or entrant.failure.reason.startswith(_UNFIT))
        }
        offers = [*listed, *self.candidates.offers[len(listed) :]]
        kept = [
            replace(o, why_not=unfit[o.key], unbuildable=True)
            if o.optional and o.key in unfit
            else o
            for o in offers
        ]
        # If nothing else ran, their failures are the problem's rows.
        offers = offers if all(offer.why_not for offer in kept) else kept
        ran = [o for o in (*offers[len(listed) :], *offers[: len(listed)]) if not o.why_not]
        return Report(self.candidates.problem, offers, rows_of(ran), tuple(self._warnings))
