"""The summary under the table of winners."""

from ckprof.instances import Target
from ckprof.ops import Problem
from ckprof.profiler.cli.tables import print_winners
from ckprof.profiler.core.offers import Report
from ckprof.profiler.core.row import Result


def report(count, time_us, vendor_us, **fields):
    problem = Problem(N=count, K=1, C=1, filter=1, input=8, count=count, **fields)
    speedup = vendor_us and vendor_us / time_us
    row = Result(problem, "mine", best=True, time_us=time_us, vendor_us=vendor_us, speedup=speedup)
    return Report(problem, [], [row])


def printed(capsys, *reports):
    print_winners(reports, Target("cpu", "a CPU"))
    return capsys.readouterr().out


def test_the_total_weighs_each_problem_by_its_count(capsys):
    text = printed(capsys, report(100, 10, 20), report(1, 500, 250))
    assert "geometric mean 1.000" in text
    assert "count-weighted total: 1,500.0 us against 2,250.0 us for torch, speed-up 1.500\n" in text


def test_a_problem_without_a_vendor_time_is_in_neither_sum(capsys):
    text = printed(capsys, report(3, 10, 20), report(1, 500, None))
    assert "30.0 us against 60.0 us for torch, speed-up 2.000, over 1 of 2 problems\n" in text


def test_without_the_vendor_the_total_stands_alone(capsys):
    assert printed(capsys, report(3, 10, None)).endswith("count-weighted total: 30.0 us\n")


def test_rows_show_their_signatures_where_they_differ_and_names_are_not_markup(capsys):
    text = printed(capsys, report(1, 1, 1, name="[/b]"), report(1, 1, 1, dtype="fp16"))
    assert all(part in text for part in ("[/b]", "fwd 1d NHWGC bf16", "fwd 1d NHWGC fp16"))
