"""How many of a kernel's programs a device holds at once, and so how many waves it runs in."""

from math import ceil, prod
from typing import NamedTuple

from ckprof.instances import Target
from ckprof.instances.core.costs import Kernel
from ckprof.instances.planning.tiling import cdiv

_SCHEDULERS, _TENSOR_COLUMNS = 4, 512


class _Multiprocessor(NamedTuple):
    """Its most warps and programs, and the registers of one lane of one scheduler.

    Registers and shared memory are given out in units. NVIDIA's driver reserves some of the latter
    for each program. `shared_bytes` is stated where it is more than one program can have.
    """

    warps: int
    programs: int
    registers: int = 512
    register_unit: int = 8
    shared_unit: int = 128
    reserved_bytes: int = 1024
    shared_bytes: int | None = None


# NVIDIA's are those of cuda_occupancy.h, and AMD's those of LLVM's AMDGPU back end.
_MULTIPROCESSORS = {
    **dict.fromkeys(("sm_80", "sm_90", "sm_100", "sm_103"), _Multiprocessor(64, 32)),
    **dict.fromkeys(("sm_86", "sm_87"), _Multiprocessor(48, 16)),
    **dict.fromkeys(("sm_89", "sm_120", "sm_121"), _Multiprocessor(48, 24)),
    **dict.fromkeys(("gfx90a", "gfx942"), _Multiprocessor(32, 32, 512, 8, 512, 0)),
    "gfx950": _Multiprocessor(32, 32, 512, 8, 1280, 0),
    **dict.fromkeys(("gfx1200", "gfx1201"), _Multiprocessor(64, 32, 1536, 24, 512, 0, 128 * 1024)),
}


class Occupancy(NamedTuple):
    """The `programs` that fit on one multiprocessor, and their `share` of its most warps."""

    programs: int
    share: float
    limited_by: tuple[str, ...]


def occupancy_of(kernel: Kernel, target: Target) -> Occupancy | None:
    """None for a copy, or on an architecture whose limits are not known."""
    registers, _, shared = kernel.resources
    room = _MULTIPROCESSORS.get(target.arch)
    if not (room and registers and kernel.threads) or shared is None:
        return None
    warps = cdiv(kernel.threads, target.warp_threads)
    by_registers = room.registers // _rounded(registers, room.register_unit) * _SCHEDULERS
    limits = {
        "registers": by_registers // warps,
        "warps": room.warps // warps,
        "programs": room.programs,
    }
    if taken := _rounded(shared + room.reserved_bytes, room.shared_unit):
        total = room.shared_bytes or target.shared_bytes + room.reserved_bytes
        limits["shared memory"] = total // taken if shared <= target.shared_bytes else 0
    if kernel.code and kernel.code.tensor_columns:
        limits["tensor memory"] = _TENSOR_COLUMNS // kernel.code.tensor_columns
    programs = min(limits.values())
    binding = tuple(name for name, limit in limits.items() if limit == programs)
    return Occupancy(programs, programs * warps / room.warps, binding)


def waves_of(kernel: Kernel, occupancy: Occupancy | None, target: Target) -> float | None:
    """Of programs, or of the tiles that persistent programs take in turns."""
    if not (occupancy and occupancy.programs and kernel.grid):
        return None
    return _pieces(kernel) / (occupancy.programs * target.multiprocessors)


def idle_share(kernel: Kernel, target: Target) -> float:
    """The time that multiprocessors wait for the busiest one, if all pieces of work are alike."""
    if not kernel.grid:
        return 0
    streamed = kernel.work and kernel.work.streamed
    each = (prod(kernel.grid) if streamed else _pieces(kernel)) / target.multiprocessors
    return 1 - each / ceil(each)


def _pieces(kernel: Kernel) -> int:
    return (kernel.work and kernel.work.tiles) or prod(kernel.grid)


def _rounded(size: int, unit: int) -> int:
    return cdiv(size, unit) * unit
