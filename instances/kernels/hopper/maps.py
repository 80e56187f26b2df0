"""The TMA descriptors of a convolution's tensors."""

from collections.abc import Sequence

from ckprof.instances.core.arguments import ROW_BYTES, Pointer, TensorMap
from ckprof.instances.kernels.hopper.spans import Span
from ckprof.ops.layouts import TensorSpec


def as_pixels(w: TensorSpec) -> TensorSpec:
    """Dense filters as one channels-last image: a filter is a pixel, and (tap, C) its channels."""
    groups, filters = w.shape[:2]
    width = w.elements // (groups * filters)
    return TensorSpec(
        (1, groups, width, filters), (w.elements, filters * width, 1, width), w.element
    )


def tensor_map(
    tensor: Pointer,
    spec: TensorSpec,
    block: tuple[int, int],
    tf32: bool = False,
    spans: Sequence[Span] = (),
) -> TensorMap:
    """Pixels x channels for each group. With `spans`, innermost first, the im2col matrix."""
    images, groups, channels = spec.shape[:3]
    box = (block[0], min(block[1], ROW_BYTES // tensor.itemsize))
    if not spans:
        shape = (groups, spec.elements // (groups * channels), channels)
        return TensorMap(tensor, shape, (spec.strides[1], spec.strides[-1], 1), box, block, tf32)
    spans = spans[::-1]
    return TensorMap(
        tensor,
        (images, *(span.input for span in spans), groups * channels),
        (spec.strides[0], *(span.pitch for span in spans), 1),
        box,
        block,
        tf32,
        tuple((-span.pad, span.overhang, span.stride) for span in spans),
    )
