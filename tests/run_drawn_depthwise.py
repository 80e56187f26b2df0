"""Hold the depthwise families that take any filter to the definition, on drawn problems.

Run with TRITON_INTERPRET=1. Prints each family and direction that ran.
"""

from dataclasses import replace

import torch
from hypothesis import Phase, given, seed, settings

from ckprof.instances import BlockedDepthwise, ToeplitzDepthwise, build
from ckprof.instances.core.target import INTERPRETER
from ckprof.instances.kernels.depthwise.toeplitz import algorithm as toeplitz
from ckprof.ops.signature import DIRECTIONS
from definition import by_definition, operands
from verifying import depthwise_problems


def check(problem):
    blocked = BlockedDepthwise((2, 4), 4, 4, lanes=2 if problem.layout == "NHWGC" else 1)
    x, w, y = operands(problem)
    a, b, result = problem.signature.by_role((x, w, y))
    expected = by_definition(problem, a, b).to(result.dtype)
    for algorithm in (blocked, ToeplitzDepthwise((64, 64, 64))):
        instance = build(problem.signature, algorithm)
        if instance.why_not(problem, INTERPRETER):
            continue
        if problem.direction == "bwd_weight":
            instance = instance.with_split(problem.N)
        result.fill_(float("nan"))
        instance.prepare(problem, x, w, y)()
        assert torch.equal(result, expected), f"{instance.name} is wrong on {problem}"
        print(algorithm.family, problem.direction)


@seed(0)
@settings(max_examples=10, deadline=None, database=None, phases=[Phase.generate])
@given(depthwise_problems(["fp16", "tf32"], longest=(30, 6, 3), largest=9, groups=(2,)))
def check_each_direction(problem):
    for direction in DIRECTIONS:
        check(replace(problem, direction=direction))


if __name__ == "__main__":
    # That rule is one of speed, and larger filters are slow to interpret.
    toeplitz._FEWEST_TRANSPOSED_TAPS = toeplitz._FEWEST_TAPS
    check_each_direction()
