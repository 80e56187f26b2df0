"""Compile for devices that are not here, and read what came out."""

import itertools
import re
from collections import Counter
from dataclasses import replace

import pytest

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
from ckprof.instances.core.algorithm import GRADIENT_DTYPES
from ckprof.instances.kernels.gemm.tiles import Tiles
from ckprof.instances.library.families import FAMILIES
from ckprof.ops import Problem
from ckprof.ops.dtypes import DTYPES
from ckprof.ops.fused import KINDS
from ckprof.ops.layouts import LAYOUTS
from ckprof.profiler import read_shapes
from targets import TARGETS
from verifying import accepting, ragged

pytest.importorskip("triton")

MATRIX = {
    "sm_90": r"wgmma\.mma_async",
    "sm_80": r"mma\.sync",
    "sm_89": r"mma\.sync",
    "sm_100": r"tcgen05\.mma",
    "sm_120": r"mma\.sync",
    "gfx942": "v_mfma",
    "gfx950": "v_mfma",
    "gfx1201": "v_wmma",
}
DENSE = Problem(N=2, C=64, K=64, input=(16, 16), filter=3, left_pad=1)
DEPTHWISE = replace(DENSE, G=64, C=1, K=1)
PORTABLE = [
    (Gemm((128, 64, 32), stages=4, vectors=(8, 8)), DENSE, True),
    (
        Gemm((64, 64, 32), vectors=(8, 8), repack=True),
        replace(DENSE, layout="NCHW", fused="tanh"),
        True,
    ),
    (LargeGemm((256, 128, 32), warps=8, stages=2, vectors=(8, 8)), DENSE, True),
    (PackedGemm((128, 16, 32), shift_add=True), replace(DENSE, K=3, layout="NCHW"), True),
    (DualGemm((64, 64, 32), mirror=1), replace(DENSE, direction="bwd_weight"), True),
    (MergedGroups((128, 32, 32), vectors=(8, 8)), replace(DENSE, G=8, C=4, K=4), True),
    (Depthwise(3, 1, 2, vector=2, lanes=16), replace(DEPTHWISE, fused="bias_clamp"), False),
    (BlockedDepthwise((1, 4), vector=4), replace(DEPTHWISE, input=(5, 15), layout="NCHW"), False),
    (ToeplitzDepthwise((128, 32, 32)), replace(DEPTHWISE, filter=11), True),
    (GeneralDepthwise((32, 32), vector=4), DEPTHWISE, False),
    (Direct((128, 8)), replace(DENSE, dtype="fp32"), False),
]


def assembly(algorithm, problem, arch, kernel=None):
    """Of one of the launch's kernels, by default the one that multiplies. All must fit."""
    instance, target = build(problem.signature, algorithm), TARGETS[arch]
    assert instance.why_not(problem, target) is None
    calls = instance.calls(problem, target)
    binaries = [call.compile(target) for call in calls]
    if kernel is None:
        kernel = next(index for index, call in enumerate(calls) if call.work)
    assert max(binary.metadata.shared for binary in binaries) <= target.shared_bytes
    if isinstance(algorithm, Tiles):
        # Instances are ruled out by this bound before they are compiled.
        assert binaries[kernel].metadata.shared <= algorithm.shared_bytes(problem, target)
    return binaries[kernel].asm["ptx" if target.kind == "cuda" else "amdgcn"]


def test_every_gpu_family_is_compiled_here():
    compiled = {Wavelet.family, Fitted.family, *(algorithm.family for algorithm, _, _ in PORTABLE)}
    assert compiled == {family for family in FAMILIES if not family.startswith("cpu")}


@pytest.mark.parametrize("arch", TARGETS)
@pytest.mark.parametrize(
    ("algorithm", "problem", "matrix"), PORTABLE, ids=[case[0].family for case in PORTABLE]
)
def test_a_portable_family_uses_the_matrix_units_or_leaves_them(algorithm, problem, matrix, arch):
    assert bool(re.search(MATRIX[arch], assembly(algorithm, problem, arch))) == matrix


GRADIENTS = [
    (Gemm((64, 64, 32), vectors=(8, 8)), replace(DENSE, direction="bwd_data", stride=2), True),
    (Gemm((64, 64, 32), vectors=(8, 8)), replace(DENSE, direction="bwd_weight", N=64), True),
    (
        Depthwise(3, 2, 1, vector=2, lanes=16),
        replace(DEPTHWISE, direction="bwd_weight", stride=2),
        False,
    ),
    (BlockedDepthwise((1, 2), lanes=8), replace(DEPTHWISE, direction="bwd_weight"), False),
    (
        ToeplitzDepthwise((128, 32, 32)),
        replace(DEPTHWISE, direction="bwd_weight", filter=7, layout="NCHW"),
        True,
    ),
]


@pytest.mark.parametrize("arch", TARGETS)
@pytest.mark.parametrize(("algorithm", "problem", "matrix"), GRADIENTS)
def test_a_portable_gradient_compiles(algorithm, problem, matrix, arch):
    code = assembly(algorithm, problem, arch, kernel=0)
    assert bool(re.search(MATRIX[arch], code)) == matrix


@pytest.mark.parametrize(
    "change", [{"direction": "bwd_data", "stride": 2}, {"direction": "bwd_weight"}]
)
def test_wavelet_compiles_for_a_gradient(change):
    algorithm = Wavelet((128, 128, 64), two_stage="stride" not in change)
    code = assembly(algorithm, replace(DENSE, C=72, **change), "sm_90", kernel=0)
    assert "setmaxnreg" in code and "cp.async.cg" in code and re.search(MATRIX["sm_90"], code)


@pytest.mark.parametrize(
    ("algorithm", "direction", "columns"),
    [
        (Fitted((128, 208, 32), halo=3), "fwd", 208),
        (Fitted((152, 256, 64), swap=True), "fwd", 152),
        (Fitted((256, 48, 64), halo=3), "fwd", 48),
        (Fitted((160, 128, 64), swap=True), "bwd_data", 160),
        (Fitted((128, 192, 64), warps=4), "bwd_data", 192),
    ],
)
def test_a_fitted_tile_is_as_wide_as_its_instruction(algorithm, direction, columns):
    problem = replace(DENSE, direction=direction)
    assert len(build(problem.signature, algorithm).calls(problem, TARGETS["sm_90"])) == 1
    code = assembly(algorithm, problem, "sm_90")
    assert set(re.findall(r"wgmma\S*\.m64n(\d+)k16", code)) == {str(columns)}


@pytest.mark.parametrize("arch", TARGETS)
@pytest.mark.parametrize(
    ("direction", "knobs"), [("fwd", {"staged": True}), ("bwd_weight", {"unroll": 2})]
)
def test_the_depthwise_knobs_compile_together(direction, knobs, arch):
    algorithm = Depthwise(3, 1, 2, 2, 16, lead=2, fixed_groups=True, trim=True, **knobs)
    assert assembly(algorithm, replace(DEPTHWISE, direction=direction), arch, kernel=0)


@pytest.mark.parametrize("arch", TARGETS)
def test_the_most_staged_weights_fit_whatever_the_warps_width(arch):
    problem = replace(DEPTHWISE, dtype="fp32", filter=5)
    algorithm = Depthwise(5, 1, 1, warps=8, staged=True, flat=True)
    assert assembly(algorithm, problem, arch)
    with pytest.raises(ValueError, match="staged must not pass"):
        build(problem.signature, replace(algorithm, vector=2))


def test_a_depthwise_row_never_passes_through_shared_memory():
    code = assembly(Depthwise(3, 1, 4, vector=4, lanes=8), DEPTHWISE, "sm_90")
    assert ".shared" not in code.partition(".entry")[2] and "st.global.v2.b32" in code


def test_rows_of_an_odd_length_are_still_loaded_in_whole_vectors():
    sizes = {"G": 8, "N": 2, "C": 1, "K": 1, "input": (1021,), "filter": 4, "layout": "NCHW"}
    code = assembly(BlockedDepthwise((1, 8), vector=8), Problem(**sizes), "sm_90")
    assert code.count("ld.global.v4.b32") == 3 and "st.global.v4.b32" in code
    assert ".shared" not in code.partition(".entry")[2]


@pytest.mark.parametrize("parts", [2, 8, 64, 200])
def test_the_cast_stage_moves_16_byte_vectors(parts):
    problem, target = replace(DENSE, direction="bwd_weight"), TARGETS["sm_90"]
    instance = build(problem.signature, Gemm((64, 64, 32), two_stage=True)).with_split(parts)
    code = instance.calls(problem, target)[-1].compile(target).asm["ptx"]
    accesses = set(re.findall(r"(?:ld|st)\.global\S*", code))
    assert accesses == {"ld.global.v4.b32", "st.global.v4.b32"}


@pytest.mark.parametrize("arch", TARGETS)
@pytest.mark.parametrize("direction", ["bwd_data", "bwd_weight"])
def test_any_gradient_has_an_instance(arch, direction):
    for dtype, layout in itertools.product(GRADIENT_DTYPES, LAYOUTS):
        for rank, images in ((1, 2**31), (2, 1), (3, 2**24)):
            problem = ragged(rank, N=images, G=3, C=5, K=7, dtype=dtype, layout=layout)
            found = accepting(replace(problem, direction=direction), TARGETS[arch])
            no_fp8 = arch == "sm_80" and DTYPES[dtype].multiplies_fp8
            assert no_fp8 or found, problem


@pytest.mark.parametrize(
    ("dtype", "arch", "instruction"),
    [
        ("tf32", "sm_90", r"wgmma\S*tf32"),
        ("int8", "sm_90", r"wgmma\S*s32\.s8\.s8"),
        ("int8", "sm_80", r"mma\S*s32\.s8\.s8"),
        ("fp8_bf8", "sm_90", r"wgmma\S*e4m3\.e5m2"),
        ("fp16_fp8compute", "sm_90", r"wgmma\S*e5m2\.e4m3"),
        ("bf16_fp32weight", "sm_90", r"wgmma\S*bf16"),
        ("fp8", "gfx942", r"v_mfma\S*fp8_fp8"),
        ("fp8", "gfx1201", r"v_wmma\S*fp8_fp8"),
    ],
)
def test_each_type_reaches_its_own_instruction(dtype, arch, instruction):
    algorithm = Gemm((64, 64, 64), stages=2, vectors=(4, 4))
    assert re.search(instruction, assembly(algorithm, replace(DENSE, dtype=dtype), arch))


@pytest.mark.parametrize("arch", ["sm_90", "sm_80"])
def test_fp32_is_never_multiplied_as_tf32(arch):
    for algorithm in (Gemm((32, 32, 16), vectors=(4, 4)), MergedGroups((32, 16, 16))):
        code = assembly(algorithm, replace(DENSE, G=4, C=4, K=4, dtype="fp32"), arch)
        assert "fma.rn.f32" in code and not re.search(r"\.tf32", code)


@pytest.mark.parametrize(
    ("algorithm", "change", "gathers", "tma_writes"),
    [
        (Wavelet((128, 256, 64), stream_k=4), {"fused": "bias_clamp", "C": 72}, True, True),
        (Wavelet((128, 64, 64), warps=4, occupancy=2), {"C": 72, "K": 819}, True, False),
        (Wavelet((128, 128, 128), stages=6), {"dtype": "fp8", "layout": "NCHW"}, True, False),
        (
            Wavelet((128, 256, 128), specialization="Filter1x1Stride1Pad0"),
            {"dtype": "int8", "filter": 1, "left_pad": 0, "right_pad": 0},
            False,
            True,
        ),
    ],
)
def test_wavelet_splits_its_warps_and_stores_as_wide_as_it_can(
    algorithm, change, gathers, tma_writes
):
    code = assembly(algorithm, replace(DENSE, **change), "sm_90")
    assert "setmaxnreg" in code and re.search(MATRIX["sm_90"], code)
    assert ("cp.async.cg" in code) == gathers
    assert bool(re.search(r"cp\.async\.bulk\.tensor\.3d\.global", code)) == tma_writes


@pytest.mark.parametrize("arch", ["sm_89", "sm_90", "sm_100", "sm_120"])
def test_the_bound_on_shared_memory_is_what_triton_allocates(arch):
    algorithm, target = Gemm((128, 128, 64), stages=4, vectors=(8, 8)), TARGETS[arch]
    (call,) = build(DENSE.signature, algorithm).calls(DENSE, target)
    assert call.compile(target).metadata.shared == algorithm.shared_bytes(DENSE, target)
    assert algorithm.why_not(DENSE, target) is None


@pytest.mark.parametrize("arch", TARGETS)
def test_tf32_compiles_whether_or_not_the_chip_has_it(arch):
    code = assembly(
        Gemm((64, 64, 32), stages=2, vectors=(4, 4)), replace(DENSE, dtype="tf32"), arch
    )
    assert bool(re.search(r"mma\S*[tx]f32|mfma\S*xf32", code)) == (
        arch not in ("gfx950", "gfx1201")
    )


@pytest.mark.parametrize("stages", [3, 4])
def test_two_blocks_fit_a_multiprocessor(stages):
    algorithm = Wavelet((128, 64, 64), warps=4, stages=stages, occupancy=2, stream_k=2)
    for problem in (DENSE, replace(DENSE, C=3, filter=7, stride=2)):
        call = build(problem.signature, algorithm).calls(problem, TARGETS["sm_90"])[-1]
        assert 2 * (call.compile(TARGETS["sm_90"]).metadata.shared + 1024) <= 228 * 1024


@pytest.mark.parametrize(
    ("suite", "most", "most_special"), [("retinanet", 135, 24), ("depthwise", 95, 12)]
)
def test_a_suite_needs_few_binaries(suite, most, most_special):
    """Two families are compiled for a layer's filter and alignment, and have their own budget.

    So has `fixed_groups`, which is compiled for its G.
    """
    target, keys = TARGETS["sm_90"], {False: set(), True: set()}
    pairs = [(i, problem) for problem in read_shapes(suite) for i in accepting(problem, target)]
    fixed = [pair for pair in pairs if getattr(pair[0].algorithm, "fixed_groups", False)]
    assert max(Counter(problem for _, problem in fixed).values(), default=0) <= 2
    for instance, problem in set(pairs) - set(fixed):
        is_special = isinstance(instance.algorithm, PackedGemm | BlockedDepthwise)
        keys[is_special] |= {call.key for call in instance.calls(problem, target)}
    assert len(keys[False]) <= most < len(pairs) / 4
    assert len(keys[True]) <= most_special


@pytest.mark.parametrize("arch", TARGETS)
def test_any_forward_problem_has_an_instance(arch):
    awkward = {"G": 3, "C": 5, "K": 7}
    for dtype, types in DTYPES.items():
        if arch == "sm_80" and types.multiplies_fp8:
            continue
        for layout, kind in zip(
            [*LAYOUTS] * 5, [None, *KINDS[:-2], "bias+silu", "relu"], strict=False
        ):
            for rank, images in ((1, 2**31), (2, 1), (3, 2**24)):
                problem = ragged(rank, N=images, dtype=dtype, layout=layout, fused=kind, **awkward)
                assert accepting(problem, TARGETS[arch]), problem


@pytest.mark.parametrize(
    "algorithm", [Wavelet((128, 64, 64), warps=4), Fitted((96, 64, 64), warps=4, swap=True)]
)
def test_hopper_prefetches_an_addend_and_reads_it_in_whole_vectors(algorithm):
    code = assembly(algorithm, replace(DENSE, fused="add+relu"), "sm_90")
    assert "prefetch.global.L2" in code
    assert set(re.findall(r"ld\.global\S*", code)) == {"ld.global.v4.b32"}


@pytest.mark.parametrize("direction", ["fwd", "bwd_data", "bwd_weight"])
def test_only_a_weight_gradient_waits_for_the_whole_copy_before_it_starts(direction):
    problem, target = replace(DENSE, layout="NCHW", direction=direction), TARGETS["sm_90"]
    algorithm = Wavelet((128, 64, 64), warps=4, two_stage=direction == "bwd_weight")
    copy = build(problem.signature, algorithm).calls(problem, target)[0]
    assert ("launch_dependents" in copy.compile(target).asm["ptx"]) == (direction != "bwd_weight")
