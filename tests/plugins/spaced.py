"""A space of 1,280 combinations, for a problem with C = K = 1 and a filter of 1."""

import torch

from ckprof.instances import register

SPACE = {"ROWS": [2**power for power in range(8)], "STEP": range(1, 41), "MODE": list("abcd")}


@register(
    "wide", space=SPACE, family="mine", deterministic=True, supports=lambda _, MODE: MODE < "d"
)
def wide(problem, x, w, y, ROWS, STEP, MODE):
    torch.mul(x, w, out=y)
