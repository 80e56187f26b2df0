"""The TMA descriptors of a convolution's tensors."""

from collections.abc import Sequence
from typing import NamedTuple

from ckprof.instances.core.arguments import ROW_BYTES, Pointer, TensorMap
from ckprof.instances.kernels.hopper.spans import Span
from ckprof.instances.planning.packing import Packing
from ckprof.ops.layouts import TensorSpec


def as_pixels(w: TensorSpec) -> TensorSpec:
    """Dense filters as one channels-last image: a filter is a pixel, and (tap, C) its channels."""
    groups, filters = w.shape[:2]
    width = w.elements // (groups * filters)
    return TensorSpec(
        (1, groups, width, filters), (w.elements, filters * width, 1, width), w.element
    )


def as_lines(spec: TensorSpec) -> TensorSpec:
    """Channels-first x or y, transposed: an image is a group, and a channel one of its pixels."""
    images, groups, channels = spec.shape[:3]
    shape = (1, images, spec.strides[2], groups * channels)
    return TensorSpec(shape, (spec.elements, spec.strides[0], 1, spec.strides[2]), spec.element)


class Filters(NamedTuple):
    """w as the kernel finds it. Taps are `tap_pitch` apart along the descriptor's `tap_axis`."""

    spec: TensorSpec
    tap_axis: int
    tap_pitch: int


def filters_of(packing: Packing) -> Filters:
    w = packing.stored(1).tensors[1]
    if not packing.transposes_w:
        return Filters(as_pixels(w), 2, w.shape[2])
    # The copy keeps w's own order of C and the taps, outside the groups and K.
    (G, C, K), taps = w.shape[:3], packing.inner.taps
    innermost = packing.inner.taps_innermost
    groups, rows = (taps * G, C) if innermost else (G, taps * C)
    spec = TensorSpec((1, groups, K, rows), (w.elements, K, 1, groups * K), w.element)
    return Filters(spec, 0, G) if innermost else Filters(spec, 1, C)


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
