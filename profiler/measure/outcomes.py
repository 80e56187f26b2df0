"""What a worker reports. This module is shared with the command's process, so it has no torch."""

import statistics
from dataclasses import dataclass, field

from ckprof.instances import Target
from ckprof.instances.core.costs import Resources
from ckprof.ops import Problem

# No instance can have this name, so it stands for the vendor library where a name is asked for.
VENDOR = ""
# The products of bf16 planes that make one of fp32.
BF16_PRODUCTS = 6
# The median's standard error, in median absolute deviations over the root of the sample count.
_MEDIAN_ERROR = 1.2533 * 1.4826


class Failure(Exception):
    """An instance, or a whole problem, ends with this row status."""

    def __init__(self, status: str, reason: str, max_error: float | None = None) -> None:
        super().__init__(status, reason, max_error)
        self.status = status
        self.reason = reason
        self.max_error = max_error

    def __str__(self) -> str:
        return self.reason


@dataclass(frozen=True)
class Environment:
    """`device` is the `--device` value that reaches this device again.

    On an `untested` Triton, a built-in instance that cannot be built declines.
    """

    device: str
    target: Target
    versions: str
    warnings: tuple[str, ...]
    code: str = ""
    untested: bool = False


@dataclass(frozen=True)
class Samples:
    """`caveat` says how the timing differed from the usual, if it did.

    `host_us` is the least that one of these launches cost the host.
    """

    times_us: tuple[float, ...] = ()
    throttled: bool = False
    caveat: str = ""
    host_us: float | None = None

    def __add__(self, other: "Samples") -> "Samples":
        return Samples(
            self.times_us + other.times_us,
            self.throttled or other.throttled,
            self.caveat or other.caveat,
            min(filter(None, (self.host_us, other.host_us)), default=None),
        )

    @property
    def median_us(self) -> float:
        return statistics.median(self.times_us)

    @property
    def noise_pct(self) -> float:
        """The standard error of the median, from a spread that outliers do not move."""
        median = self.median_us
        spread = statistics.median(abs(time - median) for time in self.times_us)
        return 100 * _MEDIAN_ERROR * spread / len(self.times_us) ** 0.5 / median


@dataclass(frozen=True)
class FirstLook:
    """An instance that passed the verifier, or was not put to it. `note` is the vendor's."""

    samples: Samples
    max_error: float | None = None
    launches: int | None = None
    note: str = ""
    resources: Resources = field(default_factory=Resources)


@dataclass(frozen=True)
class Ceilings:
    """The device's measured matrix rate, for one type, and its copy rate.

    `split_tflops` is the rate of fp32 that is split into bf16 planes, where a family does that.
    """

    tflops: float
    gb_s: float
    split_tflops: float = 0

    @property
    def best_tflops(self) -> float:
        return max(self.tflops, self.split_tflops)

    def floor_us(self, problem: Problem) -> float:
        multiplying_us = problem.flops / self.best_tflops / 1e6
        return max(multiplying_us, problem.necessary_bytes / self.gb_s / 1e3)


@dataclass(frozen=True)
class Check:
    """One line of the timer's self-check. `passed` is None where it does not apply."""

    name: str
    passed: bool | None
    detail: str
