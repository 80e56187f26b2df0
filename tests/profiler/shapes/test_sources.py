"""`--shape`, overrides, merging and the bundled suites."""

import pytest

from ckprof.ops import InputError
from ckprof.profiler import read_shapes
from ckprof.profiler.shapes.sources import SUITES, Overrides, gather
from support import csv_rows

KEYED = "N=2 C=4 K=6 input=8x8 filter=3"
ONE_SHAPE = [
    KEYED,
    "n = 2, c = 4; k=6, INPUT=(8, 8), filter=3X3  # typed",
    "MIOpenDriver convbfp16 -n 2 -c 4 -k 6 -H 8 -W 8 -F 1 -I NHWC",
    "convbfp16 -n 2 -c 4 -k 6 -H 8 -W 8 -F 1 -I NHWC",
    "ckProfiler grouped_conv_fwd 2 1 0 1 2 0 1 2 1 2 6 4 3 3 8 8 1 1 1 1 0 0 0 0",
    "2 1 0 1 2 0 1 2 1 2 6 4 3 3 8 8 1 1 1 1 0 0 0 0",
    "--dt=bf16 ic4oc6ih8kh3",
    "2,1,2,6,4,3,3,8,8,6,6,1,1,1,1,0,0,0,0,",
]
ROW = "1,2,6,4,3x3,8x8,1x1,1x1,0x0,0x0,fwd,bf16,NHWGC,"


@pytest.mark.parametrize("line", [*ONE_SHAPE, f",{ROW},1"])
def test_shape_takes_a_line_of_any_format(shapes, line):
    done = shapes("--shape", line)
    assert done.stdout.splitlines()[1:] == [f"shape:1,{ROW},1"]
    assert "skipped" not in done.stderr


def test_formats_mix_in_one_file_and_their_repeats_merge(shapes):
    done = shapes("-", "--shape", KEYED, stdin="\n".join(ONE_SHAPE))
    assert done.stdout.splitlines()[1:] == [f"stdin:1,{ROW},{len(ONE_SHAPE) + 1}"]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("N=2", "K, C, filter, input must be given"),
        ("retinanet", "expected key=value"),
        (f"{KEYED} name=a:b,strid=2", "unknown key 'strid'"),
        (f"{KEYED} n=3", "N is given twice"),
        (f"{KEYED} pad=1 left_pad=2", "pad and left_pad disagree"),
        (f"{KEYED} right_pad=-1", "crops the output"),
        ("MIOpenDriver bnorm -n 2", "names no convolution"),
    ],
)
def test_a_bad_shape_is_named_by_its_position(shapes, line, cause):
    done = shapes("--shape", KEYED, "--shape", line)
    assert (done.code, done.stdout) == (2, "")
    assert done.stderr.startswith("Error: --shape:2: ")
    assert cause in done.stderr


def test_a_mistyped_line_in_a_file_is_not_skipped(read):
    with pytest.raises(InputError, match="list:2: expected key=value, as in N=8, not 'stem:'"):
        read(f"{KEYED}\nstem: {KEYED}\n")


def test_a_fused_operation_keeps_its_commas(read):
    (problem,) = read(f"{KEYED} fused=bilinear:alpha=2,beta=3, count=2")
    assert (str(problem.fused), problem.count) == ("bilinear:alpha=2.0,beta=3.0", 2)


def test_pads_that_give_one_output_are_one_problem(read):
    (problem,) = read(f"{KEYED} stride=2 pad=1 name=a\n{KEYED} stride=2 left_pad=1 right_pad=0")
    assert (problem.name, problem.right_pad, problem.count) == ("a", (1, 1), 2)


def test_overrides_replace_and_multiply_but_do_not_inflate_counts(shapes):
    options = ["--direction", "fwd", "--dtype", "fp16,int8", "--layout", "NHWC", "--batch", "7"]
    rows = csv_rows(shapes("-", *options, stdin="conv -n 1 -F 0\nconv -n 2 -F 4\n").stdout)
    columns = ("direction", "dtype", "layout", "N", "count")
    assert [" ".join(map(row.get, columns)) for row in rows] == [
        "fwd fp16 NHWGC 7 2",
        "fwd int8 NHWGC 7 2",
    ]


def test_an_operation_takes_the_rows_of_its_direction_or_of_none():
    lines = ["conv -n 1 -F 0", "conv -n 5 -F 1", KEYED, "mb3ic4oc6ih8kh3"]
    found = gather([], lines, Overrides(only_direction="bwd_data", default_dtype="fp16"))
    assert [(p.N, p.direction, p.dtype) for p in found.problems] == [
        (1, "bwd_data", "fp32"),
        (2, "bwd_data", "fp16"),
        (3, "bwd_data", "fp32"),
    ]
    assert (found.left_out, found.defaulted) == (3, 0)
    with pytest.raises(InputError, match="another direction"):
        gather([], lines[1:2], Overrides(only_direction="bwd_data"))


def test_the_suites_are_bundled():
    assert [len(read_shapes(suite)) for suite in SUITES] == [40, 200, 35, 33, 5, 16, 12, 16]


def test_a_missing_file_or_a_folder_is_named(shapes, tmp_path):
    assert "no such file: retina; the bundled suites are retinanet" in shapes("retina").stderr
    assert f"cannot read {tmp_path}" in shapes(tmp_path).stderr
