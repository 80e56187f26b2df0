"""The few calls of CUDA's driver that a launch needs."""

import ctypes
import functools
from collections.abc import Iterable
from ctypes import byref, c_int, c_uint, c_uint32, c_uint64, c_void_p
from typing import Any

from ckprof.instances.core.arguments import TensorMap

# The driver's enumerations.
_MAX_DYNAMIC_SHARED_BYTES, _PREFER_SHARED, _PROGRAMMATIC_STREAM_SERIALIZATION = 8, 1, 6
_UNSIGNED_TYPES, _TFLOAT32, _SWIZZLES, _FETCH_128 = (
    {1: 0, 2: 1, 4: 2},
    11,
    {32: 1, 64: 2, 128: 3},
    2,
)
_SHARED_BYTES_WITHOUT_ASKING = 48 * 1024
_BLOCK_ADDRESS, _BLOCK_SIZE = 1, 2
_MAP_WORDS, _MAP_ALIGNMENT = 16, 64
# Drivers up to 13.1 set a bit in a descriptor that is unsafe for a tensor under 128 KiB.
# CUTLASS and Triton clear it too.
_LAST_FAULTY_DRIVER, _SMALL_BYTES, _UNSAFE_BIT = 13010, 128 * 1024, 1 << 21


class LaunchAttribute(ctypes.Structure):
    _fields_ = (("id", c_uint64), ("value", c_int * 16))


class LaunchConfig(ctypes.Structure):
    _fields_ = (
        ("grid", c_uint * 3),
        ("block", c_uint * 3),
        ("shared_bytes", c_uint),
        ("stream", c_void_p),
        ("attributes", ctypes.POINTER(LaunchAttribute)),
        ("attribute_count", c_uint),
    )


@functools.cache
def library() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


def check(status: int) -> None:
    if status:
        text = ctypes.c_char_p(b"unknown error")
        library().cuGetErrorString(status, byref(text))
        raise RuntimeError(f"CUDA error {status}: {(text.value or b'').decode()}")


def ensure_context(device: int) -> None:
    """A thread that has not used CUDA yet has none. torch uses the device's primary context."""
    context = c_void_p()
    check(library().cuCtxGetCurrent(byref(context)))
    if not context:
        check(library().cuDevicePrimaryCtxRetain(byref(context), device))
        check(library().cuCtxSetCurrent(context))


def load(cubin: bytes, name: str, shared_bytes: int) -> c_void_p:
    """A kernel, in the current context."""
    module, function = c_void_p(), c_void_p()
    check(library().cuModuleLoadData(byref(module), cubin))
    check(library().cuModuleGetFunction(byref(function), module, name.encode()))
    if shared_bytes > _SHARED_BYTES_WITHOUT_ASKING:
        check(library().cuFuncSetCacheConfig(function, _PREFER_SHARED))
        check(library().cuFuncSetAttribute(function, _MAX_DYNAMIC_SHARED_BYTES, shared_bytes))
    return function


def launch_config(programs: int, threads: int, shared_bytes: int, early: bool) -> LaunchConfig:
    overlap = LaunchAttribute(_PROGRAMMATIC_STREAM_SERIALIZATION, (1,))
    return LaunchConfig(
        (programs, 1, 1), (threads, 1, 1), shared_bytes, None, ctypes.pointer(overlap), early
    )


class ParameterBlock:
    """A kernel's parameters, laid out as in its binary, so that the driver copies them at once.

    `extra` is the launch's argument of that name. A descriptor may lie at the offset `aligned`.
    """

    def __init__(self, size: int, aligned: int) -> None:
        room = ctypes.create_string_buffer(size + _MAP_ALIGNMENT)
        skip = -(ctypes.addressof(room) + aligned) % _MAP_ALIGNMENT
        self.bytes, self._size = (ctypes.c_char * size).from_buffer(room, skip), c_uint64(size)
        start, count = map(ctypes.addressof, (self.bytes, self._size))
        self.extra = (c_void_p * 5)(_BLOCK_ADDRESS, start, _BLOCK_SIZE, count, None)


def put_descriptor(spec: TensorMap, address: int, block: ParameterBlock, offset: int) -> None:
    """Its first word is the address, and storing another there points it at another tensor, as
    PTX's `tensormap.replace` does."""
    words, version = (c_uint64 * _MAP_WORDS).from_buffer(block.bytes, offset), c_int()
    _encode(words, spec, c_void_p(address))
    if words[0] != address:
        raise RuntimeError("this driver's TMA descriptors do not start with the tensor's address")
    check(library().cuDriverGetVersion(byref(version)))
    last = sum((n - 1) * stride for n, stride in zip(spec.shape, spec.strides, strict=True))
    if last * spec.base.itemsize + 1 < _SMALL_BYTES and version.value <= _LAST_FAULTY_DRIVER:
        words[1] &= ~_UNSAFE_BIT


def _encode(words: Any, spec: TensorMap, address: c_void_p) -> None:
    size, (rows, columns) = spec.base.itemsize, spec.box
    tensor = (
        *(words, _TFLOAT32 if spec.tf32 else _UNSIGNED_TYPES[size], len(spec.shape), address),
        _innermost_first(c_uint64, spec.shape),
        _innermost_first(c_uint64, (size * stride for stride in spec.strides[:-1])),
    )
    # No interleaving, and zeros past the edges.
    copies = (0, _SWIZZLES[spec.swizzle_bytes], _FETCH_128, 0)
    if spec.corners:
        first, last, strides = zip(*spec.corners, strict=True)
        corners = (_innermost_first(c_int, corner) for corner in (first, last))
        steps = _innermost_first(c_uint32, (1, *strides, 1))
        check(library().cuTensorMapEncodeIm2col(*tensor, *corners, columns, rows, steps, *copies))
    else:
        box, steps = (_innermost_first(c_uint32, n) for n in ((1, rows, columns), (1, 1, 1)))
        check(library().cuTensorMapEncodeTiled(*tensor, box, steps, *copies))


def _innermost_first(kind: Any, values: Iterable[int]) -> Any:
    listed = list(values)
    return (kind * len(listed))(*reversed(listed))
