"""The pools: which instances are registered for a signature."""

import functools
from pathlib import Path

from ckprof.instances.library.builder import BuiltInstance
from ckprof.instances.library.config import ConfigLine, read_config
from ckprof.ops import Signature

GPU_POOLS = ("classic", "tile")
CPU_POOL = "cpu"
TESTS_POOL = "tests"


@functools.cache
def _lines(pool: str) -> list[ConfigLine]:
    return read_config(Path(__file__).parents[1] / "configs" / f"{pool}.conf")


@functools.cache
def registered(pool: str, signature: Signature) -> tuple[BuiltInstance, ...]:
    """In the order of the pool's config file, which ckProfiler's instance index counts in."""
    return tuple(filter(None, (line.instance_for(signature) for line in _lines(pool))))
