"""What most likely limits each kernel of a launch: the first of a list of rules that holds."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from math import prod

from ckprof.instances import Target
from ckprof.instances.core.costs import Kernel
from ckprof.ops import Problem
from ckprof.profiler.inspection.occupancy import Occupancy, idle_share, occupancy_of, waves_of
from ckprof.profiler.measure.outcomes import BF16_PRODUCTS, Ceilings

# Shares of a kernel's time.
_NEAR_CEILING, _SEVERE, _NOTABLE = 0.8, 0.4, 0.15
# A kernel this short is mostly the latency of its start and of its first loads.
_SHORT_US = 5
_MANY_SPILL_BYTES, _WIDE_LOAD_BYTES, _FEW_WARPS = 64, 16, 0.25
# The multiply-adds for each element loaded of a 128 x 64 tile.
_ENOUGH_REUSE = 128 * 64 / (128 + 64)
# With no device: an H100's FLOPs for each byte of memory, on 16-bit matrices and on scalars.
_MATRIX_BALANCE, _SCALAR_BALANCE = 260, 17


@dataclass(frozen=True)
class Finding:
    """`padding` is the share of the kernel's multiply-adds that the problem does not need."""

    kernel: Kernel
    occupancy: Occupancy | None
    waves: float | None
    padding: float | None
    limit: str


@dataclass(frozen=True)
class Roofs:
    """The device's measured ceilings, in the problem's type and in fp32."""

    matrix: Ceilings
    scalar: Ceilings

    def of(self, matrix: bool) -> Ceilings:
        return Ceilings(self.matrix.best_tflops, self.matrix.gb_s) if matrix else self.scalar


def percent(share: float) -> str:
    """Nearly all is never rounded up to all."""
    return f"{share:.0%}" if share < 0.99 else f"{min(share, 0.999):.1%}"


def findings_of(
    kernels: Sequence[Kernel], problem: Problem, target: Target, roofs: Roofs | None = None
) -> list[Finding]:
    findings = []
    for kernel in kernels:
        rules = _Rules(kernel, kernels, problem, target, roofs)
        waves = waves_of(kernel, rules.occupancy, target)
        findings.append(Finding(kernel, rules.occupancy, waves, rules.padding, next(rules.held())))
    return findings


class _Rules:
    def __init__(
        self,
        kernel: Kernel,
        launch: Sequence[Kernel],
        problem: Problem,
        target: Target,
        roofs: Roofs | None,
    ) -> None:
        self._kernel, self._launch = kernel, launch
        self._problem, self._target = problem, target
        self.occupancy = occupancy_of(kernel, target)
        # A large batch is cut into pieces, each with a kernel of its own.
        stated = sum(other.work.multiply_adds for other in launch if other.work)
        self._share_of_work = kernel.work.multiply_adds / stated if kernel.work else 1
        flops = 2 * stated if kernel.work else problem.flops
        self.padding = max(0.0, 1 - problem.flops / flops) if kernel.work else None
        # A kernel with no assembly to read is given the higher ceiling.
        self._matrix = kernel.code.matrix if kernel.code else True
        self._ceilings = roofs and roofs.of(self._matrix)
        if self._ceilings:
            balance = 1e3 * self._ceilings.tflops / self._ceilings.gb_s
        elif self._matrix and problem.dtype == "fp32" and target.kind == "cuda":
            balance = _MATRIX_BALANCE / BF16_PRODUCTS
        elif self._matrix:
            balance = _MATRIX_BALANCE * 2 / problem.signature.types.compute_a.bytes
        else:
            balance = _SCALAR_BALANCE
        self._computes = flops / problem.necessary_bytes > balance

    def held(self) -> Iterator[str]:
        """The sentences of the rules that hold, the likeliest first."""
        kernel = self._kernel
        if self.occupancy and not self.occupancy.programs:
            lacking = " and ".join(self.occupancy.limited_by)
            yield f"It cannot be launched: a multiprocessor has too little room for its {lacking}."
        if not kernel.grid and not kernel.code:
            yield f"It is a copy or a fill{self._share_of_launch()}."
        if not kernel.work and any(other.work for other in self._launch):
            yield (
                "It only rearranges or adds up data for the kernel that multiplies"
                f"{self._share_of_launch()}, so memory traffic and the cost of a launch limit it."
            )
        if self._does_it_all():
            yield from self._near_a_ceiling()
        if kernel.time_us is not None and kernel.time_us < _SHORT_US:
            yield "It is so short that the latency of its start and its first loads limits it."
        yield from self._wasted(_SEVERE)
        yield from self._poor_code()
        # Most of the multiprocessors are enough to saturate the memory.
        if self._computes:
            yield from self._wasted(_NOTABLE)
        yield from self._poor_shape()
        if not self._does_it_all():
            yield f"It does a part of the work{self._share_of_launch()}, and no figure stands out."
        resource = "the rate of multiplying" if self._computes else "memory bandwidth"
        reached = self._reached()
        of_ceiling = f", of which it reaches {reached[self._computes]:.0%}" if reached else ""
        yield f"No figure stands out, so the likeliest limit is {resource}{of_ceiling}."

    def _does_it_all(self) -> bool:
        """Whether the problem's arithmetic, or a known piece of it, is this kernel's."""
        return bool(self._kernel.work) or len(self._launch) == 1

    def _share_of_launch(self) -> str:
        total = sum(kernel.time_us or 0 for kernel in self._launch)
        own = self._kernel.time_us
        return f", in {own / total:.0%} of the launch's time" if own else ""

    def _reached(self) -> tuple[float, float] | None:
        """The useful shares of the memory's and of the multipliers' ceiling."""
        if not (self._ceilings and (time_us := self._kernel.time_us)):
            return None
        gb_s = self._share_of_work * self._problem.necessary_bytes / time_us / 1e3
        tflops = self._share_of_work * self._problem.flops / time_us / 1e6
        return gb_s / self._ceilings.gb_s, tflops / self._ceilings.tflops

    def _near_a_ceiling(self) -> Iterator[str]:
        memory, multiplying = self._reached() or (0, 0)
        if multiplying >= max(memory, _NEAR_CEILING):
            yield f"The rate of multiplying limits it: it reaches {multiplying:.0%} of the ceiling."
        if memory >= _NEAR_CEILING:
            yield f"Memory bandwidth limits it: it reaches {memory:.0%} of the copy ceiling."

    def _wasted(self, least: float) -> Iterator[str]:
        """Padding costs time only where the multipliers are the limit."""
        kernel, count = self._kernel, self._target.multiprocessors
        idle, programs = idle_share(kernel, self._target), prod(kernel.grid)
        padding = (self.padding or 0) * self._computes
        if padding >= max(idle, least):
            share = percent(padding)
            yield f"Its tiles fit these sizes badly: {share} of its multiplies are padding."
        if idle >= least and programs < count:
            yield f"It has too few programs: only {programs} of {count} multiprocessors get work."
        if idle >= least:
            yield (
                f"Its work does not divide evenly among {count} multiprocessors, so they idle for"
                f" about {idle:.0%} of its time."
            )

    def _poor_code(self) -> Iterator[str]:
        code, spilt = self._kernel.code, self._kernel.resources.spill_bytes or 0
        if spilt >= _MANY_SPILL_BYTES:
            yield f"It is short of registers: each thread spills {spilt:,} bytes to local memory."
        if not (code and self._does_it_all()):
            return
        # Matrix units consume operands far faster than narrow loads can bring them.
        wide = _WIDE_LOAD_BYTES if code.matrix else _WIDE_LOAD_BYTES // 4
        if not code.tma and 0 < code.load_bytes < wide:
            yield (
                f"Issuing loads limits it: the widest moves {code.load_bytes} of the"
                f" {_WIDE_LOAD_BYTES} bytes that a thread can load at once."
            )
        if not code.matrix and self._computes:
            yield "Scalar arithmetic limits it: it does not use the matrix units."

    def _poor_shape(self) -> Iterator[str]:
        work, occupancy = self._kernel.work, self.occupancy
        if (
            work
            and work.tile
            and self._computes
            and prod(work.tile) / sum(work.tile) < _ENOUGH_REUSE
        ):
            yield (
                f"Fetching operands limits it: a tile of {work.tile[0]}x{work.tile[1]} makes few"
                " multiplies of each element that it loads."
            )
        # A matrix kernel hides latency with its pipeline instead.
        if occupancy and not self._matrix and occupancy.share < _FEW_WARPS:
            yield (
                f"It has too few warps to hide the latency of memory: its"
                f" {' and '.join(occupancy.limited_by)} keep occupancy at {occupancy.share:.0%}."
            )
