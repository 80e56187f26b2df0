"""An accelerated layer is torch's convolution in every visible way."""

import copy
import warnings

import pytest
import torch
from made_up import problem
from torch import nn
from torch.autograd import forward_ad
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from ckprof.profiler import decisions
from ckprof.profiler.api.accelerating import _choices
from ckprof.profiler.api.choosing import Chooser
from ckprof.profiler.serving.calls import Call
from ckprof.profiler.serving.survey import Use
from stocking import launches, stocked

ALL = ["bwd_data", "bwd_weight", "fwd"]
pytestmark = pytest.mark.filterwarnings("error::ckprof.profiler.serving.choice.FallbackWarning")


class Functional(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(4, 2, 3, 2))

    def forward(self, x):
        return functional.conv2d(x, weight=2 * self.weight, stride=[2, 1], groups=2)


def normed(layer):
    return nn.utils.parametrizations.weight_norm(layer)


LAYERS = {
    "1d": (lambda: nn.Conv1d(4, 6, 3, 2, 1, groups=2), (2, 4, 9)),
    "2d": (lambda: nn.Conv2d(4, 5, (3, 2), (1, 2), (2, 0), (2, 1)), (2, 4, 6, 7)),
    "3d": (lambda: nn.Conv3d(2, 3, 2, bias=False), (2, 2, 3, 4, 5)),
    "depthwise": (lambda: nn.Conv2d(4, 4, 3, padding=1, groups=4), (2, 4, 5, 5)),
    "one pixel": (lambda: nn.Conv2d(4, 3, 1), (2, 4, 1, 1)),
    "one filter": (lambda: nn.Conv2d(4, 1, 3), (1, 4, 5, 5)),
    "same": (lambda: nn.Conv2d(4, 3, (4, 3), padding="same"), (2, 4, 5, 5)),
    "reflect": (lambda: nn.Conv2d(4, 3, 3, padding=1, padding_mode="reflect"), (2, 4, 5, 5)),
    "unbatched": (lambda: nn.Conv2d(4, 3, 3), (4, 5, 5)),
    "transposed 1d": (lambda: nn.ConvTranspose1d(4, 2, 4, 2, 1), (2, 4, 5)),
    "transposed 2d": (lambda: nn.ConvTranspose2d(4, 6, 3, 2, 1, 1, groups=2), (2, 4, 3, 4)),
    "transposed 3d": (lambda: nn.ConvTranspose3d(2, 3, 2, 2, dilation=2), (1, 2, 2, 3, 2)),
    "functional": (Functional, (2, 4, 6, 5)),
    "parametrised": (lambda: normed(nn.Conv1d(4, 3, 3)), (2, 4, 8)),
}


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def results(model, x, incoming=torch.cos):
    """The output, and the gradients of the input and of each parameter."""
    x = x.detach().requires_grad_()
    y = model(x)
    return [y, *torch.autograd.grad(y, [x, *model.parameters()], incoming(y.detach()))]


def used_strides(tensor):
    return [stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True) if size > 1]


def assert_alike(ours, theirs):
    torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=1e-4)
    assert ours[0].stride() == theirs[0].stride()
    assert list(map(used_strides, ours)) == list(map(used_strides, theirs))


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize("kind", LAYERS)
def test_outputs_and_gradients_have_torchs_values_and_strides(tmp_path, kind, channels_last):
    make, shape = LAYERS[kind]
    model, x = make(), torch.randn(shape)
    if channels_last:
        x = x.movedim(1, -1).contiguous().movedim(-1, 1)
        if order := {4: torch.channels_last, 5: torch.channels_last_3d}.get(x.dim()):
            model.to(memory_format=order)
    fast = stocked(tmp_path, model, x.requires_grad_())
    with launches() as ran:
        assert_alike(results(fast, x), results(model, x))
    assert sorted(ran) == ALL


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("direction", ALL)
@pytest.mark.parametrize("kind", ["same", "transposed 2d"])
def test_torch_takes_the_directions_that_have_no_winner(tmp_path, kind, direction):
    make, shape = LAYERS[kind]
    model, x = make(), torch.randn(shape, requires_grad=True)
    fast = stocked(tmp_path, model, x, directions=[direction])
    with launches() as ran:
        assert_alike(results(fast, x), results(model, x))
    assert ran == [direction]


@pytest.fixture
def trio(tmp_path):
    model, x = nn.Conv2d(4, 4, 3), torch.randn(2, 4, 6, 6, requires_grad=True)
    return stocked(tmp_path, model, x), model, x


@pytest.mark.parametrize(
    "incoming",
    [
        lambda y: torch.ones(()).expand_as(y),
        lambda y: y.repeat_interleave(2, 3)[..., ::2],
        lambda y: y.transpose(2, 3),
        lambda y: torch.cat([y.new_zeros(1), y.flatten()])[1:].view_as(y),
    ],
    ids=["expanded", "strided", "transposed", "misaligned"],
)
def test_an_incoming_gradient_may_be_any_view(trio, incoming):
    fast, model, x = trio
    with launches() as ran:
        assert_alike(results(fast, x, incoming), results(model, x, incoming))
    assert sorted(ran) == ALL


@pytest.mark.parametrize(
    ("changes", "varies"),
    [
        ({}, []),
        ({"C": 1}, []),
        ({"input": (1, 1), "filter": 1, "left_pad": 0}, []),
        ({"input": (1, 1)}, ["bwd_weight"]),
        ({"K": 1, "direction": "bwd_data"}, ["bwd_weight"]),
        ({"K": 1, "filter": 1}, ["bwd_data"]),
        ({"K": 1, "filter": 1, "layout": "NCHW"}, []),
    ],
)
def test_a_gradient_whose_layout_torch_guesses_on_a_gpu_is_torchs(tmp_path, changes, varies):
    call = Call(problem(**changes), torch.device("cuda", 0), False, (False, False))
    chooser = Chooser(store=tmp_path, profile=False)
    (choices,) = _choices([(call, Use(1, (True, True)))], torch.device("cpu"), chooser)
    pairs = zip(call.problems, choices, strict=True)
    assert [each.direction for each, choice in pairs if "layout" in choice.reason] == varies


def test_only_the_gradients_that_are_asked_for_are_computed(trio):
    fast, _, x = trio
    with launches() as ran:
        torch.autograd.grad(fast(x).sum(), x)
    assert ran == ["fwd", "bwd_data"]


@pytest.mark.parametrize("kind", ["2d", "functional"])
def test_a_function_mode_sees_the_convolution_but_a_default_device_need_not(tmp_path, kind):
    class Negating(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            result = func(*args, **kwargs or {})
            return -result if func is torch.conv2d else result

    make, shape = LAYERS[kind]
    model, x = make(), torch.randn(shape)
    fast = stocked(tmp_path, model, x)
    with Negating():
        assert torch.equal(fast(x), model(x))
    with torch.device("cpu"), launches() as ran:
        fast(x)
    assert ran == ["fwd"]


def test_a_double_backward_is_torchs(trio):
    def penalty(model):
        (slope,) = torch.autograd.grad(model(x).sin().sum(), x, create_graph=True)
        return torch.autograd.grad(slope.square().sum(), [x, *model.parameters()])

    fast, model, x = trio
    torch.testing.assert_close(penalty(fast), penalty(model), rtol=1e-4, atol=1e-4)


def _forward_mode(model, x):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(model(forward_ad.make_dual(x, x.cos()))).tangent


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize(
    "use",
    [
        lambda model, x: torch.vmap(model)(torch.stack([x, -x])),
        lambda model, x: torch.func.grad(lambda x: model(x).sin().sum())(x),
        _forward_mode,
        lambda model, x: torch.autograd.functional.jacobian(model, x, vectorize=True),
        lambda model, x: torch.jit.trace(model, x)(-x),
        lambda model, x: torch.export.export(model, (x,)).module()(-x),
        lambda model, x: torch.compile(model, backend="eager", fullgraph=True)(x),
        lambda model, x: results(model, x, lambda y: y)[0].clone().relu_(),
        lambda model, x: torch.autograd.grad(checkpoint(model, x, use_reentrant=False).sum(), x),
        lambda model, x: torch.func.functional_call(model, {"bias": torch.arange(8.0)[::2]}, x),
    ],
    ids=[
        "vmap",
        "grad",
        "jvp",
        "jacobian",
        "trace",
        "export",
        "compile",
        "in-place",
        "checkpoint",
        "other-bias",
    ],
)
def test_torchs_transforms_and_tracers_work(trio, use):
    fast, model, x = trio
    torch.testing.assert_close(use(fast, x), use(model, x), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda x: x[:1], "N=1"),
        (lambda x: x.contiguous(memory_format=torch.channels_last), "NHWGC"),
        (lambda x: x.transpose(2, 3), "from other strides"),
        (lambda x: torch.cat([x.new_zeros(1), x.flatten()])[1:].view_as(x), "16 bytes"),
        (lambda x: x[:0], "empty"),
    ],
)
def test_an_unforeseen_call_is_torchs_and_is_listed(trio, change, reason):
    fast, model, x = trio
    with launches() as ran:
        assert torch.equal(fast(change(x)), model(change(x)))
    row = decisions(fast).iloc[-1]
    assert (ran, row.instance) == ([], "torch")
    assert row.reason.startswith("unforeseen") and reason in row.reason


@pytest.mark.parametrize("form", [torch.float64, torch.bfloat16, "meta"])
def test_another_type_or_device_is_torchs(trio, form):
    fast, _, x = trio
    x = x.to(form)
    with launches() as ran:
        y = copy.deepcopy(fast).to(form)(x)
    assert (ran, y.dtype, y.device) == ([], x.dtype, x.device)


@pytest.mark.parametrize(
    "bad",
    [torch.ones(2, 3, 6, 6), torch.ones(2, 4, 2, 2), torch.ones(6), None, "text"]
    + [torch.ones(2, 4, 6, 6, dtype=dtype) for dtype in (torch.float16, torch.int32)],
)
def test_a_bad_argument_gets_torchs_error(trio, bad):
    errors = []
    for model in trio[:2]:
        with pytest.raises((RuntimeError, TypeError)) as caught:
            model(bad)
        errors.append(repr(caught.value))
    assert errors[0] == errors[1]


def test_under_autocast_the_types_are_torchs_and_the_error_is_within_twice_torchs(tmp_path):
    model, x = nn.Conv2d(16, 8, 3), torch.randn(8, 16, 12, 12, requires_grad=True)
    incoming = torch.randn(8, 8, 10, 10).bfloat16()
    exact = results(copy.deepcopy(model).double(), x.double(), lambda y: incoming.double())
    with torch.autocast("cpu", torch.bfloat16):
        fast = stocked(tmp_path, model, x)
        with launches() as ran:
            ours, theirs = (results(m, x, lambda y: incoming) for m in (fast, model))
    assert sorted(ran) == ALL
    for own, other, truth in zip(ours, theirs, exact, strict=True):
        assert own.dtype == other.dtype
        assert (own - truth).norm() <= 2 * (other - truth).norm()
    with launches() as ran:
        assert (fast(x).dtype, ran) == (torch.float32, [])


def test_a_bias_gradient_is_summed_in_fp32(tmp_path):
    model, x = nn.Conv1d(1, 2, 1).bfloat16(), torch.ones(1, 1, 4096).bfloat16()
    stocked(tmp_path, model, x)(x).sum().backward()
    assert model.bias.grad.tolist() == [4096, 4096]


@pytest.mark.parametrize("poison", [torch.inf, torch.nan])
def test_inf_and_nan_reach_a_grad_scaler(tmp_path, poison):
    model, x = nn.Conv2d(2, 2, 3, bias=False), torch.randn(1, 2, 5, 5)
    fast, before = stocked(tmp_path, model, x), model.weight.clone()
    scaler, optimiser = torch.amp.GradScaler("cpu", 8.0), torch.optim.SGD(fast.parameters(), 1)
    with launches() as ran:
        scaler.scale(fast(x)[0, 0, 1, 1] * poison).backward()
    scaler.step(optimiser)
    scaler.update()
    assert (ran, scaler.get_scale()) == (["fwd", "bwd_weight"], 4)
    assert torch.equal(model.weight, before)


def test_torchs_deterministic_mode_keeps_other_winners_out(tmp_path, monkeypatch):
    monkeypatch.setattr("ckprof.instances.BuiltInstance.deterministic", False)
    model, x = nn.Conv2d(2, 2, 3), torch.randn(1, 2, 5, 5)
    fast = stocked(tmp_path, model, x, deterministic=False)
    with launches() as ran:
        torch.use_deterministic_algorithms(True)
        try:
            fast(x).sum().backward()
            table = decisions(fast)
        finally:
            torch.use_deterministic_algorithms(False)
        assert ran == []
        fast(x)
    assert ran == ["fwd"]
    assert set(table.instance) == {"torch"} and "not deterministic" in table.reason[0]


def test_a_kernel_that_fails_to_run_is_given_up_with_one_warning(trio, monkeypatch):
    def broken(*_):
        raise RuntimeError("no luck")

    fast, model, x = trio
    monkeypatch.setattr("ckprof.profiler.serving.kernel.Kernel.run", broken)
    with warnings.catch_warnings(record=True, action="always") as caught:
        for _ in range(2):
            assert torch.equal(fast(x), model(x))
    assert len(caught) == 1
    row = decisions(fast).iloc[0]
    assert row.instance == "torch" and "failed to run: RuntimeError: no luck" in row.reason
