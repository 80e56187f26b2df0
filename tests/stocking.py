"""Fill a store with made-up times, so that a test of what runs from it need not profile."""

from contextlib import contextmanager
from dataclasses import replace
from unittest import mock

import torch

from ckprof.instances import build
from ckprof.instances.kernels.cpu.algorithm import CpuIm2col
from ckprof.profiler import accelerate
from ckprof.profiler.serving.choice import conditions_on
from ckprof.profiler.serving.kernel import Kernel
from ckprof.profiler.serving.ledger import ledger_of
from ckprof.profiler.store.entry import Entry
from ckprof.profiler.store.folder import Store

CPU = torch.device("cpu")


def entry_for(problem, **changes):
    """A CPU instance that beats torch by far."""
    name = build(problem.signature, CpuIm2col()).name
    entry = Entry(problem, conditions_on(CPU), "quick", "", name, None, 10.0, 10_000.0, 1)
    return replace(entry, **changes)


def stock(store, model, *inputs, directions=("fwd", "bwd_data", "bwd_weight"), **changes):
    for site in ledger_of(accelerate(model, *inputs, store=store, profile=False)).sites.values():
        for call in site.decisions:
            output, *gradients = call.problems
            if call.bias and not call.transposed:
                output = replace(output, fused="bias")
            for problem in (output, *gradients):
                if problem.direction in directions:
                    Store(store).put(entry_for(problem, **changes))


def stocked(store, model, *inputs, force=False, **changes):
    stock(store, model, *inputs, **changes)
    return accelerate(model, *inputs, store=store, profile=False, force=force)


@contextmanager
def launches():
    """Gives a list, with the direction of each winner that has run."""
    seen, run = [], Kernel.run

    def counted(kernel, *operands):
        result = run(kernel, *operands)
        seen.append(kernel.problem.direction)
        return result

    with mock.patch.object(Kernel, "run", counted):
        yield seen
