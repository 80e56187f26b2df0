"""Inductor's choice of assembler and cache does not reach the winners."""

import os
from pathlib import Path
from unittest.mock import Mock

import pytest
import torch
from made_up import problem
from torch._inductor.runtime.cache_dir_utils import triton_cache_dir

from ckprof.instances.runtime.toolchain import usual_toolchain
from ckprof.profiler.serving import kernel
from ckprof.profiler.workers.process import Child
from stocking import CPU
from targets import TARGETS

NAMES = ("TRITON_PTXAS_PATH", "TRITON_CACHE_DIR")


def variables(*_):
    return [os.environ.get(name) for name in NAMES]


@pytest.fixture
def inductors(monkeypatch, tmp_path):
    """The environment after Inductor's first GPU kernel, in a process that started with none."""
    monkeypatch.setattr("psutil.Process.environ", lambda _: {})
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    monkeypatch.delenv("TRITON_CACHE_DIR", raising=False)
    monkeypatch.setenv("TRITON_CACHE_DIR", triton_cache_dir(0))
    monkeypatch.setenv("TRITON_PTXAS_PATH", str(Path(torch.__file__).parent / "bin" / "ptxas"))
    return variables()


def test_workers_compiling_and_loading_do_not_see_them(inductors, monkeypatch):
    calls, seen = pytest.importorskip("ckprof.instances.runtime.calls"), []
    monkeypatch.setattr("subprocess.Popen", lambda *_, **given: seen.append(given) or Mock())
    monkeypatch.setattr(calls.releases, "source_of", Mock())
    monkeypatch.setattr(calls.releases, "compiled", variables)
    monkeypatch.setattr(kernel, "_built_in", variables)
    Child("any", {})
    assert not seen[0]["env"].keys() & set(NAMES)
    assert calls.KernelCall(None, 1, ()).compile(TARGETS["gfx942"]) == [None, None]
    assert kernel.kernel_of(problem(), "any", None, CPU) == [None, None]
    assert variables() == inductors


def test_the_users_own_stay(inductors, monkeypatch):
    monkeypatch.setattr("psutil.Process.environ", lambda _: {NAMES[0]: inductors[0]})
    monkeypatch.setenv("TRITON_CACHE_DIR", "mine")
    with usual_toolchain():
        assert variables() == [inductors[0], "mine"]


def test_a_binarys_key_names_the_assembler_that_made_it(inductors, monkeypatch, tmp_path):
    version = pytest.importorskip("triton.backends.nvidia.compiler").get_ptxas_version
    (ptxas := tmp_path / "bin" / "ptxas").parent.mkdir()
    ptxas.write_text("#!/bin/sh\necho release 99.0\n")
    ptxas.chmod(0o700)
    monkeypatch.setattr(torch, "__file__", str(tmp_path / "__init__.py"))
    monkeypatch.setenv("TRITON_PTXAS_PATH", str(ptxas))
    version.cache_clear()
    try:
        assert "99.0" in version(90)
        with usual_toolchain():
            assert "99.0" not in version(90)
        assert "99.0" in version(90)
    finally:
        version.cache_clear()
