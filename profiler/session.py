"""The profiling loop: a problem and the settings go in, and that problem's rows come out."""

import contextlib
from collections.abc import Generator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

from ckprof.ops import InputError, Problem
from ckprof.profiler.catalogue import Offer
from ckprof.profiler.measure.outcomes import VENDOR, Ceilings, Failure
from ckprof.profiler.results.assemble import Assembler
from ckprof.profiler.results.row import Result
from ckprof.profiler.search import Entrant, search
from ckprof.profiler.settings import DEFAULT_TIMEOUT_S, Settings
from ckprof.profiler.workers.compiler import Compiler
from ckprof.profiler.workers.worker import Worker

# Triton's interpreter keeps these as integers, and multiplies the integers.
_INTERPRETED_DTYPES = ("fp32", "tf32", "fp16")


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


class Session:
    """A worker on one device. The calling process never creates a GPU context."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings = replace(
            settings, timed=settings.timed and settings.device != "interpreter"
        )
        self.worker = Worker(settings)
        self.environment = self.worker.environment

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.worker.close()

    def offers(self, problem: Problem, chosen: bool = True) -> list[Offer]:
        """Without `chosen`, also the instances that `--instance` passed over."""
        limit_s = max(self.settings.time_limit_s(problem, self.environment.target), 10)
        return self.worker.ask("offers", problem, chosen, timeout_s=limit_s)

    def run(self, problems: Sequence[Problem]) -> Generator[Report, None, None]:
        with contextlib.ExitStack() as stack:
            compiler = None
            if self.environment.target.is_gpu:
                compiler = Compiler(problems, self.settings, self.environment.target)
                stack.callback(compiler.close)
            for index, problem in enumerate(problems):
                yield self._profile(problem, compiler, index)

    def _profile(self, problem: Problem, compiler: Compiler | None, index: int) -> Report:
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
        if compiler:
            compiler.wait_for(index)
        entrants = [Entrant(offer.name, offer.family) for offer in accepted]
        if self.settings.vendor and self.settings.timed:
            entrants.append(Entrant(VENDOR, VENDOR))
        limit_s = self.settings.time_limit_s(problem, self.environment.target)

        def ask(request: str, *arguments: object) -> Any:
            self.worker.load(problem)
            # `--timeout` is for instances; the baseline must not be lost to a short one.
            patience_s = limit_s if arguments[0] != VENDOR else max(limit_s, DEFAULT_TIMEOUT_S)
            return self.worker.ask(request, *arguments, timeout_s=patience_s)

        search(entrants, ask, self.settings.search == "full")
        return Report(problem, offers, assembler.rows(accepted, entrants, ceilings))

    def _ceilings(self, problem: Problem) -> Ceilings | None:
        """The floor is only context: a device too full to measure it can still rank."""
        with contextlib.suppress(Failure):
            if self.settings.timed:
                return self.worker.ask("ceilings", problem.dtype)
        return None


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
