"""The `store` command."""

from collections import Counter

import click

from ckprof.ops import InputError
from ckprof.profiler.cli.terminal import print_table
from ckprof.profiler.core.notes import note, printable, warn
from ckprof.profiler.core.row import entry_name, words_of
from ckprof.profiler.core.settings import Selection
from ckprof.profiler.results.reading import read_rows
from ckprof.profiler.selection.fingerprint import fingerprint
from ckprof.profiler.store.entry import Entry, entries_of, why_not_kept
from ckprof.profiler.store.folder import Store

_HEADERS = ("device", "triton", "code", "problem", "winner", "best µs", "torch µs")
_folder = click.option(
    "--store",
    "folder",
    metavar="DIR",
    help="The folder. Default: $CKPROF_STORE, else ckprof/store in your cache.",
)


@click.group(short_help="List, fill or clear the winners that models run on.")
@_folder
def store(folder: str | None) -> None:
    """The store of winners, which `accelerate` and the torch.compile backend read and fill.

    \b
      ckprof sweep model.csv --csv out.csv && ckprof store add out.csv
      ckprof store list
    """


def _opened(folder: str | None) -> Store:
    """`--store` may come before or after the sub-command."""
    group = click.get_current_context().parent
    return Store(folder or (group.params["folder"] if group else None))


def _this_code() -> str:
    return words_of(fingerprint(Selection(()), ()))["builtin"]


def _is_of(entry: Entry, code: str) -> bool:
    return words_of(entry.conditions.code).get("builtin") == code


@store.command("list")
@_folder
def list_entries(folder: str | None) -> None:
    """Show each entry."""
    opened, code = _opened(folder), _this_code()
    read = [opened.read(path) for path in opened.files()]
    if rows := sorted(_cells(entry, code) for entry in read if entry):
        print_table(_HEADERS, ((cells, "") for cells in rows), left=5)
    click.echo(printable(f"{len(rows)} entries in {opened.folder}"))
    if unread := len(read) - len(rows):
        warn(f"{unread} more are damaged or of another format, and are not used")


def _cells(entry: Entry, code: str) -> list[str]:
    problem, conditions = entry.problem, entry.conditions
    whose = "other" if not _is_of(entry, code) else "this"
    kind = f"{problem.direction} {problem.dtype} {problem.layout} {problem.fused or ''}".strip()
    return [
        conditions.device,
        conditions.triton,
        whose + " with plugins" * ("plugins" in words_of(conditions.code)),
        f"{kind} {problem.shape_text}",
        "torch" if entry.why_torch else entry_name(entry.instance, entry.split_k),
        *(f"{time_us:.1f}" if time_us else "" for time_us in (entry.time_us, entry.vendor_us)),
    ]


@store.command()
@click.argument("files", nargs=-1, required=True, metavar="RESULTS.csv...")
@_folder
def add(files: tuple[str, ...], folder: str | None) -> None:
    """Keep the winners of sweeps, in place of any entries for the same problems."""
    opened = _opened(folder)
    rows = [row for path in dict.fromkeys(files) for row in read_rows(path)]
    left_out = Counter(filter(None, map(why_not_kept, rows)))
    if not (entries := entries_of(rows)):
        raise InputError(f"no row can be kept: {'; '.join(left_out) or 'there is none'}")
    for reason, count in left_out.items():
        warn(f"left out {count} rows: {reason}")
    for entry in entries:
        opened.put(entry)
    wins = sum(not entry.why_torch for entry in entries)
    summary = f"an instance wins {wins}, and torch keeps {len(entries) - wins}"
    click.echo(printable(f"added {len(entries)} entries to {opened.folder}: {summary}"))
    code = _this_code()
    if other := sum(not _is_of(entry, code) for entry in entries):
        note(f"note: {other} are of other kernel code, so this ckprof will not use them")


@store.command()
@_folder
def clear(folder: str | None) -> None:
    """Remove every entry. Other files in the folder stay."""
    opened = _opened(folder)
    click.echo(printable(f"removed {opened.clear()} entries from {opened.folder}"))
