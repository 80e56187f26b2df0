"""The order in which fitted WAVELET walks a problem's pixels and taps.

A data gradient of stride 1 is the forward convolution of y with the filter reversed.

With a halo, one of the axes that have several taps runs fastest. Its positions form a line, and
a tile's rows are a run of lines laid end to end, padding included. The next tap along the axis is
then the same rows of shared memory, one further down, so `halo` taps share one load. At a stride
above 1, a row holds that many neighbouring positions, and a shift moves on by as many taps.
"""

from dataclasses import dataclass
from functools import cached_property, lru_cache
from math import prod

from ckprof.instances.kernels.hopper.spans import Span, spans_of, suits_im2col
from ckprof.instances.planning.packing import Packing
from ckprof.instances.planning.tiling import cdiv
from ckprof.ops import Problem
from ckprof.ops.layouts import TensorSpec


def _halo_axis(problem: Problem) -> int:
    return next((axis for axis, taps in enumerate(problem.filter) if taps > 1), 0)


def why_not_halo(problem: Problem, halo: int) -> str | None:
    axis = _halo_axis(problem)
    shifts = cdiv(problem.filter[axis], problem.stride[axis])
    if halo > 1 and (shifts != halo or problem.dilation[axis] > 1):
        return f"a halo of {halo} needs a filter that spans {halo} strides, with no dilation"
    return None


@dataclass(frozen=True)
class Walk:
    """With `im2col`, TMA gathers, and a step holds one tap."""

    packing: Packing
    tile: tuple[int, int, int]
    halo: int
    im2col: bool = False

    @property
    def backward(self) -> bool:
        return self.packing.inner.direction == "bwd_data"

    @property
    def source(self) -> TensorSpec:
        return self.packing.gathered

    @property
    def result(self) -> TensorSpec:
        return self.packing.seen[0 if self.backward else 2].result

    @cached_property
    def _plain_spans(self) -> list[Span]:
        """Outermost first."""
        p = self.packing.inner
        pads = p.left_pad
        if self.backward:
            pads = tuple(size - 1 - pad for size, pad in zip(p.window, pads, strict=True))
        return spans_of(p, self.source, self.result.shape[3:], pads)

    @cached_property
    def _axis(self) -> int:
        """Of the halo. A longer line wastes less on padding, but no step may span two runs of w."""
        spans, first = self._plain_spans, _halo_axis(self.packing.inner)
        later = (
            axis
            for axis, span in enumerate(spans)
            if axis > first
            and self.halo > 1
            and (span.filter, span.stride, span.dilation) == (self.halo, 1, 1)
            and prod(s.filter for s in spans[axis + 1 :]) * self.tap_channels % self.tile[2] == 0
        )
        if self.result.strides[-1] == 1:
            # Channels-first, only the innermost axis stores neighbours.
            return max((first, *later))
        return max((first, *later), key=lambda axis: (spans[axis].output, axis))

    @property
    def line(self) -> Span:
        """The halo's axis."""
        return self._plain_spans[self._axis]

    @property
    def inside(self) -> list[Span]:
        """The axes within the halo's."""
        return self._plain_spans[self._axis + 1 :]

    @property
    def shared_rows(self) -> int:
        """Rows of padding that end one line and begin the next."""
        line = self.line
        after = line.output + self.halo - 1 - cdiv(line.input + line.pad, line.stride)
        return max(0, min(line.pad // line.stride, after, self.halo - 1))

    @cached_property
    def spans(self) -> list[Span]:
        """In the order of the rows, fastest first."""
        spans = list(self._plain_spans)
        if self.halo > 1:
            line = spans.pop(self._axis)
            rows = line.output + self.halo - 1 - self.shared_rows
            spans.append(line._replace(output=rows, filter=line.stride))
        return spans[::-1]

    @property
    def rows(self) -> int:
        return self.source.shape[0] * prod(span.output for span in self.spans) + self.shared_rows

    @property
    def tap_channels(self) -> int:
        """What a tap takes of the reduction. No box of a transposed w can span two taps."""
        depth = self.tile[2]
        if self.backward or self.im2col:
            return cdiv(self.source.shape[2], depth) * depth
        return self.packing.seen[1].C

    @property
    def reduction(self) -> int:
        return prod(span.filter for span in self.spans) * self.tap_channels

    @property
    def steps(self) -> int:
        return cdiv(self.reduction, self.tile[2])

    @property
    def run_steps(self) -> int:
        """The steps for each tap of the axes outside the halo's."""
        return self.steps // prod(span.filter for span in self._plain_spans[: self._axis])

    @property
    def column_tiles(self) -> int:
        return cdiv(self.result.shape[2], self.tile[1])

    @property
    def tiles(self) -> int:
        """The last `halo` - 1 rows of a tile only serve the rows before them."""
        row_tiles = cdiv(self.rows - self.halo + 1, self.tile[0] - self.halo + 1)
        return row_tiles * self.column_tiles * self.result.shape[1]

    @property
    def added_zeros(self) -> bool:
        """Whether x meets weights that w does not have: a strided halo's last shift may, too."""
        return self.packing.added_zeros or (
            self.halo > 1 and self.line.filter % self.line.stride > 0
        )

    @property
    def counts(self) -> int:
        return max(self.rows + self.tile[0], self.tiles * self.steps)


@lru_cache(maxsize=128)
def walk_of(packing: Packing, tile: tuple[int, int, int], halo: int, offer: bool) -> Walk:
    """Use TMA im2col, if on `offer`, unless rounding C up to its box would add a reduction step.

    A tap's last step may run past the channels only if no other group lies there.
    """
    plain, im2col = Walk(packing, tile, halo), Walk(packing, tile, halo, im2col=True)
    groups, channels = plain.source.shape[1:3]
    whole = channels % tile[2] == 0 or (groups == 1 and channels > tile[2])
    suits = offer and whole and im2col.steps == plain.steps
    return im2col if suits and suits_im2col(im2col.source, im2col.spans) else plain
