"""ckProfiler's operations as rows of data, and the parser of their arguments.

One profiling loop serves them all, and lists of command lines go through the same parser.
"""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

from ckprof.ops import Fused, InputError, Problem, Signature
from ckprof.ops.problem import SPATIAL_FIELDS

Named = TypeVar("Named")

_TYPES = ("fp32", "fp16", "bf16", "int8", "fp8", "bf8", "fp8_bf8", "bf8_fp8", "tf32")
_LAYOUTS = ("GNHWC", "NHWGC", "NGCHW_GKYXC", "NGCHW_GKCYX")
_MOST_PARTS = 999_999
_RUN = ("VERIFY", "INIT", "LOG", "TIME", "NDIM", "G", "N", "K", "C")
_UNARY = (
    *("swish", "sigmoid", "passthrough", "logistic", "tanh", "relu", "soft_relu", "abs", "power"),
    *("clipped_relu", "leaky_relu", "elu"),
)


def _numbered(*names: Named, start: int = 0) -> dict[int, Named]:
    return dict(enumerate(names, start))


def _fusions(*texts: str) -> dict[int, Fused]:
    return _numbered(*map(Fused.parse, texts))


@dataclass(frozen=True)
class Dialect:
    """How an operation's output differs from grouped_conv_fwd's. The tile pool has its own."""

    tensors: tuple[str, ...] = ("input", "weight", "output")
    scales: bool = False
    # The lines above the first instance, of "found" and "verifying".
    opening: tuple[str, ...] = ("found",)
    valids: bool = True
    best_index: bool = True
    # A `Best Perf` line stands for the Best block.
    best_perf: bool = False
    # Instances get lines only with LOG.
    terse: bool = False
    # Whether an instance that declines gets a line.
    declines: bool = True
    # A Perf line's columns for the time, and whether it ends in the instance's name.
    time_width: int = 10
    perf_name: bool = True
    # How the found line starts.
    finder: str = "ckProfiler "
    # With LOG: a label, and which of A, B, the reference and the result it shows.
    logs: tuple[tuple[str, int], ...] = (
        ("input : ", 0),
        ("weight: ", 1),
        ("host_output  : ", 2),
        ("device_output: ", 3),
    )


@dataclass(frozen=True, eq=False)
class Operation:
    """`dtypes`, `layouts` and `fusions` are ckProfiler's enumerations.

    `head` names the arguments before the spatial sizes. Without an OP among them, fusion 0 applies.
    `also_fuses` names what may be asked for instead. `split_k` is what a last argument of -1 means,
    and is empty if there is no such argument. `split_k_optional` marks an operation that older
    versions had without it. An operation that is not `grouped` takes G = 1 alone, and is 2D if its
    head has no NDIM.
    """

    name: str
    description: str
    direction: str = "fwd"
    pool: str = "classic"
    head: tuple[str, ...] = ("DTYPE", "LAYOUT", "INDEX", *_RUN)
    dtypes: Mapping[int, str] = field(default_factory=lambda: _numbered(*_TYPES))
    layouts: Mapping[int, str] = field(default_factory=lambda: _numbered(*_LAYOUTS))
    fusions: Mapping[int, Fused] = field(default_factory=dict)
    also_fuses: tuple[str, ...] = ()
    split_k: str = ""
    split_k_optional: bool = False
    grouped: bool = True
    dialect: Dialect = Dialect()

    def fusion(self, asked: Fused | None = None, number: int | None = None) -> Fused | None:
        """What is fused, given the user's own choice and the OP argument, where there are any."""
        if asked and self.direction != "fwd":
            raise InputError(f"{self.name} computes a gradient, which cannot fuse {asked.name}")
        if not self.fusions:
            return asked
        own = self.fusions[0] if number is None else _enumerated("OP", number, self.fusions)
        offered = self.fusions.values() if number is None else [own]
        names = self.also_fuses or tuple(fused.name for fused in offered)
        if asked and asked.name not in names:
            subject = self.name if number is None else f"{self.name} with OP {number}"
            raise InputError(f"{subject} fuses {' or '.join(names)}, not {asked.name}")
        return asked or own


def _fused(suffix: str, title: str, *fusions: str, **differences: Any) -> Operation:
    name, description = f"grouped_conv_fwd_{suffix}", f"Grouped Convolution Forward{title}"
    return Operation(name, description, fusions=_fusions(*fusions), **differences)


def _with_tile(classic: Operation) -> tuple[Operation, Operation]:
    name, description = f"{classic.name}_tile", f"{classic.description} (tile pool)"
    tile = replace(classic, name=name, description=description, pool="tile", split_k_optional=False)
    return classic, tile


def _ungrouped(name: str, title: str, **differences: Any) -> Operation:
    defaults: dict[str, Any] = {
        "head": ("DTYPE", "LAYOUT", *_RUN),
        "dtypes": _numbered(*_TYPES[:4]),
    }
    layouts = _numbered("NGCHW_GKCYX", "NHWGC")
    description = f"Convolution {title}"
    return Operation(name, description, layouts=layouts, grouped=False, **defaults | differences)


def _with_bias_relu(suffix: str, title: str, fusion: str, *extras: str) -> Operation:
    tensors = ("in_n_c_hi_wi", "wei_k_c_y_x", "out_n_k_ho_wo", "bias_k", *extras)
    return _ungrouped(
        f"conv_fwd_bias_relu{suffix}",
        f"Forward+Bias+ReLU{title}",
        head=("DTYPE", "LAYOUT", "W_LAYOUT", "Y_LAYOUT", *_RUN[:4], *"NKC"),
        dtypes=_numbered(*_TYPES[:2]),
        fusions=_fusions(fusion),
        dialect=replace(
            _UNGROUPED,
            tensors=tensors,
            opening=(),
            best_perf=True,
            declines=False,
            time_width=0,
            logs=_SHORT_LOGS,
        ),
    )


_XWY = Dialect().tensors
_WITH_D = Dialect(("input", "weight", "d_tensor", "output"), best_perf=True, terse=True, finder="")
_UNGROUPED = Dialect(valids=False, best_index=False, finder="")
_SHORT_LOGS = (("in : ", 0), ("wei: ", 1), ("out_host  : ", 2), ("out_device: ", 3))
_WITH_OP = ("DTYPE", "OP", "LAYOUT", *_RUN)
# ckProfiler draws these at random. Fixed ones make a row repeatable, and none is 1, so that a
# kernel which forgets a scale is wrong.
_OPERAND_SCALES = "scale_in=0.5,scale_wei=0.75"
_SCALES = f"{_OPERAND_SCALES},scale_out=0.875"

# The plain operations come first: a look-up by direction and pool must find them.
OPERATIONS = (
    *_with_tile(Operation("grouped_conv_fwd", "Grouped Convolution Forward")),
    _fused("clamp", "+Clamp", "clamp"),
    _fused(
        "bias_clamp",
        "+Bias+Clamp",
        "bias_clamp:bias=full",
        dialect=Dialect((*_XWY, "bias"), best_index=False),
    ),
    _fused(
        "bias_bnorm_clamp",
        "+Bias+Bnorm+Clamp",
        "bias_bnorm_clamp:bias=full",
        dialect=Dialect(
            (*_XWY, "bias", "mean", "variance", "scale", "shift"), valids=False, best_index=False
        ),
    ),
    _fused("bilinear", "+Bilinear", "bilinear", dtypes=_numbered(*_TYPES[:8]), dialect=_WITH_D),
    _fused(
        "dynamic_op",
        "+DynamicUnaryOp",
        "passthrough",
        also_fuses=_UNARY,
        dtypes=_numbered(*_TYPES[:8]),
    ),
    _fused(
        "convscale_add",
        " ConvScaleAdd",
        "convscale_add",
        dtypes=_numbered("fp8"),
        layouts=_numbered("NHWGC"),
        dialect=_WITH_D,
    ),
    _fused(
        "outelementop",
        "+Elementwise Operation",
        f"convscale:{_SCALES}",
        f"convinvscale:{_SCALES}",
        f"comb_convscale:{_OPERAND_SCALES}",
        f"convscale_relu:{_SCALES}",
        "scale:scale=0.875",
        f"comb_convscale_relu:{_OPERAND_SCALES}",
        head=_WITH_OP,
        dtypes=_numbered("fp8", "bf8", "fp8_bf8", "bf8_fp8", "fp16", "bf16", "int8", "fp8_fp32out"),
        layouts=_numbered(*_LAYOUTS[:2]),
        dialect=Dialect(scales=True, opening=("found", "verifying"), best_index=False),
    ),
    _fused(
        "scaleadd_scaleadd_relu_wmma",
        "+ScaleAddScaleAddRelu Operation (WMMA)",
        "scaleadd_scaleadd_relu",
        head=_WITH_OP,
        dtypes=_numbered("int8", "fp16", "bf16", start=1),
        layouts=_numbered(*_LAYOUTS[:2]),
        dialect=Dialect(
            (*_XWY, "bias1 (NDHWGK)", "bias2 (G_K)"),
            opening=("verifying", "found"),
            valids=False,
            best_index=False,
        ),
    ),
    *_with_tile(
        Operation(
            "grouped_conv_bwd_data",
            "Grouped Convolution Backward Data",
            "bwd_data",
            head=("DTYPE", "LAYOUT", *_RUN),
            dtypes=_numbered("fp32", "fp16", "bf16", "tf32"),
            split_k="all",
            split_k_optional=True,
            dialect=Dialect(
                ("out", "wei", "in"),
                finder="",
                logs=(("output : ", 0), ("weight: ", 1), ("in_host  : ", 2), ("in_device: ", 3)),
            ),
        )
    ),
    *_with_tile(
        Operation(
            "grouped_conv_bwd_weight",
            "Grouped Convolution Backward Weight",
            "bwd_weight",
            head=("DTYPE", "LAYOUT", *_RUN),
            dtypes=_numbered(
                "fp32", "fp16", "bf16_fp32weight", "fp16_fp8compute", "int8", "bf16", "tf32"
            ),
            # Its layout 0 is in ckProfiler's help, but was never implemented.
            layouts=_numbered(*_LAYOUTS, start=1),
            split_k="auto",
            dialect=Dialect(
                finder="",
                logs=(
                    ("output : ", 0),
                    ("weight (device): ", 3),
                    ("weight (host): ", 2),
                    ("input: ", 1),
                ),
            ),
        )
    ),
    _ungrouped("conv_fwd", "Forward", dialect=_UNGROUPED),
    _ungrouped(
        "conv_bwd_data",
        "Backward Data",
        direction="bwd_data",
        dialect=replace(_UNGROUPED, time_width=0, perf_name=False, logs=_SHORT_LOGS),
    ),
    _with_bias_relu("", "", "bias_clamp:ceil=inf"),
    _with_bias_relu("_add", "+Add", "bias_relu_add", "resi_n_k_ho_wo"),
)


@dataclass(frozen=True)
class Call:
    """What a command line's positionals say. `split_k` is a factor, `auto`, `all` or None."""

    problem: Problem
    wide_index: bool
    verify: bool
    init: int
    log: bool
    timed: bool
    split_k: int | str | None


def parse_call(operation: Operation, words: Sequence[str], fused: Fused | None = None) -> Call:
    """`words` follow the operation's name. `fused` is the user's own choice, if any."""
    head = operation.head
    given = {"G": 1} | dict(zip(head, map(_integer, head, words), strict=False))
    if len(words) <= head.index("NDIM" if "NDIM" in head else "C"):
        raise InputError(
            f"too few numbers: got {len(words)}, and {head[len(words)]} is next;"
            f" {_synopsis(operation)}"
        )
    signature = _signature(operation, given["DTYPE"], given["LAYOUT"], given.get("NDIM", 2))
    if "W_LAYOUT" in head:
        signature = replace(signature, layout=_layout_of_three(given))
    rank = signature.rank
    end = len(head) + rank * len(SPATIAL_FIELDS)
    sizes = [_integer(f"argument {n + 1}", words[n]) for n in range(len(words))[len(head) : end]]
    expected = end + bool(operation.split_k)
    if len(words) not in (expected, expected - operation.split_k_optional):
        raise InputError(
            f"too {'few' if len(words) < expected else 'many'} numbers: a {rank}D convolution"
            f" takes {expected}, got {len(words)}; {_synopsis(operation)}"
        )
    if (index := given.get("INDEX", 0)) not in (0, 1):
        raise InputError(f"unknown index type {index}; choose from 0 (any) or 1 (64-bit)")
    if not operation.grouped and given["G"] != 1:
        raise InputError(f"G must be 1 in {operation.name}; grouped_{operation.name} takes groups")
    extents: dict[str, Any] = {name: given[name] for name in "GNKC"}
    extents |= {name: sizes[n * rank : (n + 1) * rank] for n, name in enumerate(SPATIAL_FIELDS)}
    problem = Problem(
        **extents,
        direction=signature.direction,
        dtype=signature.dtype,
        layout=signature.layout,
        fused=operation.fusion(fused, given.get("OP")),
    )
    return Call(
        problem,
        wide_index=bool(index),
        verify=bool(given["VERIFY"]),
        init=given["INIT"],
        log=bool(given["LOG"]),
        timed=bool(given["TIME"]),
        split_k=_split_k(operation, words[-1]) if len(words) > end else None,
    )


def parse_listing(
    operation: Operation, words: Sequence[str], fused: Fused | None = None
) -> Signature:
    """`DTYPE LAYOUT NDIM`, which `--instances` takes."""
    if len(words) != 3:
        raise InputError(f"--instances follows DTYPE LAYOUT NDIM, not {len(words)} arguments")
    signature = _signature(operation, *map(_integer, ("DTYPE", "LAYOUT", "NDIM"), words))
    fusion = operation.fusion(fused)
    return replace(signature, fused=fusion.name if fusion else None)


def legend(names: Mapping[int, object]) -> str:
    return ", ".join(f"{number} {getattr(name, 'name', name)}" for number, name in names.items())


def _synopsis(operation: Operation) -> str:
    last = ", then SPLIT_K" if operation.split_k else ""
    rank = "NDIM" if "NDIM" in operation.head else "2"
    return (
        f"{operation.name} takes {' '.join(operation.head)}, then {rank} numbers for each of"
        f" {', '.join(SPATIAL_FIELDS)}{last}"
    )


def _signature(operation: Operation, dtype: int, layout: int, rank: int) -> Signature:
    return Signature(
        operation.direction,
        rank,
        _enumerated("data type", dtype, operation.dtypes),
        _enumerated("layout", layout, operation.layouts),
    )


def _layout_of_three(given: Mapping[str, int]) -> str:
    """0 is channels first and 1 is channels last, for each of x, w and y."""
    layouts = {(0, 0, 0): "NGCHW_GKCYX", (0, 1, 0): "NGCHW_GKYXC", (1, 1, 1): "NHWGC"}
    numbers = given["LAYOUT"], given["W_LAYOUT"], given["Y_LAYOUT"]
    if numbers not in layouts:
        raise InputError("LAYOUT, W_LAYOUT and Y_LAYOUT must be 1 1 1, 0 0 0 or 0 1 0")
    return layouts[numbers]


def _split_k(operation: Operation, word: str) -> int | str:
    """Any other number below 1 sweeps the factors, as `all` does."""
    factor = 0 if word.lower() == "all" else _integer("SPLIT_K, unless it is all,", word)
    if factor > _MOST_PARTS:
        raise InputError(f"SPLIT_K must be {_MOST_PARTS} or less, not {factor}")
    return factor if factor > 0 else operation.split_k if factor == -1 else "all"


def _integer(label: str, word: str) -> int:
    if re.fullmatch(r"[+-]?[0-9]{1,18}", word):
        return int(word)
    raise InputError(f"{label} must be a whole number, not {word[:40]!r}")


def _enumerated(what: str, number: int, names: Mapping[int, Named]) -> Named:
    if number not in names:
        raise InputError(f"unknown {what} {number}; choose from {legend(names)}")
    return names[number]
