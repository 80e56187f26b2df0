"""The memory that a problem is said to need covers what verifying it allocates."""

import weakref
from dataclasses import replace

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from ckprof.ops import Problem, case, data, gradients, reference, tensors
from ckprof.ops.pieces import pieces
from ckprof.profiler.core.settings import Selection, Settings
from ckprof.profiler.measure import buffers, memory, verifier
from spoilt import Kernel, bench_for, verdict

BASE = Problem(N=32, C=8, K=8, input=(24, 24), filter=3, left_pad=1)


class Peak(TorchDispatchMode):
    """The most bytes that tensors made inside it held at once."""

    def __init__(self):
        super().__init__()
        self.live, self.most, self.counting = {}, 0, True

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        for tensor in tree_leaves(result):
            if self.counting and isinstance(tensor, torch.Tensor):
                storage = tensor.untyped_storage()
                if id(storage) not in self.live:
                    self.live[id(storage)] = storage.nbytes()
                    weakref.finalize(storage, self.live.pop, id(storage))
        self.most = max(self.most, sum(self.live.values()))
        return result


@pytest.mark.parametrize(
    "change",
    [
        {},
        {"C": 1, "K": 32, "dtype": "fp32"},
        {"C": 32, "K": 1, "dtype": "fp32"},
        {"dtype": "fp8"},
        {"dtype": "int8", "direction": "bwd_data"},
        {"direction": "bwd_weight"},
        {"direction": "bwd_weight", "N": 1, "C": 512, "K": 64, "input": (3, 3)},
        {"dtype": "tf32", "fused": "scaleadd_ab"},
        {"fused": "bias_bnorm_clamp:bias=full"},
    ],
    ids=str,
)
def test_it_is_enough_and_not_twice_too_much(monkeypatch, change):
    # Everything of a fixed size shrinks, so that the problem is as large beside it as a huge one.
    for module in (tensors, case, memory):
        monkeypatch.setattr(module, "BOX_ELEMENTS", 2**13)
    for module in (reference, gradients):
        monkeypatch.setattr(module, "pieces", lambda problem, *_: pieces(problem, 0, 2**16))
    monkeypatch.setattr(data, "_CHUNK_ELEMENTS", 2**14)
    monkeypatch.setattr(buffers, "GUARD_BYTES", 64)
    monkeypatch.setattr(verifier, "_KEPT_SHARE", 0)
    problem, peak = replace(BASE, **change), Peak()

    class Uncounted(Kernel):
        def prepare(self, *given, **named):
            compute = super().prepare(*given, **named)

            def launch():
                peak.counting = False
                compute()
                peak.counting = True

            return launch

    with peak:
        assert verdict(bench_for(problem), Uncounted(deterministic=True)) == "ok"
    needed = memory.needed_bytes(problem, Settings(Selection(()), timed=False))
    assert peak.most <= needed < 2 * peak.most, needed / peak.most
