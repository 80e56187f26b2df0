"""A Triton kernel with its arguments, which can be compiled for a device that is not here."""

import ctypes
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import triton.language as tl

from ckprof.instances.core.arguments import SharedOffset, TensorMap, leaves, mapped
from ckprof.instances.core.costs import Work
from ckprof.instances.core.target import Target
from ckprof.instances.runtime import releases
from ckprof.instances.runtime.toolchain import usual_toolchain

C_TYPES: dict[str, Any] = {
    "i32": ctypes.c_int32,
    "u32": ctypes.c_uint32,
    "i64": ctypes.c_int64,
    "fp32": ctypes.c_float,
}


@dataclass(frozen=True)
class KernelCall:
    """`args` may nest named tuples. A value in `constexpr` is compiled in.

    An `early` kernel may start before the one before it has ended (see `overlap`). The one that
    multiplies states its `work`, for `ckprof inspect`.
    """

    kernel: Any
    programs: int
    args: tuple[Any, ...]
    options: Mapping[str, Any] = field(default_factory=dict)
    early: bool = False
    work: Work | None = None

    @cached_property
    def _source(self) -> Any:
        return releases.source_of(self.kernel, self.args)

    @cached_property
    def key(self) -> str:
        """Calls with equal keys share a binary."""
        return f"{self._source.hash()}{self.options}"

    @cached_property
    def parameters(self) -> list[Any]:
        """The arguments that are passed at run time, in order."""
        return [value for _, value in leaves(self.args) if not isinstance(value, tl.constexpr)]

    @usual_toolchain()
    def compile(self, target: Target) -> Any:
        """Raises LayoutError unless the binary is laid out as the launch assumes."""
        binary = releases.compiled(self._source, target, self.options)
        if target.kind == "cuda":
            sizes = [size for value in self.parameters for size in _sizes(value)]
            releases.check_parameters(binary, [*sizes, *releases.SCRATCH_PARAMETERS])
            self.shared_offsets(binary)
        return binary

    def shared_offsets(self, binary: Any) -> list[int]:
        buffers = {value.buffer for value in self.parameters if isinstance(value, SharedOffset)}
        return releases.shared_offsets(binary, len(buffers)) if buffers else []


def compiled_in(values: Any) -> Any:
    """Nested tuples like `values`, with every leaf a constant of the kernel."""
    return mapped(tl.constexpr, values)


def _sizes(argument: Any) -> tuple[int, ...]:
    if isinstance(argument, TensorMap):
        return releases.MAP_PARAMETERS
    return (ctypes.sizeof(C_TYPES.get(releases.type_of(argument), ctypes.c_void_p)),)
