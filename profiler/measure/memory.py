"""The device memory that measuring a problem takes."""

import math

from ckprof.ops import Problem
from ckprof.ops.data import REAL_TERMS, SHORT_TERMS, exact_draws, kept_terms, real_terms
from ckprof.ops.elementwise import acts_on_operands
from ckprof.ops.layouts import TensorSpec
from ckprof.ops.tensors import BOX_ELEMENTS
from ckprof.profiler.core.settings import Settings

# The fp32 tensors that working out one box of limits takes, without and with a fused function.
_BOX_TENSORS, _FUSED_BOX_TENSORS = 6, 18


def needed_bytes(problem: Problem, settings: Settings) -> int:
    """With only one derived case at a time. The verifier keeps them all if there is room."""
    a, b, result = problem.signature.by_role(problem.tensors)
    inputs = _input_bytes(problem)
    own_timing_data = settings.data != "random" or problem.dtype == "int8"
    need = result.bytes + (2 + own_timing_data) * inputs
    if not settings.verify:
        return need
    computed = acts_on_operands(problem.fused)
    thinned = (a if problem.direction == "bwd_weight" else b).bytes * (1 + computed)
    long_exact = kept_terms(problem) < problem.terms
    long_real = real_terms(problem, REAL_TERMS) < problem.terms
    short = problem.dtype == "fp32" and real_terms(problem, SHORT_TERMS) < problem.terms
    whole_int8 = 4 * (problem.dtype == "int8")
    opposite = bool(problem.fused) and not computed
    need += (1 + long_exact + whole_int8) * inputs
    need += (long_exact * exact_draws(problem) + long_real + short + opposite) * thinned
    # The sums of signs are kept in fp16, unless there are enough of them to pass 2,048.
    sign_bytes = 4 if computed or kept_terms(problem) > 2**17 else 2
    sums = sign_bytes * (exact_draws(problem) + long_exact + opposite)
    sums += 4 * (1 + short + whole_int8 + (settings.timed and (long_real or own_timing_data)))
    need += sums * result.elements
    # One of these at a time: a derived case, with its operands in fp16 if they are narrower;
    derived = inputs + sign_bytes * result.elements + 4 * (a.element.bytes == 1) * a.elements
    derived += max(map(_compared_bytes, (a, b, *problem.extras)))
    derived += 4 * result.elements * bool(problem.extras)
    # the first result of a repeat;
    repeating = result.bytes + _compared_bytes(result)
    # a reference before it is narrowed, a weight gradient's in fp64;
    adding = (16 * (problem.direction == "bwd_weight") + 4 * long_exact) * result.elements
    # the signs that cancel, with the pairing of the longest axis.
    pairing = long_exact * (5 * thinned // a.element.bytes + 24 * max(a.shape))
    box = 4 * min(max(spec.elements for spec in problem.tensors), BOX_ELEMENTS)
    box *= _FUSED_BOX_TENSORS if problem.fused else _BOX_TENSORS
    return need + max(derived, repeating, adding, pairing) + box


def case_bytes(problem: Problem) -> int:
    """The most that keeping one case takes: its inputs, two limits, a mask, and sums or centres."""
    result = problem.result
    return _input_bytes(problem) + (2 * max(2, result.element.bytes) + 5) * result.elements


def _compared_bytes(spec: TensorSpec) -> int:
    """What comparing two copies of the tensor takes: a flag for each word."""
    return spec.bytes // math.gcd(spec.bytes, 8)


def _input_bytes(problem: Problem) -> int:
    return problem.bytes - problem.result.bytes + sum(spec.bytes for spec in problem.extras)
