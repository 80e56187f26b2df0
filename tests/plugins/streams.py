"""One convolution, enqueued in the ways that could hang a GPU timer or hide work from it."""

import torch

from ckprof.instances import register

side = torch.cuda.Stream()
# About 0.3 ms of work, so that what escaped the timer would stand far above any noise.
ballast = torch.ones(2**27, device="cuda")


@register("plain")
def plain(problem, x, w, y):
    """For a pointwise problem. The output comes last, so all of the work is needed."""
    ballast.neg_()
    y.copy_(torch.einsum("ngc...,gkc->ngk...", x.float(), w.flatten(2).float()))


@register("synchronises")
def synchronises(problem, x, w, y):
    plain(problem, x, w, y)
    torch.cuda.synchronize()


@register("side_stream")
def side_stream(problem, x, w, y):
    with torch.cuda.stream(side):
        plain(problem, x, w, y)


@register("side_stream_never_joined")
def side_stream_never_joined(problem, x, w, y):
    side.wait_stream(torch.cuda.current_stream())
    side_stream(problem, x, w, y)


@register("side_stream_joined")
def side_stream_joined(problem, x, w, y):
    side_stream_never_joined(problem, x, w, y)
    torch.cuda.current_stream().wait_stream(side)
