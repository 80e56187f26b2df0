"""A Triton kernel with its arguments, which can be compiled for a device that is not here.

Triton's own launcher makes a new binary whenever an integer is 1 or divisible by 16. Here an
argument says what may be assumed of it, so one binary serves every size.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Self

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.experimental.gluon._runtime import GluonASTSource
from triton.language import constexpr
from triton.runtime.jit import mangle_type

from ckprof.instances.contract import Launch
from ckprof.instances.target import Target

Path = tuple[int, ...]

_binaries: dict[tuple[str, bool, int], Any] = {}


class Multiple(int):
    """A run-time integer that the compiler may assume divisible by `factor`."""

    factor: int

    def __new__(cls, value: int, factor: int) -> Self:
        if value % factor:
            raise ValueError(f"{value} is not a multiple of {factor}")
        number = super().__new__(cls, value)
        number.factor = factor
        return number


class Unsigned(int):
    """A run-time integer of 32 unsigned bits."""


class Word(int):
    """A run-time integer of 64 bits, however small."""


@dataclass(frozen=True)
class KernelCall:
    """`args` may nest named tuples. A value in `constexpr` is compiled in.

    An `early` kernel may start before the one before it has ended (see `overlap`). Triton's
    boxes are powers of two, so each descriptor's is stretched to its `box_rows` on loading.
    """

    kernel: Any
    programs: int
    args: tuple[Any, ...]
    options: Mapping[str, Any] = field(default_factory=dict)
    early: bool = False
    box_rows: tuple[int, ...] = ()

    @cached_property
    def _source(self) -> Any:
        constants: dict[Path, Any] = {}
        hints: dict[Path, Any] = {}
        types = _type_of(self.args, (), constants, hints)
        source = GluonASTSource if self.kernel.is_gluon() else ASTSource
        return source(
            self.kernel, dict(zip(self.kernel.arg_names, types, strict=True)), constants, hints
        )

    @cached_property
    def key(self) -> str:
        """Calls with equal keys share a binary."""
        return f"{self._source.hash()}{self.options}"

    def compile(self, target: Target) -> Any:
        """Compile, or read from Triton's cache on disk. This creates no GPU context."""
        return triton.compile(self._source, _triton_target(target), dict(self.options))

    def bind(self, target: Target) -> Launch:
        if target.kind == "interpreter":
            return lambda: self.kernel[(self.programs,)](*_interpreted(self.args))
        # A binary is loaded into the device that is current when it is first used.
        slot = (self.key, self.early, torch.cuda.current_device())
        if slot not in _binaries:
            binary = _binaries[slot] = self.compile(target)
            if self.early:
                # Only the launcher reads this. As an option, it would make a second binary.
                binary.metadata = binary.metadata._replace(launch_pdl=True)
            for index, rows in enumerate(self.box_rows):
                binary.metadata.tensordesc_meta[index]["block_size"][1] = rows
        run = _binaries[slot][(self.programs, 1, 1)]
        return lambda: run(*self.args)


def _like(model: tuple[Any, ...], items: list[Any]) -> tuple[Any, ...]:
    return type(model)(*items) if hasattr(model, "_fields") else tuple(items)


def _interpreted(value: Any) -> Any:
    """Unwrap constants for the interpreter, except integers, which it would make tensors."""
    if isinstance(value, tuple):
        return _like(value, list(map(_interpreted, value)))
    if isinstance(value, constexpr) and not isinstance(value.value, int):
        return value.value
    return value


def _type_of(value: Any, path: Path, constants: dict[Path, Any], hints: dict[Path, Any]) -> Any:
    if isinstance(value, tuple):
        types = [_type_of(item, (*path, i), constants, hints) for i, item in enumerate(value)]
        return _like(value, types)
    if isinstance(value, constexpr):
        constants[path] = value.value
        return "constexpr"
    if isinstance(value, Multiple | torch.Tensor):
        hints[path] = [["tt.divisibility", value.factor if isinstance(value, Multiple) else 16]]
    if isinstance(value, int):
        wide = isinstance(value, Word) or abs(value) >= 2**31
        return "u32" if isinstance(value, Unsigned) else "i64" if wide else "i32"
    return mangle_type(value)


def _triton_target(target: Target) -> Any:
    return GPUTarget(target.kind, target.capability or target.arch, target.warp_threads)
