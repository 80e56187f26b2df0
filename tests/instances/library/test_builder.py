"""Building instances, naming them, and finding them again by name."""

import pickle
import re
from dataclasses import replace

import pytest
import torch

from ckprof.instances import Gemm, LargeGemm, Target, Wavelet, build, by_name
from ckprof.instances.library.config import SIGNATURES
from ckprof.instances.library.registry import CPU_POOL, GPU_POOLS, registered
from ckprof.ops import InputError, Problem, Signature
from definition import operands
from targets import H100

A100 = Target("cuda", "A100", "sm_80", 108, 163 * 1024)
TILE = (64, 64, 32)
PROBLEM = Problem(N=2, C=16, K=16, input=(8, 8), filter=3, dtype="fp16")


@pytest.mark.parametrize("pool", [*GPU_POOLS, CPU_POOL])
def test_every_registered_name_is_distinct_plain_and_rebuilds_its_instance(pool):
    instances = [instance for signature in SIGNATURES for instance in registered(pool, signature)]
    assert len({instance.name for instance in instances}) == len(instances) > 0
    for instance in instances:
        assert re.fullmatch(rf"{instance.family}-[A-Za-z0-9_.-]+", instance.name)
        assert by_name(instance.name) == instance
    assert pickle.loads(pickle.dumps(instances)) == instances


@pytest.mark.parametrize(
    ("name", "signature", "algorithm"),
    [
        ("gemm-fwd-2d-NHWGC-bf16-64x64x32", Signature(), Gemm(tile=TILE)),
        (
            "gemm-fwd-3d-GNHWC-fp16-64x64x32-w8-s2-v8x4-Filter3x3-flat-i64",
            Signature(rank=3, dtype="fp16", layout="GNHWC"),
            Gemm(
                tile=TILE,
                warps=8,
                stages=2,
                vectors=(8, 4),
                specialization="Filter3x3",
                flat=True,
                index_bits=64,
            ),
        ),
        (
            "wavelet-fwd-2d-NHWGC-bf16-128x128x64-s3-b2",
            Signature(),
            Wavelet(tile=(128, 128, 64), stages=3, store_bytes=2),
        ),
    ],
)
def test_a_stored_name_keeps_its_meaning(name, signature, algorithm):
    assert build(signature, algorithm).name == name
    assert by_name(name) == build(signature, algorithm)


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("gemm", "a name has the form"),
        ("winograd9-fwd-2d-NHWGC-bf16", "unknown family 'winograd9'"),
        ("gemm-fwd-2d-NHWGC-bf17-64x64x32", "unknown data type 'bf17'"),
        ("gemm-fwd-2d-NHWGC-bf16", "tile is missing"),
        ("gemm-fwd-2d-NHWGC-bf16-64x64x32-q7", "no field written 'q7'"),
        ("gemm-fwd-2d-NHWGC-bf16-64x64x32-w3", "warps must be one of"),
    ],
)
def test_a_name_that_builds_nothing_is_refused_with_its_cause(name, cause):
    with pytest.raises(InputError, match=f"no instance is named '{name}': .*{cause}"):
        by_name(name)


@pytest.mark.parametrize(
    ("algorithm", "change", "target", "reason"),
    [
        (Gemm(TILE), {"dtype": "bf16"}, H100, "it is built for fwd 2d NHWGC fp16"),
        (Gemm(TILE), {}, Target("cpu", "CPU"), "needs a GPU"),
        (Gemm(TILE), {"N": 2**22}, H100, "32-bit offsets"),
        (Gemm(TILE), {}, replace(H100, shared_bytes=1024), "shared memory"),
        (Gemm(TILE, vectors=(8, 1)), {"C": 12}, H100, "C divisible by 8"),
        (Gemm(TILE, vectors=(1, 8)), {"K": 819}, H100, "K divisible by 8"),
        (Gemm(TILE, specialization="Filter3x3"), {"filter": (3, 5)}, H100, "a filter of 3"),
        (LargeGemm((256, 128, 32), warps=8), {"G": 2}, H100, "G = 1"),
        (Wavelet((128, 128, 64)), {"G": 2, "C": 3}, H100, "more than double"),
        (Wavelet((128, 128, 64)), {}, A100, "Hopper|sm_90"),
    ],
)
def test_an_instance_says_why_it_declines(algorithm, change, target, reason):
    instance = build(PROBLEM.signature, algorithm)
    assert instance.why_not(PROBLEM, H100) is None
    assert re.search(reason, instance.why_not(replace(PROBLEM, **change), target))


def test_32_bit_offsets_must_reach_where_a_data_gradients_windows_start():
    problem = Problem(N=1, C=8, K=64, input=(129, 514, 514), filter=3, direction="bwd_data")
    assert problem.tensors[2].elements < 2**31 - 2**20
    for algorithm in (Gemm(TILE), Wavelet((128, 64, 64))):
        assert "32-bit" in build(problem.signature, algorithm).why_not(problem, H100)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda y: y[:1], "y must have shape"),
        (lambda y: y.float(), "y must be torch.float16"),
        (lambda y: y.contiguous(), "y must have strides"),
        (lambda y: y.to("meta"), "y is on meta"),
        (
            lambda y: torch.empty(y.numel() + 1, dtype=y.dtype).as_strided(y.shape, y.stride(), 1),
            "multiple of 16 bytes",
        ),
    ],
)
def test_prepare_refuses_a_tensor_that_the_kernel_would_misread(spoil, message):
    x, w, y = operands(PROBLEM)
    with pytest.raises(InputError, match=message):
        by_name("cpu_taps-fwd-2d-NHWGC-fp16").prepare(PROBLEM, x, w, spoil(y))


def test_prepare_refuses_a_problem_that_the_instance_declines():
    with pytest.raises(InputError, match=r"cannot run this problem: .*C = 1"):
        by_name("cpu_depthwise-fwd-2d-NHWGC-fp16").prepare(PROBLEM, *operands(PROBLEM))
