"""What may import what."""

import ast
import graphlib
import sys

import pytest

from ckprof.profiler.cli.main import main
from support import PACKAGES, ROOT, ckprof, run, without

# Lowest first.
LAYERS = {
    "instances": ["core", "planning", "runtime", "device", "kernels", "library"],
    "profiler": [
        *("core", "ckprofiler", "shapes", "results", "measure", "selection", "workers", "run"),
        *("spread", "sweep", "inspection", "compare", "report", "shortlist", "tracing"),
        *("store", "serving", "api", "compiling", "cli"),
    ],
}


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


def modules_of(folder):
    """Each module of the project under this folder, and the others that it imports."""

    def name_of(path):
        return ".".join(["ckprof", *path.relative_to(ROOT).with_suffix("").parts])

    known = {name_of(path): path for package in PACKAGES for path in (ROOT / package).rglob("*.py")}
    return {
        name: {m for found in imports_of(path) for m in (found, found.rpartition(".")[0])}
        & {*known}
        for name, path in known.items()
        if path.is_relative_to(ROOT / folder) and not path.name.startswith("__")
    }


@pytest.mark.parametrize("package", LAYERS)
def test_a_folder_imports_none_that_is_above_it(package):
    def layer(name):
        return LAYERS[package].index(name.split(".")[2])

    modules = modules_of(package)
    upward = [(a, b) for a in modules for b in modules[a] & {*modules} if layer(b) > layer(a)]
    assert upward == [] and {*map(layer, modules)} == set(range(len(LAYERS[package])))


@pytest.mark.parametrize("package", PACKAGES)
def test_no_modules_import_each_other_in_a_circle(package):
    modules = modules_of(package)
    assert {*graphlib.TopologicalSorter(modules).static_order()} >= {*modules}


def test_the_command_does_not_import_the_python_api():
    """The layers forbid only the reverse."""
    api, cli = modules_of("profiler/api"), modules_of("profiler/cli")
    assert api and cli and not {name for imported in cli.values() for name in imported} & {*api}


def test_no_family_is_anothers_library():
    modules = modules_of("instances/kernels")
    presets = [f"ckprof.instances.kernels.hopper.{name}." for name in ("wavelet", "fitted")]
    for name, imported in modules.items():
        for other in imported & {*modules}:
            assert name.split(".")[3] == other.split(".")[3], (name, other)
            assert all(name.startswith(p) for p in presets if other.startswith(p)), (name, other)


def test_planning_and_every_familys_rules_need_neither_torch_nor_triton(light):
    planning = ", ".join(modules_of("instances/planning"))
    script = f"import ckprof.instances.library.families, {planning}"
    assert run(sys.executable, "-c", script, env=light).code == 0
