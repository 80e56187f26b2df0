"""What may import what."""

import ast
import sys

import pytest

from ckprof.profiler.cli.main import main
from support import PACKAGES, ROOT, ckprof, run, without


def imports_of(path):
    """Every module that a file imports, inside functions too."""
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{path} has a relative import"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


@pytest.mark.parametrize("package", PACKAGES)
def test_imports_point_from_profiler_to_instances_to_ops(package):
    above = PACKAGES[PACKAGES.index(package) + 1 :]
    # Without the namespace, a package would be a second copy of itself, or a user's own.
    banned = tuple(f"{name}." for name in (*PACKAGES, *(f"ckprof.{name}" for name in above)))
    found = [(p, f"{name}.") for p in (ROOT / package).rglob("*.py") for name in imports_of(p)]
    assert any(name.startswith("ckprof.ops.") for _, name in found)
    assert [(path, name) for path, name in found if name.startswith(banned)] == []


@pytest.fixture(scope="module")
def light(tmp_path_factory):
    return without(tmp_path_factory.mktemp("light"), "torch", "triton", "pandas", "numpy")


def test_the_top_help_lists_every_command_without_torch_or_pandas(light):
    helped = ckprof("--help", env=light)
    assert (helped.code, helped.stderr) == (0, "")
    assert [name for name in main.commands if name not in helped.stdout.split()] == []


@pytest.mark.parametrize(
    ("arguments", "text"),
    [
        ("--version", "version 0."),
        ("grouped_conv_fwd --help", "DTYPE LAYOUT INDEX VERIFY INIT LOG TIME"),
        ("sweep -h", "--timeout"),
        ("shapes retinanet", "name,"),
        ("instances", "gemm-fwd-2d-NHWGC-bf16"),
    ],
)
def test_what_runs_nothing_needs_neither_torch_nor_pandas(light, arguments, text):
    answer = ckprof(*arguments.split(), env=light)
    assert answer.code == 0, answer.stderr
    assert text in answer.stdout


def test_problems_and_instances_are_built_without_torch(light):
    script = (
        "from ckprof.ops import Problem\n"
        "from ckprof.instances import Gemm, build\n"
        "problem = Problem(N=1, C=8, K=8, input=(4, 4), filter=3)\n"
        "print(problem.output, build(problem.signature, Gemm(tile=(64, 64, 32))).name)"
    )
    assert run(sys.executable, "-c", script, env=light).stdout.startswith("(2, 2) gemm-fwd-2d")
    assert run(sys.executable, "-c", "import torch", env=light).code == 1
