"""The tensors that an instance sees, each between two guard bands."""

import torch

from ckprof.ops import Problem
from ckprof.ops.data import Inputs
from ckprof.ops.layouts import TensorSpec
from ckprof.ops.tensors import logical_view, torch_dtype

GUARD_BYTES = 2**18
# All ones is NaN in every floating-point format, so reading a guard spoils the result too.
_POISON = 0xFF


class Guarded:
    def __init__(self, size: int, device: torch.device) -> None:
        self._all = torch.full((size + 2 * GUARD_BYTES,), _POISON, dtype=torch.uint8, device=device)
        self.bytes = self._all[GUARD_BYTES : GUARD_BYTES + size]
        self._guards = self._all.as_strided((2, GUARD_BYTES), (GUARD_BYTES + size, 1))

    def view(self, spec: TensorSpec) -> torch.Tensor:
        """A tensor with its own version counter: a cache keyed on it cannot see a refill."""
        return logical_view(self.bytes.view(torch_dtype(spec)), spec).data

    def poison(self) -> None:
        self._all.fill_(_POISON)

    def trespass(self) -> str | None:
        """Which guard was written to, if one was."""
        before, after = (least != _POISON for least in self._guards.amin(1).tolist())
        return "past the end of" if after else "before the start of" if before else None


class Buffers:
    """x, w and y of one problem. They stay at their addresses while their contents change."""

    def __init__(self, problem: Problem, device: torch.device) -> None:
        self._specs = problem.tensors
        self._guarded = [Guarded(spec.bytes, device) for spec in self._specs]
        self.x, self.w, self.y = self.views()

    def views(self) -> list[torch.Tensor]:
        return list(map(Guarded.view, self._guarded, self._specs))

    def fill(self, inputs: Inputs, workspace: Guarded) -> None:
        """Load the inputs, and poison everything else."""
        for buffer in (*self._guarded, workspace):
            buffer.poison()
        self.x.copy_(inputs.x)
        self.w.copy_(inputs.w)

    def damage(self, inputs: Inputs, workspace: Guarded) -> str | None:
        """What a launch wrote that it should not have, if anything."""
        names = ("the input x", "the input w", "the output y", "the workspace")
        for name, buffer in zip(names, (*self._guarded, workspace), strict=True):
            if where := buffer.trespass():
                return f"it wrote {where} {name}"
        for name, now, before in (("x", self.x, inputs.x), ("w", self.w, inputs.w)):
            if not torch.equal(now, before):
                return f"it modified the input {name}"
        return None
