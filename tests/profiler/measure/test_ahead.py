"""References that another process adds up while the problem before is measured."""

import gc
import os
import time
from dataclasses import replace

import psutil
import pytest
import torch

from ckprof.ops import Problem
from ckprof.ops.case import Reference
from ckprof.ops.checks import data_sets
from ckprof.ops.data import Source
from ckprof.profiler.core.settings import Selection, Settings
from ckprof.profiler.measure.ahead import ReferencesAhead
from ckprof.profiler.measure.bench import Bench
from spoilt import Kernel, verdict
from verifying import device_named

pytestmark = pytest.mark.filterwarnings("ignore:.*multi-threaded.*:DeprecationWarning")

CPU = torch.device("cpu")
SETTINGS = Settings(Selection(()))
# Its sums are long enough to need every kind of data set.
LONG = Problem(N=2, C=400, K=3, input=(5, 4), filter=3, left_pad=1, dtype="bf16")


@pytest.fixture
def ahead():
    # This process has used OpenMP, so its fork can have only one thread.
    ahead = ReferencesAhead(1)
    yield ahead
    ahead.close()


@pytest.fixture
def on_the_spot(ahead, monkeypatch):
    """The problem of each reference that this process computes."""
    problems, computed = [], Reference.computed
    monkeypatch.setattr(Reference, "computed", lambda p, i: problems.append(p) or computed(p, i))
    return problems


def inputs_of(problem, seed=0, device=CPU):
    source = Source(problem, device, seed)
    return [inputs for _, inputs in data_sets(problem, source, source.timing("random"), ())]


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"dtype": "fp32", "layout": "NCHW", "G": 2},
        {"dtype": "int8"},
        {"fused": "scaleadd_ab"},
        {"direction": "bwd_data", "stride": 2},
        {"direction": "bwd_weight", "N": 150, "C": 2},
    ],
    ids=str,
)
@pytest.mark.parametrize("kind", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_they_are_those_computed_on_the_spot(ahead, on_the_spot, changes, kind):
    problem, device = replace(LONG, **changes), torch.device(kind)
    ahead.expect(problem, device, SETTINGS)
    taken = [ahead.reference(problem, inputs) for inputs in inputs_of(problem, device=device)]
    assert len(taken) >= 2 and not on_the_spot
    # The next problem's take their place in the shared memory.
    ahead.expect(replace(problem, K=5), device, SETTINGS)
    for reference in taken:
        sums = Reference.computed(problem, reference.inputs).sums
        torch.testing.assert_close(reference.sums, sums, check_stride=True)


def test_they_tell_a_right_kernel_from_a_wrong_one(ahead, on_the_spot):
    settings = replace(SETTINGS, timed=False)
    ahead.expect(LONG, CPU, settings)
    bench = Bench(LONG, device_named("cpu"), None, settings, ahead.reference)
    assert not on_the_spot and verdict(bench, Kernel()) == "ok"
    assert verdict(bench, Kernel(sums=lambda sums: sums.flip(0))).startswith("exact pass")


def test_other_data_or_another_problem_gets_its_own(ahead, on_the_spot):
    ahead.expect(LONG, CPU, SETTINGS)
    shifted = replace(LONG, left_pad=2, right_pad=0)
    ahead.reference(LONG, inputs_of(LONG, seed=1)[0])
    ahead.reference(shifted, inputs_of(LONG)[0])
    assert on_the_spot == [LONG, shifted]


def test_its_death_costs_only_time(ahead, on_the_spot):
    process = psutil.Process(ahead._process.pid)
    process.suspend()
    ahead.expect(LONG, CPU, SETTINGS)
    process.kill()
    for _ in range(2):
        ahead.reference(LONG, inputs_of(LONG)[0])
        ahead.expect(LONG, CPU, SETTINGS)
    assert on_the_spot == [LONG, LONG]


def test_it_stands_still_while_paused(ahead):
    def becomes(stopped):
        for _ in range(500):
            if (psutil.Process(ahead._process.pid).status() == psutil.STATUS_STOPPED) == stopped:
                return True
            time.sleep(0.01)

    ahead.expect(LONG, CPU, SETTINGS)
    with ahead.paused():
        with ahead.paused():
            pass
        assert becomes(stopped=True)
    assert becomes(stopped=False)


def test_the_fork_leaves_its_parents_garbage_alone(tmp_path):
    """A destructor that joins threads, as DDP's does, would wait there for good."""

    class Cycle:
        def __del__(self):
            (tmp_path / str(os.getpid())).touch()

    cycle = Cycle()
    cycle.itself = cycle
    gc.collect()
    del cycle
    ahead = ReferencesAhead(1, gc.collect)
    try:
        ahead.expect(LONG, CPU, SETTINGS)
        ahead.reference(LONG, inputs_of(LONG)[0])
    finally:
        ahead.close()
    gc.collect()
    assert [path.name for path in tmp_path.iterdir()] == [str(os.getpid())]
