"""A run's results as they come: its files, what they already held, and its exit code."""

import contextlib
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Self, TypeVar

from ckprof.ops import InputError, Problem
from ckprof.profiler.core.baseline import losses_of
from ckprof.profiler.core.notes import note, warn
from ckprof.profiler.core.offers import Report
from ckprof.profiler.core.row import PASSING, Result
from ckprof.profiler.core.settings import Settings
from ckprof.profiler.results.files import OutputFile, ResultsFile
from ckprof.profiler.results.junit import holds_rows, junit_of_rows
from ckprof.profiler.run.session import Session, as_run
from ckprof.profiler.spread.fleet import Fleet
from ckprof.profiler.sweep import resume
from ckprof.profiler.sweep.options import Options
from ckprof.profiler.sweep.saving import config_of, holds_winners

File = TypeVar("File", bound=OutputFile)


class Recorder:
    """Making one runs every check that needs no device, and sets aside the files to overwrite.

    A file to resume is not changed before `begin`.
    """

    def __init__(self, options: Options, settings: Settings, sources: Sequence[str]) -> None:
        _check_paths(options, sources)
        self._reports: dict[Problem, Report] = {}
        self._unbuildable: set[str] = set()
        self._planned: list[Problem] | None = None
        with contextlib.ExitStack() as stack:
            self._all = _open(stack, ResultsFile, options.csv)
            self._best = _open(stack, ResultsFile, options.best_csv)
            self._junit = _open(stack, OutputFile, options.junit)
            self._config = _open(stack, OutputFile, options.save_config)
            files = filter(None, (self._all, self._best) if options.resume else ())
            self._stored = {file: _stored_in(file, settings) for file in files}
            self._check_winners()
            for file in filter(None, (self._all, self._best, self._junit, self._config)):
                stack.callback(_say_where_it_went, file)
                if options.overwrite:
                    file.set_aside()
            self._files = stack.pop_all()
        self._adopt()

    def _check_winners(self) -> None:
        if self._best in self._stored:
            best = self._stored[self._best]
            resume.check_winners(best)
            if best.rows and self._all and self._all.created:
                raise best.refusal(
                    f"{self._all.path} does not exist, and best rows cannot make it;"
                    " resume without --csv"
                )

    def _adopt(self) -> None:
        """The full file, if there is one, says what is finished."""
        for stored in list(self._stored.values())[:1]:
            self._reports = {key: Report(key, [], rows) for key, rows in stored.rows.items()}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *exception: object) -> None:
        with self._files:
            if self._junit and self._planned is not None:
                unfinished = [p for p in self._planned if p not in self._reports]
                # If the disk is full, the first complaint is the one to show.
                with contextlib.suppress(*([InputError] if kind else [])):
                    self._junit.write(junit_of_rows(self._rows(), unfinished))
                    if self._reports:
                        self._junit.discard_backup()
            if self._config and self._planned is not None and any(r.best for r in self._rows()):
                with contextlib.suppress(*([InputError] if kind else [])):
                    self._config.set_aside()
                    self._config.write(config_of(self._reports.values()))
                    self._config.discard_backup()

    def begin(self, problems: Sequence[Problem], devices: Session | Fleet) -> list[Problem]:
        """The problems still to measure, with any whose incomplete rows were cut from a file."""
        cut = self._resume(devices) if self._stored else []
        if self._junit:
            self._junit.set_aside()
        unfinished = [p for p in dict.fromkeys([*problems, *cut]) if p not in self._reports]
        self._planned = unfinished
        if self._reports:
            note(f"note: {len(self._reports)} problems are done, and {len(unfinished)} to measure")
            self._comment_on_resumed(devices)
        return unfinished

    def _resume(self, devices: Session | Fleet) -> list[Problem]:
        for stored in self._stored.values():
            stored.check_device(devices.environment.target.name)
            stored.check_code(devices.environment.code)
        full, best = (self._stored[file] if file else None for file in (self._all, self._best))
        cut = resume.drop_torn(full, devices.offers) if full else []
        cut += resume.drop_unbacked(best, full) if full and best else []
        # Cut the best rows' file first, so that a kill leaves no winner that the full file lacks.
        for file, stored in reversed(self._stored.items()):
            file.keep(stored.size)
        self._adopt()
        if self._best and best:
            self._best.write_rows(r for r in self._rows() if r.best and r.problem not in best.rows)
        return cut

    def _comment_on_resumed(self, devices: Session | Fleet) -> None:
        rows = self._rows()
        now = {"versions": devices.environment.versions, "label": devices.settings.label.strip()}
        for column, value in now.items():
            if others := {getattr(row, column) for row in rows} - {value}:
                warn(f"earlier rows have {column} {min(others)!r}; new ones, {value!r}")
        if failed := sum(row.status not in PASSING for row in rows):
            note(f"note: {failed} of the earlier rows are failures, which are not tried again")
        if not self._all:
            note("note: best rows do not show whether another instance failed on their problems")

    def record(self, report: Report) -> None:
        self._reports[report.problem] = report
        if self._all:
            self._all.write_rows(report.rows)
        if self._best:
            self._best.write_rows(row for row in report.rows if row.best)
        for file in filter(None, (self._all, self._best)):
            if self._all or report.best:
                file.discard_backup()
        for row in report.rows:
            subject = f"{row.key} on {row.problem.name}" if row.instance else row.problem.name
            if row.status not in PASSING:
                note(f"{row.status}: {subject}: {row.reason}\n  repeat with: {row.command}")
            elif row.reason:
                note(f"note: {subject}: {row.reason}")
        unbuildable = {
            f"{offer.name} is left out: {offer.why_not}"
            if offer.optional
            else f"{offer.why_not}. Its instances that fail to build are left out"
            for offer in report.offers
            if offer.unbuildable
        }
        for warning in sorted(unbuildable - self._unbuildable):
            warn(warning)
        self._unbuildable |= unbuildable
        for warning in (*report.warnings, *losses_of(report.rows[0])):
            warn(warning)

    def in_order_of(self, problems: Sequence[Problem]) -> list[Report]:
        """Every report. Those of a resumed file's other problems come last."""
        return [self._reports[problem] for problem in dict.fromkeys([*problems, *self._reports])]

    def _rows(self) -> list[Result]:
        return [row for report in self._reports.values() for row in report.rows]

    @property
    def exit_code(self) -> int:
        return int(any(row.status not in PASSING for row in self._rows()))


def _check_paths(options: Options, sources: Sequence[str]) -> None:
    read = (*sources, *options.plugin, *options.config)
    inputs = {os.path.realpath(path) for path in map(str, read)}
    taken: dict[str, str] = {}
    for option, path in options.outputs.items():
        real = os.path.realpath(path)
        if (other := taken.setdefault(real, option)) != option:
            raise InputError(f"{other} and {option} must be different files")
        if path == "-" or not os.path.lexists(path):
            continue
        if real in inputs:
            raise InputError(f"{path} is an input of this run; write the results elsewhere")
        if not Path(path).is_file() or options.overwrite:
            continue
        if options.resume and option == "--junit" and not holds_rows(path):
            raise InputError(f"{path} is not the JUnit file of an earlier run, and would be lost")
        if options.resume and option == "--save-config" and not holds_winners(path):
            raise InputError(f"{path} was not written by --save-config, and would be lost")
        if not options.resume:
            resuming = ", or --resume to complete it" if option.endswith("csv") else ""
            raise InputError(f"{path} exists; pass --overwrite to replace it{resuming}")


def _say_where_it_went(file: OutputFile) -> None:
    if file.backup:
        note(f"note: this run has no rows for {file.path}; its old contents are in {file.backup}")


def _open(stack: contextlib.ExitStack, kind: type[File], path: str | None) -> File | None:
    return None if path is None else stack.enter_context(contextlib.closing(kind(path)))


def _stored_in(file: ResultsFile, settings: Settings) -> resume.Stored:
    if not file.regular:
        raise InputError(f"cannot resume {file.path}: it is not a regular file")
    stored = resume.Stored(file.path)
    stored.check_settings(as_run(settings).summary())
    return stored
