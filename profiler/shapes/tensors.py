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
