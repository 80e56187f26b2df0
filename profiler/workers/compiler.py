"""Compile ahead of the worker, in parallel, into Triton's cache on disk.

One server, with no GPU context, is sent each problem's built-in candidates. It forks a process for
each distinct binary, in the order that the problems need them. If the compiler aborts, stalls or
only prints the cause of its error, every instance that needs that binary fails with no second try.
Any other error is left for the worker, which raises it again and is not harmed by it.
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
from collections.abc import Mapping
from dataclasses import dataclass
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from typing import IO, TYPE_CHECKING, NamedTuple
from weakref import WeakKeyDictionary

import psutil

from ckprof.instances import Target
from ckprof.profiler.core.offers import Candidates
from ckprof.profiler.core.settings import DEFAULT_TIMEOUT_S, Settings
from ckprof.profiler.measure.outcomes import Failure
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
    """Call this early: the server's imports take seconds, and do not depend on the device."""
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
        self._awaited: deque[Candidates] = deque()
        self._verdicts: WeakKeyDictionary[Candidates, dict[str, Failure]] = WeakKeyDictionary()
        self._child.post((target, limit_s, size))

    def expect(self, candidates: Candidates) -> None:
        """Start on their binaries, after those expected earlier. This never waits."""
        if candidates not in self._verdicts and candidates not in self._awaited:
            self._child.post(candidates)
            self._awaited.append(candidates)

    def failures(self, candidates: Candidates) -> dict[str, Failure]:
        """Wait for their binaries. Returns the instances that could not be compiled, by key."""
        self.expect(candidates)
        try:
            while candidates not in self._verdicts:
                verdict = self._child.receive()
                self._verdicts[self._awaited.popleft()] = verdict
        except Died:
            self._awaited.clear()
        return self._verdicts.get(candidates, {})

    def interrupt(self) -> None:
        self._child.kill()

    def close(self) -> None:
        self._child.stop()


class _Need(NamedTuple):
    """An instance's kernels by their keys, or None if listing them raised an error.

    `refusal` is set on an untested Triton. It is the verdict if any kernel cannot be built.
    """

    calls: "dict[str, KernelCall] | None"
    refusal: Failure | None


def _needs(candidates: Candidates, target: Target) -> dict[str, _Need]:
    from ckprof.instances.runtime.releases import why_unbuildable

    needs = {}
    for key, instance in candidates.built.items():
        reason, calls = why_unbuildable(instance.family), None
        with contextlib.suppress(Exception):
            calls = {call.key: call for call in instance.calls(candidates.problem, target)}
        needs[key] = _Need(calls, Failure("unsupported", reason) if reason else None)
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
        # An entry for each problem that is not yet answered, oldest first.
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

    def work_until_message(self) -> None:
        """Return when every compilation has ended, or the command has sent more."""
        while self._running and not self._connection.poll():
            self._wait(self._connection)

    def _wait(self, *also: Connection) -> None:
        jobs = self._running.values()
        patience_s = min(job.deadline for job in jobs) - time.monotonic()
        wait([*also, *(job.process.sentinel for job in jobs)], max(patience_s, 0))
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
    # SIGKILL usually means that memory ran out. The worker compiles alone, and may succeed.
    if code in (0, -signal.SIGKILL):
        return None
    cause = diagnostic_in(printed)
    if code == _RAISED:
        return Failure("crashed", f"{cause}; the compiler stopped there") if cause else None
    return Failure("crashed", "; ".join(filter(None, [cause, f"the compiler {ending(code)}"])))


def _kill_tree(process: BaseProcess) -> None:
    """Kill its descendants too, because the stall may be in the assembler that it started."""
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
        target, limit_s, size = connection.recv()
        pool = _Pool(connection, target, limit_s, size)
        while True:
            pool.submit(_needs(connection.recv(), target))
            pool.work_until_message()


if __name__ == "__main__":
    serve()
