"""Whether a winner's gain on the device is worth what it costs the host.

A GPU works behind the host, so a step takes about as long as the slower of the two. Where that is
the device, the host has time to spare, and the layers that gain the most for it get that time.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from ckprof.instances import BuiltInstance
from ckprof.profiler.serving.choice import Choice
from ckprof.profiler.serving.host import slowness
from ckprof.profiler.serving.kernel import Kernel
from ckprof.profiler.serving.route import Decision
from ckprof.profiler.store.entry import Entry

# The host's costs in microseconds. Those of `prepare`, the cast and a function mode are estimates,
# and the rest were timed on an H100's host, whose `slowness` is 1.
# One operation of an eager model, with its share of the modules' Python.
_OPERATION_US = 27.0
# More than torch's convolution: a call, each further kernel or workspace, and autograd's Function.
_CALL_US, _LAUNCH_US, _AUTOGRAD_US = 1.0, 4.0, 50.0
# Going through `prepare`, as a plugin or a CPU instance does.
_PREPARE_US = 60.0
# The addition that a fused bias saves, and the cast of a weight that autocast would have kept.
_BIAS_US, _CAST_US = 10.0, 8.0
# A bias that autograd records costs more than torch's, because its gradient is summed in Python.
_BIAS_GRADIENT_US = 21.0
# A function mode: entering it, and each call under it.
_SCOPE_US, _FUNCTION_US = 8.0, 2.0
# The host's backward pass is about twice its forward one. The loss and the optimiser come on top.
_TRAINING_PASSES, _STEP_OPERATIONS = 3, 60
# The device's time outside the convolutions, over `elementwise_us` of the forward pass: the least
# among ten image models.
_INFERENCE_OVER_PEAK, _TRAINING_OVER_PEAK = 1.3, 4.5
_SHORTEST_KERNEL_US = 2.0
# A step's time is this norm of the host's and the device's. It is not just the larger of them,
# because a host that is barely ahead falls behind in the small layers, or after `loss.item()`.
_NORM = 12


class Claim(NamedTuple):
    """`functions` are its share of the calls under a function mode, if it needs one."""

    decision: Decision
    autocasts: bool
    functions: float | None


def settle(claims: Sequence[Claim], moved_bytes: Sequence[int], device: torch.device) -> None:
    """Set each decision's `host_us` and `eager`. `moved_bytes` are of the forward pass."""
    factor = slowness(device)
    for claim in claims:
        claim.decision.host_us = (factor * _host_us(claim, False), factor * _host_us(claim, True))
    decisions = [claim.decision for claim in claims]
    plain, recorded = (_afforded(decisions, moved_bytes, device, r) for r in (False, True))
    for decision in decisions:
        decision.eager = (id(decision) in plain, id(decision) in recorded)


def _choices(decision: Decision, records: bool) -> list[Choice]:
    return list(filter(None, decision.choices if records else decision.choices[:1]))


def gain_us(decision: Decision, records: bool) -> float:
    """On the device, in one call."""
    return sum(c.entry.gain_us for c in _choices(decision, records) if c.entry and c.chosen)


def _host_us(claim: Claim, records: bool) -> float:
    backward_us = _AUTOGRAD_US + _BIAS_GRADIENT_US * bool(claim.decision.call.bias)
    total = backward_us if records else _CAST_US * claim.autocasts
    if claim.functions is not None:
        total += _SCOPE_US + _FUNCTION_US * claim.functions
    for choice in _choices(claim.decision, records):
        if (kernel := choice.kernel) and choice.entry:
            total += launching_us(kernel, choice.entry, _CALL_US)
            total -= _BIAS_US * bool(kernel.problem.fused)
    return total


def launching_us(kernel: Kernel, entry: Entry, direct_us: float = 0.0) -> float:
    """What a winner's further kernels and workspace cost the host, and going through `prepare`.

    One that goes directly to CUDA's driver costs `direct_us` in place of the last.
    """
    direct = isinstance(kernel.instance, BuiltInstance) and kernel.device.type == "cuda"
    more = (entry.launches or 1) - 1 + bool(kernel.workspace_bytes)
    return _LAUNCH_US * more + (direct_us if direct and not torch.version.hip else _PREPARE_US)


def _afforded(
    decisions: Sequence[Decision], moved_bytes: Sequence[int], device: torch.device, records: bool
) -> set[int]:
    gaining = [d for d in decisions if gain_us(d, records) > 0]
    if device.type != "cuda":
        return {id(d) for d in gaining if gain_us(d, records) > d.host_us[records]}
    host_us, device_us = pace_us(decisions, moved_bytes, device, records)
    afforded = set()
    for decision in sorted(gaining, key=lambda d: d.host_us[records] / gain_us(d, records)):
        host_then = host_us + decision.count * decision.host_us[records]
        device_then = device_us - decision.count * gain_us(decision, records)
        shorter = _step_us(host_then, device_then) < _step_us(host_us, device_us)
        if host_then <= host_us or (host_then < device_us and shorter):
            host_us, device_us = host_then, device_then
            afforded.add(id(decision))
    return afforded


def _step_us(host_us: float, device_us: float) -> float:
    return float((host_us**_NORM + device_us**_NORM) ** (1 / _NORM))


def pace_us(
    decisions: Sequence[Decision], moved_bytes: Sequence[int], device: torch.device, records: bool
) -> tuple[float, float]:
    """The host's and the device's time for a step of torch's. The device's errs short."""
    convolutions_us = sum(
        decision.count * (choice.entry.vendor_us or 0)
        for decision in decisions
        for choice in _choices(decision, records)
        if choice.entry
    )
    operations, over_peak = len(moved_bytes), _INFERENCE_OVER_PEAK
    if records and any(decision.trains for decision in decisions):
        operations = _TRAINING_PASSES * operations + _STEP_OPERATIONS
        over_peak = _TRAINING_OVER_PEAK
    others_us = over_peak * elementwise_us(moved_bytes, device)
    return operations * _OPERATION_US * slowness(device), others_us + convolutions_us


def elementwise_us(moved_bytes: Sequence[int], device: torch.device) -> float:
    """The least time of a kernel for each of these sizes, at the peak rate of a GPU's memory."""
    card: Any = torch.cuda.get_device_properties(device)
    # The clock is in kHz and the bus in bits, and memory moves data on both edges of the clock.
    bytes_per_us = 2 * card.memory_clock_rate * card.memory_bus_width / 8 / 1e3 or float("inf")
    return sum(max(size / bytes_per_us, _SHORTEST_KERNEL_US) for size in moved_bytes)
