"""WAVELET on what torch runs by default: channels first, tf32 and fp32, and very large batches."""

import itertools
import sys
from dataclasses import replace

import pytest
import torch

from ckprof.instances import Fitted, Gemm, Wavelet, build
from ckprof.instances.core.algorithm import fits_32_bits
from ckprof.instances.kernels.hopper import limits
from ckprof.ops import Problem
from ckprof.ops.tensors import allocate
from definition import by_torch, each_direction
from support import ROOT, run
from targets import H100
from verifying import accepting, device_named, failures

DENSE = Problem(N=5, C=64, K=40, input=(18, 12), filter=3, left_pad=1)
POINTWISE = replace(DENSE, filter=1, left_pad=0, right_pad=0, layout="NCHW")
LARGE_W = replace(DENSE, G=2, C=101, K=83, direction="bwd_weight", layout="NCHW")
PAST_32_BITS = Problem(N=48, C=256, K=256, input=(448, 448), filter=3, left_pad=1)


def kernels(algorithm, problem):
    pytest.importorskip("triton")
    calls = build(problem.signature, algorithm).calls(problem, H100)
    return [call.kernel.__name__ for call in calls]


def plain(problem, tile=(128, 64, 64), **knobs):
    return Wavelet(tile, two_stage=problem.direction == "bwd_weight", **knobs)


@pytest.fixture
def hopper():
    if device_named("cuda").target.arch != "sm_90":
        pytest.skip("needs Hopper")


@each_direction
@pytest.mark.parametrize("layout", ["NCHW", "NHWC"])
@pytest.mark.parametrize("dtype", ["bf16", "tf32", "fp32"])
def test_the_pool_has_a_hopper_instance_at_any_size(direction, layout, dtype):
    for sizes in (DENSE, POINTWISE, replace(DENSE, stride=2), PAST_32_BITS):
        problem = replace(sizes, direction=direction, layout=layout, dtype=dtype)
        assert "wavelet" in {instance.family for instance in accepting(problem, H100)}


@each_direction
def test_a_native_pointwise_filter_copies_no_activation(direction):
    problem = replace(POINTWISE, direction=direction)
    assert "repack" in kernels(plain(problem), problem)
    assert "repack" not in kernels(plain(problem, native=True), problem)


def test_a_strided_pointwise_gradient_is_spread_out_only_with_the_channels_first():
    problem = replace(POINTWISE, stride=2, direction="bwd_data")
    assert kernels(plain(problem), problem)[-1] == "spread"
    assert "spread" not in kernels(plain(problem), replace(problem, layout="NHWC"))


@pytest.mark.parametrize("sizes", [{}, {"N": 1001, "C": 3, "K": 5, "input": (1001, 1001)}])
def test_the_pieces_of_a_batch_cover_it_fit_and_start_at_whole_vectors(sizes):
    problem = replace(PAST_32_BITS, **sizes)
    pieces = plain(problem).pieces(problem)
    assert not fits_32_bits(problem) and all(map(fits_32_bits, pieces))
    *starts, images = itertools.accumulate(piece.N for piece in pieces)
    x, _, y = problem.tensors
    assert images == problem.N
    assert {start * (spec.bytes // images) % 16 for start in starts for spec in (x, y)} == {0}


@pytest.mark.gpu
@each_direction
@pytest.mark.parametrize("layout", ["NCHW", "NHWC"])
def test_a_batch_in_pieces_is_the_same_convolution(hopper, direction, layout, monkeypatch):
    monkeypatch.setattr(limits, "fits_32_bits", lambda problem: problem.N <= 3)
    fused = "bias+add+relu" if direction == "fwd" else None
    problem = replace(DENSE, N=7, direction=direction, layout=layout, fused=fused)
    algorithms = [plain(problem)]
    algorithms += [Fitted((128, 64, 64), warps=4)] * (direction != "bwd_weight")
    assert all(len(algorithm.pieces(problem)) == 3 for algorithm in algorithms)
    assert not failures(problem, "cuda", [build(problem.signature, a) for a in algorithms])


def test_the_transposing_cast_adds_the_parts_into_torchs_order():
    pytest.importorskip("triton")
    script = ROOT / "tests" / "run_transposing_cast.py"
    done = run(sys.executable, script, env={"TRITON_INTERPRET": 1})
    assert done.code == 0, done.stderr[-3000:]


def test_only_a_large_w_with_its_taps_innermost_is_transposed():
    assert kernels(plain(LARGE_W), LARGE_W)[-1] == "transposing_cast"
    assert kernels(plain(LARGE_W, mirror=True), LARGE_W)[-1] == "cast_stage"
    for problem in (replace(LARGE_W, layout="NHWC"), replace(LARGE_W, K=8), replace(LARGE_W, C=3)):
        assert kernels(plain(problem), problem)[-1] == "cast_stage"
    folded = replace(LARGE_W, G=1, C=3, K=6000, stride=2)
    assert plain(folded).packing(folded).fold[0] > 1
    assert kernels(plain(folded), folded)[-1] == "cast_stage"


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["bf16", "tf32"])
def test_a_transposed_weight_gradient_is_the_same_convolution(hopper, dtype):
    problem = replace(LARGE_W, dtype=dtype)
    instance = build(problem.signature, plain(problem, (128, 64, 32)))
    assert not failures(problem, "cuda", [instance.with_split(parts) for parts in (1, 5)])


@pytest.mark.gpu
@each_direction
@pytest.mark.parametrize("mean", [0, 3], ids=["signed", "positive"])
@pytest.mark.parametrize("powers", [(0, 0), (-130, 100), (120, -124), (55, 55), (-60, -60)])
def test_six_products_err_at_most_twice_as_much_as_fma(hopper, direction, mean, powers):
    problem = replace(DENSE, direction=direction, dtype="fp32")
    tensors = [allocate(spec, "cuda") for spec in problem.tensors]
    *operands, result = problem.signature.by_role(tensors)
    generator = torch.Generator("cuda").manual_seed(0)
    for operand, power in zip(operands, powers, strict=True):
        operand.copy_(operand.normal_(mean, generator=generator).double() * 2.0**power)
    wanted = by_torch(problem, tensors)

    def error(algorithm):
        result.fill_(torch.nan)
        build(problem.signature, algorithm).plan(problem, "cuda").run(*tensors)
        return float((result - wanted).norm() / wanted.norm())

    six, fma = error(plain(problem, stages=8, bf16x6=True)), error(Gemm((64, 64, 32), stages=2))
    print(f"{direction} {mean} {powers}: {six:.2e} against {fma:.2e}")
    assert six <= 2 * fma < 1e-5
