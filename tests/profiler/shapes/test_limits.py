"""The limits of a source, and the cost of a long one."""

import os
import time
import tracemalloc

import pytest

from ckprof.ops import InputError
from ckprof.profiler import read_shapes
from ckprof.profiler.shapes import limits
from support import ROOT

ONE = "ic4oc6ih8kh3"
CALL = "{} MIOpen(HIP): Command [LogCmdConvolution] ./bin/MIOpenDriver convfp16 -n {} -F 1 -t 1\n"


def test_a_huge_file_is_refused_unread(saved):
    path = saved(ONE)
    os.truncate(path, limits.SOURCE_BYTES + 1)
    with pytest.raises(InputError, match="larger than the limit of 2,000,000,000 bytes"):
        read_shapes(path)


def test_a_pipe_is_refused_once_it_passes_the_limit(shapes, monkeypatch):
    monkeypatch.setattr(limits, "SOURCE_BYTES", 100)
    assert "stdin is larger than the limit" in shapes("-", stdin=f"{ONE}\n" * 10).stderr


def test_a_line_may_reach_the_limit_but_not_pass_it(read):
    longest = "." * limits.LINE_CHARACTERS
    assert len(read(f"{ONE}\n{longest}\n")) == 1
    for line in (f"{longest}.", f"{longest[1:]}\\\n..."):
        with pytest.raises(InputError, match="list:2: the line is longer than the limit"):
            read(f"{ONE}\n{line}\n")


def test_too_many_problems_are_refused_at_the_first_one_over(read, shapes, monkeypatch):
    monkeypatch.setattr(limits, "PROBLEMS", 3)
    with pytest.raises(InputError, match="list:4: there are more distinct problems than the limit"):
        read("".join(f"mb{n}{ONE}\n" for n in range(1, 9)))
    assert "than the limit of 3" in shapes("--shape", ONE, "--dtype=fp16,fp32,bf16,int8").stderr


def test_includes_may_nest_to_the_limit_but_no_deeper(saved):
    paths = [saved(f"--batch={n - 1}" if n else ONE, str(n)) for n in range(18)]
    assert len(read_shapes(paths[limits.INCLUDE_DEPTH])) == 1
    with pytest.raises(InputError, match="deeper than the limit of 16"):
        read_shapes(paths[limits.INCLUDE_DEPTH + 1])


def test_includes_that_multiply_are_refused(saved, monkeypatch):
    monkeypatch.setattr(limits, "INCLUDES", 100)
    paths = [saved(f"--batch={n - 1} " * 10 if n else ONE, str(n)) for n in range(12)]
    with pytest.raises(InputError, match="more files than the limit"):
        read_shapes(paths[-1])


def test_the_manual_states_the_limits():
    manual = (ROOT / "docs" / "shapes.md").read_text(encoding="utf-8")
    for name in set(filter(str.isupper, dir(limits))) - {"HEADER_LINES", "REMEMBERED"}:
        assert f"| {getattr(limits, name):,} |" in manual


def test_a_log_is_never_held_in_memory(saved):
    noise = "MIOpen(HIP): " + "trace " * 300 + "\n"
    path = saved("".join(CALL.format(n, n % 5 + 1) + noise for n in range(5000)))
    tracemalloc.start()
    try:
        problems = read_shapes(path)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert [problem.count for problem in problems] == [1000] * 5
    assert peak < path.stat().st_size / 4


def test_ten_times_the_problems_cost_about_ten_times_as_much(saved):
    def cost(count):
        path = saved("".join(CALL.format(n, n + 1) for n in range(count)))
        start = time.process_time()
        assert len(read_shapes(path)) == count
        return time.process_time() - start

    # A busy machine can add a factor of three; a quadratic cost would show as 100.
    assert any(cost(3000) < 30 * cost(300) for _ in range(3))
