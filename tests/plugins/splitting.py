"""Plugins that split a weight gradient, well and badly."""

import torch

from ckprof.instances import Instance, Splitting, register


class Parts(Instance):
    """It keeps its factor in itself."""

    name, parts = "parts", 1

    def why_not(self, problem, target):
        return None

    def splitting(self, problem, target):
        return Splitting(auto=4, most=2)

    def with_split(self, factor):
        self.parts = factor
        return self

    def workspace_bytes(self, problem, target):
        return 100 * self.parts

    def prepare(self, problem, x, w, y, *, extras=(), workspace=None):
        def launch():
            pairs = zip(y.float().chunk(self.parts), x.float().chunk(self.parts), strict=True)
            w[..., 0] = sum(torch.einsum("ngkp,ngcp->gkc", *pair) for pair in pairs)

        return launch


class Forgets(Parts):
    name, with_split = "forgets", Instance.with_split


class Zero(Parts):
    name = "zero"

    def splitting(self, problem, target):
        return Splitting(0, 4)


for kind in (Parts, Forgets, Zero):
    register(kind())
