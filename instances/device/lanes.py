"""Which axis of a tile a warp's lanes run along, where Triton cannot see the contiguous one.

Lanes that are neighbours in memory make an access several times as fast. Triton's own choice
differs between releases, so a tile is accessed transposed where that choice would be wrong.
"""

import triton
import triton.language as tl

from ckprof.instances.runtime.releases import DEFAULT_LANES_AXIS

DOWN, ACROSS, ANY = map(tl.constexpr, (0, 1, -1))
NEEDS_TRANSPOSING = tl.constexpr(1 - DEFAULT_LANES_AXIS)


@triton.jit
def load_tile(pointers: tl.tensor, mask: tl.tensor, lanes: tl.constexpr) -> tl.tensor:
    """Zeros where the mask is off."""
    if lanes == NEEDS_TRANSPOSING:
        return tl.load(pointers.T, mask=tl.broadcast_to(mask, pointers.shape).T, other=0.0).T
    else:
        return tl.load(pointers, mask=mask, other=0.0)
