"""The store of winners, and its command."""

import json
import signal
import subprocess
import sys
from contextlib import nullcontext
from dataclasses import replace

import pytest
from made_up import contest, invoke, problem, saved, unsupported

from ckprof.profiler.api import choosing
from ckprof.profiler.core.offers import Report
from ckprof.profiler.store.entry import Conditions, Entry, entries_of
from ckprof.profiler.store.folder import Store
from stocking import CPU

HERE = Conditions("Card A", "builtin=1", "3.6.0")
ENTRY = Entry(problem(), HERE, "quick", "today", "gemm-a", 2, 10.0, 20.0, 1)
MEASURED = {"code": "builtin=1", "versions": "torch=2.11.0 triton=3.6.0"}


@pytest.fixture
def store(tmp_path):
    return Store(tmp_path / "store")


def test_an_entry_is_found_by_its_problem_device_code_and_triton_alone(store):
    store.put(ENTRY)
    assert store.get(problem("another name", count=3), HERE) == ENTRY
    for field in HERE._fields:
        assert store.get(problem(), HERE._replace(**{field: "other"})) is None
    changes = {"N": 1, "dtype": "fp16", "layout": "NCHW", "fused": "bias", "direction": "bwd_data"}
    for name, value in changes.items():
        assert store.get(problem(**{name: value}), HERE) is None


def test_the_default_folder_is_the_variables_and_else_in_the_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setenv("CKPROF_STORE", str(tmp_path / "named"))
    assert Store().folder == tmp_path / "named"
    monkeypatch.delenv("CKPROF_STORE")
    assert Store().folder == tmp_path / "ckprof" / "store"


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: b"",
        lambda data: data[:-9],
        lambda data: b"\xff" + data,
        lambda data: b"[]",
        lambda data: b"[" * 50_000,
        lambda data: data.replace(b"gemm-a", b"gemm-b"),
        lambda data: json.dumps(json.loads(data) | {"format": 2}).encode(),
    ],
)
def test_a_damaged_entry_is_absent_and_loses_no_other(store, damage):
    store.put(ENTRY)
    (path,) = store.files()
    store.put(other := replace(ENTRY, problem=problem(N=1)))
    path.write_bytes(damage(path.read_bytes()))
    assert (store.get(ENTRY.problem, HERE), store.get(other.problem, HERE)) == (None, other)
    listed = invoke("store", "list", "--store", store.folder)
    assert "1 entries" in listed.stdout and "1 more are damaged" in listed.stderr
    store.put(ENTRY)
    assert store.get(ENTRY.problem, HERE) == ENTRY


WRITER = """
import itertools, sys
from ckprof.ops import Problem
from ckprof.profiler.store.entry import Conditions, Entry
from ckprof.profiler.store.folder import Store

store, own = Store(sys.argv[1]), int(sys.argv[2])
for turn in itertools.count():
    for batch in (own, 100):
        problem = Problem(N=batch, K=1, C=1, input=(4,), filter=1)
        store.put(Entry(problem, Conditions("d", "c", "t"), "quick", "", "x" * 9000 * (turn % 2)))
        assert store.get(problem, Conditions("d", "c", "t"))
    if turn == 20:
        print(flush=True)
"""


def test_eight_writers_at_once_and_killing_them_lose_nothing(store):
    commands = ([sys.executable, "-c", WRITER, store.folder, str(n)] for n in range(1, 9))
    writers = [subprocess.Popen(command, stdout=subprocess.PIPE) for command in commands]
    try:
        assert [writer.stdout.readline() for writer in writers] == [b"\n"] * 8
    finally:
        for writer in writers:
            writer.kill()
            writer.communicate()
    assert {writer.returncode for writer in writers} == {-signal.SIGKILL}
    assert sorted(store.read(path).problem.N for path in store.files()) == [*range(1, 9), 100]
    assert store.clear() == 9 and not any(store.folder.iterdir())


def test_add_keeps_each_winner_and_that_torch_won_and_clear_removes_only_those(store, tmp_path):
    rows = [
        *contest(problem(), {"gemm-a": 50, "gemm-b": 60}, **MEASURED),
        *contest(problem(N=1), {"gemm-a": 500}, **MEASURED),
        *(replace(row, **MEASURED) for row in unsupported(problem(N=2))),
    ]
    added = invoke("store", "add", saved(tmp_path / "a.csv", rows), "--store", store.folder)
    assert "an instance wins 1, and torch keeps 2" in added.stdout
    assert "other kernel code" in added.stderr
    assert store.get(problem(), HERE).instance == "gemm-a"
    assert store.get(problem(N=1), HERE).why_torch == "torch is faster"
    assert "K is odd" in store.get(problem(N=2), HERE).why_torch
    assert invoke("store", "--store", store.folder, "list").stdout.count("gemm-a") == 1
    (mine := store.folder / "winner-notes.json").write_text("mine")
    assert "removed 3" in invoke("store", "clear", "--store", store.folder).stdout
    assert list(store.folder.iterdir()) == [mine]


@pytest.mark.parametrize(
    ("outcome", "search"),
    [
        (5, "quick"),
        ("wrong", "quick"),
        ("crashed", "partial"),
        ("no_memory", "partial"),
        ({"time_us": 5, "vendor_us": None, "vendor_note": "no_memory: out of it"}, "partial"),
    ],
)
def test_bad_luck_is_not_final(outcome, search):
    (entry,) = entries_of(contest(problem(), {"gemm-a": outcome}, **MEASURED))
    assert entry.search == search


@pytest.mark.parametrize(("rival", "kept"), [("no_memory", "gemm-a"), ("wrong", "")])
def test_a_search_that_is_cut_short_keeps_the_winner_unless_it_was_wrong(
    store, monkeypatch, rival, kept
):
    rows = contest(problem(), {"gemm-a": rival, "gemm-b": "no_memory"}, **MEASURED)
    monkeypatch.setattr(choosing, "conditions_on", lambda *_: HERE)
    monkeypatch.setattr(choosing, "choice_of", lambda entry, *_: entry)
    monkeypatch.setattr(choosing, "opened", lambda _: nullcontext())
    monkeypatch.setattr(choosing._Keeper, "begin", lambda *_: None)
    monkeypatch.setattr(choosing.Recorder, "record", lambda *_: None)
    monkeypatch.setattr(
        choosing, "record_each", lambda *a: a[2].record(Report(problem(), [], rows))
    )
    store.put(ENTRY)
    chosen = choosing.Chooser(store=store.folder, search="full").choose([problem()], CPU)
    assert chosen[problem()].instance == store.get(problem(), HERE).instance == kept


def test_an_instance_that_was_wrong_in_one_file_does_not_win_in_another(store, tmp_path):
    first = saved(tmp_path / "a.csv", contest(problem(), {"gemm-a": 5, "gemm-b": 60}, **MEASURED))
    second = saved(tmp_path / "b.csv", contest(problem(), {"gemm-a": "wrong"}, **MEASURED))
    invoke("store", "add", first, second, "--store", store.folder)
    assert store.get(problem(), HERE).instance == "gemm-b"


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"settings": "verify=0"}, "not fully verified"),
        ({"waived": "real"}, "not fully verified"),
        ({"settings": "data=zeros"}, "random data"),
        ({"code": ""}, "kernels' code"),
    ],
)
def test_add_refuses_rows_that_prove_nothing(store, tmp_path, change, reason):
    file = saved(tmp_path / "a.csv", contest(problem(), {"gemm-a": 5}, **MEASURED | change))
    added = invoke("store", "add", file, "--store", store.folder)
    assert (added.code, store.files()) == (2, []) and reason in added.stderr
