"""A packing's inner problem is the same convolution."""

from dataclasses import replace

import pytest
import torch
from hypothesis import example, given, seed, settings, strategies

from ckprof.instances import Wavelet
from ckprof.instances.planning.packing import packing_of
from ckprof.ops import Problem
from ckprof.ops.gradients import gradient
from ckprof.ops.pieces import padded_input, pieces
from ckprof.ops.reference import convolve
from ckprof.ops.tensors import allocate, memory_order
from definition import operands
from verifying import problems


def im2col(view, tensor, width):
    """What the repack kernel writes, as (images, groups, width, *positions)."""
    (whole,) = pieces(view)
    windows = padded_input(view, tensor, whole)
    for axis in range(view.rank):
        windows = windows.unfold(1 + axis, view.filter[axis], view.stride[axis])
    columns = windows.movedim(view.rank + 2, -1).flatten(view.rank + 2)
    padded = torch.nn.functional.pad(columns, (0, width - columns.shape[-1]))
    return padded.movedim((-2, -1), (1, 2))


@seed(0)
@settings(max_examples=400, deadline=None, database=None)
@given(problems(["bf16", "fp32"], channels=(1, 2, 3, 8, 12), largest=12, directions=["fwd"]))
@example(Problem(N=1, C=3, K=2, input=(17, 17), filter=4, stride=4))
def test_the_inner_problem_has_the_same_output(problem):
    packing = packing_of(problem)
    inner = packing.inner
    assert inner.output == problem.output and inner.signature.channels_last
    assert inner.C * problem.signature.types.x.bytes % 16 == 0
    x, w, _ = operands(problem)
    packed_x = im2col(packing.views[0], x, inner.C) if packing.views[0] else x
    packed_w = w
    if packing.views[1]:
        packed_w = im2col(packing.views[1], w.flatten(0, 1).unsqueeze(1), inner.C)
    wanted, actual = (allocate(problem.tensors[2], "cpu").float() for _ in range(2))
    convolve(problem, x, w, wanted)
    convolve(inner, packed_x, packed_w.reshape(inner.tensors[1].shape), actual)
    assert torch.equal(actual, wanted)


@seed(0)
@settings(max_examples=400, deadline=None, database=None)
@given(
    problems(["bf16", "tf32", "fp32"], (1, 2, 3, 6, 8, 12), largest=12, directions=["bwd_weight"]),
    strategies.booleans(),
)
def test_the_sums_of_a_restated_weight_gradient_find_their_places(problem, mirror):
    if mirror:
        pads = {
            side: [min(pad, size - 1) for pad, size in zip(pads, problem.window, strict=True)]
            for side, pads in (("left_pad", problem.left_pad), ("right_pad", problem.right_pad))
        }
        longer = list(map(max, problem.input, problem.window))
        problem = replace(problem, stride=1, input=longer, **pads)
    pytest.importorskip("triton")
    from ckprof.instances.kernels.hopper.wavelet.order import order_of

    knobs = {"two_stage": True, "mirror": mirror, "bf16x6": problem.dtype == "fp32"}
    algorithm = Wavelet((64, 64, 64), warps=4, **knobs)
    packing, (x, _, y) = algorithm.packing(problem), operands(problem)
    wanted, inner = memory_order(gradient(problem, y, x)), packing.inner
    x, y = (y, x) if mirror else (x, y)
    packed = im2col(packing.views[0], x, inner.C) if packing.views[0] else x
    sums = gradient(inner, y, packed).movedim(2, -1).flatten(2)
    actual = sums.flatten()
    if order := order_of(algorithm, problem):
        groups, rows = torch.arange(inner.G)[:, None, None], torch.arange(order.rows.value)[:, None]
        places = groups * order.group_pitch + rows * order.row_pitch + order.places.values
        kept = order.places.values >= 0
        places, ranks = places[..., kept].flatten().sort()
        assert torch.equal(places, torch.arange(len(wanted)))
        actual = sums[..., kept].flatten()[ranks]
    assert torch.equal(actual, wanted)


def test_a_stem_folds_its_stride_into_its_channels():
    stem = Problem(N=8, C=3, K=64, input=(224, 224), filter=7, stride=2, left_pad=3)
    inner = packing_of(stem).inner
    assert (inner.C, inner.filter, inner.input, inner.stride) == (8, (7, 4), (224, 112), (2, 1))


def test_a_strided_pointwise_problem_copies_only_the_pixels_that_it_reads():
    packing = packing_of(Problem(N=1, C=8, K=8, input=(9, 9), filter=1, stride=2, layout="NCHW"))
    assert (packing.inner.input, packing.views[1]) == ((5, 5), None)
