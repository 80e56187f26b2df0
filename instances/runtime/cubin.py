"""Read the attributes of a kernel from its cubin, which is an ELF file."""

import struct
from collections.abc import Iterator
from typing import Any

# In a cubin's section `.nv.info`: the kind of record that has a length, and three attributes.
_SIZED, _STACK_BYTES, _REGISTERS, _PARAMETER = 4, 0x12, 0x2F, 0x17


def registers_and_stack(binary: Any) -> tuple[int | None, int | None]:
    """Triton's cubins hold one kernel."""
    records = _records(binary, ".nv.info")
    attributes = {key: struct.unpack("<4xI", data)[0] for key, data in records if len(data) == 8}
    return attributes.get(_REGISTERS), attributes.get(_STACK_BYTES)


def parameter_offsets(binary: Any) -> list[int]:
    """Where each of a cubin's parameters lies in their block, in order."""
    records = _records(binary, f".nv.info.{binary.name}")
    places = [struct.unpack_from("<4x2H", data) for key, data in records if key == _PARAMETER]
    return [offset for _, offset in sorted(places)]


def _section(elf: bytes, name: bytes) -> bytes:
    table, size, count, names = struct.unpack_from("<Q10x3H", elf, 40)
    headers = [struct.unpack_from("<I20x2Q", elf, table + size * n) for n in range(count)]
    for label, start, length in headers:
        if elf.startswith(name + b"\0", headers[names][1] + label):
            return elf[start : start + length]
    return b""


def _records(binary: Any, section: str) -> Iterator[tuple[int, bytes]]:
    """The attribute and the data of those that have a length."""
    records, at = _section(binary.asm["cubin"], section.encode()), 0
    while at < len(records):
        kind, attribute, length = struct.unpack_from("<BBH", records, at)
        if kind == _SIZED:
            yield attribute, records[at + 4 : at + 4 + length]
        at += 4 + length * (kind == _SIZED)
