"""ckProfiler's positional form, reconciled with the options."""

import re
import textwrap
from collections.abc import Sequence
from dataclasses import dataclass, replace

from ckprof.ops import InputError, Problem, Signature
from ckprof.profiler.ckprofiler.operations import Operation, legend, parse_call, parse_listing
from ckprof.profiler.core.settings import Settings
from ckprof.profiler.sweep.options import Options

_INIT = {0: "zeros", 1: "integers"}


@dataclass(frozen=True)
class Invocation:
    problem: Problem
    settings: Settings
    log: bool


def usage(operation: Operation) -> str:
    meanings = {
        "DTYPE": legend(operation.dtypes),
        "OP": legend(operation.fusions),
        "LAYOUT": legend(operation.layouts),
        "W_LAYOUT": "0 KCYX, 1 KYXC",
        "Y_LAYOUT": "as LAYOUT",
        "INDEX": "0 any offset width, 1 only 64-bit offsets",
        "INIT": "the timed data: 0 zeros, 1 integers, 2 random",
    }
    lines = "\n".join(
        _wrapped(label, meanings[label]) for label in operation.head if label in meanings
    )
    if operation.split_k:
        lines += f"\n  SPLIT_K comes last: a factor, all, or -1 for {operation.split_k}"
    if operation.split_k_optional:
        lines += "; 1 if left out"
    return f"""\b
ckProfiler's positional form:
  {" ".join(operation.head)}, then {"NDIM" if "NDIM" in operation.head else 2} numbers
  for each of filter, input, stride, dilation, left pad and right pad
{lines}
  VERIFY, LOG and TIME are 0 or 1; K and C are per group"""


def _wrapped(label: str, meaning: str) -> str:
    """Lines break only after a comma, so that a number stays beside its name."""
    glued = re.sub("(?<!,) ", "~", meaning)
    text = textwrap.fill(glued, 76, initial_indent=f"  {label:7} ", subsequent_indent=" " * 10)
    return text.replace("~", " ")


def parse_signature(operation: Operation, words: Sequence[str], options: Options) -> Signature:
    signature = parse_listing(operation, words, options.fuse)
    _agree_on_signature(signature, options)
    return signature


def parse(operation: Operation, words: Sequence[str], options: Options) -> Invocation:
    call = parse_call(operation, words, options.fuse)
    data = _INIT.get(call.init, "random")
    _agree_on_signature(call.problem.signature, options)
    _agree("--batch", options.batch, "N", call.problem.N)
    _agree("--data", options.data, "INIT", data)
    options.check_split([operation.direction])
    if call.split_k:
        _agree("--split-k", options.split_k, "SPLIT_K", call.split_k)
    split_k = call.split_k or options.split_k or (1 if operation.split_k_optional else "auto")
    if call.verify and not options.verify:
        raise InputError("--no-verify contradicts the positional VERIFY, which is 1")
    if options.waive and not call.verify:
        raise InputError("the positional VERIFY is 0, so --waive has no check to skip")
    if options.device == "interpreter" and not call.verify:
        raise InputError("--device interpreter only verifies, so VERIFY must be 1")
    if options.search == "tune" and not call.timed:
        raise InputError("--search tune goes by times, so TIME must be 1")
    settings = options.settings(operation.pool)
    selection = replace(settings.selection, wide_index=call.wide_index, split_k=split_k)
    settings = replace(
        settings, selection=selection, verify=call.verify, timed=call.timed, data=data
    )
    return Invocation(replace(call.problem, name=operation.name), settings, call.log)


def _agree_on_signature(signature: Signature, options: Options) -> None:
    _agree("--dtype", ",".join(options.dtype) or None, "DTYPE", signature.dtype)
    _agree("--layout", options.layout, "LAYOUT", signature.layout)


def _agree(option: str, given: object, positional: str, value: object) -> None:
    if given is not None and given != value:
        raise InputError(
            f"{option} {given} contradicts the positional {positional}, which is {value}"
        )
