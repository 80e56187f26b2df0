"""What the instances answered when asked to run a problem, and what came of running them."""

from collections.abc import Mapping
from dataclasses import dataclass

from ckprof.instances import BuiltInstance
from ckprof.ops import Problem
from ckprof.profiler.core.row import Result, entry_name

# The pool of the instances that tuning found.
TUNED_POOL = "tuned"


@dataclass(frozen=True)
class Offer:
    """Whether an instance accepts a problem at one split factor.

    `auto` says that the instance chose the factor. `index` numbers the offers that accept, as
    ckProfiler does. `unbuildable` says that it declines because an untested Triton cannot build it,
    or if it is `optional`, any Triton. `space` names the plugin's space that it belongs to.
    """

    name: str
    family: str
    pool: str
    plugin: str
    deterministic: bool
    why_not: str | None
    workspace_bytes: int
    index: int | None
    split_k: int = 1
    auto: bool = False
    unbuildable: bool = False
    space: str = ""

    @property
    def optional(self) -> bool:
        return self.pool == TUNED_POOL or bool(self.space)

    @property
    def key(self) -> str:
        return entry_name(self.name, self.split_k)


@dataclass(frozen=True, eq=False)
class Candidates:
    """A problem's offers, as they are sent to the worker and the compile server.

    `built` has the instance of each offer that accepts, by its key, whether a pool lists it or
    not. Plugins' instances are not in it, because only the worker may load their code.
    """

    problem: Problem
    offers: list[Offer]
    built: Mapping[str, BuiltInstance]

    def joined(self, more: "Candidates") -> "Candidates":
        return Candidates(self.problem, self.offers + more.offers, {**self.built, **more.built})


@dataclass(frozen=True)
class Report:
    """`offers` holds the instances that declined too; `rows` only those that ran."""

    problem: Problem
    offers: list[Offer]
    rows: list[Result]
    warnings: tuple[str, ...] = ()

    @property
    def best(self) -> Result | None:
        return next((row for row in self.rows if row.best), None)

    @property
    def gain(self) -> float | None:
        """The best registered instance's time over the winner's, if there are both."""
        times = (row.time_us for row in self.rows if row.pool != TUNED_POOL and row.time_us)
        registered_us, best = min(times, default=None), self.best
        return registered_us / best.time_us if registered_us and best and best.time_us else None
