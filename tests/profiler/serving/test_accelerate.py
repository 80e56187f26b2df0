"""`accelerate` and `decisions` on whole models."""

import copy
import inspect
import io
import re
import sys
from pathlib import Path

import numpy
import pytest
import torch
from torch import nn
from torch.nn.utils import prune

from ckprof.instances.library import plugins
from ckprof.ops import InputError
from ckprof.profiler import accelerate, decisions, trace
from ckprof.profiler.serving import choice
from ckprof.profiler.serving.choice import FallbackWarning
from ckprof.profiler.store.folder import Store
from stocking import entry_for, launches, stock, stocked
from support import NO_GPU, ROOT, run

QUIET = NO_GPU | {"OMP_NUM_THREADS": 1}


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.down = nn.Conv2d(3, 4, 3, 2, 1, bias=False)
        self.norm = nn.BatchNorm2d(4)
        self.up = nn.ConvTranspose2d(4, 3, 2, 2)
        self.blur = nn.Parameter(torch.full((3, 1, 3, 3), 1 / 9))

    def forward(self, images, gain=1.0):
        restored = self.up(self.norm(self.down(images)).tanh())
        return gain * nn.functional.conv2d(restored, self.blur, padding=1, groups=3)


@pytest.fixture
def net():
    torch.manual_seed(0)
    return Net()


@pytest.fixture
def images():
    return torch.randn(2, 3, 6, 6)


def test_it_shares_the_models_state_and_leaves_the_model_as_it_was(tmp_path, net, images):
    before, random = copy.deepcopy(net.state_dict()), torch.get_rng_state()
    fast = stocked(tmp_path, net, images)
    torch.testing.assert_close(fast.state_dict(), before, rtol=0, atol=0)
    assert torch.equal(random, torch.get_rng_state())
    assert list(map(id, fast.parameters())) == list(map(id, net.parameters()))
    assert (type(fast), repr(fast)) == (Net, repr(net))
    assert inspect.signature(fast.forward) == inspect.signature(net.forward)
    net.load_state_dict(Net().state_dict(), assign=True)
    with launches() as ran:
        expected = net(images, gain=2)
        assert ran == []
        torch.testing.assert_close(fast(images, gain=2), expected)
    assert ran == ["fwd", "bwd_data", "fwd"]
    assert net.norm.num_batches_tracked == 2


def test_200_training_steps_follow_torchs_loss_curve(tmp_path, net, images):
    def curve(model):
        optimiser, losses = torch.optim.SGD(model.parameters(), 0.1), []
        for _ in range(200):
            optimiser.zero_grad()
            losses.append(nn.functional.mse_loss(model(images), images))
            losses[-1].backward()
            optimiser.step()
        return torch.stack(losses)

    expected = curve(copy.deepcopy(net))
    with launches() as ran:
        torch.testing.assert_close(
            curve(stocked(tmp_path, net, images)), expected, rtol=1e-3, atol=0
        )
    assert len(ran) == 200 * 8 and expected[-1] < 0.9 * expected[0]


def test_a_frozen_layer_runs_its_winner_where_a_recorded_one_costs_too_much(tmp_path, net, images):
    net.down.requires_grad_(False)
    fast = stocked(tmp_path, net, images, directions=["fwd"], vendor_us=90.0)
    with launches() as ran:
        fast(images).sum().backward()
    table = decisions(fast)
    assert ran == ["fwd"] and list(table[table.instance != "torch"].layer) == ["down"]


def test_decisions_has_a_row_for_each_direction_that_is_needed(tmp_path, net, images):
    net.up.requires_grad_(False)
    table = decisions(stocked(tmp_path, net, images))
    assert table.groupby("layer").direction.agg(list).to_dict() == {
        "down": ["fwd", "bwd_weight"],
        "up": ["bwd_data", "fwd"],
        "Net": ["fwd", "bwd_data", "bwd_weight"],
    }
    assert table.instance.str.startswith("cpu_im2col").all() and set(table.gain_us) == {9990}
    assert len(decisions(stocked(tmp_path, net.eval(), images))) == 3


@pytest.mark.parametrize(
    ("stored", "reason", "forced"),
    [
        ({"vendor_us": 9.0}, "torch is faster", True),
        ({"vendor_us": 10.2}, "torch is as fast", True),
        ({"vendor_us": 20.0}, "the host's cost", True),
        ({"vendor_us": None}, "torch was not timed", True),
        ({"instance": "", "time_us": None, "failure": "2 wrong"}, "passed: 2 wrong", False),
        ({"directions": []}, "not in the store", False),
    ],
)
def test_a_layer_stays_with_torch_unless_it_gains(tmp_path, net, images, stored, reason, forced):
    fast = stocked(tmp_path, net, images, **stored)
    table = decisions(fast)
    assert set(table.instance) == {"torch"} and table.reason.str.contains(reason).all()
    with launches() as ran:
        fast(images).sum().backward()
        assert ran == []
        stocked(tmp_path, net, images, force=True, **stored)(images).sum().backward()
    assert len(ran) == 8 * forced


def test_a_kernel_that_fails_to_load_leaves_its_layer_with_torch(tmp_path, net, images):
    with pytest.warns(FallbackWarning, match="gone failed to load"):
        fast = stocked(tmp_path, net, images, instance="gone")
    assert torch.equal(fast(images), net(images))
    assert set(decisions(fast).instance) == {"torch"}


def test_a_second_call_adds_a_size(tmp_path, net, images):
    fast = stocked(tmp_path, stocked(tmp_path, net.eval(), images), images[:1])
    with launches() as ran:
        for batch in (images, images[:1]):
            torch.testing.assert_close(fast(batch), net(batch))
    assert len(ran) == 6


def test_a_second_call_in_inference_keeps_the_gradients_winners(tmp_path, net, images):
    fast = stocked(tmp_path, stocked(tmp_path, net, images).eval(), images)
    with launches() as ran:
        fast.train()(images).sum().backward()
    assert len(ran) == 8


def pickled(model):
    torch.save(model, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, pickled])
def test_a_copy_has_its_own_weights_and_runs_the_winners(tmp_path, net, images, duplicate):
    fast = stocked(tmp_path, net, images)
    expected, other = fast(images), duplicate(fast)
    for parameter in fast.parameters():
        nn.init.zeros_(parameter)
    with launches() as ran:
        torch.testing.assert_close(other(images), expected)
    assert len(ran) == 3 and decisions(other).equals(decisions(fast))


def test_a_pickle_of_other_kernel_code_runs_torch(tmp_path, net, images, monkeypatch):
    fast = stocked(tmp_path, net, images)
    monkeypatch.setattr(choice, "_builtin_code", lambda: "builtin=newer")
    other = pickled(fast)
    assert torch.equal(other(images), net(images))
    assert decisions(other).reason.str.contains("kernel code").all()


def test_hooks_run_whether_they_came_before_or_after(tmp_path, net, images):
    seen = []
    net.down.register_forward_pre_hook(lambda _, inputs: 2 * inputs[0])
    net.up.register_full_backward_hook(lambda *_: seen.append("backward"))
    fast = stocked(tmp_path, net, images)
    net.down.register_forward_hook(lambda _, inputs, y: -y)
    with launches() as ran:
        torch.testing.assert_close(y := fast(images), net(images))
        y.sum().backward()
    assert (len(ran), seen) == (8, ["backward"])


@pytest.mark.parametrize("closure", [False, True])
def test_a_models_own_hook_reports_to_the_module_that_is_running(tmp_path, images, closure):
    class Tapped(nn.Module):
        def __init__(self):
            super().__init__()
            self.conv = nn.Conv2d(3, 2, 3)
            self.conv.register_forward_hook((lambda *a: self.keep(*a)) if closure else self.keep)

        def keep(self, layer, inputs, y):
            self.kept = y

        def forward(self, x):
            self.conv(x)
            return self.kept

    model = Tapped()
    model(-images)
    torch.testing.assert_close(stocked(tmp_path, model, images)(images), model.conv(images))


class Negated(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(3, 2, 3)
        self.handle = self.conv.register_forward_hook(self.negate, with_kwargs=True)

    def negate(self, layer, inputs, keywords, y):
        return -y

    def forward(self, x):
        return self.conv(x)


@pytest.mark.parametrize("which", [0, 1])
def test_a_models_own_hook_is_removed_from_the_one_that_is_asked(tmp_path, images, which):
    model = Negated()
    both, y = (model, stocked(tmp_path, model, images)), model(images)
    both[which].handle.remove()
    torch.testing.assert_close([both[which](images), pickled(both[not which])(images)], [-y, y])


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("which", [0, 1])
@pytest.mark.parametrize(
    ("apply", "remove"),
    [
        (nn.utils.weight_norm, nn.utils.remove_weight_norm),
        (nn.utils.spectral_norm, nn.utils.remove_spectral_norm),
        (lambda conv: prune.identity(conv, "weight"), lambda conv: prune.remove(conv, "weight")),
    ],
)
def test_a_removed_reparametrisation_leaves_no_old_weight(tmp_path, images, apply, remove, which):
    model = apply(nn.Conv2d(3, 2, 3))
    both = (model, stocked(tmp_path, model, images))
    remove(both[which])
    expected = torch.conv2d(images, nn.init.normal_(model.weight), model.bias)
    torch.testing.assert_close([module(images) for module in both], [expected] * 2)


def test_the_result_compiles_to_one_graph(tmp_path, images):
    model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.ConvTranspose2d(4, 2, 3))
    fast = stocked(tmp_path, model, images)
    assert torch.equal(torch.compile(fast, backend="eager", fullgraph=True)(images), model(images))


@pytest.mark.parametrize("strict", [False, True])
def test_a_model_that_calls_conv2d_itself_can_still_be_exported(tmp_path, net, images, strict):
    fast = stocked(tmp_path, net.eval(), images)
    exported = torch.export.export(fast, (images,), strict=strict).module()
    torch.testing.assert_close(exported(images), net(images))


def test_an_exported_model_runs_the_winners(tmp_path, net, images):
    fast = stocked(tmp_path, torch.export.export(net.eval(), (images,)).module(), images)
    with launches() as ran:
        torch.testing.assert_close(fast(images), net(images))
    assert ran == ["fwd", "bwd_data", "fwd"]


def test_sizes_may_be_numpys_or_in_a_list(tmp_path, images):
    model = nn.Conv2d(3, 2, 3, padding=numpy.int64(1))
    model.stride = [2, 1]
    fast = stocked(tmp_path, model, images)
    with launches() as ran:
        torch.testing.assert_close(fast(images), model(images))
    assert ran == ["fwd"]


def test_what_no_instance_computes_is_listed(tmp_path, net, images):
    table = decisions(accelerate(net.double(), images.double(), store=tmp_path))
    assert set(table.layer) == {"down", "up", "Net"}
    assert set(table.reason) == {"ckprof has no convolution in torch.float64"}


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda net, x: accelerate(torch.relu, x), "takes a torch.nn.Module"),
        (lambda net, x: accelerate(net), "needs an example"),
        (lambda net, x: accelerate(torch.compile(net, backend="eager"), x), "compiled module"),
        (lambda net, x: accelerate(net, x, search="hard"), "search"),
        (lambda net, x: accelerate(net, x, store=__file__), "must be a folder"),
        (lambda net, x: accelerate(net, x, plugin="absent.py"), "absent.py"),
        (lambda net, x: accelerate(nn.LazyConv2d(2, 1), x), "lazy"),
        (lambda net, x: decisions(net), "that accelerate returned"),
    ],
)
def test_a_bad_argument_is_refused(net, images, call, message):
    with pytest.raises(InputError, match=message):
        call(net, images)


def test_a_plugins_winner_runs_but_not_once_its_file_has_changed(tmp_path, monkeypatch):
    monkeypatch.setattr(plugins, "_registered", {})
    monkeypatch.setattr(plugins, "_loaded", {})
    (file := tmp_path / "own.py").write_text(
        "from ckprof.instances import register\n"
        "register('own')(lambda problem, x, w, y: y.copy_(x * w))\n"
    )
    model, x = nn.Conv1d(1, 1, 1).eval(), torch.randn(2, 1, 5)
    conditions = choice.conditions_on(x.device, [file])
    Store(tmp_path).put(entry_for(*trace(model, x), instance="own", conditions=conditions))
    fast = accelerate(model, x, store=tmp_path, profile=False, plugin=file)
    with launches() as ran:
        torch.testing.assert_close(fast(x), model(x))
    assert (ran, list(decisions(fast).instance)) == (["fwd"], ["own"])
    file.write_text(file.read_text().replace("*", "+"))
    with pytest.raises(InputError, match="has changed"):
        accelerate(model, x, store=tmp_path, plugin=file)


RANK = """
import sys, torch
from ckprof.profiler import accelerate, decisions
from ckprof.profiler.serving.kernel import Kernel

rank, folder = int(sys.argv[1]), sys.argv[2]
torch.distributed.init_process_group("gloo", f"file://{folder}/ranks", world_size=2, rank=rank)
torch.manual_seed(0)
model, batches = torch.nn.Conv1d(2, 3, 3), torch.randn(2, 4, 2, 8)
expected = torch.autograd.grad(model(batches.flatten(0, 1)).square().mean(), [*model.parameters()])
fast = accelerate(model, batches[rank], store=f"{folder}/store", force=True)
run, ran = Kernel.run, []
Kernel.run = lambda *operands: ran.append(1) or run(*operands)
parallel = torch.nn.parallel.DistributedDataParallel(fast)
parallel(batches[rank]).square().mean().backward()
torch.testing.assert_close((model.weight.grad, model.bias.grad), expected)
heavy = [name for name in ("pandas", "click", "rich") if name in sys.modules]
sys.stdout.write(f"{len(ran)} {heavy};")
assert "torch" not in set(decisions(parallel).instance)
torch.distributed.destroy_process_group()
"""


def test_two_ranks_profile_once_and_the_other_runs_from_the_store(tmp_path):
    both = '"$0" -c "$1" 0 "$2" & "$0" -c "$1" 1 "$2" && wait $!'
    loopback = {"GLOO_SOCKET_IFNAME": "lo"}
    done = run("bash", "-c", both, sys.executable, RANK, tmp_path, env=QUIET | loopback)
    assert done.code == 0, done.stderr
    assert sorted(done.stdout.split(";")) == ["", "2 ['rich']", "2 []"]
    assert done.stderr.count("profiling 2 convolutions") == done.stderr.count("2/2") == 1
    assert len(Store(tmp_path / "store").files()) == 2


def small_model():
    return nn.Sequential(nn.Conv2d(3, 8, 3), nn.ReLU())


def test_the_example_prints_its_table(tmp_path):
    form = {"memory_format": torch.channels_last}
    with torch.autocast("cpu", torch.bfloat16):
        stock(tmp_path, small_model().to(**form), torch.randn(2, 3, 8, 8).to(**form))
    (tmp_path / "mine.py").write_text(f"from torch import nn\n{inspect.getsource(small_model)}")
    options = f"mine:small_model --only training --batch 2 --size 8 --curve 3 --store {tmp_path}"
    script = Path(ROOT, "examples", "speedups.py")
    done = run(sys.executable, script, *options.split(), env=QUIET | {"PYTHONPATH": tmp_path})
    assert done.code == 0 and "profiling" not in done.stderr, done.stderr
    assert re.search(r"\| mine:small_model( \| [0-9.]+){3} \|", done.stdout)
    assert "error of the gradients" in done.stderr and done.stderr.count("at step 3") == 2


@pytest.mark.gpu
def test_on_a_gpu_it_trains_is_captured_and_follows_the_tf32_switch(tmp_path):
    model = nn.Conv2d(64, 64, 3, padding=1).cuda().to(memory_format=torch.channels_last)
    x = torch.randn(8, 64, 16, 16, device="cuda").to(memory_format=torch.channels_last)
    fast, graph = accelerate(model, x, store=tmp_path, force=True), torch.cuda.CUDAGraph()
    assert set(decisions(fast).dtype) == {"tf32"}

    def step(module):
        y = module(x)
        return y.detach(), *torch.autograd.grad(y.square().mean(), [*module.parameters()])

    with launches() as ran, torch.cuda.graph(graph):
        captured = step(fast)
    x.normal_()
    graph.replay()
    assert ran == ["fwd", "bwd_weight"]
    with launches() as ran, torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        for ours, exact in zip(captured, step(fast), strict=True):
            assert (ours - exact).norm() < 2e-3 * exact.norm()
    assert ran == []
