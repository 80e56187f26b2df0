"""`--search tune` on an H100 that need not be here: the real search, with made-up times."""

from dataclasses import replace
from math import log2

import pytest

from ckprof.instances import Target
from ckprof.ops import Problem
from ckprof.profiler.core.settings import Selection, Settings
from ckprof.profiler.measure.outcomes import Environment, Failure, FirstLook, Samples
from ckprof.profiler.run import session
from ckprof.profiler.selection.catalogue import Catalogue
from ckprof.profiler.selection.proposals import Proposer
from ckprof.profiler.sweep.saving import config_of
from ckprof.profiler.workers import requests
from targets import H100

FORWARD = Problem(N=8, C=256, K=256, input=(28, 28), filter=3, name="layer")
WEIGHT = replace(FORWARD, direction="bwd_weight")
GEMM = Selection(("tests",), families=("gemm",))


def bowl(instance):
    """Two doublings and a step in `stages` away from the tests pool's gemm."""
    rows, columns, _ = instance.algorithm.tile
    away = abs(log2(rows / 128)) + abs(log2(columns / 128)) + abs(instance.algorithm.stages - 3)
    return 100 + 10 * away


class FakeWorker:
    """`time_us` takes an instance, and may raise a Failure. `look_us` is for first looks."""

    def __init__(self, settings, time_us, look_us, target: Target = H100):
        self.environment = Environment("cuda", target, "", (), "")
        self._catalogue = Catalogue(settings.selection, settings.selection.pools)
        self._time_us, self._look_us = time_us, look_us or time_us
        self.confirmed, self.rounds = set(), []

    def load(self, candidates):
        self._built = candidates.built

    extend = load

    def ask(self, request, timeout_s=None):
        match request:
            case requests.FindCandidates(problem):
                self._proposer = Proposer(self._catalogue, problem, H100, tunes=True)
                return self._catalogue.candidates(problem, H100)
            case requests.Propose(known, times_us, count):
                self.rounds.append(count)
                return self._proposer.propose(known, times_us, count)
            case requests.TakeFirstLook(key):
                return FirstLook(Samples((self._look_us(self._built[key]),) * 3))
            case requests.TakeSamples(key, count):
                return Samples((self._time_us(self._built[key]),) * count)
            case requests.Confirm(key):
                self.confirmed.add(key)
        return None


@pytest.fixture
def tune(monkeypatch):
    def tune(problem, time_us, look_us=None, selection=GEMM, **more):
        settings = Settings(selection, **{"vendor": False, "search": "tune", "budget": 24, **more})
        tune.worker = FakeWorker(settings, time_us, look_us)
        monkeypatch.setattr(session, "Worker", lambda *_: tune.worker)
        return session.Session(settings, describes=True).profile(problem)

    return tune


def tuned(report):
    return [row for row in report.rows if row.pool == "tuned"]


def test_it_descends_to_the_best_within_the_budget_and_times_that_afresh(tune):
    report = tune(FORWARD, bowl, budget=47)
    assert len({row.key for row in tuned(report)}) == len(tuned(report)) == 47
    assert tune.worker.rounds == [16, 16, 15]
    best = report.best
    assert (best.pool, best.time_us, report.gain) == ("tuned", 100, 1.3)
    assert best.samples >= 25 and best.key in tune.worker.confirmed
    assert f"--instance {best.instance}" in best.command


@pytest.mark.parametrize("more", [{"budget": 0}, {"search": "quick"}])
def test_nothing_else_is_tried_without_a_budget(tune, more):
    assert not tuned(tune(FORWARD, bowl, **more))


def test_lucky_first_looks_do_not_beat_the_registered_instance(tune):
    def is_registered(instance):
        return instance.name.endswith("-64x64x32-s2-i64")

    report = tune(
        FORWARD, lambda i: 100 + (not is_registered(i)), lambda i: 50 + 50 * is_registered(i)
    )
    assert (report.best.pool, report.best.time_us) == ("tests", 100)


def test_a_wrong_candidate_has_its_row_and_one_that_does_not_fit_has_none(tune):
    def time_us(instance):
        if instance.algorithm.tile[0] > 64:
            raise Failure("wrong", "exact pass")
        if instance.algorithm.warps != 4:
            raise Failure("crashed", "OutOfResources: shared memory")
        return bowl(instance)

    report = tune(FORWARD, time_us)
    assert {row.status for row in report.rows} == {"ok", "wrong"}
    assert report.best.status == "ok"
    assert any(offer.unbuildable for offer in report.offers)


def test_the_filters_hold_for_what_tuning_finds(tune):
    chosen = replace(GEMM, excludes=("*-128x*",), max_workspace=0)
    rows = tuned(tune(FORWARD, bowl, selection=chosen))
    assert rows and not [row for row in rows if "-128x" in row.instance or row.workspace_bytes]


def test_a_tuned_split_factor_is_saved_and_competes_again_through_the_config(tune, tmp_path):
    [auto] = [row.split_k for row in tune(WEIGHT, bowl, budget=0).rows]

    def time_us(instance):
        return 100 + 50 * abs(log2(instance.split_k / (2 * auto)))

    best = (report := tune(WEIGHT, time_us)).best
    assert (best.split_k, best.time_us) == (2 * auto, 100)
    (config := tmp_path / "tuned.conf").write_text(config_of([report]))
    assert "# layer N=8 C=256 K=256" in config.read_text()
    again = tune(WEIGHT, time_us, selection=replace(GEMM, configs=(config,)), search="quick")
    assert again.best.key == best.key


def test_a_split_factor_that_was_asked_for_stays(tune):
    report = tune(WEIGHT, bowl, selection=replace(GEMM, split_k=4))
    assert tuned(report) and {row.split_k for row in report.rows} == {4}


def test_the_hopper_families_are_tuned_without_trying_one_launch_twice(tune):
    """A problem with a single tile leaves stream-K nothing to do."""
    problem = Problem(N=1, C=64, K=64, input=(8, 8), filter=1)
    report = tune(problem, lambda _: 10, selection=Selection(("tests",), families=("wavelet",)))
    built = [tune.worker._built[row.key] for row in tuned(report)]
    launches = {str([(c.key, c.parameters) for c in i.calls(problem, H100)]) for i in built}
    assert len(launches) == len(built) == 24
