"""Kernels that fault and hang a real card, and a sound one that must still run after them."""

import torch
import triton
import triton.language as tl

from ckprof.instances import register

# About 15 s at 2 GHz. It ends by itself, so it cannot hold a shared card if the kill fails.
HANG_CYCLES = 30 * 10**9


@triton.jit(do_not_specialize=["distance"])
def store_far_away(pointer, distance):
    tl.store(pointer + (distance.to(tl.int64) << 40), 1)


# Compile now, where no time limit counts it.
cell = torch.zeros(1, dtype=torch.int32, device="cuda")
store_far_away[(1,)](cell, 0)


@register("makes_an_illegal_access")
def makes_an_illegal_access(problem, x, w, y):
    store_far_away[(1,)](cell, 8)


@register("hangs")
def hangs(problem, x, w, y):
    torch.cuda._sleep(HANG_CYCLES)


@register("sound")
def sound(problem, x, w, y):
    y.copy_((x.float().unsqueeze(2) * w.float()).sum(3))
