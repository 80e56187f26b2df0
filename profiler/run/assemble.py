"""Turn a finished search into rows."""

import shlex
from collections.abc import Sequence
from dataclasses import replace
from datetime import UTC, datetime

from ckprof.ops import Problem
from ckprof.profiler.ckprofiler.operations import OPERATIONS
from ckprof.profiler.core.baseline import NO_FLOOR
from ckprof.profiler.core.offers import Offer
from ckprof.profiler.core.row import Result
from ckprof.profiler.core.settings import Settings
from ckprof.profiler.measure.outcomes import VENDOR, Ceilings, Environment, Failure
from ckprof.profiler.run.search import Entrant, ranking


class Assembler:
    def __init__(self, problem: Problem, settings: Settings, environment: Environment) -> None:
        self._problem = problem
        self._settings = settings
        self._environment = environment

    def failed(self, failure: Failure) -> Result:
        """The single row of a problem on which no instance ran."""
        command = self._command(None)
        return replace(self._blank(), status=failure.status, reason=failure.reason, command=command)

    def rows(
        self,
        offers: Sequence[Offer],
        entrants: Sequence[Entrant],
        ceilings: Ceilings | Failure | None,
    ) -> list[Result]:
        vendor_us, vendor_note = self._baseline(entrants)
        if isinstance(ceilings, Failure):
            vendor_note, ceilings = f"{vendor_note}; {NO_FLOOR}{ceilings.reason}", None
        shared = replace(
            self._blank(),
            floor_us=ceilings.floor_us(self._problem) if ceilings else None,
            vendor_us=vendor_us,
            vendor_note=vendor_note,
        )
        ranked = ranking(entrants)
        by_name = {entrant.name: entrant for entrant in entrants}
        rows = [self._row(shared, offer, by_name[offer.key]) for offer in offers]
        return [_crowned(row, ranked) for row in rows]

    def _blank(self) -> Result:
        return Result(
            self._problem,
            device=self._environment.target.name,
            cache=self._settings.cache,
            settings=self._settings.summary(),
            versions=self._environment.versions,
            code=self._environment.code,
            waived=",".join(self._settings.waived),
            label=self._settings.label,
            timestamp=datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ"),
        )

    def _baseline(self, entrants: Sequence[Entrant]) -> tuple[float | None, str]:
        vendor = next((entrant for entrant in entrants if entrant.name == VENDOR), None)
        if vendor is None:
            return None, "none: --no-vendor" if self._settings.timed else "none: nothing was timed"
        if failure := vendor.failure:
            status = "none" if failure.status == "unsupported" else failure.status
            return None, f"{status}: {failure.reason}"
        notes = (vendor.look.note, vendor.samples.caveat)
        return vendor.samples.median_us, "; ".join(filter(None, notes))

    def _row(self, shared: Result, offer: Offer, entrant: Entrant) -> Result:
        row = replace(
            shared,
            instance=offer.name,
            family=offer.family,
            pool=offer.pool,
            split_k=offer.split_k,
            status="ok" if self._settings.verify else "unverified",
            launches=entrant.look.launches,
            registers=entrant.look.resources.registers,
            spill_bytes=entrant.look.resources.spill_bytes,
            shared_bytes=entrant.look.resources.shared_bytes,
            workspace_bytes=offer.workspace_bytes,
            deterministic=offer.deterministic,
            max_error=entrant.look.max_error,
            command=self._command(offer),
        )
        if failure := entrant.failure:
            error = failure.max_error
            return replace(row, status=failure.status, reason=failure.reason, max_error=error)
        if not entrant.timed:
            return row
        samples = entrant.samples
        time_us = samples.median_us
        return replace(
            row,
            reason=samples.caveat,
            time_us=time_us,
            noise_pct=samples.noise_pct,
            samples=len(samples.times_us),
            tflops=self._problem.flops / time_us / 1e6,
            gb_s=self._problem.bytes / time_us / 1e3,
            speedup=row.vendor_us / time_us if row.vendor_us else None,
            saved_us=self._problem.count * (row.vendor_us - time_us) if row.vendor_us else None,
            host_us=samples.host_us,
            throttled=samples.throttled,
        )

    def _command(self, offer: Offer | None) -> str:
        """What repeats one instance's row, or with no instance the whole problem."""
        problem, settings = self._problem, self._settings
        chosen = settings.selection
        pool = offer.pool if offer and offer.pool in chosen.pools else chosen.pools[0]
        kind = (problem.direction, pool)
        # A fused gradient has no instance, and only `sweep` would get as far as saying so.
        named = problem.direction == "fwd" or not problem.fused
        operations = (op for op in OPERATIONS if named and (op.direction, op.pool) == kind)
        words = [next((operation.name for operation in operations), "sweep")]
        shape = problem.shape_text
        shape += f" direction={problem.direction}" if words == ["sweep"] else ""
        shape += f" fused={problem.fused}" if problem.fused else ""
        words += ["--shape", shape, "--dtype", problem.dtype, "--layout", problem.layout]
        words += ["--device", self._environment.device]
        if offer:
            words += ["--instance", offer.name]
            words += ["--plugin", offer.plugin] if offer.plugin else []
        else:
            words += ["--pool", "all"] if len(chosen.pools) > 1 else []
            for option, values in (
                ("--instance", chosen.instances),
                ("--family", chosen.families),
                ("--exclude", chosen.excludes),
                ("--plugin", chosen.plugins),
                ("--config", chosen.configs),
                ("--max-workspace", {chosen.max_workspace} - {None}),
            ):
                words += [word for value in values for word in (option, str(value))]
            words += ["--deterministic"] if chosen.deterministic else []
            if settings.search == "tune":
                words += ["--search", "tune", "--budget", str(settings.budget)]
        split_k = offer.split_k if offer else chosen.split_k
        if problem.direction != "fwd" and split_k != "auto":
            words += ["--split-k", str(split_k)]
        usual = Settings(chosen)
        for option, name in (
            ("--cache", "cache"),
            ("--data", "data"),
            ("--seed", "seed"),
            ("--timeout", "timeout_s"),
        ):
            if getattr(settings, name) != getattr(usual, name):
                words += [option, str(getattr(settings, name))]
        words += [] if settings.verify else ["--no-verify"]
        words += ["--waive", ",".join(settings.waived)] if settings.waived else []
        words += [] if settings.vendor else ["--no-vendor"]
        return shlex.join(["ckprof", *words])


def _crowned(row: Result, ranked: Sequence[Entrant]) -> Result:
    if not ranked or row.key != ranked[0].name:
        return row
    best = ranked[0]
    rival = next((entrant for entrant in ranked if entrant.family != best.family), None)
    margin = 100 * (rival.samples.median_us / best.samples.median_us - 1) if rival else None
    return replace(row, best=True, margin_pct=margin)
