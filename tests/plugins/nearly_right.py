"""Kernels that are right on small, finite, rounded data, beside one that is always right."""

import itertools

import torch

from ckprof.instances import register


def convolve(p, x, w):
    x, w = x.double().flatten(1, 2), w.double().flatten(0, 1)
    return torch.conv2d(x, w, None, p.stride, p.left_pad, p.dilation, p.G).unflatten(1, (p.G, p.K))


def store(y, sums):
    if y.dtype == torch.int8:
        sums = sums.clamp(-128, 127)
    elif y.itemsize == 1:
        sums = sums.clamp(-torch.finfo(y.dtype).max, torch.finfo(y.dtype).max)
    y.copy_(sums)


def forward(name, sums, *dtypes):
    @register(name, supports=lambda p: not dtypes or p.dtype in dtypes)
    def kernel(p, x, w, y):
        store(y, sums(p, x, w))


def truncated(tensor):
    return (tensor.contiguous().view(torch.int32) & -(1 << 13)).view(torch.float32)


launches = itertools.count()

forward("right", convolve)
forward("keeps_4_bits", lambda p, x, w: convolve(p, x << 4 >> 4, w << 4 >> 4), "int8")
forward("sums_in_16_bits", lambda p, x, w: convolve(p, x, w).long().short().double(), "int8")
forward(
    "clamps_operands", lambda p, x, w: convolve(p, x.clamp(-2, 2), w.clamp(-2, 2)), "bf16", "fp16"
)
forward("clamps_sums", lambda p, x, w: convolve(p, x, w).clamp(-200, 200), "bf16", "fp16")
forward("goes_through_fp16", lambda p, x, w: convolve(p, x.half(), w.half()), "bf16", "tf32")
forward("truncates_to_tf32", lambda p, x, w: convolve(p, truncated(x), truncated(w)), "tf32")
forward("swallows_nan", lambda p, x, w: convolve(p, x, w).nan_to_num(0, 0, 0), "bf16")
forward("spreads_nan", lambda p, x, w: convolve(p, x, w) + 0 * convolve(p, x, w).flip(1), "bf16")
forward("wrong_once", lambda p, x, w: convolve(p, x, w) + (next(launches) == 4), "bf16")


@register("does_not_saturate", supports=lambda p: p.dtype == "fp8")
def does_not_saturate(p, x, w, y):
    sums = convolve(p, x, w)
    y.copy_(sums.where(sums.abs() <= 448, torch.nan))


@register("drops_a_pixel", direction="bwd_weight")
def drops_a_pixel(p, x, w, y):
    y = y.double()
    y[0, :, :, -1, -1] = 0
    sizes = (p.G * p.K, p.C, *p.filter)
    sums = torch.nn.grad.conv2d_weight(
        x.double().flatten(1, 2), sizes, y.flatten(1, 2), p.stride, p.left_pad, p.dilation, p.G
    )
    w.copy_(sums.unflatten(0, (p.G, p.K)))
