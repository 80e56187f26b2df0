"""--devices. Real workers on the CPU stand in for GPUs, and scripted stations for rare losses."""

import threading
from dataclasses import replace

import psutil
import pytest

from ckprof.instances import Target
from ckprof.ops import InputError, Problem
from ckprof.profiler.core.offers import Report
from ckprof.profiler.core.row import Result
from ckprof.profiler.core.settings import Selection, Settings
from ckprof.profiler.measure.outcomes import Environment
from ckprof.profiler.run.session import Session
from ckprof.profiler.spread import fleet
from ckprof.profiler.workers.worker import DeviceLost
from support import NO_GPU, ckprof, csv_rows
from sweeping import assert_all_end, assert_each_once, in_process, shapes_file, sweep, wait_until

PROBLEMS = [Problem(N=n, K=4, C=4, filter=1, input=6, name=f"p{n}") for n in range(1, 7)]


@pytest.fixture
def gpus(tmp_path, monkeypatch):
    """The devices that workers were asked for, on a machine that seems to have three GPUs."""
    asked = []

    def on_the_cpu(settings, cores):
        asked.append(settings.device)
        return Session(replace(settings, device="cpu"), 1)

    monkeypatch.setenv("GATES", str(tmp_path))
    monkeypatch.setattr(fleet, "gpu_models", lambda: ["H100", "T400", "H100"])
    monkeypatch.setattr(fleet, "Session", on_the_cpu)
    return asked


def test_one_device_works_on_while_another_is_stuck_and_ctrl_c_ends_both(
    gpus, tmp_path, monkeypatch
):
    results = tmp_path / "all.csv"
    arguments = sweep(shapes_file(tmp_path, 5), "--csv", results, device=("--devices", "0,2"))
    (tmp_path / "p1.hold").touch()
    before, started, run = set(psutil.Process().children()), set(), fleet.Fleet.run

    def interrupted_after_four(self, problems):
        reports = run(self, problems)
        yield from (next(reports) for _ in range(4))
        started.update(set(psutil.Process().children()) - before)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(fleet.Fleet, "run", interrupted_after_four)
        assert in_process(arguments).code == 130
    assert sorted(gpus) == ["cuda:0", "cuda:2"]
    assert {row["name"] for row in csv_rows(results)} == {"p2", "p3", "p4", "p5"}
    assert int((tmp_path / "p1.held").read_text()) in {process.pid for process in started}
    assert_all_end(started)

    resumed = in_process([*arguments, "--resume"])
    assert resumed.code == 0, resumed.stderr
    assert_each_once(results, 5)
    table = [line.split()[0] for line in resumed.stdout.splitlines() if "input=" in line]
    assert table == ["p1", "p2", "p3", "p4", "p5"]


@pytest.mark.parametrize(
    ("devices", "cause"), [("all", "different models"), ("0,3", "there is no GPU 3")]
)
def test_gpus_that_are_missing_or_unlike_are_refused_with_a_list(gpus, devices, cause):
    run = in_process(sweep("retinanet", device=("--devices", devices)))
    assert run.code == 2 and cause in run.stderr and "0 is H100, 1 is T400" in run.stderr
    assert not gpus


def test_devices_without_a_gpu_says_so():
    run = ckprof("sweep", "retinanet", "--devices", "all", env=NO_GPU)
    assert run.code == 2 and "sees no GPU" in run.stderr


@pytest.mark.gpu
def test_devices_runs_the_built_in_kernels_on_the_card():
    shapes = "name,N,K,C,filter,input\na,2,64,64,3,14x14\nb,4,64,64,3,14x14\n"
    options = ("--shapes", "-", "--instance", "0", "--devices", "0", "--best-csv", "-")
    run = ckprof("grouped_conv_fwd", *options, stdin=shapes, timeout_s=120)
    assert run.code == 0, run.stderr
    rows = csv_rows(run.stdout)
    assert [(row["name"], row["status"]) for row in rows] == [("a", "ok"), ("b", "ok")]
    assert all(row["vendor_us"] and "--device cuda:0" in row["command"] for row in rows)


class Scripted(fleet.Station):
    """It opens `lives` times, and is lost on each problem that is named in `fatal`."""

    def __init__(self, lives=9, fatal=(), model="H100", ready=lambda: True, code=""):
        self.lives, self.fatal, self.model, self.ready = lives, fatal, model, ready
        self.closed, self.code = threading.Event(), code

    def open(self):
        wait_until(self.ready, "it may open")
        self.lives -= 1
        if self.lives < 0:
            raise InputError("it does not open")
        return Environment("cuda", Target("cuda", self.model), "", (), self.code)

    def profile(self, problem):
        if problem.name in self.fatal:
            raise DeviceLost("it went")
        return Report(problem, [], [Result(problem, "one", device=self.model)])

    def close(self):
        self.closed.set()

    offers = interrupt = lambda *arguments: None


def fleet_of(stations, warnings):
    return fleet.Fleet(Settings(Selection(("classic",))), lambda: stations, warnings.append)


def test_a_problem_that_takes_down_every_device_is_one_row_and_the_rest_are_measured():
    warnings = []
    with fleet_of({name: Scripted(fatal=["p2"]) for name in "ab"}, warnings) as devices:
        rows = [row for report in devices.run(PROBLEMS) for row in report.rows]
    assert sorted(row.problem.name for row in rows) == [problem.name for problem in PROBLEMS]
    failed = [(row.problem.name, row.reason) for row in rows if row.status != "ok"]
    assert failed == [("p2", "its device was lost 3 times: it went")]
    assert len(warnings) == 3


def test_with_no_device_left_the_unfinished_problems_get_no_row():
    finished = []
    with (
        fleet_of({"a": Scripted(lives=1, fatal=["p3"])}, []) as devices,
        pytest.raises(DeviceLost, match="no device is left for the last 4 problems"),
    ):
        finished.extend(report.problem for report in devices.run(PROBLEMS))
    assert finished == PROBLEMS[:2]


@pytest.mark.parametrize(
    ("other", "cause"),
    [
        ({"model": "T400"}, "it is T400, not H100"),
        ({"code": "configs=1"}, "it has other code in a config file"),
    ],
)
def test_a_device_that_joins_later_takes_over_unless_it_differs(other, cause):
    stations, warnings = {"first": Scripted(lives=1, fatal=["p2"])}, []
    with fleet_of(stations, warnings) as devices:
        stations["other"] = Scripted(**other)
        stations["late"] = Scripted(ready=stations["other"].closed.is_set)
        rows = [row for report in devices.run(PROBLEMS) for row in report.rows]
    assert [(row.problem, row.device) for row in rows] == [(p, "H100") for p in PROBLEMS]
    assert f"other is left out: {cause}" in warnings


def test_a_cause_that_stops_every_device_is_shown_once():
    warnings = []
    with pytest.raises(InputError, match="it does not open"):
        fleet_of({name: Scripted(lives=0) for name in "abc"}, warnings)
    assert not warnings
