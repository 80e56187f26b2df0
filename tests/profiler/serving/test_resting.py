"""A layer whose winner is not worth the host's time costs an eager run nothing."""

import copy
import pickle

import pytest
import torch
from torch import nn

from ckprof.profiler import accelerate
from ckprof.profiler.serving import site
from stocking import launches, stock

IMAGES = torch.linspace(-1, 1, 150).view(2, 3, 5, 5)
# A gain of 10 µs, which is less than a CPU instance costs the host.
SLIGHT = {"time_us": 10.0, "vendor_us": 20.0}


@pytest.fixture
def model():
    return nn.Sequential(*(nn.Conv2d(3, 3, 1) for _ in range(4)), nn.Conv2d(3, 2, 3))


@pytest.fixture
def fast(tmp_path, model):
    """Only its last layer gains enough."""
    stock(tmp_path, model, IMAGES, **SLIGHT)
    stock(tmp_path, model[4:], IMAGES)
    return accelerate(model, IMAGES, store=tmp_path, profile=False)


@pytest.fixture
def asked(monkeypatch):
    """Has an item for each call that a layer has intercepted."""
    seen, is_idle = [], site.Site.is_idle
    monkeypatch.setattr(site.Site, "is_idle", lambda own: seen.append(own) or is_idle(own))
    return seen


@pytest.mark.parametrize("grad", [False, True])
@pytest.mark.parametrize(
    "duplicate", [lambda m: m, copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))]
)
def test_only_the_layer_that_gains_is_intercepted(model, fast, asked, duplicate, grad):
    with torch.set_grad_enabled(grad), launches() as seen:
        torch.testing.assert_close(duplicate(fast)(IMAGES), model(IMAGES))
    assert (seen, len(asked)) == (["fwd"], 1)


def test_a_capture_still_gets_every_winner_even_after_an_error(fast, monkeypatch):
    with pytest.raises(RuntimeError, match="channels"):
        fast(IMAGES[:, :2])
    fast.forward.on_gpu = True
    for layer in fast:
        layer._conv_forward.site.on_gpu = True
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
    monkeypatch.setattr(site, "_is_capturing", lambda: True)
    monkeypatch.setattr(site, "capturing", lambda device: True)
    with launches() as seen:
        fast(IMAGES)
    assert seen == ["fwd"] * 5


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "converted",
    [
        lambda m: torch.compile(m, backend="eager", fullgraph=True),
        lambda m: torch.export.export(m, (IMAGES,)).module(),
        lambda m: torch.export.export(m, (IMAGES,), strict=True).module(),
        lambda m: torch.jit.trace(m, IMAGES),
        torch.fx.symbolic_trace,
        lambda m: accelerate(m, IMAGES, profile=False),
    ],
)
def test_torchs_tools_take_the_model(model, fast, converted):
    torch.testing.assert_close(converted(fast)(IMAGES), model(IMAGES))
