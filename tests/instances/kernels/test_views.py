"""The families that read their activations as views: `gemm_packed` and `gemm_dual`."""

import re
import subprocess
from dataclasses import replace

import pytest
from hypothesis import Phase, assume, given, seed, settings

from ckprof.instances import DualGemm, Gemm, PackedGemm, build
from ckprof.instances.core.target import INTERPRETER
from ckprof.ops import Problem
from ckprof.ops.layouts import LAYOUTS
from ckprof.ops.signature import DIRECTIONS
from targets import H100, TARGETS
from verifying import assert_verified, problems, verifier

knobs = pytest.importorskip("triton.knobs")

DENSE = Problem(N=8, C=128, K=128, input=(32, 32), filter=3, left_pad=1)
PATCHES = Problem(N=8, C=3, K=256, input=(64, 64), filter=16, stride=16)
TILE = (128, 128, 64)


def product(algorithm, problem):
    (call,) = (c for c in build(problem.signature, algorithm).calls(problem, H100) if c.work)
    return call


def test_drawn_problems_verify():
    tile, drawn = (32, 16, 16), []
    forward = [PackedGemm(tile, shift_add=True), PackedGemm(tile, block=(1, 2), swap=True)]
    weight = [DualGemm(tile, mirror=1), DualGemm(tile, swap=True)]

    @seed(0)
    @settings(max_examples=9, deadline=None, database=None, phases=[Phase.generate])
    @given(problems(["fp16", "fp32"], channels=(2, 3, 8), largest=4))
    def draw(problem):
        assume(problem.flops < 4000)
        offered = weight if problem.direction == "bwd_weight" else forward
        built = (build(problem.signature, algorithm) for algorithm in offered)
        instance = next((i for i in built if not i.why_not(problem, INTERPRETER)), None)
        assume(instance)
        drawn.append((instance.name, problem))

    draw()
    assert {problem.direction for _, problem in drawn} == set(DIRECTIONS)
    with verifier("interpreter", *(name for name, _ in drawn)) as session:
        assert_verified(session, [problem for _, problem in drawn])


@pytest.mark.parametrize("layout", ["NCHW", "NHWC"])
@pytest.mark.parametrize("direction", DIRECTIONS)
def test_patches_are_one_plain_product_in_whole_vectors(direction, layout):
    problem = replace(PATCHES, direction=direction, layout=layout)
    call = product((DualGemm if direction == "bwd_weight" else PackedGemm)(TILE, 8), problem)
    assert 2 * call.work.multiply_adds == problem.flops
    code = call.compile(H100).asm["ptx"]
    assert set(re.findall(r"(?:ld|st)\.global\S*", code)) == {"st.global.v4.b32"}
    assert "cp.async.cg" in code and "cp.async.ca" not in code


@pytest.mark.parametrize(
    ("algorithm", "change"),
    [
        (PackedGemm((128, 128, 32), 8, repack=True), {"dtype": "tf32", "layout": "NCHW"}),
        (DualGemm(TILE, 8), {"direction": "bwd_weight"}),
        (Gemm(TILE, 8, vectors=(8, 8), two_stage=True), {"direction": "bwd_weight"}),
    ],
)
def test_hoppers_multiplies_do_not_wait_for_each_other(algorithm, change, tmp_path):
    binary = product(algorithm, replace(DENSE, **change)).compile(H100)
    (tmp_path / "kernel.cubin").write_bytes(binary.asm["cubin"])
    command = [knobs.nvidia.cuobjdump.path, "-sass", tmp_path / "kernel.cubin"]
    code = subprocess.check_output(command, text=True)
    assert (code.count("HGMMA"), code.count("WARPGROUP.ARRIVE")) == (4, 1)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_only_a_packed_filter_with_zeros_is_mended(layout):
    def mends(**change):
        problem = replace(DENSE, direction="bwd_data", stride=2, layout=layout, **change)
        return isinstance(product(PackedGemm(TILE, 8), problem).args[-3], tuple)

    assert mends(filter=3) and not mends(filter=4)


@pytest.mark.parametrize(
    ("algorithm", "change", "reason"),
    [
        (PackedGemm(TILE), {"direction": "bwd_data", "stride": 8}, "would be zeros"),
        (PackedGemm(TILE, shift_add=True), {"K": 16, "stride": 2}, "on neighbouring windows"),
        (PackedGemm(TILE, shift_add=True), {"K": 4, "filter": 17}, "2 to 16 innermost taps"),
        (
            PackedGemm((16, 64, 64), shift_add=True),
            {"K": 16, "dilation": 5},
            "within half of the tile's rows",
        ),
        (PackedGemm(TILE, repack=True), {}, "need no repacking"),
        (PackedGemm((128, 16, 64)), {}, "that 2 of them cover"),
        (DualGemm((64, 32, 64)), {"direction": "bwd_weight"}, "that 2 of them cover"),
        (PackedGemm(TILE), {"G": 2, "C": 1, "K": 1}, "to the depthwise families"),
        (PackedGemm(TILE), {"N": 2**14}, "32-bit offsets"),
        (DualGemm(TILE, mirror=1), {"direction": "bwd_weight", "stride": 2}, "a stride of 1"),
    ],
)
def test_an_instance_says_why_it_declines(algorithm, change, reason):
    problem = replace(DENSE, **change)
    assert reason in build(problem.signature, algorithm).why_not(problem, H100)


def test_an_occupancy_is_declined_where_it_cannot_be_set():
    instance = build(DENSE.signature, PackedGemm((64, 64, 32), occupancy=2))
    assert instance.why_not(DENSE, H100) is None
    assert "occupancy" in instance.why_not(DENSE, TARGETS["gfx942"])
