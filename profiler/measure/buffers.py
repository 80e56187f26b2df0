"""The tensors that an instance sees, each between two guard bands."""

from collections.abc import Sequence

import torch

from ckprof.ops import Problem
from ckprof.ops.data import Inputs
from ckprof.ops.layouts import TensorSpec
from ckprof.ops.tensors import logical_view, torch_dtype, words_of

GUARD_BYTES = 2**18
# All ones is NaN in nearly every floating-point format, so reading a guard spoils the result too.
POISON = 0xFF
# POISON is a valid int8, -1. A second run with this one shows an output that is never written.
SECOND_POISON = 0x55


class Guarded:
    def __init__(self, size: int, device: torch.device) -> None:
        self._all = torch.full((size + 2 * GUARD_BYTES,), POISON, dtype=torch.uint8, device=device)
        self.bytes = self._all[GUARD_BYTES : GUARD_BYTES + size]
        self.guards = self._all.as_strided((2, GUARD_BYTES), (GUARD_BYTES + size, 1))

    def view(self, spec: TensorSpec) -> torch.Tensor:
        """A tensor with its own version counter, so an instance cannot tell it was refilled."""
        dtype = torch_dtype(spec.element, self.bytes.device)
        return logical_view(self.bytes.view(dtype), spec).data

    def poison(self, inside: int | None = POISON) -> None:
        """Restore the guards, and fill what lies between them, unless `inside` is None."""
        if inside == POISON:
            self._all.fill_(POISON)
            return
        self.guards.fill_(POISON)
        if inside is not None:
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
        self._output = by_role(self._guarded)[2]
        self._words = [words_of(tensor) for tensor in self._inputs.values()]

    def views(self) -> list[torch.Tensor]:
        """x, w, y and the extras."""
        return list(map(Guarded.view, self._guarded, self._specs))

    def fill(self, inputs: Inputs, poison: int) -> None:
        """Load the inputs, and poison the result and the guards."""
        for buffer in self._guarded:
            buffer.poison(poison if buffer is self._output else None)
        for tensor, values in zip(self._inputs.values(), inputs.tensors, strict=True):
            tensor.copy_(values)

    def wipe(self, workspace: Guarded, warm: bool) -> None:
        """Poison what a launch writes. If `warm`, also read what it reads, the smallest last."""
        work = [(t, False) for t in (self._output.bytes, workspace.bytes) if len(t)]
        work += [(words, True) for words in self._words if warm]
        for tensor, is_read in sorted(work, key=lambda item: -item[0].nbytes):
            if is_read:
                tensor.amax()
            else:
                tensor.fill_(POISON)

    def damage(self, inputs: Inputs, workspace: Guarded) -> torch.Tensor:
        """On the device, a flag for each thing that a launch must not write. See `explain`."""
        least = torch.cat([buffer.guards for buffer in (*self._guarded, workspace)]).amin(1)
        pairs = zip(self._words, inputs.words, strict=True)
        changed = torch.stack([(now != before).any() for now, before in pairs])
        return torch.cat([least != POISON, changed])

    def explain(self, flags: Sequence[object]) -> str | None:
        """The first of `damage`'s flags that is set, in words."""
        if not any(flags):
            return None
        names = [f"the {'output' if n == self._result_name else 'input'} {n}" for n in self._names]
        deeds = [
            f"it wrote {side} {name}"
            for name in (*names, "the workspace")
            for side in ("before the start of", "past the end of")
        ]
        deeds += [f"it modified the input {name}" for name in self._inputs]
        return next(deed for deed, flag in zip(deeds, flags, strict=True) if flag)
