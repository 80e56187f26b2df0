"""What only a real card can show of the verifier and the timer."""

import pytest

from faults import CASES, DTYPES, FAULTS, profile_faults
from support import PLUGINS, by_instance, ckprof, csv_rows

pytestmark = pytest.mark.gpu


@pytest.fixture(scope="module")
def streams():
    run = ckprof(
        *("grouped_conv_fwd", "--shape", "N=4 C=64 K=64 input=32x32 filter=1x1", "--dtype", "fp16"),
        *("--plugin", PLUGINS / "streams.py", "--family", "plugin", "--search", "full"),
        *("--device", "cuda", "--no-vendor", "--csv", "-"),
        timeout_s=120,
    )
    assert run.code == 0, run.stderr
    return by_instance(run.stdout)


def test_a_well_behaved_plugin_is_timed_with_no_caveat(streams):
    plain = streams["plain"]
    assert (plain["status"], plain["reason"]) == ("ok", "")
    assert int(plain["launches"]) > 1


def test_a_plugin_that_synchronises_is_timed_without_a_hang(streams):
    row = streams["synchronises"]
    assert row["status"] == "ok"
    assert "synchronises" in row["reason"]
    # The device works for about 0.36 ms and the host adds up to about 0.1 ms. A time that counted
    # a second launch, or the delay that holds the stream, would be twice the plain one or more.
    assert 0.97 < float(row["time_us"]) / float(streams["plain"]["time_us"]) < 1.6


@pytest.mark.parametrize("name", ["side_stream", "side_stream_never_joined", "side_stream_joined"])
def test_work_on_a_side_stream_gains_nothing(streams, name):
    assert float(streams[name]["time_us"]) > 0.97 * float(streams["plain"]["time_us"])


@pytest.mark.parametrize("name", ["side_stream", "side_stream_never_joined"])
def test_work_left_on_a_side_stream_is_named_and_does_not_win(streams, name):
    assert "another stream" in streams[name]["reason"]
    assert streams[name]["best"] == "0"


def test_the_timer_passes_its_own_checks():
    run = ckprof("device", "--device", "cuda")
    assert run.code == 0, run.stdout + run.stderr
    for check in ("empty launch", "copy of", "cold slower than hot", "CUPTI trace"):
        lines = [line for line in run.stdout.splitlines() if line.startswith(check)]
        assert lines and all(" ok " in line for line in lines), run.stdout


def test_every_fault_is_caught_on_the_card():
    run, rows = profile_faults("cuda")
    assert run.code == 1
    for name, dtype in CASES:
        row = rows[name, dtype]
        assert row["status"] == "wrong" and FAULTS[name] in row["reason"], row
    winners = {key for key, row in rows.items() if row["best"] == "1"}
    assert winners == {("sound", dtype) for dtype in DTYPES}


def test_a_problem_larger_than_the_card_is_a_quick_no_memory_row():
    # 512 GiB each for x and y. A plugin accepts it, whatever the pools' offsets can reach.
    run = ckprof(
        *("grouped_conv_fwd", "--shape", "N=4096 C=64 K=64 input=1024x1024 filter=1x1"),
        *("--plugin", PLUGINS / "faulty.py", "--instance", "sound"),
        *("--device", "cuda", "--csv", "-"),
        timeout_s=45,
    )
    assert run.code == 1
    (row,) = csv_rows(run.stdout)
    assert row["status"] == "no_memory" and "GiB" in row["reason"]


@pytest.mark.parametrize(
    "head",
    [
        "clamp 1 1 0",
        "bias_clamp 2 1 0",
        "bias_bnorm_clamp 0 1 0",
        "bilinear 3 1 0",
        "dynamic_op 2 1 0",
        "convscale_add 0 0 0",
        "outelementop 7 5 1",
        "scaleadd_scaleadd_relu_wmma 2 0 1",
    ],
    ids=lambda head: head.split()[0],
)
def test_each_fused_operation_runs_from_ckprofilers_arguments(head, tmp_path):
    words = f"grouped_conv_fwd_{head} 1 2 0 1  2  2 3 80 48  3 3  17 11  1 2  1 1  2 2  0 0"
    run = ckprof(*words.split(), "--device", "cuda", "--csv", tmp_path / "rows.csv")
    assert run.code == 0, run.stderr
    rows = csv_rows(tmp_path / "rows.csv")
    assert {(row["status"], bool(row["fused"])) for row in rows} == {("ok", True)}
    assert next(row["instance"] for row in rows if row["best"] == "1") in run.stdout
