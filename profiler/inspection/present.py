"""Inspect on a GPU: verify and time as a sweep does, then trace that launch kernel by kernel."""

import contextlib
from dataclasses import replace

from ckprof.ops import InputError, Problem
from ckprof.profiler.core.offers import Report
from ckprof.profiler.core.row import Result
from ckprof.profiler.core.settings import Settings
from ckprof.profiler.inspection.limits import Roofs, findings_of
from ckprof.profiler.inspection.nsight import profiled
from ckprof.profiler.inspection.subject import Inspection, accepting
from ckprof.profiler.measure.outcomes import Failure
from ckprof.profiler.run.session import Session
from ckprof.profiler.sweep.devices import opened
from ckprof.profiler.workers.requests import FindCandidates, ListKernels, MeasureCeilings
from ckprof.profiler.workers.worker import gpu_models

_NO_GPU = "inspect shows GPU kernels; with no GPU, name one to compile for, as in --target sm_90"


def inspect_here(problem: Problem, settings: Settings, listed: bool, ncu: str | None) -> Inspection:
    """Of several instances, the fastest. If `listed`, each kernel has its IR and assembly."""
    if settings.device in ("cpu", "interpreter"):
        raise InputError(_NO_GPU)
    settings = replace(settings, device=settings.device.replace("auto", "cuda"))
    with contextlib.ExitStack() as stack:
        try:
            session = stack.enter_context(opened(settings))
        except InputError:
            if gpu_models():
                raise
            raise InputError(_NO_GPU) from None
        target, worker = session.environment.target, session.worker
        if ncu and target.kind != "cuda":
            raise InputError(f"--ncu is for NVIDIA's GPUs, and this is {target.name}")
        limit_s = settings.time_limit_s(problem, target)
        candidates = worker.ask(FindCandidates(problem), limit_s)
        accepting(candidates.offers, problem, target)
        report = session.measure(candidates)
        row = _row_to_inspect(report)
        offer = next(offer for offer in report.offers if offer.key == row.key)
        candidates = session.reloaded()
        kernels = worker.ask(ListKernels(row.key, listed), limit_s)
        findings = findings_of(kernels, problem, target, _roofs(session, problem))
    found = Inspection(problem, target, offer, findings, row)
    try:
        # The worker has left the device by now.
        return replace(found, nsight=profiled(ncu, candidates, row.key, settings)) if ncu else found
    except Failure as failure:
        return replace(found, failure=failure)


def _row_to_inspect(report: Report) -> Result:
    """A wrong kernel can still be looked at."""
    row = report.best or min(report.rows, key=lambda row: row.status != "wrong")
    if not (row.best or row.status == "wrong"):
        raise Failure(row.status, f"{row.key or row.problem.name}: {row.status}: {row.reason}")
    return row


def _roofs(session: Session, problem: Problem) -> Roofs | None:
    try:
        return Roofs(*(session.worker.ask(MeasureCeilings(t)) for t in (problem.dtype, "fp32")))
    except Failure:
        return None
