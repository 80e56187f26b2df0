"""Each check fails its kind of wrong kernel, in every direction, and passes right ones."""

import itertools
import math
from dataclasses import replace

import pytest
import torch

from ckprof.instances.core.algorithm import GRADIENT_DTYPES
from ckprof.ops import Problem, tensors
from ckprof.ops.case import Reference
from ckprof.ops.checks import Checks
from ckprof.ops.data import Source
from ckprof.ops.dtypes import DTYPES
from ckprof.ops.nonfinite import planted
from ckprof.ops.signature import DIRECTIONS
from ckprof.profiler.measure import verifier
from definition import by_definition, each_direction, each_problem
from spoilt import Kernel, bench_for, product, verdict

USUAL = Problem(G=2, N=2, C=12, K=10, input=(7, 6), filter=3, left_pad=1)
# No channel or image to spread values over.
SINGLE = Problem(N=1, C=1, K=1, input=(12, 11), filter=3, left_pad=1)
each_size = pytest.mark.parametrize("base", [USUAL, SINGLE], ids=["usual", "single"])
each_operand = pytest.mark.parametrize("operand", ["a", "b"])


def assert_caught(problem, check, *faults):
    """A right kernel passes, and `check` is the first to fail each fault."""
    bench = bench_for(problem)
    assert verdict(bench, Kernel()) == "ok"
    for number, fault in enumerate(faults):
        assert verdict(bench, fault).startswith(f"{check} pass: "), f"fault {number}"


def directed(dtypes):
    pairs = itertools.product(dtypes, DIRECTIONS)
    cases = [(t, d) for t, d in pairs if d == "fwd" or t in GRADIENT_DTYPES]
    return pytest.mark.parametrize(("dtype", "direction"), cases)


# The least and the greatest power of two that a kernel must handle.
ENDS = {
    "fp32": (2.0**-126, 2.0**127),
    "tf32": (2.0**-126, 2.0**127),
    "bf16": (2.0**-126, 2.0**127),
    "fp16": (2.0**-24, 2.0**15),
    "fp8": (2.0**-9, 2.0**8),
    "bf8": (2.0**-16, 2.0**15),
}


@each_size
@each_operand
@directed([name for name in DTYPES if name != "int8"])
def test_each_operand_reaches_both_ends_of_its_type(base, operand, dtype, direction):
    least, greatest = ENDS[getattr(DTYPES[dtype], f"compute_{operand}").name]
    changes = (
        lambda t: t.where(~t.isfinite() | (t.abs() < greatest), t / 2),
        lambda t: t.where(t.abs() != least, 0),
    )
    problem = replace(base, dtype=dtype, direction=direction)
    bench = bench_for(problem, waived=("real", "rounding"))
    assert verdict(bench, Kernel()) == "ok"
    if greatest < 2**16:
        changes += (lambda t: t.clamp(-1.5 * greatest, 1.5 * greatest),)
    for change in changes:
        assert verdict(bench, Kernel(**{operand: change})).startswith("range pass")


@each_size
@each_direction
@pytest.mark.parametrize(
    ("dtype", "small", "large"),
    [("bf16", 1e-36, 1e33), ("fp32", 1e-36, 1e33), ("fp16", 1e-6, 65504)],
)
def test_sums_reach_both_ends_of_the_result(base, direction, dtype, small, large):
    bench = bench_for(replace(base, dtype=dtype, direction=direction), waived=("real",))
    for change in (lambda c: c.clamp(-large, large), lambda c: c.where(c.abs() > small, 0)):
        assert verdict(bench, Kernel(sums=change)).startswith("range pass")


@each_direction
def test_every_bit_of_an_int8_counts(direction):
    changes = (
        lambda t: (t + 8) % 16 - 8,
        lambda t: t.clamp(min=-127),
        lambda t: t.where(t.abs() < 64, t - t % 2),
    )
    faults = [Kernel(**{operand: change}) for operand in "ab" for change in changes]
    wraps = Kernel(sums=lambda c: c.long().short().double())
    problem = replace(USUAL, C=48, K=48, N=8, dtype="int8", direction=direction)
    assert_caught(problem, "range", *faults, wraps)


def test_int8_sums_pass_24_bits():
    problem = Problem(N=1, C=800, K=4, input=(3, 3), filter=1, dtype="int8")
    assert_caught(problem, "range", Kernel(sums=lambda c: (c + 2**23) % 2**24 - 2**23))


def to_bits(bits, rounding):
    def narrow(values):
        fraction, exponent = values.frexp()
        return torch.ldexp(rounding(fraction * 2**bits) / 2**bits, exponent.double())

    return narrow


def ties_away(values):
    return (values.abs() + 0.5).floor() * values.sign()


@each_size
@pytest.mark.parametrize(
    ("dtype", "direction", "operand", "bits"),
    [
        *(("tf32", d, operand, 11) for d in DIRECTIONS for operand in "ab"),
        *(("bf16_fp32weight", d, "b", 8) for d in DIRECTIONS[:2]),
        *(("fp16_fp8compute", d, *pair) for d in DIRECTIONS for pair in (("a", 3), ("b", 4))),
    ],
)
def test_a_narrowed_operand_must_be_rounded_to_nearest(base, dtype, direction, operand, bits):
    bench = bench_for(replace(base, dtype=dtype, direction=direction))

    def outcome(rounding):
        return verdict(bench, Kernel(**{operand: to_bits(bits, rounding)})).partition(":")[0]

    assert verdict(bench, Kernel()) == outcome(torch.round) == "ok"
    assert outcome(ties_away) == ("ok" if dtype == "tf32" else "rounding pass")
    for rounding in (torch.trunc, torch.floor, torch.ceil, lambda t: (t + t.sign() / 4).trunc()):
        assert outcome(rounding) == "rounding pass"


@pytest.mark.parametrize("fused", ["scaleadd_ab:scale=0.7", "bias_clamp"])
def test_a_fused_operation_does_not_hide_truncation(fused):
    problem = replace(USUAL, dtype="tf32", fused=fused)
    nearest, truncated = (to_bits(11, rounding) for rounding in (torch.round, torch.trunc))
    assert verdict(bench_for(problem), Kernel(a=nearest, b=nearest)) == "ok"
    assert_caught(problem, "rounding", Kernel(a=truncated), Kernel(b=truncated))


def test_an_operand_saturates_where_it_is_narrowed_to_eight_bits():
    overflows = Kernel(b=lambda t: t.where(t.abs() <= 464, math.nan))
    assert_caught(replace(USUAL, dtype="fp16_fp8compute"), "rounding", overflows)


@each_size
@directed(["fp32", "bf16", "fp16", "fp8"])
def test_a_nan_must_reach_its_outputs_and_no_others(base, dtype, direction):
    faults = [
        Kernel(a=lambda t: t.nan_to_num(0, math.inf, -math.inf)),
        Kernel(sums=lambda c: c.nan_to_num(0, math.inf, -math.inf)),
        Kernel(sums=lambda c: c + 0 * c.roll(1, -1)),
    ]
    if dtype != "fp8":
        faults.append(Kernel(a=lambda t: t.nan_to_num(math.nan, 0, 0)))
    if direction == "bwd_weight":
        faults.append(Kernel(b=lambda t: t.nan_to_num(0, 0, 0)))
    if base is USUAL:
        # The zeros of a padded tile, times what lies next in memory.
        axes = (1, 2) if direction == "bwd_weight" else (0, 1, 3, 4)
        faults += [Kernel(a=lambda t, axis=axis: t + 0 * t.roll(1, axis)) for axis in axes]
    assert_caught(replace(base, dtype=dtype, direction=direction), "nonfinite", *faults)


@each_direction
def test_rounding_by_an_integer_add_loses_the_nan_that_a_gpu_makes(direction):
    def rounded(values):
        return ((values.float().view(torch.int32) + 2**12) & -(2**13)).view(torch.float32).double()

    assert_caught(replace(USUAL, dtype="tf32", direction=direction), "nonfinite", Kernel(a=rounded))


@pytest.mark.filterwarnings("ignore:invalid value")
@each_problem
@each_direction
def test_the_outputs_that_a_planted_value_reaches_are_those_of_the_definition(problem, direction):
    problem = replace(problem, direction=direction, dtype="fp32")
    (signs,) = Source(problem, torch.device("cpu"), 0).exact()
    recipes = list(planted(Reference.computed(problem, signs), 0))
    assert recipes
    for recipe in recipes:
        inputs, expected = recipe()
        wanted = by_definition(problem, inputs.a, inputs.b)
        assert not (inputs.a.isfinite().all() and inputs.b.isfinite().all())
        assert torch.equal(expected.sums.isfinite(), wanted.isfinite())
        assert not expected.rejects(wanted.float())


def finishing(function):
    return Kernel(finish=lambda fused, c, extras: function(c, *extras))


@pytest.mark.parametrize(
    ("fused", "function"),
    [
        ("relu", lambda c: c.where(c > 0, 0)),
        ("bias_clamp", lambda c, bias: (c + bias).fmax(torch.tensor(0)).clamp(max=256)),
        ("relu", lambda c: c.relu().nan_to_num(math.nan, 1e38)),
        ("bilinear", lambda c, d: c + d.nan_to_num(0)),
    ],
)
def test_a_fused_function_must_not_swallow_a_non_finite_value(fused, function):
    assert_caught(replace(USUAL, fused=fused), "nonfinite", finishing(function))


def batch_norm(c, bias, mean, variance, scale, shift, epsilon=1e-4, ceil=2048):
    return ((c + bias - mean) * scale * (variance + epsilon).rsqrt() + shift).clamp(0, ceil)


EDGE_FAULTS = [
    ("bias_clamp", lambda c, bias: (c + bias).relu()),
    ("bias_clamp:bias=full", lambda c, bias: (c + bias).relu()),
    ("clamp:floor=-500", lambda c: c),
    ("bias_bnorm_clamp", lambda *tensors: batch_norm(*tensors, epsilon=0)),
    ("bias_bnorm_clamp:bias=full", lambda *tensors: batch_norm(*tensors, epsilon=1e-5)),
    ("bias_bnorm_clamp", lambda *tensors: batch_norm(*tensors, ceil=None)),
    ("tanh", lambda c: ((2 * c).exp() - 1) / ((2 * c).exp() + 1)),
    ("sigmoid", lambda c: c.exp() / (1 + c.exp())),
    ("swish", lambda c: c * c.exp() / (1 + c.exp())),
    ("soft_relu", lambda c: c.exp().log1p()),
    ("elu", lambda c: (c > 0) * c + (c <= 0) * c.expm1()),
    ("bias", lambda c, bias: (c + bias).clamp(max=256)),
    ("bias+relu6", lambda c, bias: (c + bias).relu()),
    ("bnorm", lambda c, mean, variance, scale, shift: (c - mean) * scale / variance**0.5 + shift),
    ("add+hardswish", lambda c, d: (c + d) * (c + d + 3).relu() / 6),
]


@each_size
@pytest.mark.parametrize("dtype", ["bf16", "fp16", "fp32"])
@pytest.mark.parametrize(("fused", "function"), EDGE_FAULTS)
def test_a_fused_function_is_driven_to_its_edges(base, dtype, fused, function):
    bench = bench_for(replace(base, dtype=dtype, fused=fused), waived=("exact", "real"))
    assert verdict(bench, Kernel()) == "ok"
    assert verdict(bench, finishing(function)).startswith("edges pass")


@pytest.mark.parametrize(("fused", "form"), [("gelu", "tanh"), ("gelu_tanh", "none")])
def test_the_two_gelus_are_told_apart(fused, form):
    other = finishing(lambda c: torch.nn.functional.gelu(c, approximate=form))
    assert_caught(replace(USUAL, fused=fused), "exact", other)


def test_a_far_limit_is_reached_too():
    problem = replace(USUAL, fused="clamp:ceil=1e20")
    assert_caught(problem, "range", finishing(torch.relu))


def test_another_order_of_a_fused_operations_steps_passes():
    def folded(fused, c, extras):
        bias, mean, variance, scale, shift = extras
        factor = scale / (variance + 1e-4).sqrt()
        return (c * factor + (shift + bias * factor - mean * factor)).clamp(0, 2048)

    problem = replace(USUAL, dtype="fp32", fused="bias_bnorm_clamp:bias=full")
    assert verdict(bench_for(problem), Kernel(finish=folded)) == "ok"


def without(*places):
    def drop(operand):
        for place in places:
            operand[place] = 0
        return operand

    return drop


EVERY = slice(None)


@pytest.mark.parametrize("dtype", ["bf16", "int8", "fp32"])
@pytest.mark.parametrize("sizes", [{"filter": 1}, {"filter": 3, "left_pad": 1, "stride": (1, 2)}])
def test_every_term_of_a_long_weight_gradient_counts(dtype, sizes):
    problem = Problem(N=4, C=2, K=2, input=(151, 161), direction="bwd_weight", dtype=dtype, **sizes)
    pixels = [(0, -1, -1), (2, 77, 31), (1, 0, 40), (EVERY, -1, -1), (EVERY, 0, 0)]
    faults = [Kernel(a=without((n, 0, 1, h, w))) for n, h, w in pixels]
    faults.append(Kernel(b=without((3, 0, 0, 50, 60))))
    assert_caught(problem, "exact", *faults)


@pytest.mark.parametrize("direction", DIRECTIONS[:2])
@pytest.mark.parametrize("dtype", ["bf16", "int8", "fp8"])
def test_every_weight_of_a_long_filter_counts(dtype, direction):
    sizes = {"C": 3001, "K": 3} if direction == "fwd" else {"C": 3, "K": 3001}
    problem = Problem(N=1, input=(5, 5), filter=3, direction=direction, dtype=dtype, **sizes)
    places = [(0, -1, -1, 2, 2), (0, 0, 0, 0, 0), (0, 1, 2, 1, 0)]
    assert_caught(problem, "exact", *(Kernel(b=without(place)) for place in places))


def in_bf16_planes(most):
    """The products of the operands' bf16 planes whose two numbers add up to at most `most`."""

    def planes(values):
        for _ in range(3):
            yield (plane := to_bits(8, torch.round)(values))
            values = (values - plane).nan_to_num(0)

    def split(problem, a, b):
        pairs = itertools.product(enumerate(planes(a)), enumerate(planes(b)))
        return sum(product(problem, p, q) for (i, p), (j, q) in pairs if i + j <= most)

    return Kernel(product=split)


@each_direction
@pytest.mark.parametrize("channels", [1, 16, 320])
def test_three_bf16_products_are_not_fp32_but_six_are(direction, channels):
    problem = replace(USUAL, C=channels, K=16, N=6, dtype="fp32", direction=direction)
    if direction == "bwd_data":
        problem = replace(problem, C=16, K=channels)
    bench = bench_for(problem)
    assert verdict(bench, in_bf16_planes(1)).startswith("real pass")
    assert verdict(bench, in_bf16_planes(2)) == "ok"


@pytest.mark.parametrize("terms", [47, 3000])
def test_one_chain_of_fp32_additions_passes(terms):
    def chain(problem, x, w):
        total = torch.zeros(problem.result.shape)
        for c in range(problem.C):
            total = (total + x[:, :, c, None] * w[:, :, c]).float()
        return total

    problem = Problem(N=1, C=terms, K=32, input=(16, 16), filter=1, dtype="fp32")
    assert verdict(bench_for(problem), Kernel(product=chain)) == "ok"


@each_direction
def test_a_result_must_be_rounded_to_nearest(direction):
    problem = replace(USUAL, direction=direction)
    assert_caught(problem, "real", Kernel(sums=to_bits(8, torch.trunc)))


@pytest.mark.parametrize("change", [{"fused": "bias_clamp"}, {"direction": "bwd_weight"}])
def test_cases_that_are_too_large_to_keep_give_the_same_verdicts(monkeypatch, change):
    problem = replace(USUAL, dtype="tf32", **change)
    kernels = [
        Kernel(),
        Kernel(a=to_bits(11, torch.trunc)),
        Kernel(a=lambda t: t.nan_to_num(0)),
        Kernel(sums=without((1, 1, 3, 2, 2))),
    ]

    def outcomes():
        bench = bench_for(problem)
        return [verdict(bench, kernel).partition(" differ")[0] for kernel in kernels]

    kept = outcomes()
    monkeypatch.setattr(verifier, "_KEPT_SHARE", 0)
    monkeypatch.setattr(tensors, "BOX_ELEMENTS", 100)
    assert outcomes() == kept and kept.count("ok") == 1


def test_a_bf16_problem_needs_no_more_than_two_convolutions_on_the_cpu(monkeypatch):
    computed, calls = Reference.computed, []
    monkeypatch.setattr(Reference, "computed", lambda *given: calls.append(1) or computed(*given))
    source = Source(USUAL, torch.device("cpu"), 0)
    checks = Checks(USUAL, source, source.timing("random"), ())
    cases = [step.recipe() for step in (*checks.steps, checks.timed)]
    assert (len(cases), len(calls)) == (6, 2)
