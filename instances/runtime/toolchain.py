"""Build a kernel with the assembler and the cache that it was verified with.

Inductor's first GPU kernel points Triton at torch's own `ptxas` and at Inductor's cache, for the
rest of the process. A winner would then be compiled again, into a binary that nobody has verified.
"""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import psutil

_ASSEMBLER, _CACHE = "TRITON_PTXAS_PATH", "TRITON_CACHE_DIR"


@contextmanager
def usual_toolchain() -> Iterator[None]:
    """Without what Inductor has added to the environment, here and in the processes started."""
    hidden = {name: os.environ.pop(name) for name in _set_by_inductor()}
    if _ASSEMBLER in hidden:
        _forget_assembler()
    try:
        yield
    finally:
        os.environ.update(hidden)
        if _ASSEMBLER in hidden:
            _forget_assembler()


def _set_by_inductor() -> list[str]:
    if "torch" not in sys.modules:
        return []
    folders = {_ASSEMBLER: Path(str(sys.modules["torch"].__file__)).absolute().with_name("bin")}
    if inductors := os.environ.get("TORCHINDUCTOR_CACHE_DIR"):
        folders[_CACHE] = Path(inductors, "triton")
    return [
        name
        for name, folder in folders.items()
        if Path(os.environ.get(name, "")).parent == folder
        # What the process was started with is the user's.
        and name not in psutil.Process().environ()
    ]


def _forget_assembler() -> None:
    if "triton" in sys.modules:
        from ckprof.instances.runtime.releases import forget_assembler

        forget_assembler()
