"""cuDNN's API log. The records are from cuDNN 9.19 on an H100, under torch 2.11 and JAX."""

import pytest

from ckprof.ops import InputError
from ckprof.profiler.shapes import limits
from support import ROOT, csv_rows

CAPTURED = ROOT / "tests" / "shapes" / "captured"
BACKEND = (CAPTURED / "cudnn_backend.log").read_text()
LEGACY = (CAPTURED / "cudnn_legacy.log").read_text()
FORWARD = BACKEND.partition("\n\n")[0] + "\n\n"
SIZES = "N=2 C=16 K=24 input=14x18 filter=3x3"


def summary(problems):
    return [f"{p.signature} {p.shape_text} x{p.count}" for p in problems]


def with_engine(number):
    return FORWARD.replace("engine_id: type=int; val=47", f"engine_id: type=int; val={number}")


def test_the_backend_api_gives_one_call_for_each_execution(read):
    assert summary(read(BACKEND)) == [
        f"fwd 2d NHWGC fp16 {SIZES} pad=1 x1",
        f"bwd_data 2d NHWGC fp16 {SIZES} pad=1 x1",
        f"bwd_weight 2d NHWGC fp16 {SIZES} stride=2x1 pad=1 x1",
    ]


@pytest.mark.parametrize(("math", "dtype"), [("DEFAULT", "tf32"), ("FMA", "fp32")])
def test_the_older_api_is_read_with_its_math_type(read, math, dtype):
    text = LEGACY.replace("DEFAULT_MATH", f"{math}_MATH").replace("TENSOR_OP_MATH", f"{math}_MATH")
    assert sorted(summary(read(text * 2))) == [
        f"{direction} 2d NHWGC {dtype} N=4 C=32 K=64 input=12x10 filter=3x3 pad=1 x2"
        for direction in ("bwd_data", "bwd_weight", "fwd")
    ]


@pytest.mark.parametrize(("cores", "dtype"), [("true", "tf32"), ("false", "fp32")])
def test_groups_layout_and_tf32_follow_from_the_tensors_and_the_engine(read, cores, dtype):
    changes = {"[24,16,3,3]": "[24,4,3,3]", "[144,1,48,16]": "[36,9,3,1]", "HALF": "FLOAT"}
    changes |= {"[4032,1,288,16]": "[4032,252,18,1]", "[6048,1,432,24]": "[6048,252,18,1]"}
    text = FORWARD.replace("CORE: type=bool; val=true", f"CORE: type=bool; val={cores}")
    for old, new in changes.items():
        text = text.replace(old, new)
    assert summary(read(text)) == [
        f"fwd 2d NGCHW_GKCYX {dtype} G=4 N=2 C=4 K=6 input=14x18 filter=3x3 pad=1 x1"
    ]


def test_the_trials_of_a_search_are_no_calls(shapes):
    search = "".join(with_engine(number) * 2 for number in (1, 2, 3))
    done = shapes("-", stdin=search + with_engine(2) * 5 + with_engine(4))
    assert [row["count"] for row in csv_rows(done.stdout)] == ["6"]
    assert f"{6 * FORWARD.count('!'):,} lines of cuDNN's algorithm search" in done.stderr


def test_each_process_has_its_own_plan(read):
    other = with_engine(1).replace("Process=", "Process=1")
    assert [problem.count for problem in read((FORWARD + other) * 3)] == [6]


def test_what_surrounds_the_records_changes_nothing(read):
    lines = "".join(f"[rank0]: {line}\r\n" for line in BACKEND.splitlines())
    assert summary(read(f"N=8 C=3\n{lines}loss 0.25\n")) == summary(read(BACKEND))


def test_a_log_that_ends_inside_a_record_gives_the_others(shapes):
    done = shapes("-", stdin=FORWARD + FORWARD[:1500])
    assert [row["count"] for row in csv_rows(done.stdout)] == ["1"]
    assert "which is cut short" in done.stderr


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("[2,24,14,18]", "[2,24,14,19]", "y has the sizes"),
        ("[24,16,3,3]", "[24,16,3]", "do not fit a 2D convolution"),
        ("dilationA", "other", "has no dilationA"),
        ("HALF", "DOUBLE", "lacks .* the type DOUBLE"),
    ],
)
def test_a_record_that_cannot_be_read_is_an_error(read, old, new, cause):
    with pytest.raises(InputError, match=f"list.*{cause}"):
        read(FORWARD.replace(old, new))


def test_an_endless_record_is_refused(read, monkeypatch):
    monkeypatch.setattr(limits, "RECORD_LINES", 10)
    with pytest.raises(InputError, match="list:1: the record passes the limit of 10 lines"):
        read(FORWARD)
