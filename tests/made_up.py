"""Results with chosen times, and the commands that read results, run in this process."""

from dataclasses import replace

from click.testing import CliRunner

from ckprof.ops import Problem
from ckprof.profiler import Result
from ckprof.profiler.cli.main import main
from ckprof.profiler.core.csvtext import csv_lines
from ckprof.profiler.core.row import COLUMNS
from support import Run

CONDITIONS = {
    "device": "Card A",
    "cache": "cold",
    "settings": "pool=tile verify=1 time=1 vendor=1 cache=cold search=quick data=random seed=0",
    "versions": "ckprof=0.1.0 torch=2.11.0 cudnn=91900",
}


def problem(name="conv", **changes):
    sizes = {"N": 8, "K": 64, "C": 64, "filter": 3, "input": (56, 56), "left_pad": 1}
    return Problem(**sizes | changes, name=name)


def contest(problem, outcomes, **shared):
    """An outcome is a time, a status, or a dict of fields. The fastest is marked best."""
    rows = []
    for instance, outcome in outcomes.items():
        own = {str: {"status": outcome}, dict: outcome}.get(type(outcome), {"time_us": outcome})
        row = Result(problem, instance, instance.split("-")[0], "tile", 1, **CONDITIONS)
        row = replace(row, vendor_us=120, floor_us=10, command=f"ckprof --instance {instance}")
        if "time_us" in own:
            row = replace(row, noise_pct=0.2, samples=25, throttled=False)
        row = replace(row, **shared | own)
        if row.time_us:
            speedup = row.vendor_us and row.vendor_us / row.time_us
            row = replace(row, tflops=problem.flops / row.time_us / 1e6, speedup=speedup)
        rows.append(row)
    best = min((row for row in rows if row.time_us), key=lambda row: row.time_us, default=None)
    return [replace(row, best=row is best) for row in rows]


def unsupported(problem):
    return [Result(problem, status="unsupported", reason="K is odd", **CONDITIONS)]


def as_csv(rows):
    return csv_lines([COLUMNS, *(row.cells() for row in rows)])


def saved(path, rows):
    path.write_text(as_csv(rows), "utf-8", newline="")
    return path


def invoke(*arguments, stdin=None):
    done = CliRunner().invoke(main, list(map(str, arguments)), stdin, catch_exceptions=False)
    return Run(done.exit_code, done.stdout, done.stderr)
