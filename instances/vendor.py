"""The baseline: torch's own convolution (cuDNN, MIOpen or oneDNN) at its best.

A fused operation is torch's own element-wise operations, before or after it.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from ckprof.instances.contract import Instance, Launch
from ckprof.instances.target import Target
from ckprof.ops import Problem
from ckprof.ops.elementwise import acts_on_operands, finished
from ckprof.ops.tensors import has_strides


class Vendor(Instance):
    """torch allocates its own output, so this launch returns y instead of writing it.

    Copying it into the caller's y would charge the library for work that its users never do.
    """

    name = "vendor"
    family = "vendor"

    def why_not(self, problem: Problem, target: Target) -> str | None:
        types = problem.signature.types
        if types.x.bytes == 1 or types.converts:
            return f"torch has no convolution in {problem.dtype}"
        return None

    def note(self, problem: Problem) -> str:
        """The extra work that torch needs for this problem, and is timed with."""
        needs = {
            "a padded copy of the input": problem.left_pad != problem.right_pad,
            "layout copies of x and y": _splits_groups(problem),
            "a layout copy of w": problem.layout == "NGCHW_GKYXC"
            and min(problem.C, problem.taps) > 1,
        }
        extra = " and ".join(work for work, needed in needs.items() if needed)
        return f"timed with {extra}" if extra else ""

    def prepare(
        self,
        problem: Problem,
        x: Tensor,
        w: Tensor,
        y: Tensor,
        *,
        extras: Sequence[Tensor] = (),
        workspace: Tensor | None = None,
    ) -> Launch:
        # torch has no channels-last path in 1D, so 1D runs as 2D of height 1.
        flat = problem.rank == 1
        ones, zeros = (1,) * flat, (0,) * flat
        pads = list(zip(problem.left_pad, problem.right_pad, strict=True))
        shared_pad = tuple(map(min, pads))
        extra_pad = [side - min(pair) for pair in reversed(pads) for side in pair]
        order = torch.contiguous_format
        if problem.signature.channels_last:
            order = torch.channels_last_3d if problem.rank == 3 else torch.channels_last
        spatial = (1,) * problem.rank
        after = [e.view(*e.shape, *spatial) if e.dim() == 2 else e for e in extras]

        def operand(tensor: Tensor, which: int) -> Tensor:
            if problem.fused and acts_on_operands(problem.fused):
                tensor = torch.add(extras[which], tensor, alpha=problem.fused.numbers["scale"])
            return _merged(tensor.unsqueeze(3) if flat else tensor, 1 - which, order)

        def launch() -> Tensor:
            inputs = operand(x, 0)
            if any(extra_pad):
                inputs = torch.nn.functional.pad(inputs, extra_pad)
            with torch.backends.cudnn.flags(
                enabled=True, benchmark=True, allow_tf32=problem.dtype == "tf32"
            ):
                result = torch.convolution(
                    inputs,
                    operand(w, 1),
                    bias=None,
                    stride=ones + problem.stride,
                    padding=zeros + shared_pad,
                    dilation=ones + problem.dilation,
                    transposed=False,
                    output_padding=zeros + (0,) * problem.rank,
                    groups=problem.G,
                )
            result = (result.squeeze(2) if flat else result).unflatten(1, (problem.G, problem.K))
            result = finished(problem.fused, result, after)
            return result if has_strides(result, problem.tensors[2]) else y.copy_(result)

        return launch


def _splits_groups(problem: Problem) -> bool:
    """GNHWC keeps a pixel's groups apart, which no layout of torch's does."""
    return problem.layout == "GNHWC" and problem.G > 1


def _merged(tensor: Tensor, axis: int, order: torch.memory_format) -> Tensor:
    """Merge the groups into the channels, copying only if the layout is not torch's."""
    if order == torch.contiguous_format:
        return tensor.flatten(axis, axis + 1).contiguous()
    if axis == 0:
        return tensor.movedim(2, -1).flatten(0, 1).contiguous().movedim(-1, 1)
    return tensor.movedim((1, 2), (-2, -1)).flatten(-2).contiguous().movedim(-1, 1)
