"""The search for the fastest instance, against a fake device with a fake clock."""

import itertools

import pytest

from ckprof.profiler.measure.outcomes import VENDOR, Failure, FirstLook, Samples
from ckprof.profiler.run.search import Entrant, ranking, search
from ckprof.profiler.workers.requests import Confirm, TakeFirstLook, TakeSamples

STAGES = {TakeFirstLook: "first_look", TakeSamples: "sample", Confirm: "confirm"}


class FakeDevice:
    """Times are in microseconds; a list is cycled through. A name's first letter is its family."""

    def __init__(self, times, first_looks=None, failures=None):
        self._times = {
            name: itertools.cycle(time if isinstance(time, list) else [time])
            for name, time in times.items()
        }
        self._first_looks = first_looks or {}
        self._failures = failures or {}
        self.now_s = 0.0
        self.requests = []

    def ask(self, asked):
        request, name, count = STAGES[type(asked)], asked.key, getattr(asked, "count", 3)
        self.requests.append((request, name))
        if self._failures.get(name) == request:
            raise Failure("wrong", f"in {request}")
        if request == "confirm":
            return None
        times = tuple(itertools.islice(self._times[name], count))
        self.now_s += sum(times) / 1e6
        if request == "sample":
            return Samples(times)
        return FirstLook(Samples((self._first_looks.get(name, times[0]),) * count))

    def search(self, full=False):
        entrants = [Entrant(name, name[:1]) for name in self._times]
        search(entrants, self.ask, full, lambda: self.now_s)
        self.entrants = {entrant.name: entrant for entrant in entrants}
        return [entrant.name for entrant in ranking(entrants)]

    def samples(self, name):
        return self.entrants[name].samples.times_us

    def confirmed(self):
        return {name for request, name in self.requests if request == "confirm"}


def test_clear_losers_get_only_a_first_look():
    device = FakeDevice({"a3": 300, "a1": 100, "a2": 104})
    assert device.search() == ["a1", "a2", "a3"]
    assert len(device.samples("a3")) == 3
    assert len(device.samples("a1")) == len(device.samples("a2")) >= 20
    assert device.confirmed() == {"a1", "a2"}


def test_a_full_search_times_and_confirms_everything():
    device = FakeDevice({"a1": 100, "a2": 900})
    device.search(full=True)
    assert len(device.samples("a2")) >= 20
    assert device.confirmed() == {"a1", "a2"}


def test_the_best_of_another_family_is_timed_in_full_for_the_margin():
    device = FakeDevice({"a1": 100, "b1": 300, "b2": 400})
    device.search()
    assert device.confirmed() == {"a1", "b1"}


def test_a_lucky_first_look_is_neither_reported_nor_enough_to_win():
    device = FakeDevice({"a1": 100, "a2": 103}, first_looks={"a2": 96})
    assert device.search() == ["a1", "a2"]
    assert set(device.samples("a2")) == {103}


def test_an_instance_that_leads_once_the_finalists_fell_behind_is_timed_in_full_too():
    device = FakeDevice({"a1": 200, "a2": 150}, first_looks={"a1": 100, "a2": 140})
    assert device.search() == ["a2", "a1"]
    assert set(device.samples("a2")) == {150}
    assert "a2" in device.confirmed()


def test_finalists_and_the_vendor_library_take_turns_and_the_library_never_wins():
    device = FakeDevice({"a1": 100, "a2": 101, VENDOR: 10})
    assert device.search() == ["a1", "a2"]
    turns = [name for request, name in device.requests if request == "sample"]
    assert len(turns) > 3
    assert turns == ["a1", "a2", VENDOR] * (len(turns) // 3)


@pytest.mark.parametrize("stage", ["first_look", "sample", "confirm"])
@pytest.mark.parametrize("runner_up_us", [101, 500])
def test_an_instance_that_fails_at_any_stage_is_never_best(stage, runner_up_us):
    device = FakeDevice({"a1": 100, "a2": runner_up_us, VENDOR: 90}, failures={"a1": stage})
    assert device.search() == ["a2"]
    assert device.entrants["a1"].failure.reason == f"in {stage}"
    assert {"a2", VENDOR} <= device.confirmed()


def test_a_failure_of_the_vendor_library_costs_the_instances_nothing():
    device = FakeDevice({"a1": 100, VENDOR: 90}, failures={VENDOR: "sample"})
    assert device.search() == ["a1"]
    assert device.entrants["a1"].failure is None and "a1" in device.confirmed()


def test_nothing_wins_when_everything_fails():
    device = FakeDevice({"a1": 100, "b1": 200}, failures={"a1": "confirm", "b1": "sample"})
    assert device.search() == []


def test_a_noisy_time_gets_more_samples_than_a_steady_one_but_not_for_ever():
    steady, noisy = FakeDevice({"a": 100}), FakeDevice({"a": [70, 85, 100, 115, 130]})
    steady.search(), noisy.search()
    assert len(steady.samples("a")) < len(noisy.samples("a")) <= 1000
    assert noisy.entrants["a"].samples.median_us == 100


def test_a_slow_instance_stops_at_the_time_budget_with_a_few_samples():
    device = FakeDevice({"a": [0.9e6, 1e6, 1.1e6]})
    device.search()
    assert 3 <= len(device.samples("a")) <= 10


def test_one_outlier_moves_neither_the_time_nor_its_noise_much():
    calm = Samples((99, 100, 101) * 8)
    spiked = calm + Samples((5000,), throttled=True)
    assert spiked.median_us == 100 and spiked.throttled
    assert spiked.noise_pct == pytest.approx(calm.noise_pct, rel=0.1)
    assert (calm + calm + calm + calm).noise_pct == pytest.approx(calm.noise_pct / 2)
