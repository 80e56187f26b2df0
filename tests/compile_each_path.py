"""Compile every family and load path with whichever Triton is imported. Prints what it saw."""

import json
import re

import triton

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
        yield call, binary


def load_path(call, binary):
    """Of a Hopper kernel, as its PTX shows it."""
    ptx, tuning = binary.asm["ptx"], call.args[-1]
    kind = (
        "im2col" if ".im2col" in ptx else "gather" if re.search(r"cp\.async\.c", ptx) else "tiled"
    )
    assert kind == tuning.loader.kind.value
    barriers, ring = call.shared_offsets(binary)
    ring_end = ring + tuning.stages.value * tuning.stage[0].pitch.value
    assert ring % 1024 == 0 and ring_end <= binary.metadata.shared
    assert not ring <= barriers < ring_end
    if tuning.epilogue.scatters.value:
        # The producer reads each phase's taps, or it would wait for a stage that nobody frees.
        producer = binary.asm["ttgir"].partition("partition0")[2].partition("warp_return")[0]
        assert "tt.load" in producer
    return kind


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
    print(json.dumps({"triton": triton.__version__, "paths": sorted(paths)}))
