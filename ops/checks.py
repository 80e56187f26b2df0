"""The cases of each named check, for one problem."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from functools import partial

from ckprof.ops import bounds
from ckprof.ops.case import Recipe, Reference
from ckprof.ops.data import REAL_TERMS, SHORT_TERMS, Inputs, Source, kept_terms, real_terms
from ckprof.ops.dtypes import FP32, INT8
from ckprof.ops.elementwise import acts_on_operands
from ckprof.ops.nonfinite import planted
from ckprof.ops.problem import Problem
from ckprof.ops.ranges import Scaled

Referee = Callable[[Problem, Inputs], Reference]


@dataclass(frozen=True, eq=False)
class Step:
    """One launch of a check. The vendor library takes only those with a `lenient` form."""

    check: str
    recipe: Recipe
    lenient: Recipe | None = None


def data_sets(
    problem: Problem, source: Source, timed: Inputs | None, waived: Collection[str]
) -> Iterator[tuple[str, Inputs]]:
    """Each set of inputs whose sums take a convolution on the CPU, with what it is for."""
    compute = problem.signature.types.compute_a
    yield from (("exact", inputs) for inputs in source.exact())
    yield "real", (real := source.real(REAL_TERMS))
    if "exact" not in waived and (cancelling := source.cancelling()):
        yield "cancelling", cancelling
    long = real_terms(problem, SHORT_TERMS) < real_terms(problem, REAL_TERMS)
    if "real" not in waived and compute == FP32 and long:
        # The noise of a long fp32 sum is as large as the error of three bf16 products.
        yield "short", source.real(SHORT_TERMS)
    if "range" not in waived and compute == INT8:
        yield from (("int8", inputs) for inputs in source.whole_int8())
    if "timed" not in waived and timed and timed is not real:
        yield "timed", timed


class Checks:
    """Making one computes the references. `timed` is the data that will be timed, if any is."""

    def __init__(
        self,
        problem: Problem,
        source: Source,
        timed: Inputs | None,
        waived: Collection[str],
        referee: Referee | None = None,
    ) -> None:
        self._problem, self._source = problem, source
        self._references: dict[str, list[Reference]] = defaultdict(list)
        for kind, inputs in data_sets(problem, source, timed, waived):
            kept = self._references[kind]
            kept.append((referee or Reference.computed)(problem, inputs))
            if kind in ("exact", "cancelling"):
                kept[-1] = kept[-1].compact()
        self._exact, (self._real,) = self._references["exact"], self._references["real"]
        scaled = Scaled(self._exact[0], source.gain, source.seed)
        passes = {
            "exact": self._exact_steps(),
            "real": self._real_steps(),
            "rounding": (Step("rounding", recipe) for recipe in scaled.roundings()),
            "edges": (Step("edges", recipe) for recipe in scaled.edges()),
            "range": (Step("range", recipe) for recipe in self._ranges(scaled)),
            "nonfinite": (Step("nonfinite", r) for r in planted(self._exact[0], source.seed)),
        }
        self.steps = [step for name in passes if name not in waived for step in passes[name]]
        self.real_inputs = self._real.inputs
        self.timed = None
        if timed and "timed" not in waived:
            self.timed = self._timed_step(precise="real" not in waived)

    def _exact_steps(self) -> Iterator[Step]:
        problem, first = self._problem, self._exact[0]
        terms = min(kept_terms(problem), REAL_TERMS)
        for signs in self._exact:
            lenient = bounds.for_vendor(problem, signs.deviation, terms)
            yield Step("exact", self._exactly(signs), partial(signs.case, lenient))
        if problem.fused and not acts_on_operands(problem.fused):
            # What a ReLU hides in one set, it shows in the opposite one.
            opposite = Reference(problem, self._source.negated(first.inputs), -first.sums)
            yield Step("exact", self._exactly(opposite))
        for cancelling in self._references["cancelling"]:
            yield Step("exact", self._exactly(cancelling))

    def _exactly(self, signs: Reference) -> Recipe:
        return partial(signs.case, bounds.for_signs(self._problem, signs.deviation))

    def _real_steps(self) -> Iterator[Step]:
        problem, real = self._problem, self._real
        terms = real_terms(problem, REAL_TERMS)
        lenient = bounds.for_vendor(problem, real.deviation, terms)
        yield Step("real", self._closely(real, terms), partial(real.case, lenient))
        for short in self._references["short"]:
            yield Step("real", self._closely(short, real_terms(problem, SHORT_TERMS)))

    def _closely(self, real: Reference, terms: int) -> Recipe:
        return partial(real.case, bounds.for_zero_mean(self._problem, real.deviation, terms))

    def _ranges(self, scaled: Scaled) -> Iterator[Recipe]:
        if self._problem.signature.types.compute_a != INT8:
            yield from (*scaled.operands(), *scaled.largest(), *scaled.sums())
        for whole in self._references["int8"]:
            yield self._closely(whole, real_terms(self._problem, REAL_TERMS))

    def _timed_step(self, precise: bool) -> Step:
        problem = self._problem
        (timed,) = self._references["timed"] or [self._real]
        scale = (problem, timed.deviation, problem.terms)
        strict = bounds.for_zero_mean(*scale) if timed is self._real else bounds.for_any(*scale)
        if not precise:
            strict = bounds.coarsened(strict, timed.deviation)
        lenient = bounds.coarsened(bounds.for_vendor(*scale), timed.deviation)
        return Step("timed", partial(timed.case, strict), partial(timed.case, lenient))
