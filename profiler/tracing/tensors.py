"""How to put a tensor back as it is now: its values, and all else that it carries."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

Undo = Callable[[], object]

# These hand a tensor's memory to code that torch does not see.
EXPOSING = (Tensor.numpy, Tensor.__array__, Tensor.__dlpack__, Tensor.data_ptr)
_HOOKS = ("_backward_hooks", "_post_accumulate_grad_hooks")


def tensors_in(*values: object) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(values) if isinstance(leaf, Tensor)]


def storage_of(tensor: Tensor) -> int | None:
    """Equal for tensors that share memory."""
    return tensor.untyped_storage()._cdata if torch._C._has_storage(tensor) else None


def place_of(tensor: Tensor) -> tuple[object, ...]:
    """Equal for tensors that are the same view of the same memory."""
    if tensor.layout != torch.strided or tensor.is_nested:
        return (id(tensor),)
    return storage_of(tensor), tensor.storage_offset(), tensor.shape, tensor.stride(), tensor.dtype


def _is_leaf(tensor: Tensor) -> bool:
    """torch raises if asked this of a view made under `no_grad`, once its base has changed."""
    return not (tensor._base is not None and tensor._base.requires_grad) and tensor.is_leaf


def gradient_of(tensor: Tensor) -> Tensor | None:
    return tensor.grad if tensor.retains_grad or _is_leaf(tensor) else None


def undo_for_values(tensor: Tensor) -> Undo:
    """The copy is kept on the host, since a training step may fill the device."""
    if tensor.layout != torch.strided or tensor.is_nested:
        whole = tensor.detach().clone()
        return lambda: setattr(tensor, "data", whole)
    # An expanded tensor cannot be written to.
    view = tensor.data[tuple(slice(None if stride else 1) for stride in tensor.stride())]
    values = view.to("cpu", copy=True)

    def undo() -> None:
        # The memory may be a file that is mapped read-only.
        if not torch.equal(view.cpu(), values):
            with torch.inference_mode():
                view.copy_(values)

    return undo


def undo_for_state(tensor: Tensor) -> Undo:
    """Which memory it is, its gradient, its hooks, and what autograd knows of it."""
    data, place, gradient = tensor.data, place_of(tensor), gradient_of(tensor)
    is_leaf, requires_grad = _is_leaf(tensor), tensor.requires_grad
    version = None if tensor.is_inference() else tensor._version
    hooks = {name: dict(getattr(tensor, name) or {}) for name in _HOOKS}

    def undo() -> None:
        if is_leaf and not tensor._is_view() and not tensor.is_leaf:
            tensor.detach_()
        if place_of(tensor) != place:
            tensor.data = data
        if _is_leaf(tensor) and tensor.requires_grad != requires_grad:
            tensor.requires_grad_(requires_grad)
        if gradient_of(tensor) is not gradient:
            tensor.grad = gradient
        for name, before in hooks.items():
            if (now := getattr(tensor, name)) is not None and now != before:
                now.clear()
                now.update(before)
        # A backward pass that the caller has yet to run would refuse a tensor that was written to.
        if version is not None and tensor._version != version:
            torch._C._autograd._unsafe_set_version_counter((tensor,), (version,))

    return undo
