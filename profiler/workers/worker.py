"""The command's handle on a worker process, which it replaces after a crash or a hang."""

from typing import Any

from ckprof.ops import Problem
from ckprof.profiler.measure.outcomes import Environment, Failure
from ckprof.profiler.settings import Settings
from ckprof.profiler.workers.process import Child, Died


class Worker:
    """Requests are the methods of `service.Service`. Any that goes wrong raises a Failure."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._child: Child | None = None
        self._loaded: Problem | None = None
        self.environment = self._start()

    def _start(self) -> Environment:
        interpret = "1" if self._settings.device == "interpreter" else "0"
        self._child = Child("ckprof.profiler.workers.service", {"TRITON_INTERPRET": interpret})
        try:
            return self.ask("open", self._settings)
        except BaseException:
            self.close()
            raise

    def ask(self, request: str, *arguments: object, timeout_s: float | None = None) -> Any:
        if self._child is None:
            self._start()
        assert self._child is not None
        try:
            self._child.send((request, arguments))
            result, error, fit = self._child.receive(timeout_s)
        except TimeoutError:
            result, fit = None, False
            error = Failure("timeout", f"no result within {timeout_s:g} s")
        except Died as death:
            result, fit = None, False
            error = Failure("crashed", f"the worker process {death}")
        if not fit:
            self.close()
        if error:
            raise error
        return result

    def load(self, problem: Problem) -> None:
        """Make the problem's data and references, unless this process has them. No time limit."""
        if self._loaded != problem:
            self._loaded = None
            self.ask("load", problem)
            self._loaded = problem

    def close(self) -> None:
        if self._child:
            self._child.stop()
        self._child = self._loaded = None
