"""The arguments and output lines of ckProfiler's operations."""

import pytest

from ckprof.ops import Fused, InputError, Problem
from ckprof.profiler.ckprofiler import lines as upstream
from ckprof.profiler.ckprofiler.operations import OPERATIONS, parse_call
from ckprof.profiler.core.offers import Offer, Report
from ckprof.profiler.core.row import Result

NAMED = {op.name.removeprefix("grouped_conv_"): op for op in OPERATIONS}
SHAPE = "1 2 0 1 2 2 4 6 8 3 5 20 30 2 1 1 2 1 4 3 0"
SIZES = {"G": 2, "N": 4, "K": 6, "C": 8, "filter": (3, 5), "input": (20, 30), "stride": (2, 1)}
SIZES |= {"dilation": (1, 2), "left_pad": (1, 4), "right_pad": (3, 0)}


def call(name, head, last="", fused=None):
    return parse_call(NAMED[name], f"{head} {SHAPE} {last}".split(), fused and Fused.parse(fused))


@pytest.mark.parametrize(
    ("name", "head", "dtype", "layout", "fused"),
    [
        ("fwd", "8 3 1", "tf32", "NGCHW_GKCYX", None),
        ("fwd_tile", "2 1 0", "bf16", "NHWGC", None),
        ("fwd_clamp", "1 1 0", "fp16", "NHWGC", "clamp"),
        ("fwd_bias_clamp", "2 1 0", "bf16", "NHWGC", "bias_clamp"),
        ("fwd_bias_bnorm_clamp", "0 1 0", "fp32", "NHWGC", "bias_bnorm_clamp"),
        ("fwd_bilinear", "3 1 0", "int8", "NHWGC", "bilinear"),
        ("fwd_dynamic_op", "7 0 0", "bf8_fp8", "GNHWC", "passthrough"),
        ("fwd_convscale_add", "0 0 0", "fp8", "NHWGC", "convscale_add"),
        ("fwd_outelementop", "1 0 0", "bf8", "GNHWC", "convscale"),
        ("fwd_outelementop", "5 4 1", "bf16", "NHWGC", "scale"),
        ("fwd_outelementop", "7 5 1", "fp8_fp32out", "NHWGC", "comb_convscale_relu"),
        ("fwd_scaleadd_scaleadd_relu_wmma", "1 0 1", "int8", "NHWGC", "scaleadd_scaleadd_relu"),
        ("bwd_data", "3 2", "tf32", "NGCHW_GKYXC", None),
        ("bwd_data_tile", "2 1", "bf16", "NHWGC", None),
        ("bwd_weight", "2 1", "bf16_fp32weight", "GNHWC", None),
        ("bwd_weight_tile", "5 2", "bf16", "NHWGC", None),
    ],
)
def test_each_operation_has_its_own_numbers(name, head, dtype, layout, fused):
    direction = "fwd" if name.startswith("fwd") else name.removesuffix("_tile")
    got = call(name, head, "" if direction == "fwd" else "1")
    assert (got.problem.fused and got.problem.fused.name) == fused
    assert got.problem == Problem(
        **SIZES, direction=direction, dtype=dtype, layout=layout, fused=got.problem.fused
    )
    assert (got.verify, got.init, got.log, got.timed) == (True, 2, False, True)
    assert got.wide_index == (name == "fwd")


@pytest.mark.parametrize(
    ("name", "word", "meaning"),
    [
        ("bwd_weight", "-1", "auto"),
        ("bwd_weight", "all", "all"),
        ("bwd_weight_tile", "16", 16),
        ("bwd_data", "-1", "all"),
        ("bwd_data", "0", "all"),
    ],
)
def test_split_k_comes_last(name, word, meaning):
    assert call(name, "1 2", word).split_k == meaning


def test_a_bias_is_output_sized_unless_the_user_says_otherwise():
    assert str(call("fwd_bias_clamp", "1 1 0").problem.fused) == "bias_clamp:bias=full"
    assert str(call("fwd_bias_clamp", "1 1 0", fused="bias_clamp").problem.fused) == "bias_clamp"


def test_the_dynamic_operation_takes_any_unary_function():
    assert str(call("fwd_dynamic_op", "1 1 0", fused="elu").problem.fused) == "elu"


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (("bwd_weight", "1 2"), "too few numbers: a 2D convolution takes 24, got 23.*SPLIT_K"),
        (("bwd_weight", "1 0", "1"), "unknown layout 0; choose from 1 GNHWC"),
        (("bwd_data", "1 1", "some"), "SPLIT_K.*'some'"),
        (("fwd_bilinear", "8 1 0"), "unknown data type 8"),
        (("fwd_outelementop", "0 6 1"), "unknown OP 6; choose from 0 convscale, 1 convinv"),
        (("fwd_outelementop", "0 0 1", "", "scale"), "with OP 0 fuses convscale, not scale"),
        (("fwd_dynamic_op", "1 1 0", "", "bilinear"), "not bilinear"),
    ],
)
def test_a_bad_argument_is_named(arguments, cause):
    with pytest.raises(InputError, match=cause):
        call(*arguments)


def printed(name, head, dump=None, problem=None):
    """The labels of the lines up to `device:`, which is the first that ckProfiler lacks."""
    problem = problem or call(name, head).problem
    offer = Offer("mine", "plugin", "classic", "", True, why_not=None, workspace_bytes=0, index=0)
    row = Result(problem, "mine", best=True, time_us=1500, tflops=2, gb_s=3)
    lines = [
        *upstream.descriptor_lines(NAMED[name], problem),
        *upstream.result_lines(NAMED[name], Report(problem, [offer], [row]), None, dump),
    ]
    lines = lines[: lines.index("device: ")]
    return "|".join("valids" if "valids" in line else line.split(": dim")[0] for line in lines)


PERF = "Perf:        1.5 ms, 2 TFlops, 3 GB/s, mine"
FOUND = "ckProfiler found 1 instances"
VERIFYING = "|Verifying algorithm against reference convolution..."
BEST = "Best configuration parameters:|name: mine{}|avg_time: 1.5|tflops: 2|GB/s: 3"


@pytest.mark.parametrize(
    ("name", "head", "expected"),
    [
        ("fwd_clamp", "1 1 0", f"output|{FOUND}|{PERF}|valids|{BEST.format(' (instance 0)')}"),
        ("fwd_bias_clamp", "1 1 0", f"output|bias|{FOUND}|{PERF}|valids|{BEST.format('')}"),
        (
            "fwd_bias_bnorm_clamp",
            "1 1 0",
            f"output|bias|mean|variance|scale|shift|{FOUND}|{PERF}|{BEST.format('')}",
        ),
        ("fwd_bilinear", "1 1 0", f"d_tensor|output|found 1 instances|valids|Best {PERF}"),
        (
            "fwd_outelementop",
            "0 0 1",
            "output|scale_in: 0.5|scale_wei: 0.75|scale_out: 0.875"
            f"|{FOUND}|{VERIFYING}|{PERF}|valids|{BEST.format('')}",
        ),
        (
            "fwd_scaleadd_scaleadd_relu_wmma",
            "2 0 1",
            f"output|bias1 (NDHWGK)|bias2 (G_K)|{VERIFYING}|{FOUND}|{PERF}|{BEST.format('')}",
        ),
    ],
)
def test_fused_operations_print_their_own_lines(name, head, expected):
    assert printed(name, head) == f"input|weight|{expected}"


def test_bilinear_lists_its_instances_only_with_log():
    assert f"|Evaluating [0] mine|{PERF}|" in printed("fwd_bilinear", "1 1 0", lambda _: [[]] * 4)


PLAIN = Problem(**SIZES | {"G": 1})
NARROW = "Perf: 1.5 ms, 2 TFlops, 3 GB/s"
FIRST = "input|weight|output|found 1 instances"
BIASED = "in_n_c_hi_wi|wei_k_c_y_x|out_n_k_ho_wo|bias_k"


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("conv_fwd", f"{FIRST}|{PERF}|{BEST.format('')}"),
        ("conv_bwd_data", f"{FIRST}|{NARROW}|{BEST.format('')}"),
        ("conv_fwd_bias_relu", f"{BIASED}|{NARROW}, mine|Best {NARROW}, mine"),
        ("conv_fwd_bias_relu_add", f"{BIASED}|resi_n_k_ho_wo|{NARROW}, mine|Best {NARROW}, mine"),
    ],
)
def test_ungrouped_operations_print_their_own_lines(name, expected):
    assert printed(name, "", problem=PLAIN) == expected


def test_ungrouped_tensors_have_g_outermost_or_not_at_all():
    assert next(upstream.descriptor_lines(NAMED["conv_fwd"], PLAIN)) == (
        "input: dim 5, lengths {1, 4, 8, 20, 30}, strides {19200, 4800, 1, 240, 8} "
    )
    assert list(upstream.descriptor_lines(NAMED["conv_fwd_bias_relu"], PLAIN)) == [
        "in_n_c_hi_wi: dim 4, lengths {4, 8, 20, 30}, strides {4800, 1, 240, 8} ",
        "wei_k_c_y_x: dim 4, lengths {6, 8, 3, 5}, strides {120, 1, 40, 8} ",
        "out_n_k_ho_wo: dim 4, lengths {4, 6, 11, 26}, strides {1716, 1, 156, 6} ",
        "bias_k: dim 1, lengths {6}, strides {1} ",
    ]


def test_the_tile_weight_gradient_spells_out_its_type_and_layout():
    problem = call("bwd_weight_tile", "6 2", "1").problem
    assert list(upstream.descriptor_lines(NAMED["bwd_weight_tile"], problem))[:2] == [
        "Data type: Input fp32, Weight fp32, Output fp32, Compute tf32",
        "Layout: Input[N, Hi, Wi, G, C], Weight[G, K, Y, X, C], Output[N, Ho, Wo, G, K]",
    ]
