"""`ckprof inspect` on a card, and beside Nsight Compute."""

import json
import shutil

import pytest

from ckprof.instances import build
from launch_each_family import CASES
from support import PLUGINS, ckprof

pytestmark = pytest.mark.gpu

FIRST = {algorithm.family: (algorithm, problem) for algorithm, problem in reversed(CASES)}
PLUGIN = ("--plugin", PLUGINS / "inspected.py", "--shape", "N=32 C=64 K=96 input=56x56 filter=1")


def inspected(*arguments, code=0):
    done = ckprof("inspect", *arguments, "--json", "--no-vendor")
    if "ERR_NVGPUCTRPERM" in done.stderr or "cannot run this problem on" in done.stderr:
        pytest.skip(done.stderr)
    assert done.code == code, done.stderr
    return json.loads(done.stdout)


@pytest.mark.skipif(not shutil.which("ncu"), reason="needs Nsight Compute")
@pytest.mark.parametrize("family", FIRST)
def test_the_figures_are_nsight_computes(family):
    algorithm, problem = FIRST[family]
    found = inspected(
        build(problem.signature, algorithm).name, "--shape", problem.shape_text, "--ncu"
    )
    assert found["status"] == "ok" and found["kernels"]
    for ours, theirs in zip(found["kernels"], found["nsight"], strict=True):
        shared = (theirs[f"launch__shared_mem_per_block_{kind}"] for kind in ("static", "dynamic"))
        assert ours["name"] == theirs["Kernel Name"] and ours["time_us"] > 0
        assert ours["registers"] == theirs["launch__registers_per_thread"]
        assert ours["shared_bytes"] == sum(shared)
        assert ours["threads"] == theirs["launch__block_size"]
        assert ours["grid"] == [theirs["launch__grid_size"]]
        share = theirs["sm__maximum_warps_per_active_cycle_pct"] / 100
        assert ours["occupancy"] == pytest.approx(share, abs=1e-3)


def test_a_plugin_shows_torchs_kernels_and_dumps_tritons(tmp_path):
    found = inspected("autotuned", *PLUGIN, "--dump", tmp_path)
    fill, own = found["kernels"]
    assert (own["name"], own["spill_bytes"], fill["spill_bytes"]) == ("pointwise", 0, None)
    assert 0.5 < (fill["time_us"] + own["time_us"]) / found["time_us"] < 1.1
    assert {path.stem for path in tmp_path.iterdir()} == {"2-pointwise"}


def test_a_wrong_kernel_is_shown_and_fails():
    found = inspected("doubles", *PLUGIN, code=1)
    assert found["status"] == "wrong" and len(found["kernels"]) >= 2
