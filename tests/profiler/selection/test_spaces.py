"""`register(..., space=...)`: small spaces are listed, and large ones searched."""

from dataclasses import replace
from math import log2

import pytest

from ckprof.instances import Target, register
from ckprof.instances.library import plugins
from ckprof.ops import InputError, Problem
from ckprof.profiler.core.settings import Selection
from ckprof.profiler.selection.catalogue import Catalogue
from ckprof.profiler.selection.proposals import Proposer
from support import PLUGINS, ckprof, csv_rows
from sweeping import ONE_THREAD

CPU = Target("cpu", "CPU")
PROBLEM = Problem(N=1, C=1, K=1, input=(4, 4), filter=1)
SMALL = """
from ckprof.instances import register

@register("small", space={"TILE": [(16, 32), (64, 64)], "FAST": [False, True]},
          supports=lambda problem, TILE: TILE[0] < 64)
def small(problem, x, w, y, TILE, FAST):
    y.append((TILE, FAST))
"""


@pytest.fixture(autouse=True)
def nothing_registered(monkeypatch):
    monkeypatch.setattr(plugins, "_registered", {})
    monkeypatch.setattr(plugins, "_loaded", {})


def catalogue_of(plugin=PLUGINS / "spaced.py", **chosen):
    return Catalogue(Selection((), plugins=(plugin,), **chosen), ())


def test_each_combination_of_a_small_space_is_an_instance_that_gets_its_values(tmp_path):
    (plugin := tmp_path / "small.py").write_text(SMALL)
    catalogue = catalogue_of(plugin)
    candidates = catalogue.candidates(PROBLEM, CPU)
    assert [(offer.name, not offer.why_not) for offer in candidates.offers] == [
        ("small-TILE=16x32-FAST=False", True),
        ("small-TILE=16x32-FAST=True", True),
        ("small-TILE=64x64-FAST=False", False),
        ("small-TILE=64x64-FAST=True", False),
    ]
    instance = catalogue.instances_of(candidates, CPU)["small-TILE=16x32-FAST=True"]
    instance.prepare(PROBLEM, None, None, y := [])()
    assert y == [((16, 32), True)]
    assert plugins.registered_as(instance.name).values == instance.values


def test_the_search_of_a_large_space_finds_its_best_in_a_twentieth_of_it():
    def time_us(name):
        values = catalogue.member(name).instance.values
        sizes = abs(log2(values["ROWS"] / 16)) + abs(log2(values["STEP"] / 7))
        return 100 + 10 * sizes + 15 * (values["MODE"] != "b")

    catalogue = catalogue_of()
    known, proposer = catalogue.candidates(PROBLEM, CPU), Proposer(catalogue, PROBLEM, CPU, False)
    for _ in range(3):
        times_us = {offer.key: time_us(offer.name) for offer in known.offers}
        known = known.joined(proposer.propose(known, times_us, 16))
    names = [offer.name for offer in known.offers]
    assert len(set(names)) == len(names) == 64
    assert not [name for name in names if "MODE=d" in name]
    assert min(names, key=time_us) == "wide-ROWS=16-STEP=7-MODE=b"


def test_instance_names_one_combination_or_some_or_the_whole_space():
    def names(pattern):
        catalogue = catalogue_of(instances=(pattern,))
        assert catalogue.check_patterns() == []
        return [offer.name for offer in catalogue.candidates(PROBLEM, CPU).offers]

    assert names("wide-ROWS=64-STEP=33-MODE=c") == ["wide-ROWS=64-STEP=33-MODE=c"]
    assert len(names("wide")) == 16
    assert len(some := names("wide-ROWS=2-*")) >= 16 and all("ROWS=2-" in name for name in some)
    with pytest.raises(InputError, match="no combination of wide; the first is wide-ROWS=1-STEP=1"):
        names("wide-ROWS=3-STEP=1-MODE=a")


def test_a_large_space_that_declines_a_problem_says_why_once():
    [offer] = catalogue_of().candidates(replace(PROBLEM, direction="bwd_data"), CPU).offers
    assert offer.why_not == "it is registered for fwd"


@pytest.mark.parametrize(
    ("keywords", "cause"),
    [
        ({"space": {}}, "must be a dictionary"),
        ({"space": {"TILE": 32}}, "must be a list"),
        ({"space": {"TILE": []}}, "1 to 1024 values"),
        ({"space": {"TILE": [1, "1"]}}, "both written 1"),
        ({"space": {"TILE": [object()]}}, "cannot be part of a name"),
        ({"space": {"a b": [1]}}, "passed as a keyword"),
        ({"space": {"TILES": [1]}}, "does not take the keyword TILES"),
        ({"family": "two words"}, "one word"),
        ({"deterministic": "no"}, "True or False"),
    ],
)
def test_a_bad_registration_is_named(keywords, cause):
    with pytest.raises(InputError, match=cause):
        register("mine", **keywords)(lambda problem, x, w, y, TILE=1: None)


def test_a_tuning_run_that_was_cut_short_resumes_and_saves_every_winner(tmp_path):
    (tmp_path / "shapes.csv").write_text("name,N,C,K,input,filter\np1,1,1,1,4,1\np2,2,1,1,4,1\n")
    arguments = "sweep shapes.csv --dtype fp32 --device cpu --cache hot --no-vendor --search tune"
    arguments += f" --budget 3 --plugin {PLUGINS / 'spaced.py'} --family mine --family cpu_taps"
    arguments += " --csv all.csv --save-config tuned.conf --resume"
    results, config = tmp_path / "all.csv", tmp_path / "tuned.conf"

    def tune():
        done = ckprof(*arguments.split(), cwd=tmp_path, env=ONE_THREAD)
        assert done.code == 0, done.stderr
        rows = [row for row in csv_rows(results) if row["family"] == "mine"]
        assert [row["name"] for row in rows] == ["p1"] * 19 + ["p2"] * 19
        assert {(row["status"], row["deterministic"]) for row in rows} == {("ok", "1")}
        assert all(f"# {name} N=" in config.read_text() for name in ("p1", "p2"))
        return rows

    first = tune()
    results.write_text("".join(results.read_text().splitlines(keepends=True)[:-1]))
    assert tune()[:19] == first[:19]
    config.write_text("gemm tile=64x64x32\n")
    refused = ckprof(*arguments.split(), cwd=tmp_path)
    assert refused.code == 2 and "was not written by --save-config" in refused.stderr
