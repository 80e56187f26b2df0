"""Tracing a training step: its gradients are found, and nothing that it changes stays changed."""

import contextlib
import copy
import functools
import queue
import random
import threading
from dataclasses import dataclass, replace
from types import SimpleNamespace

import numpy
import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from ckprof.ops import InputError
from ckprof.profiler import trace

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
each_route = pytest.mark.parametrize("reads", [False, True], ids=["without data", "by running"])
OPTIMISERS = {
    "sgd": lambda parameters: torch.optim.SGD(parameters, 0.1, momentum=0.9),
    "adam": lambda parameters: torch.optim.Adam(parameters, foreach=True),
    "fused": lambda parameters: torch.optim.AdamW(parameters, fused=True),
}


def network():
    return nn.Sequential(
        nn.Conv2d(3, 4, 3),
        nn.BatchNorm2d(4),
        nn.ReLU(inplace=True),
        nn.Dropout(),
        nn.utils.spectral_norm(nn.ConvTranspose2d(4, 2, 3, stride=2, output_padding=1)),
    )


def images(device="cpu"):
    return torch.randn(2, 3, 6, 6, device=device)


def kinds(problems):
    return [(problem.name, problem.direction, problem.count) for problem in problems]


STEP = [("0", "fwd", 1), ("4", "bwd_data", 1), ("4", "fwd", 1), ("4", "bwd_weight", 1)]
STEP += [("0", "bwd_weight", 1)]


class Training:
    def __init__(self, device, optimiser, reads):
        for seed in (torch.manual_seed, random.seed, numpy.random.seed):
            seed(0)
        self.model = network().to(device)
        self.average = torch.optim.swa_utils.AveragedModel(nn.Linear(2, 2))
        self.optimiser = OPTIMISERS[optimiser](self.model.parameters())
        self.schedule = torch.optim.lr_scheduler.ExponentialLR(self.optimiser, 0.5)
        self.own = torch.Generator().manual_seed(1), numpy.random.default_rng(2)
        self.reads, self.fails, self.losses = reads, False, []

    def step(self, x):
        x *= 1 + random.random() + numpy.random.rand() + self.own[1].random()
        x += torch.rand(x.shape, generator=self.own[0]).to(x.device)
        loss = self.model(x).square().mean()
        loss.backward()
        self.losses.append(loss.item() if self.reads else loss.detach())
        self.optimiser.step()
        self.optimiser.zero_grad(set_to_none=False)
        self.schedule.step()
        self.average.update_parameters(self.average.module)
        if self.fails:
            self.model.eval().requires_grad_(False)
            raise KeyError("the model's own")

    def state(self):
        gradients = [parameter.grad for parameter in self.model.parameters()]
        parts = (self.model.state_dict(), self.average.state_dict(), gradients, self.losses)
        rates = [group["lr"] for group in self.optimiser.param_groups]
        return copy.deepcopy((parts, self.optimiser.state_dict()["state"], rates))


@pytest.mark.parametrize("device", DEVICES)
@each_route
@pytest.mark.parametrize("optimiser", OPTIMISERS)
@pytest.mark.parametrize("fails", [False, True])
def test_training_goes_on_as_if_it_had_not_been_traced(device, reads, optimiser, fails):
    def train(traced):
        run, states = Training(device, optimiser, reads), []
        x = images(device)
        for _ in range(2):
            run.fails = fails
            if traced:
                with pytest.raises(KeyError, match="own") if fails else contextlib.nullcontext():
                    assert kinds(trace(run.step, x)) == STEP
            run.fails = False
            states.append((run.state(), x.clone()))
            run.step(x)
        return states, run.state()

    with torch.backends.cudnn.flags(enabled=True, deterministic=True):
        torch.testing.assert_close(train(traced=True), train(traced=False), rtol=0, atol=0)


@pytest.mark.parametrize("device", ["meta", *DEVICES])
@pytest.mark.parametrize("optimiser", ["sgd", "adam"])
def test_a_step_that_reads_no_value_runs_no_maths(device, optimiser):
    model = network().to(device)
    update = OPTIMISERS[optimiser](model.parameters())

    def step(x):
        update.zero_grad()
        model(x).sum().backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1)
        update.step()

    huge = torch.ones(1, device=device).expand(10**6, 3, 1000, 1000)
    assert kinds(trace(step, huge)) == STEP
    step(images(device))
    assert kinds(trace(step, huge)) == STEP


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@each_route
@pytest.mark.parametrize("reentrant", [None, False, True])
def test_gradients_are_those_that_autograd_would_compute(reads, reentrant):
    frozen, same = nn.Conv2d(3, 4, 1).requires_grad_(False), nn.Conv2d(4, 4, 2, padding="same")
    last = nn.Conv2d(4, 5, 3).requires_grad_(False)

    def step(x):
        x = same(frozen(x))
        x = same(x) if reentrant is None else checkpoint(same, x, use_reentrant=reentrant)
        loss = last(x).sum()
        loss.backward()
        return reads and loss.item()

    first, middle, end = trace(nn.Sequential(frozen, same, last), images())
    assert {problem: problem.count for problem in trace(step, images())} == {
        first: 1,
        # The newer checkpointing stops once it has the convolution's operands.
        middle: 3 if reentrant else 2,
        end: 1,
        replace(end, direction="bwd_data"): 1,
        replace(middle, direction="bwd_data"): 1,
        replace(middle, direction="bwd_weight"): 2,
    }
    assert same.weight.grad is None


@each_route
def test_a_backward_pass_that_the_caller_has_yet_to_run_still_works(reads):
    stem, head = nn.Conv2d(3, 3, 1), nn.Sequential(nn.ReLU(inplace=True), network())
    optimiser = torch.optim.SGD(head.parameters(), 1)
    features = stem(images()) * 2
    pending = head[1](features.sigmoid()).sum()
    parameters = [stem.weight, head[1][0].weight]
    wanted = torch.autograd.grad(pending, parameters, retain_graph=True)

    def step(x):
        loss = head(x).sum()
        loss.backward()
        optimiser.step()
        return reads and loss.item()

    trace(step, features)
    pending.backward()
    torch.testing.assert_close([parameter.grad for parameter in parameters], list(wanted))


@dataclass(slots=True)
class Batch:
    x: torch.Tensor
    labels: numpy.ndarray
    boxes: list


TOTAL = 0


@each_route
def test_inputs_and_variables_are_left_as_they_were(reads):
    model, steps = nn.Conv2d(3, 2, 1), 0
    batch = Batch(images()[0], numpy.ones(2), [{"box": torch.ones(4)}])
    x, weight = batch.x, model.weight.detach().clone()
    values, address = x.clone(), model.weight.data_ptr()

    def step(batch):
        global TOTAL
        nonlocal steps
        model.weight.register_hook(lambda gradient: gradient * 0)
        batch.x.mul_(2)
        batch.x = model(batch.x.unsqueeze_(0) if reads else batch.x)
        batch.labels += 1
        batch.boxes.pop()["box"].zero_()
        batch.x.sum().backward()
        model.weight.data = model.weight.data + 1
        TOTAL, steps = TOTAL + batch.x.sum(), steps + 1
        torch.set_grad_enabled(False)

    trace(step, batch)
    assert (TOTAL, steps, torch.is_grad_enabled()) == (0, 0, True)
    assert batch.x is x and torch.equal(x, values) and batch.labels.tolist() == [1, 1]
    assert batch.boxes[0]["box"].tolist() == [1] * 4
    assert torch.equal(model.weight, weight) and model.weight.data_ptr() == address
    model(x).sum().backward()
    assert model.weight.grad.any()


@each_route
def test_what_the_function_finds_in_some_hidden_way_is_put_back_too(reads):
    model = network()
    optimiser = torch.optim.Adam(model.parameters())
    model(images()).sum().backward()
    before = copy.deepcopy((model.state_dict(), model[0].weight.grad))
    hidden = iter([SimpleNamespace(model=model, optimiser=optimiser)] * 2)

    def step(x):
        found = next(hidden)
        found.optimiser.zero_grad()
        loss = found.model(x).sum()
        loss.backward()
        found.optimiser.step()
        return reads and loss.item()

    assert kinds(trace(step, images())) == STEP
    torch.testing.assert_close((model.state_dict(), model[0].weight.grad), before, rtol=0, atol=0)
    assert not optimiser.state


@pytest.mark.parametrize(
    "change",
    [
        lambda model: [setattr(p, "data", p.data - 1) for p in model.parameters()],
        lambda model: model[0].weight.detach().numpy().fill(0),
        lambda model: model.to(memory_format=torch.channels_last),
        torch.no_grad()(lambda model: model[0].weight[0].add_(1)),
        lambda model: model.load_state_dict(network().state_dict()),
        lambda model: torch.vmap(torch.mul)(model[0].weight, model[0].weight),
    ],
)
def test_weights_that_a_function_changes_by_hand_are_put_back(change):
    model = network()
    before = copy.deepcopy(model.state_dict())
    assert len(trace(lambda x: (change(model), model(x).sum().backward()), images())) == len(STEP)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0, check_stride=True)


@pytest.mark.parametrize("size", [None, 4])
def test_a_librarys_caches_keep_nothing_without_data(size, monkeypatch):
    monkeypatch.setattr(torch.nn, "grid", functools.lru_cache(size)(torch.ones), raising=False)
    monkeypatch.setattr(torch.nn, "masks", {"old": torch.ones(1)}, raising=False)

    def masked(x):
        return x * torch.nn.grid(6) * torch.nn.masks.setdefault(6, (torch.ones(6), 0))[0]

    x = images()
    trace(masked, x)
    assert list(torch.nn.masks) == ["old"] and torch.equal(masked(x), x)


@each_route
def test_a_view_of_a_weight_that_autograd_no_longer_answers_for_is_no_obstacle(reads):
    model = nn.Conv2d(3, 2, 1)
    with torch.no_grad():
        model.first = model.weight[0]
    optimiser = torch.optim.SGD(model.parameters(), 1)

    def step(x):
        loss = model(x).sum()
        loss.backward()
        optimiser.step()
        return reads and loss.item()

    for _ in range(2):
        before = model.weight.detach().clone()
        assert len(trace(step, images())) == 2 and torch.equal(model.weight, before)
        step(images())


def test_what_torch_caches_on_an_operator_that_a_model_holds_stays():
    model = nn.Identity()
    model.operator = torch.ops.aten.special_zeta
    trace(lambda: model.operator.other_scalar)
    assert "other_scalar" in vars(model.operator)


def caught(x):
    try:
        return int(x.sum() * 0) + 2
    except RuntimeError:
        return 1


@pytest.mark.parametrize(
    "two",
    [
        lambda x: len(x[x[:, 0, 0, 0] < 99]),
        lambda x: len(x.numpy()),
        lambda x: len(x.tolist()),
        lambda x: len(f"{x.abs().sum() * 0 + 10:.0f}"),
        caught,
    ],
)
def test_a_model_that_needs_values_is_run_if_it_has_them(two):
    def detect(x):
        functional.conv2d(x[:0], x[:1])
        return functional.conv2d(x[: two(x)], x[:1])

    assert [(problem.N, problem.count) for problem in trace(detect, images())] == [(2, 1)]
    with pytest.raises(InputError, match=r"detect needs the values in a tensor .* a real device"):
        trace(detect, images("meta"))


@pytest.mark.parametrize("device", ["meta", "own"])
@pytest.mark.parametrize("autocast", DEVICES)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_autocast_holds_on_the_meta_device_as_on_its_own(device, autocast, dtype):
    device = autocast if device == "own" else device
    model = nn.Sequential(network(), nn.Linear(10, 10), nn.PReLU()).to(device)
    mixer, head = torch.ones(3, 2, 1, 1, device=device), nn.Conv2d(3, 1, 1).to(device)

    def step(x):
        with torch.autocast(autocast, dtype):
            x = model(x)
            with torch.autocast(autocast, enabled=False):
                # This fails unless the layers before it gave the narrow type.
                x = functional.conv2d(x @ x, mixer.to(dtype))
        head(x.float()).sum().backward()

    types = [problem.dtype for problem in trace(step, images(device))]
    narrow, wide = {torch.float16: "fp16"}.get(dtype, "bf16"), types[3]
    assert wide == ("tf32" if device == "cuda" else "fp32")
    assert types == [narrow] * 3 + [wide] * 3 + [narrow] * 4


@pytest.mark.parametrize("device", DEVICES)
def test_the_backward_pass_stays_on_the_callers_thread(device):
    """`trace` would put a list back as it was."""
    seen = queue.Queue()

    def note(_):
        seen.put((threading.current_thread(), torch.autograd.is_multithreading_enabled()))

    def step(x):
        y = functional.conv2d(x, torch.ones_like(x[:1], requires_grad=True))
        y.register_hook(note)
        y.sum().backward()

    trace(step, images(device))
    assert list(seen.queue) == [(threading.current_thread(), False)]
    assert torch.autograd.is_multithreading_enabled()


@pytest.mark.parametrize("device", ["meta", *DEVICES])
@pytest.mark.parametrize("taps", [1, 3])
@pytest.mark.parametrize("permuted", ["neither", "weight", "input"])
def test_a_1d_convolution_has_the_layout_that_torch_runs_it_in(device, taps, permuted):
    def operands(device):
        tensors = {"input": (2, 8, 20), "weight": (6, 8, taps)}
        order = {name: (0, 2, 1) if name == permuted else (0, 1, 2) for name in tensors}
        return [torch.empty_permuted(tensors[n], order[n], device=device).zero_() for n in tensors]

    output = functional.conv1d(*operands("cpu" if device == "meta" else device))
    (problem,) = trace(functional.conv1d, *operands(device))
    assert problem.signature.channels_last == (output.stride(1) == 1) == (permuted == "weight")
