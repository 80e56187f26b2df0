"""What a framework's tensors and arguments say about a problem."""

from collections.abc import Mapping, Sequence
from typing import Any

from ckprof.ops import InputError


def transposed_sizes(
    layer: Mapping[str, Any], pads: Sequence[int], output_pads: Sequence[int]
) -> dict[str, Any]:
    """A transposed convolution is the data gradient of the one that maps its output back."""
    if min(output_pads) < 0:
        raise InputError(f"each output padding must be 0 or more, not {min(output_pads)}")
    spatial = (layer[name] for name in ("input", "filter", "stride", "dilation"))
    outputs = [
        (input - 1) * stride - 2 * pad + dilation * (filter - 1) + 1 + extra
        for input, filter, stride, dilation, pad, extra in zip(
            *spatial, pads, output_pads, strict=True
        )
    ]
    if min(outputs) < 1:
        raise InputError("the pads leave this transposed convolution no output")
    right_pads = [pad - extra for pad, extra in zip(pads, output_pads, strict=True)]
    swapped = {"C": layer["K"], "K": layer["C"], "input": outputs}
    return {**layer, **swapped, "left_pad": pads, "right_pad": right_pads}


def is_channels_last(sizes: Sequence[int], strides: Sequence[int]) -> bool:
    """By torch's rule, in which a 1D tensor, or one that could be either, is not."""
    if len(sizes) not in (4, 5) or not strides[1]:
        return False
    least = 0
    for axis in (1, *range(len(sizes) - 1, 1, -1), 0):
        if strides[axis] < least or (axis == 0 and least == strides[1]):
            return False
        least = strides[axis] * sizes[axis]
    return True
