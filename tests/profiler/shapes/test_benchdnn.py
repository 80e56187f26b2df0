"""benchdnn's descriptors and batch files."""

import pytest

from ckprof.ops import InputError
from ckprof.profiler import read_shapes
from support import csv_rows

ONE = "ic4oc6ih8kh3"


@pytest.mark.parametrize(
    ("descriptor", "expected"),
    [
        ("ic4oc6iw8kw3", "N=2 C=4 K=6 input=8 filter=3"),
        ("g2mb5_ic4oc6_ih8kh3sh2ph1", "G=2 N=5 C=2 K=3 input=8x8 filter=3x3 stride=2 pad=1"),
        ("ic4oc6id8kd3dd1", "N=2 C=4 K=6 input=8x8x8 filter=3x3x3 dilation=2"),
        ("ic4oc6ih8kh3sh2iw9kw1", "N=2 C=4 K=6 input=8x9 filter=3x1 stride=2x1"),
        ("ic4oc6id1kd1ih8kh3iw9kw2", "N=2 C=4 K=6 input=1x8x9 filter=1x3x2"),
        ("ic9ic4oc6iw8ow8kw3", "N=2 C=4 K=6 input=8 filter=3 pad=1"),
        ("ic4oc6iw8ow8kw4", "N=2 C=4 K=6 input=8 filter=4 left_pad=1 right_pad=2"),
        # The pad is -1/2, which C rounds to 0. The last input is unused.
        ("ic4oc6iw32ow16kw1sw2", "N=2 C=4 K=6 input=32 filter=1 stride=2"),
        # The output is -1/2 + 1, which C makes 1.
        ("ic4oc6iw2kw3sw2", "N=2 C=4 K=6 input=2 filter=3 stride=2 left_pad=0 right_pad=1"),
    ],
)
def test_a_descriptor_gives_benchdnns_sizes(read, descriptor, expected):
    (problem,) = read(descriptor)
    assert (problem.shape_text, problem.dtype) == (expected, "fp32")


def test_the_number_in_a_name_is_a_count(read):
    (problem,) = read(f'{ONE}n"net:a*4" {ONE}_nb*2 # {ONE}\n{ONE}')
    assert (problem.name, problem.count) == ("net:a", 7)


def test_options_hold_until_reset_and_lists_multiply(read):
    problems = read(
        f"--dir=FWD_D,FWD_I,BWD_WB --dt=bf16,s8:s8:s8 --stag=abx --mb=7\n{ONE}\n"
        "--reset --mb=0,3 --cfg=f16f16f16 ic4oc6\\\n   ih8kh3\n"
    )
    assert [f"{p.signature} {p.N} {p.count}" for p in problems] == [
        "fwd 2d NGCHW_GKCYX bf16 7 1",
        "fwd 2d NGCHW_GKCYX int8 7 1",
        "bwd_weight 2d NGCHW_GKCYX bf16 7 1",
        "bwd_weight 2d NGCHW_GKCYX int8 7 1",
        "fwd 2d NHWGC fp16 2 1",
        "fwd 2d NHWGC fp16 3 1",
    ]


def test_includes_are_found_beside_the_files_seen_so_far(saved):
    saved(f"--dt=f16 {ONE}\n--batch=second", "nets/first")
    saved(f"\nmb3{ONE}", "nets/second")
    problems = read_shapes(saved(f"--batch=nets/first --batch=second\nmb4{ONE}"))
    assert [(p.name, p.dtype, p.count) for p in problems] == [
        ("first:1", "fp16", 1),
        ("second:2", "fp16", 2),
        ("list:2", "fp16", 1),
    ]


def test_an_error_in_an_include_names_both_files(saved, read):
    saved("\nic4oc6ih8", "inner")
    with pytest.raises(InputError, match=r"list:1: .*inner:2: .*positive kh"):
        read("--batch=inner")


def test_each_command_line_starts_afresh(read):
    text = f"./benchdnn --conv --dt=f16 {ONE} > log\n0:PASSED __REPRO: --conv {ONE}\n"
    assert [problem.dtype for problem in read(text)] == ["fp16", "fp32"]


def test_what_is_left_out_is_noted(shapes):
    text = f"--pool ic4ih8kh3\n--conv --attr-post-ops=relu --match=keep {ONE}nkeep {ONE}ndrop"
    done = shapes("-", stdin=text)
    assert [row["name"] for row in csv_rows(done.stdout)] == ["keep"]
    assert "1 line about other operations, 1 line that --match leaves out" in done.stderr
    assert "ignored benchdnn's --attr-post-ops" in done.stderr


@pytest.mark.parametrize(
    ("options", "dtypes"),
    [
        ("--attr-fpmath=tf32", "tf32"),
        ("--attr-fpmath=,tf32:true --dt=f32,bf16", "fp32 tf32 bf16"),
        ("--attr-fpmath=tf32 --attr-fpmath=", "fp32"),
        ("--attr-fpmath=tf32 --reset", "fp32"),
        ("--attr-fpmath=strict,bf16", "fp32"),
        ("--cfg=bf16f32bf16,f32_wino", "bf16_fp32weight fp32"),
    ],
)
def test_the_types_and_the_math_mode_give_the_dtype(read, options, dtypes):
    assert [(p.dtype, p.count) for p in read(f"{options} {ONE}")] == [
        (dtype, 1) for dtype in dtypes.split()
    ]


def test_a_list_goes_on_after_a_backslash(read):
    text = f"--dt=f16, \\\n  # wide\n  f32,\\\n  bf16 \\\n --mb=3 \\\n {ONE}"
    assert [(p.dtype, p.N) for p in read(text)] == [("fp16", 3), ("fp32", 3), ("bf16", 3)]


def test_what_ckprof_lacks_is_left_out_and_counted(shapes):
    text = (
        f"--dir=FWD_D,BWD_D --dt=u8:s8:u8,f16 {ONE} mb3{ONE}\n"
        f"--reset --stag=any,aBx16b mb4{ONE}\n--stag=abx --dtag=axb {ONE}\n"
        f"--reset --attr-fpmath=bf16 {ONE} ic4oc6ih8kh3oh3ph0 ic4oc6ih8kh1oh2\n"
    )
    done = shapes("-", stdin=text)
    assert [row["dtype"] + row["N"] for row in csv_rows(done.stdout)] == [
        *("fp162", "fp162", "fp163", "fp163", "fp324")
    ]
    assert done.stderr.splitlines()[0] == (
        "note: left out 9 convolutions, because ckprof lacks the type u8:s8:u8 (4), a cropped"
        " output (2), the layout aBx16b (1), the layout abx to axb (1), the type f32 with fpmath"
        " bf16 (1); pass --dtype and --layout to replace them"
    )


def test_a_source_with_nothing_else_is_an_error(read, shapes):
    with pytest.raises(InputError, match=r"list: ckprof lacks .* u8:s8:u8; pass --dtype"):
        read(f"--dt=u8:s8:u8 {ONE}")
    assert "a cropped output" in shapes("--shape", ONE, "--shape", f"{ONE}oh3ph0").stderr


def test_a_problem_that_benchdnn_prints_at_each_stage_counts_once(read):
    stages = "".join(f"{word} --conv {ONE}\n" for word in ("create:", "run:", "0:PASSED __REPRO:"))
    problems = read(f"{stages * 2}run: --mode=P --conv mb3{ONE}\nSegmentation fault\n")
    assert [(p.N, p.count) for p in problems] == [(2, 2), (3, 1)]


def test_options_replace_a_type_and_layout_that_ckprof_lacks(shapes):
    text = f"--dt=u8:s8:u8 --stag=aBx16b {ONE}"
    (row,) = csv_rows(shapes("-", "--dtype", "int8", "--layout", "NHWC", stdin=text).stdout)
    assert (row["dtype"], row["layout"]) == ("int8", "NHWGC")


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("ic4oc6ih8iw8kh3", "positive kw"),
        ("ic4ih8kh3", "positive oc"),
        ("ic4oc6", "no spatial size"),
        ("ic4oc6id8kd3ih8kh3", "both h and w"),
        ("ic4oc6ih8kh3ph-1", "at 'ph-1'"),
        ("mbb2ic4oc6ih8kh3", "at 'mbb2"),
        ("g3ic4oc6ih8kh3", "ic is 4, which is not divisible"),
        ("ic4oc6ih2kh5", "more than the padded ih"),
        ("--dt=f61", "'f61' is not one of benchdnn's types"),
        ("--attr-fpmath=fast", "unknown --attr-fpmath 'fast'"),
        (f"--stag={','.join(map(str, range(101)))} {ONE}", "more values than the limit"),
        ("--dir=UP", "unknown --dir 'UP'"),
        ("--match=(", "not a regular expression"),
        ("--batch=absent", "no file 'absent'"),
        ("--batch=list", "includes itself"),
    ],
)
def test_a_bad_line_is_an_error_with_its_number(read, line, cause):
    with pytest.raises(InputError, match=f"list:2: .*{cause}"):
        read(f"{ONE}\n{line}\n{ONE}\n")
