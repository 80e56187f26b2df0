"""Each tested Triton builds every kernel, and a binary is checked against its launch."""

import json
import os
import re
import sys
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest
from hazards import overwrites

from ckprof.instances import PackedGemm, Wavelet, build, by_name
from ckprof.ops import Problem
from support import PACKAGES, ROOT, run
from targets import H100

releases = pytest.importorskip("ckprof.instances.runtime.releases")

DENSE = Problem(N=2, C=64, K=64, input=(16, 16), filter=3, left_pad=1)
PATHS = [
    *(
        f"wavelet {d} {kind}"
        for d in ("fwd", "bwd_weight")
        for kind in ("gather", "im2col", "tiled")
    ),
    *(f"wavelet bwd_data {kind}" for kind in ("gather", "tiled")),
    *(
        f"wavelet_fitted {d} {k}"
        for d in ("fwd", "bwd_data")
        for k in ("gather", "im2col", "tiled")
    ),
]


KEYS = """
import sys
from ckprof.instances import build
from launch_each_family import CASES
from targets import H100
cases = CASES[:: int(sys.argv[1])]
print(sorted(c.key for a, p in cases for c in build(p.signature, a).calls(p, H100)))
"""


@pytest.fixture(params=releases.TESTED)
def release(request):
    return request.param


@pytest.fixture
def env(release):
    folder = Path(sys.prefix, "tritons", release)
    if release != releases.RELEASE and not folder.exists():
        pytest.skip(f"needs Triton {release}: run scripts/tritons.py")
    return {"PYTHONPATH": os.pathsep.join([str(folder), str(ROOT / "tests")])}


def test_a_kernels_key_does_not_depend_on_what_was_hashed_before(env):
    forwards, backwards = (run(sys.executable, "-c", KEYS, step, env=env) for step in (1, -1))
    assert forwards.code == 0 and forwards.stdout == backwards.stdout, forwards.stderr


def test_every_family_and_load_path_compiles_without_a_warning(release, env, tmp_path):
    # A kernel that is found in the cache is not traced, and would not warn.
    env["TRITON_CACHE_DIR"] = tmp_path
    script = ROOT / "tests" / "compile_each_path.py"
    done = run(sys.executable, "-W", "error", script, env=env, timeout_s=900)
    assert done.code == 0, done.stderr[-3000:]
    seen = json.loads(done.stdout)
    assert seen["triton"].startswith(f"{release}.") and seen["paths"] == sorted(PATHS)


@pytest.mark.skipif(releases.RELEASE not in ("3.6", "3.7"), reason="later releases have no race")
def test_a_multiplys_registers_are_left_alone_until_it_ends(monkeypatch):
    problem = replace(DENSE, dtype="tf32")
    call = build(problem.signature, PackedGemm((128, 128, 32), warps=8)).calls(problem, H100)[-1]
    assert not overwrites(call.compile(H100))
    monkeypatch.setattr(releases, "_with_full_waits", lambda ptx: ptx)
    assert overwrites(call.compile(H100))


@pytest.mark.skipif(releases.RELEASE != "3.6", reason="its LLVM vectorises this kernel so")
def test_an_unused_lane_does_not_carry_into_a_biass_index(monkeypatch):
    name = "wavelet_fitted-fwd-2d-NHWGC-bf16-chain-128x96x64-w4-t2-h3"
    (call,) = by_name(name).calls(replace(DENSE, K=3, fused="bias"), H100)
    # A thread's index, shifted left by 31 into 64 bits.
    carry = re.compile(r"mul\.wide\.u32.*, 2147483648;")
    assert not carry.search(call.compile(H100).asm["ptx"])
    monkeypatch.setattr(releases, "_with_wrapping_lanes", lambda llir: llir)
    assert carry.search(call.compile(H100).asm["ptx"])


def test_only_one_module_knows_tritons_internals_or_version():
    private = r"triton\.(runtime|compiler|backends|_C)|gluon\._|\._reinterpret|thread_barrier"
    pattern = re.compile(rf"{private}|triton\.__version__")
    sources = (path for package in PACKAGES for path in (ROOT / package).rglob("*.py"))
    assert [path.name for path in sources if pattern.search(path.read_text())] == ["releases.py"]


@pytest.mark.parametrize(
    ("stage", "old", "new", "message"),
    [
        ("ptx", ".param .u32", ".param .u64", "has parameters of"),
        ("ptx", "[128]", "[256]", "has parameters of"),
        ("llir", "mbarrier.inval", "mbarrier.other", "shows the address of 1 buffers, not 2"),
    ],
)
def test_a_binary_with_another_layout_is_refused(stage, old, new, message, monkeypatch):
    (call,) = build(DENSE.signature, Wavelet((128, 64, 64))).calls(DENSE, H100)
    binary = call.compile(H100)
    asm = {**binary.asm, stage: binary.asm[stage].replace(old, new, 1)}
    changed = SimpleNamespace(asm=asm, name=binary.name, metadata=binary.metadata)
    monkeypatch.setattr(releases, "compiled", lambda *arguments: changed)
    with pytest.raises(releases.LayoutError, match=message):
        call.compile(H100)
