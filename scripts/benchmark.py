"""Sweep suites, and sum up the speed of the winners and the cost of the sweep."""

import contextlib
import math
import os
import statistics
import sys
import tempfile
import time
from pathlib import Path

import click
import pandas
import psutil

from ckprof.profiler import read_results

_POLL_S = 0.25


def run_watched(command: list[str], environment: dict[str, str]) -> tuple[int, float, int]:
    """The exit status, the seconds taken, and the most memory that any one process held."""
    started, peak = time.monotonic(), 0
    process = psutil.Popen(command, env=environment)
    while True:
        with contextlib.suppress(psutil.NoSuchProcess):
            for member in (process, *process.children(recursive=True)):
                peak = max(peak, member.memory_info().rss)
        with contextlib.suppress(psutil.TimeoutExpired):
            return process.wait(_POLL_S), time.monotonic() - started, peak


def summary(rows: pandas.DataFrame) -> list[str]:
    failed = rows[~rows.status.isin(["ok", "unverified"])]
    lines = [f"{(rows.status == 'ok').sum()} rows verified, {len(failed)} failed"]
    winners = rows[(rows.best == 1) & rows.speedup.notna()]
    for (direction, dtype), best in winners.groupby(["direction", "dtype"]):
        subsets = {"all": best, "K not divisible by 8": best[(best.K > 1) & (best.K % 8 != 0)]}
        for label, subset in subsets.items():
            if len(subset):
                worst = subset.sort_values("speedup").iloc[0]
                shares = (subset.floor_us / subset.time_us).dropna()
                share = statistics.geometric_mean(shares) if len(shares) else math.nan
                lines.append(
                    f"{direction} {dtype}, {label}: {len(subset)} shapes,"
                    f" speed-up {statistics.geometric_mean(subset.speedup):.3f},"
                    f" worst {worst.speedup:.2f} ({worst['name']}), {share:.0%} of the roofline"
                )
    return lines


@click.command(context_settings={"ignore_unknown_options": True})
@click.option("--suite", "suites", multiple=True, default=["retinanet"], help="Or a file. Repeats.")
@click.option("--empty-compile-cache", is_flag=True, help="Compile every kernel afresh.")
@click.option(
    "--into",
    type=click.Path(file_okay=False, path_type=Path),
    default="benchmark-results",
    help="Where each suite's CSV goes (default benchmark-results).",
)
@click.argument("options", nargs=-1, type=click.UNPROCESSED, metavar="[SWEEP OPTIONS]")
def main(
    suites: tuple[str, ...], empty_compile_cache: bool, into: Path, options: tuple[str, ...]
) -> None:
    """Run `ckprof sweep` on each suite (default retinanet). Means are geometric."""
    into.mkdir(parents=True, exist_ok=True)
    worst_status = 0
    for suite in suites:
        path = into / f"{Path(suite).stem}-{time.strftime('%Y%m%d-%H%M%S')}.csv"
        command = [sys.executable, "-P", "-m", "ckprof.profiler", "sweep", suite, *options]
        with tempfile.TemporaryDirectory() as cache:
            environment = os.environ | ({"TRITON_CACHE_DIR": cache} if empty_compile_cache else {})
            status, seconds, peak = run_watched([*command, "--csv", str(path)], environment)
        if status not in (0, 1) or not path.exists():
            sys.exit(status)
        worst_status = max(worst_status, status)
        cost = f"{seconds:.0f} s, largest process {peak / 1e9:.1f} GB, rows in {path}"
        for line in (*summary(read_results(path)), cost):
            click.echo(f"{suite}: {line}")
    sys.exit(worst_status)


if __name__ == "__main__":
    main()
