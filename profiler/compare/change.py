"""Whether one time is slower than another, faster, or the same within the noise."""

import math
from dataclasses import dataclass

from ckprof.profiler.core.row import Result

DEFAULT_THRESHOLD_PCT = 5.0
# A larger slowdown fails however noisy or throttled the run, unless the threshold is higher.
_CEILING_PCT = 25.0
_STANDARD_ERRORS = 3
# A GPU's event timer steps by tens of nanoseconds. Samples that fall on one step show no noise.
_TIMER_STEPS_US = 0.1
# Where a run's buffers lie in memory moves a short kernel's time, which its samples cannot show.
# The best of several instances moves less than any one of them.
_PLACEMENT_US = {"problem": 0.0, "instance": 0.3}


@dataclass(frozen=True)
class Rules:
    threshold_pct: float = DEFAULT_THRESHOLD_PCT
    by: str = "problem"
    relative: bool = False
    allow_unjudged: bool = False

    @property
    def ceiling_pct(self) -> float:
        """The largest slowdown that anything can excuse."""
        return max(self.threshold_pct, _CEILING_PCT)


@dataclass(frozen=True)
class Change:
    """Two timed rows of the instance `subject` or, with none, a problem's two best times.

    It is `rough` if a row has too few samples to show its noise.
    """

    old: Result
    new: Result
    rules: Rules
    subject: str = ""
    rough: bool = False

    def figure(self, row: Result) -> float:
        """What is compared: the time, or the speed-up over the vendor library."""
        assert row.time_us
        return (row.vendor_us or 0) / row.time_us if self.rules.relative else row.time_us

    @property
    def ratio(self) -> float:
        """Above 1, NEW is slower."""
        old, new = self.figure(self.old), self.figure(self.new)
        return old / new if self.rules.relative else new / old

    @property
    def change_pct(self) -> float:
        # Without rounding, 105 / 100 would lie above a threshold of 5%.
        return round(100 * (self.ratio - 1), 9)

    @property
    def limit_pct(self) -> float:
        """The largest change that is still the same time."""
        if self.rough:
            return self.rules.ceiling_pct
        assert self.old.time_us
        error_pct = math.hypot(self.old.noise_pct or 0, self.new.noise_pct or 0)
        if self.rules.relative:
            # The vendor library's noise is not stored. It was timed in turns with the winner.
            error_pct *= math.sqrt(2)
        steps_pct = 100 * _TIMER_STEPS_US / self.old.time_us
        placement_pct = 100 * _PLACEMENT_US[self.rules.by] / self.old.time_us
        limits = (self.rules.threshold_pct + placement_pct, _STANDARD_ERRORS * error_pct, steps_pct)
        return min(max(limits), self.rules.ceiling_pct)

    @property
    def verdict(self) -> str:
        if abs(self.change_pct) <= self.limit_pct:
            return "same"
        return "slower" if self.change_pct > 0 else "faster"

    @property
    def excused(self) -> bool:
        """A lowered clock makes any kernel somewhat slower."""
        slight = self.change_pct <= self.rules.ceiling_pct
        return self.verdict == "slower" and bool(self.new.throttled) and slight

    @property
    def fails(self) -> bool:
        return self.verdict == "slower" and not self.excused
