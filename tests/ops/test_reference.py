"""The CPU reference, against the definition written as plain loops."""

from dataclasses import replace

import pytest
import torch

from ckprof.ops import Problem
from ckprof.ops.gradients import gradient
from ckprof.ops.layouts import LAYOUTS
from ckprof.ops.pieces import pieces
from ckprof.ops.reference import convolve
from definition import by_definition, each_problem, operands


@each_problem
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("budget_bytes", [1, 400, 2**20])
def test_the_reference_is_the_definition_however_it_is_cut(problem, layout, budget_bytes):
    problem = replace(problem, dtype="fp32", layout=layout)
    x, w, y = operands(problem)
    convolve(problem, x, w, y, budget_bytes=budget_bytes)
    assert torch.equal(y.double(), by_definition(problem, x, w))


@each_problem
@pytest.mark.parametrize("direction", ["bwd_data", "bwd_weight"])
@pytest.mark.parametrize(
    ("layout", "budget_bytes"), list(zip(LAYOUTS, [1, 400, 2**20, 400], strict=True))
)
def test_a_gradient_is_the_definition_however_it_is_cut(problem, direction, layout, budget_bytes):
    problem = replace(problem, direction=direction, dtype="fp32", layout=layout)
    a, b, _ = problem.signature.by_role(operands(problem))
    result = gradient(problem, a, b, budget_bytes=budget_bytes)
    assert torch.equal(result.double(), by_definition(problem, a, b))


@pytest.mark.parametrize("dtype", ["fp16", "bf16"])
def test_the_reference_rounds_once_and_does_not_sum_in_the_output_type(dtype):
    problem = Problem(N=1, C=1024, K=2, input=(5,), filter=3, dtype=dtype)
    x, w, y = operands(problem)
    x.abs_(), w.abs_()
    convolve(problem, x, w, y)
    exact = by_definition(problem, x, w)
    assert not torch.equal(y.double(), exact)
    assert torch.equal(y, exact.to(y.dtype))


@each_problem
@pytest.mark.parametrize("budget_bytes", [1, 400])
def test_pieces_cover_each_output_once(problem, budget_bytes):
    covered = torch.zeros(problem.tensors[2].shape)
    for piece in pieces(problem, budget_bytes=budget_bytes):
        piece.of(covered).add_(1)
    assert covered.eq(1).all()


def test_a_wide_window_is_not_copied_over_and_over():
    problem = Problem(N=8, C=2048, K=256, input=(65, 65), filter=3, dilation=36, left_pad=36)
    assert len(list(pieces(problem))) == problem.N


def test_a_large_problem_is_cut_to_the_budget():
    problem = Problem(G=2, N=3, C=64, K=64, input=(1000, 1000), filter=7)
    y = torch.empty(problem.tensors[2].shape, device="meta")
    sizes = [4 * piece.of(y).numel() for piece in pieces(problem, budget_bytes=2**24)]
    assert 2**20 < max(sizes) <= 2**24
