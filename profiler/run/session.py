"""The profiling loop: a problem and the settings go in, and that problem's rows come out."""

import contextlib
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Self

from ckprof.ops import InputError, Problem
from ckprof.profiler.core.offers import Candidates, Offer, Report
from ckprof.profiler.core.settings import DEFAULT_TIMEOUT_S, Settings
from ckprof.profiler.measure.outcomes import VENDOR, Ceilings, Failure
from ckprof.profiler.run.assemble import Assembler
from ckprof.profiler.run.search import Entrant, search
from ckprof.profiler.run.tuning import Tuning
from ckprof.profiler.workers.compiler import Compiler, start_server
from ckprof.profiler.workers.requests import (
    Answer,
    Dump,
    Expect,
    FindCandidates,
    InstanceRequest,
    MeasureCeilings,
)
from ckprof.profiler.workers.worker import Worker

# Triton's interpreter keeps the other floats as integers, and multiplies those integers.
_INTERPRETED_DTYPES = ("fp32", "tf32", "fp16", "int8")
_CEILINGS_LIMIT_S = 300
# The most problems that the compile server is given at once.
_AHEAD = 128


def check_problems(problems: Sequence[Problem], settings: Settings) -> None:
    if settings.device == "interpreter":
        for problem in problems:
            if problem.dtype not in _INTERPRETED_DTYPES:
                raise InputError(
                    f"Triton's interpreter gets {problem.dtype} wrong; verify it on a GPU, or use"
                    f" --dtype with one of {', '.join(_INTERPRETED_DTYPES)}"
                )


def as_run(settings: Settings) -> Settings:
    """The settings that rows will record: the interpreter never reports a time."""
    return replace(settings, timed=settings.timed and settings.device != "interpreter")


class Session:
    """A worker on one device. The calling process never creates a GPU context.

    `cores` is this session's share of the machine, where others run beside it. One that only
    `describes` the device or lists instances needs no compile server.
    """

    def __init__(
        self, settings: Settings, cores: int | None = None, describes: bool = False
    ) -> None:
        self.settings = as_run(settings)
        self._compiler: Compiler | None = None
        self._measured: Candidates | None = None
        with contextlib.ExitStack() as unwanted:
            # Start the server while the worker starts, and stop it if `auto` finds no GPU.
            server = (
                None if describes or settings.device in ("cpu", "interpreter") else start_server()
            )
            if server:
                unwanted.callback(server.stop)
            self.worker = Worker(self.settings, cores)
            self.environment = self.worker.environment
            if server and self.environment.target.is_gpu:
                unwanted.callback(self.worker.close)
                self._compiler = Compiler(self.settings, self.environment.target, cores, server)
                unwanted.pop_all()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        self.worker.close()
        if self._compiler:
            self._compiler.close()

    def interrupt(self) -> None:
        """From another thread: abandon the problem in progress."""
        self.worker.interrupt()
        if self._compiler:
            self._compiler.interrupt()

    def offers(self, problem: Problem, chosen: bool = True) -> list[Offer]:
        """Without `chosen`, also the instances that `--instance` passed over."""
        candidates = self._candidates(problem, chosen)
        if not (self._compiler and self.environment.untested):
            return candidates.offers
        # Compile only the chosen instances, even to list them all.
        compiled = candidates if chosen else self._candidates(problem)
        return _without_unbuildable(candidates.offers, self._compiler.failures(compiled))

    def _candidates(self, problem: Problem, chosen: bool = True) -> Candidates:
        limit_s = max(self.settings.time_limit_s(problem, self.environment.target), 10)
        return self.worker.ask(FindCandidates(problem, chosen), limit_s)

    def run(self, problems: Sequence[Problem]) -> Iterator[Report]:
        """In order, compiling for the later problems while the earlier ones are measured."""
        begun: deque[Candidates | Report] = deque()
        for number, problem in enumerate(problems):
            begun.append(self._begin(problem))
            if number == 0 and len(problems) > 1 and self._compiler:
                self._expect(_first_runnable(begun))
            if len(begun) >= (_AHEAD if self._compiler else 1):
                yield self._finish(begun.popleft(), begun)
        while begun:
            yield self._finish(begun.popleft(), begun)

    def profile(self, problem: Problem) -> Report:
        """The unit of work. The instances and the vendor library all run on this one device."""
        return self._finish(self._begin(problem))

    def _begin(self, problem: Problem) -> Candidates | Report:
        """Find the candidates and start compiling them. If that fails, the problem's report."""
        try:
            candidates = self._candidates(problem)
        except Failure as failure:
            row = Assembler(problem, self.settings, self.environment).failed(failure)
            return Report(problem, [], [row])
        if self._compiler:
            self._compiler.expect(candidates)
        return candidates

    def _finish(
        self, begun: Candidates | Report, later: Iterable[Candidates | Report] = ()
    ) -> Report:
        if isinstance(begun, Report):
            return begun
        return self.measure(begun, _first_runnable(later))

    def _expect(self, upcoming: Problem | None) -> None:
        if upcoming:
            # Loading that problem will meet the same failure, and report it.
            with contextlib.suppress(Failure):
                self.worker.ask(Expect(upcoming))

    def measure(self, candidates: Candidates, upcoming: Problem | None = None) -> Report:
        """Verify and time those that accept. They need not be of this session's selection.

        The references of the `upcoming` problem are computed meanwhile.
        """
        problem, offers = candidates.problem, candidates.offers
        assembler = Assembler(problem, self.settings, self.environment)
        if self._compiler and self.environment.untested:
            offers = _without_unbuildable(offers, self._compiler.failures(candidates))
        accepted = [offer for offer in offers if not offer.why_not]
        self._measured = candidates
        try:
            if not accepted:
                raise Failure("unsupported", _why_none(problem, offers, self.settings))
            self.worker.load(candidates)
        except Failure as failure:
            return Report(problem, offers, [assembler.failed(failure)])
        ceilings = self._ceilings(problem)
        self._expect(upcoming)
        uncompiled = self._compiler.failures(candidates) if self._compiler else {}
        entrants = [Entrant(offer.key, offer.family) for offer in accepted]
        if self.settings.vendor and self.settings.timed:
            entrants.append(Entrant(VENDOR, VENDOR))
        limit_s = self.settings.time_limit_s(problem, self.environment.target)
        tuning = Tuning(candidates, self.settings, self.worker, self._compiler)

        def ask(request: InstanceRequest[Answer]) -> Answer:
            if request.key in uncompiled:
                raise uncompiled[request.key]
            # A worker that has replaced a crashed one has no problem loaded.
            self.worker.load(tuning.candidates)
            # `--timeout` is for instances; the baseline must not be lost to a short one.
            patience_s = limit_s if request.key != VENDOR else max(limit_s, DEFAULT_TIMEOUT_S)
            return self.worker.ask(request, patience_s)

        search(entrants, ask, self.settings.search == "full", more=tuning.more)
        self._measured = tuning.candidates
        return tuning.report(offers, entrants, lambda ran: assembler.rows(ran, entrants, ceilings))

    def reloaded(self) -> Candidates:
        """Those that were measured last, the search's finds included. The worker now holds them."""
        assert self._measured is not None
        self.worker.load(self._measured)
        return self._measured

    def dump(self, key: str) -> list[list[float]]:
        """The operands, the reference and one instance's result, on the problem measured last."""
        self.reloaded()
        return self.worker.ask(Dump(key))

    def _ceilings(self, problem: Problem) -> Ceilings | Failure | None:
        """A failure here costs the rows only their floor, so it is returned and not raised."""
        if not self.settings.timed:
            return None
        try:
            return self.worker.ask(MeasureCeilings(problem.dtype), _CEILINGS_LIMIT_S)
        except Failure as failure:
            return failure


def _first_runnable(begun: Iterable[Candidates | Report]) -> Problem | None:
    return next((c.problem for c in begun if any(not offer.why_not for offer in c.offers)), None)


def _without_unbuildable(offers: Sequence[Offer], failures: Mapping[str, Failure]) -> list[Offer]:
    """The offers, with those declining that an untested Triton could not build."""
    declined = {key: f.reason for key, f in failures.items() if f.status == "unsupported"}
    return [
        replace(o, why_not=declined[o.key], unbuildable=True) if o.key in declined else o
        for o in offers
    ]


def _why_none(problem: Problem, offers: Sequence[Offer], settings: Settings) -> str:
    if offers:
        reasons = list(dict.fromkeys(str(offer.why_not) for offer in offers))
        return f"no instance supports this problem: {'; '.join(reasons[:3])}"
    chosen = settings.selection
    if chosen.instances or chosen.families or chosen.excludes:
        return (
            f"--instance, --family and --exclude leave no instance for {problem.signature};"
            " --list-instances shows the choice"
        )
    return f"no instance is registered for {problem.signature}"
