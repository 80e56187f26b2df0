"""Instances of known durations, for a problem with C = K = 1 and a filter of 1."""

import time

import torch

from ckprof.instances import Instance, register

print("paced is loaded")


@register("quick")
def quick(problem, x, w, y):
    torch.mul(x, w, out=y)


@register("sleeps_20_ms")
def sleeps_20_ms(problem, x, w, y):
    time.sleep(0.02)
    quick(problem, x, w, y)


@register("does_nothing")
def does_nothing(problem, x, w, y):
    pass


@register("hangs")
def hangs(problem, x, w, y):
    time.sleep(3600)


@register("only_on_zeros")
def only_on_zeros(problem, x, w, y):
    if x.any() or w.any():
        raise ValueError("not zeros")


class SlowToPrepare(Instance):
    name = "slow_to_prepare"
    family = "tidy"
    deterministic = True

    def workspace_bytes(self, problem, target):
        return 1000

    def prepare(self, problem, x, w, y, *, extras=(), workspace=None):
        time.sleep(0.2)

        def launch():
            time.sleep(0.004)
            quick(problem, x, w, y)

        return launch


register(SlowToPrepare())
