"""The portable kernels, in Triton's interpreter. It is slow, so each case has its own features."""

# ruff: noqa: E501
from dataclasses import replace

import pytest
from hypothesis import Phase, given, seed, settings

from ckprof.profiler.shapes.sources import Overrides, gather
from verifying import assert_verified, problems, shape_list, verifier

pytest.importorskip("triton")

# fmt: off
CASES = [
    ("gemm-16x16x16", "G=2 N=2 C=17 K=17 input=4x3 filter=2x1 stride=2x1 dilation=2x1 left_pad=1x0 right_pad=0x1"),
    ("gemm-32x16x16-v8x8-Filter3x3", "N=1 C=8 K=8 input=4x5 filter=3 pad=1 fused=bias_bnorm_clamp"),
    ("gemm-16x16x16-v4x1-Filter1x1Pad0", "G=2 N=2 C=20 K=3 input=5 filter=1 stride=2 layout=GNHWC dtype=fp32 fused=gelu_tanh"),
    ("gemm-32x16x16-v4x4-Filter1x1Stride1Pad0", "N=3 C=8 K=5 input=3x4 filter=1 layout=NCHW fused=bilinear:beta=-2"),
    ("gemm-32x16x32-flat-i64", "N=1 C=3 K=4 input=3x4x5 filter=2x3x2 pad=0x1x0 layout=NCHW fused=scaleadd_ab:scale=0.7"),
    ("gemm-32x16x32-flat", "N=1 C=3 K=4 input=9 filter=5 dtype=int8 fused=scale:scale=0.1"),
    ("gemm-32x16x32-v8x1-flat-repack", "N=2 C=3 K=5 input=5x9 filter=2x5 stride=2 pad=1x3 fused=bias+add+gelu"),
    ("gemm-32x16x32-v8x1-repack", "G=2 N=1 C=12 K=5 input=4x4 filter=1x2 layout=NCHW fused=elu"),
    ("gemm_large-256x128x16-w8-v8x8", "N=1 C=8 K=8 input=5 filter=2 fused=power:gamma=3"),
    ("merged_groups-32x16x16-v8x8", "G=6 N=1 C=4 K=4 input=4x4 filter=2 pad=1 fused=bias_clamp"),
    ("merged_groups-16x16x16", "G=3 N=2 C=3 K=7 input=6 filter=3 layout=NCHW dtype=tf32 fused=swish"),
    ("direct-32x4", "G=2 N=2 C=2 K=3 input=3x4 filter=2x1 pad=1x0 fused=scaleadd_scaleadd_relu"),
    ("direct-16x2-i64", "N=1 C=3 K=2 input=7 filter=2 layout=NCHW dtype=int8"),
    ("depthwise_general-32x8", "G=3 N=1 C=1 K=2 input=3x3x4 filter=1x2x2 dilation=1x1x2 fused=soft_relu"),
    ("depthwise_general-16x8-v4", "G=12 N=1 C=1 K=1 input=9 filter=4 stride=3 pad=2 fused=bias_clamp"),
    ("depthwise-f3-s1-p2-v2-l4", "G=10 N=1 C=1 K=1 input=3x3 filter=3 left_pad=1x2 right_pad=3x0 fused=bias_clamp"),
    ("depthwise-f5-s2-p1", "G=2 N=2 C=1 K=1 input=5x6 filter=5 stride=2 pad=2 layout=NCHW dtype=fp32 fused=bnorm+elu"),
    ("depthwise-f3-s1-p1-l2-a2-fixed_groups-trim-staged", "G=3 N=1 C=1 K=1 input=5x2 filter=3 left_pad=2x1 right_pad=1"),
    ("depthwise-f3-s1-p1-w1-staged-flat", "G=33 N=1 C=1 K=1 input=2x2 filter=3 pad=1 fused=bias+hardswish"),
    ("depthwise-f3-s2-p1-v2-w1-flat", "G=6 N=2 C=1 K=1 input=3x5 filter=3 stride=2 pad=1 fused=bnorm+add+silu"),
    ("depthwise_blocked-p1x8-v8-w1", "G=4 N=2 C=1 K=1 input=13 filter=4 left_pad=3 right_pad=0 layout=NCHW fused=bnorm+add+silu"),
    ("depthwise_blocked-p1x2-v2-l2-w1", "G=6 N=1 C=1 K=1 input=2x1x3 filter=2x1x2 pad=1x0x1 fused=bias+add+relu"),
    ("depthwise_toeplitz-16x16x32", "G=2 N=1 C=1 K=1 input=3x6 filter=11 pad=5 fused=bias+add+silu"),
    ("gemm_packed-16x16x16", "G=2 N=1 C=3 K=5 input=4x8 filter=2x4 stride=2x4 layout=NCHW fused=bias+add+relu"),
    ("gemm_packed-16x16x16-b2x1-repack", "N=1 C=3 K=2 input=5x4 filter=1x2 stride=2x1 layout=NCHW"),
    ("gemm_packed-32x16x16-b2x1-shift_add", "N=1 C=8 K=2 input=3x8 filter=3 pad=1 layout=NCHW fused=bias_clamp"),
    ("gemm_packed-16x16x16-swap-shift_add", "N=1 C=17 K=3 input=21 filter=3 dilation=2 left_pad=3 right_pad=0 dtype=tf32"),
]
GRADIENTS = [
    ("gemm-16x16x16", "direction=bwd_data G=2 N=1 C=3 K=17 input=4x3 filter=2x1 dilation=2x1 left_pad=1x0 right_pad=0x1"),
    ("gemm-32x16x16-i64", "direction=bwd_data N=2 C=3 K=4 input=5x3 filter=3x1 stride=2 dilation=1x2 pad=1x0 layout=NCHW"),
    ("gemm-32x16x16-v8x8-repack", "direction=bwd_data N=2 C=3 K=5 input=9 filter=4 stride=4 dilation=2 pad=3 layout=NCHW"),
    ("gemm-16x16x16-repack", "direction=bwd_data N=1 C=3 K=5 input=4 filter=2 layout=NCHW dtype=fp32"),
    ("gemm-16x16x16-v4x4-Filter1x1Stride1Pad0", "direction=bwd_data N=2 C=4 K=20 input=3x2 filter=1 dtype=fp32"),
    ("merged_groups-16x16x16-v4x4", "direction=bwd_data G=2 N=1 C=2 K=6 input=5 filter=3"),
    ("depthwise-f3-s2-p1-v2-l4", "direction=bwd_data G=6 N=1 C=1 K=1 input=4x5 filter=3 stride=2 left_pad=1x2 right_pad=0x2"),
    ("gemm-16x16x16-i64", "direction=bwd_weight N=5 C=2 K=3 input=3x2x3 filter=2x1x2 stride=1x1x2 pad=0x0x1 layout=NCHW"),
    ("gemm-16x16x16-v8x8-two_stage-repack", "direction=bwd_weight N=5 C=3 K=3 input=9 filter=2 dilation=2 layout=NCHW"),
    ("gemm-16x16x16-v4x4-Filter1x1Stride1Pad0-stream_k", "direction=bwd_weight N=4 C=20 K=4 input=6x6 filter=1 dtype=fp32"),
    ("merged_groups-16x16x32-two_stage", "direction=bwd_weight G=2 N=4 C=2 K=3 input=12 filter=3 dtype=int8"),
    ("depthwise-f3-s2-p1-v2-l4", "direction=bwd_weight G=6 N=1 C=1 K=1 input=4x3 filter=3 stride=2 left_pad=1x2 right_pad=3x0"),
    ("depthwise-f3-s1-p1-l16-w1-a2-u2-trim", "direction=bwd_weight G=3 N=2 C=1 K=1 input=4x2 filter=3 pad=1"),
    ("depthwise_blocked-p1x4-v4-w1", "direction=bwd_data G=1 N=1 C=1 K=1 input=4x3 filter=2x1 stride=2x1 layout=NCHW"),
    ("depthwise_toeplitz-16x16x32", "direction=bwd_data G=1 N=1 C=1 K=1 input=20 filter=25 pad=12 stride=2 layout=NCHW dtype=tf32"),
    ("gemm_packed-16x16x16-repack", "direction=bwd_data N=2 C=2 K=3 input=8 filter=5 stride=3 left_pad=2 right_pad=1 layout=NCHW"),
    ("gemm_packed-16x16x16-b1x2", "direction=bwd_data N=1 C=4 K=4 input=3x3 filter=2x3 stride=2x1 pad=1 dtype=fp32"),
    ("gemm_dual-16x16x16-swap-m1", "direction=bwd_weight N=1 C=1 K=1 input=3x8 filter=1x2 stride=2x1 pad=0x1 layout=NCHW"),
    ("gemm_dual-16x16x16-repack", "direction=bwd_weight N=5 C=3 K=5 input=3x7 filter=1x3 stride=2 dtype=tf32 layout=NCHW"),
]
# fmt: on
IN_PARTS = [GRADIENTS[index] for index in (0, 7, 8, 11, 12)] + [
    c for c in GRADIENTS if c[0] == "gemm_dual-16x16x16-repack"
]


def named(short_name, line):
    (problem,) = gather([], [line], Overrides(default_dtype="fp16")).problems
    family, _, knobs = short_name.partition("-")
    return "-".join([family, *str(problem.signature).split(), knobs]), problem


@pytest.fixture(scope="module")
def whole():
    with verifier("interpreter", *(named(*case)[0] for case in CASES + GRADIENTS)) as session:
        yield session


@pytest.fixture(scope="module")
def in_parts():
    with verifier("interpreter", *(named(*case)[0] for case in IN_PARTS), split_k=3) as session:
        yield session


@pytest.mark.parametrize(("short_name", "line"), CASES + GRADIENTS)
def test_a_portable_kernel_verifies(whole, short_name, line):
    name, problem = named(short_name, line)
    assert name in [row.instance for row in assert_verified(whole, [problem])]


@pytest.mark.parametrize(("short_name", "line"), IN_PARTS)
def test_a_gradient_verifies_in_parts(in_parts, short_name, line):
    name, problem = named(short_name, line)
    assert (name, 3) in [
        (row.instance, row.split_k) for row in assert_verified(in_parts, [problem])
    ]


@pytest.fixture(scope="module")
def catch_all():
    """The registered instances that take anything in the fewest steps."""
    with verifier("interpreter", "gemm-*-64x16x32-s2-flat", "gemm-bwd_*-s2") as session:
        yield session


def test_a_sample_of_the_listed_shapes_verifies(catch_all):
    listed = sorted([*shape_list("ck_tests"), *shape_list("reported")], key=lambda p: p.flops)
    sample = [replace(problem, dtype="fp16") for problem in listed if problem.pixels <= 200][:3]
    assert_verified(catch_all, sample)


@seed(0)
@settings(max_examples=12, deadline=None, database=None, phases=[Phase.generate])
@given(problems(["fp16", "fp32", "int8"], channels=(1, 2, 3), largest=3))
def test_drawn_problems_verify(catch_all, problem):
    assert_verified(catch_all, [problem])
