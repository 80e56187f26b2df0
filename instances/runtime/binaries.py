"""Facts that are read from a compiled kernel, with no device."""

import re
from typing import Any

from ckprof.instances.core.costs import Code, Kernel, Resources, Work
from ckprof.instances.runtime import releases
from ckprof.instances.runtime.cubin import registers_and_stack

# PTX's `ld.global.v4.b32` and `cp.async ..., 0x10`; AMD's `global_load_dwordx4` and `_b128`.
_PTX_LOAD = re.compile(r"\bld\.global\S*?(?:\.v(\d))?\.[bufs](\d+)\s")
_PTX_COPY = re.compile(r"\bcp\.async\.c[ag]\.shared\S*\s*\[[^]]*\],\s*\[[^]]*\],\s*(\w+)")
_AMD_LOAD = re.compile(r"\b(?:global|buffer|flat)_load_\w*?(byte|short|dword|[biu]\d\d*)(?:x(\d))?")
_AMD_BYTES = {"byte": 1, "short": 2, "dword": 4}
_MATRIX = re.compile(r"\b(?:wgmma\.mma_async|mma\.sync|tcgen05\.mma|v_mfma_|v_wmma_)")


def kernel_of(
    binary: Any, grid: tuple[int, ...], work: Work | None = None, listed: bool = False
) -> Kernel:
    """Only if `listed` does it carry its IR and assembly."""
    threads = binary.metadata.num_warps * binary.metadata.target.warp_size
    facts = (resources_of(binary), _code_of(binary), work)
    return Kernel(binary.name, grid, threads, *facts, listings=_listings(binary) if listed else {})


def _code_of(binary: Any) -> Code:
    text = binary.asm["ptx" if "cubin" in binary.asm else "amdgcn"]
    widths = [int(count or 1) * int(bits) // 8 for count, bits in _PTX_LOAD.findall(text)]
    widths += [int(size, 0) for size in _PTX_COPY.findall(text)]
    widths += [
        int(count or 1) * (_AMD_BYTES.get(unit) or int(unit[1:]) // 8)
        for unit, count in _AMD_LOAD.findall(text)
    ]
    tma = bool(re.search(r"cp\.async\.bulk\S*\.shared::\w+\.global", text))
    columns = getattr(binary.metadata, "tmem_size", None) or 0
    return Code(bool(_MATRIX.search(text)), max(widths, default=0), tma, columns)


def _listings(binary: Any) -> dict[str, bytes]:
    # `source` is the first IR again, before inlining.
    stages = {kind: text for kind, text in binary.asm.items() if kind != "source"}
    if "cubin" in stages:
        stages["sass"] = releases.disassembled(stages["cubin"])
    return {kind: t.encode() if isinstance(t, str) else t for kind, t in stages.items()}


def resources_of(binary: Any) -> Resources:
    if "cubin" in binary.asm:
        registers, stack = registers_and_stack(binary)
    else:
        registers = _stated(binary, ".vgpr_count")
        stack = _stated(binary, ".private_segment_fixed_size")
    return Resources(registers, stack, binary.metadata.shared)


def _stated(binary: Any, name: str) -> int | None:
    """A figure in AMD's assembly."""
    found = re.search(rf"{re.escape(name)}:\s*(\d+)", binary.asm["amdgcn"])
    return int(found[1]) if found else None
