"""From torch's tensors, whose channels include the groups, to those that instances take."""

from torch import Tensor

from ckprof.ops import InputError, Problem
from ckprof.ops.layouts import TensorSpec

# Where each of x, w and y has its groups.
_GROUP_AXES = (1, 0, 1)


def grouped_views(
    problem: Problem, x: Tensor, w: Tensor, y: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """(N, G*C, ...), (G*K, C, ...) and (N, G*K, ...) as (N, G, C, ...), and so on.

    Nothing is copied, and autograd does not follow the views. A grouped tensor keeps its shape.
    """
    x, w, y = map(_grouped, "xwy", (x, w, y), problem.tensors, _GROUP_AXES)
    return x, w, y


def grouped_extra(name: str, tensor: Tensor, spec: TensorSpec, extent: str) -> Tensor:
    """A fused operation's tensor, such as a bias of G*K values."""
    return _grouped(name, tensor, spec, 0 if extent in ("w", "channel") else 1)


def _grouped(name: str, tensor: Tensor, spec: TensorSpec, axis: int) -> Tensor:
    if not isinstance(tensor, Tensor):
        raise InputError(f"{name} must be a torch tensor, not {type(tensor).__name__}")
    shape = spec.shape
    merged = (*shape[:axis], shape[axis] * shape[axis + 1], *shape[axis + 2 :])
    if tensor.shape not in (shape, merged):
        raise InputError(
            f"{name} must have shape {merged}, or {shape} with the groups apart,"
            f" not {tuple(tensor.shape)}"
        )
    return tensor.detach().view(shape)
