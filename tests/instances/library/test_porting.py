"""CK's instance strings, through `ckprof port` and `--config`."""

import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from made_up import invoke

from ckprof.instances.library.config import statements_of
from ckprof.instances.library.porting.mapping import port
from ckprof.ops import InputError
from ckprof.ops.signature import DIRECTIONS
from support import ckprof, csv_rows


def transfers(a, b, c):
    def load(vector):
        return f"Seq(4,64,1),Seq(1,0,2),Seq(1,0,2),2,{vector},8,true"

    return f"{load(a)},{load(b)},1,1,Seq(1,32,1,8),{c}"


PLAIN = "PassThrough,PassThrough,PassThrough"
FWD = f"2,NHWGC,GKYXC,EmptyTuple,NHWGK,fp16,fp16,fp32,fp16,EmptyTuple,fp16,{PLAIN}"
NATIVE = "NHWGC,GKYXC,EmptyTuple,NHWGK"
XDL = (
    f"DeviceGroupedConvFwdMultipleABD_Xdl_CShuffle<{FWD},Filter3x3,MNKPadding,1,"
    f"128,128,64,32,8,8,32,32,2,2,{transfers(8, 8, 4)},fp16,fp16,Default,1>"
)
V3 = (
    f"DeviceGroupedConvFwdMultipleABD_Xdl_CShuffle_V3<{FWD},Default,MNKPadding,"
    f"512,256,128,64,8,8,32,32,2,2,{transfers(4, 4, 2)},Interwave,v4,fp16,fp16,false,1>"
)
SHORT = (
    "DeviceGroupedConvFwdMultipleABD_Xdl_CShuffle<128, 64, 32, 16, OddC, 32, 32, 1, 1, 2, 2, 4,"
    " 1, 1, 1>"
)
TILE = (
    f"GroupedConvolutionForwardKernel<2,Default,{NATIVE},8,8,4,1,0,0,128,64,32,4,2,1,16,16,32,"
    "fp16,fp16,COMPUTE_V3,Intrawave,0,1,fp32,fp16,EmptyTuple,PassThrough>"
)
WAVELET = TILE.replace("COMPUTE_V3", "WAVELET")
DEPTHWISE = "GroupedConvolutionForwardDepthwise<32,16,5,2,2,2,2,4,1,6,8,8>"
WEIGHT = f"2,NHWGC,GKYXC,NHWGK,fp16,fp16,fp16,fp32,{PLAIN},Default"
TILE_WEIGHT = TILE.replace("Forward", "BackwardWeight").replace("8,8,4,", "2,8,4,")[:-1]
WAVELET_WEIGHT = TILE_WEIGHT.replace("COMPUTE_V3", "WAVELET")
EXPLICIT = (
    "DeviceGroupedConvBwdWeight_Explicit_Xdl<DeviceBatchedGemmXdlUniversal<Default, CRR> BlkSize:"
    " 128, BlkTile: 64x32x64, WaveTile: 16x16, K1: 8x8, WaveMap: 2x2, VmemReadVec: 4x8xSeq(2),"
    " BlkGemmPipelineScheduler: Intrawave, BlkGemmPipelineVersion: v3,"
    " BlkGemmPipelinePrefetchStages: 2>"
)

HEAD, DATA_HEAD, WEIGHT_HEAD = (
    f"direction={name} rank=2 layout=NHWGC dtype=fp16" for name in DIRECTIONS
)
FORMS = {
    XDL: f"gemm {HEAD} tile=128x64x32 warps=2 stages=2 vectors=8x4 specialization=Filter3x3",
    V3: f"gemm {HEAD} tile=256x128x64 warps=8 stages=4 vectors=4x2",
    f"DeviceGroupedConvFwdMultipleD_Xdl_CShuffle_Large_Tensor<{FWD},Default,MNKPadding,3,"
    f"256,64,128,32,8,8,32,32,1,2,{transfers(2, 2, 1)},fp16,fp16,Default>": (
        f"gemm {HEAD} tile=64x128x32 stages=4 vectors=2x1 index_bits=64"
    ),
    SHORT: "gemm direction=fwd tile=64x32x16 warps=2 stages=2 vectors=2x4 flat=true",
    "DeviceGroupedConvFwdMultipleD_Xdl_CShuffle_Large_Tensor<256, 64, 64, 32, Default, 32, 32, 1,"
    " 1, 8, 8, 8, 1, 1>": "gemm direction=fwd tile=64x64x32 stages=2 vectors=8x8 index_bits=64",
    "DeviceGroupedConvFwdMultipleABD_Xdl_CShuffle_V3<256, 64, 64, 32, Filter1x1Pad0, 32, 32, 1, 1,"
    " 8, 8, 2, 1, 1, BlkGemmPipelineScheduler: Intrawave, BlkGemmPipelineVersion: v3>": (
        "gemm direction=fwd tile=64x64x32 vectors=8x2 specialization=Filter1x1Pad0"
    ),
    XDL.replace("Default,1>", "Default,8>"): (
        f"merged_groups {HEAD} tile=128x64x32 warps=2 stages=2 vectors=8x4"
    ),
    TILE: f"gemm {HEAD} tile=128x64x32 warps=8 vectors=8x4",
    TILE.replace("4,1,0,0,", "4,1,1,1,"): f"gemm {HEAD} tile=128x64x32 warps=8 vectors=8x4"
    " specialization=Filter1x1Stride1Pad0 index_bits=64",
    WAVELET: f"wavelet {HEAD} tile=128x64x32 store_bytes=8",
    DEPTHWISE: "depthwise direction=fwd rank=2 layout=NGCHW_GKYXC,NGCHW_GKCYX filter=5 stride=2"
    " patch=6",
    f"DeviceGroupedConvBwdWeight_Xdl_CShuffle<{WEIGHT},128,64,128,4,8,32,32,2,2,"
    f"{transfers(2, 4, 8)},fp16,fp16,1,1>": (
        f"gemm {WEIGHT_HEAD} tile=64x128x32 warps=2 stages=2 vectors=2x4"
    ),
    f"DeviceGroupedConvBwdWeight_Xdl_CShuffleV3<{WEIGHT},256,64,32,64,8,16,16,2,1,"
    f"{transfers(8, 2, 2)},Intrawave,v3,fp16,fp16,0,1>": (
        f"gemm {WEIGHT_HEAD} tile=64x32x64 vectors=8x2"
    ),
    f"DeviceGroupedConvBwdWeightTwoStage_Xdl_CShuffle<{WEIGHT},64,32,64,32,8,32,32,1,2,"
    f"{transfers(4, 4, 1)},Intrawave,v5,4,fp16,fp16,1,1>": (
        f"merged_groups {WEIGHT_HEAD} tile=32x64x32 warps=1 stages=4 vectors=4x4 two_stage=true"
    ),
    EXPLICIT: "gemm direction=bwd_weight tile=64x32x64 warps=2 vectors=4x8"
    " specialization=Filter1x1Stride1Pad0",
    "DeviceGroupedConvBwdWeight_Xdl_CShuffle<256, 64, 64, 4, Default, 8, 1, 1, 8, 2, 4, 2, 1, 1,"
    " 8>": "gemm direction=bwd_weight tile=64x64x32 stages=2 vectors=8x4",
    "DeviceGroupedConvBwdWeightTwoStage_Xdl_CShuffle<64, 16, 16, 32, Default, 8, 1, 1, 1, 4, 1, 4,"
    " 1, 1, 1, BlkGemmPipelineScheduler: Intrawave, BlkGemmPipelineVersion: v1, 1>": (
        "gemm direction=bwd_weight tile=16x16x32 warps=1 stages=2 two_stage=true"
    ),
    f"{TILE_WEIGHT},0>": f"gemm {WEIGHT_HEAD} tile=128x64x32 warps=8 vectors=2x8",
    f"{TILE_WEIGHT},0>".replace("2,8,4,", "2,8,1,"): (
        f"gemm {WEIGHT_HEAD} tile=128x64x32 warps=8 vectors=2x8 two_stage=true"
    ),
    f"{TILE_WEIGHT},1,2,0>".replace("2,8,4,", "2,8,1,"): (
        f"gemm {WEIGHT_HEAD} tile=128x64x32 warps=8 vectors=2x8 stream_k=true"
    ),
    f"{WAVELET_WEIGHT},1,0,1>": f"wavelet {WEIGHT_HEAD} tile=128x64x32 store_bytes=8 stream_k=16",
    f"{WAVELET_WEIGHT},0>".replace("2,8,4,", "2,8,1,"): (
        f"wavelet {WEIGHT_HEAD} tile=128x64x32 two_stage=true"
    ),
    "DeviceGroupedConvBwdDataMultipleD_Xdl_CShuffle<2,NHWGK,GKYXC,EmptyTuple,NHWGC,fp16,fp16,fp32,"
    f"EmptyTuple,fp16,{PLAIN},Default,1,1,1,128,128,32,32,8,8,32,32,2,1,{transfers(8, 2, 4)},1,"
    "Default,fp16,fp16,1,1>": f"gemm {DATA_HEAD} tile=128x32x32 warps=2 stages=2 vectors=8x2",
    "DeviceGroupedConvBwdDataMultipleD_Xdl_CShuffle_v1<256, 64, 128, 32, 8, 8,"
    " Filter1x1Stride1Pad0, 32, 32, 1, 2, 4, 8, 1, 1>": "gemm direction=bwd_data tile=64x128x32"
    " stages=2 vectors=4x8 specialization=Filter1x1Stride1Pad0",
    TILE.replace("Forward", "BackwardData"): f"gemm {DATA_HEAD} tile=128x64x32 warps=8 vectors=8x8",
    WAVELET.replace("Forward", "BackwardData"): f"wavelet {DATA_HEAD} tile=128x64x32 store_bytes=8",
}


def lines_of(text):
    return [line for line in text.splitlines() if line and not line.startswith("#")]


@pytest.mark.parametrize(("string", "line"), FORMS.items(), ids=list(FORMS.values()))
def test_each_form_becomes_its_config_line_and_says_what_became_of_its_fields(string, line):
    done = invoke("port", "-", stdin=string)
    assert (done.code, lines_of(done.stdout)) == (0, [line])
    assert done.stdout.startswith(f"# stdin:1: {string.partition('<')[0]}\n#   carried over: ")
    assert "#   no counterpart: " in done.stdout


@pytest.mark.parametrize(
    ("string", "setting", "remark"),
    [
        (V3.replace("512,256,", "512,224,"), "tile=256x128x64", "224x128x64 to .*powers of two"),
        (V3.replace("256,128,", "256,256,"), "tile=128x256x64", "256x256x64 to .*registers"),
        (V3.replace("512,256,", "256,256,"), "warps=8", "4 waves to warps=8: .*registers"),
        (V3.replace("128,64,", "128,128,"), "stages=2", "v4 to stages=2: .*shared memory"),
        (TILE.replace("8,8,4,", "8,4,6,"), "vectors=4x2", "share one width; .*powers of two"),
        (TILE.replace("fp16", "fp32"), "vectors=4x4", "16 bytes, the widest access"),
        (WAVELET.replace("128,64,32,", "16,64,32,"), "tile=64x64x32 warps=4", "64 to 256 rows"),
        (DEPTHWISE.replace("1,6,", "1,32,"), "patch=16", "width 32 to patch=16: .*one of"),
        (XDL.replace("fp16,fp16,Default", "fp8,fp8,Default"), "dtype=fp16 ", "compute types fp8"),
        (SHORT.replace(">", ", 7, 9>"), "flat=true", r"last fields \(7, 9\)"),
        (f"{SHORT} # mine", "flat=true", "CK would skip this line"),
    ],
)
def test_what_is_adapted_comes_with_the_rule_that_it_broke(string, setting, remark):
    (statement,) = statements_of(string, "ck.conf")
    assert setting in str(statement.line)
    assert re.search(remark, "\n".join(statement.port.remarks.lines()))


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        (
            "2,NHWGC,GKYXC,EmptyTuple,NHWGK",
            "3,GNDHWC,GKZYXC,EmptyTuple,GNDHWK",
            "rank=3 layout=GNHWC",
        ),
        ("NHWGC,GKYXC,EmptyTuple,NHWGK", "NGCHW,GKCYX,EmptyTuple,NGKHW", "vectors=4x2 repack=true"),
        ("fp16", "s8", "dtype=int8"),
        ("fp16", "fp32", "dtype=fp32"),
        ("fp16,fp16,false", "bf8,fp8,false", "dtype=fp16_fp8compute"),
        (
            f"EmptyTuple,fp16,{PLAIN}",
            "Tuple(fp16,fp16),fp16,PassThrough,PassThrough,AddClamp",
            "fused=bias_clamp",
        ),
    ],
)
def test_the_signature_is_carried_over(old, new, words):
    assert words in port(V3.replace(old, new)).line


def test_a_weight_gradients_output_type_is_the_weights():
    string = f"{TILE_WEIGHT},0>".replace("fp32,fp16,Empty", "fp32,fp32,Empty")
    assert "dtype=bf16_fp32weight" in port(string.replace("fp16", "bf16")).line


def test_the_files_name_gives_only_what_the_string_does_not_state():
    assert "dtype=bf16 rank=3 layout=NHWGC" in port(SHORT, "ndhwgc_bf16_streamk.conf").line
    assert port(V3, "ndhwgc_bf16.conf").line == FORMS[V3]


@pytest.mark.parametrize(
    ("string", "why"),
    [
        (WAVELET.replace("fp16", "fp32"), "wavelet: dtype cannot be fp32"),
        (V3.replace("fp16", "fp64"), "no data type whose x, w and y are fp64"),
        (V3.replace("NHWGK", "GNHWK"), "no layout NHWGC, GKYXC, GNHWK"),
        (V3.replace("PassThrough,Default", "Gelu,Default"), "no fused operation"),
        (DEPTHWISE.replace("5,2,2,", "11,2,2,"), "filter must be one of"),
        (DEPTHWISE.replace("5,2,2,", "5,1,2,"), "one stride for both axes"),
        ("DeviceGroupedConvFwdMultipleD_Wmma_CShuffle<128, 64, 64>", "fields are not known"),
    ],
)
def test_an_instance_with_no_counterpart_says_why_and_is_no_error(string, why):
    done = invoke("port", "-", stdin=f"{string}\n{V3}\n{V3}")
    assert (done.code, lines_of(done.stdout)) == (0, [FORMS[V3]] * 2)
    assert why in done.stdout.splitlines()[1]
    assert "the same as stdin:2" in done.stdout
    assert done.stderr == "ported 2 of 3; distinct: 1; with no counterpart: 1\n"


@pytest.mark.parametrize(
    "text",
    [
        f"\ufeff; CK's comment\r\n\r\n# {XDL}\r\n\t{V3.replace(',', ' , ')}  \r\n",
        V3.lower(),
        f'"{V3}",',
        f"Perf:   0.0213 ms, 95.2 TFlops, 410.5 GB/s, {V3}",
        f"\x1b[1;36m[Valid]\x1b[0m Perf: 0.02 ms, {V3} (instance 7), SplitK 4",
        f"2 1 0 0 1 0 1 2   1 3 48 24  3 3 20 20 1 1 1 1 1 1 1 1; {V3}; 12.5 ",
        f'"2 1 0 0 1 0 1 1 1 3 48 24 3 20 1 1 1 1";"{V3}";12,5',
        f"[12] {V3} does not support this problem",
        FORMS[V3],
    ],
)
def test_a_line_means_the_same_however_it_was_typed_or_pasted(text):
    assert lines_of(invoke("port", "-", stdin=text.encode()).stdout) == [FORMS[V3]]


@pytest.mark.parametrize(
    ("string", "cause"),
    [
        (V3[:-1], "brackets do not pair up"),
        (V3.replace("Seq(1,32,1,8)", "Seq(1,32,1,8"), "brackets do not pair up"),
        (V3.replace(",false,1>", ">"), "has 50 fields, but this has 48"),
        (XDL.replace(">", ",1>"), "has 49 fields, but this has 50"),
        (SHORT.replace(", 1>", ">"), "the short name of .* has 15 fields, but this has 14"),
        (V3.replace("512,", ","), "field 17 of .* is empty"),
        (V3.replace("512,256", "512,wide"), "m must be a whole number of 1 or more, not 'wide'"),
        (V3.replace("512,", "0,"), "threads must be a whole number of 1 or more"),
        (V3.replace("v4", "v9"), "unknown pipeline 'v9'"),
        (V3.replace("Default", "Filter5x5"), "unknown specialization 'Filter5x5'"),
        (V3.replace("fp16", "fp17"), "unknown type 'fp17'"),
        (V3.replace("NHWGK", "rows"), "'ROWS' is not a layout"),
        (V3.replace("<2,", "<4,"), "unknown rank '4'"),
        (V3.replace("false", "maybe"), "unknown value of direct_load 'maybe'"),
        (f"{TILE_WEIGHT},1>", "has 34 fields, but this has 32"),
        (EXPLICIT.replace("64x32x64", "64x32"), "needs BlkTile: MxNxK"),
        (V3.replace("_V3", "_V7"), "unknown CK instance '.*_V7'"),
    ],
)
def test_a_malformed_line_is_an_error_with_its_number(tmp_path, string, cause):
    (tmp_path / "ck.conf").write_text(f"{XDL}\n# a comment\n{string}\n")
    done = invoke("port", tmp_path / "ck.conf")
    assert (done.code, done.stdout) == (2, "")
    assert re.search(f"ck.conf:3: .*{cause}", done.stderr)


@settings(max_examples=60, deadline=None)
@given(st.sampled_from(list(FORMS)), st.data())
def test_any_changed_field_gives_a_valid_line_or_a_reason(string, data):
    fields = string.split(",")
    value = st.sampled_from(["", "0", "1", "3", "48", "999999", "-1", "true", "bf8", "(", "é"])
    fields[data.draw(st.integers(1, len(fields) - 2))] = data.draw(value)
    try:
        ported = port(",".join(fields))
    except InputError as error:
        assert str(error)
    else:
        assert statements_of(ported.line, "ported") if ported.line else ported.remarks.dropped


def test_config_takes_both_kinds_of_line_and_warns_of_what_it_leaves_out(tmp_path):
    path, unported = tmp_path / "mixed.conf", WAVELET.replace("fp16", "fp32")
    path.write_text(f"{V3}\ngemm tile=16x16x16 dtype=fp16\n{unported}\n")
    done = invoke("instances", "--config", path, "--rank", 2, "--layout", "NHWC", "--dtype", "fp16")
    added = ["gemm-fwd-2d-NHWGC-fp16-256x128x64-w8-s4-v4x2", "gemm-fwd-2d-NHWGC-fp16-16x16x16"]
    assert done.code == 0 and set(added) < set(done.stdout.split())
    assert "mixed.conf:3: no counterpart: the whole instance: wavelet: dtype" in done.stderr
    path.write_text(unported)
    done = invoke("instances", "--config", path)
    assert done.code == 2 and "builds no instance" in done.stderr


@pytest.mark.gpu
def test_ported_instances_of_each_form_run_and_verify(tmp_path):
    (tmp_path / "ck.conf").write_text("\n".join(FORMS))
    shapes = (
        "G=4 N=2 C=8 K=8 input=9x7 filter=3 pad=1",
        "N=2 C=72 K=40 input=9x7 filter=1",
        "G=6 N=2 C=1 K=1 input=19x17 filter=5 stride=2 pad=2 layout=NCHW",
    )
    options = ("--direction", "all", "--dtype", "fp16", "--no-vendor", "--csv", "-")
    options += tuple(word for shape in shapes for word in ("--shape", shape))
    done = ckprof("sweep", "--config", tmp_path / "ck.conf", *options)
    assert done.code == 0, done.stderr
    ported = [row for row in csv_rows(done.stdout) if row["pool"] == "config"]
    assert {row["status"] for row in ported} == {"ok"}
    assert {row["direction"] for row in ported} == {"fwd", "bwd_data", "bwd_weight"}
