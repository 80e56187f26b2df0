"""What a run measures, and how. These values travel to the worker processes."""

import os
from dataclasses import dataclass
from pathlib import Path

from ckprof.instances import Target
from ckprof.ops import Problem

DEFAULT_TIMEOUT_S = 60.0
DEFAULT_BUDGET = 48
# The verifier's checks, as `--waive` names them.
CHECKS = ("exact", "real", "rounding", "edges", "range", "nonfinite", "repeat", "timed")
# The work above which the default time limit grows in proportion.
_ORDINARY_BYTES = 2**30
_ORDINARY_FLOPS = {"cuda": 1e12, "hip": 1e12, "cpu": 2e10, "interpreter": 1e8}
# In Triton's interpreter even a tiny launch can take seconds, and the checks make a dozen.
_INTERPRETER_PATIENCE = 3


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache").resolve() / "ckprof"


@dataclass(frozen=True)
class Selection:
    """Which instances compete. Each of `instances` is a name, a glob or ckProfiler's index."""

    pools: tuple[str, ...]
    instances: tuple[str, ...] = ()
    families: tuple[str, ...] = ()
    excludes: tuple[str, ...] = ()
    plugins: tuple[Path, ...] = ()
    configs: tuple[Path, ...] = ()
    deterministic: bool = False
    max_workspace: int | None = None
    wide_index: bool = False
    split_k: int | str = "auto"


@dataclass(frozen=True)
class Settings:
    selection: Selection
    device: str = "auto"
    verify: bool = True
    timed: bool = True
    vendor: bool = True
    cache: str = "cold"
    search: str = "quick"
    data: str = "random"
    seed: int = 0
    timeout_s: float | None = None
    label: str = ""
    waived: tuple[str, ...] = ()
    budget: int = DEFAULT_BUDGET

    def time_limit_s(self, problem: Problem, target: Target) -> float:
        """For one instance on one problem. The reference is not counted."""
        if self.timeout_s is not None:
            return self.timeout_s
        size = max(1, problem.bytes / _ORDINARY_BYTES, problem.flops / _ORDINARY_FLOPS[target.kind])
        return (
            DEFAULT_TIMEOUT_S
            * size
            * (_INTERPRETER_PATIENCE if target.kind == "interpreter" else 1)
        )

    def summary(self) -> str:
        """Everything that changes which rows a problem gets, or what they mean."""
        chosen = self.selection
        words = {
            "pool": ",".join(chosen.pools),
            "verify": int(self.verify),
            "waive": ",".join(self.waived),
            "time": int(self.timed),
            "vendor": int(self.vendor),
            "cache": self.cache,
            "search": self.search,
            "budget": self.budget if self.search == "tune" else "",
            "data": self.data,
            "seed": self.seed,
            "instance": ",".join(chosen.instances),
            "family": ",".join(chosen.families),
            "exclude": ",".join(chosen.excludes),
            "plugin": ",".join(path.name for path in chosen.plugins),
            "config": ",".join(path.name for path in chosen.configs),
            "deterministic": 1 if chosen.deterministic else "",
            "max_workspace": "" if chosen.max_workspace is None else chosen.max_workspace,
            "split_k": "" if chosen.split_k == "auto" else chosen.split_k,
            "index": 64 if chosen.wide_index else "",
        }
        return " ".join(f"{key}={value}" for key, value in words.items() if value != "")
