"""The `ckprof` command: its sub-commands, and the one place that prints errors."""

import io
import re
import sys
from dataclasses import replace
from typing import Any

import click

from ckprof.instances.library.config import SIGNATURES
from ckprof.instances.library.registry import CPU_POOL
from ckprof.ops import InputError
from ckprof.profiler.ckprofiler.operations import OPERATIONS, Operation
from ckprof.profiler.cli import (
    describe,
    inspecting,
    options,
    porting,
    positional,
    profiling,
    reviewing,
    shortlisting,
    storing,
)
from ckprof.profiler.core.csvtext import csv_lines
from ckprof.profiler.core.notes import note, printable
from ckprof.profiler.core.row import SHAPE_COLUMNS, cells_of
from ckprof.profiler.measure.outcomes import Failure
from ckprof.profiler.shapes.sources import SUITES
from ckprof.profiler.sweep.options import Options, pools_named
from ckprof.profiler.sweep.reading import read_problems

_SOURCE = f"A SOURCE is a file, - for stdin, or a suite: {', '.join(SUITES)}."


class _Commands(click.Group):
    def invoke(self, context: click.Context) -> None:
        if isinstance(sys.stdout, io.TextIOWrapper):
            # A name that the locale cannot spell must not cost a run its verdict.
            sys.stdout.reconfigure(errors="backslashreplace")
        try:
            code = super().invoke(context) or 0
        except InputError as error:
            click.echo(printable(f"Error: {error}"), err=True)
            code = 2
        except Failure as failure:
            click.echo(printable(f"Error: {failure}"), err=True)
            code = 1
        except KeyboardInterrupt:
            note("interrupted; a CSV file holds every problem that was finished")
            code = 130
        context.exit(code)


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="ckprof")
def main() -> None:
    """Verify, time and rank grouped-convolution kernels.

    \b
      ckprof grouped_conv_fwd_tile --shapes retinanet --dtype bf16 --csv out.csv
      ckprof grouped_conv_fwd --shape "N=8 C=64 K=64 input=56x56 filter=3x3 pad=1"

    Exit status: 0 if all is well; 1 if an instance was wrong, crashed or timed out, or a problem
    had no instance or did not fit in memory, or compare found a regression; 2 for bad arguments or
    input.
    """


def _add_operation(operation: Operation) -> None:
    @main.command(
        operation.name,
        short_help=operation.description,
        help=f"{operation.description}.\n\nGive --shapes, --shape or ckProfiler's numbers."
        f" {_SOURCE}\n\n{positional.usage(operation)}",
        # A negative number is a positional, not an option.
        context_settings={"ignore_unknown_options": True},
    )
    @click.argument("words", nargs=-1, metavar="[DTYPE LAYOUT ...]")
    @click.option("--shapes", "sources", multiple=True, metavar="SOURCE", help="Repeats.")
    @options.profiling_options
    @click.option(
        "--instances", "listing", is_flag=True, help="After DTYPE LAYOUT NDIM: list their names."
    )
    def command(
        words: tuple[str, ...],
        sources: tuple[str, ...],
        lines: tuple[str, ...],
        listing: bool,
        list_instances: bool,
        **given: Any,
    ) -> int:
        for word in words:
            if re.match(r"--?[^\d.]", word):
                raise click.NoSuchOption(word.partition("=")[0], ctx=click.get_current_context())
        chosen = Options(**given)
        if list_instances:
            profiling.check_listing(chosen)
        if (words or listing) and (sources or lines):
            raise InputError(
                f"give ckProfiler's positional form or --shapes and --shape, not both"
                f" (got {' '.join(words[:3]) or '--instances'!r}); quote a shape that has spaces"
            )
        if listing:
            return profiling.list_for_signature(operation, words, chosen)
        if words:
            return profiling.run_positional(operation, words, chosen, list_instances)
        return profiling.run_shapes(operation, sources, lines, chosen, list_instances)


for _operation in OPERATIONS:
    _add_operation(_operation)


@main.command(short_help="Profile each row in its own direction.", epilog=_SOURCE)
@click.argument("sources", nargs=-1, metavar="SOURCE...")
@options.declared("direction")
@options.profiling_options
def sweep(
    sources: tuple[str, ...], lines: tuple[str, ...], list_instances: bool, **given: Any
) -> int:
    """Profile each row in its own direction, with both pools."""
    chosen = Options(**given)
    if list_instances:
        profiling.check_listing(chosen)
    return profiling.run_shapes(None, sources, lines, chosen, list_instances)


@main.command(short_help="Print the distinct problems as CSV.", epilog=_SOURCE)
@click.argument("sources", nargs=-1, metavar="SOURCE...")
@options.shape_option
@options.declared("direction", "dtype", "layout", "batch", "fuse")
def shapes(sources: tuple[str, ...], lines: tuple[str, ...], **given: Any) -> None:
    """Print the distinct problems as clean CSV; run nothing."""
    problems = read_problems(sources, lines, Options(**given).overrides())
    click.echo(csv_lines([SHAPE_COLUMNS, *map(cells_of, problems)]), nl=False, color=True)


@main.command(short_help="List the registered instances.")
@options.declared("direction", "dtype", "layout")
@click.option("--rank", type=click.IntRange(1, 3), help="The number of spatial dimensions.")
@click.option("--fuse", metavar="NAME", help="Those of this fused operation, not the plain ones.")
@options.declared("pool", "family", "exclude", "plugin", "config")
@click.option(
    "--device",
    type=options.choice("cuda", "cpu"),
    help="Only the GPU instances, or only the CPU ones. No device is needed.",
)
def instances(rank: int | None, fuse: str | None, device: str | None, **given: Any) -> None:
    """List the registered instances."""
    chosen = Options(**given)
    pools = () if device == "cpu" else pools_named(chosen.pool or "all")
    if device == "cpu" or (not device and chosen.pool in (None, "all")):
        pools += (CPU_POOL,)
    signatures = [
        replace(signature, fused=fuse and fuse.partition(":")[0])
        for signature in SIGNATURES
        if signature.direction in (chosen.direction or [signature.direction])
        and signature.dtype in (chosen.dtype or [signature.dtype])
        and chosen.layout in (None, signature.layout)
        and rank in (None, signature.rank)
    ]
    describe.list_instances(chosen.selection(pools), signatures)


@main.command(short_help="Measure the device, and check the timer.")
@options.declared("device")
def device(**given: Any) -> int:
    """Show the device, measure its ceilings and check the timer."""
    return describe.describe_device(Options(**given).device)


main.add_command(inspecting.inspect)
main.add_command(porting.port)
main.add_command(reviewing.compare)
main.add_command(reviewing.report)
main.add_command(shortlisting.shortlist)
main.add_command(storing.store)
