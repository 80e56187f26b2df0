"""The kernels of one launch: what their binaries say, joined to what traces say."""

import statistics
from collections.abc import Iterator, Sequence
from dataclasses import replace

from ckprof.instances import BuiltInstance, Instance, Launch, Target
from ckprof.instances.core.costs import Kernel
from ckprof.ops import Problem
from ckprof.profiler.measure.trace import Operation


def compiled_kernels(
    instance: Instance,
    problem: Problem,
    target: Target,
    listed: bool,
    launch: Launch,
    absent: bool = False,
) -> list[Kernel]:
    """A built-in lists its own. A plugin's `launch` is called, which shows those that are Triton's.

    If the device is `absent`, nothing runs.
    """
    # The CPU instances need no Triton.
    from ckprof.instances.runtime import releases
    from ckprof.instances.runtime.binaries import kernel_of

    if isinstance(instance, BuiltInstance):
        calls = instance.calls(problem, target)
        return [kernel_of(c.compile(target), (c.programs,), c.work, listed) for c in calls]
    launches = releases.launches_of(launch, target if absent else None)
    return [kernel_of(binary, grid, listed=listed) for binary, grid in launches if all(grid)]


def timed_kernels(
    compiled: Sequence[Kernel], traces: Sequence[Sequence[Operation]]
) -> list[Kernel]:
    """Each traced operation with its median time, and its binary's facts if it has one.

    A trace can lose operations, so only those that show the usual sequence count.
    """
    sequences = [tuple(operation.name for operation in trace) for trace in traces]
    usual = statistics.mode([sequence for sequence in sequences if sequence] or [()])
    whole = [trace for trace, names in zip(traces, sequences, strict=True) if names == usual]
    times = map(statistics.median, zip(*map(_own_times_us, whole), strict=True))
    kernels, unseen = [], list(compiled)
    for operation, time_us in zip(whole[0], times, strict=True):
        kernel = Kernel(operation.name, operation.grid, operation.threads, operation.resources)
        # AMD's trace may end a kernel's name in `.kd`.
        if known := [k for k in unseen if k.name == operation.name.removesuffix(".kd")]:
            unseen.remove(kernel := known[0])
        kernels.append(replace(kernel, time_us=time_us))
    return kernels + unseen


def _own_times_us(trace: Sequence[Operation]) -> Iterator[float]:
    """A kernel that starts early waits for the one before it, which is not its own time."""
    ends: dict[int, float] = {}
    for operation in trace:
        start = max(operation.start_us, ends.get(operation.stream, operation.start_us))
        ends[operation.stream] = max(start, operation.end_us)
        yield ends[operation.stream] - start
