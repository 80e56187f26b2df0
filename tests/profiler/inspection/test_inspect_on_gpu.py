"""`ckprof inspect` on a card, and beside Nsight Compute."""

import json
import os
import shutil
import sys

import pytest
import torch

from ckprof.instances import build
from ckprof.instances.core.target import target_of
from ckprof.ops.tensors import allocate
from ckprof.profiler.inspection.limits import findings_of
from ckprof.profiler.inspection.nsight import metrics_in
from ckprof.profiler.measure.kernels import compiled_kernels
from launch_each_family import CASES
from support import PLUGINS, ckprof, run

pytestmark = pytest.mark.gpu
needs_ncu = pytest.mark.skipif(not shutil.which("ncu"), reason="needs Nsight Compute")

FIRST = {a.family: (build(problem.signature, a), problem) for a, problem in reversed(CASES)}
PLUGIN = ("--plugin", PLUGINS / "inspected.py", "--shape", "N=32 C=64 K=96 input=56x56 filter=1")


def checked(done, code=0):
    if "ERR_NVGPUCTRPERM" in done.stdout + done.stderr:
        pytest.skip("only an administrator may read the counters")
    assert done.code == code, done.stdout + done.stderr
    return done.stdout


def inspected(*arguments, code=0):
    return json.loads(checked(ckprof("inspect", *arguments, "--json", "--no-vendor"), code))


def each_family():
    target = target_of(torch.device("cuda", 0))
    return [(i, problem, target) for i, problem in FIRST.values() if not i.why_not(problem, target)]


def launch_each_family():
    for instance, problem, _ in each_family():
        x, w, y, *extras = (
            allocate(spec, "cuda").fill_(1) for spec in (*problem.tensors, *problem.extras)
        )
        launch = instance.prepare(problem, x, w, y, extras=extras)
        with torch.cuda.profiler.profile():
            launch()
            torch.cuda.synchronize()


def figures_in(metrics):
    """Nsight Compute's name, grid, threads, registers, shared memory and occupancy."""
    shared = (metrics[f"launch__shared_mem_per_block_{kind}"] for kind in ("static", "dynamic"))
    return (
        metrics["Kernel Name"],
        *(metrics[f"launch__{n}"] for n in ("grid_size", "block_size", "registers_per_thread")),
        sum(shared),
        pytest.approx(metrics["sm__maximum_warps_per_active_cycle_pct"] / 100, abs=1e-3),
    )


@needs_ncu
def test_each_familys_figures_are_nsight_computes():
    """One process launches them all, because Nsight Compute takes long to start."""
    ours = [
        (kernel.name, *kernel.grid, kernel.threads, registers, shared, found.occupancy.share)
        for instance, problem, target in each_family()
        for found in findings_of(
            compiled_kernels(instance, problem, target, False, None), problem, target
        )
        for kernel in [found.kernel]
        for registers, _, shared in [kernel.resources]
    ]
    done = run(
        *("ncu", "--clock-control", "none", "--profile-from-start", "off"),
        *("--section", "LaunchStats", "--section", "Occupancy"),
        *("--page", "raw", "--csv", "--print-units", "base", sys.executable, "-P", __file__),
        env={"PYTHONPATH": os.pathsep.join(sys.path)},
    )
    theirs = list(map(figures_in, metrics_in(checked(done))))
    print(*ours, sep="\n")
    assert ours and ours == theirs


@needs_ncu
def test_ncu_watches_the_inspected_launch_alone(tmp_path):
    instance, problem = FIRST["gemm_packed"]
    shape = ("--shape", problem.shape_text)
    found = inspected(instance.name, *shape, "--ncu", "--dump", tmp_path)
    assert found["status"] == "ok" and found["host_us"] > 0 and len(found["kernels"]) == 2
    for ours, theirs in zip(found["kernels"], found["nsight"], strict=True):
        figures = (ours[name] for name in ("threads", "registers", "shared_bytes", "occupancy"))
        assert (ours["name"], *ours["grid"], *figures) == figures_in(theirs)
        assert ours["time_us"] > 0
    assert {".sass", ".ptx", ".ncu-rep"} <= {path.suffix for path in tmp_path.iterdir()}


def test_a_plugin_shows_torchs_kernels_and_dumps_tritons(tmp_path):
    found = inspected("autotuned", *PLUGIN, "--dump", tmp_path)
    fill, own = found["kernels"]
    assert (own["name"], own["spill_bytes"], fill["spill_bytes"]) == ("pointwise", 0, None)
    assert 0.5 < (fill["time_us"] + own["time_us"]) / found["time_us"] < 1.1
    assert {path.stem for path in tmp_path.iterdir()} == {"2-pointwise"}


def test_a_wrong_kernel_is_shown_and_fails():
    found = inspected("doubles", *PLUGIN, code=1)
    assert found["status"] == "wrong" and len(found["kernels"]) >= 2


if __name__ == "__main__":
    launch_each_family()
