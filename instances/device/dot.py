"""Accumulators, and a tile's multiply-add in the precision that the problem asks for."""

import triton
import triton.language as tl

from ckprof.instances.core.target import Target
from ckprof.instances.device.fusion import Fusion, to_tf32
from ckprof.ops import Problem


def precision_of(problem: Problem, target: Target) -> str:
    """Triton's default would multiply fp32 as tf32. Of AMD's chips only gfx942 has tf32."""
    has_tf32 = target.kind != "hip" or target.arch == "gfx942"
    return "tf32" if problem.dtype == "tf32" and has_tf32 else "ieee"


@triton.jit
def no_sums(rows: tl.constexpr, columns: tl.constexpr, fusion: Fusion) -> tl.tensor:
    return tl.zeros((rows, columns), tl.int32 if fusion.compute[0].is_int() else tl.float32)


@triton.jit
def some_steps(steps: tl.tensor) -> tl.tensor:
    """A positive count. If a loop of Hopper's multiplies might be skipped, ptxas may have each
    wait for the one before."""
    tl.assume(steps > 0)
    return steps


@triton.jit
def steps_between(low: tl.tensor, high: tl.tensor, end: tl.tensor) -> tl.tuple:
    """The first and the count of those before `end`. If there is none, the step at `end`, which the
    caller masks."""
    low = tl.minimum(low, end)
    return low, some_steps(tl.maximum(tl.minimum(high, end) - low, 1))


@triton.jit
def multiply_add(
    a: tl.tensor,
    b: tl.tensor,
    total: tl.tensor,
    precision: tl.constexpr,
    a_is_rounded: tl.constexpr = False,
    b_is_rounded: tl.constexpr = False,
) -> tl.tensor:
    """Hopper adds fp8 products imprecisely, so no more than one step of them stays out of fp32.

    An operand that is already rounded to tf32 need not pass through registers.
    """
    if precision == "tf32" and not a_is_rounded:
        a = to_tf32(a)
    if precision == "tf32" and not b_is_rounded:
        b = to_tf32(b)
    return tl.dot(
        a,
        b,
        total,
        input_precision=precision,
        max_num_imprecise_acc=a.shape[1] if a.dtype.is_fp8() else 0,
        out_dtype=total.dtype,
    )
