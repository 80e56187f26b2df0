"""x or y seen as a matrix of windows, and the runs of that matrix that are contiguous in memory.

A row is a window: an image, and a position on a grid. A column is a channel and a tap. Taps count
fastest where a tensor's pixels are innermost, and channels elsewhere, so that neighbouring columns
are neighbours in memory wherever they can be.
"""

from dataclasses import dataclass, replace
from math import gcd, prod
from typing import NamedTuple, Self

from ckprof.instances.planning.packing import VECTOR_BYTES
from ckprof.ops.layouts import TensorSpec


class Span(NamedTuple):
    """Along one axis, tap t of window i lies at `i * stride + t * dilation - pad`."""

    windows: int
    taps: int
    size: int
    stride: int = 1
    dilation: int = 1
    pad: int = 0

    @property
    def is_plain(self) -> bool:
        return (self.windows, self.taps, self.stride, self.pad) == (self.size, 1, 1, 0)

    @property
    def reach(self) -> int:
        """No position is further from the first, on the tensor or off it."""
        return self.windows * self.stride + self.taps * abs(self.dilation) + abs(self.pad)


@dataclass(frozen=True)
class View:
    """`spans` and their `pitches` run outermost first. Pitches are in elements.

    In a view of runs, each row stands for `row_run` rows, and each column for `column_run`.
    """

    images: int
    channels: int
    spans: tuple[Span, ...]
    image_pitch: int
    group_pitch: int
    channel_pitch: int
    pitches: tuple[int, ...]
    element_bytes: int
    taps_fastest: bool
    row_run: int = 1
    column_run: int = 1

    @property
    def rows(self) -> int:
        return self.images * prod(span.windows for span in self.spans)

    @property
    def taps(self) -> int:
        return prod(span.taps for span in self.spans)

    @property
    def columns(self) -> int:
        return self.channels * self.taps

    @property
    def is_plain(self) -> bool:
        """Whether the matrix is the tensor itself."""
        return all(span.is_plain for span in self.spans)

    @property
    def rows_are_near(self) -> bool:
        """Whether neighbouring rows lie closer in memory than a stretch of columns does."""
        inner = self.spans[-1]
        return inner.stride * self.pitches[-1] <= 4 or (self.taps_fastest and inner.taps == 1)

    @property
    def reach(self) -> int:
        """The largest row, column or position that a kernel computes, before tiles round it up."""
        *outer, inner = (span.reach for span in self.spans)
        return max(self.rows, self.columns, inner * self.pitches[-1], *outer)

    def in_runs(self) -> Self:
        """With the longest aligned runs that one access can move, along the rows or the columns."""
        most, inner = VECTOR_BYTES // self.element_bytes, self.spans[-1]
        if self.is_plain and len(self.spans) > 1:
            pixels = self.rows // self.images
            line = (Span(pixels, 1, pixels),)
            return replace(self, spans=line, pitches=self.pitches[-1:]).in_runs()
        if self.taps_fastest and inner.taps == inner.stride == 1:
            run = gcd(most, inner.windows, inner.size, inner.pad)
            runs = Span(inner.windows // run, 1, inner.size // run, pad=inner.pad // run)
            return replace(self._with_inner(runs, run), row_run=run)
        if self.taps_fastest:
            return self._along_taps(1, most) if inner.dilation == 1 else self
        run = gcd(most, self.channels)
        if inner.dilation == 1 and self.pitches[-1] == self.channels:
            # A filter row's pixels and their channels are one stretch of memory.
            joined = replace(self, channels=1)._along_taps(self.channels, most)
            if joined.column_run > run:
                return joined
        return replace(self, channels=self.channels // run, channel_pitch=run, column_run=run)

    def _along_taps(self, pixel: int, most: int) -> Self:
        """A position of the innermost axis is `pixel` neighbouring elements."""
        inner = self.spans[-1]
        sizes = [n * pixel for n in (inner.taps, inner.size, inner.stride, inner.pad)]
        run = gcd(most, *sizes)
        taps, size, stride, pad = (n // run for n in sizes)
        view = self._with_inner(Span(inner.windows, taps, size, stride, 1, pad), run)
        return replace(view, taps_fastest=True, column_run=run)

    def _with_inner(self, span: Span, pitch: int) -> Self:
        return replace(self, spans=(*self.spans[:-1], span), pitches=(*self.pitches[:-1], pitch))


def view_of(tensor: TensorSpec, spans: tuple[Span, ...]) -> View:
    (images, _, channels), pitches = tensor.shape[:3], tensor.strides[3:]
    image, group, channel = tensor.strides[:3]
    size = tensor.element.bytes
    return View(images, channels, spans, image, group, channel, pitches, size, pitches[-1] == 1)
