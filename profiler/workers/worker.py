"""The command's handle on a worker process, which it replaces after a crash or a hang."""

import os
from dataclasses import replace
from typing import cast

from ckprof.ops import InputError
from ckprof.profiler.core.offers import Candidates
from ckprof.profiler.core.settings import Settings
from ckprof.profiler.measure.outcomes import Environment, Failure
from ckprof.profiler.selection.fingerprint import changed_code
from ckprof.profiler.workers.process import Child, Died
from ckprof.profiler.workers.requests import Answer, Extend, ListGpus, Load, Open, Request

_SERVICE = "ckprof.profiler.workers.service"
# Importing torch from a cold network disk can take minutes.
_LONGEST_START_S = 600
# torch keeps a plan for each of thousands of shapes, and a sweep never returns to one.
_PLAN_CACHES = (
    "TORCH_CUDNN_V8_API_LRU_CACHE_LIMIT",
    "ONEDNN_PRIMITIVE_CACHE_CAPACITY",
    "LRU_CACHE_CAPACITY",
)
_PLANS_KEPT = 32


class DeviceLost(Exception):
    """No instance is to blame, so this gives no row: the problem is still to be measured."""


class Worker:
    """A request that goes wrong raises a Failure."""

    def __init__(self, settings: Settings, cores: int | None = None) -> None:
        self._settings = settings
        defaults = dict.fromkeys(_PLAN_CACHES, _PLANS_KEPT) | {"OMP_NUM_THREADS": cores}
        self._variables = {
            name: str(value) for name, value in defaults.items() if value and name not in os.environ
        }
        self._variables["TRITON_INTERPRET"] = "1" if settings.device == "interpreter" else "0"
        # Without this, torch transposes channels-last tensors for MIOpen, in the baseline's time.
        self._variables["PYTORCH_MIOPEN_SUGGEST_NHWC"] = "1"
        self._child: Child | None = None
        self._loaded: Candidates | None = None
        self._interrupted = False
        self.environment = self._start(settings)

    def _start(self, settings: Settings) -> Environment:
        self._child = Child(_SERVICE, self._variables)
        try:
            return self.ask(Open(settings), timeout_s=_LONGEST_START_S)
        except BaseException:
            self.close()
            raise

    def _restart(self) -> None:
        # `auto` would move to the CPU if the GPU had gone.
        settings = replace(self._settings, device=self.environment.device)
        try:
            code = self._start(settings).code
        except (Failure, InputError) as error:
            raise DeviceLost(f"no new worker could be started: {error}") from None
        if changed := changed_code(self.environment.code, code):
            self.close()
            raise DeviceLost(f"a new worker would run other code: there is a change in {changed}")

    def ask(self, request: Request[Answer], timeout_s: float | None = None) -> Answer:
        if self._interrupted:
            raise DeviceLost("the run was stopped")
        if self._child is None:
            self._restart()
        assert self._child is not None
        try:
            self._child.send(request)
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
        return cast(Answer, result)

    def load(self, candidates: Candidates) -> None:
        """Load their problem, unless this process has it. There is no time limit."""
        if self._loaded is not candidates:
            self._loaded = None
            self.ask(Load(candidates))
            self._loaded = candidates

    def extend(self, candidates: Candidates) -> None:
        """They are the loaded candidates and more. A process that has none will load them all."""
        if self._loaded:
            self.ask(Extend(candidates))
            self._loaded = candidates

    def interrupt(self) -> None:
        """From another thread: end the request in progress, and refuse any more."""
        self._interrupted = True
        if child := self._child:
            child.kill()

    def close(self) -> None:
        if self._child:
            self._child.stop()
        self._child = self._loaded = None


def gpu_models() -> list[str]:
    """By device number. Asked of a process of its own, because the caller's never imports torch."""
    child = Child(_SERVICE, {})
    try:
        child.send(ListGpus())
        models, error, _ = child.receive()
    except Died as death:
        raise Failure("crashed", f"the process that lists the GPUs {death}") from None
    finally:
        child.stop()
    if error:
        raise error
    return models
