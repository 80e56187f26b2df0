"""A model's convolutions, found without running its maths."""

import contextlib
from dataclasses import replace

import pytest
import torch
from torch import nn
from torch.nn import functional

from ckprof.ops import InputError, Problem
from ckprof.ops.signature import DIRECTIONS
from ckprof.profiler import grouped_views, trace
from ckprof.profiler.shapes.sources import Overrides, gather


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Conv2d(3, 8, 3, stride=2, padding=1)
        self.norm = nn.BatchNorm2d(8)
        self.blocks = nn.Sequential(*(nn.Conv2d(8, 8, 1, groups=2) for _ in range(2)))
        self.cache = {}

    def forward(self, x, *, repeats=1):
        x = self.last = self.cache["stem"] = self.norm(self.stem(x))
        for _ in range(repeats):
            x = self.blocks(x)
        return x


FORM = {"N": 2, "dtype": "fp32", "layout": "NCHW"}
STEM = Problem(K=8, C=3, filter=3, input=(9, 7), stride=2, left_pad=1, **FORM)
BLOCK = Problem(G=2, K=4, C=4, filter=1, input=(5, 4), **FORM)
IMAGES = torch.ones(2, 3, 9, 7)


def test_each_distinct_convolution_comes_once_with_its_first_layer_and_its_count():
    problems = trace(Net(), IMAGES, repeats=3)
    assert problems == [STEM, BLOCK]
    assert [(p.name, p.count) for p in problems] == [("stem", 1), ("blocks.0", 6)]


def test_a_layers_bias_is_kept_on_request_and_stays_out_of_its_gradients():
    model = nn.Sequential(Net(), nn.ConvTranspose2d(8, 8, 2))
    model[0].blocks[1].bias = None
    *forward, transposed = trace(model, IMAGES, keep_bias=True)
    assert forward == [replace(STEM, fused="bias"), replace(BLOCK, fused="bias"), BLOCK]
    assert transposed.fused is None
    line = f"{STEM.shape_text} fused=bias"
    every = gather([], [line], Overrides(directions=DIRECTIONS)).problems
    assert [problem.fused for problem in every] == [forward[0].fused, None, None]


def test_the_model_is_left_as_it_was():
    model = Net().train()
    before = {name: value.clone() for name, value in model.state_dict().items()}
    with torch.autocast("cpu"):
        assert {problem.dtype for problem in trace(model, IMAGES)} == {"bf16"}
        assert model.cache == {} and not hasattr(model, "last")
        torch.testing.assert_close(dict(model.state_dict()), before)
        assert model(IMAGES).isfinite().all().item()


def test_no_maths_runs_so_a_batch_need_not_fit_in_memory():
    huge = torch.ones(1).expand(10**6, 3, 1000, 1000)
    assert trace(Net(), huge)[0] == replace(STEM, N=10**6, input=(1000, 1000))


@pytest.mark.parametrize("device", ["cpu", "meta"])
@pytest.mark.parametrize("converted", ["model", "input"])
def test_channels_last_comes_from_either_operand_and_is_passed_on(device, converted):
    parts = {"model": Net().to(device, torch.half), "input": IMAGES.to(device, torch.half)}
    parts[converted] = parts[converted].to(memory_format=torch.channels_last)
    expected = [replace(problem, dtype="fp16", layout="NHWC") for problem in (STEM, BLOCK)]
    assert trace(*parts.values()) == expected


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("wrap", "context"),
    [
        (lambda model: model, torch.inference_mode),
        (lambda model: lambda x: model(x), contextlib.nullcontext),
        (lambda model: torch.jit.trace(model, IMAGES), contextlib.nullcontext),
        (torch.jit.script, contextlib.nullcontext),
        (lambda model: torch.compile(model, backend="eager"), contextlib.nullcontext),
    ],
    ids=["inference mode", "function", "traced", "scripted", "compiled"],
)
def test_a_model_gives_the_same_however_it_is_called(wrap, context):
    with context():
        model = nn.Sequential(Net().stem, nn.ReLU(), Net().blocks)
        assert trace(wrap(model), IMAGES.clone()) == [STEM, BLOCK]


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize(
    ("layer", "shape"),
    [
        (nn.Conv1d(4, 6, 3, dilation=2, groups=2), (2, 4, 11)),
        (nn.Conv2d(4, 6, (2, 4), padding="same"), (2, 4, 5, 6)),
        (nn.Conv3d(2, 3, (1, 2, 3), stride=(1, 2, 1), padding=(0, 1, 2)), (1, 2, 3, 5, 4)),
        (nn.ConvTranspose1d(4, 6, 4, stride=2, padding=1), (2, 4, 5)),
        (nn.ConvTranspose2d(4, 6, 3, (2, 3), (1, 0), (1, 2), groups=2), (2, 4, 5, 3)),
        (nn.ConvTranspose3d(2, 3, 2, stride=2, dilation=2), (1, 2, 2, 3, 4)),
    ],
    ids=str,
)
def test_the_problem_is_the_layers_maths_on_the_layers_own_tensors(layer, shape):
    given = torch.randn(shape)
    (p,) = trace(layer, given)
    with torch.inference_mode():
        assert trace(layer, given) == [p]
    result = layer(given) - layer.bias.view(-1, *[1] * p.rank)
    assert p.direction == ("bwd_data" if layer.transposed else "fwd")
    x, y = (result, given) if layer.transposed else (given, result)
    grouped_views(p, x, layer.weight, y)

    def forward(x):
        pads = [pad for pair in zip(p.left_pad, p.right_pad, strict=True) for pad in pair[::-1]]
        x = functional.pad(x, pads[::-1])
        return torch.convolution(x, layer.weight, None, p.stride, [0], p.dilation, False, [0], p.G)

    output, gradient = torch.autograd.functional.vjp(forward, x, y)
    torch.testing.assert_close(gradient if layer.transposed else output, result)


def test_a_functional_convolution_with_no_batch_is_named_for_its_function():
    def blur(x):
        return functional.conv2d(x, torch.ones(3, 1, 3, 3), groups=3)

    (problem,) = trace(blur, IMAGES[0])
    assert problem == Problem(**FORM | {"N": 1}, G=3, K=1, C=1, filter=3, input=(9, 7))
    assert problem.name == "blur"


@pytest.mark.parametrize(
    ("model", "images", "message"),
    [
        (Net().double(), IMAGES.double(), "stem: ckprof has no convolution in torch.float64"),
        (
            nn.Conv2d(3, 1, 1, bias=False).half(),
            IMAGES,
            "Conv2d: its input is torch.float32, but its weight is",
        ),
        (lambda x: x if x.sum() > 0 else -x, IMAGES.to("meta"), "needs the values in a tensor"),
        (nn.Sequential(nn.LazyConv2d(4, 3)), IMAGES, "0 is lazy; run it once"),
        ("resnet50", IMAGES, "takes a module or a function, not str"),
    ],
)
def test_what_cannot_be_traced_is_refused_with_its_layer_and_cause(model, images, message):
    with pytest.raises(InputError, match=message):
        trace(model, images)


@pytest.mark.gpu
@pytest.mark.parametrize(("allowed", "dtype"), [(True, "tf32"), (False, "fp32")])
def test_float32_on_a_gpu_is_the_type_that_torch_would_compute_in(allowed, dtype):
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=allowed):
        assert trace(Net().cuda(), IMAGES.cuda())[0] == replace(STEM, dtype=dtype)
