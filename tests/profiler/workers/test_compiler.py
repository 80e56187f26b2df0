"""The compile pool, really compiling for a card that is not here, with an assembler that fails."""

import contextlib
import pickle
import time
from dataclasses import replace
from types import SimpleNamespace

import psutil
import pytest
import torch

from ckprof.instances import Gemm, build
from ckprof.instances.library.config import read_config
from ckprof.ops import InputError, Problem
from ckprof.profiler.core.offers import Candidates, Offer
from ckprof.profiler.core.settings import Selection, Settings
from ckprof.profiler.measure.outcomes import Failure
from ckprof.profiler.run import session as sessions
from ckprof.profiler.run.session import Session
from ckprof.profiler.selection.catalogue import Catalogue
from ckprof.profiler.workers import compiler
from ckprof.profiler.workers.requests import FindCandidates, Load
from support import PLUGINS
from sweeping import assert_all_end, is_gone, wait_until
from targets import H100

PROBLEMS = [Problem(N=n, K=64, C=64, filter=3, input=(14, 14), dtype="fp16") for n in range(2, 12)]
WARPS = {"sound": 4, "aborts": 2, "errs": 1, "stalls": 8}
# It tells the kernels apart by their threads, and logs those with its own process number.
ASSEMBLER = """#!/bin/sh
for word; do
    case $word in *.ptx) threads=$(sed -n 's/^.reqntid \\([0-9]*\\).*/\\1/p' "$word");; esac
done
[ -n "$threads" ] && echo $threads $$ >> {log}
case $threads in
    32) exit 255;;
    64) echo LLVM ERROR: no registers > /proc/$PPID/fd/2; kill -ABRT $PPID; exit;;
    256) exec sleep 600;;
esac
exec {real} "$@"
"""


@pytest.fixture
def toolchain(tmp_path, monkeypatch):
    knobs = pytest.importorskip("triton.knobs")
    log, assembler = tmp_path / "log", tmp_path / "ptxas"
    assembler.write_text(ASSEMBLER.format(log=log, real=knobs.nvidia.ptxas.path))
    assembler.chmod(0o755)
    monkeypatch.setenv("TRITON_PTXAS_PATH", str(assembler))
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "cache"))
    config = tmp_path / "own.conf"
    config.write_text("".join(f"gemm tile=32x32x32 stages=2 warps={n}\n" for n in WARPS.values()))
    built = (line.instance_for(PROBLEMS[0].signature) for line in read_config(config))
    names = {role: instance.name for role, instance in zip(WARPS, built, strict=True)}

    def candidates(*roles):
        selection = Selection(("classic",), tuple(map(names.get, roles)), configs=(config,))
        catalogue = Catalogue(selection, selection.pools)
        return [catalogue.candidates(problem, H100) for problem in PROBLEMS]

    def calls(role):
        """The process number of each time that the assembler was run on this kernel."""
        lines = map(str.split, log.read_text().splitlines())
        return [int(pid) for threads, pid in lines if int(threads) == 32 * WARPS[role]]

    return SimpleNamespace(
        candidates=candidates, names=names, calls=calls, log=log, cache=tmp_path / "cache"
    )


@contextlib.contextmanager
def pool_expecting(expected):
    with contextlib.closing(compiler.Compiler(Settings(Selection(())), H100)) as pool:
        for candidates in expected:
            pool.expect(candidates)
        yield pool


def verdicts(pool, candidates):
    return {name: (f.status, f.reason) for name, f in pool.failures(candidates).items()}


def stand_in(failures, expect=lambda candidates: None):
    """For the compile server, which a session on the CPU does not have."""
    return SimpleNamespace(expect=expect, failures=lambda candidates: failures, close=lambda: None)


def test_an_abort_or_a_stall_is_met_once_and_fails_only_its_instance(toolchain, monkeypatch):
    started = time.monotonic()
    problems = toolchain.candidates("sound", "aborts", "errs")
    with pool_expecting(problems[:-1]) as pool:
        # The last was not announced, as on a device that is handed one problem at a time.
        for problem in problems:
            aborted = ("crashed", "LLVM ERROR: no registers; the compiler was killed by SIGABRT")
            assert verdicts(pool, problem) == {toolchain.names["aborts"]: aborted}
    assert [len(toolchain.calls(role)) for role in ("sound", "aborts", "errs")] == [1, 1, 1]
    assert len(list(toolchain.cache.rglob("*.cubin"))) == 1

    # Long enough for one kernel to reach the assembler, however busy this machine is.
    limit_s = round(time.monotonic() - started) + 2
    monkeypatch.setattr(compiler, "_SHORTEST_LIMIT_S", limit_s)
    problems = toolchain.candidates("sound", "stalls")
    with pool_expecting(problems) as pool:
        for problem in problems:
            stalled = ("timeout", f"the compiler did not finish in {limit_s} s")
            assert verdicts(pool, problem) == {toolchain.names["stalls"]: stalled}
        (assembler,) = toolchain.calls("stalls")
        with contextlib.suppress(psutil.NoSuchProcess):
            assert_all_end([psutil.Process(assembler)])
    assert len(toolchain.calls("sound")) == 1


UNTESTED = """
import sys, triton
from triton.experimental.gluon import language
triton.__version__ = "3.99.0"
del language.{name}
"""


@pytest.mark.parametrize("removed", ["warp_specialize", "BlockedLayout"])
def test_on_an_untested_triton_a_family_that_cannot_be_built_declines(
    removed, tmp_path, monkeypatch
):
    pytest.importorskip("triton")
    # The first is missed while compiling, and the second when the kernel's module is imported.
    (tmp_path / "sitecustomize.py").write_text(UNTESTED.format(name=removed))
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "cache"))
    selection = Selection(("tests",), families=("wavelet", "direct"))
    candidates = Catalogue(selection, selection.pools).candidates(PROBLEMS[0], H100)
    with pool_expecting([]) as pool:
        ((name, verdict),) = verdicts(pool, candidates).items()
    reason = (
        "wavelet cannot be built on Triton 3.99; ckprof is tested on Triton 3.6, 3.7, 3.8 and 3.9"
    )
    assert name.startswith("wavelet-") and verdict == ("unsupported", reason)


def test_an_instance_that_declines_so_has_no_row_and_the_run_goes_on():
    problem = Problem(N=1, K=4, C=4, filter=3, input=(6, 6))
    refused = {"cpu_taps-fwd-2d-NHWGC-bf16": Failure("unsupported", "cannot be built")}
    with Session(Settings(Selection(("classic",)), "cpu", timed=False)) as session:
        session.environment = replace(session.environment, untested=True)
        session._compiler = stand_in(refused)
        report = session.profile(problem)
        assert session.offers(problem) == session.offers(problem, chosen=False) == report.offers
    assert [(row.family, row.status) for row in report.rows] == [("cpu_im2col", "ok")]
    assert [offer.why_not for offer in report.offers if offer.unbuildable] == ["cannot be built"]


def test_a_dead_server_fails_no_instance(toolchain):
    before = set(psutil.Process().children())
    problems = toolchain.candidates("stalls")
    with pool_expecting(problems[:5]) as pool:
        started = set(psutil.Process().children()) - before
        (server,) = [child for child in started if compiler.__name__ in child.cmdline()]
        server.kill()
        assert [pool.failures(problem) for problem in problems] == [{}] * len(PROBLEMS)
    assert all(map(is_gone, started))


def test_a_busy_server_keeps_neither_the_next_problems_nor_closing_waiting(toolchain):
    (stalls, *_), selection = toolchain.candidates("stalls"), Selection(("classic", "tile"))
    large = Catalogue(selection, selection.pools).candidates(PROBLEMS[0], H100)
    # Many times what the connection holds, for a server whose only process will never end.
    later = [replace(large) for _ in range(2**22 // len(pickle.dumps(large)))]
    started = time.monotonic()
    with contextlib.closing(compiler.Compiler(Settings(selection), H100, cores=1)) as pool:
        for candidates in (stalls, *later):
            pool.expect(candidates)
        wait_until(lambda: toolchain.log.exists(), "the assembler stalls")
    assert time.monotonic() - started < compiler._SHORTEST_LIMIT_S


def test_a_run_compiles_ahead_and_asks_for_each_problems_candidates_once(monkeypatch):
    monkeypatch.setattr(sessions, "_AHEAD", 3)
    problems = [Problem(N=n, K=4, C=4, filter=3, input=(6, 6)) for n in range(1, 6)]
    expected, asked = [], []
    with Session(Settings(Selection(("classic",)), "cpu", timed=False)) as session:
        ask = session.worker.ask
        session.worker.ask = lambda request, *more: asked.append(request) or ask(request, *more)
        session._compiler = stand_in({}, expected.append)
        progress = [(r.problem.N, len(expected), r.rows[0].status) for r in session.run(problems)]
    assert progress == [(1, 3, "ok"), (2, 4, "ok"), (3, 5, "ok"), (4, 5, "ok"), (5, 5, "ok")]
    assert [r.problem for r in asked if isinstance(r, FindCandidates)] == problems
    assert [r.candidates for r in asked if isinstance(r, Load)] == expected


def test_an_instance_that_no_pool_lists_is_compiled_and_verified(tmp_path, monkeypatch):
    pytest.importorskip("triton")
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    problem = Problem(N=1, K=4, C=4, filter=1, input=(4, 4), dtype="fp16")
    own = build(problem.signature, Gemm(tile=(16, 16, 16), warps=1))
    offer = Offer(own.name, own.family, "named", "", True, None, 0, 0)
    with Session(Settings(Selection(("classic",)), "interpreter")) as session:
        assert own.name not in [listed.name for listed in session.offers(problem)]
        session._compiler = compiler.Compiler(session.settings, H100)
        (row,) = session.measure(Candidates(problem, [offer], {offer.key: own})).rows
    assert (row.instance, row.status) == (own.name, "ok")
    assert list(tmp_path.rglob("*.cubin"))


def test_the_pools_verdict_is_the_row_and_the_worker_never_tries_it(tmp_path, monkeypatch):
    monkeypatch.setenv("GATES", str(tmp_path))
    (tmp_path / "p.crash").touch()
    stalled = {"gated": Failure("timeout", "it stalled")}
    selection = Selection(("classic",), families=("plugin",), plugins=(PLUGINS / "gated.py",))
    with Session(Settings(selection, "cpu", timed=False)) as session:
        session._compiler = stand_in(stalled)
        report = session.profile(Problem(N=1, K=4, C=4, filter=1, input=(6, 6), name="p"))
    outcomes = [(row.instance, row.status, row.reason) for row in report.rows]
    assert outcomes == [("plain", "ok", ""), ("gated", "timeout", "it stalled")]


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine with no GPU")
def test_no_server_is_left_when_there_turns_out_to_be_no_gpu():
    def servers():
        return [
            child for child in psutil.Process().children() if compiler.__name__ in child.cmdline()
        ]

    with Session(Settings(Selection(("classic",)), "auto")) as session:
        assert session.environment.device == "cpu" and not servers()
    with pytest.raises(InputError, match="sees no GPU"):
        Session(Settings(Selection(("classic",)), "cuda"))
    assert not servers()
