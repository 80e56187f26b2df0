"""One grouped convolution: a signature and sizes."""

import operator
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from math import gcd, prod
from typing import Any

from ckprof.ops.dtypes import FP32
from ckprof.ops.errors import InputError
from ckprof.ops.fused import Fused
from ckprof.ops.layouts import LAYOUTS, LOGICAL_AXES, TensorSpec, dense_strides
from ckprof.ops.signature import Signature

Sizes = tuple[int, ...]
SPATIAL_FIELDS = ("filter", "input", "stride", "dilation", "left_pad", "right_pad")


def join_sizes(sizes: Iterable[int]) -> str:
    return "x".join(map(str, sizes))


@dataclass(frozen=True, init=False)
class Problem:
    """K and C are per group, and spatial sizes run outermost first.

    A single number applies to every dimension of `input`, and `right_pad` defaults to `left_pad`.
    Equal convolutions compare equal, whatever their `name`, `count` or unused right padding.
    """

    G: int
    N: int
    K: int
    C: int
    filter: Sizes
    input: Sizes
    stride: Sizes
    dilation: Sizes
    left_pad: Sizes
    right_pad: Sizes
    direction: str
    dtype: str
    layout: str
    fused: Fused | None
    name: str = field(compare=False)
    count: int = field(compare=False)

    def __init__(
        self,
        *,
        G: int = 1,
        N: int,
        K: int,
        C: int,
        filter: int | Sequence[int],
        input: int | Sequence[int],
        stride: int | Sequence[int] = 1,
        dilation: int | Sequence[int] = 1,
        left_pad: int | Sequence[int] = 0,
        right_pad: int | Sequence[int] | None = None,
        direction: str = "fwd",
        dtype: str = "bf16",
        layout: str = "NHWGC",
        fused: Fused | str | None = None,
        name: str = "",
        count: int = 1,
    ) -> None:
        rank = len(input) if isinstance(input, Sequence) else 1
        fusion = Fused.parse(fused) if fused and isinstance(fused, str) else fused or None
        signature = Signature(direction, rank, dtype, layout)
        counts = {"G": G, "N": N, "K": K, "C": C, "count": count}
        extents = {"filter": filter, "input": input, "stride": stride, "dilation": dilation}
        vars(self).update(
            {key: _whole(key, value, 1) for key, value in counts.items()},
            **{key: _spatial(key, value, rank, 1) for key, value in extents.items()},
            left_pad=_spatial("left_pad", left_pad, rank, 0),
            direction=signature.direction,
            dtype=signature.dtype,
            layout=signature.layout,
            fused=fusion,
            name=name,
        )
        given = self.left_pad if right_pad is None else _spatial("right_pad", right_pad, rank, None)
        vars(self)["right_pad"] = tuple(map(self._canonical_right_pad, range(rank), given))

    def _output_size(self, axis: int, right_pad: int) -> int:
        slack = self.input[axis] + self.left_pad[axis] + right_pad - self.window[axis]
        return slack // self.stride[axis] + 1

    def _canonical_right_pad(self, axis: int, pad: int) -> int:
        """Pads that give the same output are the same convolution: keep one of them."""
        size = self._output_size(axis, pad)
        if pad < 0 and size != self._output_size(axis, 0):
            raise InputError(f"right_pad {pad} crops the output, which is not supported")
        padded = self.input[axis] + self.left_pad[axis] + pad
        if size < 1:
            dilated = " with its dilation" if self.dilation[axis] > 1 else ""
            raise InputError(
                f"the filter is larger than the padded input: it spans {self.window[axis]}"
                f"{dilated} against {padded} in spatial dimension {axis + 1}"
            )
        if size == self._output_size(axis, self.left_pad[axis]):
            return self.left_pad[axis]
        return max(0, pad - (padded - self.window[axis]) % self.stride[axis])

    @property
    def rank(self) -> int:
        return len(self.input)

    @cached_property
    def signature(self) -> Signature:
        fused = self.fused.name if self.fused else None
        return Signature(self.direction, self.rank, self.dtype, self.layout, fused)

    @property
    def window(self) -> Sizes:
        """The extent of input that the dilated filter spans."""
        return tuple((f - 1) * d + 1 for f, d in zip(self.filter, self.dilation, strict=True))

    @cached_property
    def output(self) -> Sizes:
        return tuple(map(self._output_size, range(self.rank), self.right_pad))

    @property
    def taps(self) -> int:
        return prod(self.filter)

    @property
    def pixels(self) -> int:
        """Output positions over the whole batch."""
        return self.N * prod(self.output)

    @cached_property
    def tensors(self) -> tuple[TensorSpec, TensorSpec, TensorSpec]:
        """x as (N, G, C, *input), w as (G, K, C, *filter) and y as (N, G, K, *output)."""
        types = self.signature.types
        shapes = (
            (self.N, self.G, self.C, *self.input),
            (self.G, self.K, self.C, *self.filter),
            (self.N, self.G, self.K, *self.output),
        )
        strides = map(dense_strides, shapes, LOGICAL_AXES, LAYOUTS[self.layout])
        x, w, y = map(TensorSpec, shapes, strides, (types.x, types.w, types.y))
        return x, w, y

    @property
    def result(self) -> TensorSpec:
        """The one of `tensors` that this direction computes."""
        return self.signature.by_role(self.tensors)[2]

    @property
    def taps_innermost(self) -> bool:
        """Whether w's channels lie apart in memory."""
        return self.layout == "NGCHW_GKCYX" and self.taps > 1

    @property
    def phase_filter(self) -> Sizes:
        """The most taps, along each axis, that reach one input position."""
        axes = zip(self.filter, self.stride, self.dilation, strict=True)
        return tuple(-(-f // (s // gcd(s, d))) for f, s, d in axes)

    @property
    def terms(self) -> int:
        """The most products in one sum."""
        if self.direction == "fwd":
            return self.C * self.taps
        return self.K * prod(self.phase_filter) if self.direction == "bwd_data" else self.pixels

    @cached_property
    def extras(self) -> tuple[TensorSpec, ...]:
        """The fused operation's tensors. Those that meet an 8-bit output are fp32."""
        x, w, y = self.tensors
        element = y.element if y.element.bytes > 1 else FP32
        wide = self.fused and ("stats", "fp32") in self.fused.values
        channel = TensorSpec((self.G, self.K), (self.K, 1), FP32 if wide else element)
        specs = {"x": x, "w": w, "full": replace(y, element=element), "channel": channel}
        return tuple(specs[extent] for extent in self.fused.extras.values()) if self.fused else ()

    @property
    def flops(self) -> int:
        """ckProfiler's count, in which taps that fall on padding are work too."""
        return 2 * self.G * self.pixels * self.K * self.C * self.taps

    @property
    def bytes(self) -> int:
        """ckProfiler's count: each tensor once."""
        return sum(tensor.bytes for tensor in self.tensors)

    @property
    def necessary_bytes(self) -> int:
        """`bytes`, less the input positions that a stride steps over and that nothing must zero."""
        if self.direction == "bwd_data":
            return self.bytes
        x, w, y = self.tensors
        touched = prod(map(self._touched_positions, range(self.rank)))
        return x.bytes // prod(self.input) * touched + w.bytes + y.bytes

    def _touched_positions(self, axis: int) -> int:
        """Each tap reads a run of one stride phase, so count the union of runs per phase."""
        stride, total = self.stride[axis], 0
        covered: dict[int, int] = {}
        for tap in range(self.filter[axis]):
            first, phase = divmod(tap * self.dilation[axis] - self.left_pad[axis], stride)
            stop = min(first + self.output[axis], -((phase - self.input[axis]) // stride))
            total += max(0, stop - max(first, covered.get(phase, 0)))
            covered[phase] = max(stop, 0)
        return total

    @property
    def shape_text(self) -> str:
        """The sizes as `--shape` takes them, without those at their default."""
        words = [f"G={self.G}"] if self.G > 1 else []
        words += [f"N={self.N}", f"C={self.C}", f"K={self.K}"]
        words += [f"input={join_sizes(self.input)}", f"filter={join_sizes(self.filter)}"]
        optional = [("stride", self.stride, 1), ("dilation", self.dilation, 1)]
        if self.left_pad == self.right_pad:
            optional += [("pad", self.left_pad, 0)]
        else:
            optional += [("left_pad", self.left_pad, -1), ("right_pad", self.right_pad, -1)]
        for key, sizes, default in optional:
            if set(sizes) != {default}:
                words.append(f"{key}={sizes[0] if len(set(sizes)) == 1 else join_sizes(sizes)}")
        return " ".join(words)


def _whole(key: str, value: Any, least: int | None) -> int:
    try:
        number = operator.index(value)
    except TypeError:
        raise InputError(f"{key} must be a whole number, not {value!r}") from None
    if least is not None and number < least:
        raise InputError(f"{key} must be {'positive' if least else '0 or more'}, not {number}")
    return number


def _spatial(key: str, value: int | Sequence[int], rank: int, least: int | None) -> Sizes:
    sizes = tuple(value) if isinstance(value, Sequence) else (value,)
    if len(sizes) not in (1, rank):
        raise InputError(f"{key} has {len(sizes)} dimensions, but input has {rank}")
    return tuple(_whole(key, size, least) for size in sizes) * (rank // len(sizes))
