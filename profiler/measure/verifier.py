"""Put an instance to the checks. Each raises a `wrong` Failure that says what differed."""

from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import compress
from typing import NamedTuple

import torch
from torch import Tensor

from ckprof.ops import Problem
from ckprof.ops.case import Case
from ckprof.ops.checks import Checks, Step
from ckprof.ops.expected import Expected
from ckprof.ops.tensors import words_of
from ckprof.profiler.measure.buffers import POISON, SECOND_POISON
from ckprof.profiler.measure.memory import case_bytes
from ckprof.profiler.measure.outcomes import Failure
from ckprof.profiler.measure.timer import UNWATCHED, Watch
from ckprof.profiler.measure.trial import Trial

# The rest of the free memory is for the instances' workspaces.
_KEPT_SHARE = 1 / 3
_NOT_DETERMINISTIC = "it claims to be deterministic, but two launches differ"


class _Finding(NamedTuple):
    """Of one launch, still on the device. `flags` are the buffers' damage, then a wrong result.

    With nothing `expected`, the result had to equal the one before.
    """

    stage: str
    flags: Tensor
    expected: Expected | None = None
    max_error: Tensor | None = None

    def bare(self) -> "_Finding":
        """Without its case, for which there may be no room."""
        return self._replace(expected=None)


class Verifier:
    """It keeps the cases that fit in a share of `free_bytes`, and makes the others at each use."""

    def __init__(
        self, problem: Problem, checks: Checks, waived: Collection[str], free_bytes: int
    ) -> None:
        self._checks = checks
        self._repeats = "repeat" not in waived
        # A poison is a valid int8, so an unwritten int8 output shows only under two of them.
        self._poisons = (POISON, SECOND_POISON)[: 1 + (problem.dtype == "int8")]
        self._room = int(_KEPT_SHARE * free_bytes) // case_bytes(problem)
        self._kept: dict[tuple[Step, bool], Case] = {}
        self._measured = next((step for step in checks.steps if step.check == "real"), None)
        # Make the cases now, so that this counts against no instance's time limit.
        for step in [*filter(None, [checks.timed]), *checks.steps][: self._room]:
            self._case(step, lenient=False)

    def verify(self, trial: Trial) -> float | None:
        """Every check that is not about timing. Returns the real pass's largest error."""
        if not trial.keeps_to_stream:
            return self._verify_in_turn(trial)
        # Queue every check, and wait once. To describe a fault takes a wait after each launch.
        queued = list(map(_Finding.bare, self._findings(trial)))
        stages = (finding.stage for finding in queued for _ in range(len(finding.flags)))
        flags = torch.cat([finding.flags for finding in queued]).tolist()
        if stage := next(compress(stages, flags), None):
            self._verify_in_turn(trial)
            raise Failure("wrong", f"{stage}: it failed once, and passed when it was run again")
        return _largest(finding.max_error for finding in queued)

    @contextmanager
    def watching(self, trial: Trial, warm: bool) -> Iterator[Watch]:
        """For launches on the timing data. `warm` brings their tensors back into the cache."""
        if not self._checks.timed:
            yield UNWATCHED
            return
        case = self._case(self._checks.timed, trial.is_vendor)
        watch = _Watch(trial, case, warm, self._repeats and trial.instance.deterministic)
        yield watch
        watch.judge()

    def confirm(self, trial: Trial) -> None:
        """After timing: the same launch must compute from what the inputs now hold.

        As in real use, the result holds numbers and the workspace what the last launch left.
        """
        if self._checks.timed:
            poisons = (SECOND_POISON, POISON)[: len(self._poisons)]
            for step in self._steps_for(trial)[:1]:
                for finding in self._check("after timing", trial, step, poisons, stale=True):
                    _judge(trial, finding)

    def _verify_in_turn(self, trial: Trial) -> float | None:
        return _largest(map(partial(_judge, trial), self._findings(trial)))

    def _findings(self, trial: Trial) -> Iterator[_Finding]:
        repeats = self._repeats and trial.instance.deterministic
        for step in self._steps_for(trial):
            yield from self._check(f"{step.check} pass", trial, step, self._poisons)
            if repeats and step is self._measured:
                yield self._repeat(trial)
        if repeats and not self._measured:
            trial.start(self._checks.real_inputs)
            yield self._repeat(trial)

    def _steps_for(self, trial: Trial) -> list[Step]:
        return [step for step in self._checks.steps if step.lenient or not trial.is_vendor]

    def _case(self, step: Step, lenient: bool) -> Case:
        if case := self._kept.get((step, lenient)):
            return case
        case = (step.lenient if lenient and step.lenient else step.recipe)()
        if len(self._kept) < self._room:
            case = Case(case.inputs, case.expected.stored(centres=step is self._measured))
            self._kept[step, lenient] = case
        return case

    def _check(
        self, stage: str, trial: Trial, step: Step, poisons: tuple[int, ...], stale: bool = False
    ) -> Iterator[_Finding]:
        inputs, expected = self._case(step, trial.is_vendor)
        result = trial.buffers.result
        for poison in poisons:
            trial.start(inputs, poison, stale)
            flags = torch.cat([trial.damage(inputs), expected.rejects(result)[None]])
            max_error = expected.max_error(result) if step is self._measured else None
            yield _Finding(stage, flags, expected, max_error)

    def _repeat(self, trial: Trial) -> _Finding:
        """The result must be that of the real pass's inputs."""
        words = words_of(trial.buffers.result)
        first = words.clone()
        trial.start(self._checks.real_inputs)
        return _Finding("repeat", (first != words).any(0, keepdim=True))


def _judge(trial: Trial, finding: _Finding) -> Tensor | None:
    """Call this before the next launch. Returns the finding's largest error."""
    (*damage, rejected), result = finding.flags.tolist(), trial.buffers.result
    if deed := trial.buffers.explain(damage):
        raise Failure("wrong", f"{finding.stage}: {deed}")
    if rejected and (expected := finding.expected):
        reason = f"{finding.stage}: {expected.differences(result)}"
        raise Failure("wrong", reason, expected.max_error(result).item())
    if rejected:
        raise Failure("wrong", f"{finding.stage}: {_NOT_DETERMINISTIC}")
    return finding.max_error


def _largest(errors: Iterable[Tensor | None]) -> float | None:
    return max((error.item() for error in errors if error is not None), default=None)


class _Watch(Watch):
    """Judges each launch on the device, and poisons its result before the next."""

    def __init__(self, trial: Trial, case: Case, warm: bool, repeats: bool) -> None:
        self._trial, (self._inputs, self._expected), self._warm = trial, case, warm
        self._words = words_of(trial.buffers.result) if repeats else None
        self._rejected: list[Tensor] = []
        self._checksums: list[Tensor] = []
        self._damage: Tensor | None = None

    def before(self) -> None:
        self._trial.wipe(self._warm)

    def after(self, returned: object) -> None:
        own = self._trial.is_vendor and isinstance(returned, Tensor)
        result = returned if own else self._trial.buffers.result
        assert isinstance(result, Tensor)
        self._rejected.append(self._expected.rejects(result))
        if self._words is not None:
            self._checksums.append(self._words.sum(dtype=self._words.dtype))

    def end(self) -> None:
        """A plugin may still be writing from another stream, until the timer has waited."""
        if self._trial.keeps_to_stream:
            self._damage = self._trial.damage(self._inputs)

    def judge(self) -> None:
        trial, rejected = self._trial, torch.stack(self._rejected).tolist()
        damage = trial.damage(self._inputs) if self._damage is None else self._damage
        if deed := trial.buffers.explain(damage.tolist()):
            raise Failure("wrong", f"while timed: {deed}")
        if rejected[-1] and not trial.is_vendor:
            differences = self._expected.differences(trial.buffers.result)
            raise Failure("wrong", f"while timed: {differences}")
        if any(rejected):
            count = f"{sum(rejected)} of {len(rejected)}"
            raise Failure("wrong", f"while timed: {count} launches in a row gave a wrong result")
        if self._checksums and len(set(torch.stack(self._checksums).tolist())) > 1:
            raise Failure("wrong", f"while timed: {_NOT_DETERMINISTIC}")
