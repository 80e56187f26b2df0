"""A problem's sizes, its identity, and what it refuses."""

import pickle
from dataclasses import FrozenInstanceError, replace

import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from ckprof.ops import Fused, InputError, Problem

SIZES = {"G": 2, "N": 3, "K": 5, "C": 7, "filter": (3, 2), "input": (11, 13)}
AXIS = {
    "input": st.integers(1, 12),
    "filter": st.integers(1, 4),
    "stride": st.integers(1, 5),
    "dilation": st.integers(1, 4),
    "left_pad": st.integers(0, 6),
    "right_pad": st.integers(0, 6),
}


def problem(**changes):
    return Problem(**(SIZES | changes))


def windows(input, filter, stride, dilation, left_pad, right_pad):
    """The positions that each output reads, found by sliding the filter until it falls off."""
    starts = range(-left_pad, input + right_pad, stride)
    slid = ([start + tap * dilation for tap in range(filter)] for start in starts)
    return [window for window in slid if window[-1] < input + right_pad]


@settings(deadline=None, derandomize=True, max_examples=300)
@given(st.fixed_dictionaries(AXIS))
def test_sizes_follow_from_sliding_the_filter(axis):
    slid = windows(**axis)
    assume(slid)
    built = Problem(N=1, C=1, K=1, dtype="fp32", **axis)
    assert built.output == (len(slid),)

    same = [pad for pad in range(12) if windows(**axis | {"right_pad": pad}) == slid]
    assert built.right_pad == (axis["left_pad"] if axis["left_pad"] in same else same[0],)
    assert {replace(built, right_pad=pad) for pad in same} == {built}

    read = {at for window in slid for at in window if 0 <= at < axis["input"]}
    assert built.necessary_bytes == 4 * (len(read) + axis["filter"] + len(slid))


def test_work_is_counted_as_ckprofiler_counts_it():
    built = problem(stride=2, left_pad=1, dtype="fp16")
    assert built.output == (6, 7)
    assert built.flops == 2 * 2 * 3 * 5 * 7 * (6 * 7) * (3 * 2)
    assert built.bytes == 2 * (2 * 3 * 7 * 11 * 13 + 2 * 5 * 7 * 3 * 2 + 2 * 3 * 5 * 6 * 7)


def test_one_convolution_has_one_identity_however_it_is_written():
    plain = problem(stride=(2, 2), left_pad=(1, 1), dtype="fp16", layout="NGCHW_GKCYX")
    other = problem(
        stride=2, left_pad=[1], dtype=" Float16", layout="nchw", direction="FWD", name="b", count=9
    )
    assert len({plain, other, pickle.loads(pickle.dumps(other))}) == 1


@pytest.mark.parametrize(
    "change",
    [
        *({key: 4} for key in ("G", "N", "K", "C", "filter", "stride", "dilation", "left_pad")),
        {"input": (13, 11)},
        {"right_pad": (0, 1)},
        {"dtype": "fp16"},
        {"layout": "GNHWC"},
        {"direction": "bwd_data"},
        {"fused": "clamp"},
    ],
    ids=str,
)
def test_any_other_difference_makes_another_problem(change):
    assert problem(**change) != problem()


def test_a_problem_cannot_be_changed():
    with pytest.raises(FrozenInstanceError):
        problem().N = 4


@pytest.mark.parametrize(
    ("layout", "orders"),
    [
        ("NHWGC", ("NHWGC", "GKYXC", "NHWGK")),
        ("GNHWC", ("GNHWC", "GKYXC", "GNHWK")),
        ("NGCHW_GKYXC", ("NGCHW", "GKYXC", "NGKHW")),
        ("NGCHW_GKCYX", ("NGCHW", "GKCYX", "NGKHW")),
    ],
)
def test_tensors_lie_in_memory_as_ck_names_them(layout, orders):
    tensors = problem(layout=layout).tensors
    assert [t.shape for t in tensors] == [(3, 2, 7, 11, 13), (2, 5, 7, 3, 2), (3, 2, 5, 9, 12)]
    for tensor, axes, order in zip(tensors, ("NGCHW", "GKCYX", "NGKHW"), orders, strict=True):
        pitch = 1
        for axis in map(axes.index, reversed(order)):
            assert tensor.strides[axis] == pitch
            pitch *= tensor.shape[axis]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"N": 0}, "N must be positive, not 0"),
        ({"C": -3}, "C must be positive, not -3"),
        ({"K": 2.5}, "K must be a whole number"),
        ({"stride": (1, 0)}, "stride must be positive"),
        ({"left_pad": -1}, "left_pad must be 0 or more"),
        ({"right_pad": -1}, "crops the output"),
        ({"filter": (3, 3, 3)}, "filter has 3 dimensions, but input has 2"),
        ({"input": (4, 4, 4, 4)}, "1, 2 or 3 spatial dimensions, not 4"),
        ({"filter": (3, 14)}, "larger than the padded input: it spans 14 against 13"),
        ({"dilation": 6}, "it spans 13 with its dilation against 11"),
        ({"dtype": "fp17"}, "unknown data type 'fp17'; choose from fp32"),
        ({"layout": "CHWN"}, "unknown layout 'CHWN'"),
        ({"direction": "up"}, "unknown direction 'up'"),
        ({"fused": "gelu9"}, "unknown fused operation 'gelu9'"),
        ({"fused": "leaky_relu:slope=1"}, "unknown value of leaky_relu 'slope'"),
        ({"fused": "leaky_relu:alpha=nan"}, "alpha must be a number"),
        ({"fused": "relu:alpha=1"}, "relu takes no values"),
    ],
    ids=str,
)
def test_an_impossible_problem_is_refused_with_its_cause(change, message):
    with pytest.raises(InputError, match=message):
        problem(**change)


def test_a_fused_operations_values_belong_to_the_problem_and_not_to_the_signature():
    usual, steep = problem(fused="leaky_relu"), problem(fused="Leaky_ReLU:alpha=0.5")
    assert usual != steep and usual.signature == steep.signature
    assert usual == problem(fused="leaky_relu:alpha=0.01")
    assert Fused.parse(str(steep.fused)) == steep.fused
