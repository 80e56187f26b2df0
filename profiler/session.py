"""The profiling loop: a problem and the settings go in, and that problem's rows come out."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

from ckprof.ops import InputError, Problem
from ckprof.profiler.catalogue import Offer
from ckprof.profiler.measure.outcomes import VENDOR, Ceilings, Failure
from ckprof.profiler.results.assemble import Assembler
from ckprof.profiler.results.row import Result
from ckprof.profiler.search import Entrant, search
from ckprof.profiler.settings import DEFAULT_TIMEOUT_S, Settings
from ckprof.profiler.workers.compiler import Compiler, start_server
from ckprof.profiler.workers.worker import Worker

# Triton's interpreter keeps these as integers, and multiplies the integers.
_INTERPRETED_DTYPES = ("fp32", "tf32", "fp16", "int8")
_CEILINGS_LIMIT_S = 300


@dataclass(frozen=True)
class Report:
    """`offers` holds the instances that declined too; `rows` only those that ran."""

    problem: Problem
    offers: list[Offer]
    rows: list[Result]

    @property
    def best(self) -> Result | None:
        return next((row for row in self.rows if row.best), None)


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
        with contextlib.ExitStack() as unwanted:
            # It starts up beside the worker, before that can say whether `auto` found a GPU.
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
        limit_s = max(self.settings.time_limit_s(problem, self.environment.target), 10)
        offers = self.worker.ask("offers", problem, chosen, timeout_s=limit_s)
        if not (self._compiler and self.environment.untested):
            return offers
        failures = self._compiler.failures(problem)
        declined = {key: f.reason for key, f in failures.items() if f.status == "unsupported"}
        return [
            replace(o, why_not=declined[o.key], unbuildable=True) if o.key in declined else o
            for o in offers
        ]

    def run(self, problems: Sequence[Problem]) -> Iterator[Report]:
        """In order, compiling for the later problems while the earlier ones are measured."""
        if problems and self._compiler:
            self._compiler.expect(problems)
        for problem in problems:
            yield self.profile(problem)

    def profile(self, problem: Problem) -> Report:
        """The unit of work. The instances and the vendor library all run on this one device."""
        assembler = Assembler(problem, self.settings, self.environment)
        offers: list[Offer] = []
        try:
            offers = self.offers(problem)
            accepted = [offer for offer in offers if not offer.why_not]
            if not accepted:
                raise Failure("unsupported", _why_none(problem, offers, self.settings))
            self.worker.load(problem)
        except Failure as failure:
            return Report(problem, offers, [assembler.failed(failure)])
        ceilings = self._ceilings(problem)
        uncompiled = self._compiler.failures(problem) if self._compiler else {}
        entrants = [Entrant(offer.key, offer.family) for offer in accepted]
        if self.settings.vendor and self.settings.timed:
            entrants.append(Entrant(VENDOR, VENDOR))
        limit_s = self.settings.time_limit_s(problem, self.environment.target)

        def ask(request: str, name: str, *arguments: object) -> Any:
            if name in uncompiled:
                raise uncompiled[name]
            self.worker.load(problem)
            # `--timeout` is for instances; the baseline must not be lost to a short one.
            patience_s = limit_s if name != VENDOR else max(limit_s, DEFAULT_TIMEOUT_S)
            return self.worker.ask(request, name, *arguments, timeout_s=patience_s)

        search(entrants, ask, self.settings.search == "full")
        return Report(problem, offers, assembler.rows(accepted, entrants, ceilings))

    def _ceilings(self, problem: Problem) -> Ceilings | Failure | None:
        """The floor is only context: a device too full to measure it can still rank."""
        if not self.settings.timed:
            return None
        try:
            return self.worker.ask("ceilings", problem.dtype, timeout_s=_CEILINGS_LIMIT_S)
        except Failure as failure:
            return failure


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
