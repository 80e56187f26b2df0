"""The worker process: it holds the device, and answers one request at a time."""

import contextlib
import ctypes
import gc
import sys
from dataclasses import replace
from functools import cached_property
from typing import Any

import torch

from ckprof.instances import Instance
from ckprof.instances.kernels.vendor import Vendor
from ckprof.ops import InputError, Problem, Signature
from ckprof.profiler.catalogue import Catalogue, Offer, pools_on
from ckprof.profiler.measure.bench import Bench, check_memory
from ckprof.profiler.measure.ceilings import ceilings_of
from ckprof.profiler.measure.device import Device
from ckprof.profiler.measure.outcomes import (
    VENDOR,
    Ceilings,
    Check,
    Environment,
    Failure,
    FirstLook,
    Samples,
)
from ckprof.profiler.measure.selfcheck import check_timer
from ckprof.profiler.measure.timer import Timer, timer_for
from ckprof.profiler.results.fingerprint import fingerprint
from ckprof.profiler.settings import Settings
from ckprof.profiler.workers.process import connect_to_parent
from ckprof.profiler.workers.reasons import printed_cause, reason_of

# How torch's CPU allocator, the GPU runtimes and NVIDIA's libraries say it in a RuntimeError.
_EXHAUSTED = ("can't allocate", "out of memory", "_ALLOC_FAILED")
# glibc's names for two settings of its allocator.
_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4
_KEPT_BYTES = 2**29
_INSTANCE_REQUESTS = ("first_look", "sample", "confirm")


class Service:
    """Its public methods are the requests. `open` comes first, and `load` before measuring."""

    def __init__(self) -> None:
        self._bench: Bench | None = None
        self._instances: dict[str, Instance] = {}

    def open(self, settings: Settings) -> Environment:
        self._settings = settings
        self._device = device = Device(settings.device)
        if device.target.is_gpu:
            _keep_freed_memory()
        modules = set(sys.modules)
        self._catalogue = Catalogue(settings.selection, pools_on(device.target, settings.selection))
        code = fingerprint(settings.selection, sys.modules.keys() - modules)
        warnings = tuple(self._catalogue.check_patterns())
        facts = (device.name, device.target, device.versions(), warnings, code)
        environment = Environment(*facts, untested=device.has_untested_triton)
        # A collection that walks all of torch would stall the host in the middle of a batch.
        gc.freeze()
        return environment

    @cached_property
    def _timer(self) -> Timer:
        return timer_for(self._device)

    def gpu_models(self) -> list[str]:
        """This needs no `open`."""
        count = torch.cuda.device_count() if torch.cuda.is_available() else 0
        return [torch.cuda.get_device_name(number) for number in range(count)]

    def names(self, signature: Signature) -> list[str]:
        return [item.instance.name for item in self._catalogue.listed(signature)]

    def offers(self, problem: Problem, chosen: bool) -> list[Offer]:
        return [offer for _, offer in self._catalogue.offers(problem, self._device.target, chosen)]

    def load(self, problem: Problem) -> None:
        self._bench, self._problem = None, problem
        gc.collect()
        if not self._device.target.is_gpu:
            _release_freed_memory()
        # What is left is mostly loaded kernels, but a plugin may yet let go of tensors in a cycle.
        if not self._settings.selection.plugins:
            gc.freeze()
        check_memory(problem, self._device, self._settings)
        offered = self._catalogue.offers(problem, self._device.target)
        self._instances = {offer.key: instance for instance, offer in offered}
        self._instances[VENDOR] = Vendor()
        timer = self._timer if self._settings.timed else None
        self._bench = Bench(problem, self._device, timer, self._settings)

    def first_look(self, name: str) -> FirstLook:
        look = self._loaded.first_look(self._instances[name])
        if name != VENDOR:
            return look
        library = Vendor().library(self._problem, self._device.torch)
        return replace(look, note="; ".join(filter(None, [library, look.note])))

    def sample(self, name: str, count: int) -> Samples:
        return self._loaded.sample(self._instances[name], count)

    def confirm(self, name: str) -> None:
        self._loaded.confirm(self._instances[name])

    def dump(self, name: str) -> list[list[float]]:
        return self._loaded.dump(self._instances[name])

    def ceilings(self, dtype: str, fresh: bool = False) -> Ceilings:
        return ceilings_of(self._device, self._timer, dtype, fresh)

    def check_timer(self) -> list[Check]:
        return check_timer(self._device, self._timer)

    @property
    def _loaded(self) -> Bench:
        assert self._bench is not None
        return self._bench

    def answer(
        self, request: str, arguments: tuple[Any, ...]
    ) -> tuple[Any, Exception | None, bool]:
        """The result or the error, and whether this process is still fit to use."""
        try:
            return getattr(self, request)(*arguments), None, True
        except Failure as failure:
            return None, failure, True
        except Exception as error:
            if request in ("open", "gpu_models"):
                return None, error if isinstance(error, InputError) else _failure(error), False
            verdict = _failure(error)
            if cause := printed_cause(error, lambda: getattr(self, request)(*arguments)):
                verdict = Failure(verdict.status, f"{cause}; {verdict.reason}")
            # An instance may keep what it took, and the next one would be blamed.
            hoarding = verdict.status == "no_memory" and request in _INSTANCE_REQUESTS
            return None, verdict, not hoarding and self._survived()

    def _survived(self) -> bool:
        """A fault on a GPU poisons the context for good."""
        try:
            self._device.synchronize()
        except RuntimeError:
            return False
        return True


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
            connection.send(service.answer(*connection.recv()))


if __name__ == "__main__":
    serve()
