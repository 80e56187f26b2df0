"""Choose what runs each of a model's problems: from the store, profiling what it lacks."""

import os
import sys
import warnings
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path

import torch

from ckprof.instances.library import plugins
from ckprof.ops import InputError, Problem
from ckprof.profiler.api.handover import registered_as_plugins
from ckprof.profiler.core.notes import note
from ckprof.profiler.core.offers import Report
from ckprof.profiler.measure.outcomes import Failure
from ckprof.profiler.serving.choice import (
    Choice,
    FallbackWarning,
    capturing,
    choice_of,
    conditions_on,
)
from ckprof.profiler.store.entry import SEARCHES, Conditions, Entry, entries_of
from ckprof.profiler.store.folder import Store
from ckprof.profiler.sweep.devices import opened
from ckprof.profiler.sweep.options import Options
from ckprof.profiler.sweep.recorder import Recorder
from ckprof.profiler.sweep.sweep import record_each, settings_for

File = str | os.PathLike[str]
_loaded_code: dict[Path, str] = {}


class Chooser:
    """It takes `accelerate`'s keywords, and refuses a bad one at once."""

    def __init__(
        self,
        *,
        store: File | None = None,
        profile: bool = True,
        force: bool = False,
        search: str = "quick",
        plugin: File | Iterable[File] = (),
    ) -> None:
        self.force, self._profiles = bool(force), bool(profile)
        self._store = Store(store)
        options = Options(search=search, plugin=plugin)  # type: ignore[arg-type]
        for path in options.plugin:
            _load(path)
        self.plugins: tuple[Path, ...] = (*options.plugin, *registered_as_plugins())
        self._options = replace(options, plugin=self.plugins)

    def choose(
        self, problems: Iterable[Problem], device: torch.device, profile: bool = True
    ) -> dict[Problem, Choice]:
        """By the device's time alone. `device` is a tensor's, so a GPU has its index."""
        distinct = list(dict.fromkeys(problems))
        conditions = conditions_on(device, self.plugins)
        entries = self._stored(distinct, conditions)
        why = "it is not in the store"
        if profile and self._profiles and self._lacking(distinct, entries):
            if capturing(device):
                why += ", and nothing is profiled during graph capture"
            elif failure := self._fill(distinct, entries, device, conditions):
                why = f"profiling failed: {failure}"
                warnings.warn(f"{why}; torch runs the rest", FallbackWarning, stacklevel=2)
        return {
            problem: choice_of(entries[problem], device, self.force, self.plugins)
            if problem in entries
            else Choice(why)
            for problem in distinct
        }

    def _stored(self, problems: Iterable[Problem], conditions: Conditions) -> dict[Problem, Entry]:
        return {p: entry for p in problems if (entry := self._store.get(p, conditions))}

    def _lacking(self, problems: Sequence[Problem], entries: dict[Problem, Entry]) -> list[Problem]:
        enough = SEARCHES[SEARCHES.index(self._options.search or "quick") :]
        return [p for p in problems if p not in entries or entries[p].search not in enough]

    def _fill(
        self,
        problems: Sequence[Problem],
        entries: dict[Problem, Entry],
        device: torch.device,
        conditions: Conditions,
    ) -> Failure | InputError | None:
        folder = self._store.folder
        with self._store.taking_turn(lambda: note(f"ckprof: another process is filling {folder}")):
            entries |= self._stored(problems, conditions)
            if not (lacking := self._lacking(problems, entries)):
                return None
            note(f"ckprof: profiling {len(lacking)} convolutions on {device}, to keep in {folder}")
            if device.type == "cuda":
                # The worker process needs the device's memory, and its time.
                torch.cuda.synchronize(device)
                torch.cuda.empty_cache()
            options = replace(self._options, device=str(device))
            try:
                settings = settings_for(lacking, options, "all")
                with _Keeper(options, settings, ()) as keeper, opened(settings) as session:
                    keeper.keep_in(self._store, conditions, entries, len(lacking))
                    record_each(session, keeper.begin(lacking, session), keeper)
            except (Failure, InputError) as failure:
                return failure
        return None


def _load(plugin: Path) -> None:
    """A file runs once here, but anew in each worker, which would verify other code than runs."""
    plugins.load_plugin(plugin)
    code = conditions_on(torch.device("cpu"), [plugin]).code
    if _loaded_code.setdefault(plugin.resolve(), code) != code:
        raise InputError(f"{plugin} has changed since this process loaded it; start a new one")


class _Keeper(Recorder):
    """Stores each problem as it is finished, so that an interrupted run loses only one."""

    def keep_in(
        self, store: Store, conditions: Conditions, entries: dict[Problem, Entry], total: int
    ) -> None:
        self._store: Store | None = store
        self._conditions, self._entries, self._total, self._done = conditions, entries, total, 0

    def record(self, report: Report) -> None:
        super().record(report)
        self._done, problem = self._done + 1, report.problem
        # The progress bar shows only on a terminal.
        if not sys.stderr.isatty():
            note(f"ckprof: {self._done}/{self._total} {problem.name} {problem.direction}")
        for measured in entries_of(report.rows):
            # A more thorough search that was cut short must not cost the problem its winner.
            if measured.search == "partial" and _still_stands(self._entries.get(problem), report):
                continue
            entry = self._entries[problem] = replace(measured, conditions=self._conditions)
            try:
                if self._store:
                    self._store.put(entry)
            except InputError as error:
                self._store = None
                warnings.warn(f"{error}; the next process will profile again", stacklevel=2)


def _still_stands(entry: Entry | None, report: Report) -> bool:
    wrong = {row.instance for row in report.rows if row.status == "wrong"}
    return bool(entry and entry.time_us and entry.vendor_us and entry.instance not in wrong)
