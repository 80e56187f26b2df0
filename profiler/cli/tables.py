"""The tables of the `--shapes` and `--shape` forms."""

import statistics
from collections.abc import Sequence

import click

from ckprof.instances import Target
from ckprof.ops import Signature
from ckprof.profiler.cli.terminal import fits, print_table
from ckprof.profiler.core.baseline import remarks_of, vendor_of, vendors_of
from ckprof.profiler.core.notes import printable
from ckprof.profiler.core.offers import TUNED_POOL, Report
from ckprof.profiler.core.row import PASSING, Result, words_of

# Each header, and the cells below it.
Columns = dict[str, list[str]]


def _number(value: float | None, form: str) -> str:
    return "" if value is None else format(value, form)


def _rate(tflops: float | None) -> str:
    return _number(tflops, ".0f" if (tflops or 0) >= 100 else ".3g")


def _fitted(
    columns: Columns, names: str, signatures: Sequence[Signature], optional: Sequence[str]
) -> Columns:
    """For a narrow terminal: shorten the column `names`, and add the `optional` ones that fit.

    A name's signature, which is shown elsewhere, becomes `*`. That leaves a glob for `--instance`.
    """

    def fit(cells: Columns, headers: Sequence[str]) -> bool:
        return fits([header, *cells[header]] for header in headers)

    words = ("-" + str(signature).replace(" ", "-") for signature in signatures)
    pairs = zip(columns[names], words, strict=True)
    short = columns | {names: [name.replace(word, "-*", 1) for name, word in pairs]}
    kept = [header for header in columns if header not in optional]
    for header in optional:
        if header in columns and fit(short, [*kept, header]):
            kept.append(header)
    chosen = columns if fit(columns, kept) else short
    return {header: cells for header, cells in chosen.items() if header in kept}


def _print_columns(columns: Columns, styles: Sequence[str], last_text: str) -> None:
    headers, lines = list(columns), zip(*columns.values(), strict=True)
    print_table(headers, zip(lines, styles, strict=True), left=headers.index(last_text) + 1)


def print_ranking(report: Report, target: Target) -> None:
    """Every instance of one problem, fastest first."""
    click.echo(f"{report.problem.shape_text}  ({report.problem.signature}) on {target.name}")
    rows = sorted(report.rows, key=lambda row: (row.status not in PASSING, row.time_us or 0))
    columns = {
        "instance": [row.key for row in rows],
        "status": [row.status + (" *" if row.throttled else "") for row in rows],
    }
    if report.best:
        columns |= {
            "time us": [_number(row.time_us, ",.1f") for row in rows],
            "+-%": [_number(row.noise_pct, ".1f") for row in rows],
            "TFLOP/s": [_rate(row.tflops) for row in rows],
            "GB/s": [_number(row.gb_s, ",.0f" if (row.gb_s or 0) >= 10 else ".2g") for row in rows],
            "speed-up": [_number(row.speedup, ".2f") for row in rows],
        }
    signatures = [report.problem.signature] * len(rows)
    columns = _fitted(columns, "instance", signatures, optional=("+-%", "TFLOP/s", "GB/s"))
    styles = ["bold" if row.best else "" if row.status in PASSING else "red" for row in rows]
    _print_columns(columns, styles, last_text="status")
    if best := report.best:
        click.echo(printable(f"best: {best.key}, {best.time_us:,.1f} us"))
        _print_gain([report])
        baseline = [_number(best.vendor_us, ",.1f") + " us"] if best.vendor_us else []
        vendor = vendor_of(best) if baseline else "baseline"
        click.echo(printable(f"{vendor}: {'; '.join(filter(None, [*baseline, remarks_of(best)]))}"))
        if best.floor_us:
            click.echo(f"roofline floor: {best.floor_us:,.1f} us")
    _print_footnotes(rows)


def print_winners(reports: Sequence[Report], target: Target) -> None:
    """The best instance of each problem, beside the vendor library."""
    problems = [report.problem for report in reports]
    signatures = [problem.signature for problem in problems]
    kind = f" ({signatures[0]})" if len(set(signatures)) == 1 else ""
    click.echo(f"{len(reports)} problems{kind} on {target.name}")
    rows = [report.best or Result(report.problem) for report in reports]
    vendors = vendors_of(rows)
    # In a column, "torch's own kernel" is "torch".
    short = [vendor_of(row).partition("'")[0] if row.vendor_us else "" for row in rows]
    columns = {
        "name": [problem.name for problem in problems],
        "signature": list(map(str, signatures)),
        "shape": [problem.shape_text for problem in problems],
        "best instance": [
            (row.key or _no_winner(report)) + (" *" if row.throttled else "")
            for report, row in zip(reports, rows, strict=True)
        ],
        "count": [f"{problem.count:,}" for problem in problems],
        "time us": [_number(row.time_us, ",.1f") for row in rows],
        f"{max(short) if len(vendors) == 1 else 'vendor'} us": [
            _number(row.vendor_us, ",.1f") for row in rows
        ],
        "vendor": short,
        "speed-up": [_number(row.speedup, ".2f") for row in rows],
        "TFLOP/s": [_rate(row.tflops) for row in rows],
        "floor us": [_number(row.floor_us, ",.1f") for row in rows],
    }
    if len(vendors) < 2:
        del columns["vendor"]
    if kind:
        del columns["signature"]
    if all(problem.count == 1 for problem in problems):
        del columns["count"]
    columns = _fitted(columns, "best instance", signatures, ("shape", "TFLOP/s", "floor us"))
    styles = ["red" * any(row.status not in PASSING for row in report.rows) for report in reports]
    _print_columns(columns, styles, last_text="best instance")
    winners = [report.best for report in reports if report.best]
    vendor = " and ".join(vendors)
    if speedups := [row.speedup for row in winners if row.speedup]:
        click.echo(
            f"speed-up over {vendor}: geometric mean {statistics.geometric_mean(speedups):.3f},"
            f" faster on {sum(speedup > 1 for speedup in speedups)} of {len(speedups)}"
        )
    if timed := [row for row in winners if row.time_us]:
        click.echo(_weighted_total(timed, len(reports), vendor))
    _print_gain(reports)
    _print_footnotes(winners)


def _print_gain(reports: Sequence[Report]) -> None:
    rows = [row for report in reports for row in report.rows]
    gains = [gain for report in reports if (gain := report.gain)]
    if not gains or words_of(rows[0].settings).get("search") != "tune":
        return
    tried = sum(row.pool == TUNED_POOL for row in rows)
    if not tried:
        click.echo("tuning had no unregistered built-in instance to try")
        return
    mean = "geometric mean " * (len(gains) > 1)
    wins = f", faster on {sum(g > 1 for g in gains)} of {len(gains)}" * (len(gains) > 1)
    click.echo(
        f"tuning tried {tried:,} more instances; speed-up over the best registered:"
        f" {mean}{statistics.geometric_mean(gains):.3f}{wins}"
    )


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
    if waived := next((row.waived for row in rows if row.waived), None):
        click.echo(f"waived checks: {waived}")
