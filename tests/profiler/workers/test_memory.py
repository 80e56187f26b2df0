"""A worker keeps nothing of the problems that it has finished."""

import random
import statistics

import psutil

from ckprof.ops import Problem
from ckprof.profiler.core.settings import Selection, Settings
from ckprof.profiler.run import search
from ckprof.profiler.run.session import Session

# Each has over a megabyte of tensors and guards, and is large enough for oneDNN to plan for.
PROBLEMS = [
    Problem(N=2, K=k, C=c, filter=3, input=(20, 20), left_pad=1, dtype="fp32")
    for k in range(20, 40)
    for c in range(20, 30)
]
random.Random(0).shuffle(PROBLEMS)


def test_a_workers_memory_is_flat_over_200_shapes(monkeypatch):
    monkeypatch.setattr(search, "_MOST_SAMPLES", 5)
    before = set(psutil.Process().children())
    settings = Settings(Selection(("classic",), ("*cpu_im2col*",)), "cpu", cache="hot")
    with Session(settings, cores=1) as session:
        started = set(psutil.Process().children()) - before
        worker = max(started, key=lambda process: process.memory_info().rss)
        megabytes = []
        for report in session.run(PROBLEMS):
            assert report.best.status == "ok" and report.best.vendor_us
            megabytes.append(worker.memory_info().rss / 1e6)
    assert len(megabytes) == 200
    assert statistics.median(megabytes[-20:]) - statistics.median(megabytes[60:80]) < 6
