"""Time whole models on ckprof beside torch, with cudnn.benchmark on, and print a table.

Inference is torch.compile with the ckprof backend, against plain torch.compile. Training is a step
of SGD under autocast with `accelerate`, against eager torch. Eager is inference with `accelerate`.
The first run profiles each model. Set-up times and errors go to stderr.

A MODEL is one of timm's names, `decoder`, `speech`, or MODULE:FUNCTION for a function that makes an
image model. The exit status is 1 if an output or the gradients are more than twice as far from fp64
as torch's.
"""

import copy
import pkgutil
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, NamedTuple

import click
import torch
from torch import Tensor, nn

from ckprof.ops import InputError
from ckprof.profiler import accelerate

_MODELS = ("resnet50", "efficientnet_b0", "convnext_tiny")
_WARM_UPS, _TURNS = 3, 15


def decoder() -> nn.Module:
    """An image autoencoder's, with Stable Diffusion's widths. It enlarges a latent eight times."""
    layers: list[nn.Module] = [nn.Conv2d(4, 512, 3, padding=1)]
    for level, (wide, narrow) in enumerate(pairwise((512, 512, 512, 256, 128))):
        for width in (wide, narrow, narrow, narrow):
            layers += [nn.GroupNorm(32, width), nn.SiLU(), nn.Conv2d(width, narrow, 3, padding=1)]
        if level < 3:
            layers += [nn.Upsample(scale_factor=2), nn.Conv2d(narrow, narrow, 3, padding=1)]
    return nn.Sequential(*layers, nn.GroupNorm(32, 128), nn.SiLU(), nn.Conv2d(128, 3, 3, padding=1))


def speech() -> nn.Module:
    """wav2vec 2.0's feature encoder."""
    layers = [nn.Conv1d(1, 512, 10, 5, bias=False), nn.GroupNorm(512, 512), nn.GELU()]
    for taps in (3, 3, 3, 3, 2, 2):
        layers += [nn.Conv1d(512, 512, taps, 2, bias=False), nn.GELU()]
    return nn.Sequential(*layers)


def made(name: str, batch: int | None, size: int | None) -> tuple[nn.Module, Tensor]:
    torch.manual_seed(0)
    if name == "speech":
        return speech(), torch.randn(batch or 16, 1, size or 160_000)
    if name == "decoder":
        return decoder(), torch.randn(batch or 4, 4, size or 64, size or 64)
    images = torch.randn(batch or 128, 3, size or 224, size or 224)
    if ":" in name:
        return pkgutil.resolve_name(name)(), images
    try:
        import timm
    except ImportError:
        raise click.UsageError(f"{name} needs timm: pip install timm") from None
    if not timm.is_model(name):
        raise click.UsageError(f"{name} is not one of timm's models")
    return timm.create_model(name), images


@torch.no_grad()
def enliven(model: nn.Module, x: Tensor) -> None:
    """A new model scales its residual branches by 0, and its statistics may let the signal vanish.

    Either would hide a wrong convolution.
    """
    for name, parameter in model.named_parameters():
        if not name.endswith("bias") and parameter.abs().max() < 1e-4:
            parameter.fill_(0.2)
    torch.optim.swa_utils.update_bn([x], model)


class Race(NamedTuple):
    """`errors` are ckprof's distances from fp64 over torch's."""

    torch_ms: float
    ckprof_ms: float
    errors: dict[str, float]

    @property
    def accurate(self) -> bool:
        return all(error <= 2 for error in self.errors.values())

    def __str__(self) -> str:
        times = f"{self.torch_ms:.2f} | {self.ckprof_ms:.2f} | {self.torch_ms / self.ckprof_ms:.2f}"
        return times + " INACCURATE" * (not self.accurate)


def clock_s() -> float:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter()


@dataclass
class Track:
    """One model in one mode. `options` are ckprof's."""

    title: str
    model: nn.Module
    x: Tensor
    untuned: bool
    repeats: int
    curve: int
    options: dict[str, Any]

    def inference(self) -> Race:
        def compiled() -> Any:
            return torch.compile(self.model, dynamic=False, backend="ckprof", options=self.options)

        torch.compiler.reset()
        return self._infer(torch.compile(self.model, dynamic=False), compiled)

    def eager(self) -> Race:
        return self._infer(self.model, lambda: accelerate(self.model, self.x, **self.options))

    def training(self) -> Race:
        expected = self._results(self.model.train(), self.x)
        with self._setting_up(), self._autocast():
            fast = accelerate(self.model, self.x, **self.options)
        errors = self._errors(expected, self._results(fast, self.x))
        if self.curve:
            for whose, module in (("torch", self.model), ("ckprof", fast)):
                self._note(f"{whose}'s loss: {self._losses(copy.deepcopy(module))}")
        return Race(*self._times_ms(self._step(self.model), self._step(fast)), errors)

    @torch.no_grad()
    def _infer(self, theirs: Any, make_ours: Callable[[], nn.Module]) -> Race:
        self.model.eval()
        if not self.untuned:
            self.model, self.x = self.model.bfloat16(), self.x.bfloat16()
        expected = {"output": theirs(self.x)}
        with self._setting_up():
            ours = make_ours()
            found = {"output": ours(self.x)}
        errors = self._errors(expected, found)
        return Race(*self._times_ms(lambda: theirs(self.x), lambda: ours(self.x)), errors)

    def _autocast(self) -> torch.autocast:
        return torch.autocast(self.x.device.type, torch.bfloat16, enabled=not self.untuned)

    def _loss(self, module: nn.Module, x: Tensor) -> tuple[Tensor, Tensor]:
        """The output, and its distance from a fixed target."""
        with self._autocast():
            y = module(x)
        target = torch.arange(y.numel(), device=y.device).view(y.shape).sin()
        return y, (y - target).square().mean()

    def _results(self, module: nn.Module, x: Tensor) -> dict[str, Tensor]:
        torch.manual_seed(0)
        if not module.training:
            return {"output": module(x)}
        y, loss = self._loss(module, x)
        gradients = torch.autograd.grad(loss, [*module.parameters()], materialize_grads=True)
        return {"output": y.detach(), "gradients": torch.cat([g.flatten() for g in gradients])}

    def _errors(self, theirs: dict[str, Tensor], ours: dict[str, Tensor]) -> dict[str, float]:
        # Searching cuDNN's fp64 kernels, or running them channels-last, would take long.
        form: dict[str, Any] = {"dtype": torch.float64, "memory_format": torch.contiguous_format}
        with torch.backends.cudnn.flags(enabled=True, benchmark=False):
            exact = self._results(copy.deepcopy(self.model).to(**form), self.x.to(**form))
        errors = {}
        for name, truth in exact.items():
            torchs, own = ((each[name] - truth).norm() / truth.norm() for each in (theirs, ours))
            self._note(f"error of the {name}: torch {torchs:.2e}, ckprof {own:.2e}")
            errors[name] = float(own / torchs) if own else 0.0
        return errors

    def _step(self, module: nn.Module) -> Callable[[], Tensor]:
        optimiser = torch.optim.SGD(module.parameters(), lr=1e-2, momentum=0.9)

        def step() -> Tensor:
            loss = self._loss(module, self.x)[1]
            optimiser.zero_grad()
            loss.backward()
            optimiser.step()
            return loss.detach()

        return step

    def _losses(self, module: nn.Module) -> str:
        """At most six, evenly spaced."""
        torch.manual_seed(0)
        step = self._step(module)
        losses = [step() for _ in range(self.curve)]
        shown = sorted({(self.curve - 1) * fifth // 5 for fifth in range(6)})
        return ", ".join(f"{losses[index]:.5f} at step {index + 1}" for index in shown)

    def _times_ms(self, *steps: Callable[[], object]) -> tuple[float, float]:
        """By the wall clock, so the host's cost counts. The turn with the median ratio is given.

        A shared host's speed may jump by a third, so times from different turns do not compare.
        """

        def timed(step: Callable[[], object], count: int) -> float:
            started = clock_s()
            for _ in range(count):
                step()
            return 1e3 * (clock_s() - started) / count

        for step in steps:
            timed(step, _WARM_UPS)
        turns = [[timed(step, self.repeats) for step in steps] for _ in range(_TURNS)]
        theirs, ours = sorted(turns, key=lambda turn: turn[0] / turn[1])[_TURNS // 2]
        return theirs, ours

    @contextmanager
    def _setting_up(self) -> Iterator[None]:
        started = clock_s()
        yield
        self._note(f"ckprof's set-up took {clock_s() - started:.1f} s")

    def _note(self, text: str) -> None:
        click.echo(f"{self.title}: {text}", err=True)


@click.command(help=__doc__, context_settings={"show_default": True})
@click.argument("models", nargs=-1, metavar="[MODEL]...")
@click.option("--only", type=click.Choice(["inference", "training", "eager"]), help="One mode.")
@click.option("--untuned", is_flag=True, help="NCHW and tf32, not channels-last and bf16.")
@click.option("--batch", type=click.IntRange(min=1), show_default="128; decoder 4, speech 16")
@click.option("--size", type=click.IntRange(min=1), show_default="224; decoder 64, speech 160000")
@click.option("--repeats", type=click.IntRange(min=1), default=10, help="Steps in a timed turn.")
@click.option("--curve", type=click.IntRange(min=0), default=0, help="Steps of a loss curve.")
@click.option("--store", metavar="DIR", help="The folder of winners.")
@click.option("--force", is_flag=True, help="Use the best instance even where torch is faster.")
def main(
    models: tuple[str, ...],
    only: str | None,
    untuned: bool,
    batch: int | None,
    size: int | None,
    repeats: int,
    curve: int,
    **options: Any,
) -> None:
    modes, accurate = [only] if only else ["inference", "training"], True
    if curve and "training" not in modes:
        raise click.UsageError("--curve is for training")
    device = "cuda" if torch.cuda.is_available() else "cpu"
    torch.backends.cudnn.benchmark = True
    click.echo(
        "| model |" + "".join(f" {mode}: torch, ms | ckprof, ms | speed-up |" for mode in modes)
    )
    click.echo("|---" * (1 + 3 * len(modes)) + "|")
    for name in models or _MODELS:
        model, x = made(name, batch, size)
        enliven(model, x[:8])
        last = x.dim() == 4 and not untuned
        order = torch.channels_last if last else torch.contiguous_format
        form: dict[str, Any] = {"device": device, "memory_format": order}
        races = []
        for mode in modes:
            own = copy.deepcopy(model).to(**form)
            track = Track(f"{name}, {mode}", own, x.to(**form), untuned, repeats, curve, options)
            try:
                races.append(getattr(track, mode)())
            except InputError as error:
                raise click.UsageError(str(error)) from None
        click.echo(f"| {name} | {' | '.join(map(str, races))} |")
        accurate &= all(race.accurate for race in races)
    sys.exit(not accurate)


if __name__ == "__main__":
    main()
