"""Plugins for `inspect`. Each computes a 1x1 convolution of one group, with the channels last."""

import os

import torch
import triton
import triton.language as tl

from ckprof.instances import register


@triton.autotune([triton.Config({"TILE": 64}), triton.Config({"TILE": 32})], key=["K"])
@triton.jit
def pointwise(x, w, y, pixels, K, C: tl.constexpr, TILE: tl.constexpr):
    rows = tl.program_id(0) * TILE + tl.arange(0, TILE)[:, None]
    columns = tl.program_id(1) * TILE + tl.arange(0, TILE)[None, :]
    c = tl.arange(0, C)
    a = tl.load(x + rows * C + c[None, :], rows < pixels, 0)
    b = tl.load(w + columns * C + c[:, None], columns < K, 0)
    tl.store(y + rows * K + columns, tl.dot(a, b), (rows < pixels) & (columns < K))


@register("autotuned")
def autotuned(problem, x, w, y):
    def grid(given):
        return triton.cdiv(given["pixels"], given["TILE"]), triton.cdiv(problem.K, given["TILE"])

    y.zero_()
    pointwise[grid](x, w, y, problem.pixels, problem.K, problem.C)


@register("library")
def library(problem, x, w, y):
    a, c = x.movedim(2, -1).view(-1, problem.C), y.movedim(2, -1).view(-1, problem.K)
    torch.mm(a, w.view(problem.K, problem.C).T, out=c)


@register("doubles")
def doubles(problem, x, w, y):
    library(problem, x, w, y)
    y.mul_(2)


@register("raises")
def raises(problem, x, w, y):
    raise ValueError("no such tile")


@register("exits")
def exits(problem, x, w, y):
    os._exit(3)
