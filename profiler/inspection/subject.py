"""What is inspected, and what comes of it."""

from collections.abc import Sequence
from dataclasses import dataclass

from ckprof.instances import Target
from ckprof.ops import InputError, Problem
from ckprof.profiler.core.offers import Offer
from ckprof.profiler.core.row import Result
from ckprof.profiler.inspection.limits import Finding
from ckprof.profiler.inspection.nsight import NsightReport
from ckprof.profiler.measure.outcomes import Failure


@dataclass(frozen=True)
class Inspection:
    """`row` is the verdict and the time of the whole launch, if there was a device.

    A `failure` of Nsight Compute leaves the rest standing.
    """

    problem: Problem
    target: Target
    offer: Offer
    findings: list[Finding]
    row: Result | None = None
    nsight: NsightReport | None = None
    failure: Failure | None = None


def accepting(offers: Sequence[Offer], problem: Problem, target: Target) -> list[Offer]:
    """Raises InputError, with the instances' reasons, if there is none."""
    if accepted := [offer for offer in offers if not offer.why_not]:
        return accepted
    reasons = list(dict.fromkeys(str(offer.why_not) for offer in offers))
    who = f"{offers[0].name} cannot" if len(offers) == 1 else "no such instance can"
    why = "; ".join(reasons[:3]) or f"none is registered for {problem.signature}"
    raise InputError(f"{who} run this problem on {target.name}: {why}")
