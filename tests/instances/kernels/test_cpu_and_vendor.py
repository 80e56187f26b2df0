"""The CPU instances and the vendor baseline, against the definition."""

from dataclasses import replace

import pytest
import torch

from ckprof.instances import Target
from ckprof.instances.kernels.vendor import Vendor
from ckprof.instances.library.registry import CPU_POOL, registered
from ckprof.ops import Problem
from ckprof.ops.layouts import LAYOUTS
from ckprof.ops.tensors import has_strides
from definition import PROBLEMS, by_definition, each_direction, each_problem, operands

CPU = Target("cpu", "CPU")


def accepting(problem):
    return [i for i in registered(CPU_POOL, problem.signature) if not i.why_not(problem, CPU)]


@each_problem
@pytest.mark.parametrize("layout", LAYOUTS)
@each_direction
@pytest.mark.parametrize("dtype", ["fp32", "bf16"])
def test_every_cpu_instance_that_accepts_a_problem_computes_it(problem, layout, direction, dtype):
    problem = replace(problem, layout=layout, direction=direction, dtype=dtype)
    whole = accepting(problem)
    split = [instance.with_split(3) for instance in whole if instance.splitting(problem, CPU)]
    assert whole and bool(split) == (direction != "fwd")
    wanted = by_definition(problem, *problem.signature.by_role(operands(problem))[:2])
    for instance in (*whole, *split):
        tensors = operands(problem)
        _, b, result = problem.signature.by_role(tensors)
        launch = instance.prepare(problem, *tensors)
        launch()
        assert torch.equal(result.double(), wanted), instance.name
        b.neg_()
        launch()
        assert torch.equal(result.double(), -wanted), instance.name


def test_the_cpu_has_at_least_three_algorithms():
    assert len({instance.family for problem in PROBLEMS for instance in accepting(problem)}) >= 3


@each_problem
@pytest.mark.parametrize("layout", LAYOUTS)
@each_direction
def test_the_vendor_baseline_computes_the_same_in_the_same_layout(problem, layout, direction):
    problem = replace(problem, layout=layout, direction=direction, dtype="fp32")
    tensors = operands(problem)
    wanted = by_definition(problem, *problem.signature.by_role(tensors)[:2])
    result = Vendor().prepare(problem, *tensors)()
    assert has_strides(result, problem.result)
    torch.testing.assert_close(result.double(), wanted, atol=1e-3, rtol=0)


@pytest.mark.parametrize(
    ("change", "note"),
    [
        ({}, ""),
        ({"layout": "NGCHW_GKCYX"}, ""),
        ({"right_pad": 1}, "timed with a padded copy of the input"),
        ({"layout": "GNHWC"}, "timed with layout copies of x and y"),
        ({"layout": "NGCHW_GKYXC"}, "timed with a layout copy of w"),
    ],
)
def test_the_vendor_baseline_admits_to_the_copies_that_it_is_timed_with(change, note):
    problem = Problem(G=2, N=2, C=4, K=4, input=(6, 6), filter=3, **change)
    assert Vendor().note(problem) == note
