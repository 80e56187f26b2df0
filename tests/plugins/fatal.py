"""Instances that take their process down, on problems with N = 1, each before a sound one."""

import ctypes
import itertools
import os
import sys

import torch

from ckprof.instances import Instance, register

hoard = []
launches = itertools.count()


def pointwise(problem, x, w, y):
    if hoard:
        raise MemoryError("an earlier instance still holds it all")
    y.copy_(torch.einsum("ngc...,gkc->ngk...", x.float(), w.flatten(2).float()))


def fatal(function):
    register(function.__name__, supports=lambda problem: problem.N == 1)(function)
    register(f"after_{function.__name__}")(pointwise)


@fatal
def segfaults(problem, x, w, y):
    ctypes.string_at(8)


@fatal
def hangs(problem, x, w, y):
    ctypes.PyDLL(None).sleep(600)


@fatal
def exits(problem, x, w, y):
    print("a plugin's own output")
    sys.exit(0)


@fatal
def runs_out_of_memory(problem, x, w, y):
    hoard.append(torch.empty(1))
    hoard.append(torch.empty(2**60, dtype=torch.uint8))


@fatal
def aborts_in_the_final(problem, x, w, y):
    # A first look takes fewer launches than this, and a final more.
    if next(launches) == 12:
        os.abort()
    pointwise(problem, x, w, y)


class FailsToCompile(Instance):
    name = "fails_to_compile"

    def why_not(self, problem, target):
        return None if problem.N == 1 else "N is not 1"

    def prepare(self, problem, x, w, y, *, extras=(), workspace=None):
        raise SyntaxError("def kernel():\n" + "    x = x + 1\n" * 100 + "no such name: y")


register(FailsToCompile())
