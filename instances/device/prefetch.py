"""Ask NVIDIA's caches for memory early, which costs no register. Elsewhere this does nothing."""

import triton
import triton.language as tl

from ckprof.instances.device.fusion import Fusion


@triton.constexpr_function
def _ptx(level: int) -> str:
    return (
        f"{{.reg .pred p; setp.ne.u32 p, $2, 0; @p prefetch.global.L{level} [$1]; mov.u32 $0, 0;}}"
    )


@triton.jit
def prefetch(pointers: tl.tensor, mask: tl.tensor, level: tl.constexpr, fusion: Fusion) -> None:
    if fusion.has_ptx:
        arguments = [pointers, mask.to(tl.int32)]
        tl.inline_asm_elementwise(_ptx(level), "=r,l,r", arguments, tl.int32, False, 1)
