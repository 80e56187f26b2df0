"""`ckprof device`: time things whose duration is known, to show that the timer can be believed."""

import statistics
import time

import torch

from ckprof.instances import Launch
from ckprof.profiler.measure.device import Device
from ckprof.profiler.measure.outcomes import Check
from ckprof.profiler.measure.timer import Timer, hold_stream
from ckprof.profiler.measure.trace import traced

_SAMPLES = 21
_MOST_EMPTY_US = 10
_TRACE_TOLERANCE_US = 3
_TRACE_TOLERANCE = 0.03


def check_timer(device: Device, timer: Timer) -> list[Check]:
    checks = [_empty(device, timer), _copy(device, timer), _cold_and_hot(device, timer)]
    if not device.target.is_gpu:
        return [*checks, Check("CUPTI trace", None, "only a GPU has one")]
    return checks + [_against_trace(device, timer, size) for size in (2**24, 2**29)]


def _median_us(timer: Timer, launch: Launch, cold: bool) -> float:
    launch()
    return statistics.median(timer.sample(launch, _SAMPLES, cold)[0])


def _copier(device: Device, size: int) -> Launch:
    """A kernel that reads `size` bytes and writes as many."""
    source, target = torch.rand(2, size // 4, device=device.torch)
    return lambda: torch.neg(source, out=target)


def _empty_us(device: Device, timer: Timer) -> float:
    on_gpu = device.target.is_gpu
    # On a CPU a flush also evicts Python's own code, which is no part of the timer's cost.
    return _median_us(timer, (lambda: hold_stream(0)) if on_gpu else (lambda: None), on_gpu)


def _empty(device: Device, timer: Timer) -> Check:
    time_us = _empty_us(device, timer)
    detail = f"{time_us:.2f} us, which every time includes (limit {_MOST_EMPTY_US} us)"
    return Check("empty launch", time_us < _MOST_EMPTY_US, detail)


def _copy(device: Device, timer: Timer) -> Check:
    """The host's clock, over many copies in a row, is independent of the timer's."""
    size, tolerance = (2**29, 0.1) if device.target.is_gpu else (2**27, 0.5)
    copy = _copier(device, size)
    time_us = _median_us(timer, copy, cold=True)
    runs = []
    for _ in range(3):
        started = time.perf_counter()
        for _ in range(_SAMPLES):
            copy()
        device.synchronize()
        runs.append(1e6 * (time.perf_counter() - started) / _SAMPLES)
    wall_us = statistics.median(runs)
    detail = (
        f"{time_us:.1f} us, {2 * size / time_us / 1e3:,.0f} GB/s;"
        f" {wall_us:.1f} us by the host's clock (limit {tolerance:.0%})"
    )
    return Check(f"copy of {size >> 20} MiB", abs(time_us / wall_us - 1) <= tolerance, detail)


def _cold_and_hot(device: Device, timer: Timer) -> Check:
    copy = _copier(device, device.cache_bytes // 8 if device.target.is_gpu else 2**16)
    cold_us, hot_us = (_median_us(timer, copy, cold) for cold in (True, False))
    detail = f"a copy that fits the cache: {cold_us:.1f} us cold, {hot_us:.1f} us hot"
    return Check("cold slower than hot", cold_us > 1.05 * hot_us, detail)


def _against_trace(device: Device, timer: Timer, size: int) -> Check:
    name = f"CUPTI trace, {size >> 20} MiB"
    copy = _copier(device, size)
    time_us = _median_us(timer, copy, cold=True)
    operations = traced(lambda: timer.sample(copy, _SAMPLES, cold=True))
    durations = [op.end_us - op.start_us for op in operations if "neg_kernel" in op.name]
    if not durations:
        return Check(name, None, "the driver gave no trace")
    trace_us = statistics.median(durations)
    allowed_us = max(_TRACE_TOLERANCE_US, _TRACE_TOLERANCE * trace_us)
    detail = f"{time_us:.2f} us timed, {trace_us:.2f} us traced (limit {allowed_us:.1f} us apart)"
    if allowed_us < time_us - trace_us <= _empty_us(device, timer) < _MOST_EMPTY_US:
        # On some machines the two events alone cost more than the limit.
        return Check(name, True, f"{detail}: over the limit, but within an empty launch's time")
    return Check(name, abs(time_us - trace_us) <= allowed_us, detail)
