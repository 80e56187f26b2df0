"""An instance that takes its process down is one row, and the sweep goes on."""

from xml.etree import ElementTree

import pytest

from support import PLUGINS, by_instance, ckprof, csv_rows
from sweeping import ONE_THREAD, assert_each_once, shapes_file, sweep

FATAL = {
    "segfaults": ("crashed", "killed by SIGSEGV"),
    "hangs": ("timeout", "no result within 5 s"),
    "exits": ("crashed", "exited with status 0"),
    "runs_out_of_memory": ("no_memory", "can't allocate"),
    "aborts_in_the_final": ("crashed", "killed by SIGABRT"),
    "fails_to_compile": ("crashed", "no such name: y"),
}
SHAPES = """name,N,K,C,filter,input
faults,1,4,4,1,6x6
huge,65536,1024,1024,1,1024x1024
last,2,4,4,1,6x6
"""


@pytest.fixture(scope="module")
def fatal_run(tmp_path_factory):
    junit = tmp_path_factory.mktemp("faults") / "junit.xml"
    options = ("--timeout", 5, "--search", "full", "--csv", "-", "--junit", junit)
    run = ckprof(*sweep("-", *options, plugin=PLUGINS / "fatal.py"), stdin=SHAPES, env=ONE_THREAD)
    return run, csv_rows(run.stdout), junit


@pytest.mark.parametrize("instance", FATAL)
def test_a_fault_is_one_row_with_its_status_and_reason(fatal_run, instance):
    run, rows, _ = fatal_run
    (row,) = [row for row in rows if row["instance"] == instance]
    status, reason = FATAL[instance]
    assert (row["status"], row["best"], row["time_us"]) == (status, "0", "")
    assert reason in row["reason"]
    assert f"{status}: {instance} on faults" in run.stderr


def test_the_instances_and_problems_after_a_fault_are_measured(fatal_run):
    run, rows, _ = fatal_run
    for name in ("faults", "last"):
        sound = [r for r in rows if r["name"] == name and r["instance"].startswith("after_")]
        assert [row["status"] for row in sound] == ["ok"] * 5
        assert all(row["time_us"] and row["vendor_us"] for row in sound)
        assert sum(row["best"] == "1" for row in sound) == 1
    assert run.code == 1
    assert "Traceback" not in run.stderr


def test_a_problem_that_does_not_fit_is_one_no_memory_row(fatal_run):
    (row,) = [row for row in fatal_run[1] if row["name"] == "huge"]
    assert (row["status"], row["instance"]) == ("no_memory", "")


def test_what_a_plugin_prints_stays_out_of_the_results(fatal_run):
    run = fatal_run[0]
    assert "a plugin's own output" in run.stderr
    assert "a plugin's own output" not in run.stdout


def test_junit_has_a_case_for_each_row_and_fails_the_faults(fatal_run):
    _, rows, junit = fatal_run
    cases = list(ElementTree.parse(junit).iter("testcase"))
    assert len(cases) == len(rows)
    failed = {case.get("name") for case in cases if case.find("failure") is not None}
    assert failed == {*FATAL, "any instance"}


def test_a_device_that_cannot_be_reopened_blames_no_instance(tmp_path):
    plugin = tmp_path / "once.py"
    plugin.write_text(f"{(PLUGINS / 'gated.py').read_text()}\n(GATES / 'refuse').touch()\n")
    (tmp_path / "p2.crash").touch()
    results = tmp_path / "all.csv"
    arguments = sweep(shapes_file(tmp_path, 3), "--csv", results, plugin=plugin)
    run = ckprof(*arguments, env={**ONE_THREAD, "GATES": tmp_path})
    assert run.code == 1
    assert "no new worker could be started" in run.stderr and "--resume" in run.stderr
    assert_each_once(results, 1)


@pytest.mark.gpu
def test_an_illegal_access_and_a_hang_on_the_card_are_one_row_each():
    run = ckprof(
        *("grouped_conv_fwd", "--shape", "N=2 C=16 K=16 input=8x8 filter=1x1", "--dtype", "fp32"),
        *("--plugin", PLUGINS / "fatal_on_gpu.py", "--family", "plugin", "--no-vendor"),
        *("--device", "cuda", "--timeout", 8, "--csv", "-"),
        timeout_s=120,
    )
    rows = by_instance(run.stdout)
    assert {name: row["status"] for name, row in rows.items()} == {
        "makes_an_illegal_access": "crashed",
        "hangs": "timeout",
        "sound": "ok",
    }, run.stderr
    assert "illegal memory access" in rows["makes_an_illegal_access"]["reason"]
    assert (run.code, rows["sound"]["best"]) == (1, "1")
