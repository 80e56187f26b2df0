"""A sweep's options. Each field is both a keyword of `profile` and an option of the command."""

from collections.abc import Iterable
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

from ckprof.instances.library.config import read_config
from ckprof.instances.library.registry import GPU_POOLS, TESTS_POOL
from ckprof.ops import Fused, InputError
from ckprof.profiler.core.settings import CHECKS, DEFAULT_BUDGET, Selection, Settings
from ckprof.profiler.shapes.sources import Overrides
from ckprof.profiler.sweep import values
from ckprof.profiler.sweep.values import OneOf, Reader, Whole

# The cost of choosing a round grows with the cube of the instances tried.
_LARGEST_BUDGET = 1000


@dataclass(frozen=True)
class Declaration:
    """One that `repeats` may be given several times on the command line."""

    read: Reader
    default: object
    metavar: str | None
    help: str
    repeats: bool = False

    def flag(self, name: str) -> str:
        """What is on by default has a flag that turns it off: `verify` is `--no-verify`."""
        return f"--{'no-' * (self.default is True)}{name.replace('_', '-')}"


def _option(
    read: Reader, metavar: str | None, help: str, default: object = None, repeats: bool = False
) -> Any:
    declaration = Declaration(read, default, metavar, help, repeats)
    return field(default=default, metadata={"declaration": declaration})


def _repeated(read: Reader, metavar: str, help: str) -> Any:
    return _option(values.repeated(read), metavar, f"{help} Repeats.", (), repeats=True)


def _switch(help: str, default: bool = False) -> Any:
    return _option(values.switch, None, help, default)


def pools_named(pool: str) -> tuple[str, ...]:
    return GPU_POOLS if pool == "all" else (pool,)


@dataclass(frozen=True, kw_only=True)
class Options:
    """Making one reads each value into the field's type, and refuses contradictions.

    None stands for an option that was not given, which ckProfiler's positional form may then set.
    """

    # fmt: off
    direction: tuple[str, ...] = _option(
        values.directions, "D[,D]|all", "fwd, bwd_data or bwd_weight.", ())
    dtype: tuple[str, ...] = _option(
        values.dtypes, "TYPE[,TYPE]",
        "fp32, tf32, fp16, bf16, ... A shape that names none is bf16.", ())
    layout: str | None = _option(
        values.layout, "LAYOUT",
        "NHWGC (or NHWC), GNHWC, NGCHW_GKYXC or NGCHW_GKCYX (or NCHW). A shape that names none"
        " is NHWGC.")
    batch: int | None = _option(Whole(1), "N", "Override every N.")
    fuse: Fused | None = _option(  # noqa: RUF009
        values.fused, "NAME[:KEY=VALUE,...]",
        "Fuse this into every problem: bias, bnorm+add+relu, elu:alpha=2, ...")

    pool: str | None = _option(
        OneOf((*GPU_POOLS, "all", TESTS_POOL)), None, "The instances to draw on.")
    family: tuple[str, ...] = _repeated(values.text, "NAME", "Only this kernel family.")
    exclude: tuple[str, ...] = _repeated(values.text, "GLOB", "Leave these instances out.")
    plugin: tuple[Path, ...] = _repeated(
        values.file, "FILE.py", "Add the kernels that this file registers.")
    config: tuple[Path, ...] = _repeated(
        values.file, "FILE", "Add the instances of these config lines.")
    instance: tuple[str, ...] = _repeated(
        values.text, "GLOB|INDEX", "Only these, by name or by ckProfiler's index; timed in full.")
    deterministic: bool = _switch("Only deterministic instances compete.")
    max_workspace: int | None = _option(
        Whole(0), "BYTES", "Only instances that need no more than this compete.")
    split_k: int | str | None = _option(
        values.split_k, "N|auto|all",
        "The parts of a gradient's sums: by occupancy (auto, the default), or all of auto and"
        " 1, 2, 4, ... 128.")
    search: str | None = _option(
        OneOf(("quick", "full", "tune")), None,
        "quick (default) gives clear losers three samples; full times all in full; tune goes on"
        " to unregistered instances near the fastest.")
    budget: int | None = _option(
        Whole(0, _LARGEST_BUDGET), "N",
        f"The unregistered instances that tune may try on each problem (default {DEFAULT_BUDGET}).")

    device: str = _option(
        values.device, "DEVICE",
        "auto (the GPU, else the CPU), cuda[:N], cpu, or interpreter, which only verifies.", "auto")
    devices: tuple[int, ...] | str = _option(
        values.gpus, "0,1|all", "Spread the problems over these local GPUs.", ())
    ray: str | None = _option(
        values.text, "ADDRESS",
        "Spread the problems over a Ray cluster: HOST:PORT, auto, or local.")

    verify: bool = _switch("Do not check the results.", True)
    waive: tuple[str, ...] = _option(
        values.checks, "CHECK[,CHECK]",
        f"Skip these checks, and say so in each row: {', '.join(CHECKS)}.", (), repeats=True)
    vendor: bool = _switch("Do not time cuDNN, MIOpen or oneDNN.", True)
    cache: str = _option(
        OneOf(("cold", "hot")), None,
        "cold (default) flushes the cache before every sample.", "cold")
    data: str | None = _option(
        OneOf(("random", "integers", "zeros")), None,
        "What is timed. random (default) is the only one that does not flatter.")
    seed: int = _option(Whole(0, 2**63 - 1), "N", "Seed of all the data (default 0).", 0)
    timeout: float | None = _option(
        values.seconds, "SECONDS",
        "For one instance on one problem (default 60, more for huge problems).")

    label: str = _option(values.text, "TEXT", "Stored in each row: a commit, for instance.", "")
    csv: str | None = _option(values.text, "FILE", "Write a row for each instance; - is stdout.")
    best_csv: str | None = _option(
        values.text, "FILE", "Write each problem's best row; - is stdout.")
    junit: str | None = _option(values.text, "FILE", "Write each row as a JUnit test case.")
    save_config: str | None = _option(
        values.text, "FILE", "Write the winners of --search tune as lines for --config.")
    resume: bool = _switch("Complete the CSV files of an interrupted run.")
    overwrite: bool = _switch("Replace the files if they exist.")
    # fmt: on

    def __post_init__(self) -> None:
        for name, declared in DECLARATIONS.items():
            given = getattr(self, name)
            absent = given is None and declared.read is not values.switch
            value = declared.default if absent else declared.read(declared.flag(name), given)
            object.__setattr__(self, name, value)
        self._check_measurement()
        self._check_tuning()
        self._check_resume()
        self._check_spread()

    def _check_measurement(self) -> None:
        if self.device == "interpreter" and not self.verify:
            raise InputError("--device interpreter only verifies, so --no-verify leaves it no work")
        if self.waive and not self.verify:
            raise InputError("--no-verify skips every check, so --waive has none to skip")
        if {"exact", "real"} <= set(self.waive):
            raise InputError(
                "one of exact and real must stay, or ok means nothing; use --no-verify"
            )
        if self.instance and self.search == "quick":
            raise InputError("--instance always times in full, which --search quick contradicts")

    def _check_tuning(self) -> None:
        for option, value in (("--budget", self.budget), ("--save-config", self.save_config)):
            if value is not None and self.search != "tune":
                raise InputError(f"{option} needs --search tune")
        if self.search == "tune" and self.device == "interpreter":
            raise InputError("--search tune goes by times, and --device interpreter takes none")

    def _check_resume(self) -> None:
        if self.resume and self.overwrite:
            raise InputError("--resume keeps a file and --overwrite replaces it; give one of them")
        files = {self.csv, self.best_csv} - {None}
        if self.resume and (not files or "-" in files):
            raise InputError("--resume completes the files of --csv and --best-csv; name a file")

    def _check_spread(self) -> None:
        if self.devices and self.ray is not None:
            raise InputError("--devices uses this machine and --ray a cluster; give one of them")
        if self.devices and self.device not in ("auto", "cuda"):
            raise InputError(f"--devices chooses GPUs, which --device {self.device} contradicts")
        if self.ray is not None and ":" in self.device:
            raise InputError(f"Ray assigns the GPUs, which --device {self.device} contradicts")

    def check_split(self, directions: Iterable[str]) -> None:
        if self.split_k is not None and set(directions) == {"fwd"}:
            raise InputError("--split-k is for gradients, and every problem here is forward")

    @property
    def spread(self) -> str | None:
        """The option that asks for several devices, if one does."""
        if self.ray is not None:
            return "--ray"
        return "--devices" if self.devices else None

    @property
    def outputs(self) -> dict[str, str]:
        """The paths to write, by option."""
        paths = {"--csv": self.csv, "--best-csv": self.best_csv, "--junit": self.junit}
        paths["--save-config"] = self.save_config
        return {option: path for option, path in paths.items() if path is not None}

    @property
    def prints(self) -> bool:
        """When a file goes to stdout, nothing else does."""
        return "-" not in self.outputs.values()

    def overrides(self) -> Overrides:
        usual = "fp16" if self.device == "interpreter" else "bf16"
        return Overrides(
            self.dtype,
            self.layout,
            self.batch,
            self.direction,
            default_dtype=usual,
            fused=self.fuse,
        )

    def selection(self, pools: tuple[str, ...]) -> Selection:
        return Selection(
            pools,
            self.instance,
            self.family,
            self.exclude,
            tuple(dict.fromkeys(self.plugin)),
            self.config,
            self.deterministic,
            self.max_workspace,
            split_k=self.split_k or "auto",
        )

    def settings(self, default_pool: str) -> Settings:
        """What the worker needs. A bad config file is refused here, before a worker starts."""
        for path in self.config:
            read_config(path)
        return Settings(
            self.selection(pools_named(self.pool or default_pool)),
            device=self.device,
            verify=self.verify,
            vendor=self.vendor,
            cache=self.cache,
            search=self.search or ("full" if self.instance else "quick"),
            budget=DEFAULT_BUDGET if self.budget is None else self.budget,
            data=self.data or "random",
            seed=self.seed,
            timeout_s=self.timeout,
            label=self.label,
            waived=self.waive,
        )


DECLARATIONS: dict[str, Declaration] = {
    spec.name: spec.metadata["declaration"] for spec in fields(Options)
}
