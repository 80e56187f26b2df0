"""Run Nsight Compute on one launch alone. The device's clocks are left as they are."""

import csv
import os
import pickle
import re
import shutil
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

from ckprof.ops import InputError
from ckprof.profiler.core.offers import Candidates
from ckprof.profiler.core.settings import Settings
from ckprof.profiler.measure.outcomes import Failure

_PROGRAM = (sys.executable, "-P", "-m", "ckprof.profiler.inspection.alone")
# Releases from 2025 on hold the tensor cores' clock too, unless they are told not to.
_BOOST = "--pipeline-boost-state"
_REPORT = "launch.ncu-rep"


@dataclass(frozen=True)
class NsightReport:
    """Its details page, each kernel's metrics in base units, and the file for its viewer."""

    text: str
    kernels: list[dict[str, float | str]]
    files: dict[str, bytes]


def find_ncu() -> str:
    toolkit = Path(os.environ.get("CUDA_HOME") or "/usr/local/cuda", "bin")
    if found := shutil.which("ncu") or shutil.which("ncu", path=toolkit):
        return found
    raise InputError(f"--ncu needs Nsight Compute, and `ncu` is neither on PATH nor in {toolkit}")


def profiled(ncu: str, candidates: Candidates, key: str, settings: Settings) -> NsightReport:
    """The candidate of this `key`, in a process that launches nothing else while it is watched."""
    options = ["--clock-control", "none", "--profile-from-start", "off", "--set", "detailed"]
    options += [_BOOST, "dynamic"] if _BOOST in _output(ncu, "--help") else []
    options += ["--cache-control", "all" if settings.cache == "cold" else "none"]
    with tempfile.TemporaryDirectory(prefix="ckprof-") as folder:
        job, report = Path(folder, "job"), Path(folder, _REPORT)
        job.write_bytes(pickle.dumps((candidates, key, settings)))
        said = _output(ncu, *options, "--export", report, *_PROGRAM, job)
        if not report.exists():
            raise Failure("crashed", f"Nsight Compute wrote no report: {_cause_in(said)}")
        table = _output(ncu, "--import", report, "--page", "raw", "--csv", "--print-units", "base")
        files = {_REPORT: report.read_bytes()}
        return NsightReport(_output(ncu, "--import", report), metrics_in(table), files)


def _output(*command: str | Path) -> str:
    done = subprocess.run(
        command,
        # Its numbers follow the locale.
        env=os.environ | {"TRITON_INTERPRET": "0", "LC_NUMERIC": "C"},
        stdin=subprocess.DEVNULL,
        capture_output=True,
        encoding="utf-8",
        errors="replace",
        check=False,
    )
    if done.returncode:
        raise Failure("crashed", f"Nsight Compute failed: {_cause_in(done.stdout, done.stderr)}")
    return done.stdout


def _cause_in(stdout: str, stderr: str = "") -> str:
    """Its own errors, such as the lack of permission to read counters, and the program's last."""
    errors = re.findall(r"==(?:ERROR|WARNING)== *(.+)", f"{stdout}\n{stderr}")
    last = [line for line in stderr.splitlines()[-1:] if not line.startswith("==")]
    return " ".join([*errors, *last]) or "it gave no reason"


def metrics_in(table: str) -> list[dict[str, float | str]]:
    rows = csv.DictReader(line for line in table.splitlines() if line.startswith('"'))
    # The row under the header has the units.
    return [{name: _value(text) for name, text in row.items()} for row in rows if row["ID"]]


def _value(text: str) -> float | str:
    is_number = re.fullmatch(r"-?\d+(,\d{3})*(\.\d+)?", text)
    return float(text.replace(",", "")) if is_number else text
