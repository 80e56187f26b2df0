"""Where the sums of a packed, folded or mirrored weight gradient belong in w."""

import torch
from torch.nn.functional import pad

from ckprof.instances.core.arguments import Operands, Pointer, Table
from ckprof.instances.core.target import Target
from ckprof.instances.device.im2col import divisor
from ckprof.instances.device.partials import Order, cast_call
from ckprof.instances.device.transposing import transposing_call
from ckprof.instances.kernels.hopper.wavelet.algorithm import Wavelet
from ckprof.instances.runtime.calls import KernelCall
from ckprof.ops import Problem

_PADDING = -1


def cast_of(
    algorithm: Wavelet, problem: Problem, target: Target, parts: Pointer, operands: Operands
) -> KernelCall:
    """The stage that adds up the parts, and puts the sums there."""
    packing, call = algorithm.packing(problem), None
    if not algorithm.mirror and packing.fold[0] == 1:
        call = transposing_call(problem, target, parts, operands, packing.inner.C)
    # In the mirror, the padding of y meets values of x.
    return call or cast_call(
        problem, target, parts, operands, order_of(algorithm, problem), algorithm.mirror
    )


def order_of(algorithm: Wavelet, problem: Problem) -> Order | None:
    """None if they lie like w already.

    The offsets are padded and folded as x was, so that each sum lands on its own weight.
    """
    if not algorithm.reorders(problem):
        return None
    computed, packing = algorithm.computed(problem), algorithm.packing(problem)
    inner, (fold, before) = packing.inner, packing.fold
    group_pitch, row_pitch, channel_pitch, *tap_pitches = problem.result.strides
    if algorithm.mirror:
        row_pitch, channel_pitch = channel_pitch, row_pitch
    places = torch.zeros((), dtype=torch.int32, device="cpu")
    for size, pitch in zip(problem.filter, tap_pitches, strict=True):
        places = places[..., None] + _offsets(size, pitch).flip(0 if algorithm.mirror else ())
    places = places[..., None] + _offsets(computed.C, channel_pitch)
    after = inner.filter[-1] * fold - before - problem.filter[-1]
    places = pad(places, (0, 0, before, after), value=_PADDING).reshape(-1, fold * computed.C)
    places = pad(places, (0, inner.C - fold * computed.C), value=_PADDING).flatten()
    return Order(Table(places), divisor(len(places)), divisor(inner.K), row_pitch, group_pitch)


def _offsets(count: int, pitch: int) -> torch.Tensor:
    return torch.arange(count, dtype=torch.int32, device="cpu") * pitch
