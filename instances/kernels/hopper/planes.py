"""fp32 on the matrix units: six products of the operands' bf16 planes (see `repack.planes_of`).

The three that are left out are below 2^-24 of the product. Matrix units truncate as they add, so
they sum one step only, small terms first, and the steps are added up with rounding.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper

from ckprof.instances.device.repack import PLANE_SCALE
from ckprof.instances.kernels.hopper.mma import no_sums, side_of
from ckprof.instances.kernels.hopper.ring import Ring, advance, release_previous, wait
from ckprof.instances.kernels.hopper.tuning import Tuning


@gluon.jit
def _product(
    left: gl.tuple,
    right: gl.tuple,
    part: gl.tensor,
    adds: gl.constexpr,
    ring: Ring,
    tuning: Tuning,
) -> gl.tensor:
    """Start multiplying the planes at two cursors."""
    a, b = side_of(ring.buffers, left[0], 0, tuning), side_of(ring.buffers, right[0], 1, tuning)
    return hopper.warpgroup_mma(a, b.permute((1, 0)), part, use_acc=adds, is_async=True)


@gluon.jit
def multiply_planes(ring: Ring, low: gl.tuple, steps: gl.tensor, tuning: Tuning) -> gl.tuple:
    """The sums of the ring's next `steps`, and the cursor that follows them.

    A stage is released only after the next products have started. The warp groups meet there, so
    one's products run while the other scales its sums.
    """
    total = no_sums(ring, tuning)[0]
    part = total
    for step in range(steps):
        middle = advance(ring, low)
        high = advance(ring, middle)
        wait(ring, low, tuning)
        wait(ring, middle, tuning)
        wait(ring, high, tuning)
        pending = _product(middle, middle, part, False, ring, tuning)
        pending = _product(low, high, pending, True, ring, tuning)
        pending = _product(high, low, pending, True, ring, tuning)
        release_previous(ring, low, step > 0)
        part = hopper.warpgroup_mma_wait(0, deps=[pending]) * (1 / PLANE_SCALE)
        pending = _product(middle, high, part, True, ring, tuning)
        pending = _product(high, middle, pending, True, ring, tuning)
        release_previous(ring, middle, True)
        part = hopper.warpgroup_mma_wait(0, deps=[pending]) * (1 / PLANE_SCALE)
        pending = _product(high, high, part, True, ring, tuning)
        release_previous(ring, high, True)
        part = hopper.warpgroup_mma_wait(0, deps=[pending])
        total += part
        low = advance(ring, high)
    release_previous(ring, low, steps > 0)
    return (total,), low
