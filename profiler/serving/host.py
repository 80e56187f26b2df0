"""How fast this host feeds a GPU, beside the one whose costs the budget holds."""

import functools
import math
import statistics
import time

import torch

from ckprof.profiler.serving.choice import wants_determinism

_USUAL_LAUNCH_US = 8.0
# One host's times vary by about 8%, and a layer should not move from one process to the next.
_GRADE = 1.25
# Together they fit in CUDA's queue, so the host never waits for the device.
_TURNS, _LAUNCHES = 7, 100


def slowness(device: torch.device) -> float:
    """The factor on each of the host's costs. A run that must be repeatable cannot time it."""
    if device.type != "cuda" or wants_determinism():
        return 1.0
    return _GRADE ** round(math.log(launch_us(device) / _USUAL_LAUNCH_US, _GRADE))


@functools.cache
def launch_us(device: torch.device) -> float:
    """The host's time for one of torch's simplest operations."""
    tensor, turns = torch.ones(1, device=device), []
    # This waits for the device's earlier work.
    tensor.item()
    for _ in range(_TURNS):
        started = time.perf_counter()
        for _ in range(_LAUNCHES):
            torch.relu(tensor)
        turns.append(time.perf_counter() - started)
    return 1e6 * statistics.median(turns) / _LAUNCHES
