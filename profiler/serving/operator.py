"""`torch.ops.ckprof.run`: a winner as an operator, for graphs that torch compiles.

It belongs below autograd: a gradient is a problem with a winner of its own.
"""

import functools
import json
from collections.abc import Sequence
from urllib.parse import quote, unquote

import torch
from torch import Tensor

from ckprof.ops import Problem
from ckprof.ops.elementwise import finished
from ckprof.profiler.serving.calls import uses_tf32
from ckprof.profiler.serving.choice import failed, wants_determinism
from ckprof.profiler.serving.kernel import forms_of, kernel_of
from ckprof.profiler.store.entry import Conditions, Entry, problem_fields

_library = torch.library.Library("ckprof", "FRAGMENT")
_library.define(
    "run(Tensor[] operands, str winner, bool graphed=False) -> Tensor",
    tags=(torch.Tag.needs_exact_strides, torch.Tag.pt2_compliant_tag),
)
run = torch.ops.ckprof.run.default


def winner_text(entry: Entry) -> str:
    """It says everything, since torch caches graphs on disk.

    It has no quotes, because Inductor's `cpp_wrapper` pastes it into C++ as it is.
    """
    parts = [problem_fields(entry.problem), entry.instance, entry.split_k, entry.conditions]
    return quote(json.dumps(parts, separators=(",", ":")), safe="[]{}:,=+ ")


@functools.cache
def _entry(winner: str) -> Entry:
    fields, name, split_k, conditions = json.loads(unquote(winner))
    return Entry(Problem(**fields), Conditions(*conditions), "", "", name, split_k)


class _Winner:
    """Dynamo does not guard cuDNN's switches, so each call looks at them, as cuDNN's does."""

    def __init__(self, winner: str, device: torch.device) -> None:
        self._entry = entry = _entry(winner)
        self.kernel = kernel_of(entry.problem, entry.instance, entry.split_k, device)
        self._tf32 = entry.problem.dtype == "tf32"
        self._deterministic = self.kernel.instance.deterministic
        self._broken = False

    def __call__(self, operands: Sequence[Tensor], graphed: bool, out: Tensor | None) -> Tensor:
        allowed = (self._deterministic or not wants_determinism()) and (
            not self._tf32 or uses_tf32()
        )
        if allowed and not self._broken:
            try:
                result = self.kernel.run(operands[0], operands[1], operands[2:], out)
            except torch.OutOfMemoryError:
                raise
            except Exception as error:
                self._broken = True
                failed(self._entry, "run", error)
            else:
                # Inductor's CUDA graphs let nothing that their warm-up allocates outlive it.
                if graphed:
                    self.kernel.release()
                return result
        return self._empty().copy_(_with_torch(self._entry.problem, *operands))

    def _empty(self) -> Tensor:
        form, device = self.kernel.result, self.kernel.device
        return torch.empty_strided(form.shape, form.strides, dtype=form.dtype, device=device)


def _with_torch(problem: Problem, a: Tensor, b: Tensor, *extras: Tensor) -> Tensor:
    """The problem is one that torch was asked for, so its pads are the same on both sides."""
    sizes = (
        problem.stride,
        problem.left_pad,
        problem.dilation,
        False,
        [0] * problem.rank,
        problem.G,
    )
    if problem.direction == "fwd":
        spatial = [1] * problem.rank
        terms = [(e.view(-1, *spatial) if e.dim() == 1 else e).float() for e in extras]
        return finished(problem.fused, torch.convolution(a, b, None, *sizes).float(), terms)
    form = forms_of(problem, a.device)[2]
    like, data = a.new_empty_strided(form.shape, form.strides), problem.direction == "bwd_data"
    x, w = (like, b) if data else (b, like)
    wanted = [data, not data, False]
    return torch.ops.aten.convolution_backward(a, x, w, None, *sizes, wanted)[not data]


_winner = functools.cache(_Winner)


def _run(operands: Sequence[Tensor], winner: str, graphed: bool = False) -> Tensor:
    loaded = _winner(winner, operands[0].device)
    loaded.kernel.check(operands)
    return loaded(operands, graphed, None)


def run_into(*operands: Tensor, winner: str, graphed: bool, out: Tensor) -> None:
    """`run` for compiled code, which knows its tensors' sizes and types, and allocates them."""
    if (result := _winner(winner, out.device)(operands, graphed, out)) is not out:
        out.copy_(result)


def _without_data(operands: Sequence[Tensor], winner: str, graphed: bool = False) -> Tensor:
    form = forms_of(_entry(winner).problem, operands[0].device)[2]
    return operands[0].new_empty_strided(form.shape, form.strides, dtype=form.dtype)


_library.impl("run", _run, "CompositeExplicitAutograd")
torch.library.register_fake(run, _without_data, lib=_library)
