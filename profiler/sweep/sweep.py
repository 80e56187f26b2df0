"""The sweep: check the problems against the options, measure each, and record its rows."""

from collections.abc import Sequence
from dataclasses import dataclass

from ckprof.instances import Target
from ckprof.ops import Problem
from ckprof.profiler.core.notes import printable, progress_bar
from ckprof.profiler.core.offers import Report
from ckprof.profiler.core.settings import Settings
from ckprof.profiler.run.session import Session, check_problems
from ckprof.profiler.spread.fleet import Fleet
from ckprof.profiler.sweep.devices import opened, opened_fleet
from ckprof.profiler.sweep.options import Options
from ckprof.profiler.sweep.recorder import Recorder


@dataclass(frozen=True)
class Outcome:
    """`reports` follow the problems' order. Those of a resumed file's other problems come last."""

    reports: list[Report]
    target: Target
    exit_code: int


def settings_for(problems: Sequence[Problem], options: Options, default_pool: str) -> Settings:
    """Refuses options that do not suit these problems."""
    options.check_split(problem.direction for problem in problems)
    settings = options.settings(default_pool)
    check_problems(problems, settings)
    return settings


def sweep(
    problems: Sequence[Problem], options: Options, sources: Sequence[str], default_pool: str = "all"
) -> Outcome:
    """`sources` are the files that the problems came from, which no output may replace."""
    settings = settings_for(problems, options, default_pool)
    with (
        Recorder(options, settings, sources) as recorder,
        opened_fleet(settings, options) if options.spread else opened(settings) as devices,
    ):
        record_each(devices, recorder.begin(problems, devices), recorder)
    return Outcome(recorder.in_order_of(problems), devices.environment.target, recorder.exit_code)


def record_each(devices: Session | Fleet, problems: Sequence[Problem], recorder: Recorder) -> None:
    unfinished, reports = dict.fromkeys(problems), devices.run(problems)
    with progress_bar(len(problems)) as bar:
        for done in range(len(problems)):
            oldest = printable(next(iter(unfinished)).name)
            bar.update(bar.task_ids[0], description=oldest, completed=done)
            report = next(reports)
            recorder.record(report)
            del unfinished[report.problem]
