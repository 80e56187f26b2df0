"""The options that several commands share, and the values that they are gathered into."""

import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import click

from ckprof.instances.library.config import read_config
from ckprof.instances.library.registry import GPU_POOLS, TESTS_POOL
from ckprof.ops import Fused, InputError
from ckprof.ops.dtypes import dtype_named
from ckprof.ops.errors import choose
from ckprof.ops.layouts import layout_named
from ckprof.ops.signature import DIRECTIONS, direction_named
from ckprof.profiler.settings import CHECKS, Selection, Settings
from ckprof.profiler.shapes.sources import Overrides

Command = TypeVar("Command", bound=Callable[..., Any])
Decorator = Callable[[Any], Any]


def stacked(*decorators: Decorator) -> Callable[[Command], Command]:
    def apply(command: Command) -> Command:
        for decorator in reversed(decorators):
            command = decorator(command)
        return command

    return apply


def _named(
    name: Callable[[str], Any], many: bool = False
) -> Callable[[click.Context, click.Parameter, str | None], Any]:
    def convert(context: click.Context, parameter: click.Parameter, text: str | None) -> Any:
        if text is None:
            return () if many else None
        return tuple(dict.fromkeys(map(name, text.split(",")))) if many else name(text)

    return convert


def _directions(context: click.Context, parameter: click.Parameter, text: str | None) -> Any:
    if text and text.lower() == "all":
        return DIRECTIONS
    return _named(direction_named, many=True)(context, parameter, text)


def _device(text: str) -> str:
    if not re.fullmatch(r"auto|cpu|interpreter|cuda(:(0|[1-9][0-9]{0,3}))?", text.lower()):
        raise InputError(
            f"unknown device {text!r}; choose from auto, cuda, cuda:N, cpu, interpreter"
        )
    return text.lower()


def _gpus(text: str) -> tuple[int, ...]:
    """The empty tuple is all of them."""
    if text.strip().lower() == "all":
        return ()
    words = [word.strip().lower().removeprefix("cuda:") for word in text.split(",")]
    if not all(re.fullmatch(r"[0-9]{1,4}", word) for word in words):
        raise InputError(f"--devices takes GPU numbers, such as 0,1, or all; not {text!r}")
    numbers = tuple(map(int, words))
    if len(set(numbers)) < len(numbers):
        raise InputError(f"--devices {text} names a GPU twice, and two workers cannot share one")
    return numbers


def _split_k(text: str) -> int | str:
    word = text.strip().lower()
    if word in ("auto", "all"):
        return word
    if not re.fullmatch(r"0*[1-9][0-9]{0,5}", word):
        raise InputError(f"--split-k takes a factor from 1 to 999999, auto or all; not {text!r}")
    return int(word)


def _checks(context: click.Context, parameter: click.Parameter, texts: tuple[str, ...]) -> Any:
    named = {choose("check", word, CHECKS) for text in texts for word in text.split(",")}
    return tuple(check for check in CHECKS if check in named)


def _timeout(context: click.Context, parameter: click.Parameter, value: float | None) -> Any:
    if value is not None and not value > 0:
        raise InputError(f"--timeout must be a positive number of seconds, not {value:g}")
    return value


def choice(*names: str) -> click.Choice[str]:
    return click.Choice(names, case_sensitive=False)


_FILE = click.Path(exists=True, dir_okay=False, resolve_path=True, path_type=Path)

# fmt: off
shape_option = click.option(
    "--shape", "lines", multiple=True, metavar="TEXT",
    help='One shape, such as "N=8 C=256 K=819 input=100x100 filter=3x3 pad=1". Repeats.')
direction_option = click.option(
    "--direction", "directions", callback=_directions, metavar="D[,D]|all",
    help="fwd, bwd_data or bwd_weight.")
dtype_option = click.option(
    "--dtype", "dtypes", callback=_named(dtype_named, many=True), metavar="TYPE[,TYPE]",
    help="fp32, tf32, fp16, bf16, ... A shape that names none is bf16.")
layout_option = click.option(
    "--layout", callback=_named(layout_named), metavar="LAYOUT",
    help="NHWGC (or NHWC), GNHWC, NGCHW_GKYXC or NGCHW_GKCYX (or NCHW). A shape that names none"
         " is NHWGC.")
device_option = click.option(
    "--device", default="auto", callback=_named(_device), metavar="DEVICE",
    help="auto (the GPU, else the CPU), cuda[:N], cpu, or interpreter, which only verifies.")
override_options = stacked(
    dtype_option,
    layout_option,
    click.option("--batch", type=click.IntRange(min=1), metavar="N", help="Override every N."),
    click.option("--fuse", "fused", callback=_named(Fused.parse), metavar="NAME[:KEY=VALUE,...]",
                 help="Fuse this into every problem: bias_clamp, leaky_relu:alpha=0.1, ..."),
)
pool_options = stacked(
    click.option(
        "--pool", type=choice(*GPU_POOLS, "all", TESTS_POOL), help="The instances to draw on."
    ),
    click.option("--family", "families", multiple=True, metavar="NAME",
                 help="Only this kernel family. Repeats."),
    click.option("--exclude", "excludes", multiple=True, metavar="GLOB",
                 help="Leave these instances out. Repeats."),
    click.option("--plugin", "plugins", multiple=True, type=_FILE, metavar="FILE.py",
                 help="Add the kernels that this file registers. Repeats."),
    click.option("--config", "configs", multiple=True, type=_FILE, metavar="FILE",
                 help="Add the instances of these config lines. Repeats."),
)
profiling_options = stacked(
    shape_option,
    override_options,
    pool_options,
    click.option("--instance", "instances", multiple=True, metavar="GLOB|INDEX",
                 help="Only these, by name or by ckProfiler's index; timed in full. Repeats."),
    click.option("--list-instances", is_flag=True,
                 help="List the instances that support the problem, and run nothing."),
    click.option("--deterministic", is_flag=True, help="Only deterministic instances compete."),
    click.option("--max-workspace", type=click.IntRange(min=0), metavar="BYTES",
                 help="Only instances that need no more than this compete."),
    click.option("--split-k", callback=_named(_split_k), metavar="N|auto|all",
                 help="The parts of a gradient's sums: by occupancy (auto, the default), or all"
                      " of auto and 1, 2, 4, ... 128."),
    click.option("--search", type=choice("quick", "full"),
                 help="quick (default) gives clear losers three samples; full times all in full."),
    device_option,
    click.option("--devices", callback=_named(_gpus), metavar="0,1|all",
                 help="Spread the problems over these local GPUs."),
    click.option("--ray", metavar="ADDRESS",
                 help="Spread the problems over a Ray cluster: HOST:PORT, auto, or local."),
    click.option("--no-verify", is_flag=True, help="Do not check the results."),
    click.option("--waive", "waived", multiple=True, callback=_checks, metavar="CHECK[,CHECK]",
                 help=f"Skip these checks, and say so in each row: {', '.join(CHECKS)}."),
    click.option("--no-vendor", is_flag=True, help="Do not time cuDNN, MIOpen or oneDNN."),
    click.option("--cache", type=choice("cold", "hot"), default="cold",
                 help="cold (default) flushes the cache before every sample."),
    click.option("--data", type=choice("random", "integers", "zeros"),
                 help="What is timed. random (default) is the only one that does not flatter."),
    click.option("--seed", type=click.IntRange(0, 2**63 - 1), default=0, metavar="N",
                 help="Seed of all the data (default 0)."),
    click.option("--timeout", type=float, callback=_timeout, metavar="SECONDS",
                 help="For one instance on one problem (default 60, more for huge problems)."),
    click.option("--label", default="", help="Stored in each row: a commit, for instance."),
    click.option("--csv", metavar="FILE", help="Write a row for each instance; - is stdout."),
    click.option("--best-csv", metavar="FILE", help="Write each problem's best row; - is stdout."),
    click.option("--junit", metavar="FILE", help="Write each row as a JUnit test case."),
    click.option("--resume", is_flag=True, help="Complete the CSV files of an interrupted run."),
    click.option("--overwrite", is_flag=True, help="Replace the files if they exist."),
)
# fmt: on


def pools_named(pool: str) -> tuple[str, ...]:
    return GPU_POOLS if pool == "all" else (pool,)


@dataclass(frozen=True)
class Options:
    """`profiling_options`, as click parsed them."""

    lines: tuple[str, ...]
    dtypes: tuple[str, ...]
    layout: str | None
    batch: int | None
    fused: Fused | None
    pool: str | None
    families: tuple[str, ...]
    excludes: tuple[str, ...]
    plugins: tuple[Path, ...]
    configs: tuple[Path, ...]
    instances: tuple[str, ...]
    list_instances: bool
    deterministic: bool
    max_workspace: int | None
    split_k: int | str | None
    search: str | None
    device: str
    devices: tuple[int, ...] | None
    ray: str | None
    no_verify: bool
    waived: tuple[str, ...]
    no_vendor: bool
    cache: str
    data: str | None
    seed: int
    timeout: float | None
    label: str
    csv: str | None
    best_csv: str | None
    junit: str | None
    resume: bool
    overwrite: bool

    def __post_init__(self) -> None:
        if self.device == "interpreter" and self.no_verify:
            raise InputError("--device interpreter only verifies, so --no-verify leaves it no work")
        if self.waived and self.no_verify:
            raise InputError("--no-verify skips every check, so --waive has none to skip")
        if {"exact", "real"} <= set(self.waived):
            raise InputError(
                "one of exact and real must stay, or ok means nothing; use --no-verify"
            )
        if self.list_instances and self.outputs:
            raise InputError(
                "--list-instances runs nothing, so there are no rows for a CSV file or a JUnit file"
            )
        if self.instances and self.search == "quick":
            raise InputError("--instance always times in full, which --search quick contradicts")
        self._check_resume()
        self._check_spread()
        for path in self.configs:
            read_config(path)

    def _check_resume(self) -> None:
        if self.resume and self.overwrite:
            raise InputError("--resume keeps a file and --overwrite replaces it; give one of them")
        files = {self.csv, self.best_csv} - {None}
        if self.resume and (not files or "-" in files):
            raise InputError("--resume completes the files of --csv and --best-csv; name a file")

    def _check_spread(self) -> None:
        if self.devices is not None and self.ray is not None:
            raise InputError("--devices uses this machine and --ray a cluster; give one of them")
        if self.devices is not None and self.device not in ("auto", "cuda"):
            raise InputError(f"--devices chooses GPUs, which --device {self.device} contradicts")
        if self.ray is not None and ":" in self.device:
            raise InputError(f"Ray assigns the GPUs, which --device {self.device} contradicts")
        if self.spread and self.list_instances:
            raise InputError(f"--list-instances runs nothing, so {self.spread} has no work")

    def check_split(self, directions: Iterable[str]) -> None:
        if self.split_k is not None and set(directions) == {"fwd"}:
            raise InputError("--split-k is for gradients, and every problem here is forward")

    @property
    def spread(self) -> str | None:
        """The option that asks for several devices, if one does."""
        if self.ray is not None:
            return "--ray"
        return None if self.devices is None else "--devices"

    @property
    def outputs(self) -> dict[str, str]:
        """The paths to write, by option."""
        paths = {"--csv": self.csv, "--best-csv": self.best_csv, "--junit": self.junit}
        return {option: path for option, path in paths.items() if path is not None}

    @property
    def prints(self) -> bool:
        """When a file goes to stdout, nothing else does."""
        return "-" not in self.outputs.values()

    def overrides(self, only_direction: str | None, directions: tuple[str, ...] = ()) -> Overrides:
        usual = "fp16" if self.device == "interpreter" else "bf16"
        return Overrides(
            self.dtypes, self.layout, self.batch, directions, only_direction, usual, self.fused
        )

    def settings(self, default_pool: str) -> Settings:
        selection = Selection(
            pools_named(self.pool or default_pool),
            self.instances,
            self.families,
            self.excludes,
            tuple(dict.fromkeys(self.plugins)),
            self.configs,
            self.deterministic,
            self.max_workspace,
            split_k=self.split_k or "auto",
        )
        return Settings(
            selection,
            device=self.device,
            verify=not self.no_verify,
            vendor=not self.no_vendor,
            cache=self.cache,
            search="full" if self.instances else self.search or "quick",
            data=self.data or "random",
            seed=self.seed,
            timeout_s=self.timeout,
            label=self.label,
            waived=self.waived,
        )
