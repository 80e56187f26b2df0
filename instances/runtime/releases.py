"""All that differs between Triton's releases, and every use of Triton's internals.

Gluon is imported only when a Gluon kernel asks for one of its names, so a release that breaks it
leaves the portable kernels working.
"""

import ast
import contextlib
import functools
import hashlib
import importlib
import linecache
import re
import subprocess
import tempfile
from collections.abc import Callable, Mapping
from typing import Any

import torch
import triton
import triton.language as tl

from ckprof.instances.core.arguments import (
    ROW_BYTES,
    Counters,
    Multiple,
    Pointer,
    SharedOffset,
    Table,
    TensorMap,
    Unsigned,
    leaves,
    mapped,
)
from ckprof.instances.core.target import Target
from ckprof.instances.runtime.cubin import parameter_offsets

TESTED = ("3.6", "3.7", "3.8", "3.9")
RELEASE = ".".join(triton.__version__.split(".")[:2])

# Where Triton sees no contiguous run in a tile, it lays a warp's lanes along this axis.
DEFAULT_LANES_AXIS = 0 if RELEASE == "3.6" else 1

_GLUON = "triton.experimental.gluon.language"
# Where each of Gluon's operations is, and its names, newest first.
_RENAMED = {
    "barrier": (_GLUON, None, ("barrier", "thread_barrier")),
    "reinterpret": (_GLUON, "shared_memory_descriptor", ("reinterpret", "_reinterpret")),
    "tma_load": (f"{_GLUON}.nvidia.hopper", "tma", ("async_load", "async_copy_global_to_shared")),
    "tma_store": (
        f"{_GLUON}.nvidia.hopper",
        "tma",
        ("async_store", "async_copy_shared_to_global"),
    ),
}
# A TMA descriptor is followed by its three sizes and three strides, and a kernel's own parameters
# by two pointers to scratch memory.
MAP_PARAMETERS = (128, 4, 4, 4, 8, 8, 8)
SCRATCH_PARAMETERS = (8, 8)
# PTX that takes a 64-bit register apart.
_HALVES_TAKEN = re.compile(r"mov\.b64\s+\{")
_JIT_OPTIONS = (
    "do_not_specialize",
    "do_not_specialize_on_alignment",
    "debug",
    "noinline",
    "launch_metadata",
)


class LayoutError(RuntimeError):
    """A compiled kernel is not laid out as its launch assumes."""


def why_unbuildable(family: str) -> str | None:
    """The reason to give when a family's kernel fails to build, if this Triton is untested."""
    if RELEASE in TESTED:
        return None
    tested = f"{', '.join(TESTED[:-1])} and {TESTED[-1]}"
    return f"{family} cannot be built on Triton {RELEASE}; ckprof is tested on Triton {tested}"


def __getattr__(name: str) -> Any:
    if name not in _RENAMED:
        raise AttributeError(name)
    module, member, names = _RENAMED[name]
    owner = importlib.import_module(module)
    owner = getattr(owner, member) if member else owner
    return getattr(owner, next((n for n in names if hasattr(owner, n)), names[0]))


def _keep_nested_constants() -> None:
    """Triton 3.6 leaves the type of a nested tuple stale when it builds a function's arguments.

    A loop or a worker partition rebuilds its values from their types, so the constants in such a
    tuple would silently become None.
    """
    function = importlib.import_module("triton.compiler.code_generator").ASTFunction
    deserialize = function.deserialize

    def settled(value: Any) -> Any:
        for index, item in enumerate(value.values):
            if isinstance(item, tl.tuple):
                value._setitem(index, settled(item))
        return value

    function.deserialize = lambda *arguments: settled(deserialize(*arguments))


def _hash_callees_first() -> None:
    """Up to 3.7, a function's hash covers a callee's constants only if that was hashed before.

    A kernel's key would then depend on what the process had compiled, and miss the cache.
    """
    finder = importlib.import_module("triton.runtime.jit").DependenciesFinder
    update = finder._update_hash

    def updated(self: Any, callee: Any) -> None:
        _ = callee.cache_key
        update(self, callee)

    finder._update_hash = updated


if RELEASE == "3.6":
    _keep_nested_constants()
if RELEASE in ("3.6", "3.7"):
    _hash_callees_first()


def skip_autotuning() -> None:
    """The interpreter cannot time, so let `triton.autotune` take its first configuration."""
    autotuner = importlib.import_module("triton.runtime.autotuner").Autotuner
    autotuner._bench = lambda *arguments, **keywords: [0.0]


def hash_triton() -> None:
    """Triton hashes all its own files before a process's first compile. A fork inherits that."""
    importlib.import_module("triton.runtime.cache").triton_key()


@functools.cache
def triton_dtype(dtype: torch.dtype) -> Any:
    return tl.str_to_ty(_pointer_type(dtype)[1:], None)


def _type_name(value: Any) -> str:
    return importlib.import_module("triton.runtime.jit").mangle_type(value)


@functools.cache
def _pointer_type(dtype: torch.dtype) -> str:
    return _type_name(torch.empty(0, dtype=dtype, device="meta"))


@functools.cache
def _map_type(dtype: torch.dtype, rows: int, columns: int) -> str:
    gl = importlib.import_module(_GLUON)
    hopper = importlib.import_module("triton.experimental.gluon.nvidia.hopper")
    block = [1, rows, columns]
    layout = gl.NVMMASharedLayout(min(columns * dtype.itemsize, ROW_BYTES), 8 * dtype.itemsize, 3)
    like = torch.empty(block, dtype=dtype, device="meta")
    return _type_name(hopper.TensorDescriptor.from_tensor(like, block, layout))


def type_of(argument: Any) -> str:
    match argument:
        case tl.constexpr():
            return "constexpr"
        case Pointer():
            return _pointer_type(argument.dtype)
        case Table():
            return _pointer_type(argument.values.dtype)
        case Counters():
            return _pointer_type(torch.int32)
        case TensorMap():
            return _map_type(argument.base.dtype, *argument.block)
        case float():
            return "fp32"
        case Unsigned():
            return "u32"
        case SharedOffset():
            return "i32"
    return "i64" if abs(argument) >= 2**31 else "i32"


def source_of(kernel: Any, arguments: tuple[Any, ...]) -> Any:
    """What Triton compiles. Sources with equal `hash()` give one binary."""
    constants, hints = {}, {}
    for path, value in leaves(arguments):
        if isinstance(value, tl.constexpr):
            constants[path] = value.value
        elif isinstance(value, Multiple | Pointer | Table | Counters):
            hints[path] = [["tt.divisibility", getattr(value, "factor", 16)]]
    if kernel.is_gluon():
        kind = importlib.import_module("triton.experimental.gluon._runtime").GluonASTSource
    else:
        kind = triton.compiler.ASTSource
    types = dict(zip(kernel.arg_names, mapped(type_of, arguments), strict=True))
    return kind(kernel, types, constants, hints)


def compiled(source: Any, target: Target, options: Mapping[str, Any]) -> Any:
    """Compile, or read from Triton's cache on disk. This creates no GPU context."""
    # Fusing a multiply with an add stops being the default after 3.9.
    options, gpu = {"enable_fp_fusion": True, **options}, _gpu_target(target)

    def mended(binary: Any, stage: str, mend: Callable[[str], str]) -> Any:
        if (text := mend(binary.asm[stage])) == binary.asm[stage]:
            return binary
        cache = importlib.import_module("triton.runtime.cache").get_cache_manager(binary.hash)
        name = f"{hashlib.sha256(text.encode()).hexdigest()}.{stage}"
        path = cache.get_file(name) or cache.put(text, name)
        return triton.compile(source, gpu, {**options, "ir_override": path})

    binary = triton.compile(source, gpu, options)
    if target.kind == "cuda" and _HALVES_TAKEN.search(binary.asm["ptx"]):
        binary = mended(binary, "llir", _with_wrapping_lanes)
    if RELEASE in ("3.6", "3.7") and target.capability == 90 and not source.fn.is_gluon():
        binary = mended(binary, "ptx", _with_full_waits)
    return binary


def _with_wrapping_lanes(llir: str) -> str:
    """Drop the promise that the lanes of a vector do not overflow.

    LLVM's vectoriser may fill an unused lane with a value that does. Where two lanes then share a
    64-bit register, the back end lets the overflow carry into the other.
    """
    return re.sub(r"= (add|sub|mul|shl)(?: n[su]w)+ <", r"= \1 <", llir)


def _with_full_waits(ptx: str) -> str:
    """End each turn of a loop with no multiply running, if one has an operand in registers.

    Up to 3.7, the next turn overwrites those registers meanwhile (Triton's issue 9433).
    """
    # A block ends at a label, or at a branch to one.
    blocks = re.split(r"(?=\$L__BB)", ptx)
    for number, block in enumerate(blocks):
        if re.search(r"wgmma\.mma_async\S* \{[^}]*\}, \{", block):
            blocks[number] = re.sub(r"(?s)\A(.*wait_group\.sync\.aligned) \d+", r"\1 0", block)
    return "".join(blocks)


def _gpu_target(target: Target) -> Any:
    kind = importlib.import_module("triton.backends.compiler").GPUTarget
    return kind(target.kind, target.capability or target.arch, target.warp_threads)


def disassembled(cubin: bytes) -> bytes:
    """SASS, with the source's line numbers. Triton's own `asm["sass"]` stops after 64 KiB."""
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(cubin)
        file.flush()
        tool = triton.knobs.nvidia.nvdisasm.path
        return subprocess.check_output([tool, "--print-code", "--print-line-info", file.name])


def launches_of(
    work: Callable[[], object], absent: Target | None = None
) -> list[tuple[Any, tuple[int, ...]]]:
    """The binary and the grid of each `kernel[grid](...)` that `work` calls.

    For an `absent` device they are only compiled, and an autotuner takes its first config. This
    process can then run no Triton kernel again.
    """
    from unittest import mock

    function = importlib.import_module("triton.runtime.jit").JITFunction
    usual, launches = function.run, []

    def run(self: Any, *args: Any, grid: Any, warmup: bool, **keywords: Any) -> Any:
        binary = usual(self, *args, grid=grid, warmup=warmup or bool(absent), **keywords)
        if not warmup:
            named = {name: value for name, value in keywords.items() if name in self.arg_names}
            bound = self.signature.bind(*args, **named)
            bound.apply_defaults()
            sizes = grid(bound.arguments) if callable(grid) else grid
            launches.append((binary, tuple(map(int, sizes))))
        return binary

    with contextlib.ExitStack() as patches:
        patches.enter_context(mock.patch.object(function, "run", run))
        if absent:
            driver = mock.Mock(["get_current_device", "get_current_stream", "get_current_target"])
            driver.get_current_target.return_value = _gpu_target(absent)
            triton.runtime.driver.set_active(driver)
            tuner = triton.runtime.Autotuner
            patches.enter_context(mock.patch.object(tuner, "_bench", return_value=[0.0] * 3))
            # Made-up times must not reach the autotuner's cache on disk.
            patches.enter_context(
                mock.patch.object(tuner, "check_disk_cache", lambda *given: given[-1]())
            )
        work()
    return launches


def check_parameters(binary: Any, sizes: list[int]) -> None:
    """A launch passes values of these sizes, and no scratch memory."""
    entry = binary.asm["ptx"].partition(".entry")[2].partition(")")[0]
    declared = re.findall(r"\.param[^,]*?\.[bufs](\d+)\b[^,\[]*(?:\[(\d+)\])?", entry)
    found = [int(bits) // 8 * int(count or 1) for bits, count in declared]
    if found != sizes:
        raise LayoutError(f"{binary.name} has parameters of {found} bytes, not {sizes}")
    if len(parameter_offsets(binary)) != len(sizes):
        raise LayoutError(f"{binary.name} does not say where each of its parameters lies")
    if binary.metadata.global_scratch_size or binary.metadata.profile_scratch_size:
        raise LayoutError(f"{binary.name} needs scratch memory, which its launch does not give")


def shared_offsets(binary: Any, count: int) -> list[int]:
    """Where Triton put the `count` buffers that the kernel marked, in order.

    Gluon hides a buffer's address, which PTX needs. So the kernel names each buffer in an
    `mbarrier.inval` that never runs, and the launch passes the offset that it finds there.
    """
    marks = re.findall(r"mbarrier\.inval.*?@global_smem(?:, i\d+ (\d+))?\)", binary.asm["llir"])
    if len(marks) != count:
        raise LayoutError(f"{binary.name} shows the address of {len(marks)} buffers, not {count}")
    return [int(offset or 0) for offset in marks]


def reduced_kernel(value: Any) -> tuple[Any, ...] | None:
    """For pickle. A Triton function holds locks and binaries, so it is made again from source."""
    jit = importlib.import_module("triton.runtime.jit")
    if not isinstance(value, jit.JITCallable):
        return None
    options = {name: getattr(value, name) for name in _JIT_OPTIONS if hasattr(value, name)}
    # Only the decorator heeds TRITON_INTERPRET.
    make = jit.jit if type(value) is jit.JITFunction else type(value)
    file = value.fn.__code__.co_filename
    source = (file, linecache.getlines(file))
    return _rebuilt_kernel, (make, value.fn, source, _globals_of(value), options)


def _globals_of(kernel: Any) -> dict[str, Any]:
    """Triton reads the source, which names more than the bytecode does: in annotations, say."""
    named = {node.id for node in ast.walk(kernel.parse()) if isinstance(node, ast.Name)}
    named -= {kernel.__name__, *kernel.fn.__code__.co_varnames}
    # Its interpreter also looks there for the language, whether or not the kernel names it.
    scope = kernel.fn.__globals__.items()
    return {name: value for name, value in scope if name in named or value is tl}


def _rebuilt_kernel(
    make: Callable[..., Any],
    function: Any,
    source: tuple[str, list[str]],
    names: dict[str, Any],
    options: dict[str, Any],
) -> Any:
    function.__globals__.update(names)
    file, lines = source
    # cloudpickle may give all the code that it carries one file name.
    function.__code__ = function.__code__.replace(co_filename=file)
    # A notebook's cell is no file. With no time of change, the entry is never checked against one.
    linecache.cache[file] = (sum(map(len, lines)), None, lines, file)
    return make(function, **options)


def forget_assembler() -> None:
    """Triton asks once for its version, which is in the key of each cached binary."""
    importlib.import_module("triton.backends.nvidia.compiler").get_ptxas_version.cache_clear()
