"""Run the command as a user does, and read what it wrote."""

import csv
import io
import os
import shutil
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parent.parent
PLUGINS = ROOT / "tests" / "plugins"
PACKAGES = ("ops", "instances", "profiler")
COMMAND = (sys.executable, "-m", "ckprof.profiler")
NO_GPU = {"CUDA_VISIBLE_DEVICES": "", "HIP_VISIBLE_DEVICES": ""}


class Run(NamedTuple):
    code: int
    stdout: str
    stderr: str


def run(*command, stdin="", cwd=None, env=None, timeout_s=600):
    """Any program. `env` adds to this process's variables, and None removes one."""
    variables = {**os.environ, **(env or {})}
    done = subprocess.run(
        list(map(str, command)),
        input=stdin,
        cwd=cwd,
        env={name: str(value) for name, value in variables.items() if value is not None},
        timeout=timeout_s,
        capture_output=True,
        encoding="utf-8",
        check=False,
    )
    return Run(done.returncode, done.stdout, done.stderr)


def ckprof(*arguments, **options):
    """The command, in a process of its own. It takes the options of `run`."""
    return run(*COMMAND, *arguments, **options)


def csv_rows(source):
    """The rows of a Path, or of CSV text, as dicts of strings."""
    text = source.read_bytes().decode() if isinstance(source, Path) else source
    return list(csv.DictReader(io.StringIO(text.removeprefix("\ufeff"), newline="")))


def by_instance(source):
    """The result rows of one problem, by instance name."""
    rows = csv_rows(source)
    named = {row["instance"]: row for row in rows}
    assert len(named) == len(rows), "an instance has several rows"
    return named


def without(folder, *modules):
    """An `env` in which no process, a worker included, can import these modules."""
    lines = ["import sys", *(f"sys.modules[{module!r}] = None" for module in modules)]
    (folder / "sitecustomize.py").write_text("\n".join(lines))
    return {"PYTHONPATH": os.pathsep.join(filter(None, [str(folder), os.getenv("PYTHONPATH")]))}


def copy_checkout(target):
    """All that a fresh clone needs in order to install, with uncommitted changes."""
    for name in (*PACKAGES, "scripts"):
        shutil.copytree(ROOT / name, target / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("setup.cfg", "pyproject.toml", "README.md", ".gitignore"):
        shutil.copy(ROOT / name, target)
    return target
