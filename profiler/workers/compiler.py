"""Compile ahead of the worker, in parallel, into Triton's cache on disk.

One server, with no GPU context, finds the distinct binaries in the order that the problems need
them, and forks a process for each. A compiler that aborts or stalls takes only that process with
it, once: every instance that needs the binary gets the same verdict without trying again. So does
one whose cause is only in what it prints. An error that names its own cause is left to the worker,
which meets it at no cost to itself.
"""

import contextlib
import importlib.util
import multiprocessing
import os
import signal
import sys
import tempfile
import time
from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from typing import IO, TYPE_CHECKING, NamedTuple

import psutil

from ckprof.instances import BuiltInstance, Target
from ckprof.instances.library.families import FAMILIES
from ckprof.ops import Problem
from ckprof.profiler.catalogue import Catalogue
from ckprof.profiler.measure.outcomes import Failure
from ckprof.profiler.settings import DEFAULT_TIMEOUT_S, Selection, Settings
from ckprof.profiler.workers.process import Child, Died, connect_to_parent, ending
from ckprof.profiler.workers.reasons import diagnostic_in

if TYPE_CHECKING:
    from ckprof.instances.runtime.calls import KernelCall

_MOST_PROCESSES = 32
_STDERR = 2
# The exit status of a fork in which the compiler raised.
_RAISED = 70
# A short `--timeout` must not make a verdict depend on what the cache happens to hold.
_SHORTEST_LIMIT_S, _LONGEST_LIMIT_S = DEFAULT_TIMEOUT_S, 3600


def start_server() -> Child:
    """Its imports take seconds, and need no target."""
    return Child("ckprof.profiler.workers.compiler", {"TRITON_INTERPRET": "0"})


class Compiler:
    """The command's handle on the server. If the server dies, the worker compiles for itself."""

    def __init__(
        self,
        settings: Settings,
        target: Target,
        cores: int | None = None,
        server: Child | None = None,
    ) -> None:
        limit_s = min(max(settings.timeout_s or 0, _SHORTEST_LIMIT_S), _LONGEST_LIMIT_S)
        size = min(cores or len(os.sched_getaffinity(0)), _MOST_PROCESSES)
        self._child = server or start_server()
        self._awaited: deque[Problem] = deque()
        self._verdicts: dict[Problem, dict[str, Failure]] = {}
        with contextlib.suppress(Died):
            self._child.send((settings.selection, target, limit_s, size))

    def expect(self, problems: Sequence[Problem]) -> None:
        """Start on these, in order, once those expected earlier are done."""
        with contextlib.suppress(Died):
            # A server that is blocked on its answers would never read a long list.
            while self._awaited:
                self._receive()
            self._child.send(problems)
            self._awaited.extend(problems)

    def failures(self, problem: Problem) -> dict[str, Failure]:
        """Wait for the problem's binaries. The instances that cannot have theirs, by name."""
        if problem not in self._verdicts and problem not in self._awaited:
            self.expect([problem])
        with contextlib.suppress(Died):
            while problem not in self._verdicts:
                self._receive()
        return self._verdicts.get(problem, {})

    def _receive(self) -> None:
        verdict = self._child.receive()
        self._verdicts[self._awaited.popleft()] = verdict

    def interrupt(self) -> None:
        self._child.kill()

    def close(self) -> None:
        self._child.stop()


class _Need(NamedTuple):
    """An instance's kernels by their keys, or None if even making them failed.

    On an untested Triton, any failure to build them is the `refusal`.
    """

    calls: "dict[str, KernelCall] | None"
    refusal: Failure | None


class _BuiltIns:
    """The selection without its plugins, which may open a context."""

    def __init__(self, selection: Selection, target: Target) -> None:
        families = tuple(name for name in selection.families if name.lower() in FAMILIES)
        self._wanted = bool(families or not selection.families)
        self._catalogue = Catalogue(
            replace(selection, plugins=(), families=families), selection.pools
        )
        self._target = target

    def needs(self, problem: Problem) -> dict[str, _Need]:
        """Of each instance that accepts the problem."""
        from ckprof.instances.runtime.releases import why_unbuildable

        needs = {}
        offers = self._catalogue.offers(problem, self._target) if self._wanted else []
        for instance, offer in offers:
            if isinstance(instance, BuiltInstance) and not offer.why_not:
                reason = why_unbuildable(instance.family)
                needs[offer.key] = _Need(None, Failure("unsupported", reason) if reason else None)
                with contextlib.suppress(Exception):
                    calls = instance.calls(problem, self._target)
                    keyed = {call.key: call for call in calls}
                    needs[offer.key] = needs[offer.key]._replace(calls=keyed)
        return needs


@dataclass(frozen=True)
class _Job:
    process: BaseProcess
    deadline: float
    stderr: IO[bytes]


class _Pool:
    """Forked compilations. As each problem becomes ready, in order, it sends the failures."""

    def __init__(self, connection: Connection, target: Target, limit_s: float, size: int) -> None:
        self._connection = connection
        self._target = target
        self._limit_s = limit_s
        self._size = size
        self._running: dict[str, _Job] = {}
        self._ended: dict[str, Failure | None] = {}
        self._unbuilt: set[str] = set()
        # For each problem not yet answered.
        self._needs: deque[Mapping[str, _Need]] = deque()

    def submit(self, needs: Mapping[str, _Need]) -> None:
        """The next problem's kernels."""
        for call in (call for need in needs.values() for call in (need.calls or {}).values()):
            if call.key not in self._ended and call.key not in self._running:
                while len(self._running) >= self._size:
                    self._wait()
                stderr = tempfile.TemporaryFile()  # noqa: SIM115
                process = multiprocessing.get_context("fork").Process(
                    target=_compile, args=(call, self._target, stderr)
                )
                process.start()
                self._running[call.key] = _Job(process, time.monotonic() + self._limit_s, stderr)
        self._needs.append(needs)
        self._collect()

    def finish(self) -> None:
        while self._running:
            self._wait()

    def _wait(self) -> None:
        jobs = self._running.values()
        patience_s = min(job.deadline for job in jobs) - time.monotonic()
        wait([job.process.sentinel for job in jobs], max(patience_s, 0))
        self._collect()

    def _collect(self) -> None:
        for key, job in list(self._running.items()):
            if (code := job.process.exitcode) is not None:
                failure = _verdict(code, _passed_on(job.stderr))
                if failure or code == _RAISED:
                    self._unbuilt.add(key)
            elif time.monotonic() >= job.deadline:
                _kill_tree(job.process)
                _passed_on(job.stderr)
                failure = Failure("timeout", f"the compiler did not finish in {self._limit_s:g} s")
            else:
                continue
            self._ended[key] = failure
            del self._running[key]
        while self._needs and all(
            key in self._ended for need in self._needs[0].values() for key in need.calls or ()
        ):
            failures = {name: self._failure(need) for name, need in self._needs.popleft().items()}
            self._connection.send({name: failure for name, failure in failures.items() if failure})

    def _failure(self, need: _Need) -> Failure | None:
        if need.refusal and (need.calls is None or self._unbuilt & need.calls.keys()):
            return need.refusal
        return next(filter(None, map(self._ended.get, need.calls or ())), None)


def _compile(call: "KernelCall", target: Target, stderr: IO[bytes]) -> None:
    os.dup2(stderr.fileno(), _STDERR)
    try:
        # Triton prints the whole program when the assembler fails.
        with contextlib.redirect_stdout(None):
            call.compile(target)
    except Exception:
        sys.exit(_RAISED)


def _passed_on(stderr: IO[bytes]) -> str:
    """What a fork printed, which the user still gets to see."""
    with stderr:
        stderr.seek(0)
        printed = stderr.read().decode(errors="replace")
    sys.stderr.write(printed)
    return printed


def _verdict(code: int, printed: str) -> Failure | None:
    # SIGKILL comes from outside, for want of memory: alone, the worker may succeed.
    if code in (0, -signal.SIGKILL):
        return None
    cause = diagnostic_in(printed)
    if code == _RAISED:
        return Failure("crashed", f"{cause}; the compiler stopped there") if cause else None
    return Failure("crashed", "; ".join(filter(None, [cause, f"the compiler {ending(code)}"])))


def _kill_tree(process: BaseProcess) -> None:
    """The one that stalled may be an assembler that the compiler started."""
    descendants = psutil.Process(process.pid).children(recursive=True)
    process.kill()
    for descendant in descendants:
        with contextlib.suppress(psutil.NoSuchProcess):
            descendant.kill()
    process.join()


def serve() -> None:
    connection = connect_to_parent()
    # The worker must stay ahead of the device while these compile.
    os.nice(10)
    # Where there is no Triton, the worker says so, or runs on the CPU.
    if not importlib.util.find_spec("triton"):
        return
    from ckprof.instances.runtime.releases import hash_triton

    hash_triton()
    with contextlib.suppress(EOFError, ConnectionError):
        selection, target, limit_s, size = connection.recv()
        built_ins, pool = _BuiltIns(selection, target), _Pool(connection, target, limit_s, size)
        while True:
            for problem in connection.recv():
                pool.submit(built_ins.needs(problem))
            pool.finish()


if __name__ == "__main__":
    serve()
