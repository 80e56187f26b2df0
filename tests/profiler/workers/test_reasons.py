"""A failed row's reason starts with the root cause, and says where it is."""

import pytest

from ckprof.profiler.workers.reasons import diagnostic_in, reason_of
from support import by_instance, ckprof

KERNELS = """
import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from ckprof.instances import register
import beside

@triton.jit
def innermost(p, FAULT: tl.constexpr):
    tl.static_assert(FAULT != 0, "the tile is too wide")
    if FAULT == 1:
        tl.store(p, missing)
    tl.store(p + tl.arange(0, 3), 0)

@triton.jit
def middle(p, FAULT: tl.constexpr):
    innermost(p, FAULT)

@triton.jit
def kernel(p, FAULT: tl.constexpr):
    middle(p, FAULT)

def compiles(fault):
    source = triton.compiler.ASTSource(kernel, {"p": "*fp32", "FAULT": "constexpr"}, {(1,): fault})
    triton.compile(source, GPUTarget("cuda", 90, 32))

for fault, name in enumerate(["asserts", "misspells", "misuses"]):
    register(name)(lambda *_, fault=fault: compiles(fault))
register("in_torch")(lambda problem, x, w, y: x.view(7, 11, 13))
register("in_helper")(beside.fails)

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon._runtime import GluonASTSource

@gluon.jit
def too_few_warps(p):
    gl.store(p + gl.arange(0, 128, gl.BlockedLayout([1], [32], [2], [0])), 0)

@register("in_a_pass")
def in_a_pass(*tensors):
    triton.compile(GluonASTSource(too_few_warps, {"p": "*fp32"}), GPUTarget("cuda", 90, 32))
"""


def test_a_plugins_error_gives_its_cause_then_its_place(tmp_path):
    pytest.importorskip("triton")
    plugin = tmp_path / "mine.py"
    plugin.write_text(KERNELS)
    (tmp_path / "beside.py").write_text("def fails(*tensors):\n    return {}['tile']\n")
    run = ckprof(
        *("sweep", "--shape", "N=1 C=4 K=4 input=6x6 filter=3x3", "--device", "cpu", "--csv", "-"),
        *("--plugin", plugin, "--family", "plugin", "--no-vendor"),
    )
    reasons = {name: row["reason"] for name, row in by_instance(run.stdout).items()}
    for name, cause, line in [
        ("asserts", "CompileTimeAssertionFailure: the tile is too wide", "tl.static_assert("),
        ("misspells", "NameError: missing is not defined", "tl.store(p, missing)"),
        ("misuses", "ValueError: arange's range must be a power of 2", "tl.store(p + tl.arange"),
    ]:
        assert reasons[name].startswith(f"{cause} (compiling `{line}"), reasons[name]
        assert reasons[name].endswith(f"` in innermost, at {plugin}:25)")
    assert reasons["in_a_pass"].startswith("Result has an invalid layout"), reasons["in_a_pass"]
    assert f"(at {plugin}:38); RuntimeError" in reasons["in_a_pass"]
    assert reasons["in_torch"].startswith("RuntimeError: ")
    assert reasons["in_torch"].endswith(f"(at {plugin}:29)")
    assert reasons["in_helper"] == f"KeyError: 'tile' (at {tmp_path / 'beside.py'}:2)"


@pytest.mark.parametrize(
    ("printed", "cause"),
    [
        (
            "a.py:3:1: warning: slow\nk.py:12:8: error: no such layout\nk.py:1:0: error: Failures",
            "no such layout (at k.py:12)",
        ),
        (
            "stderr:\nptxas /t/a.ptx, line 9; error   : Bad op\nptxas fatal   : End",
            "Bad op",
        ),
        ("LLVM ERROR: Cannot select\n", "LLVM ERROR: Cannot select"),
        ("python: A.cpp:5: void f(): Assertion `n > 0' failed.", "Assertion `n > 0' failed."),
        ("k.py:3: DeprecationWarning: an error: soon", None),
    ],
)
def test_the_first_error_that_a_compiler_prints_is_the_cause(printed, cause):
    assert diagnostic_in(printed) == cause


def test_a_long_message_keeps_both_its_ends():
    reason = reason_of(ValueError(f"first {'x' * 5000} last"))
    assert reason.startswith("ValueError: first") and reason.endswith("last") and len(reason) < 450
