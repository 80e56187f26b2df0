"""Every family has neighbours to tune through, and each of them is valid."""

from dataclasses import fields, replace

import pytest

from ckprof.instances import Gemm, Wavelet, build, by_name
from ckprof.instances.library.neighbours import estimate_us, neighbours
from ckprof.ops import Problem
from launch_each_family import CASES
from targets import H100

POINTWISE = Problem(N=32, C=256, K=80, input=(25, 25), filter=1)
ONE_OF_EACH = {(a.family, p.direction): (a, p) for a, p in reversed(CASES)}


def around(algorithm, problem):
    return neighbours(build(problem.signature, algorithm), problem, H100)


@pytest.mark.parametrize("case", ONE_OF_EACH, ids="-".join)
def test_neighbours_accept_the_problem_and_can_be_rebuilt_from_their_names(case):
    algorithm, problem = ONE_OF_EACH[case]
    found = around(algorithm, problem)
    assert found
    assert len({algorithm, *(other.algorithm for other in found)}) == len(found) + 1
    for other in found:
        assert other.why_not(problem, H100) is None
        assert by_name(other.name) == other
        guess_us = estimate_us(other.algorithm, problem, H100, 1)
        assert guess_us is None or 1 < guess_us < 1000


def test_each_knob_that_the_problem_allows_takes_a_step():
    start = Gemm((64, 64, 32), vectors=(4, 4))
    moved = {
        spec.name
        for other in around(start, POINTWISE)
        for spec in fields(start)
        if getattr(other.algorithm, spec.name) != getattr(start, spec.name)
    }
    assert moved >= {"tile", "warps", "stages", "vectors", "specialization"}
    assert not moved & {"index_bits", "two_stage", "stream_k"}


@pytest.mark.parametrize(("start", "others"), [(16, {8}), (8, {16}), (2, {8})])
def test_no_budget_goes_on_narrow_stores(start, others):
    found = around(Wavelet((128, 128, 64), store_bytes=start), POINTWISE)
    assert {other.algorithm.store_bytes for other in found} == {start, *others}


def test_wavelet_steps_to_reading_channels_first_in_place_and_to_swapping():
    problem = replace(POINTWISE, layout="NCHW", direction="bwd_weight", input=(24, 24))
    found = [other.algorithm for other in around(Wavelet((128, 128, 64), two_stage=True), problem)]
    assert any(other.native for other in found) and any(other.swap for other in found)


def test_a_step_that_breaks_a_rule_is_made_up_for_by_another_knob():
    """Eight warps need 128 rows."""
    found = [other.algorithm for other in around(Wavelet((128, 128, 64), warps=8), POINTWISE)]
    assert {other.warps for other in found if other.tile == (64, 128, 64)} == {4}


def test_a_new_tile_gets_as_many_stages_as_fit():
    found = [other.algorithm for other in around(Wavelet((128, 128, 64), stages=3), POINTWISE)]
    stages = {other.tile: other.stages for other in found if other.occupancy == 1}
    assert (stages[128, 256, 64], stages[128, 64, 64]) == (4, 8)


def test_fitted_is_offered_a_tile_that_pads_no_channel():
    start = by_name("wavelet_fitted-fwd-2d-NHWGC-bf16-128x128x64").algorithm
    assert 80 in {other.algorithm.tile[1] for other in around(start, POINTWISE)}


def test_the_estimate_prefers_a_tile_that_fills_the_device():
    few, many = (Wavelet(tile, warps=4) for tile in ((128, 128, 64), (64, 64, 64)))
    small = Problem(N=4, C=512, K=256, input=(14, 14), filter=3)
    assert estimate_us(many, small, H100, 1) < estimate_us(few, small, H100, 1)
    large = Problem(N=256, C=512, K=256, input=(14, 14), filter=3)
    assert estimate_us(many, large, H100, 1) > estimate_us(few, large, H100, 1)
