import pytest
from made_up import problem

from ckprof.profiler import Result
from ckprof.profiler.results.junit import junit_of_rows

junitparser = pytest.importorskip("junitparser")


def read_back(rows):
    (suite,) = junitparser.JUnitXml.fromstring(junit_of_rows(rows).encode())
    return suite


def test_a_junit_parser_sees_which_instances_failed_and_how():
    statuses = ["wrong", "crashed", "timeout", "no_memory"]
    suite = read_back(
        [
            Result(problem(), "good", best=True, time_us=12.5),
            Result(problem(), "unchecked", status="unverified"),
            *(Result(problem(), s, status=s, reason="why", command="ckprof x") for s in statuses),
            Result(problem(K=3), status="unsupported", reason="odd K"),
        ]
    )
    assert (suite.tests, suite.failures, suite.skipped) == (7, 5, 1)
    good, unchecked, *failed = suite
    assert good.is_passed and good.system_out == "12.50 us, the best"
    assert isinstance(unchecked.result[0], junitparser.Skipped)
    assert all(isinstance(case.result[0], junitparser.Failure) for case in failed)
    assert [case.result[0].type for case in failed] == [*statuses, "unsupported"]
    assert failed[0].result[0].text == "why\nrepeat with: ckprof x"


def test_problems_of_one_name_are_different_cases():
    problems = [problem(), problem(K=4), problem(dtype="fp16")]
    problems += [problem(fused=f"leaky_relu:alpha={alpha}") for alpha in (0.1, 0.2)]
    suite = read_back([Result(each, "kernel") for each in problems])
    assert len({(case.classname, case.name) for case in suite}) == 5


def test_markup_and_control_characters_stay_text():
    name = '<a b="c">&amp;]]>卷积'
    (case,) = read_back([Result(problem(name), "k", status="crashed", reason="\x1b[31m\x00\udcff")])
    assert case.classname.startswith(name)
    assert case.result[0].message == r"\x1b[31m\x00\udcff"
