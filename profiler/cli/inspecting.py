"""The `inspect` command: its options, and what they choose."""

import contextlib
from dataclasses import replace
from pathlib import Path
from typing import Any

import click

from ckprof.instances import by_name
from ckprof.instances.core.target import TARGETS
from ckprof.ops import Fused, InputError, Problem
from ckprof.profiler.cli import findings, options
from ckprof.profiler.core.notes import note
from ckprof.profiler.core.row import PASSING
from ckprof.profiler.inspection import dump
from ckprof.profiler.inspection.absent import inspect_for
from ckprof.profiler.inspection.nsight import find_ncu
from ckprof.profiler.inspection.present import inspect_here
from ckprof.profiler.shapes.sources import gather
from ckprof.profiler.sweep.options import DECLARATIONS, Options
from ckprof.profiler.sweep.reading import read_problems
from ckprof.profiler.sweep.sweep import settings_for

_MEASURING = ("device", "verify", "waive", "vendor", "cache", "data", "seed")


@click.command(short_help="Show an instance's kernels, and what limits them.")
@click.argument("name", required=False)
@click.option("--shape", "line", metavar="TEXT", required=True, help="The one shape to inspect.")
@click.option(
    "--target",
    type=options.choice(*TARGETS),
    help="Only compile, for this architecture. No GPU is needed.",
)
@click.option(
    "--dump",
    "folder",
    metavar="DIR",
    type=click.Path(path_type=Path),
    help="Write each kernel's IR and assembly, and the report of --ncu.",
)
@click.option("--ncu", is_flag=True, help="Run Nsight Compute on this launch alone.")
@click.option("--json", "as_json", is_flag=True, help="Print the figures as JSON.")
@options.declared("direction", "dtype", "layout", "batch", "fuse", "plugin", "config")
@click.option("--split-k", metavar="N", help="The parts of a gradient's sums; default auto.")
@options.declared(*_MEASURING, "timeout", "overwrite")
def inspect(
    name: str | None,
    line: str,
    target: str | None,
    folder: Path | None,
    ncu: bool,
    as_json: bool,
    **given: Any,
) -> int:
    """Show each kernel of a launch: its time, grid, waves, registers, spills, shared memory,
    occupancy and padded work, and what most likely limits it.

    NAME is an instance, or a glob. Of several, or with no NAME, the fastest is shown. A built-in's
    name gives the direction, the type, the layout and the fused operation.
    """
    chosen = _options(name, given)
    if chosen.overwrite and not folder:
        raise InputError("--overwrite is for the files of --dump")
    if target:
        _check_compiling(name, chosen, ncu)
    program = find_ncu() if ncu else None
    problem = _problem(line, chosen)
    settings = settings_for([problem], chosen, "all")
    if folder:
        dump.make_folder(folder)
    if target:
        arguments = (settings.selection, bool(folder), chosen.timeout)
        inspection = inspect_for(TARGETS[target], problem, *arguments)
    else:
        inspection = inspect_here(problem, settings, bool(folder), program)
    (findings.print_json if as_json else findings.print_text)(inspection)
    if folder:
        files = dump.files_of([finding.kernel for finding in inspection.findings])
        if not files:
            note("note: --dump has IR and assembly only for Triton's kernels, and here are none")
        files |= inspection.nsight.files if inspection.nsight else {}
        dump.write_files(folder, files, chosen.overwrite)
    if inspection.failure:
        raise inspection.failure
    return int(bool(inspection.row and inspection.row.status not in PASSING))


def _options(name: str | None, given: dict[str, Any]) -> Options:
    """A name may end in its split factor, as tables print it."""
    name, _, factor = (name or "").partition(" split_k=")
    if factor and given["split_k"] not in (None, factor):
        raise InputError(f"the name has split_k={factor}, which --split-k contradicts")
    given = given | {"split_k": factor or given["split_k"]}
    return Options(instance=(name,) if name else (), **given)


def _check_compiling(name: str | None, chosen: Options, ncu: bool) -> None:
    if not name:
        raise InputError("--target times nothing, so it cannot find the fastest; name an instance")
    unused = [
        DECLARATIONS[option].flag(option)
        for option in _MEASURING
        if getattr(chosen, option) != DECLARATIONS[option].default
    ]
    if unused or ncu:
        raise InputError(f"--target runs nothing, so {[*unused, '--ncu'][0]} has no work")


def _problem(line: str, chosen: Options) -> Problem:
    """A built-in's signature stands in for what neither the options nor the shape give."""
    overrides, signature = chosen.overrides(), None
    with contextlib.suppress(InputError):
        signature = by_name(chosen.instance[0]).signature if chosen.instance else None
    if signature:
        overrides = replace(overrides, default_dtype=signature.dtype)
        stated = gather((), [line], overrides)
        # A MIOpenDriver command may have all three directions.
        if stated.defaulted or any(p.direction == signature.direction for p in stated.problems):
            directions = overrides.directions or (signature.direction,)
            overrides = replace(overrides, directions=directions)
        # This is also the layout of a shape that names none.
        if all(problem.layout == "NHWGC" for problem in stated.problems):
            overrides = replace(overrides, layout=overrides.layout or signature.layout)
    elif gather((), [line], overrides).defaulted:
        overrides = replace(overrides, directions=("fwd",))
    problem, *others = read_problems((), [line], overrides)
    if others:
        raise InputError(
            f"inspect takes one problem, not {1 + len(others)}; give one --direction and --dtype"
        )
    if signature and signature.fused and not problem.fused:
        try:
            return replace(problem, fused=Fused.parse(signature.fused))
        except InputError:
            raise InputError(
                f"a {signature.fused} instance computes many operations; name one with --fuse"
            ) from None
    return problem
