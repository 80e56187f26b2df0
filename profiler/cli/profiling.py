"""The profiling commands: run a session, store its rows and print them in either dialect."""

import contextlib
import os
from collections.abc import Iterator, Sequence
from dataclasses import replace

import click

from ckprof.ops import InputError, Problem, Signature
from ckprof.profiler.cli import positional, tables, upstream
from ckprof.profiler.cli.options import Options
from ckprof.profiler.cli.reading import read_problems
from ckprof.profiler.cli.terminal import note, print_lines, printable, progress_bar
from ckprof.profiler.operations import Operation
from ckprof.profiler.results.files import ResultsFile
from ckprof.profiler.results.row import PASSING
from ckprof.profiler.session import Report, Session, check_problems
from ckprof.profiler.settings import Settings
from ckprof.profiler.shapes.sources import Overrides


class Recorder:
    """The CSV files of a run, and whether anything in it failed."""

    def __init__(
        self, stack: contextlib.ExitStack, options: Options, sources: Sequence[str]
    ) -> None:
        paths = [path for path in (options.csv, options.best_csv) if path is not None]
        if len({os.path.realpath(path) for path in paths}) < len(paths):
            raise InputError("--csv and --best-csv must be different files")
        read = (*sources, *options.plugins, *options.configs)
        inputs = {os.path.realpath(str(path)) for path in read}
        for path in paths:
            if path != "-" and os.path.lexists(path) and os.path.realpath(path) in inputs:
                raise InputError(f"{path} is an input of this run; write the results elsewhere")
        self._all, self._best = (
            None if path is None else stack.enter_context(ResultsFile(path, options.overwrite))
            for path in (options.csv, options.best_csv)
        )
        self.exit_code = 0

    def record(self, report: Report) -> None:
        if self._all:
            self._all.write(report.rows)
        if self._best:
            self._best.write(row for row in report.rows if row.best)
        for row in report.rows:
            subject = f"{row.instance} on {row.problem.name}" if row.instance else row.problem.name
            if row.status not in PASSING:
                self.exit_code = 1
                note(f"{row.status}: {subject}: {row.reason}\n  repeat with: {row.command}")
            elif row.reason:
                note(f"note: {subject}: {row.reason}")


@contextlib.contextmanager
def opened(settings: Settings) -> Iterator[Session]:
    with Session(settings) as session:
        if settings.device == "auto" and not session.environment.target.is_gpu:
            note("note: no GPU was found, so this runs on the CPU, with the CPU instances")
        if settings.device == "interpreter":
            note("note: the interpreter verifies the portable kernels; nothing is timed")
        for warning in session.environment.warnings:
            note(f"warning: {warning}")
        if session.settings.timed and settings.data != "random":
            note(f"note: timing on {settings.data} flatters the time: such data draws less power")
        yield session


def run_shapes(
    sources: Sequence[str], overrides: Overrides, default_pool: str, options: Options
) -> int:
    problems = read_problems(sources, options.lines, overrides)
    settings = options.settings(default_pool)
    check_problems(problems, settings)
    with contextlib.ExitStack() as stack:
        recorder = Recorder(stack, options, sources)
        session = stack.enter_context(opened(settings))
        if options.list_instances:
            return _list_instances(session, problems)
        reports = []
        with progress_bar(len(problems)) as bar:
            running = stack.enter_context(contextlib.closing(session.run(problems)))
            for done, problem in enumerate(problems):
                bar.update(bar.task_ids[0], description=printable(problem.name), completed=done)
                reports.append(next(running))
                recorder.record(reports[-1])
    target = session.environment.target
    if options.prints and len(reports) == 1 and not sources:
        tables.print_ranking(reports[0], target)
    elif options.prints:
        tables.print_winners(reports, target)
    return recorder.exit_code


def _list_instances(session: Session, problems: Sequence[Problem]) -> int:
    for problem in problems:
        if len(problems) > 1:
            click.echo(printable(f"{problem.name}: {problem.shape_text} ({problem.signature})"))
        offers = [offer for offer in session.offers(problem) if not offer.why_not]
        print_lines(f"[{offer.index}] {offer.name}" for offer in offers)
        if not offers:
            note(f"note: no instance supports {problem.name}")
    return 0


def _check_fusion(operation: Operation, signature: Signature, options: Options) -> None:
    """In the positional form the operation says what is fused, and `--fuse` only gives values."""
    if options.fused and options.fused.name != signature.fused:
        raise InputError(
            f"--fuse {options.fused} contradicts the positional form of {operation.name}, which"
            f" fuses {signature.fused or 'nothing'}; use --shape with --fuse"
        )


def run_positional(operation: Operation, words: Sequence[str], options: Options) -> int:
    call = positional.parse(operation, words, options)
    _check_fusion(operation, call.problem.signature, options)
    problem = replace(call.problem, fused=options.fused or call.problem.fused)
    settings = call.settings
    check_problems([problem], settings)
    with contextlib.ExitStack() as stack:
        recorder = Recorder(stack, options, ())
        session = stack.enter_context(opened(settings))
        if options.prints:
            print_lines(upstream.descriptor_lines(operation, problem))
        if options.list_instances:
            offers = session.offers(problem)
            if operation.pool != "tile":
                click.echo(f"ckProfiler found {len(offers)} instances")
            print_lines(upstream.listing_lines(offers))
            return 0
        (report,) = session.run([problem])
        recorder.record(report)

        def dump(name: str) -> list[list[float]]:
            session.worker.load(problem)
            return session.worker.ask("dump", name)

        if options.prints:
            everyone = session.offers(problem, chosen=False) if options.instances else None
            lines = upstream.result_lines(operation, report, everyone, dump if call.log else None)
            print_lines(lines)
    return recorder.exit_code


def list_for_signature(operation: Operation, words: Sequence[str], options: Options) -> int:
    """ckProfiler's `OP DTYPE LAYOUT NDIM --instances`."""
    signature = positional.parse_signature(operation, words, options)
    _check_fusion(operation, signature, options)
    if options.csv or options.best_csv or options.instances:
        raise InputError("--instances only lists names; it takes no CSV file and no --instance")
    with opened(replace(options.settings(operation.pool), timed=False)) as session:
        names = session.worker.ask("names", signature)
    print_lines(names)
    if not names:
        note(f"note: no instance is registered for {signature}")
    return 0
