"""torch tensors for a `TensorSpec`."""

import torch

from ckprof.ops.layouts import TensorSpec


def torch_dtype(spec: TensorSpec) -> torch.dtype:
    return getattr(torch, spec.element.torch_name)


def allocate(spec: TensorSpec, device: torch.device | str) -> torch.Tensor:
    """An uninitialised tensor with the logical shape and the layout's strides."""
    return torch.empty_strided(spec.shape, spec.strides, dtype=torch_dtype(spec), device=device)


def logical_view(flat: torch.Tensor, spec: TensorSpec) -> torch.Tensor:
    """Index by the logical axes what `flat` holds in memory order."""
    return flat.as_strided(spec.shape, spec.strides)


def memory_order(tensor: torch.Tensor) -> torch.Tensor:
    """A one-dimensional view of a dense tensor."""
    return tensor.as_strided((tensor.numel(),), (1,))


def has_strides(tensor: torch.Tensor, spec: TensorSpec) -> bool:
    """The stride of an axis of size 1 is never used, so it may be anything."""
    axes = zip(spec.shape, spec.strides, tensor.stride(), strict=True)
    return all(size == 1 or wanted == actual for size, wanted, actual in axes)
