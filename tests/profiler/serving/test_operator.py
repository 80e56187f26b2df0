"""The operator that runs a winner inside a compiled graph."""

from contextlib import ExitStack
from dataclasses import replace
from unittest import mock

import pytest
import torch

from ckprof.ops import InputError, Problem
from ckprof.profiler.serving import operator
from ckprof.profiler.serving.choice import FallbackWarning
from ckprof.profiler.serving.kernel import Kernel, forms_of
from ckprof.profiler.serving.operator import run, run_into, winner_text
from stocking import entry_for, launches

BASE = Problem(G=2, N=2, C=3, K=5, input=(7, 6), filter=3, stride=2, left_pad=1, dtype="fp32")
each_problem = pytest.mark.parametrize(
    "problem",
    [
        replace(BASE, fused="bnorm+add+silu"),
        replace(BASE, layout="NCHW", fused="bias"),
        replace(BASE, direction="bwd_data"),
        replace(BASE, direction="bwd_weight"),
    ],
    ids=lambda problem: str(problem.fused or problem.direction),
)


@pytest.fixture(autouse=True)
def forgetting():
    yield
    operator._winner.cache_clear()


def arguments_for(problem):
    a, b, _, *extras = forms_of(problem, "cpu")
    return [torch.rand(form.shape) for form in (a, b, *extras)], winner_text(entry_for(problem))


@each_problem
def test_it_passes_opcheck(problem):
    assert set(torch.library.opcheck(run, arguments_for(problem)).values()) == {"SUCCESS"}


@each_problem
def test_torch_takes_over_from_a_kernel_that_fails(problem):
    arguments = arguments_for(problem)
    expected = run(*arguments)
    with mock.patch.object(Kernel, "run", side_effect=RuntimeError("no luck")) as failing:
        with pytest.warns(FallbackWarning, match="failed to run: RuntimeError: no luck"):
            run(*arguments)
        torch.testing.assert_close(run(*arguments), expected, check_stride=True)
    assert failing.call_count == 1


def test_a_tf32_winner_runs_only_while_tf32_is_allowed():
    arguments = arguments_for(replace(BASE, dtype="tf32"))
    for allowed in (True, False, True):
        with torch.backends.cudnn.flags(allow_tf32=allowed), launches() as seen:
            run(*arguments)
        assert len(seen) == allowed


def test_it_computes_the_fused_problem_and_refuses_other_sizes():
    (x, w, bias, addend), winner = arguments_for(replace(BASE, fused="bias+add+relu"))
    expected = (torch.conv2d(x, w, bias - 5, 2, 1, groups=2) + addend).relu()
    torch.testing.assert_close(run([x, w, bias - 5, addend], winner), expected)
    with pytest.raises(InputError, match="takes the tensors"):
        run([x[:1], w, bias, addend], winner)


@pytest.mark.parametrize("kind", ["suits", "misaligned", "other strides", "failing kernel"])
def test_compiled_code_gets_the_result_in_its_own_tensor(kind):
    operands, winner = arguments_for(BASE)
    expected = run(operands, winner)
    memory = torch.zeros(expected.numel() + 1)[int(kind == "misaligned") :]
    strides = expected.contiguous().stride() if kind == "other strides" else expected.stride()
    out = memory.as_strided(expected.shape, strides)
    with ExitStack() as stack:
        if kind == "failing kernel":
            stack.enter_context(mock.patch.object(Kernel, "run", side_effect=RuntimeError))
            stack.enter_context(pytest.warns(FallbackWarning))
        run_into(*operands, winner=winner, graphed=False, out=out)
    torch.testing.assert_close(out, expected)


def test_a_winners_text_can_stand_in_a_cpp_string():
    entry = entry_for(BASE)
    entry = replace(entry, conditions=entry.conditions._replace(device='a "card"\\ 100%'))
    text = winner_text(entry)
    assert not {'"', "\\"} & set(text)
    assert operator._entry(text).conditions == entry.conditions
