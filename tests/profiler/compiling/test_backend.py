"""`torch.compile(backend="ckprof")` on the CPU.

Inductor takes seconds for each kernel that it writes. So most tests run the rewritten graph as it
is, from a store of made-up times, and those marked `lowered` go the whole way.
"""

import copy
import functools
from unittest import mock

import pytest
import torch
from torch import distributed, nn
from torch._dynamo.exc import BackendCompilerFailed
from torch._dynamo.utils import counters
from torch._functorch.aot_autograd import make_boxed_func
from torch._inductor import compile_fx, config
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from ckprof.instances import Wavelet, build
from ckprof.ops import InputError
from ckprof.profiler import accelerate, decisions
from ckprof.profiler.compiling import weighing
from ckprof.profiler.compiling.matching import BATCH_NORM
from ckprof.profiler.serving.kernel import Form
from ckprof.profiler.store.folder import Store
from stocking import entry_for, launches

assert_close = functools.partial(torch.testing.assert_close, rtol=1e-4, atol=1e-4)
INDUCTOR = compile_fx.compile_fx_inner


@pytest.fixture(autouse=True)
def graphs(monkeypatch, tmp_path):
    """What Inductor is given: each graph, with its keywords."""
    seen = []

    def interpreted(module, inputs, **facts):
        compile_fx.view_to_reshape(module)
        module.graph.lint()
        module.recompile()
        seen.append((module, facts))
        return make_boxed_func(module.forward)

    torch.compiler.reset()
    torch.manual_seed(0)
    monkeypatch.setenv("CKPROF_STORE", str(tmp_path / "store"))
    monkeypatch.setattr(compile_fx, "compile_fx_inner", interpreted)
    # Tracing the patterns, and trying the compiler's vector units, take longer than all the rest.
    with config.patch({"pattern_matcher": False, "cpp.simdlen": 0, "cpp.vec_isa_ok": False}):
        yield seen


@pytest.fixture
def lowered(graphs, monkeypatch, tmp_path_factory):
    monkeypatch.setattr(compile_fx, "compile_fx_inner", INDUCTOR)
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path_factory.getbasetemp() / "inductor"))
    with config.patch(cpp_cache_precompile_headers=False, compile_threads=1):
        yield


def stored(monkeypatch, changes=lambda problem: {}):
    """The store has a winner for every problem, unless `changes` gives None."""

    def get(store, problem, conditions):
        return None if (own := changes(problem)) is None else entry_for(problem, **own)

    monkeypatch.setattr(Store, "get", get)


def compiled(model, dynamic=None, **options):
    options = {"force": True, "profile": False} | options
    return torch.compile(model, backend="ckprof", options=options, dynamic=dynamic, fullgraph=True)


def unsettled(model):
    """In eval mode, with no statistic at its default."""
    for norm in model.modules():
        if isinstance(norm, nn.modules.batchnorm._BatchNorm):
            for tensor in (*norm.parameters(), norm.running_mean, norm.running_var):
                nn.init.uniform_(tensor, 0.5, 2)
    return model.eval()


def column(model, name, among=None):
    rows = decisions(model)
    return list((rows if among is None else rows.query(among))[name])


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 8, 3, padding=1), nn.BatchNorm2d(8), nn.SiLU(True))
        self.main = nn.Sequential(nn.Conv2d(8, 8, 3, padding=1, bias=False), nn.BatchNorm2d(8))
        self.skip = nn.Sequential(nn.Conv2d(8, 8, 1, bias=False), nn.BatchNorm2d(8, affine=False))

    def forward(self, x):
        x = self.stem(x)
        y = self.main(x)
        y += self.skip(x)
        return y.relu_()


class Then(nn.Module):
    """A convolution, and a function of its input and its output."""

    def __init__(self, after, bias=False):
        super().__init__()
        self.conv, self.after = nn.Conv2d(4, 4, 3, padding=1, bias=bias), after

    def forward(self, x):
        return self.after(x, self.conv(x))


@pytest.mark.usefixtures("lowered")
def test_a_model_is_profiled_fused_and_lowered_and_reads_its_current_weights():
    model, x = unsettled(Residual()), torch.randn(2, 3, 6, 5)
    fast = torch.compile(model, backend="ckprof", options={"force": True})
    conformed, copied = Form.conformed, []

    def watched(form, tensor):
        copied.append(conformed(form, tensor) is not tensor)
        return conformed(form, tensor)

    with torch.inference_mode():
        assert_close(fast(x), model(x), check_stride=True)
    model.load_state_dict(unsettled(Residual()).state_dict())
    with torch.inference_mode(), launches() as seen, mock.patch.object(Form, "conformed", watched):
        assert_close(fast(x), model(x))
    assert seen == ["fwd"] * 3 and copied and not any(copied)
    assert column(fast, "layer") == ["stem.0", "main.0", "skip.0"]
    assert column(fast, "fused") == ["bnorm+silu", "bnorm+add+relu", "bnorm"]
    assert len(Store().files()) == 6


@pytest.mark.usefixtures("lowered")
def test_torchs_caches_mix_up_neither_the_backends_nor_the_states_of_the_store(monkeypatch):
    model = nn.Conv2d(4, 4, 3, bias=False).to(memory_format=torch.channels_last)
    x = torch.randn(2, 4, 5, 5).to(memory_format=torch.channels_last)

    def winners(compiler):
        torch.compiler.reset()
        with torch.no_grad(), launches() as seen:
            assert_close(compiler(model)(x), model(x))
        return len(seen)

    assert (winners(torch.compile), winners(compiled)) == (0, 0)
    stored(monkeypatch)
    assert winners(compiled) == 1
    counters.clear()
    assert winners(compiled) == 1 and counters["inductor"]["fxgraph_cache_hit"] == 1
    assert winners(torch.compile) == 0


@pytest.mark.usefixtures("lowered")
def test_lowered_code_calls_a_winner_without_the_dispatcher(monkeypatch):
    stored(monkeypatch)
    model = nn.Conv2d(4, 4, 3).to(memory_format=torch.channels_last)
    x, fast = torch.randn(2, 4, 5, 5).to(memory_format=torch.channels_last), compiled(model)
    with torch.no_grad():
        assert_close(fast(x), model(x))
        with launches() as seen, torch.profiler.profile() as profile:
            fast(x)
    assert seen == ["fwd"] and "ckprof::run" not in {event.name for event in profile.events()}


@pytest.mark.usefixtures("lowered")
def test_a_lowered_training_step_has_torchs_gradients(monkeypatch):
    stored(monkeypatch)
    model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.ReLU(), nn.Conv2d(4, 6, 3, stride=2, groups=2))
    assert_trains(model, torch.randn(2, 3, 9, 8), fwd=2, bwd_data=2, bwd_weight=2)
    assert set(column(model, "layout", "layer == '2'")) == {"NHWGC"}


def assert_trains(model, x, **counts):
    twin, results = copy.deepcopy(model), []
    with launches() as seen:
        for module in (compiled(model), twin):
            y = module(own := x.clone().requires_grad_())
            y.backward(torch.linspace(-1, 1, y.numel()).view(y.shape))
            results.append([y, own.grad, *(p.grad for p in module.parameters()), *module.buffers()])
    assert_close(*results)
    assert results[0][0].stride() == results[1][0].stride()
    assert {direction: seen.count(direction) for direction in seen} == counts


def test_training_updates_the_statistics(monkeypatch):
    stored(monkeypatch)
    assert_trains(Residual(), torch.randn(2, 3, 6, 5), fwd=3, bwd_data=3, bwd_weight=3)


@pytest.mark.parametrize("rank", [1, 3])
def test_transposed_layers_of_other_ranks_train(monkeypatch, rank):
    stored(monkeypatch)
    model = getattr(nn, f"ConvTranspose{rank}d")(4, 6, 3, 2, 1, output_padding=1, groups=2)
    assert_trains(model, torch.randn(2, 4, *[3] * rank), fwd=1, bwd_data=1, bwd_weight=1)


@pytest.mark.parametrize("left", ["bwd_data", "bwd_weight"])
def test_torch_computes_only_the_gradient_that_has_no_winner(monkeypatch, graphs, left):
    stored(monkeypatch, lambda problem: None if problem.direction == left else {})
    model = Then(lambda x, y: checkpoint(torch.sin, y, use_reentrant=False), bias=True)
    counts = {"fwd": 1, "bwd_data": 1, "bwd_weight": 1}
    del counts[left]
    assert_trains(model, torch.randn(2, 4, 5, 5), **counts)
    backward = torch.ops.aten.convolution_backward.default
    (node,) = graphs[-1][0].graph.find_nodes(op="call_function", target=backward)
    assert node.args[-1] == [left == "bwd_data", left == "bwd_weight", False]


def overwriting(x, y):
    other = x + 1
    other.mul_(2)
    return y + other


AFTER = {
    "bias+add+relu": lambda x, y: (x + y).relu(),
    "bias+relu6": lambda x, y: functional.relu6(y),
    "bias+hardswish": lambda x, y: functional.hardswish(y, inplace=True),
    "bias+gelu": lambda x, y: functional.gelu(y),
    "bias+gelu_tanh": lambda x, y: functional.gelu(y, approximate="tanh"),
    "bias+leaky_relu:alpha=0.2": lambda x, y: functional.leaky_relu(y, 0.2),
    "bias+clamp:floor=-0.5,ceil=1.0": lambda x, y: functional.hardtanh(y, -0.5),
    "bias+elu:alpha=0.5": lambda x, y: functional.elu(y, 0.5),
    "bias+sigmoid": lambda x, y: y.sigmoid(),
    "bias+tanh": lambda x, y: y.tanh() + x,
    "bias+add": overwriting,
}
# None of these may be fused.
NEAR_MISSES = (
    lambda x, y: torch.add(y, x, alpha=2),
    lambda x, y: y + y,
    lambda x, y: y + 1,
    lambda x, y: y + x[:, :1],
    lambda x, y: y + x.double(),
    lambda x, y: functional.silu(y) * y,
    lambda x, y: functional.selu(y),
    lambda x, y: functional.hardtanh(y, 1, 1),
    lambda x, y: functional.batch_norm(y, None, None, training=True),
)


class Each(nn.ModuleList):
    def forward(self, x):
        return [module(x) for module in self]


def test_each_step_is_fused_and_nothing_that_only_looks_like_one(monkeypatch, graphs):
    stored(monkeypatch)
    model = Each(Then(after, bias=True) for after in (*AFTER.values(), *NEAR_MISSES))
    x = 4 * torch.randn(2, 4, 5, 5)
    with torch.no_grad():
        assert_close(compiled(model)(x), model(x), check_stride=True)
    assert column(model, "fused") == [*AFTER, *["bias"] * len(NEAR_MISSES)]


def test_steps_that_stay_with_inductor_are_decomposed_as_it_would(graphs):
    class Branching(Residual):
        def forward(self, x):
            y = super().forward(x)
            return torch.cond(y.sum() > 0, functional.silu, functional.gelu, (y,))

    model, x = unsettled(Branching()), torch.randn(2, 3, 6, 5)
    with torch.no_grad():
        assert_close(compiled(model)(x), model(x))
    targets = {node.target for part in graphs[0][0].modules() for node in part.graph.nodes}
    aten = torch.ops.aten
    assert {aten.convolution.default, aten.erf.default} <= targets
    assert not targets & {BATCH_NORM, aten.silu.default, aten.gelu.default}
    assert set(column(model, "reason")) == {"it is not in the store"}


@pytest.mark.parametrize("inference", [torch.no_grad, torch.inference_mode])
def test_cudnns_batch_norm_is_fused_too(monkeypatch, inference):
    """It is what a GPU traces. The CPU never has to run it."""
    stored(monkeypatch)
    x, (scale, shift, mean, variance) = torch.randn(2, 4, 5, 5), torch.rand(4, 4) + 0.5
    stats = (scale, shift, mean, variance, False, 0.1, 1e-3)
    model = Then(lambda x, y: torch.cudnn_batch_norm(y, *stats)[0])
    with inference():
        assert_close(compiled(model)(x), torch.native_batch_norm(model.conv(x), *stats)[0])
    assert column(model, "fused") == ["bnorm:epsilon=0.001"]


def test_autocast_keeps_the_statistics_in_fp32(monkeypatch):
    stored(monkeypatch)
    model, x = unsettled(Residual()), torch.randn(2, 3, 6, 5)
    with torch.no_grad():
        exact = copy.deepcopy(model).double()(x.double())
        with torch.autocast("cpu"):
            ours, torchs = compiled(model)(x), model(x)
    assert ours.dtype == torchs.dtype == torch.bfloat16
    assert (ours - exact).norm() < 2 * (torchs - exact).norm()
    assert column(model, "fused")[1] == "bnorm+add+relu:stats=fp32"


def test_the_new_layout_reaches_nothing_that_could_tell(monkeypatch):
    def telling(x, y):
        z = y * 2
        return y, y[:, 1:3], z.view(2, -1), (y + 3).as_strided((3, 4), (7, 2))

    stored(monkeypatch)
    model, x = Then(telling), torch.randn(2, 4, 5, 5)
    with torch.no_grad():
        found = compiled(model)(x)
        assert_close(found, model(x), check_stride=True)
    assert found[1].data_ptr() == found[0][:, 1:].data_ptr()
    assert column(model, "layout") == ["NHWGC"]


def relu_then_read(x, y):
    return y.relu()


def relu_then_scaled(x, y):
    return y.relu() * x


@pytest.mark.parametrize(
    ("after", "plain_us", "fused_us", "fused", "reason"),
    [
        (relu_then_read, 900, 1100, "relu", "faster than torch"),
        (relu_then_read, 500, 1100, "", "faster than torch"),
        # It beats eager torch, but not torch's convolution and one pass.
        (relu_then_read, 1100, 1400, "", "torch is faster"),
        # Inductor computes the ReLU inside the product, so fusing it saves nothing.
        (relu_then_scaled, 1100, 1100, "", "torch is faster"),
        (relu_then_scaled, 950, 2000, "", "the host's cost of 58 µs a call outweighs the gain"),
    ],
)
def test_a_chain_must_beat_inductor(monkeypatch, after, plain_us, fused_us, fused, reason):
    monkeypatch.setattr(weighing, "_pass_us", lambda job, steps: 300)
    plain, chain = {"time_us": plain_us, "vendor_us": 1000}, {"time_us": fused_us}
    stored(monkeypatch, lambda problem: chain if problem.fused else plain)
    model, x = Then(after), torch.randn(2, 4, 5, 5)
    with torch.no_grad(), launches() as seen:
        assert_close(compiled(model, force=False)(x), model(x))
    assert (column(model, "fused"), column(model, "reason")) == ([fused], [reason])
    assert len(seen) == (reason == "faster than torch")


def test_a_cuda_graph_costs_the_host_nothing(monkeypatch, graphs):
    stored(monkeypatch, lambda problem: {"time_us": 950, "vendor_us": 1000})
    model = nn.Conv2d(4, 4, 3, bias=False)
    fast = torch.compile(model, backend="ckprof", mode="reduce-overhead")
    with torch.no_grad(), launches() as seen:
        fast(torch.randn(2, 4, 5, 5))
    assert graphs[0][1]["cudagraphs"] and seen == ["fwd"]


def test_a_winner_that_is_not_deterministic_yields_to_the_switch(monkeypatch):
    stored(monkeypatch, lambda problem: {"deterministic": False})
    model = nn.Conv2d(4, 4, 3)
    with torch.no_grad(), torch.backends.cudnn.flags(deterministic=True):
        compiled(model)(torch.randn(2, 4, 5, 5))
    assert column(model, "reason") == ["its winner is not deterministic"]


def winners_by_batch(fast, model, batches):
    counts = []
    for batch in batches:
        x = torch.randn(batch, 4, 5, 5)
        with launches() as seen:
            assert_close(fast(x), model(x))
        counts.append(len(seen))
    return counts


@pytest.mark.parametrize("dynamic", [None, True])
def test_sizes_that_recur_get_a_static_graph(monkeypatch, graphs, dynamic):
    stored(monkeypatch)
    model = unsettled(nn.Sequential(nn.Conv2d(4, 4, 3), nn.BatchNorm2d(4), nn.LeakyReLU(0.2)))
    fast = compiled(model, dynamic, static_graphs=2)
    with torch.no_grad():
        counts = winners_by_batch(fast, model, [2, 3, 4, 4, 3, 2, 2, 4, 5, 5])
    assert counts[:5] + counts[6:] == [1, 0, 0, 1, 0, 1, 1, 0, 0]
    assert len(graphs) == 3 + (not dynamic)
    assert column(model, "fused")[-1] == "bnorm+leaky_relu:alpha=0.2"
    # A CUDA graph would otherwise copy the parameters on every call.
    assert {len(facts["static_input_idxs"]) for _, facts in graphs} == {6}


def test_a_marked_batch_trains(monkeypatch):
    stored(monkeypatch)
    model, x = Then(lambda x, y: y.relu().view(x.shape[0], -1), bias=True), torch.randn(3, 4, 5, 5)
    torch._dynamo.mark_dynamic(x, 0, min=2, max=12)
    fast, weights = compiled(model), list(model.parameters())
    with launches() as seen:
        for batch in (x, torch.randn(7, 4, 5, 5)):
            assert_close(*(torch.autograd.grad(f(batch).sum(), weights) for f in (fast, model)))
    assert seen == ["fwd", "bwd_weight"]
    assert "its sizes are dynamic" in column(model, "reason")


@pytest.mark.filterwarnings("error::ckprof.profiler.serving.choice.FallbackWarning")
def test_sizes_that_depend_on_data_do_not_stop_a_static_graph(monkeypatch):
    stored(monkeypatch)
    model = Then(lambda x, y: functional.silu(y[y > 0]).sum())
    with torch.no_grad(), torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        assert winners_by_batch(compiled(model, dynamic=True), model, [2, 3, 2]) == [1, 0, 1]


def test_ddp_cuts_the_graph_and_each_part_gets_its_winners(monkeypatch, tmp_path, graphs):
    stored(monkeypatch)
    wide = nn.Sequential(nn.Conv2d(4, 512, 1), nn.Conv2d(512, 600, 1), nn.Conv2d(600, 512, 1))
    model = Each([wide])
    twin, x = copy.deepcopy(model), torch.randn(2, 4, 2, 2)
    store = distributed.FileStore(str(tmp_path / "ranks"), 1)
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    distributed.init_process_group("gloo", store=store, rank=0, world_size=1)
    try:
        parallel = nn.parallel.DistributedDataParallel(model, bucket_cap_mb=1)
        fast = torch.compile(parallel, backend="ckprof", options={"force": True})
        for module in (fast, twin):
            module(x)[0].mean().backward()
    finally:
        distributed.destroy_process_group()
    assert_close(*([p.grad for p in module.parameters()] for module in (model, twin)))
    assert len(graphs) > 2 and column(fast, "reason") == ["faster than torch"] * 8


def test_what_no_instance_computes_stays_with_torch(monkeypatch):
    stored(monkeypatch)
    model, x = nn.Conv2d(4, 4, 3).double(), torch.randn(2, 4, 5, 5).double()
    with pytest.raises(InputError, match="ckprof"):
        decisions(model)
    assert_close(compiled(model)(x), model(x))
    assert column(model, "reason") == ["ckprof has no convolution in torch.float64"]


def test_an_accelerated_model_is_fused_too_and_decisions_says_so(monkeypatch):
    stored(monkeypatch)
    model, x = (
        nn.Sequential(nn.ConvTranspose2d(4, 4, 1), Then(relu_then_read)),
        torch.rand(1, 4, 5, 5),
    )
    fast = compiled(accelerate(model, x))
    with torch.no_grad():
        assert_close(fast(x), model(x))
    assert column(fast, "fused") == ["", "relu"]


def test_a_mode_and_inductors_options_go_beside_ours(monkeypatch, graphs):
    stored(monkeypatch)
    model = nn.Conv2d(4, 4, 3)
    compiled(model, mode="reduce-overhead", layout_optimization=False)(torch.randn(2, 4, 5, 5))
    assert graphs[0][1]["cudagraphs"] and column(model, "layout") == ["NGCHW_GKCYX"]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"forse": True}, "'forse' is not an option of ckprof"),
        ({"mode": "fast"}, "unknown mode 'fast'"),
        ({"static_graphs": -1}, "static_graphs must be a whole number"),
        ({"search": "deep"}, "search"),
    ],
)
def test_a_bad_option_is_named(options, cause):
    with pytest.raises(BackendCompilerFailed, match=cause):
        compiled(nn.Conv2d(4, 4, 3), **options)(torch.randn(2, 4, 5, 5))


@pytest.mark.gpu
@pytest.mark.usefixtures("lowered")
@pytest.mark.parametrize("trains", [False, True])
def test_cuda_graphs_replay_a_winner_that_keeps_counters(monkeypatch, trains):
    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs Hopper")

    def get(store, problem, conditions):
        name = build(problem.signature, Wavelet((128, 128, 64), stages=6, stream_k=4)).name
        return entry_for(problem, instance=name, conditions=conditions)

    monkeypatch.setattr(Store, "get", get)
    model = nn.Sequential(nn.Conv2d(128, 128, 3), nn.BatchNorm2d(128), nn.ReLU())
    model = unsettled(model).to("cuda", torch.float16, memory_format=torch.channels_last)
    fast = compiled(model, mode="reduce-overhead")
    for _ in range(4):
        x, results = torch.randn(4, 128, 14, 14, device="cuda").half(), []
        for module in (fast, model):
            with torch.set_grad_enabled(trains), launches() as seen:
                y = module(x)
                gradients = torch.autograd.grad(y.square().sum(), model[0].weight) if trains else ()
            results.append(([tensor.detach().float() for tensor in (y, *gradients)], len(seen)))
            del y, gradients
        for ours, torchs in zip(results[0][0], results[1][0], strict=True):
            assert (ours - torchs).norm() < 0.01 * torchs.norm()
    assert results[0][1] == 0 and "torch" not in column(fast, "instance")
