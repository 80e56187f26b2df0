"""How far a right kernel may be from the reference, before it rounds to the result's type."""

from dataclasses import dataclass, replace

from ckprof.ops.data import REAL_TERMS, SHORT_TERMS
from ckprof.ops.dtypes import FP32, INT8, TF32
from ckprof.ops.elementwise import acts_on_operands, is_curved
from ckprof.ops.problem import Problem

# A matrix unit truncates once for every 8 terms or more, by up to 2^-23 of a running sum that stays
# within 4 deviations. That is 2^-24 of a deviation for each term, and 2^-12 for 4,096 of them.
_TRUNCATION_PER_TERM = 2.0**-24
_SUMMATION_SLACK = 2.0**-12
# Hopper's fp8 multiply keeps about 14 bits of a sum until the kernel moves it to fp32.
_FP8_SLACK = 2.0**-7
# For SHORT_TERMS terms. Rounding each addition to fp32 costs them 1e-7 of a deviation on average,
# and ten times that in the worst of 10^8 sums. Three bf16 products cost 4e-6 on average.
_FP32_SLACK = 2.0**-18
# Up to this length, the fp32 reference adds random int8 products exactly.
_EXACT_INT8_TERMS = 2**17
# Passes any sensible precision, but no unwritten or misplaced output.
_COARSE_SLACK = 2.0**-4
# A few fp32 operations in any order, and then also a GPU's fast exponential, log and division.
_ARITHMETIC_SLACK, _FUNCTION_SLACK = 2.0**-20, 2.0**-18
# torch rounds after each of its few operations, on values of up to six deviations.
_VENDOR_ROUNDINGS = 24
_VENDOR_PARTIAL_ROUNDINGS = 8


@dataclass(frozen=True)
class Tolerance:
    """A sum `c` may be off by `absolute + relative * |c|`.

    A fused function's arguments and its value may each be off by the share `function`.
    """

    absolute: float = 0.0
    relative: float = 0.0
    function: float = 0.0


def for_signs(problem: Problem, deviation: float) -> Tolerance:
    """Sums of equal powers of two are exact in any order. Computed operands are not such."""
    if acts_on_operands(problem.fused):
        return for_any(problem, deviation, min(problem.terms, REAL_TERMS))
    return Tolerance(function=_function_slack(problem))


def for_any(problem: Problem, deviation: float, terms: int) -> Tolerance:
    """For sums of `terms` non-zero terms, whose root mean square is `deviation`."""
    types = problem.signature.types
    slack = max(
        _FP8_SLACK if types.multiplies_fp8 else _SUMMATION_SLACK, terms * _TRUNCATION_PER_TERM
    )
    if types.compute_a == INT8 and terms <= _EXACT_INT8_TERMS and not _operand_slack(problem):
        slack = 0.0
    return Tolerance((slack + _operand_slack(problem)) * deviation, 0.0, _function_slack(problem))


def for_zero_mean(problem: Problem, deviation: float, terms: int) -> Tolerance:
    """fp32 is held to additions that round to nearest, whose errors grow as a random walk."""
    if problem.signature.types.compute_a != FP32:
        return for_any(problem, deviation, terms)
    slack = _FP32_SLACK * max(1, terms / SHORT_TERMS) ** 0.5 + _operand_slack(problem)
    return Tolerance(slack * deviation, slack / 2, _function_slack(problem))


def for_vendor(problem: Problem, deviation: float, terms: int) -> Tolerance:
    """For a library that may use transforms, and that rounds after every operation."""
    unit, strict = problem.result.element.unit_roundoff, for_any(problem, deviation, terms)
    # torch's CPU gradients round partial sums to a 16-bit type.
    roundings = 0 if problem.direction == "fwd" else _VENDOR_PARTIAL_ROUNDINGS
    roundings = _VENDOR_ROUNDINGS if problem.fused else roundings
    absolute = strict.absolute + roundings * unit * deviation
    return Tolerance(absolute, 2 * unit, strict.function + _VENDOR_ROUNDINGS * unit)


def coarsened(tolerance: Tolerance, deviation: float) -> Tolerance:
    return replace(tolerance, absolute=tolerance.absolute + _COARSE_SLACK * deviation)


def _function_slack(problem: Problem) -> float:
    approximate = problem.signature.fused == "dynamic" or is_curved(problem.fused)
    return _FUNCTION_SLACK if approximate else _ARITHMETIC_SLACK


def _operand_slack(problem: Problem) -> float:
    if not acts_on_operands(problem.fused):
        return 0.0
    compute = problem.signature.types.compute_a
    if compute == INT8:
        return _SUMMATION_SLACK
    # A computed operand may be rounded to tf32 or not. In another type, a sum of two operands that
    # is rounded twice may now and then land on the neighbouring value.
    roundings = 32 / min(problem.terms, REAL_TERMS) ** 0.5 + 16 * (compute == TF32)
    return roundings * compute.unit_roundoff
