"""The CPU instances and the vendor baseline, against the definition."""

from dataclasses import replace

import pytest
import torch

from ckprof.instances import Target
from ckprof.instances.registry import CPU_POOL, registered
from ckprof.instances.vendor import Vendor
from ckprof.ops import Problem
from ckprof.ops.layouts import LAYOUTS
from ckprof.ops.tensors import has_strides
from definition import PROBLEMS, by_definition, each_problem, operands

CPU = Target("cpu", "CPU")


def accepting(problem):
    return [i for i in registered(CPU_POOL, problem.signature) if not i.why_not(problem, CPU)]


@each_problem
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("dtype", ["fp32", "bf16"])
def test_every_cpu_instance_that_accepts_a_problem_computes_it(problem, layout, dtype):
    problem = replace(problem, layout=layout, dtype=dtype)
    assert accepting(problem)
    wanted = by_definition(problem, *operands(problem)[:2])
    for instance in accepting(problem):
        x, w, y = operands(problem)
        launch = instance.prepare(problem, x, w, y)
        launch()
        assert torch.equal(y.double(), wanted), instance.name
        w.neg_()
        launch()
        assert torch.equal(y.double(), -wanted), instance.name


def test_the_cpu_has_at_least_three_algorithms():
    assert len({instance.family for problem in PROBLEMS for instance in accepting(problem)}) >= 3


@each_problem
@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_vendor_baseline_computes_the_same_output_in_the_same_layout(problem, layout):
    problem = replace(problem, layout=layout, dtype="fp32")
    x, w, y = operands(problem)
    result = Vendor().prepare(problem, x, w, y)()
    assert has_strides(result, problem.tensors[2])
    torch.testing.assert_close(result.double(), by_definition(problem, x, w), atol=1e-3, rtol=0)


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
