"""`ckprof inspect` with no GPU."""

import json
import re
import shlex

import pytest
from made_up import invoke

from ckprof.instances import Gemm, Wavelet, build
from ckprof.instances.core.target import TARGETS
from ckprof.ops import Problem
from ckprof.profiler.inspection.limits import findings_of
from ckprof.profiler.measure.kernels import compiled_kernels
from support import NO_GPU, PLUGINS, ROOT, ckprof, run

knobs = pytest.importorskip("triton.knobs")

NAME = "gemm-bwd_weight-2d-NHWGC-fp16-32x64x32-s2-two_stage"
VARYING = r" +(registers|shared memory|occupancy|waves)"
SHAPE = "N=2 C=64 K=96 input=16x16 filter=1"
PLUGIN = ("--plugin", PLUGINS / "inspected.py", "--shape", SHAPE, "--target")


def test_the_manuals_example_prints_what_it_shows():
    page = (ROOT / "docs" / "inspect.md").read_text(encoding="utf-8")
    command, shown = re.search(r"```sh\n(.*?)```\s*```text\n(.*?)```", page, re.DOTALL).groups()
    done = ckprof(*shlex.split(command.replace("\\\n", ""))[1:], env=NO_GPU)
    assert done.code == 0, done.stderr

    def words(text):
        """These figures differ between Triton's releases."""
        return [line.split() for line in text.splitlines() if not re.match(VARYING, line)]

    assert words(done.stdout) == words(shown)


def test_the_tuning_guides_line_prints_what_it_shows(tmp_path):
    page = (ROOT / "docs" / "tuning.md").read_text(encoding="utf-8")
    before, line, after = re.findall(r"```text\n(.*?)```", page, re.DOTALL)
    assert before in (ROOT / "docs" / "inspect.md").read_text(encoding="utf-8")
    (tmp_path / "stem.conf").write_text(line)
    command = re.findall(r"^ckprof (inspect .*)", page, re.MULTILINE)[-1]
    command = command.replace("$STEM", re.search('STEM="(.*)"', page)[1])
    done = ckprof(*shlex.split(command), cwd=tmp_path, env=NO_GPU)
    assert done.code == 0 and after in done.stdout, done.stderr


def test_the_figures_are_those_of_the_dumped_binaries_which_are_not_overwritten(tmp_path):
    folder = tmp_path / "new" / "folder"
    command = ("inspect", f"{NAME} split_k=4", "--shape", SHAPE, "--target", "sm_80", "--json")
    done = ckprof(*command, "--dump", folder)
    assert (done.code, done.stderr) == (0, "")
    found = json.loads(done.stdout)
    assert (found["signature"], found["split_k"]) == ("bwd_weight 2d NHWGC fp16", 4)
    assert found["time_us"] is None and found["workspace_bytes"] > 0
    product, cast = found["kernels"]
    assert (product["grid"], product["padded_share"], cast["padded_share"]) == ([12], 0, None)
    for number, kernel in enumerate(found["kernels"], 1):
        files = {path.suffix: path for path in folder.glob(f"{number}-{kernel['name']}.*")}
        assert {*files} == {".ttir", ".ttgir", ".llir", ".ptx", ".cubin", ".sass"}
        assert ".target sm_80" in files[".ptx"].read_text()
        assert "EXIT" in files[".sass"].read_text()
        usage = run(knobs.nvidia.cuobjdump.path, "-res-usage", files[".cubin"]).stdout
        assert f"REG:{kernel['registers']} STACK:{kernel['spill_bytes']} " in usage
    files[".ptx"].write_text("edited")
    again = ckprof(*command, "--dump", folder)
    assert again.code == 2 and "--overwrite" in again.stderr
    assert files[".ptx"].read_text() == "edited"


@pytest.mark.parametrize("arch", TARGETS)
def test_every_target_shows_its_loads_and_its_matrix_units(arch):
    problem, target = Problem(N=2, C=64, K=64, input=(9, 9), filter=3), TARGETS[arch]
    instance = build(problem.signature, Gemm((64, 64, 64), vectors=(8, 8)))
    kernels = compiled_kernels(instance, problem, target, False, None)
    ((kernel, occupancy),) = [
        (f.kernel, f.occupancy) for f in findings_of(kernels, problem, target)
    ]
    assert kernel.code[:3] == (True, 16, False) and occupancy.programs > 0
    assert kernel.threads == 4 * target.warp_threads


@pytest.mark.parametrize(
    ("algorithm", "tma", "load_bytes"),
    [(Gemm((64, 64, 32)), False, 2), (Wavelet((128, 64, 64)), True, None)],
)
def test_narrow_loads_and_tma_are_seen(algorithm, tma, load_bytes):
    problem = Problem(N=2, C=64, K=64, input=(9, 9), filter=3)
    instance = build(problem.signature, algorithm)
    (kernel,) = compiled_kernels(instance, problem, TARGETS["sm_90"], False, None)
    assert kernel.code.tma == tma and load_bytes in (None, kernel.code.load_bytes)


@pytest.mark.parametrize(("arch", "threads"), [("sm_90", 128), ("gfx942", 256)])
def test_a_plugins_triton_kernel_is_compiled_with_its_first_config(arch, threads):
    done = ckprof("inspect", "autotuned", *PLUGIN, arch)
    assert done.code == 0, done.stderr
    assert "1. pointwise" in done.stdout and "2. " not in done.stdout
    assert f"8x2 programs of {threads} threads" in done.stdout
    assert "too few programs: only 16 of" in done.stdout


@pytest.mark.parametrize(
    ("name", "code", "cause"),
    [
        ("library", 2, "library launches no Triton kernel"),
        ("raises", 1, "ValueError: no such tile (at "),
        ("exits", 1, "exited with status 3"),
    ],
)
def test_a_plugin_that_shows_nothing_says_why(name, code, cause):
    done = ckprof("inspect", name, *PLUGIN, "sm_90")
    assert (done.code, done.stdout) == (code, "")
    assert cause in done.stderr and "Traceback" not in done.stderr


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (f"{NAME} --target sm_70", "is not one of"),
        ("--target sm_90", "name an instance"),
        (f"{NAME} --target sm_90 --ncu", "--ncu has no work"),
        (f"{NAME} --target sm_90 --cache hot", "--cache has no work"),
        (f"{NAME} --target sm_90 --overwrite", "for the files of --dump"),
        (f"{NAME} --target sm_90 --dtype fp16,bf16", "one problem, not 2"),
        (f"{NAME} --target sm_90 --dtype bf16", "it is built for bwd_weight 2d NHWGC fp16"),
        (f"{NAME} --target sm_90 --shape '{SHAPE} dtype=bf16'", "not bwd_weight 2d NHWGC bf16"),
        (f"{NAME} --target sm_90 --shape '{SHAPE} direction=fwd'", "not fwd 2d NHWGC fp16"),
        (f"{NAME} --target sm_90 --shape '{SHAPE} layout=NCHW'", "not bwd_weight 2d NGCHW"),
        (f"{NAME} --target sm_90 --split-k all", "instances match"),
        (f"'{NAME} split_k=2' --split-k 3", "contradicts"),
        (f"{NAME} --target sm_90 --dump {__file__}", "cannot make the folder"),
        (f"{NAME} --device cpu", "--target sm_90"),
        (f"{NAME} --ncu", "neither on PATH nor in"),
        (f"{NAME}-x7 --target sm_90", "no field written 'x7'"),
        ("gemm-fwd-2d-NHWGC-bf16-chain-64x64x32 --target sm_90", "name one with --fuse"),
        ("wavelet-fwd-2d-NHWGC-bf16-128x64x64 --target sm_80", "cannot run this problem on A100"),
    ],
)
def test_bad_input_is_refused_with_its_cause(arguments, cause, monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("CUDA_HOME", str(tmp_path))
    done = invoke("inspect", "--shape", SHAPE, *shlex.split(arguments))
    assert (done.code, done.stdout) == (2, "")
    assert cause in done.stderr


def test_with_no_gpu_it_points_to_target():
    done = ckprof("inspect", NAME, "--shape", SHAPE, env=NO_GPU)
    assert done.code == 2 and "--target sm_90" in done.stderr
