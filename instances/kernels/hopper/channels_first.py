"""Loading a channels-first x or y where it lies: a row of the stage is a channel's pixels."""

from math import prod
from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ckprof.instances.device.im2col import (
    Axis,
    Divisor,
    Geometry,
    divide,
    divisor,
    off_padding,
    taps,
    windows,
)
from ckprof.instances.kernels.hopper.copies import gather, gather_layout, load_matrix
from ckprof.instances.kernels.hopper.ring import Ring
from ckprof.instances.kernels.hopper.tuning import Tuning
from ckprof.ops.layouts import TensorSpec


class Images(NamedTuple):
    """A group has `channels`. A row of the `geometry` is one copy's run of pixels."""

    geometry: Geometry
    channels: int
    channel_pitch: int


class ImageSteps(NamedTuple):
    """No box of TMA spans two images, so each image of `pixels` takes whole `steps`."""

    steps: Divisor
    pixels: int


def images_of(spec: TensorSpec, run: int, geometry: Geometry | None = None) -> Images:
    """Without a `geometry`, all the pixels in their order, in runs of that many."""
    images, _, channels, *sizes = spec.shape
    if geometry is None:
        runs = prod(sizes) // run
        line = Axis(divisor(runs), divisor(1), runs, *map(gl.constexpr, (1, 1, 0, run)))
        geometry = Geometry((line,), images * runs, *spec.strides[:2])
    return Images(geometry, channels, spec.strides[2])


@gluon.jit
def gather_images(
    source: gl.tensor,
    at: gl.tuple,
    images: Images,
    ring: Ring,
    stage: gl.tensor,
    operand: gl.constexpr,
    tuning: Tuning,
) -> None:
    """From `at` on: a group, a channel, a pixel and a tap. Past the ends lie zeros."""
    group, channel, pixel, tap = at
    geometry = images.geometry
    run: gl.constexpr = tuning.vector * tuning.loader.copy_bytes // 16
    copies: gl.constexpr = tuning.stage[operand].width // run
    layout: gl.constexpr = gather_layout(min(copies, 32))
    runs = pixel // run + gl.arange(0, copies, gl.SliceLayout(0, layout))[None, :]
    window, corner = windows(runs, geometry)
    offset, positions = taps(gl.to_tensor(tap), geometry)
    inside = off_padding(runs < geometry.rows, corner, positions, geometry)
    first = window + (offset + group * geometry.group_pitch + channel * images.channel_pitch)
    row = gl.arange(0, tuning.stage[operand].rows, gl.SliceLayout(1, layout))[:, None]
    # A thread's rows are constants apart, which keeps their offsets out of its registers.
    own = row % (4 * layout.threads_per_warp[0])
    left = gl.where(inside, images.channels - channel, 0) - own
    pointers = source + (first + own * images.channel_pitch)
    pointers += (row - own).to(gl.int64) * images.channel_pitch
    gather(pointers, (left <= row - own).to(gl.int32), ring, stage, operand, tuning)


@gluon.jit
def load_images(
    source: gl.tensor,
    at: gl.tuple,
    images: Images,
    per_image: ImageSteps,
    ring: Ring,
    stage: gl.tensor,
    operand: gl.constexpr,
    tuning: Tuning,
) -> None:
    """One step of the weight gradient, by TMA. `at` is a group, a channel and the step."""
    group, channel, step = at
    image, step = divide(step, per_image.steps)
    box = (image, group * images.channels + channel, step * tuning.depth)
    load_matrix(source, box, ring, stage, operand, 0, tuning)
