"""Spread problems over devices, one problem on each at a time, and retry what a lost one held."""

import contextlib
import os
import queue
import threading
import time
from abc import ABC, abstractmethod
from collections import Counter, deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, Self

from ckprof.ops import InputError, Problem
from ckprof.profiler.core.offers import Offer, Report
from ckprof.profiler.core.settings import Settings
from ckprof.profiler.measure.outcomes import Environment, Failure
from ckprof.profiler.run.assemble import Assembler
from ckprof.profiler.run.session import Session, as_run
from ckprof.profiler.selection.fingerprint import changed_code
from ckprof.profiler.workers.worker import DeviceLost, gpu_models

# A problem that was running on this many lost devices is taken as the cause, and not retried.
_MOST_LOSSES = 3
_DISCOVERY_S = 5
_QUIET_WAIT_S = 60
_PARTING_S = 5


class Station(ABC):
    """One device. Its calls block, and raise DeviceLost if it goes. It can be opened again."""

    @abstractmethod
    def open(self) -> Environment: ...

    @abstractmethod
    def offers(self, problem: Problem) -> list[Offer]: ...

    @abstractmethod
    def profile(self, problem: Problem) -> Report: ...

    @abstractmethod
    def interrupt(self) -> None:
        """From another thread: make the call in progress end."""

    @abstractmethod
    def close(self) -> None: ...


# The stations that exist now, by name. It is asked again and again, so more may join.
Discover = Callable[[], Mapping[str, Station]]


class LocalStation(Station):
    def __init__(self, settings: Settings, cores: int | None = None) -> None:
        self._settings = settings
        self._cores = cores
        self._session: Session | None = None

    def open(self) -> Environment:
        self._session = Session(self._settings, self._cores)
        return self._session.environment

    def offers(self, problem: Problem) -> list[Offer]:
        assert self._session is not None
        return self._session.offers(problem)

    def profile(self, problem: Problem) -> Report:
        assert self._session is not None
        return self._session.profile(problem)

    def interrupt(self) -> None:
        if session := self._session:
            session.interrupt()

    def close(self) -> None:
        if self._session:
            self._session.close()
        self._session = None


def local_gpus(settings: Settings, numbers: Sequence[int]) -> Discover:
    """This machine's GPUs of these numbers, or with none all of them."""
    models = gpu_models()
    if not models:
        raise InputError("--devices: torch sees no GPU; without it, ckprof runs on the CPU")
    numbers = numbers or range(len(models))
    if max(numbers) >= len(models):
        raise InputError(f"--devices: there is no GPU {max(numbers)}; {_listing(models)}")
    if len({models[number] for number in numbers}) > 1:
        raise InputError(
            f"--devices: times from different models cannot be compared; {_listing(models)}"
        )
    cores = max(1, len(os.sched_getaffinity(0)) // len(numbers))
    names = [f"cuda:{number}" for number in numbers]
    stations = {name: LocalStation(replace(settings, device=name), cores) for name in names}
    return lambda: stations


def _listing(models: Sequence[str]) -> str:
    return ", ".join(f"{number} is {model}" for number, model in enumerate(models))


class Fleet:
    """Like a Session, but reports come as they end. Work starts once one device is open.

    Only the blocking calls run on other threads, so the schedule itself needs no lock.
    """

    def __init__(self, settings: Settings, discover: Discover, warn: Callable[[str], None]) -> None:
        self.settings = as_run(settings)
        self._discover = discover
        self._warn = warn
        self._stations: dict[str, Station] = {}
        self._idle: deque[str] = deque()
        self._busy: dict[str, threading.Thread] = {}
        # A station's name, its problem or None if it was opening, and the result or the error.
        self._answers: queue.SimpleQueue[tuple[str, Problem | None, Any]] = queue.SimpleQueue()
        self._closed = False
        self._next_discovery = 0.0
        try:
            self.environment = self._first_environment()
        except BaseException:
            self.close()
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _first_environment(self) -> Environment:
        """Wait for one device. If none opens, raise one error: they likely share its cause."""
        refusals: dict[str, Exception] = {}
        waiting = threading.Timer(_QUIET_WAIT_S, self._warn, ["still waiting for a free device"])
        waiting.start()
        try:
            while answer := self._next_answer():
                name, _, outcome = answer
                if isinstance(outcome, Environment):
                    break
                refusals[name] = outcome
            else:
                raise next(iter(refusals.values()), DeviceLost("no device was found"))
        finally:
            waiting.cancel()
        self._idle.append(name)
        for other, error in refusals.items():
            self._warn(f"{other} is left out: {error}")
        return outcome

    def offers(self, problem: Problem) -> list[Offer]:
        """Before `run`."""
        return self._stations[self._idle[0]].offers(problem)

    def run(self, problems: Sequence[Problem]) -> Iterator[Report]:
        waiting, unfinished = deque(problems), len(problems)
        losses: Counter[Problem] = Counter()
        while unfinished:
            while waiting and self._idle:
                self._call(self._idle.popleft(), waiting.popleft())
            if not (answer := self._next_answer()):
                raise DeviceLost(f"no device is left for the last {unfinished} problems")
            name, problem, outcome = answer
            if problem is None:
                self._admit(name, outcome)
                continue
            if isinstance(outcome, Report):
                self._idle.append(name)
            else:
                self._warn(f"{name} was lost while it held {problem.name}: {outcome}")
                self._call(name, None)
                losses[problem] += 1
                if losses[problem] < _MOST_LOSSES:
                    waiting.appendleft(problem)
                    continue
                outcome = self._given_up(problem, outcome)
            unfinished -= 1
            yield outcome

    def _admit(self, name: str, outcome: Environment | Exception) -> None:
        model = self.environment.target.name
        if isinstance(outcome, Exception):
            self._warn(f"{name} is left out: {outcome}")
        elif outcome.target.name != model:
            self._warn(f"{name} is left out: it is {outcome.target.name}, not {model}")
            self._stations[name].close()
        elif changed := changed_code(self.environment.code, outcome.code):
            self._warn(f"{name} is left out: it has other code in {changed}")
            self._stations[name].close()
        else:
            if outcome.versions != self.environment.versions:
                self._warn(f"{name} has {outcome.versions}, not {self.environment.versions}")
            self._idle.append(name)

    def _given_up(self, problem: Problem, error: Exception) -> Report:
        failure = Failure("crashed", f"its device was lost {_MOST_LOSSES} times: {error}")
        row = Assembler(problem, self.settings, self.environment).failed(failure)
        return Report(problem, [], [row])

    def _next_answer(self) -> tuple[str, Problem | None, Any] | None:
        """None if no station is at work."""
        while True:
            if time.monotonic() >= self._next_discovery or not self._busy:
                self._next_discovery = time.monotonic() + _DISCOVERY_S
                for name, station in self._discover().items():
                    if name not in self._stations:
                        self._stations[name] = station
                        self._call(name, None)
            if not self._busy:
                return None
            with contextlib.suppress(queue.Empty):
                name, _, outcome = answer = self._answers.get(timeout=_DISCOVERY_S)
                self._busy.pop(name).join()
                if not isinstance(
                    outcome, Environment | Report | DeviceLost | Failure | InputError
                ):
                    raise outcome
                return answer

    def _call(self, name: str, problem: Problem | None) -> None:
        """Have a station profile a problem, or with None open."""
        station = self._stations[name]

        def call() -> None:
            outcome: object
            try:
                outcome = station.open() if problem is None else station.profile(problem)
            except Exception as error:
                outcome = error
            if self._closed or isinstance(outcome, Exception):
                station.close()
            self._answers.put((name, problem, outcome))

        thread = threading.Thread(target=call, daemon=True)
        thread.start()
        self._busy[name] = thread

    def close(self) -> None:
        """A station that is slow to stop closes itself, or ends with this process."""
        self._closed = True
        for name in self._busy:
            self._stations[name].interrupt()
        deadline = time.monotonic() + _PARTING_S
        for name, station in self._stations.items():
            if thread := self._busy.get(name):
                thread.join(max(0, deadline - time.monotonic()))
            if not (thread and thread.is_alive()):
                station.close()
