"""Every GPU instance that accepts a problem computes it."""

import itertools
import shutil
import sys
from dataclasses import replace

import pytest
from hypothesis import assume, given, seed, settings

from ckprof.instances import by_name
from ckprof.instances.core.algorithm import GRADIENT_DTYPES
from ckprof.ops import Problem
from ckprof.ops.dtypes import DTYPES
from ckprof.ops.layouts import LAYOUTS
from ckprof.ops.signature import DIRECTIONS
from definition import each_direction
from support import ROOT, run
from verifying import (
    FUSED,
    assert_verified,
    depthwise_problems,
    problems,
    ragged,
    shape_list,
    verifier,
)

pytestmark = pytest.mark.gpu
each_rank = pytest.mark.parametrize("rank", [1, 2, 3], ids="{}d".format)


@pytest.fixture(scope="module")
def card():
    with verifier("cuda", split_k="all") as session:
        yield session


@each_direction
@pytest.mark.parametrize("name", ["ck_tests", "reported"])
def test_listed_shapes(card, name, direction):
    assert_verified(card, shape_list(name, direction=direction))


@pytest.mark.parametrize(
    "problem",
    [
        problem
        for name, direction in itertools.product(["ck_tests", "reported_large"], DIRECTIONS)
        for problem in shape_list(name, large=True, direction=direction)
    ],
    ids=lambda problem: f"{problem.name}-{problem.direction}",
)
def test_large_shapes(card, problem):
    assert_verified(card, [problem])


@each_direction
def test_more_than_65535_images_groups_or_filters(card, direction):
    base = Problem(N=1, C=8, K=8, input=(3, 3), filter=3, left_pad=1, direction=direction)
    many = [replace(base, **{size: 70_000}) for size in "NGK"]
    reported = shape_list("reported_large", direction=direction)
    assert_verified(card, [*many, replace(base, G=70_000, C=1, K=1), *reported])


@each_rank
@each_direction
def test_every_type_and_layout(card, rank, direction):
    pairs = itertools.product(DTYPES if direction == "fwd" else GRADIENT_DTYPES, LAYOUTS)
    base = ragged(rank, direction=direction)
    assert_verified(card, [replace(base, dtype=dtype, layout=layout) for dtype, layout in pairs])


@each_rank
def test_every_fused_operation(card, rank):
    assert_verified(card, [ragged(rank, fused=fused) for fused in FUSED])


@pytest.mark.parametrize("direction", DIRECTIONS[:2])
def test_halos_and_merged_groups_over_many_tiles(card, direction):
    base = Problem(N=9, C=64, K=64, input=(70, 61), filter=3, left_pad=1, direction=direction)
    changes = [
        {},
        {"filter": 1, "left_pad": 0, "right_pad": 0, "C": 200},
        {"G": 24, "C": 4, "K": 4},
        {"C": 3, "filter": 7, "stride": 2, "left_pad": 3},
        {"C": 32, "K": 40, "stride": 2},
        {"G": 2, "C": 76, "K": 45},
        {"C": 26, "K": 18, "filter": (7, 1)},
    ]
    assert_verified(card, [replace(base, **change) for change in changes])


def test_a_decoders_last_layer_with_its_bias(card):
    last = Problem(N=2, C=128, K=3, input=(64, 64), filter=3, left_pad=1, fused="bias")
    assert_verified(card, [last])


@each_direction
def test_tma_gathers_up_to_its_limits(card, direction):
    base = {"N": 3, "C": 128, "K": 128, "input": (23, 37), "filter": 3, "left_pad": 1}
    changes = [
        {"G": 2, "stride": (8, 3), "right_pad": (0, 2)},
        {"C": 120, "K": 120, "dilation": (2, 1), "left_pad": (0, 3)},
        {"input": (700, 2), "filter": (2, 1), "dilation": (255, 1), "left_pad": (128, 0)},
        {"C": 120, "K": 120, "filter": (3, 1), "left_pad": (1, 0)},
        {"input": (300,), "stride": 2},
        {"C": 64, "input": (64, 9, 9), "dilation": (12, 1, 1), "left_pad": (12, 1, 1)},
        {"input": (5, 6, 90), "filter": (3, 1, 2), "dilation": (1, 1, 31), "left_pad": (1, 0, 15)},
    ]
    if direction == "fwd":
        changes += [{"dtype": "tf32"}, {"dtype": "fp8", "layout": "NCHW"}, {"dtype": "int8"}]
    cases = [Problem(**base | change, direction=direction) for change in changes]
    rows, target = assert_verified(card, cases), card.environment.target
    by_tma = {
        row.problem
        for row in rows
        for call in by_name(row.instance).calls(row.problem, target)
        if call.kernel.is_gluon() and ".im2col" in call.compile(target).asm["ptx"]
    }
    # The data gradient has im2col at a stride of 1 only, and the weight gradient for whole boxes.
    can = {"fwd": lambda p: True, "bwd_data": lambda p: max(p.stride) == 1}
    expected = set(filter(can.get(direction, lambda p: p.C % 64 == 0), cases))
    assert by_tma == expected or target.arch != "sm_90"


def test_added_zeros_and_tma_in_the_narrow_types(card):
    stem = Problem(N=2, C=3, K=32, input=(30, 23), filter=7, stride=2, left_pad=3)
    grouped = Problem(G=8, N=2, C=4, K=4, input=(17, 11), filter=3, left_pad=1)
    dense = replace(grouped, G=1, C=128, K=64)
    pointwise = replace(dense, filter=1, left_pad=0, right_pad=0)
    shapes = (stem, replace(stem, layout="NCHW"), grouped, dense, pointwise)
    cases = [replace(p, dtype=dtype) for p in shapes for dtype in ("fp8", "bf8", "tf32")]
    cases += [replace(grouped, dtype="fp16_fp8compute", direction=d) for d in DIRECTIONS]
    assert_verified(card, cases)


def test_folded_and_mirrored_weight_gradients(card):
    base = ragged(2, direction="bwd_weight", stride=1, K=36)
    stem = replace(base, G=1, C=3, filter=7, stride=2, left_pad=3)
    layouts = [replace(p, layout=layout) for p in (base, stem) for layout in ("NHWC", "NCHW")]
    deep = ragged(3, direction="bwd_weight", stride=1, dilation=(1, 2, 1))
    rows = assert_verified(card, [*layouts, deep])
    assert (
        any(row.instance.endswith("mirror") for row in rows)
        or card.environment.target.arch != "sm_90"
    )


def test_depthwise_filters_strides_and_layouts(card):
    base = Problem(
        G=136, N=3, C=1, K=1, input=(19, 23), filter=3, left_pad=(4, 1), right_pad=(9, 0)
    )
    sizes = [replace(base, filter=f, stride=s) for f in (3, 5, 7, 9) for s in (1, 2)]
    others = [
        replace(sizes[0], dtype="fp32", fused="bias_clamp"),
        replace(sizes[1], dtype="fp16", G=7, fused="scaleadd_ab"),
        replace(sizes[0], layout="GNHWC", fused="bilinear"),
    ]
    assert_verified(card, [*sizes, *(replace(p, layout="NCHW") for p in sizes), *others])


@pytest.mark.parametrize("direction", DIRECTIONS[1:])
def test_depthwise_gradients(card, direction):
    base = Problem(G=24, N=3, C=1, K=1, input=(19, 23), filter=3, left_pad=(2, 1), right_pad=(9, 0))
    sizes = itertools.product((3, 5, 7, 9), (1, 2), ("NHWC", "NCHW"))
    changes = [{"filter": f, "stride": s, "layout": layout} for f, s, layout in sizes]
    assert_verified(card, [replace(base, direction=direction, **change) for change in changes])


def test_drawn_problems(card):
    # Drawn first and verified together, so that their kernels compile in parallel.
    drawn = []

    @seed(0)
    @settings(max_examples=200, deadline=None, database=None)
    @given(problems(["bf16", "fp32", "int8", "fp8"], (1, 2, 3, 4, 8, 16, 40, 72), largest=40))
    def draw(problem):
        assume(problem.direction == "fwd" or problem.dtype in GRADIENT_DTYPES)
        drawn.append(problem)

    draw()
    assert {problem.direction for problem in drawn} == set(DIRECTIONS)
    assert_verified(card, drawn)


def test_drawn_depthwise_problems(card):
    drawn = []

    @seed(0)
    @settings(max_examples=20, deadline=None, database=None)
    @given(depthwise_problems(["bf16", "fp16", "tf32", "fp32"]))
    def draw(problem):
        drawn.extend(replace(problem, direction=direction) for direction in DIRECTIONS)

    draw()
    ran = {(row.family, row.problem.direction) for row in assert_verified(card, drawn)}
    assert ran >= set(itertools.product(("depthwise_blocked", "depthwise_toeplitz"), DIRECTIONS))


@pytest.mark.skipif(not shutil.which("compute-sanitizer"), reason="needs compute-sanitizer")
def test_memcheck_is_clean_for_each_family():
    # Without the caching allocator each tensor is an allocation, so a stray read shows too.
    done = run(
        *("compute-sanitizer", "--tool", "memcheck", "--error-exitcode", 9),
        *(sys.executable, ROOT / "tests" / "launch_each_family.py"),
        env={"PYTORCH_NO_CUDA_MEMORY_CACHING": 1},
    )
    assert done.code == 0 and "0 errors" in done.stdout, (done.stdout + done.stderr)[-3000:]
