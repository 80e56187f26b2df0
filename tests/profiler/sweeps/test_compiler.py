"""The compile pool, really compiling for a card that is not here, with an assembler that fails."""

import contextlib
import time
from dataclasses import replace
from types import SimpleNamespace

import psutil
import pytest
import torch

from ckprof.instances.library.config import read_config
from ckprof.ops import InputError, Problem
from ckprof.profiler.measure.outcomes import Failure
from ckprof.profiler.session import Session
from ckprof.profiler.settings import Selection, Settings
from ckprof.profiler.workers import compiler
from support import PLUGINS
from sweeping import assert_all_end, is_gone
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

    def pool(*roles):
        selection = Selection(("classic",), tuple(map(names.get, roles)), configs=(config,))
        return contextlib.closing(compiler.Compiler(Settings(selection), H100))

    def calls(role):
        """The process number of each time that the assembler was run on this kernel."""
        lines = map(str.split, log.read_text().splitlines())
        return [int(pid) for threads, pid in lines if int(threads) == 32 * WARPS[role]]

    return SimpleNamespace(pool=pool, names=names, calls=calls, cache=tmp_path / "cache")


def verdicts(pool, problem):
    return {name: (f.status, f.reason) for name, f in pool.failures(problem).items()}


def test_an_abort_or_a_stall_is_met_once_and_fails_only_its_instance(toolchain, monkeypatch):
    started = time.monotonic()
    with toolchain.pool("sound", "aborts", "errs") as pool:
        pool.expect(PROBLEMS[:-1])
        # The last was not announced, as on a device that is handed one problem at a time.
        for problem in PROBLEMS:
            aborted = ("crashed", "LLVM ERROR: no registers; the compiler was killed by SIGABRT")
            assert verdicts(pool, problem) == {toolchain.names["aborts"]: aborted}
    assert [len(toolchain.calls(role)) for role in ("sound", "aborts", "errs")] == [1, 1, 1]
    assert len(list(toolchain.cache.rglob("*.cubin"))) == 1

    # Long enough for one kernel to reach the assembler, however busy this machine is.
    limit_s = round(time.monotonic() - started) + 2
    monkeypatch.setattr(compiler, "_SHORTEST_LIMIT_S", limit_s)
    with toolchain.pool("sound", "stalls") as pool:
        pool.expect(PROBLEMS)
        for problem in PROBLEMS:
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
    with contextlib.closing(compiler.Compiler(Settings(selection), H100)) as pool:
        ((name, verdict),) = verdicts(pool, PROBLEMS[0]).items()
    reason = (
        "wavelet cannot be built on Triton 3.99; ckprof is tested on Triton 3.6, 3.7, 3.8 and 3.9"
    )
    assert name.startswith("wavelet-") and verdict == ("unsupported", reason)


def test_an_instance_that_declines_so_has_no_row_and_the_run_goes_on():
    problem = Problem(N=1, K=4, C=4, filter=3, input=(6, 6))
    refused = {"cpu_taps-fwd-2d-NHWGC-bf16": Failure("unsupported", "cannot be built")}
    with Session(Settings(Selection(("classic",)), "cpu", timed=False)) as session:
        session.environment = replace(session.environment, untested=True)
        session._compiler = SimpleNamespace(failures=lambda problem: refused, close=lambda: None)
        report = session.profile(problem)
    assert [(row.family, row.status) for row in report.rows] == [("cpu_im2col", "ok")]
    assert [offer.why_not for offer in report.offers if offer.unbuildable] == ["cannot be built"]


def test_a_dead_server_fails_no_instance(toolchain):
    before = set(psutil.Process().children())
    with toolchain.pool("stalls") as pool:
        pool.expect(PROBLEMS)
        started = set(psutil.Process().children()) - before
        (server,) = [child for child in started if compiler.__name__ in child.cmdline()]
        server.kill()
        assert [pool.failures(problem) for problem in PROBLEMS] == [{}] * len(PROBLEMS)
    assert all(map(is_gone, started))


def test_the_pools_verdict_is_the_row_and_the_worker_never_tries_it(tmp_path, monkeypatch):
    monkeypatch.setenv("GATES", str(tmp_path))
    (tmp_path / "p.crash").touch()
    stalled = {"gated": Failure("timeout", "it stalled")}
    selection = Selection(("classic",), families=("plugin",), plugins=(PLUGINS / "gated.py",))
    with Session(Settings(selection, "cpu", timed=False)) as session:
        session._compiler = SimpleNamespace(failures=lambda problem: stalled, close=lambda: None)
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
