"""`torch.ops.ckprof.run`."""

import pytest
import torch

from ckprof.ops import InputError, Problem
from ckprof.profiler.serving.kernel import forms_of
from ckprof.profiler.serving.operator import run, winner_text
from stocking import entry_for

SIZES = {"G": 2, "N": 2, "C": 3, "K": 2, "input": (5, 4), "filter": 3, "dtype": "fp32"}


def operands_of(problem):
    a, b, _, *extras = forms_of(problem, "cpu")
    return [torch.rand(form.shape) for form in (a, b, *extras)]


@pytest.mark.parametrize("layout", ["NCHW", "NHWC"])
@pytest.mark.parametrize(
    "kind", [{"fused": "bias+add+relu"}, {"direction": "bwd_data"}, {"direction": "bwd_weight"}]
)
def test_opcheck_passes(layout, kind):
    problem = Problem(**SIZES, **kind, layout=layout)
    results = torch.library.opcheck(run, (operands_of(problem), winner_text(entry_for(problem))))
    assert set(results.values()) == {"SUCCESS"}


def test_it_computes_the_fused_problem_and_refuses_other_sizes():
    problem = Problem(**SIZES, fused="bias+add+relu")
    x, w, bias, addend = operands_of(problem)
    winner = winner_text(entry_for(problem))
    expected = (torch.conv2d(x, w, bias - 5, groups=2) + addend).relu()
    torch.testing.assert_close(run([x, w, bias - 5, addend], winner), expected)
    with pytest.raises(InputError, match="takes the tensors"):
        run([x[:1], w, bias, addend], winner)
