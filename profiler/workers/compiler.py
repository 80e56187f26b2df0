"""Compile ahead of the worker, in parallel, into Triton's cache on disk.

One server, with no GPU context, finds the distinct binaries in the order that the problems need
them, and forks a process for each. A compiler that aborts or stalls takes only that process with
it. The worker then meets the same fault itself, and it becomes that instance's row.
"""

import contextlib
import os
import signal
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import replace
from multiprocessing.connection import Connection
from typing import TYPE_CHECKING

from ckprof.instances import BuiltInstance, Target
from ckprof.instances.families import FAMILIES
from ckprof.ops import Problem
from ckprof.profiler.catalogue import Catalogue
from ckprof.profiler.settings import DEFAULT_TIMEOUT_S, Settings
from ckprof.profiler.workers.process import Child, Died, connect_to_parent

if TYPE_CHECKING:
    from ckprof.instances.calls import KernelCall

_MOST_PROCESSES = 32


class Compiler:
    """The command's handle on the server."""

    def __init__(self, problems: Sequence[Problem], settings: Settings, target: Target) -> None:
        self._child = Child("ckprof.profiler.workers.compiler", {"TRITON_INTERPRET": "0"})
        self._ready: float = 0
        try:
            self._child.send((problems, settings, target))
        except Died:
            self._ready = float("inf")

    def wait_for(self, index: int) -> None:
        """Return once the binaries of `problems[index]` are compiled, or have failed to."""
        try:
            while self._ready <= index:
                self._ready = self._child.receive()
        except Died:
            self._ready = float("inf")

    def close(self) -> None:
        self._child.stop()


def new_binaries(
    problems: Sequence[Problem], settings: Settings, target: Target
) -> "Iterator[list[KernelCall]]":
    """For each problem, the kernels that no earlier problem needed."""
    # Plugins may open a context, and a family that only they have is unknown without them.
    families = [name for name in settings.selection.families if name.lower() in FAMILIES]
    selection = replace(settings.selection, plugins=(), families=tuple(families))
    catalogue = Catalogue(selection, selection.pools)
    wanted = families or not settings.selection.families
    seen: set[str] = set()
    for problem in problems:
        calls = {}
        for instance, offer in catalogue.offers(problem, target) if wanted else ():
            if isinstance(instance, BuiltInstance) and not offer.why_not:
                with contextlib.suppress(Exception):
                    calls.update({call.key: call for call in instance.calls(problem, target)})
        yield [call for key, call in calls.items() if key not in seen]
        seen.update(calls)


class _Pool:
    """Forked compilations. It tells the parent how many problems, from the first, are ready."""

    def __init__(self, connection: Connection, target: Target, limit_s: float) -> None:
        self._connection = connection
        self._target = target
        self._limit_s = limit_s
        self._size = min(len(os.sched_getaffinity(0)), _MOST_PROCESSES)
        self._running: dict[int, int] = {}
        self._submitted = self._reported = 0

    def submit(self, calls: "Sequence[KernelCall]") -> None:
        """The next problem's kernels."""
        for call in calls:
            while len(self._running) >= self._size:
                self._reap(0)
            self._running[self._fork(call)] = self._submitted
        self._submitted += 1
        self._reap(os.WNOHANG)

    def finish(self) -> None:
        while self._running:
            self._reap(0)

    def _fork(self, call: "KernelCall") -> int:
        if pid := os.fork():
            return pid
        try:
            signal.setitimer(signal.ITIMER_REAL, self._limit_s)
            call.compile(self._target)
        finally:
            os._exit(0)

    def _reap(self, flags: int) -> None:
        while self._running and (pid := os.waitpid(-1, flags)[0]):
            self._running.pop(pid, None)
            flags = os.WNOHANG
        ready = min(self._running.values(), default=self._submitted)
        if ready > self._reported:
            self._reported = ready
            self._connection.send(ready)


def serve() -> None:
    connection = connect_to_parent()
    problems, settings, target = connection.recv()
    # The worker must stay ahead of the device while these compile.
    os.nice(10)
    # The watching thread holds no lock that a forked compiler could need.
    warnings.filterwarnings("ignore", message=".*fork.*", category=DeprecationWarning)
    from triton.runtime.cache import triton_key

    # This hashes all of Triton: once here, instead of once in each fork.
    triton_key()
    pool = _Pool(connection, target, min(settings.timeout_s or DEFAULT_TIMEOUT_S, 3600))
    for calls in new_binaries(problems, settings, target):
        pool.submit(calls)
    pool.finish()


if __name__ == "__main__":
    serve()
