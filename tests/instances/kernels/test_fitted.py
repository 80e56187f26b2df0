"""Fitted WAVELET runs only on Hopper, so here a model of its kernel follows its arguments."""

import itertools
from dataclasses import replace

import pytest
import torch
from hypothesis import HealthCheck, assume, given, seed, settings, strategies

from ckprof.instances import Fitted, build
from ckprof.instances.core.arguments import mapped
from ckprof.instances.device.repack import repack
from ckprof.ops import Problem
from ckprof.ops.case import Reference
from ckprof.ops.data import Inputs
from definition import operands
from targets import H100
from verifying import problems

pytest.importorskip("triton")

DENSE = Problem(N=2, C=64, K=64, input=(16, 16), filter=3, left_pad=1)


def mixed_radix(number, sizes):
    digits = []
    for size in sizes:
        number, digit = number // size, number % size
        digits.append(digit)
    return digits, number


def read(tensor, offsets, inside):
    return tensor[offsets * inside].float().where(inside, 0)


def gathered(geometry, rows, taps, channels):
    """The im2col matrix, with zeros on padding."""
    places, image = mixed_radix(rows, [axis.output.value for axis in geometry.axes])
    positions, _ = mixed_radix(taps, [axis.filter.value for axis in geometry.axes])
    offsets, inside = image * geometry.image_pitch + channels, True
    for axis, place, position in zip(geometry.axes, places, positions, strict=True):
        at = place * axis.stride - axis.pad + position * axis.dilation
        offsets, inside = offsets + at * axis.pitch, inside & (at >= 0) & (at < axis.input)
    return offsets, inside


def im2col(x, spec, geometry, row, taps, channels):
    """TMA's boxes walk the descriptor's corners, through the images and past them."""
    places, image = mixed_radix(row, [axis.output.value for axis in geometry.axes])
    positions, _ = mixed_radix(taps, [axis.filter.value for axis in geometry.axes])
    carry, offsets, inside = torch.arange(spec.box[0])[:, None], channels, channels < spec.shape[-1]
    axes = zip(spec.shape[-2:0:-1], spec.strides[-2:0:-1], spec.corners[::-1], strict=True)
    for (size, pitch, corners), axis, place, position in zip(
        axes, geometry.axes, places, positions, strict=True
    ):
        first, last, stride = corners
        assert (first, stride) == (-axis.pad, axis.stride)
        (place,), carry = mixed_radix(place + carry, [len(range(first, size + last, stride))])
        at = first + place * stride + position * axis.dilation
        offsets, inside = offsets + at * pitch, inside & (at >= 0) & (at < size)
    inside = inside & (image + carry < spec.shape[0])
    return read(x, offsets + (image + carry) * spec.strides[0], inside)


def box(w, spec, group, rows, columns):
    """What a tiled TMA load reads."""
    inside = (rows < spec.shape[1]) & (columns >= 0) & (columns < spec.shape[2])
    offsets = group * spec.strides[0] + rows * spec.strides[1] + columns
    return read(w, offsets, inside)


def model(memory, source, plain, result, _, reduction, schedule, output, __, tuning):
    tuning = mapped(lambda field: field.value, tuning)
    geometry, halo, lines = reduction.geometry, reduction.halo, output.lines
    by_tma = tuning.loader.kind == "im2col"
    x, w, y = map(memory, (source.base if by_tma else source, plain.base, result))
    down, columns = torch.arange(tuning.rows)[:, None], torch.arange(tuning.columns)[None, :]
    flat = torch.arange(schedule.steps.value * tuning.depth)
    (channel,), tap = mixed_radix(flat, [8 * reduction.per_tap.value])
    real = (channel < reduction.channels) & (flat < 8 * reduction.vectors)
    passed = flat // tuning.depth // halo.run_steps.value * (tuning.halo - 1)
    own_tap = tap
    if tuning.halo > 1:
        (inner,), position = mixed_radix(tap, [halo.other_taps.value])
        own_tap = inner * geometry.axes[0].stride + position
    for tile in range(schedule.tiles):
        counts = [schedule.column_tiles.value, schedule.groups.value]
        (column, group), row = mixed_radix(tile, counts)
        row, column = row * (tuning.rows - tuning.halo + 1), column * tuning.columns + columns
        if by_tma:
            stage = im2col(x, source, geometry, row, own_tap, group * reduction.channels + channel)
        else:
            rows = (row + down).clamp(max=geometry.rows - 1)
            offsets, inside = gathered(geometry, rows, own_tap, channel)
            inside = inside & real
            stage = read(x, offsets + group * geometry.group_pitch, inside)
        stage = torch.cat([stage, torch.full((tuning.halo, len(flat)), torch.nan)])
        sums = 0
        for shift in range(tuning.halo):
            first = ((passed + shift) * halo.pitch + tap * reduction.tap_pitch)[:, None]
            if tuning.direction == "bwd_data":
                across = reduction.first_tap + first + column
                filters = box(w, plain, group, channel[:, None], across)
            else:
                filters = box(w, plain, group, column, first + channel[:, None])
            sums = sums + stage[shift : shift + tuning.rows] @ filters
        pixel, whole = row + down, True
        if tuning.halo > 1:
            (position, inner), outer = mixed_radix(pixel, [lines.rows.value, lines.inner.value])
            pixel = (outer * lines.outputs + position) * lines.inner.value + inner
            whole = (position < lines.outputs) & (down <= tuning.rows - tuning.halo)
        pixels = output.pixels
        kept = whole & (pixel < pixels.rows) & (column < pixels.channels)
        places = (pixel * pixels.pixel_pitch + group * pixels.group_pitch + column)[kept]
        assert y[places].isnan().all(), "two tiles write one element"
        y[places] = sums[kept].to(y.dtype)


def model_repack(memory, copies, _):
    for copy in copies:
        rows, columns = torch.arange(copy.geometry.rows)[:, None], torch.arange(copy.width)
        own = columns - rows // copy.group_rows.value % copy.merged.value * copy.filled
        (channel,), tap = mixed_radix(own, [copy.channels.value])
        offsets, inside = gathered(copy.geometry, rows, tap, channel)
        inside = inside & (own >= 0) & (own < copy.filled)
        for group in range(copy.groups.value):
            values = read(memory(copy.source), offsets + group * copy.pixels.group_pitch, inside)
            places = (rows * copy.groups.value + group) * copy.width + columns
            memory(copy.target)[places] = values.half()


@seed(0)
@settings(max_examples=300, deadline=None, database=None, suppress_health_check=list(HealthCheck))
@given(
    problems(["fp16"], (1, 3, 4, 8, 10, 12, 64, 72), largest=16, directions=["fwd", "bwd_data"]),
    strategies.sampled_from(["NHWGC", "GNHWC"]),
    strategies.booleans(),
    strategies.booleans(),
)
def test_the_arguments_describe_the_convolution(problem, layout, with_halo, narrow):
    problem = replace(problem, layout=layout)
    if problem.direction == "bwd_data":
        problem = replace(problem, stride=1)
    halos = range(5, 0, -1) if with_halo else [1]
    widths = [4, 16] if narrow and problem.direction == "fwd" else [16]
    base = Fitted((48, 64, 64), warps=4, stages=2, swap=True)
    options = (replace(base, halo=halo, copy_bytes=width) for halo in halos for width in widths)
    algorithm = next((option for option in options if not option.why_not(problem, H100)), None)
    assume(algorithm)
    assert_computes(algorithm, problem)


@pytest.mark.parametrize("direction", ["fwd", "bwd_data"])
@pytest.mark.parametrize(
    ("change", "halo", "line"),
    [
        ({"input": (9, 5)}, 3, 9),
        ({"input": (5, 9), "G": 2}, 3, 9),
        ({"input": (5, 9), "C": 120, "K": 120}, 3, 9),
        ({"input": (9, 11), "filter": (3, 2)}, 3, 9),
        ({"input": (19, 21), "dilation": 2, "left_pad": (0, 3), "right_pad": 1}, 1, None),
        ({"input": (4, 9, 6)}, 3, 9),
    ],
)
def test_tma_gathers_and_the_halo_takes_the_longest_line(direction, change, halo, line):
    sizes = {"N": 2, "C": 64, "K": 64, "filter": 3, "left_pad": 1} | change
    problem = Problem(**sizes, direction=direction, dtype="fp16")
    algorithm = Fitted((40, 64, 64), warps=4, stages=2, swap=True, halo=halo)
    walk = algorithm.walk(problem)
    assert walk.im2col and line in (None, walk.line.output)
    assert_computes(algorithm, problem)


@pytest.mark.parametrize(
    ("change", "suits"),
    [
        ({"stride": 8}, True),
        ({"stride": 9}, False),
        ({"input": (900, 9), "filter": (2, 1), "dilation": (128, 1), "left_pad": 0}, True),
        ({"input": (900, 9), "filter": (2, 1), "dilation": (129, 1), "left_pad": 0}, False),
        ({"input": (900, 9), "filter": (3, 1), "dilation": (128, 1), "left_pad": (128, 0)}, False),
        ({"input": (9, 9, 99), "filter": (1, 1, 2), "dilation": 17, "left_pad": 0}, False),
        ({"dilation": 12, "left_pad": 12}, False),
        ({"C": 48}, False),
        ({"C": 80}, False),
        ({"C": 120, "G": 2}, False),
        ({"G": 2, "layout": "GNHWC"}, False),
    ],
)
def test_cp_async_gathers_what_tma_cannot_or_is_slow_at(change, suits):
    sizes = {"N": 2, "C": 64, "K": 64, "input": (20, 20), "filter": 3, "left_pad": 1} | change
    assert Fitted((128, 64, 64)).walk(Problem(**sizes)).im2col == suits


def assert_computes(algorithm, problem):
    tensors = operands(problem)
    a, b, result = problem.signature.by_role(tensors)
    workspace = torch.empty(algorithm.workspace_bytes(problem, H100, 1), dtype=torch.uint8)
    flat = [*(tensor.as_strided((tensor.numel(),), (1,)) for tensor in tensors), workspace]

    def memory(pointer):
        return flat[pointer.tensor][pointer.offset :].view(pointer.dtype)

    calls = build(problem.signature, algorithm).calls(problem, H100)
    # Unless the kernel mends, a NaN must reach its own outputs and no others.
    if not isinstance(calls[-1].args[6].definition, tuple):
        a[tuple(size // 2 for size in a.shape)] = a[(-1,) * a.dim()] = torch.nan
    for call in calls:
        (model_repack if call.kernel is repack else model)(memory, *call.args)
    reached = Reference.computed(problem, Inputs(a.isnan().to(a.dtype), torch.ones_like(b))).sums
    sums = Reference.computed(problem, Inputs(a.nan_to_num(0), b)).sums
    wanted = sums.where(reached == 0, torch.nan)
    torch.testing.assert_close(result.float(), wanted, rtol=0, atol=0, equal_nan=True)


def test_lines_share_their_padding():
    walk = Fitted((256, 64, 64), stages=3, halo=3).walk(DENSE)
    assert (walk.rows, walk.steps) == (2 * 16 * 17 + 1, 3)


@pytest.mark.parametrize("channels", [64, 128, 192, 320, 512])
@pytest.mark.parametrize("filters", [64, 320])
def test_a_stage_that_is_not_refilled_still_holds_the_right_part_of_w(channels, filters):
    problem = Problem(N=64, G=2, C=channels, K=filters, input=(40, 40), filter=1)
    (call,) = build(problem.signature, Fitted((128, 64, 64), stages=7)).calls(problem, H100)
    (layout, reduction, schedule), kept = call.args[3:6], 0
    for program in range(call.programs):
        tiles, ring = range(program, schedule.tiles, call.programs), {}
        steps = itertools.product(tiles, range(schedule.steps.value))
        for number, (tile, step) in enumerate(steps):
            part = (tile % (schedule.column_tiles.value * schedule.groups.value), step)
            if number < reduction.fresh_steps:
                ring[number % layout.stages.value] = part
            kept += number >= reduction.fresh_steps
            assert ring[number % layout.stages.value] == part
    assert bool(kept) == (channels <= 7 * 64)


def test_small_groups_are_merged_until_they_fill_the_tile():
    problem = replace(DENSE, G=24, C=4, K=4)
    inner = Fitted((256, 64, 64)).packing(problem).inner
    assert (inner.G, inner.C, inner.K) == (2, 48, 48)


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"filter": 5}, "a halo of 3 needs a filter that spans 3 strides"),
        ({"dilation": 2}, "with no dilation"),
        ({"direction": "bwd_data", "stride": (1, 2)}, "needs a stride of 1"),
        ({"N": 1, "input": (2**13, 2**13)}, "32-bit offsets"),
        (
            {"input": (1, 4096), "dilation": (8192, 1), "left_pad": 8192, "right_pad": 8192},
            "32-bit",
        ),
    ],
)
def test_it_declines_by_a_stated_rule(change, reason):
    assert reason in Fitted((256, 64, 64), stages=3, halo=3).why_not(replace(DENSE, **change), H100)
