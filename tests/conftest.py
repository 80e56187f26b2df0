import fcntl
import os
import tempfile
from pathlib import Path

import pytest


def pytest_configure(config):
    if hasattr(config, "workerinput"):
        # Threads that outnumber the cores spend their time spinning at barriers.
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else 1
        share = max(1, cores // config.workerinput["workercount"])
        os.environ.setdefault("OMP_NUM_THREADS", str(share))
    else:
        # A ceiling measured while tests compete for the machine must not reach a user's real runs.
        cache = tempfile.TemporaryDirectory(prefix="ckprof-tests-")
        config.add_cleanup(cache.cleanup)
        os.environ["XDG_CACHE_HOME"] = cache.name
        os.environ.pop("CKPROF_STORE", None)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs a GPU")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item):
    """Parallel tests take turns on the GPU, or they would spoil each other's times."""
    with Path(os.environ["XDG_CACHE_HOME"], "gpu.lock").open("w") as lock:
        if item.get_closest_marker("gpu"):
            fcntl.flock(lock, fcntl.LOCK_EX)
        return (yield)
