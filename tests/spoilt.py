"""A convolution in fp64, in any direction, with a place for a fault at each of its steps."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch.nn import grad

from ckprof.instances import Instance
from ckprof.instances.runtime.plan import Bound
from ckprof.ops.elementwise import acts_on_operands, finished
from ckprof.ops.tensors import narrowed
from ckprof.profiler.core.settings import Selection, Settings
from ckprof.profiler.measure.bench import Bench
from ckprof.profiler.measure.outcomes import Failure
from ckprof.profiler.measure.timer import timer_for
from verifying import device_named


def same(values):
    return values


def product(problem, a, b):
    """Of the operands A and B of a 2D problem with equal pads."""
    sizes = (problem.stride, problem.left_pad, problem.dilation, problem.G)
    a, x_shape = a.flatten(1, 2), (problem.N, problem.G * problem.C, *problem.input)
    if problem.direction == "fwd":
        return torch.conv2d(a, b.flatten(0, 1), None, *sizes).unflatten(1, (problem.G, -1))
    if problem.direction == "bwd_data":
        return grad.conv2d_input(x_shape, b.flatten(0, 1), a, *sizes).unflatten(1, (problem.G, -1))
    w_shape = (problem.G * problem.K, problem.C, *problem.filter)
    return grad.conv2d_weight(b.flatten(1, 2), w_shape, a, *sizes).unflatten(0, (problem.G, -1))


@dataclass(frozen=True)
class Kernel(Instance):
    """`a`, `b` and `sums` change copies of those. `store` gets the launch's number first.

    The launch of one that is `planned` passes for a built-in's, whose checks are queued.
    """

    name: str = "right"
    a: Callable = same
    b: Callable = same
    product: Callable = product
    sums: Callable = same
    finish: Callable = finished
    store: Callable = lambda launch, result, values: result.copy_(values)
    deterministic: bool = False
    planned: bool = False

    def why_not(self, problem, target):
        return None

    def prepare(self, problem, x, w, y, *, extras=(), workspace=None):
        *stored, result = problem.signature.by_role((x, w, y))
        launches = itertools.count()

        def launch():
            a, b = (tensor.double() for tensor in stored)
            after = [(e[..., None, None] if e.dim() == 2 else e).float() for e in extras]
            if acts_on_operands(problem.fused):
                scale = problem.fused.numbers["scale"]
                pairs = zip((a, b), after, strict=True)
                a, b = (narrowed(scale * t + e, x.dtype).double() for t, e in pairs)
            sums = self.sums(self.product(problem, self.a(a), self.b(b)))
            values = self.finish(problem.fused, sums.float(), after)
            self.store(next(launches), result, narrowed(values, result.dtype))

        return Bound(lambda _: launch(), ()) if self.planned else launch


def bench_for(problem, device="cpu", timed=False, **settings):
    device = device_named(device)
    timer = timer_for(device) if timed else None
    return Bench(problem, device, timer, Settings(Selection(()), **settings))


def verdict(bench, instance):
    """`ok`, or the reason why it is wrong."""
    try:
        bench.first_look(instance)
    except Failure as failure:
        assert failure.status == "wrong"
        return failure.reason
    return "ok"
