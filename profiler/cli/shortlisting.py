"""The `shortlist` command."""

import statistics
from collections.abc import Sequence

import click

from ckprof.ops import InputError
from ckprof.profiler.cli.options import choice, stacked
from ckprof.profiler.cli.reviewing import percentage
from ckprof.profiler.cli.terminal import comment, print_lines, print_table
from ckprof.profiler.compare.runs import Condition, fully_timed, sliced
from ckprof.profiler.core.notes import note, printable, warn
from ckprof.profiler.core.row import Result
from ckprof.profiler.results.reading import read_rows
from ckprof.profiler.shortlist.cover import Cover, smallest_cover
from ckprof.profiler.shortlist.standings import Record, broken_entries, standings_of

# fmt: off
_options = stacked(
    click.option("--within", "within_pct", default="1", callback=percentage, metavar="PCT",
                 show_default=True, help="How much slower the set may be than all the instances."),
    click.option("--by", type=choice("mean", "total", "worst"), default="mean", show_default=True,
                 help="What that limits: the geometric mean over the problems, their total time"
                      " by count, or each problem."),
    click.option("--only", multiple=True, metavar="COLUMN=VALUE",
                 help="Only these rows, such as dtype=bf16; != works too. Repeats."),
    click.option("--as-config", is_flag=True, help="Print only the sets, as config lines."),
)
# fmt: on


@click.command(short_help="Say which instances win, and how few of them would do.")
@click.argument("files", nargs=-1, required=True, metavar="RESULTS.csv...")
@_options
def shortlist(
    files: tuple[str, ...], within_pct: float, by: str, only: tuple[str, ...], as_config: bool
) -> None:
    """Say which instances ever win and by how much, and find the smallest set that stays close to
    the best, for each direction and type.

    \b
      ckprof shortlist sweep.csv
      ckprof shortlist run1.csv run2.csv --as-config > mine.conf
    """
    runs = _read(files, [Condition.parse(text) for text in only])
    everything = standings_of(runs)
    if not everything:
        raise InputError(f"{', '.join(files)}: no row has the time of an instance that passed")
    _comment_on([row for rows in runs for row in rows])
    for number, standings in enumerate(everything):
        click.echo("\n" * bool(number), nl=False)
        cover = smallest_cover(standings, within_pct, by)
        if as_config:
            _print_config(cover)
        else:
            _print_report(cover)


def _read(files: Sequence[str], conditions: Sequence[Condition]) -> list[list[Result]]:
    """The conditions must leave some row, but not one in every file."""
    runs = [read_rows(path) for path in dict.fromkeys(files)]
    sliced(", ".join(files), [row for rows in runs for row in rows], conditions)
    return [[row for row in rows if all(c.holds(row) for c in conditions)] for rows in runs]


def _comment_on(rows: Sequence[Result]) -> None:
    for entry, row in broken_entries(rows).items():
        warn(f"left out {entry.text}: {row.status} on {row.problem.name}")
    if any(row.status == "unverified" for row in rows):
        warn("some rows were not verified")
    if all(row.best for row in rows):
        warn("these are best rows only, which have no runner-up; use the file of --csv")
    if any(row.time_us and not fully_timed(row) for row in rows):
        note("note: clear losers had only a first look; --search full times them all in full")


def _heading(cover: Cover) -> str:
    standings = cover.standings
    devices = ", ".join(dict.fromkeys(case.device for case in standings.times_us))
    problems = len({case.problem for case in standings.times_us})
    return f"{standings.direction} {standings.dtype} on {devices}; problems: {problems}"


def _verdict(cover: Cover) -> str:
    losses = ", ".join(f"{measure} {pct:.2f}%" for measure, pct in cover.losses_pct().items())
    kind = "smallest set" if cover.proven else "smallest set found in the time allowed"
    return f"{kind}: {len(cover.entries)} of {len(cover.standings.entries)}; slower by: {losses}"


def _print_config(cover: Cover) -> None:
    lines = [comment(_heading(cover)), comment(_verdict(cover))]
    for record in cover.standings.records():
        if (entry := record.entry) in cover.entries:
            own = comment(f"also {entry.text}, which no config line builds")
            lines.append(entry.text if entry.is_config_line else own)
    print_lines(lines)


def _print_report(cover: Cover) -> None:
    standings, records = cover.standings, cover.standings.records()
    shared = f" direction={standings.direction} dtype={standings.dtype}"
    click.secho(printable(_heading(cover)), bold=True)
    rows = (
        (
            [record.entry.text.replace(shared, ""), *_figures(record, cover)],
            "" if record.entry in cover.entries else "dim",
        )
        for record in records
    )
    print_table(["instance", "wins", "median lead %", "most %", "in set"], rows, left=1)
    winners = sum(bool(record.leads_pct) for record in records)
    click.echo(f"ever win: {winners} of {len(records)}\n{_verdict(cover)}")


def _figures(record: Record, cover: Cover) -> list[str]:
    leads = [lead for lead in record.leads_pct if lead is not None]
    figures = ["alone" * bool(record.leads_pct)] * 2
    if leads:
        figures[0] = f"{statistics.median(leads):.1f}"
    if leads and None not in record.leads_pct:
        figures[1] = f"{max(leads):.1f}"
    return [str(len(record.leads_pct)), *figures, "yes" * (record.entry in cover.entries)]
