"""Open a sweep's device or devices, and tell the user what to know about them."""

import contextlib
from collections.abc import Iterator

from ckprof.profiler.core.notes import note, warn
from ckprof.profiler.core.settings import Settings
from ckprof.profiler.measure.outcomes import Environment, Failure
from ckprof.profiler.run.session import Session
from ckprof.profiler.spread.fleet import Discover, Fleet, local_gpus
from ckprof.profiler.sweep.options import Options
from ckprof.profiler.workers.worker import DeviceLost


@contextlib.contextmanager
def opened(settings: Settings, describes: bool = False) -> Iterator[Session]:
    with _ending_if_lost(), Session(settings, describes=describes) as session:
        _introduce(session.settings, session.environment)
        yield session


@contextlib.contextmanager
def opened_fleet(settings: Settings, options: Options) -> Iterator[Fleet]:
    with (
        _ending_if_lost(),
        _stations(settings, options) as discover,
        Fleet(settings, discover, warn) as fleet,
    ):
        _introduce(fleet.settings, fleet.environment)
        yield fleet


def _stations(settings: Settings, options: Options) -> contextlib.AbstractContextManager[Discover]:
    if options.ray is None:
        numbers = () if isinstance(options.devices, str) else options.devices
        return contextlib.nullcontext(local_gpus(settings, numbers))
    from ckprof.profiler.spread.cluster import joined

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
