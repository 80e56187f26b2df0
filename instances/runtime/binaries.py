"""Facts that are read from a compiled kernel, with no device."""

import re
import struct
from collections.abc import Iterator
from typing import Any

from ckprof.instances.core.costs import Resources

# In a cubin's section `.nv.info`: the kind of record that has a length, and two attributes.
_SIZED, _STACK_BYTES, _REGISTERS = 4, 0x12, 0x2F


def resources_of(binary: Any) -> Resources:
    if "cubin" in binary.asm:
        attributes = dict(_attributes(_section(binary.asm["cubin"], b".nv.info")))
        registers, stack = attributes.get(_REGISTERS), attributes.get(_STACK_BYTES)
    else:
        registers = _stated(binary, ".vgpr_count")
        stack = _stated(binary, ".private_segment_fixed_size")
    return Resources(registers, stack, binary.metadata.shared)


def _stated(binary: Any, name: str) -> int | None:
    """A figure in AMD's assembly."""
    found = re.search(rf"{re.escape(name)}:\s*(\d+)", binary.asm["amdgcn"])
    return int(found[1]) if found else None


def _section(elf: bytes, name: bytes) -> bytes:
    table, size, count, names = struct.unpack_from("<Q10x3H", elf, 40)
    headers = [struct.unpack_from("<I20x2Q", elf, table + size * n) for n in range(count)]
    for label, start, length in headers:
        if elf.startswith(name + b"\0", headers[names][1] + label):
            return elf[start : start + length]
    return b""


def _attributes(records: bytes) -> Iterator[tuple[int, int]]:
    """Those that give a function a number. Triton's cubins hold one kernel."""
    at = 0
    while at < len(records):
        kind, attribute, length = struct.unpack_from("<BBH", records, at)
        if (kind, length) == (_SIZED, 8):
            yield attribute, struct.unpack_from("<I", records, at + 8)[0]
        at += 4 + length * (kind == _SIZED)
