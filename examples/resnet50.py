"""Trace ResNet-50, profile its convolutions, and replay the winners beside torch's own.

On a GPU both are captured in a CUDA graph. The exit status is 1 if an output differs from torch's.
"""

import os
import statistics
import sys
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

import click
import torch
from torch import Tensor, nn

from ckprof.instances import Launch
from ckprof.ops import InputError
from ckprof.profiler import best_instance, profile, trace

# Without this, torch gives MIOpen a transposed copy of a channels-last tensor.
os.environ["PYTORCH_MIOPEN_SUGGEST_NHWC"] = "1"

_BLOCKS = (3, 4, 6, 3)
_REPLAYS = 20
# Two steps of bf16. Both sides round their sums once, after adding in different orders.
_TOLERANCE = 2**-6


def unit(channels: int, filters: int, size: int, stride: int = 1) -> nn.Module:
    conv = nn.Conv2d(channels, filters, size, stride, padding=size // 2, bias=False)
    nn.init.kaiming_normal_(conv.weight)
    return nn.Sequential(conv, nn.BatchNorm2d(filters))


class Bottleneck(nn.Module):
    def __init__(self, channels: int, width: int, stride: int) -> None:
        super().__init__()
        self.narrow = unit(channels, width, 1)
        self.middle = unit(width, width, 3, stride)
        self.widen = unit(width, 4 * width, 1)
        same = channels == 4 * width and stride == 1
        self.shortcut = nn.Identity() if same else unit(channels, 4 * width, 1, stride)

    def forward(self, x: Tensor) -> Tensor:
        return (self.widen(self.middle(self.narrow(x).relu()).relu()) + self.shortcut(x)).relu()


def resnet50(width: int = 64) -> nn.Module:
    layers = [unit(3, width, 7, 2), nn.ReLU(), nn.MaxPool2d(3, 2, 1)]
    channels = width
    for stage, blocks in enumerate(_BLOCKS):
        for block in range(blocks):
            layers.append(Bottleneck(channels, width << stage, 2 if stage and not block else 1))
            channels = 4 * width << stage
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(channels, 1000))


class Call(NamedTuple):
    """One convolution of a real pass, with torch's output."""

    conv: nn.Conv2d
    x: Tensor
    expected: Tensor

    def matches(self, y: Tensor) -> bool:
        expected = self.expected.float()
        typical = expected.square().mean().sqrt().item()
        return torch.allclose(y.float(), expected, rtol=_TOLERANCE, atol=_TOLERANCE * typical)


def calls_of(model: nn.Module, images: Tensor) -> list[Call]:
    calls = []
    hooks = [
        module.register_forward_hook(lambda conv, inputs, y: calls.append(Call(conv, *inputs, y)))
        for module in model.modules()
        if isinstance(module, nn.Conv2d)
    ]
    model(images)
    for hook in hooks:
        hook.remove()
    return calls


def replay_of(launches: Sequence[Launch], device: torch.device) -> Callable[[], None]:
    def run() -> None:
        for launch in launches:
            launch()

    # cuDNN chooses its kernels in the first call, which a graph cannot hold.
    run()
    if device.type != "cuda":
        return run
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        run()
    return graph.replay


def time_ms(replay: Callable[[], None], device: torch.device) -> float:
    if device.type != "cuda":
        started = time.perf_counter()
        replay()
        return 1e3 * (time.perf_counter() - started)
    start, stop = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    start.record()
    replay()
    stop.record()
    stop.synchronize()
    return start.elapsed_time(stop)


def compare(model: nn.Module, images: Tensor, **options: object) -> bool:
    device = images.device
    problems = trace(model, images)
    click.echo(f"{sum(p.count for p in problems)} convolutions, {len(problems)} distinct")
    table = profile(problems, device=device, **options)

    calls = calls_of(model, images)
    outputs = [torch.empty_like(call.expected) for call in calls]
    launches = []
    for (conv, x, _), y in zip(calls, outputs, strict=True):
        (problem,) = trace(conv, x)
        launches.append(best_instance(problem, table).prepare(problem, x, conv.weight, y))
    ours = replay_of(launches, device)
    theirs = replay_of([lambda call=call: call.conv(call.x) for call in calls], device)

    # Only what the replay itself writes may pass.
    for y in outputs:
        y.fill_(torch.nan)
    ours()
    matching = sum(map(Call.matches, calls, outputs))
    click.echo(f"{matching} of {len(calls)} outputs match torch's")

    # In turns, so that a drift of the clocks falls on both.
    turns = [(time_ms(ours, device), time_ms(theirs, device)) for _ in range(_REPLAYS)]
    ours_ms, theirs_ms = map(statistics.median, zip(*turns, strict=True))
    library = "torch" if device.type != "cuda" else "MIOpen" if torch.version.hip else "cuDNN"
    click.echo(
        f"{table.device[0]}: ckprof {ours_ms:.3f} ms, {library} {theirs_ms:.3f} ms,"
        f" speed-up {theirs_ms / ours_ms:.2f}"
    )
    return matching == len(calls)


@click.command(help=__doc__, context_settings={"show_default": True})
@click.option("--batch", type=click.IntRange(min=1), default=64)
@click.option("--size", type=click.IntRange(min=1), default=224, help="The images' side.")
@click.option("--width", type=click.IntRange(min=2), default=64, help="The stem's channels.")
@click.option("--cpu", is_flag=True, help="Use the CPU even if there is a GPU.")
@click.option("--family", multiple=True, help="Only this kernel family. Repeats.")
@click.option("--cache", type=click.Choice(["cold", "hot"]), default="cold", help="For profiling.")
@click.option("--csv", metavar="FILE", help="Keep the results here, and reuse those that it has.")
def main(batch: int, size: int, width: int, cpu: bool, **options: object) -> None:
    device = "cuda" if torch.cuda.is_available() and not cpu else "cpu"
    form = {"device": device, "dtype": torch.bfloat16, "memory_format": torch.channels_last}
    torch.manual_seed(0)
    torch.set_grad_enabled(False)
    torch.backends.cudnn.benchmark = True
    model = resnet50(width).eval().to(**form)
    images = torch.randn(batch, 3, size, size).to(**form)
    try:
        sys.exit(not compare(model, images, resume=bool(options["csv"]), **options))
    except InputError as error:
        raise click.UsageError(str(error)) from None


if __name__ == "__main__":
    main()
