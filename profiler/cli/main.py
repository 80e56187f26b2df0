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
from ckprof.profiler.cli import (
    describe,
    options,
    porting,
    positional,
    profiling,
    reviewing,
    shortlisting,
)
from ckprof.profiler.cli.options import Options
from ckprof.profiler.cli.reading import read_problems
from ckprof.profiler.cli.terminal import note, printable
from ckprof.profiler.csvtext import csv_lines
from ckprof.profiler.measure.outcomes import Failure
from ckprof.profiler.operations import OPERATIONS, Operation
from ckprof.profiler.settings import Selection
from ckprof.profiler.shapes.fields import SHAPE_COLUMNS, cells_of
from ckprof.profiler.shapes.sources import SUITES, Overrides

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
        words: tuple[str, ...], sources: tuple[str, ...], listing: bool, **given: Any
    ) -> int:
        for word in words:
            if re.match(r"--?[^\d.]", word):
                raise click.NoSuchOption(word.partition("=")[0], ctx=click.get_current_context())
        chosen = Options(**given)
        if (words or listing) and (sources or chosen.lines):
            raise InputError(
                f"give ckProfiler's positional form or --shapes and --shape, not both"
                f" (got {' '.join(words[:3]) or '--instances'!r}); quote a shape that has spaces"
            )
        if listing:
            return profiling.list_for_signature(operation, words, chosen)
        if words:
            return profiling.run_positional(operation, words, chosen)
        fused = operation.fusion(chosen.fused)
        overrides = replace(chosen.overrides(operation.direction), fused=fused)
        return profiling.run_shapes(sources, overrides, operation.pool, chosen)


for _operation in OPERATIONS:
    _add_operation(_operation)


@main.command(short_help="Profile each row in its own direction.", epilog=_SOURCE)
@click.argument("sources", nargs=-1, metavar="SOURCE...")
@options.direction_option
@options.profiling_options
def sweep(sources: tuple[str, ...], directions: tuple[str, ...], **given: Any) -> int:
    """Profile each row in its own direction, with both pools."""
    chosen = Options(**given)
    return profiling.run_shapes(sources, chosen.overrides(None, directions), "all", chosen)


@main.command(short_help="Print the distinct problems as CSV.", epilog=_SOURCE)
@click.argument("sources", nargs=-1, metavar="SOURCE...")
@options.shape_option
@options.direction_option
@options.override_options
def shapes(sources: tuple[str, ...], lines: tuple[str, ...], **given: Any) -> None:
    """Print the distinct problems as clean CSV; run nothing."""
    problems = read_problems(sources, lines, Overrides(**given))
    click.echo(csv_lines([SHAPE_COLUMNS, *map(cells_of, problems)]), nl=False, color=True)


@main.command(short_help="List the registered instances.")
@options.direction_option
@options.dtype_option
@options.layout_option
@click.option("--rank", type=click.IntRange(1, 3), help="The number of spatial dimensions.")
@click.option("--fuse", metavar="NAME", help="Those of this fused operation, not the plain ones.")
@options.pool_options
@click.option(
    "--device",
    type=options.choice("cuda", "cpu"),
    help="Only the GPU instances, or only the CPU ones. No device is needed.",
)
def instances(
    directions: tuple[str, ...],
    dtypes: tuple[str, ...],
    layout: str | None,
    rank: int | None,
    fuse: str | None,
    pool: str | None,
    device: str | None,
    **filters: Any,
) -> None:
    """List the registered instances."""
    pools = () if device == "cpu" else options.pools_named(pool or "all")
    if device == "cpu" or (not device and pool in (None, "all")):
        pools += (CPU_POOL,)
    signatures = [
        replace(signature, fused=fuse and fuse.partition(":")[0])
        for signature in SIGNATURES
        if signature.direction in (directions or [signature.direction])
        and signature.dtype in (dtypes or [signature.dtype])
        and layout in (None, signature.layout)
        and rank in (None, signature.rank)
    ]
    describe.list_instances(Selection(pools, **filters), signatures)


@main.command(short_help="Measure the device, and check the timer.")
@options.device_option
def device(device: str) -> int:
    """Show the device, measure its ceilings and check the timer."""
    return describe.describe_device(device)


main.add_command(porting.port)
main.add_command(reviewing.compare)
main.add_command(reviewing.report)
main.add_command(shortlisting.shortlist)
