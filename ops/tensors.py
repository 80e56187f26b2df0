"""torch tensors for a `TensorSpec`."""

import itertools
import math
from collections.abc import Iterator
from typing import Any

import torch

from ckprof.ops.dtypes import Element
from ckprof.ops.layouts import TensorSpec

# AMD's gfx94x has its own 8-bit floats. Everything else has the Open Compute Project's.
_FNUZ = {"fp8": torch.float8_e4m3fnuz, "bf8": torch.float8_e5m2fnuz}
# Work on a large tensor goes a box of at most this many elements at a time.
BOX_ELEMENTS = 2**25

Box = tuple[slice, ...]


def dtype_on(element: Element, arch: str) -> torch.dtype:
    if arch.startswith("gfx94") and element.name in _FNUZ:
        return _FNUZ[element.name]
    return getattr(torch, element.torch_name)


def torch_dtype(element: Element, device: torch.device | str) -> torch.dtype:
    if not torch.version.hip or torch.device(device).type != "cuda":
        return dtype_on(element, "")
    card: Any = torch.cuda.get_device_properties(device)
    return dtype_on(element, card.gcnArchName)


def allocate(spec: TensorSpec, device: torch.device | str) -> torch.Tensor:
    """An uninitialised tensor with the logical shape and the layout's strides."""
    dtype = torch_dtype(spec.element, device)
    return torch.empty_strided(spec.shape, spec.strides, dtype=dtype, device=device)


def saturated(values: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """The 8-bit types saturate. torch's casts to them would wrap round or give NaN."""
    if dtype.itemsize > 1:
        return values
    limits = torch.finfo(dtype) if dtype.is_floating_point else torch.iinfo(dtype)
    return values.clamp(limits.min, limits.max)


def narrowed(values: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Saturated, and rounded to the nearest value of `dtype`, ties to even."""
    values = saturated(values, dtype)
    return (values if dtype.is_floating_point else values.round()).to(dtype)


def bits_of(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.view({1: torch.int8, 2: torch.int16, 4: torch.int32}[tensor.itemsize])


def words_of(tensor: torch.Tensor) -> torch.Tensor:
    """A dense tensor's memory, as the widest integers that its size allows."""
    widths = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
    return memory_order(tensor).view(widths[math.gcd(tensor.nbytes, 8)])


def boxes(spec: TensorSpec) -> Iterator[Box]:
    """Cut a tensor into runs of its memory."""
    extents = list(spec.shape)
    for axis in sorted(range(len(extents)), key=lambda axis: -spec.strides[axis]):
        inner = math.prod(extents) // extents[axis]
        extents[axis] = max(1, min(extents[axis], BOX_ELEMENTS // inner))
    cuts = (
        [slice(start, start + extent) for start in range(0, size, extent)]
        for size, extent in zip(spec.shape, extents, strict=True)
    )
    return itertools.product(*cuts)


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
