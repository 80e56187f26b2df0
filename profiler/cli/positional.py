"""ckProfiler's positional arguments."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

from ckprof.ops import InputError, Problem, Signature
from ckprof.ops.problem import SPATIAL_FIELDS
from ckprof.profiler.cli.options import Options
from ckprof.profiler.operations import Operation
from ckprof.profiler.settings import Settings

HEAD = ("DTYPE", "LAYOUT", "INDEX", "VERIFY", "INIT", "LOG", "TIME", "NDIM", "G", "N", "K", "C")
_INIT = {0: "zeros", 1: "integers"}


@dataclass(frozen=True)
class Invocation:
    problem: Problem
    settings: Settings
    log: bool


def usage(operation: Operation) -> str:
    return f"""\b
ckProfiler's positional form:
  {" ".join(HEAD)}, then NDIM numbers
  for each of filter, input, stride, dilation, left pad and right pad
  DTYPE   {_legend(operation.dtypes[:5])},
          {_legend(operation.dtypes[5:], 5)}
  LAYOUT  {_legend(operation.layouts)}
  INDEX   0 any offset width, 1 only 64-bit offsets
  INIT    the timed data: 0 zeros, 1 integers, 2 random
  VERIFY, LOG and TIME are 0 or 1; K and C are per group"""


def _legend(names: Sequence[str], start: int = 0) -> str:
    return ", ".join(f"{number} {name}" for number, name in enumerate(names, start))


def parse_signature(operation: Operation, words: Sequence[str], options: Options) -> Signature:
    """`DTYPE LAYOUT NDIM`, which `--instances` takes."""
    if len(words) != 3:
        raise InputError(f"--instances follows DTYPE LAYOUT NDIM, not {len(words)} arguments")
    dtype, layout, rank = map(_integer, ("DTYPE", "LAYOUT", "NDIM"), words)
    return _signature(operation, dtype, layout, rank, options)


def parse(operation: Operation, words: Sequence[str], options: Options) -> Invocation:
    labels = (*HEAD, *(f"argument {n}" for n in range(len(HEAD) + 1, len(words) + 1)))
    numbers = list(map(_integer, labels, words))
    if len(numbers) <= HEAD.index("NDIM"):
        raise InputError(
            f"too few numbers: got {len(numbers)}, and {HEAD[len(numbers)]} is next;"
            f" `ckprof {operation.name} --help` lists them"
        )
    dtype, layout, index, verify, init, log, timed, rank = numbers[:8]
    signature = _signature(operation, dtype, layout, rank, options)
    expected = len(HEAD) + rank * len(SPATIAL_FIELDS)
    if len(numbers) != expected:
        raise InputError(
            f"too {'few' if len(numbers) < expected else 'many'} numbers: a {rank}D convolution"
            f" takes {expected}, got {len(numbers)}; `ckprof {operation.name} --help` lists them"
        )
    if index not in (0, 1):
        raise InputError(f"unknown index type {index}; choose from 0 (any) or 1 (64-bit)")
    G, N, K, C = numbers[8:12]
    filter, input, stride, dilation, left_pad, right_pad = (
        numbers[start : start + rank] for start in range(len(HEAD), expected, rank)
    )
    problem = Problem(
        G=G,
        N=N,
        K=K,
        C=C,
        filter=filter,
        input=input,
        stride=stride,
        dilation=dilation,
        left_pad=left_pad,
        right_pad=right_pad,
        direction=operation.direction,
        dtype=signature.dtype,
        layout=signature.layout,
        name=operation.name,
    )
    data = _INIT.get(init, "random")
    _agree("--batch", options.batch, "N", N)
    _agree("--data", options.data, "INIT", data)
    if options.no_verify and verify:
        raise InputError(f"--no-verify contradicts the positional VERIFY, which is {verify}")
    if options.device == "interpreter" and not verify:
        raise InputError("--device interpreter only verifies, so VERIFY must be 1")
    settings = options.settings(operation.pool)
    selection = replace(settings.selection, wide_index=bool(index))
    settings = replace(
        settings, selection=selection, verify=bool(verify), timed=bool(timed), data=data
    )
    return Invocation(problem, settings, log=bool(log and verify))


def _signature(
    operation: Operation, dtype: int, layout: int, rank: int, options: Options
) -> Signature:
    signature = Signature(
        operation.direction,
        rank,
        _enumerated("data type", dtype, operation.dtypes),
        _enumerated("layout", layout, operation.layouts),
    )
    _agree("--dtype", ",".join(options.dtypes) or None, "DTYPE", signature.dtype)
    _agree("--layout", options.layout, "LAYOUT", signature.layout)
    return signature


def _integer(label: str, word: str) -> int:
    if re.fullmatch(r"[+-]?[0-9]{1,18}", word):
        return int(word)
    raise InputError(f"{label} must be a whole number, not {word!r}")


def _enumerated(what: str, number: int, names: Sequence[str]) -> str:
    if not 0 <= number < len(names):
        raise InputError(f"unknown {what} {number}; choose from {_legend(names)}")
    return names[number]


def _agree(option: str, given: object, positional: str, value: object) -> None:
    if given is not None and given != value:
        raise InputError(
            f"{option} {given} contradicts the positional {positional}, which is {value}"
        )
