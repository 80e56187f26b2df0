"""Tensors at the limits of 32 bits. All images are multiples of one, and share its reference."""

from dataclasses import replace

import pytest
import torch

from ckprof.instances.core.target import target_of
from ckprof.instances.library.registry import registered
from ckprof.ops import Problem
from ckprof.ops.case import Reference
from ckprof.ops.data import Inputs
from ckprof.ops.tensors import allocate
from definition import each_direction

pytestmark = pytest.mark.gpu
FACTORS = torch.tensor([-2.0, -1, 1, 2])


def assert_exact(problem, families):
    """Signs times powers of two, whose sums fp32 holds exactly."""
    device, one = torch.device("cuda", 0), replace(problem, N=1)
    target, by_role = target_of(device), problem.signature.by_role
    instances = [
        instance
        for instance in registered("tile", problem.signature)
        if instance.family in families and not instance.why_not(problem, target)
    ]
    assert instances
    torch.manual_seed(0)
    signs = [allocate(spec, device).normal_().sign_() for spec in by_role(one.tensors)[:2]]
    sums = Reference.computed(one, Inputs(*signs)).sums
    tensors = [allocate(spec, device) for spec in problem.tensors]
    *operands, result = by_role(tensors)
    factors = torch.ones(problem.N)
    for name, operand, values in zip(by_role("xwy")[:2], operands, signs, strict=True):
        if name == "w":
            operand.copy_(values)
            continue
        own = FACTORS[torch.randint(len(FACTORS), (problem.N,))]
        for image, factor in zip(operand, own.tolist(), strict=True):
            torch.mul(values[0], factor, out=image)
        factors *= own
    expected = torch.empty_like(result)
    if problem.direction == "bwd_weight":
        assert factors.sum() != 0
        expected.copy_(sums * factors.sum())
    else:
        for image, factor in zip(expected, factors.tolist(), strict=True):
            image.copy_(sums[0] * factor)
    wrong = []
    for instance in instances:
        result.fill_(torch.nan)
        instance.prepare(problem, *tensors)()
        wrong += [] if torch.equal(result, expected) else [instance.name]
    assert not wrong


@each_direction
@pytest.mark.parametrize("layout", ["NHWC", "NCHW"])
def test_wavelet_takes_a_batch_past_32_bits_in_pieces(layout, direction):
    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs Hopper")
    sizes = {"N": 48, "C": 256, "K": 256, "input": (448, 448), "filter": 3, "left_pad": 1}
    problem = Problem(**sizes, layout=layout, direction=direction)
    assert problem.tensors[0].elements > 2**31
    assert_exact(problem, ("wavelet", "wavelet_fitted"))


@each_direction
def test_blocked_depthwise_whose_threads_pass_32_bits(direction):
    """One group leaves all but one of the lanes idle, so there are more threads than elements."""
    problem = Problem(N=130, C=1, K=1, input=(2**23,), filter=3, left_pad=1, direction=direction)
    assert_exact(problem, ("depthwise_blocked",))
