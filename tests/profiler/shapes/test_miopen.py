"""MIOpenDriver commands and MIOpen's logs."""

import pytest

from ckprof.ops import InputError
from support import csv_rows

SIZES = "-n 4 -c 8 -k 16 -H 20 -W 30 -y 3 -x 5"
TEXT = "N=4 C=8 K=16 input=20x30 filter=3x5"
CALL = "MIOpen(HIP): Command [LogCmdConvolution] ./bin/MIOpenDriver"
SEARCH = "MIOpen(HIP): Command [LogCmdFindConvolution] ./bin/MIOpenDriver"


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("", "N=100 C=3 K=32 input=32x32 filter=3x3"),
        (
            f"{SIZES} -g 2 -p 1 -q 2 -u 2 -v 3 -l 1 -j 2",
            "G=2 N=4 C=4 K=8 input=20x30 filter=3x5 stride=2x3 dilation=1x2 pad=1x2",
        ),
        (
            "--batchsize 4 --in_channels 8 --out_channels=16 --in_h 20 --in_w 30 --fil_h 3"
            " --fil_w 5 --conv_stride_d 0 --dilation_d 0 --in_d 1 --iter 9 -S 85",
            TEXT,
        ),
        (
            f"{SIZES} -_ 3 -! 9 -@ 2 '-$' 1 -# 2 -^ 3",
            "N=4 C=8 K=16 input=9x20x30 filter=2x3x5 stride=2x1x1 dilation=3x1x1 pad=1x0x0",
        ),
        (f"{SIZES} -p 7 -z valid", TEXT),
        (f"{SIZES} -z same", f"{TEXT} pad=1x2"),
        (f"{SIZES} -z same -u 2 -v 4", f"{TEXT} stride=2x4 pad=0x1"),
        (f"{SIZES} -z same -l 2 -j 2 -p 4 -q 4", f"{TEXT} dilation=2 pad=4"),
    ],
)
def test_flags_give_the_drivers_sizes(read, flags, expected):
    (problem,) = read(f"MIOpenDriver conv {flags} -F 1")
    assert problem.shape_text == expected


@pytest.mark.parametrize(
    ("words", "signature"),
    [
        ("conv", "fwd 2d NGCHW_GKCYX fp32"),
        ("conv -M 0", "fwd 2d NGCHW_GKCYX tf32"),
        ("convfp16 --out_layout NHWC", "fwd 2d NHWGC fp16"),
        ("convbfp16 -_ 3 -I NDHWC -f NDHWC -O NDHWC", "fwd 3d NHWGC bf16"),
        ("convint8 -I nchw", "fwd 2d NGCHW_GKCYX int8"),
        ("convfp8 -g 0", "fwd 2d NGCHW_GKCYX fp8"),
        ("convfp8_bf8 -f GN01C -I N01GC -O N01GC", "fwd 2d NHWGC fp8_bf8"),
        ("conv -f GN01C -I NGC01 -O NGC01", "fwd 2d NGCHW_GKYXC fp32"),
        ("conv -f GN01C -I GN01C -O GN01C", "fwd 2d GNHWC fp32"),
        ("convfp16 -U bf8 -R fp8", "fwd 2d NGCHW_GKCYX fp16_fp8compute"),
        ("convfp16 -U fp16 -T fp8", "fwd 2d NGCHW_GKCYX fp16"),
    ],
)
def test_type_and_layout(read, words, signature):
    assert [str(problem.signature) for problem in read(f"{words} -F 1")] == [signature]


@pytest.mark.parametrize(
    ("flags", "directions"),
    [
        ("", "fwd bwd_data bwd_weight"),
        ("-F 0", "fwd bwd_data bwd_weight"),
        ("-F 7", "fwd bwd_data bwd_weight"),
        ("-F 2", "bwd_data"),
        ("--forw 4", "bwd_weight"),
        ("-F 5", "fwd bwd_weight"),
        ("-F 1 -m trans", "bwd_data"),
        ("-F 6 -m trans", "fwd bwd_weight"),
    ],
)
def test_the_mask_chooses_directions(read, flags, directions):
    assert [problem.direction for problem in read(f"conv {SIZES} {flags}")] == directions.split()


def test_a_transposed_convolution_is_the_gradient_of_its_inverse(read):
    (problem,) = read(f"conv {SIZES} -m trans -g 2 -u 2 -v 3 -p 1 -q 2 -Y 1 -F 1")
    assert (problem.C, problem.K, problem.input, problem.output) == (8, 4, (40, 88), (20, 30))


@pytest.mark.parametrize("prefix", [CALL, SEARCH])
@pytest.mark.parametrize(("groups", "logged", "typed"), [(2, 8, 16), (8, 1, 8)])
def test_a_log_has_a_transposed_convolutions_k_per_group(read, prefix, groups, logged, typed):
    command = f"conv -n 4 -c 8 -g {groups} -m trans -F 1 -k"
    assert read(f"{prefix} {command} {logged}\n") == read(f"{command} {typed}\n")


@pytest.mark.parametrize(
    ("flags", "fused"),
    [
        ("", "bias_bnorm_clamp:ceil=inf"),
        ("-F 3", "bias_bnorm_clamp:floor=-inf,ceil=inf"),
        ("-F 4 -M 0 -A 0.5", "bias_clamp:ceil=inf"),
        ("-J 5 -m 3", "clamp"),
        ("-F 4 -m 0", "bias_clamp:floor=-inf,ceil=inf"),
        ("--fusion_mode 6", "bias_clamp:floor=-inf,ceil=inf"),
    ],
)
def test_a_fusion_is_a_fused_forward_convolution(read, flags, fused):
    (problem,) = read(f"CBAInfer {flags} {SIZES}\nMIOpenDriver CBAInfer -F 2 -n 1 -m 1")
    found = (problem.shape_text, problem.direction, problem.dtype, str(problem.fused))
    assert found == (TEXT, "fwd", "fp32", fused)


def test_casts_and_layouts_that_ckprof_lacks_are_left_out_and_counted(shapes):
    text = "convfp16 -U fp8 -R fp8 -T bf8\nconv -F 1 -I CHWN\nconv -F 1 -f GNC01 -I N01GC\n"
    done = shapes("-", stdin=text)
    assert [(row["direction"], row["dtype"]) for row in csv_rows(done.stdout)] == [
        ("bwd_data", "fp16_fp8compute"),
        ("bwd_weight", "fp16_fp8compute"),
    ]
    assert (
        "left out 3 convolutions, because ckprof lacks the type fp16 multiplied as fp8 by fp8 (1),"
        " the layout CHWN (1), the layout N01GC/GNC01 (1)"
    ) in done.stderr
    replaced = shapes("-", "--dtype", "fp16", "--layout", "NHWC", stdin=text)
    assert [row["count"] for row in csv_rows(replaced.stdout)] == ["3", "1", "1"]


@pytest.mark.parametrize(
    "line",
    [
        "**MIOpenDriver convfp16 {}**",
        "- Run `./bin/MIOpenDriver convfp16 {}` to see it.",
        "**Command:** **`convfp16 {}`**.",
        "| 3 | *convfp16 {}* | slow |",
        "__MIOpenDriver__ convfp16 {}",
        "./bin/MIOpenDriver convfp16 {} > out.txt 2>&1",
        "./bin/MIOpenDriver convfp16 {} 2> /dev/null",
        "HIP_VISIBLE_DEVICES=1 MIOpenDriver convfp16 \\\n    {} | tee log",
        "$DRIVER convfp16 {}  # MIOpenDriver conv -n 1",
        '"C:\\Program Files\\MIOpenDriver.exe" convfp16 {}\r',
        '7,"MIOpenDriver convfp16 {}",0.25',
        "[1,0]<stderr>:#3 812 MIOpen 1.5: Command [LogCmdConvolution] MIOpenDriver convfp16 {}",
        "\x1b[1;32mMIOpenDriver convfp16\x1b[0m {}\x1b[K",
    ],
)
def test_what_surrounds_a_command_changes_nothing(read, line):
    assert read(line.format(f"{SIZES} -F 1") + "\n") == read(f"convfp16 {SIZES} -F 1")


def test_a_line_may_hold_several_commands(read):
    line = "MIOpenDriver conv -n 1 -F 1; MIOpenDriver conv -n 2 -F 1 && MIOpenDriver conv -n 3 -F 1"
    assert [problem.N for problem in read(line)] == [1, 2, 3]


def test_a_log_gives_its_calls_and_counts_the_rest_in_one_note(saved, shapes):
    lines = [
        b"--batch=32 N=8 C=3 \xff",
        f"{SEARCH} conv -n 1 -F 1".encode(),
        f"{CALL} conv -n 1 -F 1".encode(),
        b"MIOpen(HIP): miopenStatus_t miopenConvolutionForward(miopenHandle_t){",
        b"MIOpen(HIP): Command [LogCmdBNorm] ./bin/MIOpenDriver bnorm -n 1",
        b"1 2 3 4 5 6 7 8 9",
        f"{CALL} conv -n 2 -F 4".encode(),
        f"{CALL} conv -F 1 -n 1 -S 3".encode(),
        b"convfp16 -n 3 -F 1",
    ]
    done = shapes(saved(b"\n".join(lines), "train.log"))
    assert [(row["name"], row["N"], row["count"]) for row in csv_rows(done.stdout)] == [
        ("train.log:3", "1", "2"),
        ("train.log:7", "2", "1"),
        ("train.log:9", "3", "1"),
    ]
    assert done.stderr == (
        "note: skipped 3 lines of other text, 1 line about other operations,"
        " 1 line of MIOpen's algorithm search\n"
    )


def test_a_log_of_searches_alone_gives_each_problem_once(read):
    assert [problem.count for problem in read(f"{SEARCH} conv -F 1\n" * 3)] == [1]


def test_other_operations_in_a_list_are_counted(shapes):
    text = '# a list\nconv -F 1\n\ngemmfp16 --a_w 32\naten::mm "[[3, 4], [4, 3]]"\n'
    assert shapes("-", stdin=text).stderr == "note: skipped 2 lines about other operations\n"


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("convfp61 -n 1", "unknown MIOpenDriver convolution 'convfp61'"),
        ("conv -n 1 --in_hh 3", "'--in_hh' is not a flag"),
        ("conv -n -c 3", "-n needs a value"),
        ("conv -n 1,024", "--batchsize must be a whole number"),
        ("conv -c 6 -g 4", "--in_channels is 6, which is not divisible by the 4 groups"),
        ("conv -g -1", "groups must be positive"),
        ("conv -c 4 -k 1 -g 4 -m trans", r"keep the \[LogCmdConvolution\]"),
        ("CBAInfer -F 7", "unknown fusion mode '7'"),
        ("convfp16 -U fp7", "unknown --in_cast_type 'fp7'"),
        ("conv -u 0 -z same", "conv_stride_ size must be positive"),
        ("conv -F 8", "-F must be"),
        ("conv -I NHCX", "unknown --in_layout 'NHCX'"),
        ("conv -I NDHWC", "needs --spatial_dim 3"),
        ("conv -H 2", "filter is larger"),
        (f"{CALL} conv -n 8 -c 3 -H 22", "cut short"),
        (CALL[:-3], "command is missing"),
        ('aten::convolution "[[1, 3, 8, 8]]"', "aten::convolution is not read"),
    ],
)
def test_a_bad_convolution_is_an_error_with_its_line(read, line, cause):
    with pytest.raises(InputError, match=f"list:3: .*{cause}"):
        read(f"conv -F 1\n\n{line}")


def test_a_list_without_a_convolution_is_an_error(read):
    with pytest.raises(InputError, match="list has no convolution"):
        read("MIOpenDriver bnorm -n 8\n")
