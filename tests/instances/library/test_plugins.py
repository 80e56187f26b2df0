"""Registering a user's own kernels, and loading the files that do."""

import sys
from dataclasses import replace

import pytest

from ckprof.instances import Target, register
from ckprof.instances.library import plugins
from ckprof.ops import InputError, Problem

CPU = Target("cpu", "CPU")
PROBLEM = Problem(N=1, C=1, K=1, input=(4, 4), filter=1)
HEAD = "from ckprof.instances import Instance, by_name, register\n"


@pytest.fixture
def load(tmp_path, monkeypatch):
    monkeypatch.setattr(plugins, "_registered", {})
    monkeypatch.setattr(plugins, "_loaded", {})
    monkeypatch.setattr(sys, "path", list(sys.path))

    def load(text, name="mine.py"):
        (tmp_path / name).write_text(HEAD + text)
        return plugins.load_plugin(tmp_path / name)

    return load


def test_a_function_is_offered_plain_problems_of_its_direction_that_it_supports(load):
    (mine,) = load("register('mine', supports=lambda problem: problem.G == 1)(print)")
    assert (mine.name, mine.family, mine.deterministic) == ("mine", "plugin", False)
    assert mine.why_not(PROBLEM, CPU) is None
    assert "supports function" in mine.why_not(replace(PROBLEM, G=2), CPU)
    assert "registered for fwd" in mine.why_not(replace(PROBLEM, direction="bwd_data"), CPU)
    assert "fused" in mine.why_not(replace(PROBLEM, fused="relu"), CPU)


def test_a_function_is_called_by_the_launch_and_not_before(load):
    (mine,) = load("@register('mine')\ndef mine(problem, x, w, y): y.append((problem, x, w))")
    y = []
    launch = mine.prepare(PROBLEM, "x", "w", y)
    assert y == []
    launch()
    assert y == [(PROBLEM, "x", "w")]


def test_a_decorated_function_stays_callable(load):
    assert register("mine")(len) is len


def test_each_file_gives_its_own_instances_and_runs_once(load, tmp_path):
    (tmp_path / "beside_the_plugin.py").write_text("NAME = 'first'")
    first = load("import beside_the_plugin as b\nregister(b.NAME)(print)", "a.py")
    second = load("register('second')(print)\nregister('third')(print)", "b.py")
    assert [[i.name for i in each] for each in (first, second)] == [["first"], ["second", "third"]]
    assert plugins.load_plugin(tmp_path / "a.py") == first


def test_what_a_plugin_prints_as_it_loads_stays_out_of_the_results(load, capsys):
    load("print('hello')\nregister('mine')(print)")
    assert capsys.readouterr() == ("", "hello\n")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("x = 1", "registers no instance"),
        ("\nimport absent_module", "mine.py:3: ModuleNotFoundError: .*absent_module"),
        ("def (", r"SyntaxError: .*line 2"),
        ("raise SystemExit(3)", "mine.py:2: SystemExit"),
        ("register('a')(print)\nregister('a')(print)", "mine.py:3: .*already registered"),
        ("@register\ndef mine(): ...", "register takes an Instance object or a name"),
        ("register('a', direction='up')(print)", "unknown direction 'up'"),
        ("register(' ')(print)", "printable name"),
        ("register('mine ')(print)", "has spaces around it"),
        ("register(' mine')(print)", "has spaces around it"),
        ("register('a\\nb')(print)", "printable name"),
        ("register('12')(print)", "reads as an index"),
        ("register(by_name('cpu_taps-fwd-2d-NHWGC-fp16'), supports=print)", "in why_not"),
    ],
)
def test_a_broken_plugin_is_refused_with_its_line_and_cause(load, text, message):
    with pytest.raises(InputError, match=message):
        load(text)


def test_a_plugin_that_failed_halfway_loads_once_it_is_mended(load):
    with pytest.raises(InputError, match="ZeroDivisionError"):
        load("register('mine')(print)\n1 / 0")
    assert [instance.name for instance in load("register('mine')(print)")] == ["mine"]
