"""The profiling commands: call the sweep, and print its rows as tables or as ckProfiler does."""

from collections.abc import Sequence
from dataclasses import replace

import click

from ckprof.ops import InputError, Problem
from ckprof.profiler.ckprofiler import lines as upstream
from ckprof.profiler.ckprofiler.operations import Operation
from ckprof.profiler.cli import positional, tables
from ckprof.profiler.cli.terminal import print_lines
from ckprof.profiler.core.notes import note, printable
from ckprof.profiler.run.session import Session, check_problems
from ckprof.profiler.sweep.devices import opened
from ckprof.profiler.sweep.options import Options
from ckprof.profiler.sweep.reading import read_problems
from ckprof.profiler.sweep.recorder import Recorder
from ckprof.profiler.sweep.sweep import record_each, settings_for, sweep
from ckprof.profiler.workers.requests import ListNames


def check_listing(options: Options) -> None:
    """Refuse the options that `--list-instances` would ignore."""
    if options.search == "tune":
        raise InputError("--list-instances runs nothing, so --search tune has no times to go by")
    if options.outputs:
        raise InputError(
            "--list-instances runs nothing, so there are no rows for a CSV file or a JUnit file"
        )
    if options.spread:
        raise InputError(f"--list-instances runs nothing, so {options.spread} has no work")


def run_shapes(
    operation: Operation | None,
    sources: Sequence[str],
    lines: Sequence[str],
    options: Options,
    list_instances: bool,
) -> int:
    """With no `operation`, each row keeps its own direction, and both pools compete."""
    overrides, pool = options.overrides(), "all"
    if operation:
        fused, pool = operation.fusion(options.fuse), operation.pool
        overrides = replace(overrides, only_direction=operation.direction, fused=fused)
    problems = read_problems(sources, lines, overrides)
    if list_instances:
        with opened(settings_for(problems, options, pool), describes=True) as session:
            return _list_instances(session, problems)
    outcome = sweep(problems, options, sources, pool)
    if options.prints and len(outcome.reports) == 1 and not sources:
        tables.print_ranking(outcome.reports[0], outcome.target)
    elif options.prints:
        tables.print_winners(outcome.reports, outcome.target)
    return outcome.exit_code


def _list_instances(session: Session, problems: Sequence[Problem]) -> int:
    for problem in problems:
        if len(problems) > 1:
            click.echo(printable(f"{problem.name}: {problem.shape_text} ({problem.signature})"))
        offers = [offer for offer in session.offers(problem) if not offer.why_not]
        print_lines(upstream.listed(problem, offer) for offer in offers)
        if not offers:
            note(f"note: no instance supports {problem.name}")
    return 0


def _refuse_spreading(options: Options) -> None:
    if options.spread:
        raise InputError(
            f"{options.spread} spreads a list of problems, and the positional form has one;"
            " choose its device with --device"
        )


def run_positional(
    operation: Operation, words: Sequence[str], options: Options, list_instances: bool
) -> int:
    call = positional.parse(operation, words, options)
    _refuse_spreading(options)
    problem, settings = call.problem, call.settings
    check_problems([problem], settings)
    with (
        Recorder(options, settings, ()) as recorder,
        opened(settings, describes=list_instances) as session,
    ):
        unfinished = recorder.begin([problem], session)
        if torn := [other for other in unfinished if other != problem]:
            record_each(session, torn, recorder)
        if problem not in unfinished:
            return recorder.exit_code
        if options.prints:
            print_lines(upstream.descriptor_lines(operation, problem, settings.selection.split_k))
        if list_instances:
            offers = session.offers(problem)
            if operation.pool != "tile":
                click.echo(upstream.found(operation.dialect, offers))
            print_lines(upstream.listing_lines(problem, offers))
            return 0
        (report,) = session.run([problem])
        recorder.record(report)
        if options.prints:
            everyone = session.offers(problem, chosen=False) if options.instance else None
            dump = session.dump if call.log else None
            print_lines(upstream.result_lines(operation, report, everyone, dump))
    return recorder.exit_code


def list_for_signature(operation: Operation, words: Sequence[str], options: Options) -> int:
    """ckProfiler's `OP DTYPE LAYOUT NDIM --instances`."""
    signature = positional.parse_signature(operation, words, options)
    _refuse_spreading(options)
    if options.outputs or options.instance or options.split_k:
        raise InputError(
            "--instances only lists names; it takes no CSV file, no --junit, no --instance"
            " and no --split-k"
        )
    with opened(replace(options.settings(operation.pool), timed=False), describes=True) as session:
        names = session.worker.ask(ListNames(signature))
    print_lines(names)
    if not names:
        note(f"note: no instance is registered for {signature}")
    return 0
