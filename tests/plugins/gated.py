"""Two sound pointwise instances, the second of which a test can stop in the middle of a sweep.

They are driven by files in the folder $GATES. On a problem named P:

    P.hold   block, holding the interpreter's lock, and write the process's number to P.held;
             it happens once, and lasts until SIGUSR1
    P.crash  end the process
    refuse   makes this plugin fail to load
"""

import contextlib
import ctypes
import os
import signal
from pathlib import Path

import torch

from ckprof.instances import register

GATES = Path(os.environ["GATES"])
if (GATES / "refuse").exists():
    raise RuntimeError("the device has gone")


@register("plain")
def plain(problem, x, w, y):
    y.copy_(torch.einsum("ngc...,gkc->ngk...", x.float(), w.flatten(2).float()))


@register("gated")
def gated(problem, x, w, y):
    if (GATES / f"{problem.name}.crash").exists():
        os._exit(1)
    with contextlib.suppress(FileNotFoundError):
        taken = (GATES / f"{problem.name}.hold").rename(GATES / f"{problem.name}.taken")
        signal.signal(signal.SIGUSR1, lambda *arguments: None)
        taken.write_text(str(os.getpid()))
        taken.rename(GATES / f"{problem.name}.held")
        ctypes.PyDLL(None).sleep(600)
    plain(problem, x, w, y)
