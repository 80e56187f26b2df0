"""What a launch really does on a GPU, from the driver's own trace (CUPTI, or roctracer)."""

import json
import math
import tempfile
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch.profiler import ProfilerActivity, profile

from ckprof.instances import Launch
from ckprof.instances.core.costs import Resources, most_of
from ckprof.profiler.measure.timer import hold_stream

_DELAY_KERNEL = "spin_kernel"
_ON_DEVICE = ("kernel", "gpu_memcpy", "gpu_memset")
_GATE_US, _QUEUE_US = 20_000, 2_000


@dataclass(frozen=True)
class Operation:
    """A kernel, copy or fill. Only a kernel has a `grid`, `threads` and `resources`."""

    name: str
    stream: int
    start_us: float
    end_us: float
    grid: tuple[int, ...]
    threads: int | None
    resources: Resources


@dataclass(frozen=True)
class Footprint:
    """`contained` means that two events on the current stream enclose all of the launch's work."""

    launches: int | None
    contained: bool
    resources: Resources


def traced(work: Callable[[], object]) -> list[Operation]:
    """The device operations of `work`, in order of their start. Empty if tracing is unavailable."""
    torch.cuda.synchronize()
    with warnings.catch_warnings(action="ignore"), tempfile.TemporaryDirectory() as folder:
        with profile(activities=[ProfilerActivity.CUDA]) as trace:
            work()
            torch.cuda.synchronize()
        # Only the exported trace has each kernel's grid and resources.
        trace.export_chrome_trace(str(path := Path(folder, "trace.json")))
        if not path.exists():
            return []
        # Names are written as they are, whatever bytes they hold.
        text = path.read_text(encoding="utf-8", errors="replace")
        return operations_in(json.loads(text, strict=False)["traceEvents"])


def operations_in(events: list[dict[str, Any]]) -> list[Operation]:
    operations = (_operation(event) for event in events if event.get("cat") in _ON_DEVICE)
    return sorted(operations, key=lambda operation: operation.start_us)


def _operation(event: dict[str, Any]) -> Operation:
    facts, start, end = event["args"], event["ts"], event["ts"] + event["dur"]
    grid = tuple(facts.get("grid", ()))
    threads = math.prod(facts["block"]) if "block" in facts else None
    resources = Resources(facts.get("registers per thread"), None, facts.get("shared memory"))
    return Operation(event["name"], facts["stream"], start, end, grid, threads, resources)


def traced_after(before: Callable[[], object], launch: Launch) -> list[Operation]:
    """The operations of `launch` alone. They queue behind a delay, so the host adds no gaps."""

    def work() -> None:
        before()
        torch.cuda.synchronize()
        hold_stream(_QUEUE_US)
        launch()

    operations = traced(work)
    delays = (place for place, each in enumerate(operations) if _DELAY_KERNEL in each.name)
    return operations[next(delays, len(operations)) + 1 :]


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
        return Footprint(None, False, Resources())
    opens, closes = own[0], own[-1]
    foreign = [operation for operation in operations if operation.stream != opens.stream]
    enclosed = all(opens.end_us <= op.start_us and op.end_us <= closes.start_us for op in foreign)
    # If the host fell behind, the other stream may have been enclosed by luck.
    contained = not foreign or (enclosed and ahead[0])
    used = [operation.resources for operation in operations if operation not in (opens, closes)]
    return Footprint(len(used), contained, most_of(used))
