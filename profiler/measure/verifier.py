"""Put an instance to the checks. Each raises a `wrong` Failure that says what differed."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager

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
        max_error = None
        repeats = self._repeats and trial.instance.deterministic
        for step in self._steps_for(trial):
            error = self._check(f"{step.check} pass", trial, step, self._poisons)
            if step is self._measured:
                max_error = error
                if repeats:
                    self._repeat(trial)
        if repeats and not self._measured:
            trial.run(self._checks.real_inputs)
            self._repeat(trial)
        return max_error

    @contextmanager
    def watching(self, trial: Trial, warm: bool) -> Iterator[Watch]:
        """For launches on the timing data. `warm` brings their tensors back into the cache."""
        if not self._checks.timed:
            yield UNWATCHED
            return
        inputs, expected = self._case(self._checks.timed, trial.is_vendor)
        watch = _Watch(trial, expected, warm, self._repeats and trial.instance.deterministic)
        yield watch
        damage, rejected = trial.findings(inputs, watch.rejected)
        if damage:
            raise Failure("wrong", f"while timed: {damage}")
        if rejected[-1] and not trial.is_vendor:
            raise Failure("wrong", f"while timed: {expected.differences(trial.buffers.result)}")
        if any(rejected):
            count = f"{sum(map(bool, rejected))} of {len(rejected)}"
            raise Failure("wrong", f"while timed: {count} launches in a row gave a wrong result")
        if watch.checksums and len(set(torch.stack(watch.checksums).tolist())) > 1:
            raise Failure("wrong", f"while timed: {_NOT_DETERMINISTIC}")

    def confirm(self, trial: Trial) -> None:
        """After timing: the same launch must compute from what the inputs now hold.

        As in real use, the result holds numbers and the workspace what the last launch left.
        """
        if self._checks.timed:
            poisons = (SECOND_POISON, POISON)[: len(self._poisons)]
            for step in self._steps_for(trial)[:1]:
                self._check("after timing", trial, step, poisons, stale=True)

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
    ) -> float | None:
        """Returns the largest error, if this is the step that measures it."""
        inputs, expected = self._case(step, trial.is_vendor)
        result = trial.buffers.result
        for poison in poisons:
            trial.start(inputs, poison, stale)
            values = [expected.rejects(result)]
            values += [expected.max_error(result)] if step is self._measured else []
            damage, (rejected, *error) = trial.findings(inputs, values)
            if damage:
                raise Failure("wrong", f"{stage}: {damage}")
            if rejected:
                reason = f"{stage}: {expected.differences(result)}"
                raise Failure("wrong", reason, expected.max_error(result).item())
        return error[0] if error else None

    def _repeat(self, trial: Trial) -> None:
        """The result must be that of the real pass's inputs."""
        words = words_of(trial.buffers.result)
        first = words.clone()
        trial.run(self._checks.real_inputs)
        if not torch.equal(first, words):
            raise Failure("wrong", f"repeat: {_NOT_DETERMINISTIC}")


class _Watch(Watch):
    """Judges each launch on the device, and poisons its result before the next."""

    host_us = 50

    def __init__(self, trial: Trial, expected: Expected, warm: bool, repeats: bool) -> None:
        self._trial, self._expected, self._warm = trial, expected, warm
        self._words = words_of(trial.buffers.result) if repeats else None
        self.rejected: list[Tensor] = []
        self.checksums: list[Tensor] = []

    def before(self) -> None:
        self._trial.wipe(self._warm)

    def after(self, returned: object) -> None:
        own = self._trial.is_vendor and isinstance(returned, Tensor)
        result = returned if own else self._trial.buffers.result
        assert isinstance(result, Tensor)
        self.rejected.append(self._expected.rejects(result))
        if self._words is not None:
            self.checksums.append(self._words.sum(dtype=self._words.dtype))
