"""One problem on one device: its data, its references, and the instances under test."""

import time
from contextlib import AbstractContextManager, nullcontext

from ckprof.instances import BuiltInstance, Instance
from ckprof.instances.core.costs import Kernel, Resources, most_of
from ckprof.instances.kernels.vendor import Vendor
from ckprof.instances.runtime.plan import Bound
from ckprof.ops import Problem
from ckprof.ops.case import Reference
from ckprof.ops.checks import Checks, Referee
from ckprof.ops.data import Source
from ckprof.ops.tensors import memory_order
from ckprof.profiler.core.settings import Settings
from ckprof.profiler.measure.buffers import Buffers
from ckprof.profiler.measure.device import Device
from ckprof.profiler.measure.kernels import compiled_kernels, timed_kernels
from ckprof.profiler.measure.memory import needed_bytes
from ckprof.profiler.measure.outcomes import Failure, FirstLook, Samples
from ckprof.profiler.measure.timer import UNWATCHED, Pace, Timer, Watch
from ckprof.profiler.measure.trace import footprint_of, traced_after
from ckprof.profiler.measure.trial import Trial
from ckprof.profiler.measure.verifier import Verifier

_FIRST_SAMPLES, _TRACES = 3, 7


def check_memory(problem: Problem, device: Device, settings: Settings) -> None:
    """Refuse, before allocating anything, a problem whose tensors and references cannot fit."""
    need = needed_bytes(problem, settings)
    if need > (free := device.free_bytes()):
        raise Failure(
            "no_memory",
            f"its tensors and their test data need {need / 2**30:,.1f} GiB,"
            f" and {free / 2**30:,.1f} GiB of memory is free",
        )


class Bench:
    """With no `timer`, instances are only launched and checked."""

    def __init__(
        self,
        problem: Problem,
        device: Device,
        timer: Timer | None,
        settings: Settings,
        referee: Referee | None = None,
    ) -> None:
        self._problem = problem
        self._device = device
        self._timer = timer
        self._cold = settings.cache == "cold"
        source = Source(problem, device.torch, settings.seed)
        self._buffers = Buffers(problem, device.torch)
        self._timing_data = source.timing(settings.data)
        self._verifier = None
        if settings.verify:
            timed = self._timing_data if timer else None
            checks = Checks(problem, source, timed, settings.waived, referee)
            self._verifier = Verifier(problem, checks, settings.waived, device.free_bytes())
        self._finalists: dict[int, Trial] = {}
        self._paces: dict[int, Pace] = {}

    def first_look(self, instance: Instance) -> FirstLook:
        """Verify, take a few samples, and check that launch again."""
        trial = self._trial(instance)
        max_error = self._verifier.verify(trial) if self._verifier else None
        launches, resources, samples = None, Resources(), Samples()
        if self._timer:
            launches, resources = self._footprint(trial)
            samples = self._sample(trial, _FIRST_SAMPLES)
            if self._verifier:
                self._verifier.confirm(trial)
        note = instance.note(self._problem) if isinstance(instance, Vendor) else ""
        return FirstLook(samples, max_error, launches, note, resources)

    def sample(self, instance: Instance, count: int) -> Samples:
        """More samples of a finalist, all from one launch until it is confirmed."""
        if id(instance) not in self._finalists:
            trial = self._finalists[id(instance)] = self._trial(instance)
            if self._verifier:
                self._verifier.verify(trial)
            self._footprint(trial)
        return self._sample(self._finalists[id(instance)], count)

    def confirm(self, instance: Instance) -> None:
        trial = self._finalists.pop(id(instance))
        if self._verifier:
            self._verifier.confirm(trial)

    def dump(self, instance: Instance) -> list[list[float]]:
        """A, B, the reference and the instance's result on the timing data, in memory order."""
        data = self._timing_data
        self._trial(instance).run(data)
        reference = Reference.computed(self._problem, data).result()
        tensors = (data.a, data.b, reference, self._buffers.result)
        return [memory_order(tensor).float().tolist() for tensor in tensors]

    def kernels(self, instance: Instance, listed: bool) -> list[Kernel]:
        """Each kernel of one launch, with its time. If `listed`, with its IR and assembly too."""
        assert self._timer is not None
        trial = self._trial(instance)
        # A first launch may compile and autotune.
        trial.run(self._timing_data)
        target = self._device.target
        compiled = compiled_kernels(instance, self._problem, target, listed, trial.launch)
        before = self._timer.flush if self._cold else trial.launch
        return timed_kernels(compiled, [traced_after(before, trial.launch) for _ in range(_TRACES)])

    def _trial(self, instance: Instance) -> Trial:
        trial = Trial(instance, self._problem, self._buffers, self._device)
        if not self._verifier:
            # A first launch compiles and loads, which must not be a sample.
            trial.run(self._timing_data)
        return trial

    def _footprint(self, trial: Trial) -> tuple[int | None, Resources]:
        """A built-in lists its kernels. A plugin is traced, which shows its streams too."""
        instance, target = trial.instance, self._device.target
        if not target.is_gpu or trial.is_vendor:
            return None, Resources()
        if isinstance(instance, BuiltInstance) and isinstance(trial.launch, Bound):
            return trial.launch.runner.kernels, most_of(trial.launch.runner.resources)
        with self._watching(trial) as watch:
            footprint = footprint_of(trial.launch)
            watch.after(None)
        if not footprint.contained:
            self._paces[id(instance)] = Pace.FENCED
        return footprint.launches, footprint.resources

    def _sample(self, trial: Trial, count: int) -> Samples:
        assert self._timer is not None
        key = id(trial.instance)
        pace = self._paces.get(key, Pace.AHEAD)
        costs_ns = []

        def launch() -> object:
            started = time.perf_counter_ns()
            returned = trial.launch()
            costs_ns.append(time.perf_counter_ns() - started)
            return returned

        # On a CPU the host's cost is the time itself, and the extra clock would add to it.
        timed = launch if self._device.target.is_gpu else trial.launch
        with self._watching(trial) as watch:
            times, pace = self._timer.sample(timed, count, self._cold, pace, watch)
            throttled = self._device.throttled()
        self._paces[key] = pace
        return Samples(
            tuple(times), throttled, pace.value, min(costs_ns) / 1e3 if costs_ns else None
        )

    def _watching(self, trial: Trial) -> AbstractContextManager[Watch]:
        """Load the timing data. The launches inside are judged on leaving."""
        trial.load(self._timing_data)
        if self._verifier:
            return self._verifier.watching(trial, warm=not self._cold)
        return nullcontext(UNWATCHED)
