"""x or y as a matrix of pixels by channels, in any layout, and storing a tile of it."""

from typing import NamedTuple

import triton
import triton.language as tl

from ckprof.instances.core.arguments import Multiple
from ckprof.instances.device.fusion import Fusion, Place, finish
from ckprof.instances.device.im2col import Divisor, divide, divisor
from ckprof.instances.device.lanes import ANY, DOWN, NEEDS_TRANSPOSING
from ckprof.ops.layouts import TensorSpec


class Pixels(NamedTuple):
    """Channels-first, an image is `runs` runs of `run` pixels. Channels-last, `run` is 1.

    `lanes` is the axis for a warp's lanes in a tile whose rows are pixels.
    """

    rows: int
    channels: int
    runs: Divisor
    image_pitch: int
    group_pitch: int
    channel_pitch: int
    pixel_pitch: int
    channels_last: bool
    run: int
    lanes: int


def pixels_of(spec: TensorSpec, channels_last: bool, vector: int, merged: bool = False) -> Pixels:
    """`vector` neighbours in memory move at once. If `merged`, they may be of several groups."""
    images, groups, channels = spec.shape[:3]
    rows = spec.elements // (groups * channels)
    image, group, channel, *_, pixel = spec.strides
    run, across = (1, vector) if channels_last else (vector, 1)
    return Pixels(
        Multiple(rows, run),
        Multiple(channels, 1 if merged else across),
        divisor(rows // images // run),
        Multiple(image, vector),
        Multiple(group, 1 if merged else vector),
        tl.constexpr(1) if channels_last else Multiple(channel, vector),
        Multiple(pixel, across),
        tl.constexpr(channels_last),
        tl.constexpr(run),
        ANY if channels_last or run > 1 else DOWN,
    )


@triton.jit
def row_offsets(rows: tl.tensor, pixels: Pixels) -> tl.tensor:
    """Rows past the end repeat the last ones, so a load needs no mask for them."""
    if pixels.channels_last:
        return tl.minimum(rows, pixels.rows - 1) * pixels.pixel_pitch
    else:
        # Dividing whole runs lets the compiler see that a run is contiguous.
        runs = tl.minimum(rows // pixels.run, pixels.rows // pixels.run - 1)
        image, run = divide(runs, pixels.runs)
        return image * pixels.image_pitch + run * pixels.run + rows % pixels.run


@triton.jit
def place_of(
    rows: tl.tensor, group: tl.tensor, columns: tl.tensor, is_column: tl.tensor, pixels: Pixels
) -> Place:
    across = group * pixels.group_pitch + columns * pixels.channel_pitch
    return Place(
        row_offsets(rows, pixels) + across,
        (rows < pixels.rows) & is_column,
        group * pixels.channels + columns,
        is_column,
    )


@triton.jit
def store(
    y: tl.tensor, sums: tl.tensor, place: Place, fusion: Fusion, lanes: tl.constexpr = ANY
) -> None:
    if lanes == NEEDS_TRANSPOSING:
        sums = sums.T
        place = Place(place.offsets.T, place.inside.T, place.channels.T, place.is_channel.T)
    tl.store(y + place.offsets, finish(sums, fusion, place, y.dtype.element_ty), mask=place.inside)
