"""Which family does a CK instance's job, and what each of CK's fields means for it."""

import itertools
import math
from dataclasses import dataclass, fields

from ckprof.instances.core.algorithm import Algorithm
from ckprof.instances.kernels.depthwise.algorithm import Depthwise
from ckprof.instances.kernels.gemm.algorithm import SPECIALIZATIONS, Gemm
from ckprof.instances.kernels.gemm.merged import MergedGroups
from ckprof.instances.kernels.hopper.wavelet.algorithm import Wavelet
from ckprof.instances.library.naming import texts_of
from ckprof.instances.library.porting.fitting import Wish, fitted
from ckprof.instances.library.porting.forms import DEPTHWISE, NATIVE_WEIGHT, CkInstance, read_string
from ckprof.instances.library.porting.remarks import NoCounterpart, Remarks
from ckprof.instances.library.porting.signatures import limits_of
from ckprof.instances.planning.tiling import cdiv
from ckprof.ops import Signature
from ckprof.ops.errors import choose
from ckprof.ops.problem import join_sizes

Wishes = dict[str, Wish]

_WAVE_THREADS = 64
_WAVELET_PIECES = 16
_POWERS = tuple(2**n for n in range(10))
# The steps that each of CK's pipelines has in flight, the one being multiplied included.
_STAGES = {"BASIC_V1": 2, "BASIC_ASYNC_V1": 2, "COMPUTE_V3": 3, "COMPUTE_ASYNC": 3} | dict.fromkeys(
    ("MEMORY", "COMPUTE_V4", "COMPUTE_V5", "COMPUTE_V6", "WAVELET"), 4
)
_VERSIONS = {"v1": "BASIC_V1", "v2": "MEMORY", **{f"v{n}": f"COMPUTE_V{n}" for n in (3, 4, 5, 6)}}
_ONE_PIPELINE = "there is one pipeline, whose depth is the choice"
# CK's fields that no family has, and why.
_DROPPED = {
    "scheduler": "the scheduler ({}): the compiler orders the instructions",
    "split_k": "SplitK {}: it belongs to a run, as --split-k",
    "reduction": "stream-K's reduction ({}) and persistence: parts are added in a fixed order",
    "surplus": "the last fields ({}): their meaning is not known",
}


@dataclass(frozen=True)
class Port:
    """`line` is empty if the instance as a whole has no counterpart."""

    name: str
    line: str
    remarks: Remarks


def port(text: str, file_name: str = "") -> Port:
    """A malformed string raises InputError."""
    ck, remarks = read_string(text), Remarks()
    try:
        if not ck.direction:
            raise NoCounterpart("its fields are not known; the gemm and direct families do its job")
        limits = limits_of(ck, file_name, remarks)
        first = {"rank": "2", "dtype": "fp16"} | {key: values[0] for key, values in limits.items()}
        signature = Signature(rank=int(first.pop("rank")), **first)
        kind, wishes = (_depthwise if ck.name == DEPTHWISE else _matrix)(ck, signature, remarks)
        algorithm = fitted(kind, signature, wishes, remarks)
    except NoCounterpart as reason:
        return Port(ck.name, "", Remarks(dropped=[f"the whole instance: {reason}"]))
    words = {key: ",".join(values) for key, values in limits.items()} | texts_of(algorithm)
    return Port(ck.name, " ".join([kind.family, *map("=".join, words.items())]), remarks)


def _depthwise(
    ck: CkInstance, signature: Signature, remarks: Remarks
) -> tuple[type[Algorithm], Wishes]:
    sizes = {name: ck.number(name, least=not name.startswith("pad")) for name in ck.fields}
    if sizes["stride_h"] != sizes["stride_w"]:
        raise NoCounterpart("depthwise has one stride for both axes; depthwise_general takes any")
    width = sizes["subtile_w"]
    dropped = [
        "the tile ({tile_h}x{tile_w}), the subtile's height ({subtile_h}) and the images in a block"
        " ({images}): a thread slides down a band, whose height follows from the problem",
        "the pads ({pad_h}x{pad_w}): any padding is taken at run time",
        "the vectors ({vector_a}, {vector_c}): ckprof's span groups, which needs NHWGC",
    ]
    remarks.dropped += [text.format(**sizes) for text in dropped]
    return Depthwise, {
        "filter": Wish("", [sizes["filter"]]),
        "stride": Wish("", [sizes["stride_h"]]),
        "patch": Wish(f"subtile width {width}", [width, *range(min(width - 1, 16), 0, -1)]),
    }


def _matrix(
    ck: CkInstance, signature: Signature, remarks: Remarks
) -> tuple[type[Algorithm], Wishes]:
    pipeline = choose("pipeline", ck.fields.get("pipeline", "v1"), _STAGES, _VERSIONS)
    merged = ck.number("merged", 1)
    kind = Wavelet if pipeline == "WAVELET" else MergedGroups if merged > 1 else Gemm
    wishes = {"tile": _tile(ck), "warps": _warps(ck), "stages": _stages(ck, pipeline)}
    wishes |= _variants(ck, signature, kind) | _widths(ck, signature, kind, remarks)
    if merged > 1 and kind is MergedGroups:
        remarks.adapted.append(f"{merged} groups merged to as many as fit in the tile")
    elif merged > 1:
        remarks.dropped.append(f"{merged} groups merged: {kind.family} merges none")
    own = {spec.name for spec in fields(kind)}
    for name in [name for name in wishes if name not in own]:
        wish = wishes.pop(name)
        # Only gemm has to be told to repack, or to flatten its reduction.
        if name not in ("repack", "flat"):
            remarks.dropped.append(f"{wish.source}: {kind.family} has no field {name}")
    instruction = join_sizes(ck.number(key) for key in ("mfma_m", "mfma_n") if key in ck.fields)
    remarks.dropped.append(
        f"the matrix instruction{f' ({instruction})' * bool(instruction)}, its depth, and how"
        " threads move and lay out tiles: the compiler deduces them"
    )
    remarks.dropped += [
        text.format(ck.fields[key]) for key, text in _DROPPED.items() if key in ck.fields
    ]
    return kind, wishes


def _tile(ck: CkInstance) -> Wish:
    if "k" in ck.fields:
        depth = ck.number("k")
    else:
        depth = ck.number("k0" if "k0" in ck.fields else "k_or_k0")
        # Some short names count the step in units of K1, and no whole step is as small as those.
        depth *= ck.number("k1") if "k0" in ck.fields or depth < 16 else 1
    tile = (ck.number("m"), ck.number("n"), depth)

    def distance(other: tuple[int, ...]) -> float:
        return sum(math.log2(a / b) ** 2 for a, b in zip(tile, other, strict=True))

    others = sorted(itertools.product(_POWERS[4:], repeat=3), key=distance)
    return Wish(f"block {join_sizes(tile)}", [tile, *others])


def _warps(ck: CkInstance) -> Wish:
    if "threads" in ck.fields:
        waves = cdiv(ck.number("threads"), _WAVE_THREADS)
    else:
        waves = math.prod(ck.number(f"warps_{axis}") for axis in "mnk")
    nearest = sorted(_POWERS[:5], key=lambda warps: (warps < waves, abs(warps - waves)))
    return Wish(f"{waves} wave{'s' * (waves > 1)}", [waves, *nearest])


def _stages(ck: CkInstance, pipeline: str) -> Wish:
    stages, source = _STAGES[pipeline], f"pipeline {ck.fields.get('pipeline', 'v1')}"
    if "prefetch" in ck.fields:
        stages, source = ck.number("prefetch") + 1, f"prefetch depth {ck.number('prefetch')}"
    if ck.flag("double_buffer"):
        stages, source = max(stages, 3), f"{source} with a double buffer"
    source += " with direct loads" * ck.flag("direct_load")
    caveat = "its warps share a ring of buffers" if pipeline == "WAVELET" else _ONE_PIPELINE
    return Wish(source, [stages, *range(min(stages - 1, 16), 1, -1)], caveat)


def _widths(
    ck: CkInstance, signature: Signature, kind: type[Algorithm], remarks: Remarks
) -> Wishes:
    a, b, c = ck.number("vector_a"), ck.number("vector_b"), ck.number("vector_c", 1)
    if kind is Wavelet:
        remarks.dropped.append(f"the load vectors ({a}, {b}): its loads always move 16 bytes")
        if _has_two_stages(ck, signature):
            return {}
        sizes = [width * signature.elements[2].bytes for width in _narrower(c)]
        return {"store_bytes": Wish(f"store vector {c}", sizes)}
    if signature.direction == "fwd":
        source, first, second = f"load vectors {a}, {b} and store vector {c}", math.gcd(a, b), c
        caveat = "x and w share one width" * (a != b)
    else:
        source, first, second, caveat = f"load vectors {a}, {b}", a, b, ""
        if "vector_c" in ck.fields:
            remarks.dropped.append(f"the store vector ({c}): a gradient's follows from its loads")
    pairs = list(itertools.product(_narrower(first), _narrower(second)))
    return {"vectors": Wish(source, pairs, caveat)}


def _narrower(width: int) -> list[int]:
    """Each divides `width`, so the instance keeps every problem that CK's could run."""
    return [width, *(power for power in reversed(_POWERS) if width % power == 0)]


def _variants(ck: CkInstance, signature: Signature, kind: type[Algorithm]) -> Wishes:
    """The fields that most instances leave at their default."""
    wishes = {}
    if ck.flag("large"):
        caveat = "offsets are widened, where CK splits the image"
        wishes["index_bits"] = Wish("large tensors", [64, 32], caveat)
    if not signature.channels_last:
        wishes["repack"] = Wish("the transposes of NGCHW", [True, False])
    names = (*SPECIALIZATIONS, "OddC")
    name = choose("specialization", ck.fields.get("specialization", "Default"), names)
    if ck.flag("explicit"):
        wishes["specialization"] = Wish("the explicit GEMM", ["Filter1x1Stride1Pad0"])
    elif name == "OddC":
        wishes["flat"] = Wish(name, [True, False], "tap and channel become one reduction axis")
    elif name != "Default":
        wishes["specialization"] = Wish(name, [name, "Default"])
    if ck.flag("stream_k") and kind is Wavelet:
        caveat = "only the tiles of a ragged last wave are cut, into at most that many pieces"
        wishes["stream_k"] = Wish("stream-K", [_WAVELET_PIECES], caveat)
    elif ck.flag("stream_k"):
        wishes["stream_k"] = Wish("stream-K", [True])
    if _has_two_stages(ck, signature):
        wishes["two_stage"] = Wish("two stages", [True])
    return wishes


def _has_two_stages(ck: CkInstance, signature: Signature) -> bool:
    """The native form has no flag for it, and says it with a store vector of 1."""
    if ck.name != NATIVE_WEIGHT:
        return ck.flag("two_stage")
    return ck.number("vector_c") == 1 and signature.dtype != "fp32" and not ck.flag("stream_k")
