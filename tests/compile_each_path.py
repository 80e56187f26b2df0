"""Compile every family and load path with whichever Triton is imported. Prints what it saw."""

import json
import re
from dataclasses import replace

import triton
from hazards import overwrites

from ckprof.instances import Gemm, build
from ckprof.ops import Problem
from launch_each_family import CASES
from targets import H100, TARGETS


def compiled(algorithm, problem, target):
    """Compiling checks the parameters and the shared memory that a launch assumes."""
    instance = build(problem.signature, algorithm)
    assert instance.why_not(problem, target) is None
    for call in instance.calls(problem, target):
        binary = call.compile(target)
        assert binary.metadata.shared <= target.shared_bytes
        assert target is not H100 or not overwrites(binary), instance.name
        yield call, binary


def load_path(call, binary):
    """Of a Hopper kernel, as its PTX shows it."""
    ptx, tuning = binary.asm["ptx"], call.args[-1]
    kind = (
        "im2col" if ".im2col" in ptx else "gather" if re.search(r"cp\.async\.c", ptx) else "tiled"
    )
    assert kind == tuning.loader.kind.value
    barriers, ring = call.shared_offsets(binary)[:2]
    ring_end = ring + tuning.stages.value * tuning.stage[0].pitch.value
    assert ring % 1024 == 0 and ring_end <= binary.metadata.shared
    assert not ring <= barriers < ring_end
    if ".im2col" in ptx and tuning.loader.threads.value:
        # One of the producer's four warps must issue the load, or the stage would overfill.
        assert re.search(r"%tid\.x.*\.im2col", ptx)
    if tuning.mma.registers.value:
        # Where the assembler serialises the multiplies, each one signals its own end.
        multiplies = re.findall(r"GMMA\..*", binary.asm["sass"])
        assert sum("gsb0" in line for line in multiplies) < len(multiplies)
    if tuning.epilogue.scatters.value:
        # The producer reads each phase's taps, or it would wait for a stage that nobody frees.
        producer = binary.asm["ttgir"].partition("partition0")[2].partition("warp_return")[0]
        assert "tt.load" in producer
    return kind


def lanes_are_neighbours(algorithm, problem):
    """Whether each load of a 64 x 32 tile of x has its lanes along the axis that is contiguous."""
    ((_, binary),) = compiled(algorithm, problem, H100)
    code = binary.asm["ttgir"]
    ((shape, layout),) = set(re.findall(r"tt\.load.*tensor<(64x32|32x64)x\S+ (#\w+)>", code))
    fastest = int(re.search(rf"^{layout} = .*order = \[(\d)", code, re.MULTILINE)[1])
    return shape.split("x")[fastest] == ("32" if problem.signature.channels_last else "64")


if __name__ == "__main__":
    paths = {
        f"{algorithm.family} {problem.direction} {load_path(call, binary)}"
        for algorithm, problem in CASES
        for call, binary in compiled(algorithm, problem, H100)
        if call.kernel.is_gluon()
    }
    gemm, dense = (
        Gemm((64, 64, 64), vectors=(8, 8)),
        Problem(N=2, C=64, K=64, input=(9, 9), filter=3),
    )
    for target in TARGETS.values():
        ((_, binary),) = compiled(gemm, dense, target)
        assert binary.metadata.shared <= gemm.shared_bytes(dense, target)
    for layout in ("NHWGC", "NCHW"):
        assert lanes_are_neighbours(Gemm((64, 16, 32), flat=True), replace(dense, layout=layout))
    print(json.dumps({"triton": triton.__version__, "paths": sorted(paths)}))
