import os
import tempfile

import pytest


def pytest_configure(config):
    # A ceiling measured while tests compete for the machine must not reach a user's real runs.
    if not hasattr(config, "workerinput"):
        cache = tempfile.TemporaryDirectory(prefix="ckprof-tests-")
        config.add_cleanup(cache.cleanup)
        os.environ["XDG_CACHE_HOME"] = cache.name


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs a GPU")
