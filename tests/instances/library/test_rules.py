"""Each rule of the builder refuses by name, and each field changes the generated code."""

import functools
import re
from dataclasses import fields, replace

import pytest

from ckprof.instances import build, by_name
from ckprof.instances.library.families import FAMILIES
from ckprof.ops import InputError, Problem
from targets import H100

FORWARD, DATA, WEIGHT = (f"{d}-2d-NHWGC-bf16" for d in ("fwd", "bwd_data", "bwd_weight"))
FIRST = "2d-NGCHW_GKCYX-bf16"

# fmt: off
RULES = {
    "gemm-bwd_data-2d-NHWGC-fp8-64x64x32": "dtype must be one of",
    f"gemm-{DATA}-clamp-64x64x32": "direction must be fwd to fuse",
    f"gemm-{FORWARD}-64x48x32": "tile must be three powers of two",
    f"gemm-{FORWARD}-256x128x32": "tile must not pass 128 sums a thread",
    "gemm-fwd-2d-NHWGC-int8-64x64x16": "tile needs a step of 32",
    f"gemm-{FORWARD}-64x64x32-w3": "warps must be one of",
    f"gemm-{FORWARD}-64x64x32-v3x1": "vectors must be two powers of two",
    f"gemm-{FORWARD}-64x64x32-v16x1": "vectors must not pass 16 bytes",
    f"gemm-fwd-{FIRST}-64x64x32-v8x1": "vectors cannot load a channels-first input",
    f"gemm-bwd_data-{FIRST}-64x64x32-v1x8": "vectors of channels need a channels-last layout",
    f"gemm-{FORWARD}-64x64x32-Filter1x1Pad0-flat": "flat needs a filter of more than one tap",
    f"gemm-{DATA}-64x64x32-flat": "flat needs the direction fwd",
    f"gemm-{FORWARD}-64x64x32-repack-i64": "repack has 32-bit offsets",
    f"gemm-{FORWARD}-scaleadd_ab-64x64x32-repack": "repack only copies the operands",
    f"gemm-{DATA}-64x64x32-Filter3x3": "specialization of a gradient must be",
    f"gemm-{DATA}-64x64x32-two_stage": "two_stage needs the direction bwd_weight",
    f"gemm-{FORWARD}-64x64x32-stream_k": "stream_k needs the direction bwd_weight",
    f"gemm-{WEIGHT}-64x64x32-two_stage-stream_k": "stream_k joins its parts within the launch",
    "gemm_large-fwd-2d-NHWGC-fp32-256x128x32-w8": "dtype must be one of fp16, bf16",
    f"gemm_large-{DATA}-256x128x32-w8": "direction must be fwd",
    f"gemm_packed-{WEIGHT}-64x64x32": "direction must be fwd or bwd_data",
    f"gemm_packed-{FORWARD}-scaleadd_ab-64x64x32": "the load only copies the operands",
    f"gemm_packed-{FORWARD}-64x64x32-b1x17": "block must be two numbers from 1 to 16",
    "gemm_packed-fwd-1d-NHWGC-bf16-64x64x32-b2x1": "block has one axis in 1D",
    f"gemm_packed-{FORWARD}-128x128x32-o4": "occupancy leaves too few registers",
    f"gemm_dual-{WEIGHT}-64x64x32-m3": "mirror must not pass the rank",
    "merged_groups-fwd-2d-GNHWC-bf16-64x32x32": "layout must keep a pixel's groups side by side",
    f"merged_groups-fwd-{FIRST}-64x32x32-v8x1": "vectors cannot load a channels-first input",
    f"wavelet-{FORWARD}-32x64x64": "tile must be three powers of two: 64 to 256 rows",
    f"wavelet-{FORWARD}-64x64x64": "tile needs 16 rows for each warp",
    f"wavelet-{FORWARD}-128x64x16": "tile needs a step of 64 to 256 bytes",
    f"wavelet-{FORWARD}-256x256x64": "tile has more accumulators than fit",
    f"wavelet-{FORWARD}-128x128x128-s16": "stages of this tile do not fit",
    f"wavelet-{FORWARD}-128x64x64-b1": "store_bytes must hold an element",
    "wavelet-fwd-2d-NHWGC-fp32-128x64x32": "dtype cannot be fp32",
    "wavelet-fwd-2d-NHWGC-fp16_fp8compute-128x64x64": "the producer only copies the operands",
    "wavelet-bwd_data-2d-NHWGC-int8-128x64x128": "dtype of 8 bits is for forward",
    f"wavelet-{FORWARD}-128x64x64-native": "native needs channels first",
    f"wavelet-{FORWARD}-128x128x64-swap": "swap needs the direction bwd_weight",
    f"wavelet-{FORWARD}-128x64x64-bf16x6": "bf16x6 is for fp32",
    "wavelet-fwd-2d-NHWGC-fp32-128x64x64-s3-bf16x6": "bf16x6 reads repacked planes",
    f"wavelet-{FORWARD}-128x64x64-two_stage": "two_stage needs the direction bwd_weight",
    f"wavelet-{WEIGHT}-128x64x64-sk2-two_stage": "stream_k joins its parts within the launch",
    f"wavelet_fitted-{FORWARD}-128x40x64": "tile must be multiples of 8 and of 16",
    f"wavelet_fitted-{FORWARD}-160x128x64": "tile needs whole blocks of 16 pixels",
    f"wavelet_fitted-{FORWARD}-128x96x64-swap": "tile needs whole blocks of 16 channels",
    f"wavelet-{WEIGHT}-128x64x64-mirror": "mirror needs two_stage",
    f"wavelet_fitted-{DATA}-128x64x64-c8": "copy_bytes needs the direction fwd",
    f"wavelet_fitted-{FORWARD}-128x64x64-Filter1x1Stride1Pad0-c8": "copy_bytes below 16 needs the",
    f"depthwise-{FORWARD}-f3-s1-p4-l8-flat": "flat takes the place of lanes",
    f"wavelet_fitted-{FORWARD}-128x64x64-t2": "teams are of 4 warps each",
    f"wavelet_fitted-{FORWARD}-128x64x64-Filter1x1Stride1Pad0-h3": "halo needs a filter larger",
    f"wavelet_fitted-{FORWARD}-256x256x32": "tile has more accumulators than fit",
    f"wavelet_fitted-{FORWARD}-128x128x64-s16": "stages of this tile do not fit",
    f"wavelet_fitted-{DATA}-128x96x64": "tile of a 16-bit data gradient needs channels",
    "depthwise-fwd-3d-NHWGC-bf16-f3-s1-p4": "rank must be 2",
    f"depthwise-{FORWARD}-f9-s1-p8-v4": "patch and vector leave the filter and the sums too few",
    f"depthwise-fwd-{FIRST}-f3-s1-p4-v2": "vector of groups needs NHWGC",
    "depthwise-fwd-2d-NHWGC-fp32-f3-s1-p1-v8": "vector must not pass 16 bytes",
    f"depthwise-fwd-{FIRST}-f3-s1-p4-l8": "lanes over groups need NHWGC",
    f"depthwise-fwd-{FIRST}-f3-s1-p4-fixed_groups": "fixed_groups needs NHWGC",
    f"depthwise-{FORWARD}-f3-s1-p4-u2": "unroll needs the direction bwd_weight",
    f"depthwise-{DATA}-f3-s1-p4-trim": "trim needs the direction fwd or bwd_weight",
    f"depthwise-{WEIGHT}-f3-s1-p4-staged": "staged needs the direction fwd or bwd_data",
    f"depthwise-fwd-{FIRST}-f3-s1-p4-staged": "staged needs NHWGC",
    f"depthwise-{FORWARD}-f9-s1-p1-l32-w4-staged": "staged must not pass 8192 weights",
    f"depthwise_blocked-fwd-{FIRST}-p1x4-l8": "lanes over groups need NHWGC",
    f"depthwise_blocked-fwd-{FIRST}-p1x6-v4": "vector along a row must divide the patch's columns",
    f"depthwise_blocked-{FORWARD}-p4x8-v4": "patch must not pass 64 results a thread",
    f"depthwise_toeplitz-{FORWARD}-64x48x32": "tile must be three powers of two",
    f"depthwise_toeplitz-{FORWARD}-256x128x32": "tile must not pass 4096 sums a warp",
    "depthwise_toeplitz-fwd-2d-NHWGC-tf32-64x64x32-v8": "vector must not pass 16 bytes",
    f"direct-{FORWARD}-96x4": "tile must be two powers of two",
    f"direct-{FORWARD}-512x32": "tile must not pass 64 sums a thread",
    f"depthwise_general-{FORWARD}-64x2-v4": "vector must fit in the tile's channels",
}
# fmt: on


@pytest.mark.parametrize(("name", "rule"), RULES.items())
def test_a_broken_rule_is_named_with_its_field(name, rule):
    with pytest.raises(InputError, match=re.escape(f"{name.partition('-')[0]}: {rule}")):
        by_name(name)


DENSE = Problem(N=64, C=64, K=64, input=(16, 16), filter=3, left_pad=1)
POINT = {"filter": 1, "left_pad": 0, "right_pad": 0}
OF_WEIGHTS = {"direction": "bwd_weight"}
MATRIX = {"tile": ((64, 32, 32), {}), "warps": (2, {}), "stages": (2, {}), "vectors": ((4, 4), {})}
MATRIX["two_stage"] = (True, OF_WEIGHTS)
DIRECT = {"tile": ((64, 4), {}), "warps": (2, {}), "index_bits": (64, {})}
VIEWED = {name: MATRIX[name] for name in ("tile", "warps", "stages")}
VIEWED |= {"swap": (True, {}), "occupancy": (8, {}), "repack": (True, {"C": 12})}
# For each family: an instance, its problem, and each field's other value with what that needs.
FIELDS = {
    f"gemm-{FORWARD}-64x16x32-v8x8": (
        {},
        MATRIX
        | {
            "specialization": ("Filter3x3", {}),
            "flat": (True, {}),
            "repack": (True, {"C": 12}),
            "index_bits": (64, {}),
            "stream_k": (True, OF_WEIGHTS),
        },
    ),
    f"gemm_packed-{FORWARD}-64x64x32": (
        {"K": 16},
        VIEWED | {"block": ((2, 1), {}), "shift_add": (True, {})},
    ),
    f"gemm_dual-{WEIGHT}-64x64x32": (OF_WEIGHTS | {"C": 4}, VIEWED | {"mirror": (1, {})}),
    f"merged_groups-{FORWARD}-64x16x32-v8x8": ({"G": 8, "C": 4, "K": 4}, MATRIX),
    f"wavelet-{FORWARD}-128x64x32-w4": (
        {},
        {
            "tile": ((64, 32, 32), {}),
            "warps": (8, {}),
            "stages": (3, {}),
            "store_bytes": (8, {}),
            "specialization": ("Filter1x1Stride1Pad0", POINT),
            "occupancy": (2, {}),
            "stream_k": (2, {}),
            "two_stage": (True, OF_WEIGHTS),
            "mirror": (True, OF_WEIGHTS | {"K": 36}),
            "native": (True, POINT | {"layout": "NCHW"}),
            "swap": (True, OF_WEIGHTS),
            "bf16x6": (True, {"dtype": "fp32"}),
        },
    ),
    f"wavelet_fitted-{FORWARD}-128x64x32-w4": (
        {},
        {
            "tile": ((64, 48, 32), {}),
            "warps": (8, {}),
            "specialization": ("Filter1x1Stride1Pad0", POINT),
            "swap": (True, {}),
            "copy_bytes": (4, {"C": 26}),
            **{name: (3, {}) for name in ("stages", "halo")},
            **{name: (2, {}) for name in ("occupancy", "teams")},
        },
    ),
    f"depthwise-{FORWARD}-f3-s1-p1": (
        {"G": 16, "C": 1, "K": 1},
        {
            "filter": (5, {"filter": 5}),
            "stride": (2, {"stride": 2}),
            **{name: (4, {}) for name in ("lanes", "warps", "lead")},
            **{name: (2, {}) for name in ("patch", "vector")},
            "unroll": (2, OF_WEIGHTS),
            **{name: (True, {}) for name in ("fixed_groups", "trim", "staged", "flat")},
        },
    ),
    f"depthwise_blocked-{FORWARD}-p1x1": (
        {"G": 16, "C": 1, "K": 1, "filter": (1, 5)},
        {"patch": ((1, 2), {}), "taps": (4, {})}
        | {name: (2, {}) for name in ("vector", "lanes", "warps")},
    ),
    f"depthwise_toeplitz-{FORWARD}-16x16x16": (
        {"G": 16, "C": 1, "K": 1, "filter": 11},
        {"tile": ((32, 16, 16), {})} | {name: (2, {}) for name in ("warps", "stages", "vector")},
    ),
    f"direct-{FORWARD}-32x4": ({}, DIRECT),
    f"depthwise_general-{FORWARD}-32x4": ({"G": 16, "C": 1, "K": 1}, DIRECT | {"vector": (2, {})}),
}


@functools.cache
def code(algorithm, problem):
    instance = build(problem.signature, algorithm)
    assert instance.why_not(problem, H100) is None
    return [call.compile(H100).asm["cubin"] for call in instance.calls(problem, H100)]


def test_every_field_of_every_gpu_family_is_tried():
    tried = {by_name(name).family: set(changes) for name, (_, changes) in FIELDS.items()}
    tried["gemm_large"] = tried["gemm"]
    on_gpu = {name: kind for name, kind in FAMILIES.items() if not name.startswith("cpu")}
    assert tried == {name: {spec.name for spec in fields(kind)} for name, kind in on_gpu.items()}


@pytest.mark.parametrize(("name", "field"), [(n, f) for n in FIELDS for f in FIELDS[n][1]])
def test_a_field_changes_the_generated_code(name, field):
    pytest.importorskip("triton")
    usual, (sizes, changes) = by_name(name).algorithm, FIELDS[name]
    value, needs = changes[field]
    usual = (
        replace(usual, two_stage=True) if changes[field][0] is True and field == "mirror" else usual
    )
    plain = replace(DENSE, **sizes)
    problem = replace(plain, **needs)
    # Where the usual instance takes the problem too, only the field differs.
    declines = field == "bf16x6" or build(problem.signature, usual).why_not(problem, H100)
    other = code(replace(usual, **{field: value}), problem)
    assert other != code(usual, plain if declines else problem)
