"""Occupancy, against the vendors' own calculations, and the waves that follow from it."""

import itertools
import re
import shutil
from pathlib import Path

import pytest

from ckprof.instances import Gemm, build
from ckprof.instances.core.costs import Code, Kernel, Resources, Work
from ckprof.instances.core.target import TARGETS, Target
from ckprof.ops import Problem
from ckprof.profiler.inspection.occupancy import idle_share, occupancy_of, waves_of
from ckprof.profiler.measure.kernels import compiled_kernels
from support import run
from targets import H100

triton = pytest.importorskip("triton")

HEADERS = Path(triton.__file__).parent / "backends" / "nvidia" / "include"
CALCULATOR = """
#include <cstdio>
#include <cuda_occupancy.h>
int main() {
    cudaOccDeviceProp card;
    cudaOccFuncAttributes kernel;
    cudaOccDeviceState state;
    cudaOccResult result;
    int threads;
    card.maxThreadsPerBlock = kernel.maxThreadsPerBlock = 1024;
    card.regsPerBlock = card.regsPerMultiprocessor = 65536;
    card.warpSize = card.numSms = 32;
    card.sharedMemPerBlock = 48 * 1024;
    card.reservedSharedMemPerBlock = 1024;
    kernel.shmemLimitConfig = FUNC_SHMEM_LIMIT_OPTIN;
    kernel.numBlockBarriers = 1;
    while (scanf("%d %d %d %zu %d %d %zu", &card.computeMajor, &card.computeMinor,
                 &card.maxThreadsPerMultiprocessor, &card.sharedMemPerBlockOptin, &threads,
                 &kernel.numRegs, &kernel.maxDynamicSharedSizeBytes) == 7) {
        card.sharedMemPerMultiprocessor = card.sharedMemPerBlockOptin + 1024;
        if (cudaOccMaxActiveBlocksPerMultiprocessor(&result, &card, &kernel, &state, threads,
                                                    kernel.maxDynamicSharedSizeBytes))
            return 1;
        printf("%d\\n", result.activeBlocksPerMultiprocessor);
    }
}
"""
MOST_THREADS = {"sm_80": 2048, "sm_89": 1536, "sm_90": 2048, "sm_100": 2048, "sm_120": 1536}


def kernel(programs=1, threads=128, registers=32, shared=0, **more):
    return Kernel("k", (programs,), threads, Resources(registers, 0, shared), **more)


@pytest.mark.skipif(not shutil.which("c++"), reason="needs a C++ compiler")
def test_nvidias_calculator_gives_the_same_programs(tmp_path):
    (tmp_path / "calculator.cpp").write_text(CALCULATOR)
    built = run("c++", f"-I{HEADERS}", "calculator.cpp", "-o", "calculator", cwd=tmp_path)
    assert built.code == 0, built.stderr
    sizes = itertools.product(
        (32, 96, 128, 160, 384, 1024),
        (16, 33, 72, 129, 168, 255),
        (0, 1, 6_144, 32_768, 50_176, 50_177, 101_376, 115_712, 115_713, 232_448, 232_449),
    )
    cases = list(itertools.product([t for t in TARGETS.values() if t.kind == "cuda"], sizes))
    lines = (
        (*divmod(target.capability, 10), MOST_THREADS[target.arch], target.shared_bytes, *size)
        for target, size in cases
    )
    said = run(tmp_path / "calculator", stdin="\n".join(" ".join(map(str, n)) for n in lines))
    ours = [occupancy_of(kernel(1, *size), target).programs for target, size in cases]
    assert ours == list(map(int, said.stdout.split()))


@pytest.mark.parametrize("arch", [arch for arch in TARGETS if arch.startswith("gfx")])
def test_amds_compiler_gives_the_same_warps(arch):
    problem = Problem(N=2, C=64, K=64, input=(9, 9), filter=3)
    instance = build(problem.signature, Gemm((64, 64, 32), stages=2))
    (found,) = compiled_kernels(instance, problem, TARGETS[arch], True, None)
    # A program has four warps, one for each scheduler, and the compiler counts a scheduler's.
    stated = re.search(rb"; Occupancy: (\d+)", found.listings["amdgcn"])
    assert occupancy_of(found, TARGETS[arch]).programs == int(stated[1])


@pytest.mark.parametrize(
    ("found", "arch", "expected"),
    [
        (kernel(threads=384, registers=168), "sm_90", (1, 12 / 64, ("registers",))),
        (kernel(shared=100_000), "sm_90", (2, 8 / 64, ("shared memory",))),
        (kernel(threads=32), "sm_89", (24, 24 / 48, ("programs",))),
        (kernel(code=Code(True, 16, False, 256)), "sm_100", (2, 8 / 64, ("tensor memory",))),
    ],
)
def test_it_names_what_limits_occupancy(found, arch, expected):
    assert occupancy_of(found, TARGETS[arch]) == expected


def test_a_copy_and_an_unknown_chip_have_no_occupancy():
    assert occupancy_of(Kernel("Memset"), H100) is None
    assert occupancy_of(kernel(), Target("cuda", "T4", "sm_75", 40, 65536)) is None


@pytest.mark.parametrize(
    ("programs", "work", "waves", "idle"),
    [
        (33, None, 0.25, 0.75),
        (198, None, 1.5, 0.25),
        (132, Work(1, (128, 128), 330), 2.5, 1 / 6),
        (132, Work(1, (128, 128), 330, streamed=True), 2.5, 0),
    ],
)
def test_persistent_programs_count_their_tiles(programs, work, waves, idle):
    found = kernel(programs, shared=200_000, work=work)
    assert waves_of(found, occupancy_of(found, H100), H100) == waves
    assert idle_share(found, H100) == pytest.approx(idle)
