"""torch's profiler traces, and the snippet in its cuDNN errors."""

import gzip
import json
import tracemalloc

import pytest
import torch
from torch._prims_common import suggest_memory_format

from ckprof.ops import InputError
from ckprof.profiler import read_shapes
from ckprof.profiler.shapes import limits
from ckprof.profiler.shapes.tensors import is_channels_last
from support import ROOT, csv_rows

CASES = ROOT / "tests" / "shapes" / "cases"
TRACE = (CASES / "torch_trace.json").read_text()
SNIPPET = (CASES / "torch_cudnn_error.txt").read_text()
FORWARD = next(e for e in json.loads(TRACE)["traceEvents"] if e["name"] == "aten::convolution")


def trace_of(*events):
    return json.dumps({"traceEvents": events})


def changed(**columns):
    return FORWARD | {
        "args": FORWARD["args"] | {k.replace("_", " "): v for k, v in columns.items()}
    }


def profiled(path, step, record_shapes=True):
    with torch.profiler.profile(
        activities=[torch.profiler.ProfilerActivity.CPU], record_shapes=record_shapes
    ) as profile:
        step()
    profile.export_chrome_trace(str(path))
    return path


def test_a_training_step_gives_each_gradient_that_it_computes(tmp_path):
    model = torch.nn.Sequential(
        torch.nn.Conv1d(4, 6, 3, padding="same"),
        torch.nn.ConvTranspose1d(6, 8, 3, stride=2, padding=1, output_padding=1, groups=2),
    )

    def steps():
        for _ in range(3):
            with torch.autocast("cpu", torch.bfloat16):
                model(torch.ones(2, 4, 9)).sum().backward()

    problems = read_shapes(profiled(tmp_path / "trace.json.gz", steps))
    first, second = "N=2 C=4 K=6 input=9 filter=3", "G=2 N=2 C=4 K=3 input=18 filter=3 stride=2"
    assert [(p.direction, p.shape_text.removesuffix(" pad=1")) for p in problems] == [
        ("fwd", first),
        ("bwd_data", second),
        ("fwd", second),
        ("bwd_weight", second),
        ("bwd_weight", first),
    ]
    assert {(p.dtype, p.layout, p.count) for p in problems} == {("bf16", "NGCHW_GKCYX", 3)}


def test_a_trace_without_shapes_says_how_to_get_them(tmp_path):
    ones = torch.ones(1, 1, 3)
    path = profiled(tmp_path / "trace.json", lambda: torch.conv1d(ones, ones), record_shapes=False)
    with pytest.raises(
        InputError, match=r"event \d+: aten::convolution has no sizes.*record_shapes"
    ):
        read_shapes(path)


@pytest.mark.parametrize(
    "sizes", [(2, 3, 4, 5), (2, 1, 4, 5), (2, 3, 1, 1), (2, 1, 1, 1), (1, 3, 1, 5), (2, 3, 4, 1, 5)]
)
def test_channels_last_is_told_as_torch_tells_it(sizes):
    last = torch.channels_last if len(sizes) == 4 else torch.channels_last_3d
    tensors = [torch.empty(sizes), torch.empty(sizes, memory_format=last)]
    for x in (*tensors, tensors[1][..., ::2], tensors[1].transpose(2, 3)):
        assert is_channels_last(x.shape, x.stride()) == (suggest_memory_format(x) == last)


@pytest.mark.parametrize(
    "content",
    [
        gzip.compress(TRACE.encode()),
        ("\ufeff" + TRACE.replace("\n", "\r\n")).encode(),
        json.dumps(json.loads(TRACE), indent=2, sort_keys=True).encode(),
        TRACE.replace("\n", " " * 200_000).encode(),
        TRACE.replace('"Ev Idx": 68', f'"id": {"9" * 50_000}').encode(),
        TRACE.encode().replace(b"mkldnn", b"\xff"),
    ],
    ids=["gzip", "windows", "sorted", "one line", "long number", "bad byte"],
)
def test_a_trace_is_read_however_it_was_saved(shapes, content):
    assert shapes("-", stdin=content).stdout == shapes("-", stdin=TRACE).stdout != ""


def test_any_source_may_be_gzipped(read):
    assert read(gzip.compress(SNIPPET.encode())) == read(SNIPPET)


def test_calls_on_other_threads_count_and_nested_ones_do_not(read):
    inner = FORWARD | {"ts": FORWARD["ts"] + 1, "dur": 5}
    script = inner | {"name": "aten::_convolution", "ts": 0}
    events = FORWARD, inner | {"tid": 2}, inner, script, FORWARD | {"cat": "user_annotation"}
    assert [problem.count for problem in read(trace_of(*events))] == [3]


@pytest.mark.parametrize(("allowed", "dtype"), [("True", "tf32"), ("False", "fp32")])
@pytest.mark.parametrize("gradients_first", [False, True])
def test_cudnns_event_says_whether_a_call_and_its_gradients_are_tf32(
    read, allowed, dtype, gradients_first
):
    inputs = ["", "", "[1, 2]", "[2, 1]", "[1, 1]", "4", "False", "False", allowed]
    cudnn = changed(Concrete_Inputs=inputs) | {"name": "aten::cudnn_convolution", "dur": 5}
    backward = next(e for e in json.loads(TRACE)["traceEvents"] if "backward" in e["name"])
    events = (backward, FORWARD, cudnn) if gradients_first else (FORWARD, cudnn, backward)
    problems = read(trace_of(*events))
    assert [(problem.dtype, problem.count) for problem in problems] == [(dtype, 1)] * 3


def test_what_ckprof_lacks_is_left_out_and_what_is_missing_is_noted(shapes):
    events = changed(Input_type=["double"] * 3), changed(Input_Strides=None)
    done = shapes("-", stdin=trace_of(*events, FORWARD | {"name": "quantized::conv2d"}))
    assert [row["layout"] for row in csv_rows(done.stdout)] == ["NGCHW_GKCYX"]
    assert "lacks the type double (1)" in done.stderr
    assert "ignored quantized::conv2d, the layout (the trace has no strides: NCHW)" in done.stderr


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (TRACE[:2000], "is cut short or is not valid JSON after event 3"),
        (gzip.compress(TRACE.encode())[:-20], "is a damaged or incomplete gzip file"),
        (trace_of(), "has no aten::convolution"),
        (trace_of(3, changed(Input_Dims=[[1], "x"])), "event 2: it is not as torch writes it"),
        (trace_of(changed(Input_Dims=[[1, 4, 1, 1], [4, 1, 9, 9]])), "event 1: the filter is larg"),
        ('{"traceEvents": [' + "[" * 100_000, "1,000 levels of nesting"),
        ('{"traceEvents": ["' + "x" * limits.EVENT_BYTES, "limit of 10,000,000 bytes"),
    ],
    ids=range(7),
)
def test_a_bad_trace_is_named_with_the_cause(read, content, cause):
    with pytest.raises(InputError, match=f"list.*{cause}"):
        read(content)


def test_the_limit_is_on_unpacked_bytes(read, monkeypatch):
    monkeypatch.setattr(limits, "SOURCE_BYTES", len(TRACE) - 1)
    with pytest.raises(InputError, match="larger than the limit"):
        read(gzip.compress(TRACE.encode()))


def test_a_trace_is_never_held_in_memory(saved):
    other = {"name": "kernel", "args": {"text": "x" * 2000}}
    path = saved(trace_of(*[FORWARD, other] * 2000))
    read_shapes(CASES / "torch_trace.json")
    tracemalloc.start()
    try:
        (problem,) = read_shapes(path)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert (problem.count, peak < path.stat().st_size / 4) == (2000, True)


@pytest.mark.parametrize(
    ("word", "allowed", "dtype"),
    [("float", "True", "tf32"), ("float", "False", "fp32"), ("unsupported", "True", "bf16")],
)
def test_a_snippets_type_follows_allow_tf32(read, word, allowed, dtype):
    text = SNIPPET.replace("half", word).replace("tf32 = True", f"tf32 = {allowed}")
    text = text.replace(".to(memory_format=torch.channels_last)", "")
    assert {(p.dtype, p.layout) for p in read(text)} == {(dtype, "NGCHW_GKCYX")}


@pytest.mark.parametrize(
    "text",
    [
        "".join(f"[rank3]: {line}" for line in SNIPPET.splitlines(keepends=True)),
        " ".join(SNIPPET.split()),
        SNIPPET.replace("stride=[2, 1]", "stride=[2, 1, 0]"),
        f"    y = f(input=x, k=3)\n```\n{SNIPPET}```\n    dimA = 3, 10, 14, 22,\n1 2 3 4\n",
    ],
)
def test_a_snippet_is_found_in_what_surrounds_it(read, text):
    assert read(text) == read(SNIPPET)


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [("Conv2d(10", "Conv2d(12", "does not fit"), (" stride=", "\n stride=", "on one line")],
)
def test_a_damaged_snippet_is_an_error(read, old, new, cause):
    with pytest.raises(InputError, match=f"list:4: .*{cause}"):
        read(SNIPPET.replace(old, new))
