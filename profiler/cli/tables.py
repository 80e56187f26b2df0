"""The tables of the `--shapes` and `--shape` forms."""

import statistics
from collections.abc import Sequence
from itertools import compress

import click

from ckprof.instances import Target
from ckprof.profiler.cli.terminal import is_narrow, print_table, printable
from ckprof.profiler.results.row import PASSING, Result
from ckprof.profiler.session import Report

_VENDORS = {"cuda": "cuDNN", "hip": "MIOpen"}
_ROOMY_COLUMNS = 170


def _number(value: float | None, form: str) -> str:
    return "" if value is None else format(value, form)


def _rate(tflops: float | None) -> str:
    return _number(tflops, ".0f" if (tflops or 0) >= 100 else ".3g")


def print_ranking(report: Report, target: Target) -> None:
    """Every instance of one problem, fastest first."""
    vendor = _VENDORS.get(target.kind, "torch")
    click.echo(f"{report.problem.shape_text}  ({report.problem.signature}) on {target.name}")
    rows = sorted(report.rows, key=lambda row: (row.status not in PASSING, row.time_us or 0))
    headers = ["instance", "status"]
    if report.best:
        headers += ["time us", "+-%", "TFLOP/s", "GB/s", "speed-up"]
    lines = [
        (
            [
                row.key,
                row.status + (" *" if row.throttled else ""),
                _number(row.time_us, ",.1f"),
                _number(row.noise_pct, ".1f"),
                _rate(row.tflops),
                _number(row.gb_s, ",.0f" if (row.gb_s or 0) >= 10 else ".2g"),
                _number(row.speedup, ".2f"),
            ][: len(headers)],
            "bold" if row.best else "" if row.status in PASSING else "red",
        )
        for row in rows
    ]
    print_table(headers, lines, left=2)
    if best := report.best:
        click.echo(printable(f"best: {best.key}, {best.time_us:,.1f} us"))
        baseline = [_number(best.vendor_us, ",.1f") + " us"] if best.vendor_us else []
        click.echo(printable(f"{vendor}: {'; '.join(filter(None, [*baseline, best.vendor_note]))}"))
        if best.floor_us:
            click.echo(f"roofline floor: {best.floor_us:,.1f} us")
    _print_footnotes(rows)


def print_winners(reports: Sequence[Report], target: Target) -> None:
    """The best instance of each problem, beside the vendor library."""
    vendor = _VENDORS.get(target.kind, "torch")
    signatures = {report.problem.signature for report in reports}
    kind = f" ({next(iter(signatures))})" if len(signatures) == 1 else ""
    click.echo(f"{len(reports)} problems{kind} on {target.name}")
    roomy = not is_narrow(_ROOMY_COLUMNS)
    columns = {
        "name": True,
        "signature": len(signatures) > 1,
        "shape": roomy,
        "best instance": True,
        "count": any(report.problem.count > 1 for report in reports),
        "time us": True,
        f"{vendor} us": True,
        "speed-up": True,
        "TFLOP/s": roomy,
        "floor us": roomy,
    }
    lines = []
    for report in reports:
        row = report.best or Result(report.problem)
        cells = [
            report.problem.name,
            str(report.problem.signature),
            report.problem.shape_text,
            (row.key or _no_winner(report)) + (" *" if row.throttled else ""),
            f"{report.problem.count:,}",
            _number(row.time_us, ",.1f"),
            _number(row.vendor_us, ",.1f"),
            _number(row.speedup, ".2f"),
            _rate(row.tflops),
            _number(row.floor_us, ",.1f"),
        ]
        failed = any(row.status not in PASSING for row in report.rows)
        lines.append((list(compress(cells, columns.values())), "red" if failed else ""))
    headers = list(compress(columns, columns.values()))
    print_table(headers, lines, left=headers.index("best instance") + 1)
    winners = [report.best for report in reports if report.best]
    if speedups := [row.speedup for row in winners if row.speedup]:
        click.echo(
            f"speed-up over {vendor}: geometric mean {statistics.geometric_mean(speedups):.3f},"
            f" faster on {sum(speedup > 1 for speedup in speedups)} of {len(speedups)}"
        )
    if timed := [row for row in winners if row.time_us]:
        click.echo(_weighted_total(timed, len(reports), vendor))
    _print_footnotes(winners)


def _weighted_total(timed: Sequence[Result], problems: int, vendor: str) -> str:
    """Both sums run over the same problems, so one without a vendor's time is in neither."""
    rows = [row for row in timed if row.vendor_us] or timed
    ours = sum(row.problem.count * (row.time_us or 0) for row in rows)
    theirs = sum(row.problem.count * (row.vendor_us or 0) for row in rows)
    against = f" against {theirs:,.1f} us for {vendor}, speed-up {theirs / ours:.3f}"
    part = f", over {len(rows)} of {problems} problems" if len(rows) < problems else ""
    return f"count-weighted total: {ours:,.1f} us{against if theirs else ''}{part}"


def _no_winner(report: Report) -> str:
    statuses = [row.status for row in report.rows]
    if not report.rows[0].instance:
        return statuses[0]
    return ", ".join(f"{statuses.count(status)} {status}" for status in dict.fromkeys(statuses))


def _print_footnotes(rows: Sequence[Result]) -> None:
    if any(row.throttled for row in rows):
        click.echo("* the device was throttled while this was timed")
    if any(row.status == "unverified" for row in rows):
        click.echo("nothing was verified")
