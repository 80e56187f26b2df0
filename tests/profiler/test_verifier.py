"""Deliberately faulty instances, put to the verifier through the command."""

import shlex

import pytest

from faults import CASES, DTYPES, FAULTS, profile_faults
from support import by_instance, ckprof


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
