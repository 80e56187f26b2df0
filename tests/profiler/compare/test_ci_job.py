"""The script of docs/compare.md, run on pull requests as the workflow there runs it."""

import os
import re
import shlex

import pytest

from support import COMMAND, NO_GPU, ROOT, csv_rows, run

KERNEL = """import os, time
from ckprof.instances import register

@register("{name}")
def kernel(problem, x, w, y):
    {first}
    y.copy_((x[:, :, None] * w).sum(3) * {factor})
"""
# A CPU that other tests share drifts by far more than 5%, so each test sets the threshold.
CKPROF = f"""#!/bin/sh
case $1 in
    sweep) set -- "$@" --cache hot --no-vendor $MORE ;;
    compare | report) set -- "$@" --threshold $THRESHOLD ;;
esac
exec {shlex.join(COMMAND)} "$@"
"""
OUTPUTS = ("summary.md", "compare.xml", "report.html")


def kernel(name="mine", first="pass", factor=1):
    return KERNEL.format(name=name, first=first, factor=factor)


@pytest.fixture
def job(tmp_path):
    """Its folder has the files of an earlier job that passed, as a runner's has."""

    def job(base, head, more="", threshold=1e9):
        manual = (ROOT / "docs" / "compare.md").read_text("utf-8")
        (script,) = re.findall(r"```sh\n(#!/bin/sh.*?)```", manual, re.DOTALL)
        (step,) = re.findall(r"- run: (.*kernels.sh)", manual)
        files = dict.fromkeys((*OUTPUTS, "base.csv", "head.csv"), "PASS")
        files |= {"base/kernels.py": base, "head/kernels.py": head, "head/ci/kernels.sh": script}
        files["head/shapes.csv"] = (
            "name,N,K,C,filter,input,dtype\nx,1,4,4,1,8,fp32\ny,2,4,4,1,8,fp32"
        )
        for name, text in (files | {"bin/ckprof": CKPROF}).items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            if text:
                (tmp_path / name).write_text(text)
        (tmp_path / "bin" / "ckprof").chmod(0o755)
        path = os.pathsep.join([str(tmp_path / "bin"), os.environ["PATH"]])
        env = NO_GPU | {"PATH": path, "OMP_NUM_THREADS": 1, "MORE": more, "THRESHOLD": threshold}
        done = run("sh", "-ec", step, cwd=tmp_path, env=env)
        written = (tmp_path / name for name in OUTPUTS)
        return done, {path.name: path.read_text("utf-8") for path in written if path.exists()}

    return job


def test_the_pull_request_that_first_adds_the_kernels_passes(job, tmp_path):
    done, files = job(None, kernel())
    assert done.code == 0, done.stderr
    assert files["summary.md"].startswith("### ckprof: PASS: no regression\n")
    assert "2 problems:" in files["summary.md"] and 'failures="0"' in files["compare.xml"]
    mine = [row for row in csv_rows(tmp_path / "head.csv") if row["instance"] == "mine"]
    assert [row["status"] for row in mine] == ["ok", "ok"]


def test_a_first_kernel_that_is_wrong_fails(job):
    done, files = job(None, kernel(factor=2))
    assert done.code == 1, done.stderr
    assert "Newly wrong, crashed or timed out (2)**\n\n- `mine on x`" in files["summary.md"]
    assert 'name="mine"' in files["compare.xml"] and "newly wrong" in files["report.html"]


def test_a_kernel_that_was_renamed_and_made_slower_fails(job):
    slow = kernel("renamed", first="time.sleep(0.02)")
    done, files = job(kernel(), slow, "--family plugin", threshold=500)
    assert done.code == 1, done.stderr
    assert files["summary.md"].startswith("### ckprof: FAIL: 2 slower")


# After a crash on the first problem no new worker loads, so the run stops with exit status 1.
STOPS = kernel(first="problem.N == 2 or (open(__file__ + '.gone', 'w'), os._exit(1))") + (
    "\nassert not os.path.exists(__file__ + '.gone')"
)


@pytest.mark.parametrize(
    ("base", "head"),
    [(kernel(), "import os; os._exit(1)"), (STOPS, STOPS)],
    ids=["before any row", "half-way on both sides"],
)
def test_a_sweep_that_stops_fails_the_job_and_leaves_no_earlier_pass(job, base, head):
    done, files = job(base, head, "--family plugin")
    assert done.code == 2 and "did not finish" in done.stderr
    assert not any("PASS" in text for text in files.values())
