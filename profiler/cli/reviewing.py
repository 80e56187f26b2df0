"""The commands that read results and run nothing: `compare` and `report`."""

import math
import shutil
import sys
import textwrap
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import click

from ckprof.ops import InputError
from ckprof.ops.errors import file_errors
from ckprof.profiler.cli.options import choice, stacked
from ckprof.profiler.cli.terminal import is_narrow, print_table
from ckprof.profiler.compare import verdict
from ckprof.profiler.compare.change import DEFAULT_THRESHOLD_PCT, Rules
from ckprof.profiler.compare.markdown import markdown
from ckprof.profiler.compare.runs import Condition, Run, gathered, sliced, varied_columns
from ckprof.profiler.compare.summary import Summary
from ckprof.profiler.compare.verdict import Finding, Kind
from ckprof.profiler.core.notes import note, printable, warn
from ckprof.profiler.core.row import Result
from ckprof.profiler.results.reading import holds_results, read_rows

_ROOMY_COLUMNS = 150
_MOST_LISTED = 10
_STYLES = {"slower": "red", "faster": "green", "same": ""}


def percentage(context: click.Context, parameter: click.Parameter, text: str) -> float:
    try:
        value = float(text.removesuffix("%"))
    except ValueError:
        value = math.nan
    if not 0 <= value < math.inf:
        option = parameter.opts[0]
        raise InputError(f"{option} must be a percentage of 0 or more, such as 5, not {text!r}")
    return value


def _slice(context: click.Context, parameter: click.Parameter, texts: Sequence[str]) -> Any:
    return [Condition.parse(text) for text in texts]


# fmt: off
_rule_options = stacked(
    click.option("--threshold", "threshold_pct", default=f"{DEFAULT_THRESHOLD_PCT:g}",
                 callback=percentage, metavar="PCT", show_default=True,
                 help="A change of time within this, or within the noise, is the same time."),
    click.option("--by", type=choice("problem", "instance"), default="problem", show_default=True,
                 help="Judge each problem's best time, or that and each instance."),
    click.option("--relative", is_flag=True,
                 help="Compare speed-ups over the vendor library, even across device models."),
    click.option("--allow-unjudged", is_flag=True,
                 help="Pass although some problems cannot be judged, such as those added in NEW."),
)
_compare_options = stacked(
    click.option("--old", "old_slice", multiple=True, callback=_slice, metavar="COLUMN=VALUE",
                 help="Only these rows are OLD; != works too. Repeats."),
    click.option("--new", "new_slice", multiple=True, callback=_slice, metavar="COLUMN=VALUE",
                 help="Only these rows are NEW; != works too. Repeats."),
    click.option("--markdown", "as_markdown", is_flag=True,
                 help="Print Markdown, for a pull request."),
    click.option("--junit", metavar="FILE", help="Write the verdicts as JUnit XML; - is stdout."),
)
# fmt: on


@click.command(short_help="Say what got faster, slower or wrong between two runs.")
@click.argument("files", nargs=-1, metavar="OLD.csv NEW.csv")
@_rule_options
@_compare_options
def compare(
    files: tuple[str, ...],
    old_slice: list[Condition],
    new_slice: list[Condition],
    as_markdown: bool,
    junit: str | None,
    **rules: Any,
) -> int:
    """Say what got faster, slower or wrong between two runs, or two slices of one.

    \b
      ckprof compare main.csv branch.csv
      ckprof compare sweep.csv --old pool=classic --new pool=tile

    Exit status: 1 on a slowdown, a problem that is missing or lost its winner, or an instance that
    is newly wrong, crashed or timed out; else 2 if a problem could not be judged; else 0.
    """
    if len(files) != 2 and not (len(files) == 1 and old_slice and new_slice):
        raise InputError("give OLD.csv and NEW.csv, or one file with both --old and --new")
    if junit == "-" and as_markdown:
        raise InputError("--junit - and --markdown cannot both have stdout")
    _check_output(junit, files)
    rows = _read(files)
    runs = []
    for path, conditions in ((files[0], old_slice), (files[-1], new_slice)):
        title = " ".join([_title(path), *map(str, conditions)])
        runs.append(Run(title, sliced(_title(path), rows[path], conditions)))
    found = verdict.compare(runs[0], runs[1], Rules(**rules), varied_columns(old_slice, new_slice))
    summary = Summary(found)
    if junit is not None:
        _write(junit, summary.junit())
    for warning in found.warnings:
        warn(warning)
    if as_markdown:
        _write("-", markdown(summary))
    elif junit != "-":
        _print(summary)
    if found.exit_code == 2:
        raise InputError(summary.obstacle)
    return found.exit_code


@click.command(short_help="Write results as one HTML page that needs no network.")
@click.argument("files", nargs=-1, required=True, metavar="RESULTS.csv...")
@click.option("-o", "--output", required=True, metavar="FILE.html", help="- is stdout.")
@_rule_options
def report(files: tuple[str, ...], output: str, **rules: Any) -> None:
    """Write results as one HTML page that needs no network.

    Files of one device that share no problem are shown as one run. Otherwise each is a run of its
    own, and the last is compared with the first, as `ckprof compare` does it.
    """
    _check_output(output, files)
    rows = _read(files)
    runs = gathered([Run(_title(path), rows[path]) for path in files])
    summary, obstacle = None, ""
    if len(runs) > 1:
        try:
            summary = Summary(verdict.compare(runs[0], runs[-1], Rules(**rules)))
        except InputError as error:
            obstacle = str(error)
            warn(f"the report has no comparison: {obstacle}")
    elif Rules(**rules) != Rules():
        raise InputError(
            "--threshold, --by, --relative and --allow-unjudged need two runs of the same problems"
        )
    from ckprof.profiler.report.page import page

    _write(output, page(runs, summary, obstacle))
    if output != "-":
        note(f"wrote {output}")


def _title(path: str) -> str:
    return "stdin" if path == "-" else path


def _read(files: Sequence[str]) -> dict[str, list[Result]]:
    return {path: read_rows(path) for path in dict.fromkeys(files)}


def _check_output(path: str | None, inputs: Sequence[str]) -> None:
    """An earlier report may be replaced, but never a results file."""
    if path is None or not Path(path).is_file():
        return
    if any(Path(source).exists() and Path(source).samefile(path) for source in inputs):
        raise InputError(f"{path} is an input of this command; write elsewhere")
    if path.lower().endswith(".csv") or holds_results(path):
        raise InputError(f"{path} is a CSV file, and would be lost; write elsewhere")


def _write(path: str, text: str) -> None:
    data = text.encode(errors="replace")
    if path == "-":
        click.echo(data, nl=False)
        return
    with file_errors("write", path):
        Path(path).write_bytes(data)


def _print(summary: Summary) -> None:
    """What fails the run comes last, where a terminal and a CI log both leave the reader."""
    found = summary.found
    click.echo(printable(f"OLD: {summary.origin(found.old)}\nNEW: {summary.origin(found.new)}\n"))
    if found.changes:
        shaped = found.rules.by == "problem" and not is_narrow(_ROOMY_COLUMNS)
        headers = summary.subject_headers + ["shape"] * shaped
        lines = (
            (
                summary.subjects(c) + [c.new.problem.shape_text] * shaped + summary.figures(c),
                "yellow" if c.excused else _STYLES[c.verdict],
            )
            for c in found.changes
        )
        print_table(headers + summary.figure_headers, lines, left=len(headers))
        click.echo()
    for kind, findings in reversed(summary.lists.items()):
        _print_list(summary, kind, findings)
    for line in summary.totals:
        click.echo(line)
    click.secho(summary.verdict, fg="red" if found.failed else "green", bold=True)


def _wrapped(line: str) -> str:
    """On a terminal, between words: an instance's name stays whole, to be copied."""
    if not sys.stdout.isatty():
        return line
    width = shutil.get_terminal_size().columns
    return textwrap.fill(
        line, width, subsequent_indent=" " * 6, break_long_words=False, break_on_hyphens=False
    )


def _print_list(summary: Summary, kind: Kind, findings: Sequence[Finding]) -> None:
    click.secho(f"{kind.value} ({len(findings)})", fg="red" if kind.fails else None, bold=True)
    whole = kind.fails or kind is Kind.WINNER or not sys.stdout.isatty()
    shown = findings if whole else findings[:_MOST_LISTED]
    for finding in shown:
        click.echo(_wrapped(printable(f"  {summary.subject(finding)}: {finding.detail}")))
        if kind.fails and finding.command:
            click.echo(printable(f"    repeat with: {finding.command}"))
    if len(shown) < len(findings):
        click.echo(f"  and {len(findings) - len(shown)} more; pipe the output to see them all")
    click.echo()
