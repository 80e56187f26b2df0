"""A child process that exchanges pickled messages, and that never outlives its parent.

It is a fresh interpreter, not a multiprocessing child, which would import the caller's script.
"""

import contextlib
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Mapping
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from typing import Any

_STDERR = 2
# The operating system's wait takes milliseconds in 32 bits.
_LONGEST_WAIT_S = 2e6


class Died(Exception):
    """The child ended without being asked to. The message says how."""


class Child:
    def __init__(self, module: str, environment: Mapping[str, str]) -> None:
        self._connection, theirs = Pipe()
        lifeline, self._lifeline = os.pipe()
        descriptors = (theirs.fileno(), lifeline)
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-u", "-m", module, *map(str, descriptors)],
            env={**os.environ, **environment},
            pass_fds=descriptors,
            stdin=subprocess.DEVNULL,
            # Whatever a plugin prints must stay out of the results.
            stdout=_STDERR,
            start_new_session=True,
        )
        theirs.close()
        os.close(lifeline)

    def send(self, message: object) -> None:
        try:
            self._connection.send(message)
        except OSError:
            raise self._death() from None

    def receive(self, timeout_s: float | None = None) -> Any:
        try:
            if timeout_s is None or self._connection.poll(min(timeout_s, _LONGEST_WAIT_S)):
                return self._connection.recv()
        except (EOFError, OSError):
            raise self._death() from None
        raise TimeoutError

    def _death(self) -> Died:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(timeout=5)
        self.stop()
        code = self._process.returncode
        if code < 0:
            return Died(f"was killed by {signal.Signals(-code).name}")
        return Died(f"exited with status {code}")

    def stop(self) -> None:
        """Kill the child, and whatever it started."""
        if self._connection.closed:
            return
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()
        self._connection.close()
        os.close(self._lifeline)


def connect_to_parent() -> Connection:
    """The child's end. The lifeline closes even if the parent is killed outright."""
    descriptor, lifeline = map(int, sys.argv[1:])
    os.set_inheritable(descriptor, False)

    def watch() -> None:
        os.read(lifeline, 1)
        os.killpg(0, signal.SIGKILL)

    threading.Thread(target=watch, daemon=True).start()
    return Connection(descriptor)
