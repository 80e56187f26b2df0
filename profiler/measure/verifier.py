"""The checks that an instance must pass. Each raises a `wrong` Failure that says what differed."""

from functools import cached_property

from ckprof.ops import Problem
from ckprof.ops.bounds import Expected
from ckprof.ops.data import Inputs, Source
from ckprof.ops.tensors import same_bits
from ckprof.profiler.measure.buffers import POISON, SECOND_POISON
from ckprof.profiler.measure.outcomes import Failure
from ckprof.profiler.measure.trial import Trial


class Verifier:
    """Making one computes the problem's references."""

    def __init__(self, problem: Problem, source: Source) -> None:
        self._problem = problem
        self._exact = [(inputs, Expected.exactly(problem, inputs)) for inputs in source.exact()]
        self.real = source.real()
        self.expected = Expected.closely(problem, self.real)

    def verify(self, trial: Trial) -> float:
        """The exact pass and the real pass. Returns the real pass's largest error."""
        for inputs, expected in self._exact_for(trial):
            self._check("exact pass", trial, inputs, expected)
        real = self.expected.loosened(self._problem) if trial.is_vendor else self.expected
        max_error = self._check("real pass", trial, self.real, real)
        if trial.instance.deterministic:
            first = trial.buffers.result.clone()
            trial.run(self.real)
            if not same_bits(first, trial.buffers.result):
                raise Failure("wrong", "it claims to be deterministic, but two launches differ")
        return max_error

    def confirm(self, trial: Trial) -> None:
        """After timing: the same launch must still compute, and from what the inputs now hold."""
        self._check("after timing", trial, *self._exact_for(trial)[0])

    def _exact_for(self, trial: Trial) -> list[tuple[Inputs, Expected]]:
        return self._loosened if trial.is_vendor else self._exact

    @cached_property
    def _loosened(self) -> list[tuple[Inputs, Expected]]:
        return [(inputs, expected.loosened(self._problem)) for inputs, expected in self._exact]

    def _check(self, stage: str, trial: Trial, inputs: Inputs, expected: Expected) -> float:
        for poison in (POISON, SECOND_POISON)[: 1 + (self._problem.dtype == "int8")]:
            trial.run(inputs, poison)
            if damage := trial.damage(inputs):
                raise Failure("wrong", f"{stage}: {damage}")
            verdict = expected.judge(trial.buffers.result)
            if verdict.failure:
                raise Failure("wrong", f"{stage}: {verdict.failure}", verdict.max_error)
        return verdict.max_error
