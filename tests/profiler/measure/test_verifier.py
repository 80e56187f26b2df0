"""Deliberately faulty instances, put to the verifier through the command."""

import shlex

import pytest

from ckprof.profiler import profile
from faults import CASES, DTYPES, FAULTS, profile_faults
from support import PLUGINS, by_instance, ckprof, csv_rows


@pytest.fixture(scope="module")
def profiled():
    return profile_faults("cpu")


@pytest.mark.parametrize(("name", "dtype"), CASES)
def test_a_fault_is_caught_and_named(profiled, name, dtype):
    run, rows = profiled
    row = rows[name, dtype]
    assert row["status"] == "wrong"
    assert FAULTS[name] in row["reason"]
    assert (row["best"], row["time_us"], row["speedup"]) == ("0", "", "")
    assert f"wrong: {name} on " in run.stderr


def test_only_the_sound_instance_wins_and_the_run_fails(profiled):
    run, rows = profiled
    assert run.code == 1
    passed = {key: row["best"] for key, row in rows.items() if row["status"] == "ok"}
    assert passed == {("sound", dtype): "1" for dtype in DTYPES}


def test_the_command_in_a_wrong_row_repeats_the_failure(profiled):
    run, rows = profiled
    row = rows["drops_a_border_tap", "fp16"]
    assert row["command"] in run.stderr
    again = ckprof(*shlex.split(row["command"])[1:], "--csv", "-")
    assert again.code == 1
    (repeated,) = by_instance(again.stdout).values()
    assert (repeated["instance"], repeated["reason"]) == (row["instance"], row["reason"])
    assert repeated["best"] == "0"


def test_a_sum_too_long_to_be_exact_in_its_type_is_still_judged_rightly():
    faults = ("drops_a_border_tap", "drops_one_channel_of_one_tap", "sums_in_bf16")
    run = ckprof(
        *("grouped_conv_fwd", "--shape", "N=1 C=4096 K=3 input=12x12 filter=3x3 pad=1"),
        *("--dtype", "bf16,fp32", "--device", "cpu", "--cache", "hot", "--csv", "-"),
        *("--plugin", PLUGINS / "faulty.py"),
        *(f"--instance={name}" for name in ("sound", *faults)),
    )
    rows = csv_rows(run.stdout)
    assert len(rows) == 8, run.stderr
    for row in rows:
        assert row["status"] == ("wrong" if row["instance"] in faults else "ok"), row
        assert row["vendor_us"], row["vendor_note"]


NEARLY_RIGHT = ("--plugin", PLUGINS / "nearly_right.py", "--family", "plugin", "--device", "cpu")
QUICKLY = ("--no-vendor", "--cache", "hot", "--csv", "-")
SMALL = "G=2 N=2 C=16 K=8 input=8x8 filter=3 pad=1"


def test_kernels_that_are_right_only_on_easy_data_are_wrong():
    types = ("--dtype", "int8,bf16,fp16,tf32,fp8")
    long_sum = "N=8 C=4 K=3 input=256x256 filter=1 direction=bwd_weight"
    rows = csv_rows(ckprof("sweep", "--shape", SMALL, *types, *NEARLY_RIGHT, *QUICKLY).stdout)
    rows += csv_rows(ckprof("sweep", "--shape", long_sum, *NEARLY_RIGHT, *QUICKLY).stdout)
    assert len({row["instance"] for row in rows}) == 12
    for row in rows:
        assert row["status"] == ("ok" if row["instance"] == "right" else "wrong"), row
        assert not row["waived"]


def test_a_waived_check_alone_is_skipped_and_the_row_says_so():
    table = profile(
        SMALL,
        dtype="tf32",
        waive=["nonfinite", "Rounding"],
        **{"plugin": PLUGINS / "nearly_right.py", "family": "plugin"},
        **{"device": "cpu", "vendor": False, "cache": "hot"},
    ).set_index("instance")
    assert dict(table.status) == {
        "right": "ok",
        "truncates_to_tf32": "ok",
        "goes_through_fp16": "wrong",
    }
    row = table.loc["truncates_to_tf32"]
    assert row.waived == "rounding,nonfinite" and f"waive={row.waived}" in row.settings.split()
    again = ckprof(*shlex.split(row.command)[1:])
    assert again.code == 0 and "waived checks: rounding,nonfinite" in again.stdout


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("--waive nan", "unknown check 'nan'; choose from exact, real"),
        ("--waive range --no-verify", "--waive has none to skip"),
        ("--waive exact --waive real", "one of exact and real must stay"),
    ],
)
def test_a_waiver_that_makes_no_sense_is_refused(words, cause):
    run = ckprof("grouped_conv_fwd", "--shape", SMALL, *words.split())
    assert run.code == 2 and cause in run.stderr
