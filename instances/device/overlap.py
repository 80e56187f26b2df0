"""From Hopper on, a kernel can be launched while the one before it still runs."""

import triton
import triton.language as tl

from ckprof.instances.core.target import Target


def overlaps_launches(target: Target) -> bool:
    return target.capability >= 90


@triton.jit
def release_next() -> None:
    """Let the next kernel start, if its call is `early`."""
    tl.extra.cuda.gdc_launch_dependents()


@triton.jit
def await_previous() -> None:
    """Until the kernel before has ended. Unless this call is `early`, it has."""
    tl.extra.cuda.gdc_wait()
