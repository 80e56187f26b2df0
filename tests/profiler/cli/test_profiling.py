"""The `--shape` and `--shapes` forms: their rows, their tables, and the effect of each option."""

import shlex
import statistics
from datetime import datetime

import pytest

from ckprof.instances.library.registry import registered
from ckprof.ops import Signature
from support import NO_GPU, PLUGINS, by_instance, ckprof, csv_rows, without

# The public format, in its order.
COLUMNS = (
    "name best status time_us vendor_us speedup saved_us count tflops gb_s floor_us instance"
    " split_k G N K C filter input stride dilation left_pad right_pad direction dtype layout fused"
    " family pool reason margin_pct noise_pct samples launches host_us registers spill_bytes"
    " shared_bytes vendor_note workspace_bytes deterministic max_error throttled device cache"
    " settings versions label timestamp command code waived format"
)
SMALL = "G=2 N=2 C=3 K=5 input=9x8 filter=3x2 stride=2x1 left_pad=1x0 right_pad=1x1"
SHAPES = "name,N,C,K,filter,input\npoint,1,6,4,1x1,8x8\nvolume,1,1,2,2x2x2,4x5x6\n"


def paced(*options):
    """The instances of plugins/paced.py, whose order is known."""
    return ckprof(
        *("grouped_conv_fwd", "--shape", "N=1 C=1 K=1 input=8x8 filter=1x1", "--dtype", "fp32"),
        *("--plugin", PLUGINS / "paced.py", "--device", "cpu", *options),
    )


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    """One shape with every default, on a machine that has neither a GPU nor Triton."""
    folder = tmp_path_factory.mktemp("plain")
    env = NO_GPU | without(folder, "triton")
    run = ckprof("grouped_conv_fwd_tile", "--shape", SMALL, "--csv", folder / "all.csv", env=env)
    assert run.code == 0, run.stderr
    return run, csv_rows(folder / "all.csv")


def test_with_no_gpu_the_cpu_instances_are_profiled_and_it_says_so(plain):
    run, rows = plain
    assert "no GPU was found" in run.stderr
    assert len({row["family"] for row in rows}) >= 2
    for row in rows:
        assert (row["status"], row["dtype"], row["layout"]) == ("ok", "bf16", "NHWGC")
        assert row["device"].startswith("CPU") and row["family"].startswith("cpu")


def test_a_row_has_the_public_columns_and_its_figures_agree(plain):
    _, rows = plain
    flops = 2 * 2 * 2 * 5 * 3 * (5 * 8) * (3 * 2)
    size = 2 * (2 * 2 * 3 * 9 * 8 + 2 * 5 * 3 * 3 * 2 + 2 * 2 * 5 * 5 * 8)
    for row in rows:
        assert " ".join(row) == COLUMNS
        time_us = float(row["time_us"])
        assert float(row["tflops"]) == pytest.approx(flops / time_us / 1e6, rel=1e-3)
        assert float(row["gb_s"]) == pytest.approx(size / time_us / 1e3, rel=1e-3)
        assert float(row["speedup"]) == pytest.approx(float(row["vendor_us"]) / time_us, rel=1e-3)
        assert float(row["saved_us"]) == pytest.approx(float(row["vendor_us"]) - time_us, abs=0.1)
        assert 0 < float(row["floor_us"]) < time_us
        assert 0 < float(row["max_error"]) < 0.02
        assert row["vendor_note"].endswith("; timed with a padded copy of the input")
        assert (row["cache"], row["format"]) == ("cold", "2")
        assert "torch=" in row["versions"]
        assert datetime.fromisoformat(row["timestamp"]).tzinfo


def test_one_shape_prints_its_ranking_and_the_fastest_is_best(plain):
    run, rows = plain
    best, second, *others = ranked = sorted(rows, key=lambda row: float(row["time_us"]))
    assert [row["best"] for row in ranked] == ["1", "0"] + ["0"] * len(others)
    lead = 100 * (float(second["time_us"]) / float(best["time_us"]) - 1)
    assert float(best["margin_pct"]) == pytest.approx(lead, rel=1e-2, abs=0.01)
    printed = [line.split()[0] for line in run.stdout.splitlines() if line.startswith("cpu_")]
    assert printed == [row["instance"] for row in ranked]
    assert f"best: {best['instance']}" in run.stdout
    assert "\x1b" not in run.stdout + run.stderr


def test_a_shape_file_prints_each_winner_under_the_overrides(tmp_path):
    (tmp_path / "shapes.csv").write_text(SHAPES)
    (tmp_path / "all.csv").write_text("old results\n")
    run = ckprof(
        *("grouped_conv_fwd", "--shapes", "shapes.csv", "--device", "cpu", "--cache", "hot"),
        *("--dtype", "fp16,fp32", "--layout", "nchw", "--batch", "3", "--label", "a, b"),
        *("--csv", "all.csv", "--best-csv", "best.csv", "--overwrite"),
        cwd=tmp_path,
    )
    assert run.code == 0, run.stderr
    assert "no GPU" not in run.stderr
    rows, winners = csv_rows(tmp_path / "all.csv"), csv_rows(tmp_path / "best.csv")
    assert winners == [row for row in rows if row["best"] == "1"]
    assert [(row["name"], row["dtype"]) for row in winners] == [
        (name, dtype) for name in ("point", "volume") for dtype in ("fp16", "fp32")
    ]
    assert len(rows) > len(winners)
    for row in rows:
        assert (row["N"], row["layout"], row["label"]) == ("3", "NGCHW_GKCYX", "a, b")
        assert f"-NGCHW_GKCYX-{row['dtype']}" in row["instance"]
    lines = run.stdout.splitlines()
    for row in winners:
        assert any(line.startswith(row["name"]) and row["instance"] in line for line in lines)
    mean = statistics.geometric_mean(float(row["speedup"]) for row in winners)
    printed = float(run.stdout.partition("geometric mean ")[2].partition(",")[0])
    assert printed == pytest.approx(mean, abs=0.002)


@pytest.fixture(scope="module")
def quick():
    run = paced(
        *("--family", "plugin", "--family", "tidy", "--exclude", "hangs", "--exclude", "only*"),
        *("--csv", "-"),
    )
    return run, by_instance(run.stdout)


def test_the_filters_choose_and_a_csv_on_stdout_is_alone_there(quick):
    run, rows = quick
    assert list(rows) == ["quick", "sleeps_20_ms", "does_nothing", "slow_to_prepare"]
    assert "paced is loaded" in run.stderr
    assert (rows["quick"]["pool"], rows["quick"]["deterministic"]) == ("plugin", "0")
    assert rows["slow_to_prepare"]["workspace_bytes"] == "1000"


def test_the_fastest_instance_is_not_best_when_it_is_wrong(quick):
    run, rows = quick
    assert (run.code, rows["does_nothing"]["status"]) == (1, "wrong")
    assert [name for name, row in rows.items() if row["best"] == "1"] == ["quick"]


def test_the_launch_is_timed_and_its_preparation_is_not(quick):
    _, rows = quick
    assert 20_000 <= float(rows["sleeps_20_ms"]["time_us"]) < 200_000
    assert 4_000 <= float(rows["slow_to_prepare"]["time_us"]) < 100_000


def test_a_full_search_and_a_hot_cache_and_no_vendor_each_show(quick):
    _, usual = quick
    run = paced(
        *("--family", "plugin", "--exclude", "[hod]*", "--search", "full", "--cache", "hot"),
        *("--no-vendor", "--csv", "-"),
    )
    rows = by_instance(run.stdout)
    assert run.code == 0, run.stderr
    assert int(usual["sleeps_20_ms"]["samples"]) == 3 < int(rows["sleeps_20_ms"]["samples"])
    # Flushing evicts the interpreter too, which makes so small a launch several times slower.
    assert float(rows["quick"]["time_us"]) < float(usual["quick"]["time_us"])
    assert usual["quick"]["vendor_us"] and not rows["quick"]["vendor_us"]
    assert "--no-vendor" in rows["quick"]["vendor_note"]
    assert rows["quick"]["settings"] != usual["quick"]["settings"]


def test_without_verification_only_the_chosen_data_is_run_and_the_command_repeats_that():
    run = paced(
        *("--instance", "only_on_zeros", "--data", "zeros", "--no-verify", "--no-vendor"),
        *("--cache", "hot", "--seed", "7", "--csv", "-"),
    )
    assert run.code == 0 and "flatters the time" in run.stderr
    (row,) = csv_rows(run.stdout)
    assert (row["status"], row["best"], row["max_error"]) == ("unverified", "1", "")
    again = ckprof(*shlex.split(row["command"])[1:], "--csv", "-")
    (repeated,) = csv_rows(again.stdout)
    for column in ("instance", "status", "input", "dtype", "settings", "command"):
        assert repeated[column] == row[column]


def test_an_instance_that_outlasts_the_timeout_gets_a_timeout_row():
    run = paced("--instance", "hangs", "--timeout", "0.5", "--no-vendor", "--csv", "-")
    (row,) = csv_rows(run.stdout)
    assert (run.code, row["status"], row["best"]) == (1, "timeout", "0")
    assert "0.5 s" in row["reason"]


def test_list_instances_shows_what_the_constraints_leave():
    run = paced("--list-instances", "--deterministic", "--max-workspace", "999")
    assert run.code == 0, run.stderr
    indices, names = zip(*map(str.split, run.stdout.splitlines()), strict=True)
    assert indices == tuple(f"[{index}]" for index in range(len(names)))
    assert all(name.startswith("cpu_") for name in names)


def test_a_problem_too_large_or_with_no_instance_gets_one_row_and_the_rest_still_runs():
    run = ckprof(
        *("sweep", "--shape", "name=huge N=65536 C=512 K=512 input=1024x1024 filter=1x1"),
        *("--shape", "name=backward direction=bwd_data N=1 C=2 K=2 input=4x4 filter=1x1"),
        *("--shape", "name=fine N=1 C=2 K=2 input=4x4 filter=1x1"),
        *("--family", "plugin", "--plugin", PLUGINS / "faulty.py", "--instance", "sound"),
        *("--device", "cpu", "--cache", "hot", "--no-vendor", "--csv", "-"),
        timeout_s=120,
    )
    assert run.code == 1 and "Traceback" not in run.stderr
    huge, backward, fine = csv_rows(run.stdout)
    assert (huge["status"], huge["instance"], huge["best"]) == ("no_memory", "", "0")
    assert "GiB" in huge["reason"]
    assert (backward["status"], backward["instance"]) == ("unsupported", "")
    assert "registered for fwd" in backward["reason"]
    assert (fine["status"], fine["best"]) == ("ok", "1")


def test_the_interpreter_verifies_a_pool_and_a_config_in_fp16_and_reports_no_time(tmp_path):
    pytest.importorskip("triton")
    (tmp_path / "mine.conf").write_text("gemm tile=16x16x16 warps=1 stages=7\n")
    # One of the pool is enough here: each takes seconds.
    tile = registered("tile", Signature(dtype="fp16"))
    one = next(i.name for i in tile if i.family == "gemm" and "-Filter" not in i.name)
    run = ckprof(
        *("grouped_conv_fwd", "--shape", "N=1 C=16 K=16 input=5x5 filter=3x3", "--pool", "tile"),
        *("--config", tmp_path / "mine.conf", "--instance", "*-16x16x16-w1-s7", "--instance", one),
        *("--device", "interpreter", "--csv", "-"),
    )
    assert run.code == 0, run.stderr
    assert "nothing is timed" in run.stderr
    rows = csv_rows(run.stdout)
    assert [row["pool"] for row in rows] == ["tile", "config"]
    for row in rows:
        assert (row["status"], row["dtype"], row["best"]) == ("ok", "fp16", "0")
        assert row["time_us"] == row["vendor_us"] == row["tflops"] == ""
