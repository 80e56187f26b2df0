"""Add up the next problem's references in another process, while this problem is measured.

That process has no GPU context, and switches of its own for torch's precision. The worker draws the
inputs on the device and passes them through shared memory. It draws them again when their problem
is loaded, so nothing of a later problem lies on the device while instances run.
"""

import contextlib
import gc
import mmap
import multiprocessing
import os
import signal
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import replace
from multiprocessing.connection import Connection
from typing import NamedTuple

import psutil
import torch
from torch import Tensor

from ckprof.ops import Problem
from ckprof.ops.case import Reference
from ckprof.ops.checks import data_sets
from ckprof.ops.data import Inputs, Source
from ckprof.ops.dtypes import FP32
from ckprof.ops.tensors import torch_dtype
from ckprof.profiler.core.settings import Settings

_MOST_SHARED_BYTES, _SHARE_OF_MEMORY = 2**32, 1 / 8
_ALIGNMENT = 64
# Below the worker, which must stay ahead of the device, and above the compilers.
_NICENESS = 5


class _Place(NamedTuple):
    """Where a dense tensor lies in the shared memory."""

    start: int
    end: int
    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    def view(self, shared: Tensor) -> Tensor:
        return shared[self.start : self.end].view(self.dtype).as_strided(self.shape, self.strides)


class _Job(NamedTuple):
    inputs: list[_Place]
    sums: _Place
    problem: Problem
    checksums: list[int]


class ReferencesAhead:
    """Make it before this process has a GPU context or OpenMP threads, which a fork would lose.

    `prepare` runs first in the new process. A reference that it does not have is computed on the
    spot, so whatever goes wrong with it costs only time.
    """

    def __init__(self, most_threads: int, prepare: Callable[[], None] = lambda: None) -> None:
        size = min(_MOST_SHARED_BYTES, int(_SHARE_OF_MEMORY * psutil.virtual_memory().available))
        # Pages take memory only once they are written.
        self._shared = torch.frombuffer(mmap.mmap(-1, size), dtype=torch.uint8)
        self._connection, theirs = multiprocessing.Pipe()
        self._process = multiprocessing.get_context("fork").Process(
            target=self._serve, args=(theirs, most_threads, prepare), daemon=True
        )
        # In a fork, the destructor of inherited garbage could wait for threads that it lacks.
        gc.freeze()
        try:
            self._process.start()
        finally:
            gc.unfreeze()
        theirs.close()
        self._busy = self._paused = False
        # In the order that the problem's checks will ask for them.
        self._jobs: deque[_Job] = deque()

    def close(self) -> None:
        self._process.kill()
        self._process.join()
        self._connection.close()

    def expect(self, problem: Problem, device: torch.device, settings: Settings) -> None:
        """Start on a problem's references, unless they are too large. This drops earlier ones."""
        self._wait()
        self._jobs.clear()
        result = replace(problem.result, element=FP32)
        if 2 * result.bytes > len(self._shared) or not _same_types_on_cpu(problem, device):
            return
        source = Source(problem, device, settings.seed)
        timed = source.timing(settings.data)
        sets = list(data_sets(problem, source, timed if settings.timed else None, settings.waived))
        used = 0

        def place(dtype: torch.dtype, shape: tuple[int, ...], strides: tuple[int, ...]) -> _Place:
            nonlocal used
            start = used + -used % _ALIGNMENT
            used = start + dtype.itemsize * torch.Size(shape).numel()
            return _Place(start, used, dtype, tuple(shape), strides)

        # Data sets that differ in one operand share the other.
        tensors = {id(tensor): tensor for _, inputs in sets for tensor in inputs.tensors}
        places = {key: place(t.dtype, t.shape, t.stride()) for key, t in tensors.items()}
        jobs = [
            _Job(
                [places[id(tensor)] for tensor in inputs.tensors],
                place(torch.float32, result.shape, result.strides),
                problem,
                _checksums(inputs),
            )
            for _, inputs in sets
        ]
        if used > len(self._shared):
            return
        for key, tensor in tensors.items():
            places[key].view(self._shared).copy_(tensor)
        with contextlib.suppress(OSError):
            self._connection.send(jobs)
            self._busy, self._jobs = True, deque(jobs)

    def reference(self, problem: Problem, inputs: Inputs) -> Reference:
        if self._jobs and self._jobs[0].problem == problem:
            self._wait()
            if self._jobs and (job := self._jobs.popleft()).checksums == _checksums(inputs):
                sums = job.sums.view(self._shared).to(inputs.a.device, copy=True)
                return Reference(problem, inputs, sums)
        return Reference.computed(problem, inputs)

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """Leave the cores to a measurement that includes the host's time."""
        if self._paused or not self._busy:
            yield
            return
        self._pause(True)
        try:
            yield
        finally:
            self._pause(False)

    def _pause(self, paused: bool) -> None:
        self._paused = paused
        if self._process.pid and self._process.is_alive():
            os.kill(self._process.pid, signal.SIGSTOP if paused else signal.SIGCONT)

    def _wait(self) -> None:
        if self._busy:
            self._busy, done = False, False
            with contextlib.suppress(EOFError, OSError):
                done = self._connection.recv()
            if not done:
                self._jobs.clear()

    def _serve(self, parent: Connection, most_threads: int, prepare: Callable[[], None]) -> None:
        self._connection.close()
        os.nice(_NICENESS)
        torch.set_num_threads(min(most_threads, torch.get_num_threads()))
        prepare()
        with contextlib.suppress(EOFError, ConnectionError):
            while True:
                parent.send(self._computed(parent.recv()))

    def _computed(self, jobs: list[_Job]) -> bool:
        """After an error the worker tries for itself, and reports its own."""
        try:
            for job in jobs:
                a, b, *extras = (place.view(self._shared) for place in job.inputs)
                reference = Reference.computed(job.problem, Inputs(a, b, tuple(extras)))
                job.sums.view(self._shared).copy_(reference.sums)
        except Exception:
            return False
        return True


def _checksums(inputs: Inputs) -> list[int]:
    """To show that the second draw gave the first one's data."""
    return [int(each.sum(dtype=each.dtype)) for each in inputs.words]


def _same_types_on_cpu(problem: Problem, device: torch.device) -> bool:
    """gfx94x has 8-bit floats of its own, which the reference knows only from the device."""
    types = problem.signature.types
    return all(
        torch_dtype(element, device) == torch_dtype(element, "cpu")
        for element in (types.compute_a, types.compute_b)
    )
