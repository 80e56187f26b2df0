"""A small sweep on the instances of plugins/gated.py, and the means to stop it half-way."""

import contextlib
import os
import subprocess
import time

import psutil
from click.testing import CliRunner

from ckprof.profiler.cli.main import main
from support import COMMAND, PLUGINS, Run, csv_rows

INSTANCES = ("plain", "gated")
# Threads that spin for a busy core make a tiny convolution take seconds.
ONE_THREAD = {"OMP_NUM_THREADS": "1"}


def shapes_file(folder, count):
    """Problems named p1, p2, ..."""
    rows = [f"p{n},{n},4,4,1,6x6\n" for n in range(1, count + 1)]
    path = folder / "shapes.csv"
    path.write_text("".join(["name,N,K,C,filter,input\n", *rows]))
    return path


def sweep(shapes, *more, plugin=PLUGINS / "gated.py", device=("--device", "cpu")):
    """The command's arguments."""
    words = ("sweep", shapes, "--dtype", "fp32", "--cache", "hot", "--plugin", plugin, *device)
    return [str(word) for word in (*words, "--family", "plugin", *more)]


def in_process(arguments):
    """The command in this process, where a test can stand in for what the machine lacks."""
    result = CliRunner().invoke(main, arguments, catch_exceptions=False)
    return Run(result.exit_code, result.stdout, result.stderr)


def assert_each_once(path, count):
    """Every problem has all its rows, whole and together, and one of them is best."""
    assert path.read_bytes().endswith(b"\n")
    rows = csv_rows(path)
    assert {(row["status"], row["format"]) for row in rows} == {("ok", "2")}
    names = [row["name"] for row in rows[:: len(INSTANCES)]]
    assert sorted(names) == sorted(f"p{n}" for n in range(1, count + 1))
    assert [(r["name"], r["instance"]) for r in rows] == [(n, i) for n in names for i in INSTANCES]
    assert [row["name"] for row in rows if row["best"] == "1"] == names


def wait_until(condition, what, patience_s=180):
    deadline = time.monotonic() + patience_s
    while not condition():
        assert time.monotonic() < deadline, f"gave up waiting until {what}"
        time.sleep(0.05)


def is_gone(process):
    try:
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def assert_all_end(processes):
    wait_until(lambda: all(map(is_gone, processes)), f"{processes} have ended", patience_s=30)


@contextlib.contextmanager
def held_at(problem, gates, arguments, env=None):
    """The running command, and the worker that is stuck in `problem`."""
    (gates / f"{problem}.hold").touch()
    held = gates / f"{problem}.held"
    with subprocess.Popen(
        [*COMMAND, *arguments],
        env={**os.environ, **ONE_THREAD, "GATES": str(gates), **(env or {})},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    ) as command:
        try:
            wait_until(lambda: held.exists() or command.poll() is not None, f"{problem} is reached")
            assert held.exists(), command.communicate()[1]
            yield command, psutil.Process(int(held.read_text()))
        finally:
            command.kill()
