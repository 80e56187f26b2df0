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
    ("gemm-16x16x16-v4x1-Filter1x1Pad0", "G=2 N=2 C=20 K=3 input=5 filter=1 stride=2 layout=GNHWC dtype=fp32"),
    ("gemm-32x16x16-v4x4-Filter1x1Stride1Pad0", "N=3 C=8 K=5 input=3x4 filter=1 layout=NCHW fused=bilinear:beta=-2"),
    ("gemm-32x16x32-flat-i64", "N=1 C=3 K=4 input=3x4x5 filter=2x3x2 pad=0x1x0 layout=NCHW fused=scaleadd_ab:scale=0.7"),
    ("gemm-32x16x32-flat", "N=1 C=3 K=4 input=9 filter=5 dtype=int8 fused=scale:scale=0.1"),
    ("gemm-32x16x32-v8x1-flat-repack", "N=2 C=3 K=5 input=5x9 filter=2x5 stride=2 pad=1x3"),
    ("gemm-32x16x32-v8x1-repack", "G=2 N=1 C=12 K=5 input=4x4 filter=1x2 layout=NCHW fused=elu"),
    ("gemm_large-256x128x16-w8-v8x8", "N=1 C=8 K=8 input=5 filter=2 fused=power:gamma=3"),
    ("merged_groups-32x16x16-v8x8", "G=6 N=1 C=4 K=4 input=4x4 filter=2 pad=1 fused=bias_clamp"),
    ("merged_groups-16x16x16", "G=3 N=2 C=3 K=7 input=6 filter=3 layout=NCHW dtype=tf32 fused=swish"),
    ("direct-32x4", "G=2 N=2 C=2 K=3 input=3x4 filter=2x1 pad=1x0 fused=scaleadd_scaleadd_relu"),
    ("direct-16x2-i64", "N=1 C=3 K=2 input=7 filter=2 layout=NCHW dtype=int8"),
    ("depthwise_general-32x8", "G=3 N=1 C=1 K=2 input=3x3x4 filter=1x2x2 dilation=1x1x2 fused=soft_relu"),
    ("depthwise_general-16x8-v4", "G=12 N=1 C=1 K=1 input=9 filter=4 stride=3 pad=2 fused=bias_clamp"),
    ("depthwise-f3-s1-p2-v2-l4", "G=10 N=1 C=1 K=1 input=3x3 filter=3 left_pad=1x2 right_pad=3x0 fused=bias_clamp"),
    ("depthwise-f5-s2-p1", "G=2 N=2 C=1 K=1 input=5x6 filter=5 stride=2 pad=2 layout=NCHW dtype=fp32"),
]
# fmt: on


@pytest.fixture(scope="module")
def cases():
    (names, lines), named = zip(*CASES, strict=True), {}
    shapes = gather([], lines, Overrides(default_dtype="fp16")).problems
    for name, problem in zip(names, shapes, strict=True):
        family, _, knobs = name.partition("-")
        named[name] = ("-".join([family, *str(problem.signature).split(), knobs]), problem)
    with verifier("interpreter", *(name for name, _ in named.values())) as session:
        yield session, named


@pytest.mark.parametrize("case", [name for name, _ in CASES])
def test_a_portable_kernel_verifies(cases, case):
    session, named = cases
    name, problem = named[case]
    assert name in [row.instance for row in assert_verified(session, [problem])]


@pytest.fixture(scope="module")
def catch_all():
    """The registered instance that takes anything in the fewest steps."""
    with verifier("interpreter", "gemm-*-64x16x32-s2-flat") as session:
        yield session


def test_a_sample_of_the_listed_shapes_verifies(catch_all):
    listed = sorted([*shape_list("ck_tests"), *shape_list("reported")], key=lambda p: p.flops)
    sample = [replace(problem, dtype="fp16") for problem in listed if problem.pixels <= 200][:3]
    assert_verified(catch_all, sample)


@seed(0)
@settings(max_examples=8, deadline=None, database=None, phases=[Phase.generate])
@given(problems(["fp16", "fp32", "int8"], channels=(1, 2, 3), largest=3))
def test_drawn_problems_verify(catch_all, problem):
    assert_verified(catch_all, [problem])
