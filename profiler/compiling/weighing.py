"""Whether a convolution runs on a winner, and how many of the steps after it the winner takes.

The rival is Inductor, which calls torch's convolution and computes all the steps in at most one
more pass over the result. A fused problem's own baseline is eager torch, so it cannot serve.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import fx
from torch._subclasses.fake_tensor import unset_fake_temporarily

from ckprof.ops import Problem
from ckprof.profiler.api.choosing import Chooser
from ckprof.profiler.compiling.matching import BACKWARD, FORWARD, Job, aten, value_of
from ckprof.profiler.serving.budget import elementwise_us, launching_us
from ckprof.profiler.serving.choice import Choice, choice_of, wants_determinism
from ckprof.profiler.serving.operator import run
from ckprof.profiler.store.entry import Entry

# The host's costs in microseconds, in Inductor's code: torch's convolution, a kernel of Inductor's,
# and a winner of one kernel.
_TORCH_US, _PASS_US, _WINNER_US = 18.0, 8.0, 16.0
# Inductor computes a step inside most of its users. For these it first writes the result out.
_READ_MEMORY = (
    *(run, FORWARD, BACKWARD, "output", aten.mm.default, aten.addmm.default, aten.bmm.default),
    *(torch.ops.prims._low_memory_max_pool_with_offsets.default, aten.avg_pool2d.default),
)


class Verdict(NamedTuple):
    """`choice` computes the convolution and its first `steps`.

    Its entry's `vendor_us` is Inductor's time, and `host_us` is what it adds to the host's.
    """

    choice: Choice
    steps: int = 0
    host_us: float | None = None


class _Offer(NamedTuple):
    steps: int
    entry: Entry
    saves_pass: bool


class Scales:
    """Profiles a graph's jobs. With `graphed`, they will be replayed, and cost the host nothing."""

    def __init__(self, chooser: Chooser, jobs: Sequence[Job], graphed: bool) -> None:
        self._chooser, self._graphed = chooser, graphed
        self._choices: dict[torch.device, dict[Problem, Choice]] = {}
        for device in dict.fromkeys(job.device for job in jobs if job.problem):
            chains = [job.problems() for job in jobs if job.problem and job.device == device]
            # A shorter chain competes if it is stored, as the bias that `accelerate` fuses is.
            shorter = (problem for chain in chains for problem in chain[1:-1])
            ends = (problem for chain in chains for problem in (chain[0], chain[-1]))
            with unset_fake_temporarily():
                stored = chooser.choose(shorter, device, profile=False)
                self._choices[device] = stored | chooser.choose(ends, device)

    def weigh(self, job: Job) -> Verdict:
        """The users of its chain must have been rewritten already."""
        if not job.problem:
            return Verdict(Choice(job.refused))
        choices = [self._choices[job.device][problem] for problem in job.problems()]
        refusals = []
        for offer in sorted(_offers(job, choices), key=self._merit, reverse=True):
            verdict = self._verdict(offer, choices[offer.steps], job.device)
            if verdict.choice.chosen:
                return verdict
            refusals.append(verdict)
        return refusals[0] if refusals else Verdict(choices[0])

    def _merit(self, offer: _Offer) -> tuple[bool, float]:
        gain = offer.steps if self._chooser.force else offer.entry.gain_us
        return bool(offer.entry.instance), gain

    def _verdict(self, offer: _Offer, choice: Choice, device: torch.device) -> Verdict:
        entry, force = offer.entry, self._chooser.force
        if wants_determinism() and not entry.deterministic:
            return Verdict(Choice("its winner is not deterministic", entry))
        # The chooser has tried to load it, unless it lost to eager torch.
        if not (force or choice.chosen) and choice.entry and not choice.entry.why_torch:
            return Verdict(replace(choice, entry=entry))
        if not force:
            with unset_fake_temporarily():
                choice = choice_of(entry, device, force, self._chooser.plugins)
        if not choice.kernel:
            return Verdict(replace(choice, entry=entry))
        own_us = _WINNER_US + launching_us(choice.kernel, entry)
        more_us = 0.0 if self._graphed else own_us - _TORCH_US - _PASS_US * offer.saves_pass
        # A GPU hides the host's work behind a kernel that takes longer. A CPU has to gain it back.
        hidden = own_us < (entry.time_us or 0) if device.type == "cuda" else more_us < entry.gain_us
        if not (force or hidden or more_us <= 0):
            reason = f"the host's cost of {more_us:.0f} µs a call outweighs the gain"
            return Verdict(Choice(reason, entry), host_us=more_us)
        reason = f"forced, though {entry.why_torch}" if entry.why_torch else "faster than torch"
        return Verdict(replace(choice, reason=reason, entry=entry), offer.steps, more_us)


def _offers(job: Job, choices: Sequence[Choice]) -> list[_Offer]:
    """Each known way to run it, with Inductor's time in the place of eager torch's."""
    plain_us = choices[0].entry and choices[0].entry.vendor_us
    offers = []
    for steps, choice in enumerate(choices):
        if entry := choice.entry:
            saves_pass = steps > 0 and _is_written_out(job, steps)
            # Eager torch adds a bias in a pass of its own too.
            alike = saves_pass and str(entry.problem.fused) == "bias"
            rival_us = entry.vendor_us if alike else None
            if plain_us:
                rival_us = plain_us + saves_pass * _pass_us(job, steps)
            offers.append(_Offer(steps, replace(entry, vendor_us=rival_us), saves_pass))
    return offers


def _is_written_out(job: Job, steps: int) -> bool:
    """Whether Inductor would spend a pass on these steps alone."""
    result = job.result_after(steps)
    # It also stores what has several users and reads more than four tensors.
    shared = len(result.users) > 1 and any(step.name == "bnorm" for step in job.steps[:steps])
    return shared or _is_read_from_memory(result)


def _is_read_from_memory(node: fx.Node) -> bool:
    return any(
        _is_read_from_memory(user)
        if getattr(user.target, "is_view", False)
        else user.target in _READ_MEMORY
        for user in node.users
    )


def _pass_us(job: Job, steps: int) -> float:
    """The least that the pass could take. On a CPU it counts as free."""
    tensors = 2 + any(step.name == "add" for step in job.steps[:steps])
    moved_bytes = tensors * value_of(job.result).nbytes
    return elementwise_us([moved_bytes], job.device) if job.device.type == "cuda" else 0.0
