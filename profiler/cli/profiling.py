"""The profiling commands: run a session, store its rows and print them in either dialect."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import replace

import click

from ckprof.ops import InputError, Problem
from ckprof.profiler.cli import positional, tables, upstream
from ckprof.profiler.cli.options import Options
from ckprof.profiler.cli.reading import read_problems
from ckprof.profiler.cli.recorder import Recorder
from ckprof.profiler.cli.terminal import note, print_lines, printable, progress_bar, warn
from ckprof.profiler.fleet import Discover, Fleet, local_gpus
from ckprof.profiler.measure.outcomes import Environment, Failure
from ckprof.profiler.operations import Operation
from ckprof.profiler.session import Session, check_problems
from ckprof.profiler.settings import Settings
from ckprof.profiler.shapes.sources import Overrides
from ckprof.profiler.workers.worker import DeviceLost


@contextlib.contextmanager
def opened(settings: Settings, describes: bool = False) -> Iterator[Session]:
    with _ending_if_lost(), Session(settings, describes=describes) as session:
        _introduce(session.settings, session.environment)
        yield session


@contextlib.contextmanager
def _opened_fleet(settings: Settings, options: Options) -> Iterator[Fleet]:
    with (
        _ending_if_lost(),
        _stations(settings, options) as discover,
        Fleet(settings, discover, warn) as fleet,
    ):
        _introduce(fleet.settings, fleet.environment)
        yield fleet


def _stations(settings: Settings, options: Options) -> contextlib.AbstractContextManager[Discover]:
    if options.ray is None:
        return contextlib.nullcontext(local_gpus(settings, options.devices or ()))
    from ckprof.profiler.cluster import joined

    return joined(options.ray, settings, warn)


@contextlib.contextmanager
def _ending_if_lost() -> Iterator[None]:
    try:
        yield
    except DeviceLost as lost:
        advice = "a CSV file holds every problem that was finished, and --resume completes it"
        raise Failure("crashed", f"{lost}; {advice}") from None


def _introduce(settings: Settings, environment: Environment) -> None:
    if settings.device == "auto" and not environment.target.is_gpu:
        note("note: no GPU was found, so this runs on the CPU, with the CPU instances")
    if settings.device == "interpreter":
        note("note: the interpreter verifies the portable kernels; nothing is timed")
    for warning in environment.warnings:
        warn(warning)
    if settings.timed and settings.data != "random":
        note(f"note: timing on {settings.data} flatters the time: such data draws less power")


def run_shapes(
    sources: Sequence[str], overrides: Overrides, default_pool: str, options: Options
) -> int:
    problems = read_problems(sources, options.lines, overrides)
    options.check_split(problem.direction for problem in problems)
    settings = options.settings(default_pool)
    check_problems(problems, settings)
    if options.list_instances:
        with opened(settings, describes=True) as session:
            return _list_instances(session, problems)
    recorder, environment = measure(problems, settings, options, sources)
    reports, target = recorder.in_order_of(problems), environment.target
    if options.prints and len(reports) == 1 and not sources:
        tables.print_ranking(reports[0], target)
    elif options.prints:
        tables.print_winners(reports, target)
    return recorder.exit_code


def measure(
    problems: Sequence[Problem], settings: Settings, options: Options, sources: Sequence[str]
) -> tuple[Recorder, Environment]:
    with (
        Recorder(options, settings, sources) as recorder,
        _opened_fleet(settings, options) if options.spread else opened(settings) as devices,
    ):
        _sweep(devices, recorder.begin(problems, devices), recorder)
    return recorder, devices.environment


def _sweep(devices: Session | Fleet, problems: Sequence[Problem], recorder: Recorder) -> None:
    unfinished, reports = dict.fromkeys(problems), devices.run(problems)
    with progress_bar(len(problems)) as bar:
        for done in range(len(problems)):
            oldest = printable(next(iter(unfinished)).name)
            bar.update(bar.task_ids[0], description=oldest, completed=done)
            report = next(reports)
            recorder.record(report)
            del unfinished[report.problem]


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


def run_positional(operation: Operation, words: Sequence[str], options: Options) -> int:
    call = positional.parse(operation, words, options)
    _refuse_spreading(options)
    problem, settings = call.problem, call.settings
    check_problems([problem], settings)
    with (
        Recorder(options, settings, ()) as recorder,
        opened(settings, describes=options.list_instances) as session,
    ):
        unfinished = recorder.begin([problem], session)
        if torn := [other for other in unfinished if other != problem]:
            _sweep(session, torn, recorder)
        if problem not in unfinished:
            return recorder.exit_code
        if options.prints:
            print_lines(upstream.descriptor_lines(operation, problem, settings.selection.split_k))
        if options.list_instances:
            offers = session.offers(problem)
            if operation.pool != "tile":
                click.echo(upstream.found(operation.dialect, offers))
            print_lines(upstream.listing_lines(problem, offers))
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
    _refuse_spreading(options)
    if options.outputs or options.instances or options.split_k:
        raise InputError(
            "--instances only lists names; it takes no CSV file, no --junit, no --instance"
            " and no --split-k"
        )
    with opened(replace(options.settings(operation.pool), timed=False), describes=True) as session:
        names = session.worker.ask("names", signature)
    print_lines(names)
    if not names:
        note(f"note: no instance is registered for {signature}")
    return 0
