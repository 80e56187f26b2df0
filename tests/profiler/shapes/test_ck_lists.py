"""CK's data sets, and lists of ckProfiler's command lines."""

from dataclasses import replace

import pytest

from ckprof.ops import InputError, Problem

SHAPE = "2 2 4 6 8 3 5 20 30 2 1 1 2 1 4 3 0"
PROBLEM = Problem(
    **{"G": 2, "N": 4, "K": 6, "C": 8, "filter": (3, 5), "input": (20, 30), "stride": (2, 1)},
    **{"dilation": (1, 2), "left_pad": (1, 4), "right_pad": (3, 0)},
)
STEMS = ("Kernel", "Input", "Output", "Stride", "Dilation", "LeftPad", "RightPad")
ROW = "2,2,4,6,8,3,5,20,30,11,26,2,1,1,2,1,4,3,0,mine"
ROW_3D = "3,1,2,4,4,1,2,3,7,8,9,7,7,7,1,1,1,1,1,1,0,0,0,0,0,0,deep"


def header(axes):
    spatial = ",".join(stem + axis for stem in STEMS for axis in axes)
    return f"NDim,Groups,BatchSize,OutChannels,InChannels,{spatial},TestName"


@pytest.mark.parametrize("above", [header("HW"), f"# shapes\n# {header('HW')}", "# no header"])
@pytest.mark.parametrize("separator", [",", ";", "\t"])
def test_a_data_set_is_read_with_any_header(read, above, separator):
    (problem,) = read(f"{above}\n{ROW}\n# {ROW}\n".replace(",", separator))
    assert (problem, problem.name, problem.count) == (PROBLEM, "mine", 1)


def test_data_sets_of_two_ranks_may_be_joined(read):
    deep, flat = read(f"# {header('DHW')}\n{ROW_3D}\n# {header('HW')}\n{ROW}\n")
    assert (deep.shape_text, flat) == ("N=2 C=4 K=4 input=7x8x9 filter=1x2x3", PROBLEM)


@pytest.mark.parametrize(
    ("line", "changes"),
    [
        (f"./bin/ckProfiler grouped_conv_fwd 2 1 0 1 2 0 1 {SHAPE} --instance 3 | tee a", {}),
        (f"$PROFILER grouped_conv_fwd_tile 2 1 0 1 2 0 1 \\\n  {SHAPE}", {}),
        (f"2 1 0 1 2 0 1 {SHAPE}", {}),
        (f"2 1 0 1 2 0 1 {SHAPE}".replace(" ", "\t"), {}),
        (f"2 1 0 1 2 0 1 {SHAPE}; DeviceGroupedConvFwd<256, 128, Default>; 310.5", {}),
        (f'"2 1 0 1 2 0 1 {SHAPE}","DeviceGroupedConvFwd<256, 128>",310.5', {}),
        (f"grouped_conv_fwd_clamp 2 1 0 1 2 0 1 {SHAPE}", {"fused": "clamp"}),
        (f"ckProfiler grouped_conv_bwd_data 2 1 1 2 0 1 {SHAPE} -1", {"direction": "bwd_data"}),
        (f"grouped_conv_bwd_weight_tile 5 2 1 2 0 1 {SHAPE} all", {"direction": "bwd_weight"}),
        (f"grouped_conv_bwd_data 2 1 1 2 0 1 {SHAPE}", {"direction": "bwd_data"}),
        (f"conv_fwd 2 1 1 2 0 1 2 1 {SHAPE[4:]}", {"G": 1}),
        (
            f"ckProfiler conv_bwd_data 3 0 1 2 0 1 2 1 {SHAPE[4:]}",
            {"G": 1, "direction": "bwd_data", "dtype": "int8", "layout": "NCHW"},
        ),
        (
            f"$CK conv_fwd_bias_relu 1 1 1 1 1 2 0 1 {SHAPE[4:]}",
            {"G": 1, "dtype": "fp16", "fused": "bias_clamp:ceil=inf"},
        ),
        (
            f"ckProfiler conv_fwd_bias_relu_add 0 0 1 0 1 2 0 1 {SHAPE[4:]}",
            {"G": 1, "dtype": "fp32", "layout": "NGCHW_GKYXC", "fused": "bias_relu_add"},
        ),
    ],
)
def test_a_command_line_gives_its_problem(read, line, changes):
    (problem,) = read(f"#!/bin/sh\nset -e\n{line}\n")
    assert (problem, problem.name) == (replace(PROBLEM, **changes), "list:3")


def test_other_operations_and_listings_are_counted(shapes):
    text = (
        "ckProfiler gemm 1 1 1 1 0 1 64 64 64\nckProfiler grouped_conv_fwd 1 1 2 --instances\n"
        f"ckProfiler grouped_conv_fwd 2 1 0 1 2 0 1 {SHAPE}\nckProfiler found 4 instances\n"
    )
    assert shapes("-", stdin=text).stderr == (
        "note: skipped 2 lines about other operations, 1 line of other text\n"
    )


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (f"\nckProfiler grouped_conv_fwd 2 1 0 1 2 0 1 {SHAPE} 1", "too many numbers"),
        (f"\nckProfiler grouped_conv_sideways 2 1 {SHAPE}", "unknown ckProfiler convolution"),
        (f"\nckProfiler conv_fwd 1 1 1 1 0 1 {SHAPE}", "G must be 1"),
        (f"\nconv_fwd_bias_relu 1 1 0 1 1 1 0 1 {SHAPE[4:]}", "must be 1 1 1, 0 0 0 or 0 1 0"),
        ("\nconv_fwd_bias_relu 1 1 1 1 1", "got 5, and INIT is next"),
        (f"\ngrouped_conv_fwd 2 1 0 1 2 0 1 {SHAPE} --fuse relu", "'--fuse' is not a flag"),
        (f"\n1 1 1 2 0 1 {SHAPE} 1", "start the line with its name"),
        (f"{ROW}\n2,2,4,6,8,3,5", "7 cells, but a 2D row of a CK data set has 20"),
        (f"{header('HW')}\n{ROW_3D[:39]}", "KernelD must be given"),
        (f"{header('HW')}\n{ROW.replace('20', 'x')}", "InputH must be a whole number"),
    ],
)
def test_a_bad_line_is_an_error_with_its_number(read, text, cause):
    with pytest.raises(InputError, match=f"list:2: .*{cause}"):
        read(text)
