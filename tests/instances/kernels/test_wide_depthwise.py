"""`depthwise_blocked` and `depthwise_toeplitz`: any filter, rank, stride and dilation."""

import sys
from dataclasses import replace

import pytest

from ckprof.instances import BlockedDepthwise, ToeplitzDepthwise, build
from ckprof.ops import Problem
from ckprof.ops.signature import DIRECTIONS
from ckprof.profiler import read_shapes
from definition import each_direction
from support import ROOT, run
from targets import H100
from verifying import accepting

pytest.importorskip("triton")

FAMILIES = (BlockedDepthwise.family, ToeplitzDepthwise.family)
WIDE = Problem(G=16, N=8, C=1, K=1, input=(14, 14), filter=27, left_pad=13, layout="NCHW")
BLOCKED, TOEPLITZ = BlockedDepthwise((1, 4)), ToeplitzDepthwise((16, 16, 16))


def test_drawn_problems_equal_the_definition():
    script = ROOT / "tests" / "run_drawn_depthwise.py"
    done = run(sys.executable, script, env={"TRITON_INTERPRET": 1})
    assert done.code == 0, done.stderr[-3000:]
    assert set(done.stdout.splitlines()) == {f"{f} {d}" for f in FAMILIES for d in DIRECTIONS}


@each_direction
@pytest.mark.parametrize("layout", ["NCHW", "NHWC"])
@pytest.mark.parametrize("dtype", ["fp16", "bf16", "fp32", "tf32"])
def test_the_pools_offer_them_for_every_wide_layer(direction, layout, dtype):
    for listed in read_shapes("wide_depthwise"):
        problem = replace(listed, direction=direction, layout=layout, dtype=dtype)
        offered = {instance.family for instance in accepting(problem, H100)}
        assert BlockedDepthwise.family in offered, problem
        if problem.taps > 100 and dtype != "fp32":
            assert ToeplitzDepthwise.family in offered, problem


def test_taps_that_see_only_padding_are_not_multiplied():
    def multiply_adds(problem):
        calls = build(problem.signature, TOEPLITZ).calls(problem, H100)
        return next(call.work.multiply_adds for call in calls if call.work)

    larger = replace(WIDE, filter=61, left_pad=30, right_pad=30)
    assert multiply_adds(larger) == multiply_adds(WIDE) < WIDE.flops // 2


@pytest.mark.parametrize(
    ("algorithm", "change", "reason"),
    [
        (BLOCKED, {"K": 2}, "C = 1 and K = 1"),
        (BLOCKED, {"stride": 5}, "strides up to 4"),
        (BLOCKED, {"filter": 3, "stride": 2, "dilation": 2, "direction": "bwd_data"}, "not both"),
        (TOEPLITZ, {"C": 2}, "C = 1 and K = 1"),
        (TOEPLITZ, {"filter": 4}, "at least 25 taps"),
        (TOEPLITZ, {"filter": 9, "layout": "NHWC"}, "at least 100 taps"),
        (TOEPLITZ, {"filter": 5, "dilation": 6}, "dilation must not"),
        (TOEPLITZ, {"stride": 4, "direction": "bwd_data"}, "every phase of the stride"),
        (TOEPLITZ, {"G": 2**20, "N": 1}, "would pass 1 GiB"),
        (ToeplitzDepthwise((128, 128, 256)), {}, "bytes of shared memory"),
    ],
)
def test_an_instance_says_why_it_declines(algorithm, change, reason):
    problem = replace(WIDE, **change)
    assert reason in build(problem.signature, algorithm).why_not(problem, H100)


@pytest.mark.parametrize(("taps", "stride", "rows"), [(7, 1, 4), (3, 2, 4), (5, 2, 2), (7, 2, 1)])
def test_a_strided_patch_is_lowered_until_it_compiles_quickly(taps, stride, rows):
    problem = replace(WIDE, input=(112, 112), filter=taps, stride=stride, left_pad=1, right_pad=1)
    assert BlockedDepthwise((4, 8), taps=8, vector=8).cuts(problem).rows.course.results == rows
