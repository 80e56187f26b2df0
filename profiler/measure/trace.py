"""What a launch really does on a GPU, from the driver's own trace (CUPTI, or roctracer)."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch.profiler import ProfilerActivity, profile

from ckprof.instances import Launch
from ckprof.profiler.measure.timer import hold_stream

_DELAY_KERNEL = "spin_kernel"
_GATE_US = 20_000


@dataclass(frozen=True)
class Operation:
    """A kernel, copy or fill."""

    name: str
    stream: int
    start_us: float
    end_us: float


@dataclass(frozen=True)
class Footprint:
    """`contained` means that two events on the current stream enclose all of the launch's work."""

    launches: int | None
    contained: bool


def traced(work: Callable[[], object]) -> list[Operation]:
    """The device operations of `work`, in order of their start. Empty if tracing is unavailable."""
    torch.cuda.synchronize()
    with warnings.catch_warnings(action="ignore"):
        with profile(activities=[ProfilerActivity.CUDA]) as trace:
            work()
            torch.cuda.synchronize()
        events = trace.events() or []
    operations = [
        Operation(
            event.name, event.device_resource_id, event.time_range.start, event.time_range.end
        )
        for event in events
        if event.device_type == torch.autograd.DeviceType.CUDA
    ]
    return sorted(operations, key=lambda operation: operation.start_us)


def footprint_of(launch: Launch) -> Footprint:
    """Trace one launch between two delays, which stand where the timer's events would."""
    stream = torch.cuda.current_stream()
    gate = torch.cuda.Event()
    ahead = []

    def bracketed() -> None:
        hold_stream(_GATE_US)
        gate.record(stream)
        launch()
        with torch.cuda.stream(stream):
            hold_stream(1)
        ahead.append(not gate.query())

    operations = traced(bracketed)
    delays = [operation for operation in operations if _DELAY_KERNEL in operation.name]
    own = [operation for operation in delays if operation.stream == delays[0].stream]
    if len(own) < 2:
        return Footprint(None, contained=False)
    opens, closes = own[0], own[-1]
    foreign = [operation for operation in operations if operation.stream != opens.stream]
    enclosed = all(opens.end_us <= op.start_us and op.end_us <= closes.start_us for op in foreign)
    # If the host fell behind, the other stream may have been enclosed by luck.
    return Footprint(len(operations) - 2, contained=not foreign or (enclosed and ahead[0]))
