"""`torch.ops.ckprof.run`: a winner as an operator, for graphs that torch compiles.

It belongs below autograd: a gradient is a problem with a winner of its own.
"""

import functools
import json
from collections.abc import Sequence

import torch
from torch import Tensor

from ckprof.ops import Problem
from ckprof.profiler.serving.kernel import Kernel, forms_of, kernel_of
from ckprof.profiler.store.entry import Entry, problem_fields

_library = torch.library.Library("ckprof", "FRAGMENT")
_library.define(
    "run(Tensor[] operands, str winner) -> Tensor",
    tags=(torch.Tag.needs_exact_strides, torch.Tag.pt2_compliant_tag),
)
run = torch.ops.ckprof.run.default


def winner_text(entry: Entry) -> str:
    """The operator's last argument. It says everything, since torch caches graphs on disk."""
    parts = [problem_fields(entry.problem), entry.instance, entry.split_k, entry.conditions.code]
    return json.dumps(parts, separators=(",", ":"))


@functools.cache
def _kernel(winner: str, device: torch.device) -> Kernel:
    fields, name, split_k, _ = json.loads(winner)
    return kernel_of(Problem(**fields), name, split_k, device)


def _run(operands: Sequence[Tensor], winner: str) -> Tensor:
    return _kernel(winner, operands[0].device)(*operands)


def _without_data(operands: Sequence[Tensor], winner: str) -> Tensor:
    form = forms_of(Problem(**json.loads(winner)[0]), operands[0].device)[2]
    return operands[0].new_empty_strided(form.shape, form.strides, dtype=form.dtype)


_library.impl("run", _run, "CompositeExplicitAutograd")
torch.library.register_fake(run, _without_data, lib=_library)
