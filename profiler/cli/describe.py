"""The commands that describe instead of profiling: `instances` and `device`."""

import sys
from collections.abc import Sequence

import click

from ckprof.instances.library.plugins import FunctionInstance
from ckprof.instances.library.registry import CPU_POOL, GPU_POOLS
from ckprof.ops import InputError, Signature
from ckprof.profiler.cli.terminal import print_lines, print_table
from ckprof.profiler.core.notes import note, warn
from ckprof.profiler.core.settings import Selection, Settings
from ckprof.profiler.selection.catalogue import Catalogue
from ckprof.profiler.sweep.devices import opened
from ckprof.profiler.workers.requests import CheckTimer, MeasureCeilings

_VERDICTS = {True: "ok", False: "FAILED", None: "skipped"}


def list_instances(selection: Selection, signatures: Sequence[Signature]) -> None:
    catalogue = Catalogue(selection, selection.pools)
    for warning in catalogue.check_patterns():
        warn(warning)
    listed = {
        item.instance.name: item
        for signature in signatures
        for item in catalogue.listed(signature)
        if not isinstance(item.instance, FunctionInstance)
        or item.instance.direction == signature.direction
    }
    if not listed:
        note("note: no registered instance matches")
    elif sys.stdout.isatty():
        rows = (([name, item.instance.family, item.pool], "") for name, item in listed.items())
        print_table(["instance", "family", "pool"], rows, left=3)
    else:
        print_lines(listed)


def describe_device(device: str) -> int:
    if device == "interpreter":
        raise InputError("the interpreter times nothing, so it has no ceilings and no timer")
    with opened(Settings(Selection((*GPU_POOLS, CPU_POOL)), device), describes=True) as session:
        target = session.environment.target
        click.echo(f"device: {target.name}")
        if target.is_gpu:
            click.echo(
                f"architecture: {target.arch}, {target.multiprocessors} multiprocessors,"
                f" {target.shared_bytes:,} bytes of shared memory a block"
            )
        click.echo(f"versions: {session.environment.versions}")
        for dtype in ("bf16", "fp16", "tf32", "fp32") if target.is_gpu else ("fp32",):
            ceilings = session.worker.ask(MeasureCeilings(dtype, fresh=True))
            click.echo(f"matrix ceiling, {dtype}: {ceilings.tflops:.4g} TFLOP/s")
        click.echo(f"copy ceiling: {ceilings.gb_s:,.0f} GB/s")
        checks = session.worker.ask(CheckTimer())
    rows = [
        ([check.name, _VERDICTS[check.passed], check.detail], "red" * (check.passed is False))
        for check in checks
    ]
    print_table(["timer check", "result", "measured"], rows, left=3)
    return int(any(check.passed is False for check in checks))
