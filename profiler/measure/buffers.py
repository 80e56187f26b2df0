"""The tensors that an instance sees, each between two guard bands."""

import torch

from ckprof.ops import Problem
from ckprof.ops.data import Inputs
from ckprof.ops.layouts import TensorSpec
from ckprof.ops.tensors import logical_view, same_bits, torch_dtype

GUARD_BYTES = 2**18
# All ones is NaN in nearly every floating-point format, so reading a guard spoils the result too.
POISON = 0xFF
# Any int8 may be the right answer, but no output is both -1 and this.
SECOND_POISON = 0x55


class Guarded:
    def __init__(self, size: int, device: torch.device) -> None:
        self._all = torch.full((size + 2 * GUARD_BYTES,), POISON, dtype=torch.uint8, device=device)
        self.bytes = self._all[GUARD_BYTES : GUARD_BYTES + size]
        self.guards = self._all.as_strided((2, GUARD_BYTES), (GUARD_BYTES + size, 1))

    def view(self, spec: TensorSpec) -> torch.Tensor:
        """A tensor with its own version counter: a cache keyed on it cannot see a refill."""
        dtype = torch_dtype(spec.element, self.bytes.device)
        return logical_view(self.bytes.view(dtype), spec).data

    def poison(self, inside: int = POISON) -> None:
        self._all.fill_(POISON)
        if inside != POISON:
            self.bytes.fill_(inside)


class Buffers:
    """A problem's tensors. They stay at their addresses while their contents change."""

    def __init__(self, problem: Problem, device: torch.device) -> None:
        by_role = problem.signature.by_role
        self._specs = (*problem.tensors, *problem.extras)
        self._names = (*"xwy", *(problem.fused.extras if problem.fused else ()))
        self._guarded = [Guarded(spec.bytes, device) for spec in self._specs]
        named = list(zip(self._names, self.views(), strict=True))
        *operands, (self._result_name, self.result) = by_role(named)
        self._inputs = dict([*operands, *named[3:]])

    def views(self) -> list[torch.Tensor]:
        """x, w, y and the extras."""
        return list(map(Guarded.view, self._guarded, self._specs))

    def fill(self, inputs: Inputs, workspace: Guarded, poison: int) -> None:
        """Load the inputs, and poison everything else."""
        for buffer in (*self._guarded, workspace):
            buffer.poison(poison)
        for tensor, values in zip(self._inputs.values(), inputs.tensors, strict=True):
            tensor.copy_(values)

    def damage(self, inputs: Inputs, workspace: Guarded) -> str | None:
        """What a launch wrote that it should not have, if anything."""
        names = [f"the {'output' if n == self._result_name else 'input'} {n}" for n in self._names]
        # One wait for the device serves all the guards.
        least = torch.stack([buffer.guards.amin(1) for buffer in (*self._guarded, workspace)])
        written = (least != POISON).tolist()
        for name, (ahead, behind) in zip((*names, "the workspace"), written, strict=True):
            if ahead or behind:
                return f"it wrote {'past the end of' if behind else 'before the start of'} {name}"
        for (name, now), before in zip(self._inputs.items(), inputs.tensors, strict=True):
            if not same_bits(now, before):
                return f"it modified the input {name}"
        return None
