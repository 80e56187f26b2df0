"""Print what `inspect` found, for a reader or as JSON."""

import json
import shutil
import sys
import textwrap
from collections.abc import Iterator
from math import prod
from typing import Any

import click

from ckprof.ops.problem import join_sizes
from ckprof.profiler.core.baseline import vendor_of
from ckprof.profiler.core.notes import printable
from ckprof.profiler.core.row import PASSING, Result
from ckprof.profiler.inspection.limits import Finding, percent
from ckprof.profiler.inspection.subject import Inspection

_LABEL_WIDTH = 17
# A C++ kernel's name can fill a screen.
_LONGEST_NAME = 150
_ROW_FIELDS = ("status", "reason", "time_us", "host_us", "vendor_us", "floor_us", "throttled")


def print_text(inspection: Inspection) -> None:
    problem, target, offer = inspection.problem, inspection.target, inspection.offer
    click.secho(printable(offer.key), bold=True)
    where = f"{target.name} ({target.arch}, {target.multiprocessors} multiprocessors)"
    verb = "on" if inspection.row else "compiled for"
    click.echo(f"{problem.shape_text}  ({problem.signature}) {verb} {where}")
    if inspection.row:
        click.echo(printable(_verdict(inspection.row)))
    elif offer.plugin:
        click.echo(
            "With no GPU, only Triton's kernels show, and an autotuner takes its first config."
        )
    if offer.workspace_bytes:
        click.echo(f"workspace: {offer.workspace_bytes:,} bytes")
    for number, finding in enumerate(inspection.findings, 1):
        name = finding.kernel.name
        name = name if len(name) <= _LONGEST_NAME else f"{name[:_LONGEST_NAME]}..."
        click.secho(printable(f"\n{number}. {name}"), bold=True)
        for label, text in _lines(finding):
            click.echo(_folded(f"   {label}".ljust(_LABEL_WIDTH + 1), text))
    if inspection.row and not any(each.kernel.time_us for each in inspection.findings):
        click.echo("\nThe driver's trace shows no kernel; another profiler may be holding it.")
    if inspection.nsight:
        click.echo(printable(f"\nNsight Compute:\n{inspection.nsight.text.rstrip()}"))


def _verdict(row: Result) -> str:
    if row.status not in PASSING:
        return f"{row.status}: {row.reason}"
    times = {"launch": row.time_us, "roofline floor": row.floor_us, "host": row.host_us}
    times |= {vendor_of(row): row.vendor_us} if row.vendor_us else {}
    figures = ", ".join(f"{name} {time:,.1f} us" for name, time in times.items() if time)
    remarks = (
        row.reason,
        "the device was throttled" * bool(row.throttled),
        f"waived checks: {row.waived}" * bool(row.waived),
    )
    return "; ".join([f"{row.status}: {figures}", *filter(None, remarks)])


def _lines(finding: Finding) -> Iterator[tuple[str, str]]:
    """Each figure that is known."""
    kernel, occupancy = finding.kernel, finding.occupancy
    registers, spill_bytes, shared_bytes = kernel.resources
    if kernel.time_us is not None:
        yield "time", f"{kernel.time_us:,.1f} us"
    if kernel.grid and kernel.threads:
        # Axes of one program at the end say nothing.
        axes = max((place for place, size in enumerate(kernel.grid, 1) if size > 1), default=1)
        grid = _counted(prod(kernel.grid), "program", join_sizes(kernel.grid[:axes]))
        yield "grid", f"{grid} of {kernel.threads} threads"
    if finding.waves is not None:
        tiles = kernel.work and kernel.work.tiles
        turns = f", of {_counted(tiles, 'tile')} that the programs take in turns" if tiles else ""
        yield "waves", f"{finding.waves:,.{2 if finding.waves >= 0.01 else 4}f}{turns}"
    if registers is not None:
        yield "registers", f"{registers} a thread"
    if spill_bytes is not None:
        yield "spills", f"{spill_bytes:,} bytes a thread" if spill_bytes else "none"
    if shared_bytes is not None:
        yield "shared memory", f"{shared_bytes:,} bytes a program" if shared_bytes else "none"
    if occupancy:
        held = f"{_counted(occupancy.programs, 'program')} a multiprocessor"
        causes = " and ".join(occupancy.limited_by)
        yield "occupancy", f"{occupancy.share:.0%}: {held}, limited by {causes}"
    if finding.padding is not None:
        tile = (
            f", in tiles of {join_sizes(kernel.work.tile)}"
            if kernel.work and kernel.work.tile
            else ""
        )
        yield "padded work", f"{percent(finding.padding)} of its multiplies{tile}"
    yield "limit", finding.limit


def _counted(count: int, noun: str, text: str = "") -> str:
    return f"{text or format(count, ',')} {noun}{'s' * (count != 1)}"


def _folded(label: str, text: str) -> str:
    if not sys.stdout.isatty():
        return label + text
    width = max(shutil.get_terminal_size().columns, 2 * len(label))
    return textwrap.fill(text, width, initial_indent=label, subsequent_indent=" " * len(label))


def print_json(inspection: Inspection) -> None:
    problem, target, offer = inspection.problem, inspection.target, inspection.offer
    record = {
        "instance": offer.name,
        "split_k": offer.split_k,
        "shape": problem.shape_text,
        "signature": str(problem.signature),
        "device": target.name,
        "arch": target.arch,
        "workspace_bytes": offer.workspace_bytes,
        **{name: getattr(inspection.row, name, None) for name in _ROW_FIELDS},
        "kernels": list(map(_record, inspection.findings)),
        "nsight": inspection.nsight.kernels if inspection.nsight else None,
    }
    click.echo(json.dumps(record, indent=2))


def _record(finding: Finding) -> dict[str, Any]:
    kernel, occupancy = finding.kernel, finding.occupancy
    return {
        "name": kernel.name,
        "time_us": kernel.time_us,
        "grid": kernel.grid,
        "threads": kernel.threads,
        "waves": finding.waves,
        **kernel.resources._asdict(),
        "occupancy": occupancy and occupancy.share,
        "resident_programs": occupancy and occupancy.programs,
        "occupancy_limited_by": occupancy and occupancy.limited_by,
        "padded_share": finding.padding,
        "limit": finding.limit,
    }
