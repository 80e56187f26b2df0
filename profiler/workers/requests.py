"""What can be asked of a worker. A request's type argument is the type of its answer."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Generic, TypeVar

from ckprof.instances.core.costs import Kernel
from ckprof.ops import Problem, Signature
from ckprof.profiler.core.offers import Candidates
from ckprof.profiler.core.settings import Settings
from ckprof.profiler.measure.outcomes import Ceilings, Check, Environment, FirstLook, Samples

Answer = TypeVar("Answer")


class Request(Generic[Answer]):
    pass


class ListGpus(Request[list[str]]):
    """Each GPU's model, by device number. Only this may come before `Open`."""


@dataclass(frozen=True)
class Open(Request[Environment]):
    """Take the device, and load the plugins and config files."""

    settings: Settings


@dataclass(frozen=True)
class ListNames(Request[list[str]]):
    signature: Signature


@dataclass(frozen=True)
class FindCandidates(Request[Candidates]):
    """Without `chosen`, also the instances that `--instance` passes over."""

    problem: Problem
    chosen: bool = True


@dataclass(frozen=True)
class MeasureCeilings(Request[Ceilings]):
    """With `fresh`, measure again what the cache on disk already has."""

    dtype: str
    fresh: bool = False


class CheckTimer(Request[list[Check]]):
    pass


@dataclass(frozen=True)
class Load(Request[None]):
    """Make the problem's data and references, and take its candidates."""

    candidates: Candidates


@dataclass(frozen=True)
class Propose(Request[Candidates]):
    """Up to `count` more candidates, near the fastest of those `known`."""

    known: Candidates
    times_us: Mapping[str, float]
    count: int


@dataclass(frozen=True)
class Extend(Request[None]):
    """Take these candidates of the loaded problem too."""

    candidates: Candidates


@dataclass(frozen=True)
class Expect(Request[None]):
    """Start on the references of the problem that will be loaded next."""

    problem: Problem


@dataclass(frozen=True)
class InstanceRequest(Request[Answer]):
    """About one candidate of the loaded problem. `key` is its offer's, or VENDOR."""

    key: str


class TakeFirstLook(InstanceRequest[FirstLook]):
    """Verify it, and take a few samples."""


@dataclass(frozen=True)
class TakeSamples(InstanceRequest[Samples]):
    count: int


class Confirm(InstanceRequest[None]):
    """Check the launch that gave the samples once more, and release it."""


class Dump(InstanceRequest[list[list[float]]]):
    """The operands A and B, the reference and the result, for ckProfiler's LOG."""


@dataclass(frozen=True)
class ListKernels(InstanceRequest[list[Kernel]]):
    """Each kernel of its launch, with its time. If `listed`, with its IR and assembly too."""

    listed: bool
