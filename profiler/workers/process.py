"""A child process that exchanges pickled messages, and that never outlives its parent.

It is a fresh interpreter, not a multiprocessing child, which would import the caller's script.
"""

import contextlib
import os
import pickle
import queue
import signal
import subprocess
import sys
import threading
from collections.abc import Mapping
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from typing import Any

from ckprof.instances.runtime.toolchain import usual_toolchain

_STDERR = 2
# The operating system's wait takes milliseconds in 32 bits.
_LONGEST_WAIT_S = 2e6
# A shell that kills the child's process group once the parent is gone, which closes its stdin.
# A thread in the child could not run while a stuck compiler or kernel holds the interpreter's lock.
_WATCHER = ("/bin/sh", "-c", 'read line; kill -s KILL -- "-$0"')


class Died(Exception):
    """The child ended without being asked to. The message says how."""


class Child:
    @usual_toolchain()
    def __init__(self, module: str, environment: Mapping[str, str]) -> None:
        self._connection, theirs = Pipe()
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-u", "-m", module, str(theirs.fileno())],
            env={**os.environ, **environment},
            pass_fds=[theirs.fileno()],
            stdin=subprocess.DEVNULL,
            # Whatever a plugin prints must stay out of the results.
            stdout=_STDERR,
            start_new_session=True,
        )
        theirs.close()
        self._posted: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()
        self._sender: threading.Thread | None = None
        self._watcher = subprocess.Popen(
            [*_WATCHER, str(self._process.pid)],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )

    def send(self, message: object) -> None:
        try:
            self._connection.send(message)
        except OSError:
            raise self._death() from None

    def post(self, message: object) -> None:
        """Send without waiting for a busy child to read. Only `receive` reports its death."""
        if self._connection.closed:
            return
        if self._sender is None:
            self._sender = threading.Thread(target=self._send_posted, daemon=True)
            self._sender.start()
        self._posted.put(pickle.dumps(message))

    def _send_posted(self) -> None:
        with contextlib.suppress(OSError):
            while (message := self._posted.get()) is not None:
                self._connection.send_bytes(message)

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
        return Died(ending(self._process.returncode))

    def kill(self) -> None:
        """Kill the child and whatever it started. Any thread may: a `receive` then raises Died."""
        if not self._connection.closed:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self._process.pid, signal.SIGKILL)

    def stop(self) -> None:
        if self._connection.closed:
            return
        self.kill()
        if self._sender:
            self._posted.put(None)
            self._sender.join()
        self._connection.close()
        self._watcher.communicate()
        self._process.wait()


def ending(code: int) -> str:
    """How a process with this exit code ended."""
    if code >= 0:
        return f"exited with status {code}"
    name = next((known.name for known in signal.Signals if known == -code), f"signal {-code}")
    hint = ", as when the machine runs out of memory" if -code == signal.SIGKILL else ""
    return f"was killed by {name}{hint}"


def connect_to_parent() -> Connection:
    """The child's end."""
    descriptor = int(sys.argv[1])
    os.set_inheritable(descriptor, False)
    connection = Connection(descriptor)
    # A forked helper that held this end open would hide the child's death from the parent.
    os.register_at_fork(after_in_child=connection.close)
    return connection
