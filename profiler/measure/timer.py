"""Timers. One sample is: flush the cache, start the clock, launch, stop the clock."""

import enum
import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext

import torch

from ckprof.instances import Launch
from ckprof.profiler.measure.device import Device

_CACHES_READ = 4
_MOST_CPU_FLUSH_BYTES = 2**28
# No GPU's clock is faster, so a delay is never shorter than asked.
_CYCLES_PER_US = 2500
# A head start. Once the stream runs, each flush and launch gives the host more time.
_HOST_US_PER_SAMPLE = 100.0
_GATE_ATTEMPTS = 4
_WARM_UP_S = 0.2

# Inside, ckprof's other work leaves the host's cores alone.
Quiet = Callable[[], AbstractContextManager[None]]


class Pace(enum.Enum):
    """How the host keeps step with the device. The value is the caveat that a row then carries."""

    AHEAD = ""
    BEHIND = "the launch synchronises or outlasts the queue, so its time includes the host's"
    FENCED = (
        "the launch may leave work on another stream, so it was timed between device-wide waits,"
        " the host's time included"
    )


class Watch:
    """Work around each launch, outside its timed interval. It never waits for the device."""

    def before(self) -> None:
        """Called before the cache is flushed for a launch."""

    def after(self, returned: object) -> None:
        """`returned` is what the launch returned."""

    def end(self) -> None:
        """Called after a batch's last launch, while the device may still be at work."""


UNWATCHED = Watch()


class Timer(ABC):
    def __init__(self, device: Device, flush_bytes: int) -> None:
        self._buffer = torch.ones(flush_bytes // 4, device=device.torch)

    def flush(self) -> None:
        """Flush the cache by reading. Writing would leave dirty lines for the kernel to evict."""
        self._buffer.sum()

    @abstractmethod
    def sample(
        self,
        launch: Launch,
        count: int,
        cold: bool,
        pace: Pace = Pace.AHEAD,
        watch: Watch = UNWATCHED,
    ) -> tuple[list[float], Pace]:
        """Times in microseconds, and the pace that this launch turned out to need."""


class CpuTimer(Timer):
    def __init__(self, device: Device) -> None:
        super().__init__(device, min(_CACHES_READ * device.cache_bytes, _MOST_CPU_FLUSH_BYTES))

    def sample(
        self,
        launch: Launch,
        count: int,
        cold: bool,
        pace: Pace = Pace.AHEAD,
        watch: Watch = UNWATCHED,
    ) -> tuple[list[float], Pace]:
        times = []
        if not cold:
            watch.before()
            watch.after(launch())
        for _ in range(count):
            watch.before()
            if cold:
                self.flush()
            start = time.perf_counter_ns()
            returned = launch()
            times.append((time.perf_counter_ns() - start) / 1e3)
            watch.after(returned)
            del returned
        watch.end()
        return times, pace


class GpuTimer(Timer):
    def __init__(self, device: Device, quiet: Quiet) -> None:
        super().__init__(device, _CACHES_READ * device.cache_bytes)
        self._quiet = quiet
        # An idle card's clocks are low.
        deadline = time.monotonic() + _WARM_UP_S
        while time.monotonic() < deadline:
            self.flush()
            torch.cuda.synchronize()

    def sample(
        self,
        launch: Launch,
        count: int,
        cold: bool,
        pace: Pace = Pace.AHEAD,
        watch: Watch = UNWATCHED,
    ) -> tuple[list[float], Pace]:
        if pace is Pace.AHEAD:
            delay_us = _HOST_US_PER_SAMPLE * (count + 1)
            for attempt in range(_GATE_ATTEMPTS):
                started = time.perf_counter()
                with self._quiet() if attempt else nullcontext():
                    hold_stream(delay_us)
                    times, ahead = self._batch(launch, count, cold, watch, fenced=False)
                if ahead:
                    return times, pace
                delay_us = max(4 * delay_us, 1e6 * (time.perf_counter() - started))
            pace = Pace.BEHIND
        with self._quiet():
            return self._batch(launch, count, cold, watch, fenced=pace is Pace.FENCED)[0], pace

    def _batch(
        self, launch: Launch, count: int, cold: bool, watch: Watch, fenced: bool
    ) -> tuple[list[float], bool]:
        """The times, and whether every sample was queued whole before the device reached it."""
        stream = torch.cuda.current_stream()
        events = [[torch.cuda.Event(enable_timing=True) for _ in range(2)] for _ in range(count)]
        fence = torch.cuda.synchronize if fenced else lambda: None
        ahead = True
        if not cold:
            watch.before()
            fence()
            returned = launch()
            fence()
            watch.after(returned)
        for start, stop in events:
            # Free the vendor library's last output, so that its next one reuses that memory.
            returned = None
            watch.before()
            if cold:
                self.flush()
            fence()
            start.record(stream)
            if fenced:
                start.synchronize()
            returned = launch()
            fence()
            stop.record(stream)
            ahead = ahead and not start.query()
            watch.after(returned)
        watch.end()
        torch.cuda.synchronize()
        return [1e3 * start.elapsed_time(stop) for start, stop in events], ahead


def hold_stream(delay_us: float) -> None:
    """A delay that ends by itself. A gate that the host opens would deadlock if a launch waits."""
    torch.cuda._sleep(int(delay_us * _CYCLES_PER_US))


def timer_for(device: Device, quiet: Quiet = nullcontext) -> Timer:
    return GpuTimer(device, quiet) if device.target.is_gpu else CpuTimer(device)
