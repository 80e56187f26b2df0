"""The worker process: it holds the device, and answers one request at a time."""

import contextlib
import ctypes
import gc
import os
import sys
import threading
from dataclasses import replace
from functools import cached_property
from typing import Any

import torch

from ckprof.instances import Instance
from ckprof.instances.kernels.vendor import Vendor
from ckprof.ops import InputError, Problem
from ckprof.profiler.core.offers import Candidates
from ckprof.profiler.core.settings import Settings
from ckprof.profiler.measure.ahead import ReferencesAhead
from ckprof.profiler.measure.bench import Bench, check_memory
from ckprof.profiler.measure.ceilings import ceilings_of
from ckprof.profiler.measure.device import Device
from ckprof.profiler.measure.outcomes import (
    VENDOR,
    Environment,
    Failure,
    FirstLook,
)
from ckprof.profiler.measure.selfcheck import check_timer
from ckprof.profiler.measure.timer import Timer, timer_for
from ckprof.profiler.selection.catalogue import Catalogue, pools_on
from ckprof.profiler.selection.fingerprint import fingerprint
from ckprof.profiler.selection.proposals import Proposer
from ckprof.profiler.workers import requests
from ckprof.profiler.workers.process import connect_to_parent
from ckprof.profiler.workers.reasons import printed_cause, reason_of

# How torch's CPU allocator, the GPU runtimes and NVIDIA's libraries say it in a RuntimeError.
_EXHAUSTED = ("can't allocate", "out of memory", "_ALLOC_FAILED")
# glibc's names for two settings of its allocator.
_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4
_KEPT_BYTES = 2**29
# With fewer, the next problem's references would compete with the timing for a core.
_FEWEST_CORES_AHEAD = 4


class Service:
    """Answers the requests of requests.py. `Open` comes first, and `Load` before measuring."""

    def __init__(self) -> None:
        self._bench: Bench | None = None
        self._instances: dict[str, Instance] = {}
        self._proposer: Proposer | None = None
        self._ahead: ReferencesAhead | None = None

    def _open(self, settings: Settings) -> Environment:
        self._settings = settings
        self._ahead = _references_ahead(settings)
        self._device = device = Device(settings.device)
        if device.target.is_gpu:
            _keep_freed_memory()
        elif self._ahead:
            self._ahead.close()
            self._ahead = None
        if device.target.kind == "interpreter":
            from ckprof.instances.runtime.releases import skip_autotuning

            skip_autotuning()
        modules = set(sys.modules)
        self._catalogue = Catalogue(settings.selection, pools_on(device.target, settings.selection))
        code = fingerprint(settings.selection, sys.modules.keys() - modules)
        warnings = tuple(self._catalogue.check_patterns())
        facts = (device.name, device.target, device.versions(), warnings, code)
        environment = Environment(*facts, untested=device.has_untested_triton)
        if device.target.is_gpu:
            from ckprof.instances.runtime.releases import hash_triton

            # The first kernel to load would otherwise wait half a second for this.
            threading.Thread(target=hash_triton, daemon=True).start()
        # A collection that walks all of torch would stall the host in the middle of a batch.
        gc.freeze()
        return environment

    @cached_property
    def _timer(self) -> Timer:
        return timer_for(self._device, self._quiet)

    def _quiet(self) -> contextlib.AbstractContextManager[None]:
        return self._ahead.paused() if self._ahead else contextlib.nullcontext()

    def _load(self, candidates: Candidates) -> None:
        problem = candidates.problem
        self._bench, self._problem = None, problem
        gc.collect()
        if not self._device.target.is_gpu:
            _release_freed_memory()
        # Spare later collections the loaded kernels. Not with plugins: a frozen cycle of theirs
        # could hold tensors for good.
        if not self._settings.selection.plugins:
            gc.freeze()
        check_memory(problem, self._device, self._settings)
        self._instances = self._catalogue.instances_of(candidates, self._device.target)
        self._instances[VENDOR] = Vendor()
        timer = self._timer if self._settings.timed else None
        referee = self._ahead.reference if self._ahead else None
        self._bench = Bench(problem, self._device, timer, self._settings, referee)

    def _propose(self, request: requests.Propose) -> Candidates:
        problem, tunes = request.known.problem, self._settings.search == "tune"
        if not self._proposer or self._proposer.problem != problem:
            self._proposer = Proposer(self._catalogue, problem, self._device.target, tunes)
        return self._proposer.propose(request.known, request.times_us, request.count)

    def _expect(self, problem: Problem) -> None:
        if self._ahead:
            check_memory(problem, self._device, self._settings)
            self._ahead.expect(problem, self._device.torch, self._settings)

    def _first_look(self, key: str) -> FirstLook:
        if key != VENDOR:
            return self._loaded.first_look(self._instances[key])
        # The library now chooses its algorithm, by timings that a busy host would spoil.
        with self._quiet():
            look = self._loaded.first_look(self._instances[key])
        library = Vendor().library(self._problem, self._device.torch)
        return replace(look, note="; ".join(filter(None, [library, look.note])))

    def _handle(self, request: requests.Request[Any]) -> object:
        match request:
            case requests.TakeSamples(key, count):
                return self._loaded.sample(self._instances[key], count)
            case requests.TakeFirstLook(key):
                return self._first_look(key)
            case requests.Confirm(key):
                self._loaded.confirm(self._instances[key])
            case requests.ListKernels(key, listed):
                return self._loaded.kernels(self._instances[key], listed)
            case requests.Dump(key):
                return self._loaded.dump(self._instances[key])
            case requests.Load(candidates):
                self._load(candidates)
            case requests.Propose():
                return self._propose(request)
            case requests.Extend(candidates):
                more = self._catalogue.instances_of(candidates, self._device.target)
                self._instances = more | self._instances
            case requests.Expect(problem):
                self._expect(problem)
            case requests.FindCandidates(problem, chosen):
                return self._catalogue.candidates(problem, self._device.target, chosen)
            case requests.ListNames(signature):
                return [item.instance.name for item in self._catalogue.listed(signature)]
            case requests.MeasureCeilings(dtype, fresh):
                return ceilings_of(self._device, self._timer, dtype, fresh)
            case requests.CheckTimer():
                return check_timer(self._device, self._timer)
            case requests.Open(settings):
                return self._open(settings)
            case requests.ListGpus():
                return _gpu_models()
            case _:
                raise TypeError(f"unknown request {request!r}")
        return None

    @property
    def _loaded(self) -> Bench:
        assert self._bench is not None
        return self._bench

    def answer(self, request: requests.Request[Any]) -> tuple[object, Exception | None, bool]:
        """The result or the error, and whether this process is still fit to use."""
        try:
            return self._handle(request), None, True
        except Failure as failure:
            return None, failure, True
        except Exception as error:
            if isinstance(request, requests.Open | requests.ListGpus):
                return None, error if isinstance(error, InputError) else _failure(error), False
            verdict = _failure(error)
            if cause := printed_cause(error, lambda: self._handle(request)):
                verdict = Failure(verdict.status, f"{cause}; {verdict.reason}")
            # An instance that ran out of memory may still hold it, and the next would be blamed.
            hoarding = verdict.status == "no_memory" and isinstance(
                request, requests.InstanceRequest
            )
            return None, verdict, not hoarding and self._survived()

    def _survived(self) -> bool:
        """A fault on a GPU poisons the context for good."""
        try:
            self._device.synchronize()
        except RuntimeError:
            return False
        return True


def _references_ahead(settings: Settings) -> ReferencesAhead | None:
    """Where the CPU is the device, it has no cores to spare."""
    cores = len(os.sched_getaffinity(0))
    if settings.verify and settings.device not in ("cpu", "interpreter"):
        # A limit on memory or on processes may forbid it.
        with contextlib.suppress(OSError):
            if cores >= _FEWEST_CORES_AHEAD:
                return ReferencesAhead(cores - 2, _keep_freed_memory)
    return None


def _gpu_models() -> list[str]:
    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    return [torch.cuda.get_device_name(number) for number in range(count)]


def _release_freed_memory() -> None:
    """glibc would keep the gaps that each problem's many tensors leave in its heap."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


def _keep_freed_memory() -> None:
    """Faulting in fresh pages for each piece of a reference took over a quarter of its time."""
    mallopt = ctypes.CDLL(None).mallopt
    mallopt(_M_MMAP_MAX, 0)
    mallopt(_M_TRIM_THRESHOLD, _KEPT_BYTES)


def _failure(error: Exception) -> Failure:
    text = " ".join(str(error).split())
    exhausted = isinstance(error, MemoryError | torch.OutOfMemoryError) or any(
        words in text for words in _EXHAUSTED
    )
    return Failure("no_memory" if exhausted else "crashed", reason_of(error))


def serve() -> None:
    connection = connect_to_parent()
    service = Service()
    with contextlib.suppress(EOFError, ConnectionError):
        while True:
            connection.send(service.answer(connection.recv()))


if __name__ == "__main__":
    serve()
