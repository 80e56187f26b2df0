"""Deliberately faulty instances, put to the verifier through the command."""

import shlex

import pytest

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
