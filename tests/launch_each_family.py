"""Launch an instance of each GPU family on a ragged problem, for a memory checker to watch."""

from dataclasses import replace

import torch

from ckprof.instances import (
    BlockedDepthwise,
    Depthwise,
    Direct,
    DualGemm,
    Fitted,
    Gemm,
    GeneralDepthwise,
    LargeGemm,
    MergedGroups,
    PackedGemm,
    ToeplitzDepthwise,
    Wavelet,
    build,
)
from ckprof.instances.core.target import target_of
from ckprof.instances.library.families import FAMILIES
from ckprof.ops import Problem
from ckprof.ops.tensors import allocate

RAGGED = {"N": 3, "input": (17, 11), "filter": 3, "left_pad": 2, "right_pad": 0}
CASES = [
    (Gemm((64, 64, 32), stages=2), Problem(G=2, C=21, K=19, **RAGGED)),
    (
        Gemm((128, 64, 32), vectors=(8, 8), flat=True, repack=True),
        Problem(C=3, K=24, stride=2, **RAGGED),
    ),
    (LargeGemm((256, 128, 64), warps=8, vectors=(8, 8)), Problem(C=72, K=136, **RAGGED)),
    (Wavelet((128, 256, 64), stream_k=4), Problem(G=2, C=72, K=40, fused="bias_clamp", **RAGGED)),
    (Wavelet((256, 64, 64)), Problem(C=21, K=19, layout="NCHW", **RAGGED)),
    (MergedGroups((128, 32, 32), vectors=(8, 8)), Problem(G=10, C=4, K=4, **RAGGED)),
    (Depthwise(3, 1, 4, vector=2, lanes=16), Problem(G=22, C=1, K=1, **RAGGED)),
    (GeneralDepthwise((32, 32)), Problem(G=7, C=1, K=3, **RAGGED)),
    (Direct((256, 16)), Problem(G=2, C=5, K=19, **RAGGED)),
]
CASES += [
    (algorithm, replace(problem, direction=direction, fused=None))
    for algorithm, problem in (CASES[index] for index in (0, 3, 5, 6))
    for direction in ("bwd_data", "bwd_weight")
]
CASES += [
    (Wavelet((128, 64, 64)), Problem(C=21, K=19, stride=2, direction="bwd_data", **RAGGED)),
    (Fitted((128, 48, 64), warps=4, teams=2, halo=3), Problem(C=21, K=19, **RAGGED)),
    (Fitted((160, 128, 64), swap=True), Problem(G=10, C=8, K=8, fused="bias_clamp", **RAGGED)),
    (
        Fitted((160, 128, 64), stages=3, swap=True, halo=3),
        Problem(C=72, K=40, direction="bwd_data", **RAGGED),
    ),
    (
        Wavelet((64, 128, 64), warps=4, two_stage=True),
        Problem(C=3, K=19, stride=2, direction="bwd_weight", **RAGGED),
    ),
    (
        Wavelet((128, 64, 64), two_stage=True, mirror=True),
        Problem(C=21, K=19, direction="bwd_weight", **RAGGED),
    ),
    (Fitted((72, 64, 64), warps=4, swap=True, halo=3), Problem(C=120, K=19, **RAGGED)),
    (Wavelet((64, 64, 128), warps=4), Problem(C=64, K=19, stride=2, **RAGGED)),
    (Wavelet((128, 128, 64)), Problem(G=2, C=64, K=24, direction="bwd_weight", **RAGGED)),
    (Fitted((128, 32, 64), copy_bytes=4), Problem(G=2, C=22, K=19, **RAGGED)),
    (Depthwise(3, 1, 4, vector=2, staged=True, flat=True), Problem(G=70, C=1, K=1, **RAGGED)),
    (
        Wavelet((64, 256, 64), warps=4, two_stage=True),
        Problem(C=72, K=24, direction="bwd_weight", **RAGGED),
    ),
    (Wavelet((128, 128, 128)), Problem(C=128, K=19, dtype="fp8_bf8", **RAGGED)),
    (Wavelet((128, 64, 32), warps=4), Problem(C=3, K=20, dtype="tf32", stride=2, **RAGGED)),
    (Gemm((64, 64, 32), vectors=(4, 4)), Problem(C=20, K=20, dtype="tf32", **RAGGED)),
    (Fitted((128, 64, 64), warps=4), Problem(C=24, K=64, direction="bwd_data", **RAGGED)),
]
LONG = {"G": 2, "N": 3, "C": 24, "K": 40, "input": (5, 61), "filter": (2, 37), "left_pad": (1, 20)}
CASES += [
    (Wavelet((128, 64, 64)), Problem(stride=2, direction="bwd_data", **LONG)),
    (Fitted((128, 48, 64), warps=4, halo=2), Problem(**LONG)),
]
POINTWISE = {"N": 3, "C": 72, "K": 40, "input": (17, 11), "filter": 1}
CASES += [
    (kind((128, 64, 64), specialization="Filter1x1Stride1Pad0"), Problem(direction=d, **POINTWISE))
    for kind in (Wavelet, Fitted)
    for d in kind.directions
]
FEW_FILTERS = Problem(N=3, C=40, K=3, input=(9, 152), filter=3, left_pad=1, layout="NCHW")
CASES += [
    (PackedGemm((128, 64, 32), block=(4, 1), shift_add=True), FEW_FILTERS),
    (
        PackedGemm((64, 64, 32), repack=True),
        Problem(G=2, C=21, K=19, stride=2, layout="NCHW", direction="bwd_data", **RAGGED),
    ),
    (DualGemm((64, 32, 64), swap=True, mirror=2), replace(FEW_FILTERS, direction="bwd_weight")),
]
WIDE = {"G": 12, "N": 3, "C": 1, "K": 1, "left_pad": 4, "right_pad": 1}
CASES += [
    (algorithm, Problem(direction=direction, **WIDE, **sizes))
    for algorithm, sizes in (
        (BlockedDepthwise((1, 8), vector=8), {"input": (202,), "filter": 5, "layout": "NCHW"}),
        (ToeplitzDepthwise((64, 64, 32)), {"input": (17, 12), "filter": 11}),
    )
    for direction in algorithm.directions
]
FIRST, TF32, FP32 = {"layout": "NCHW"}, {"dtype": "tf32"}, {"dtype": "fp32"}
DATA, WEIGHT = ({"direction": direction} for direction in ("bwd_data", "bwd_weight"))
# An image of these takes copies of 4 bytes, and one of those whole steps of TMA.
FEW, MANY = (POINTWISE | {"G": 2, "input": size} for size in ((5, 6), (16, 12)))
WINDOWS = {"G": 2, "C": 64, "K": 40, **RAGGED, "input": (18, 11), "left_pad": 1, "right_pad": 1}
NATIVE = Wavelet((128, 128, 64), native=True)
NATIVE_32 = replace(NATIVE, tile=(128, 128, 32))
SIX_PRODUCTS = Wavelet((128, 128, 64), stages=6, bf16x6=True)
CASES += [
    (NATIVE, Problem(**FIRST, **FEW)),
    (NATIVE, Problem(stride=(2, 3), **FIRST, **DATA, **POINTWISE)),
    (replace(NATIVE, two_stage=True), Problem(**FIRST, **WEIGHT, **MANY)),
    (replace(NATIVE, two_stage=True), Problem(**FIRST, **WEIGHT, **WINDOWS)),
    (NATIVE_32, Problem(**FIRST, **TF32, **DATA, **WINDOWS)),
    (replace(NATIVE_32, two_stage=True, swap=True), Problem(**FIRST, **TF32, **WEIGHT, **FEW)),
    (Wavelet((128, 128, 32)), Problem(stride=2, **FIRST, **TF32, **DATA, **WINDOWS)),
    (Fitted((128, 96, 32), warps=4, teams=2, halo=3), Problem(**FIRST, **TF32, **DATA, **WINDOWS)),
    (PackedGemm((64, 64, 32)), Problem(**TF32, **WINDOWS)),
    (SIX_PRODUCTS, Problem(**FIRST, **FP32, **WINDOWS)),
    (replace(SIX_PRODUCTS, two_stage=True), Problem(**FP32, **WEIGHT, **WINDOWS)),
]

if __name__ == "__main__":
    on_gpu = {family for family in FAMILIES if not family.startswith("cpu")}
    assert {algorithm.family for algorithm, _ in CASES} == on_gpu
    for algorithm, problem in CASES:
        x, w, y, *extras = (
            allocate(s, "cuda").fill_(1) for s in (*problem.tensors, *problem.extras)
        )
        if not isinstance(algorithm, Wavelet | Fitted) or target_of(x.device).arch == "sm_90":
            build(problem.signature, algorithm).prepare(problem, x, w, y, extras=extras)()
    torch.cuda.synchronize()
