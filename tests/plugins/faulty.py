"""Instances with one deliberate fault each, and `sound`, which has none. They run on any device.

They share one convolution, so that the fault alone is what the verifier can object to.
"""

import itertools

import torch

from ckprof.instances import Instance, register


def terms(problem, x, w):
    """Each filter tap's share of the output, in fp32."""
    pads = zip(reversed(problem.left_pad), reversed(problem.right_pad), strict=True)
    padded = torch.nn.functional.pad(x.float(), [side for pair in pads for side in pair])
    for tap in itertools.product(*map(range, problem.filter)):
        axes = zip(tap, problem.dilation, problem.stride, problem.output, strict=True)
        window = [slice(t * d, t * d + (size - 1) * s + 1, s) for t, d, s, size in axes]
        yield torch.einsum("ngc...,gkc->ngk...", padded[..., *window], w[..., *tap].float())


def element(tensor, offset):
    """One element, counted in memory from the tensor's first. It may lie outside the tensor."""
    return tensor.as_strided((1,), (1,), tensor.storage_offset() + offset)


@register("sound")
def sound(problem, x, w, y):
    y.copy_(sum(terms(problem, x, w)))


@register("drops_a_border_tap")
def drops_a_border_tap(problem, x, w, y):
    first, *others = terms(problem, x, w)
    first[..., -1] = 0
    y.copy_(first + sum(others))


@register("drops_one_channel_of_one_tap")
def drops_one_channel_of_one_tap(problem, x, w, y):
    w = w.clone()
    w[:, :, -1, *[-1] * problem.rank] = 0
    sound(problem, x, w, y)


@register("skips_one_element")
def skips_one_element(problem, x, w, y):
    skipped = element(y, y.numel() // 2)
    before = skipped.clone()
    sound(problem, x, w, y)
    skipped.copy_(before)


@register("writes_nan")
def writes_nan(problem, x, w, y):
    sound(problem, x, w, y)
    element(y, 0).fill_(float("nan"))


@register("writes_past_the_output")
def writes_past_the_output(problem, x, w, y):
    sound(problem, x, w, y)
    element(y, y.numel()).zero_()


@register("writes_before_the_output")
def writes_before_the_output(problem, x, w, y):
    sound(problem, x, w, y)
    element(y, -1).zero_()


@register("modifies_x")
def modifies_x(problem, x, w, y):
    sound(problem, x, w, y)
    element(x, 1).add_(1)


@register("modifies_w")
def modifies_w(problem, x, w, y):
    sound(problem, x, w, y)
    element(w, 1).add_(1)


@register("accumulates")
def accumulates(problem, x, w, y):
    y.add_(sum(terms(problem, x, w)))


def is_fp32(problem):
    return problem.dtype == "fp32"


@register("multiplies_in_tf32", supports=is_fp32)
def multiplies_in_tf32(problem, x, w, y):
    """On the real tensor cores where there are some, else with operands rounded as they would."""
    if x.is_cuda and not torch.version.hip and torch.cuda.get_device_capability() >= (8, 0):
        before = torch.backends.cuda.matmul.allow_tf32
        torch.backends.cuda.matmul.allow_tf32 = True
        sound(problem, x, w, y)
        torch.backends.cuda.matmul.allow_tf32 = before
    else:
        x, w = (((t.view(torch.int32) + 2**12) & -(2**13)).view(torch.float32) for t in (x, w))
        sound(problem, x, w, y)


@register("sums_in_bf16")
def sums_in_bf16(problem, x, w, y):
    y.copy_(sum(term.bfloat16() for term in terms(problem, x, w)))


class Stateful(Instance):
    """Each launch calls `function(state, problem, x, w, y)`. The state lasts as long as it does."""

    def __init__(self, function):
        self._function = function

    @property
    def name(self):
        return self._function.__name__

    def workspace_bytes(self, problem, target):
        return 64

    def prepare(self, problem, x, w, y, *, extras=(), workspace=None):
        state = {"calls": 0, "workspace": workspace}

        def launch():
            state["calls"] += 1
            self._function(state, problem, x, w, y)

        return launch


def works_only_once(state, problem, x, w, y):
    if state["calls"] == 1:
        sound(problem, x, w, y)


def keeps_its_weights(state, problem, x, w, y):
    sound(problem, x, state.setdefault("w", w.clone()), y)


def keeps_weights_by_version(state, problem, x, w, y):
    """The cache that torch's own users write: it trusts the address and the version counter."""
    sound(problem, x, state.setdefault((w.data_ptr(), w._version), w.clone()), y)


def stops_once_timed(state, problem, x, w, y):
    """Right until it is launched on its own output, which only the timer does."""
    state["stopped"] = state.get("stopped") or not y.isnan().any()
    if not state["stopped"]:
        sound(problem, x, w, y)


def writes_past_the_workspace(state, problem, x, w, y):
    sound(problem, x, w, y)
    element(state["workspace"], 64).zero_()


def varies_in_the_last_bit(state, problem, x, w, y):
    """Within any bound, and exact on integers, but not deterministic."""
    sound(problem, x, w, y)
    if state["calls"] % 2:
        y.copy_(torch.where(y == y.round(), y, y.nextafter(y + 1)))


class ClaimsDeterminism(Stateful):
    deterministic = True

    def why_not(self, problem, target):
        return None if is_fp32(problem) else "a last bit of a 16-bit type is outside the bound"


register(Stateful(works_only_once))
register(Stateful(keeps_its_weights))
register(Stateful(keeps_weights_by_version))
register(Stateful(stops_once_timed))
register(Stateful(writes_past_the_workspace))
register(ClaimsDeterminism(varies_in_the_last_bit))
