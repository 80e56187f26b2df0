"""Fused operations and narrow types: their maths, and that neither hides a wrong convolution."""

import math
from dataclasses import replace

import pytest
import torch
from hypothesis import given, seed, settings

from ckprof.instances import Instance, by_name
from ckprof.instances.core.target import Target
from ckprof.instances.kernels.vendor import Vendor, _Call
from ckprof.ops import Fused, InputError, Problem
from ckprof.ops.dtypes import DTYPES
from ckprof.ops.elementwise import finished
from ckprof.ops.tensors import narrowed
from verifying import FUSED, failures, problems, shape_list

PROBLEM = Problem(G=2, N=2, C=24, K=5, input=(7, 6), filter=3, left_pad=1)


@pytest.mark.parametrize(
    ("text", "extras", "formula"),
    [
        ("clamp:floor=-1,ceil=2", [], lambda c: min(max(c, -1), 2)),
        ("bias_clamp:ceil=3", [1.5], lambda c: min(max(c + 1.5, 0), 3)),
        ("bias_bnorm_clamp:epsilon=1", [1, 2, 3, -4, 5], lambda c: max(-4 * (c - 1) / 2 + 5, 0)),
        ("bilinear:alpha=2,beta=3", [5], lambda c: 2 * c + 15),
        ("scale:scale=-2", [], lambda c: -2 * c),
        ("convscale:scale_in=2,scale_wei=3,scale_out=5", [], lambda c: 30 * c),
        ("convinvscale:scale_in=2,scale_wei=3,scale_out=5", [], lambda c: c / 30),
        ("convscale_add:scale_in=2,scale_wei=3,scale_out=5", [7], lambda c: (6 * c + 7) * 5),
        ("convscale_relu:scale_in=-2,scale_out=-5", [], lambda c: max(-2 * c, 0) * -5),
        ("comb_convscale:scale_in=2,scale_wei=3", [], lambda c: 6 * c),
        ("comb_convscale_relu:scale_wei=-3", [], lambda c: max(-3 * c, 0)),
        ("bias_relu_add", [1, -5], lambda c: max(c + 1, 0) - 5),
        ("scaleadd_scaleadd_relu", [3, -5], lambda c: max(c + 1, 0)),
        ("swish:beta=2", [], lambda c: c / (1 + math.exp(-2 * c))),
        ("sigmoid", [], lambda c: 1 / (1 + math.exp(-c))),
        ("passthrough", [], lambda c: c),
        ("logistic:alpha=3", [], lambda c: 3 / (1 + 3 * math.exp(-c))),
        ("tanh", [], math.tanh),
        ("relu", [], lambda c: max(c, 0)),
        ("soft_relu:alpha=2", [], lambda c: math.log(1 + math.exp(2 * c)) / 2),
        ("abs", [], abs),
        ("power:alpha=1,beta=2,gamma=3", [], lambda c: (1 + 2 * c) ** 3),
        ("clipped_relu", [], lambda c: min(1, max(0, c))),
        ("leaky_relu", [], lambda c: c if c > 0 else 0.01 * c),
        ("elu:alpha=2", [], lambda c: c if c > 0 else 2 * math.expm1(c)),
        ("bias", [300], lambda c: c + 300),
        ("bnorm+add+relu:epsilon=1", [2, 3, -4, 5, -6], lambda c: max(-2 * (c - 2) - 1, 0)),
        ("bias+add+relu6", [1, 2], lambda c: min(max(c + 3, 0), 6)),
        ("add+leaky_relu:alpha=0.5", [1], lambda c: max(c + 1, (c + 1) / 2)),
        ("silu", [], lambda c: c / (1 + math.exp(-c))),
        ("gelu", [], lambda c: c * (1 + math.erf(c / 2**0.5)) / 2),
        ("gelu_tanh", [], lambda c: c * (1 + math.tanh(0.7978846 * (c + 0.044715 * c**3))) / 2),
        ("hardswish", [], lambda c: c * min(max(c + 3, 0), 6) / 6),
    ],
)
def test_an_operation_is_ckprofilers_formula(text, extras, formula):
    sums = [-3.0, -0.25, 0.0, 0.5, 4.0]
    tensors = [torch.tensor(float(extra)) for extra in extras]
    result = finished(Fused.parse(text), torch.tensor(sums), tensors)
    assert result.tolist() == pytest.approx(list(map(formula, sums)), abs=1e-5)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("clamp:floor=2,ceil=1", "floor must be below ceil"),
        ("convinvscale:scale_in=0", "divisor"),
        ("scale:scale=inf", "finite"),
        ("scale:scale=1e39", "fit in fp32"),
        ("bias_bnorm_clamp:epsilon=-1", "0 or more"),
        ("relu+bias", "bias or bnorm, then add, then one activation"),
        ("bias+bnorm", "bias or bnorm, then add, then one activation"),
        ("bias+", "unknown step of a chain ''"),
        ("bias_clamp+add", "unknown step of a chain 'bias_clamp'"),
        ("bnorm:epsilon=1e-3+relu", "values follow its last step"),
        ("bias+relu:epsilon=1", "takes no values"),
        ("bias+clipped_relu:alpha=2", "alpha must be below beta"),
    ],
)
def test_values_that_make_no_sense_are_refused(text, cause):
    with pytest.raises(InputError, match=cause):
        Fused.parse(text)


@pytest.mark.parametrize(
    ("text", "fits"),
    [
        ("convinvscale:scale_in=1e-20,scale_wei=1e-20", False),
        ("convinvscale:scale_in=1e-200,scale_wei=1e-200", False),
        ("convinvscale:scale_in=1e30,scale_wei=1e30", False),
        ("convscale:scale_in=1e30,scale_out=-1e30", False),
        ("comb_convscale:scale_in=1e-30,scale_wei=1e-30", False),
        ("soft_relu:alpha=1e-50", False),
        ("convinvscale:scale_in=1e-20,scale_wei=-1e20", True),
        ("convscale:scale_in=0,scale_wei=1e-50", True),
        ("scale:scale=3e38", True),
    ],
)
def test_a_factor_that_fp32_cannot_hold_is_declined(text, fits):
    problem = replace(PROBLEM, dtype="fp32", fused=text)
    instance = by_name("-".join(["cpu_taps", *str(problem.signature).split()]))
    reason = instance.why_not(problem, Target("cpu", "CPU"))
    assert reason is None if fits else "outside fp32's normal range" in reason


def test_a_chain_has_one_spelling_and_its_statistics_may_be_fp32():
    problem = replace(PROBLEM, fused=" BNorm + Add+ReLU:stats=FP32,epsilon=1e+0")
    assert str(problem.fused) == "bnorm+add+relu:epsilon=1.0,stats=fp32"
    assert [spec.element.name for spec in problem.extras] == ["fp32"] * 4 + ["bf16"]
    assert problem.signature.fused == "chain"


@pytest.mark.parametrize(
    "fused",
    ["relu", "bias+add+relu", "bnorm+relu", "bias_clamp:ceil=inf", "scaleadd_scaleadd_relu"],
)
def test_cudnns_fused_call_gets_the_problems_operands(fused, monkeypatch):
    def add_relu(x, w, addend, alpha, bias, *sizes):
        return (torch.conv2d(x, w, bias, *sizes) + alpha * addend).relu()

    monkeypatch.setattr(torch, "cudnn_convolution_add_relu", add_relu)
    monkeypatch.setattr(torch, "cudnn_convolution_relu", lambda x, w, *r: add_relu(x, w, 0, 0, *r))
    monkeypatch.setattr(_Call, "forward", lambda call, x, w, y, extras: call.fused(x, w, extras))
    assert not failures(replace(PROBLEM, fused=fused), "cpu", [Vendor()])


def test_eight_bit_outputs_saturate_and_round_to_even():
    values = torch.tensor([-1e6, -2.5, 0.5, 1.5, 1e6])
    assert narrowed(values, torch.int8).tolist() == [-128, -2, 0, 2, 127]
    assert narrowed(values, torch.float8_e4m3fn).float().tolist() == [-448, -2.5, 0.5, 1.5, 448]


class Spoilt(Instance):
    """A sound instance, given operands that `spoil` has changed."""

    def __init__(self, name, spoil):
        self._name, self._spoil = name, spoil

    @property
    def name(self):
        return self._name

    def why_not(self, problem, target):
        return None

    def prepare(self, problem, x, w, y, *, extras=(), workspace=None):
        sound = by_name("-".join(["cpu_taps", *str(problem.signature).split()]))

        def launch():
            copies = [tensor.clone() for tensor in (x, w, *extras)]
            self._spoil(*copies)
            sound.prepare(problem, *copies[:2], y, extras=copies[2:])()

        return launch


DROPS_A_CHANNEL = Spoilt("drops", lambda x, w, *extras: w[:, :, 0].zero_())
IGNORES_AN_EXTRA = Spoilt("ignores", lambda x, w, *extras: extras[-1].zero_())


@pytest.mark.parametrize("dtype", ["bf16", "fp32", "int8", "fp8"])
@pytest.mark.parametrize("fused", FUSED)
def test_sound_instances_pass_and_no_operation_hides_a_fault(fused, dtype):
    problem = replace(PROBLEM, dtype=dtype, fused=fused)
    faulty = [DROPS_A_CHANNEL, *[IGNORES_AN_EXTRA] * bool(problem.extras)]
    sound = [Spoilt("sound", lambda *tensors: None), *[Vendor()] * (dtype in ("bf16", "fp32"))]
    assert list(failures(problem, "cpu", sound + faulty)) == [fault.name for fault in faulty]


@pytest.mark.parametrize("dtype", DTYPES)
def test_no_type_hides_a_fault(dtype):
    assert not failures(replace(PROBLEM, dtype=dtype), "cpu")
    assert failures(replace(PROBLEM, dtype=dtype), "cpu", [DROPS_A_CHANNEL])


def test_an_unwritten_int8_is_caught_even_where_the_poison_is_the_answer():
    class Lazy(Spoilt):
        def prepare(self, problem, x, w, y, **_):
            right = torch.empty_like(y)
            compute = super().prepare(problem, x, w, right)
            return lambda: (compute(), y.copy_(torch.where(right == -1, y, right)))

    lazy = Lazy("lazy", lambda *tensors: None)
    assert "is 85 for -1" in failures(replace(PROBLEM, dtype="int8"), "cpu", [lazy])["lazy"]


@seed(0)
@settings(max_examples=60, deadline=None, database=None)
@given(problems(list(DTYPES), directions=["fwd"]))
def test_the_cpu_instances_verify_on_drawn_problems(problem):
    assert not failures(problem, "cpu")


@pytest.mark.parametrize("name", ["ck_tests", "reported"])
def test_the_cpu_instances_verify_on_the_small_listed_shapes(name):
    small = [problem for problem in shape_list(name) if problem.flops < 2e9]
    assert small
    for problem in small:
        assert not failures(problem, "cpu"), problem.name
