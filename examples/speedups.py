"""Time whole models on ckprof beside torch, in bf16 and channels-last, and print a table.

Inference is torch.compile with the ckprof backend, against plain torch.compile. Training is a step
of SGD under autocast with `accelerate`, against eager torch. The first run profiles each model.

A MODEL is one of timm's names, or MODULE:FUNCTION for a function that makes an image model. The
exit status is 1 if a model's output is more than twice as far from fp32 as torch's.
"""

import copy
import pkgutil
import statistics
import sys
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import click
import torch
from torch import Tensor, nn

from ckprof.ops import InputError
from ckprof.profiler import accelerate

_MODELS = ("resnet50", "efficientnet_b0", "convnext_tiny")
_WARM_UPS, _TURNS = 3, 5


class Race(NamedTuple):
    torch_ms: float
    ckprof_ms: float
    accurate: bool

    def __str__(self) -> str:
        times = f"{self.torch_ms:.2f} | {self.ckprof_ms:.2f} | {self.torch_ms / self.ckprof_ms:.2f}"
        return times + " INACCURATE" * (not self.accurate)


def made(name: str) -> nn.Module:
    torch.manual_seed(0)
    if ":" in name:
        return pkgutil.resolve_name(name)()
    try:
        import timm
    except ImportError:
        raise click.UsageError(f"{name} needs timm: pip install timm") from None
    return timm.create_model(name)


def times_ms(steps: list[Callable[[], object]], repeats: int) -> list[float]:
    """By the wall clock, so the host's cost counts. In turns, so that any drift falls on all."""

    def timed(step: Callable[[], object], count: int) -> float:
        started = time.perf_counter()
        for _ in range(count):
            step()
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        return 1e3 * (time.perf_counter() - started) / count

    for step in steps:
        timed(step, _WARM_UPS)
    turns = [[timed(step, repeats) for step in steps] for _ in range(_TURNS)]
    return [statistics.median(own) for own in zip(*turns, strict=True)]


@torch.no_grad()
def in_fp32(model: nn.Module, images: Tensor) -> Tensor:
    torch.manual_seed(0)
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        return copy.deepcopy(model).float()(images.float())


def is_accurate(theirs: Tensor, ours: Tensor, exact: Tensor) -> bool:
    return bool((ours - exact).norm() <= 2 * (theirs - exact).norm())


@torch.no_grad()
def inference(model: nn.Module, images: Tensor, repeats: int, options: dict[str, Any]) -> Race:
    model, images = model.eval().bfloat16(), images.bfloat16()
    torch.compiler.reset()
    theirs = torch.compile(model, dynamic=False)
    ours = torch.compile(model, dynamic=False, backend="ckprof", options=options)
    accurate = is_accurate(theirs(images), ours(images), in_fp32(model, images))
    return Race(*times_ms([lambda: theirs(images), lambda: ours(images)], repeats), accurate)


def training(model: nn.Module, images: Tensor, repeats: int, options: dict[str, Any]) -> Race:
    autocast = torch.autocast(images.device.type, torch.bfloat16)
    with autocast:
        fast = accelerate(model.train(), images, **options)
    optimiser = torch.optim.SGD(model.parameters(), lr=1e-4, momentum=0.9)

    def output(module: nn.Module) -> Tensor:
        torch.manual_seed(0)
        with autocast, torch.no_grad():
            return module(images)

    def step(module: nn.Module) -> None:
        with autocast:
            loss = module(images).float().square().mean()
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()

    accurate = is_accurate(output(model), output(fast), in_fp32(model, images))
    return Race(*times_ms([lambda: step(model), lambda: step(fast)], repeats), accurate)


_MODES = {"inference": inference, "training": training}


@click.command(help=__doc__, context_settings={"show_default": True})
@click.argument("models", nargs=-1, metavar="[MODEL]...")
@click.option("--only", type=click.Choice(list(_MODES)), help="Leave the other mode out.")
@click.option("--batch", type=click.IntRange(min=1), default=128)
@click.option("--size", type=click.IntRange(min=1), default=224, help="The images' side.")
@click.option("--repeats", type=click.IntRange(min=1), default=10, help="Steps in a timed turn.")
@click.option("--store", metavar="DIR", help="The folder of winners.")
@click.option("--force", is_flag=True, help="Use the best instance even where torch is faster.")
def main(
    models: tuple[str, ...], only: str | None, batch: int, size: int, repeats: int, **options: Any
) -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    form: dict[str, Any] = {"device": device, "memory_format": torch.channels_last}
    torch.backends.cudnn.benchmark = True
    images = torch.randn(batch, 3, size, size).to(**form)
    modes, accurate = [only] if only else list(_MODES), True
    click.echo(
        "| model |" + "".join(f" {mode}: torch, ms | ckprof, ms | speed-up |" for mode in modes)
    )
    click.echo("|---" * (1 + 3 * len(modes)) + "|")
    for name in models or _MODELS:
        try:
            races = [
                _MODES[mode](made(name).to(**form), images, repeats, options) for mode in modes
            ]
        except InputError as error:
            raise click.UsageError(str(error)) from None
        click.echo(f"| {name} | {' | '.join(map(str, races))} |")
        accurate &= all(race.accurate for race in races)
    sys.exit(not accurate)


if __name__ == "__main__":
    main()
