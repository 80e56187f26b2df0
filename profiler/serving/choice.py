"""From a stored entry to the kernel that runs, or the reason why torch does."""

import functools
import importlib
import warnings
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from ckprof.instances.core.target import target_of
from ckprof.ops import InputError
from ckprof.profiler.core.row import entry_name
from ckprof.profiler.core.settings import Selection
from ckprof.profiler.selection.fingerprint import fingerprint
from ckprof.profiler.serving.kernel import Kernel, kernel_of
from ckprof.profiler.store.entry import Conditions, Entry


class FallbackWarning(UserWarning):
    """Something failed, and torch's convolution runs instead."""


@dataclass(frozen=True)
class Choice:
    """With no `kernel`, the problem stays with torch. With no `entry`, nothing is known of it."""

    reason: str
    entry: Entry | None = None
    kernel: Kernel | None = None
    plugins: tuple[Path, ...] = ()

    def __deepcopy__(self, memo: object) -> "Choice":
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        if self.kernel:
            return _unpickled, (self.reason, self.entry, self.kernel.device, self.plugins)
        return Choice, (self.reason, self.entry)

    @property
    def chosen(self) -> bool:
        return self.kernel is not None

    @property
    def instance(self) -> str:
        entry = self.entry
        return entry_name(entry.instance, entry.split_k) if entry and self.kernel else "torch"


def conditions_on(device: torch.device, plugins: Sequence[Path] = ()) -> Conditions:
    """What a row that was measured here and now would record."""
    target = target_of(device)
    triton = "" if target.kind == "cpu" else importlib.import_module("triton").__version__
    code = fingerprint(Selection((), plugins=tuple(plugins)), ()) if plugins else _builtin_code()
    return Conditions(target.name, code, triton)


@functools.cache
def _builtin_code() -> str:
    return fingerprint(Selection(()), ())


def capturing(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


def wants_determinism() -> bool:
    return torch._C._get_deterministic_algorithms() or torch._C._get_cudnn_deterministic()


def choice_of(entry: Entry, device: torch.device, force: bool, plugins: tuple[Path, ...]) -> Choice:
    """Loads the kernel if it is to run."""
    if entry.why_torch and not (force and entry.instance):
        return Choice(entry.why_torch, entry)
    reason = f"forced, though {entry.why_torch}" if entry.why_torch else "faster than torch"
    return _loaded(reason, entry, device, plugins)


def _loaded(reason: str, entry: Entry, device: torch.device, plugins: tuple[Path, ...]) -> Choice:
    if capturing(device):
        return Choice("a kernel cannot be loaded during graph capture", entry)
    try:
        kernel = kernel_of(entry.problem, entry.instance, entry.split_k, device)
    except Exception as error:
        return Choice(failed(entry, "load", error), entry)
    return Choice(reason, entry, kernel, plugins)


def _unpickled(
    reason: str, entry: Entry, device: torch.device, plugins: tuple[Path, ...]
) -> Choice:
    """A pickle may come from another machine or release, where its winner was never verified."""
    present = device.type != "cuda" or device.index < torch.cuda.device_count()
    with suppress(InputError):
        if present and conditions_on(device, plugins) == entry.conditions:
            return _loaded(reason, entry, device, plugins)
    return Choice("its winner is of another device, kernel code or Triton release", entry)


def failed(entry: Entry, verb: str, error: Exception) -> str:
    """Warn, and return the reason."""
    cause = f"{type(error).__name__}: {error}".partition("\n")[0]
    reason = f"{entry.instance} failed to {verb}: {cause}"
    warnings.warn(f"{reason}; torch runs instead", FallbackWarning, stacklevel=2)
    return reason
