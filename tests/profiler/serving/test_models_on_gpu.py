"""`accelerate` and the backend on a GPU, really profiled, from a few instances of each family."""

import copy
import itertools
from dataclasses import replace

import pytest
import torch
from torch import nn

from ckprof.profiler import accelerate, decisions
from ckprof.profiler.api import choosing
from ckprof.profiler.serving.calls import Arguments, call_of
from ckprof.profiler.serving.kernel import forms_of
from ckprof.profiler.serving.ledger import ledger_of
from stocking import launches

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.filterwarnings("error::ckprof.profiler.serving.choice.FallbackWarning"),
]
FORM = {"device": "cuda", "memory_format": torch.channels_last}
INSTANCES = (
    "gemm-*-bf16-*128x128x64-w8-v8x8",
    "gemm-bwd_weight-*-64x64x64-s4-v8x8",
    "wavelet-fwd-*64x256x64-w4-s5-sk4",
    "wavelet_fitted-*80x64x64-w4-s6-swap-t2-h3",
    "wavelet-bwd_weight-*-64x64x128-w4-s6-two_stage",
    "depthwise-fwd-*f3-s1-p4-v2-l16",
    "depthwise-bwd*-f3-s1-p7-v2-l8*",
)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(64, 64, 3, padding=1), nn.GELU())
        self.main = nn.Sequential(nn.Conv2d(64, 64, 3, padding=1, bias=False), nn.BatchNorm2d(64))
        depthwise = nn.Conv2d(64, 64, 3, padding=1, groups=64, bias=False)
        self.last = nn.Sequential(depthwise, nn.BatchNorm2d(64), nn.SiLU())
        for norm in (self.main[1], self.last[1]):
            for tensor in (*norm.parameters(), norm.running_mean, norm.running_var):
                nn.init.uniform_(tensor, 0.5, 2)

    def forward(self, x):
        x = self.stem(x)
        return self.last((self.main(x) + x).relu())


@pytest.fixture(scope="module")
def options(tmp_path_factory):
    settings_for = choosing.settings_for

    def narrowed(problems, given, pool):
        return settings_for(problems, replace(given, instance=INSTANCES, search="full"), pool)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(choosing, "settings_for", narrowed)
        yield {"store": tmp_path_factory.mktemp("store"), "force": True}


@pytest.fixture
def model():
    torch.compiler.reset()
    torch.manual_seed(0)
    return Block().to(**FORM)


@pytest.fixture
def x():
    return torch.randn(8, 64, 16, 16).to(**FORM)


def autocast(x):
    """A captured step must cast the weights itself."""
    return torch.autocast(x.device.type, torch.bfloat16, cache_enabled=False)


def step(module, x):
    """The output, and in training the gradients."""
    with torch.set_grad_enabled(module.training), autocast(x):
        y = module(x)
    loss = y.to(x.dtype).cos().sum()
    return [y.detach(), *(torch.autograd.grad(loss, [*module.parameters()]) if y.grad_fn else ())]


def assert_like_torch(found, model, x):
    exact = step(copy.deepcopy(model).double(), x.double())
    for ours, torchs, truth in zip(found, step(model, x), exact, strict=True):
        assert (ours.dtype, ours.stride()) == (torchs.dtype, torchs.stride())
        assert (ours - truth).norm() <= 2 * (torchs - truth).norm()


@pytest.mark.parametrize("trains", [True, False])
def test_accelerate_runs_in_eager_mode_and_in_a_graph(options, model, x, trains):
    with autocast(x):
        fast = accelerate(model.train(trains), x, **options)
    with launches() as ran:
        assert_like_torch(step(fast, x), model, x)
    assert len(ran) == (8 if trains else 3)
    with launches() as captured, torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        found = step(fast, x)
    assert captured == ran
    for _ in range(2):
        x.normal_()
        graph.replay()
        assert_like_torch(found, model, x)


def test_a_layer_that_costs_the_host_too_much_runs_in_a_graph_alone(options, model, x):
    with autocast(x):
        fast = accelerate(model, x, **options)
    for site in ledger_of(fast).sites.values():
        for decision in site.decisions.values():
            decision.eager = (False, False)
    fast = copy.deepcopy(fast)
    with launches() as ran, torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda.synchronize()
        step(fast, x)
    with launches() as captured, torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        found = step(fast, x)
    graph.replay()
    assert (len(ran), len(captured)) == (0, 8)
    assert_like_torch(found, model, x)


def test_a_second_accelerate_runs_from_the_store_and_an_overflow_shows(options, model, x):
    with autocast(x):
        first = accelerate(model, x, **options)
        fast = accelerate(model, x, **options, profile=False)
        unforced = accelerate(model, x, store=options["store"], profile=False)
    assert decisions(fast).equals(decisions(first))
    assert "torch" not in set(decisions(fast).instance)
    assert_like_torch(step(unforced, x), model, x)
    with autocast(x):
        (fast(x) * torch.inf).sum().backward()
    assert not any(parameter.grad.isfinite().all() for parameter in model.parameters())


@pytest.mark.parametrize("force", [True, False])
def test_the_backend_fuses_each_chain(options, model, x, force):
    model, x = model.eval().bfloat16(), x.bfloat16()
    fast = torch.compile(model, backend="ckprof", options=options | {"force": force})
    with torch.no_grad():
        for _ in range(2):
            with launches() as ran:
                ours = fast(x)
            exact, torchs = copy.deepcopy(model).double()(x.double()), model(x)
            assert (ours - exact).norm() <= 2 * (torchs - exact).norm()
            assert ours.stride() == torchs.stride()
            model.load_state_dict(Block().state_dict())
    table = decisions(fast)
    assert len(ran) == sum(table.instance != "torch") and table.vendor_us.notna().all()
    assert not force or list(table.fused) == ["bias+gelu", "bnorm+add+relu", "bnorm+silu"]


def test_the_backend_trains(options, model, x):
    """The gradients are profiled on autograd's thread."""
    fast = torch.compile(model, backend="ckprof", options=options)
    with launches() as ran:
        assert_like_torch(step(fast, x), model, x)
    assert len(ran) == 8


@pytest.mark.parametrize("rank", [1, 2, 3])
def test_results_have_the_strides_that_torch_gives(rank):
    def laid_out(shape, last):
        tensor = torch.randn(shape, device=FORM["device"], dtype=torch.bfloat16)
        return (tensor.movedim(1, -1).contiguous().movedim(-1, 1) if last else tensor).detach()

    both, wrong = (False, True), []
    channels = [(8, 16, 1), (1, 8, 1), (8, 1, 1), (8, 8, 8), (8, 16, 2)]
    cases = itertools.product(channels, [(4, 1), (4, 3), (3, 3), (1, 1), (1, 3)], both, both, both)
    for case in cases:
        (C, K, G), (side, size), transposed, x_last, w_last = case
        x = laid_out((2, C, *[side] * rank), x_last).requires_grad_()
        filters = (C, K // G) if transposed else (K, C // G)
        w = laid_out((*filters, *[size] * rank), w_last).requires_grad_()
        sizes = {"groups": G, "padding": int(side < size and not transposed)}
        y = getattr(torch, f"conv{'_transpose' * transposed}{rank}d")(x, w, **sizes)
        results = (y, *torch.autograd.grad(y, (x, w), torch.ones_like(y)))
        call = call_of(x, w, None, Arguments(rank, transposed, **sizes))
        for problem, result, varies in zip(call.problems, results, call.unforeseeable, strict=True):
            if not varies and not forms_of(problem, x.device)[2].fits(result.stride()):
                wrong.append((*case, problem.direction))
    assert not wrong, str(wrong)
