"""`profile`, from a notebook and from a script. tests/test_guides.py runs more scripts."""

import inspect
import linecache
import re
import shutil

import pandas
import pytest
import torch

from ckprof.instances.library import plugins
from ckprof.ops import InputError, Problem
from ckprof.profiler import profile, read_results
from ckprof.profiler.cli.main import main
from support import ROOT, run

PROBLEM = Problem(N=1, C=4, K=4, input=(6, 6), filter=3, name="=first")

HELPER_CELL = """
import triton
import triton.language as tl
from ckprof.instances import register

@triton.jit
def product(a, b):
    return {}
"""
KERNEL_CELL = """
STEP = 1

@triton.jit
def scale(x, w, y, step: tl.constexpr = STEP):
    at = tl.program_id(0) * step
    tl.store(y + at, product(tl.load(x + at), tl.load(w)))

@register("mine")
def mine(problem, x, w, y):
    scale[(y.numel(),)](x, w, y)
"""


@pytest.fixture
def notebook(monkeypatch, capsys):
    """Runs cells as IPython does: their source is in no file, and stdout is no file either."""
    monkeypatch.setattr(plugins, "_registered", {})
    names = {"__name__": "__main__"}

    def run_cell(text):
        name = f"<cell {len(linecache.cache)}>"
        monkeypatch.setitem(linecache.cache, name, (len(text), None, text.splitlines(True), name))
        exec(compile(text, name, "exec"), names)
        return names

    return run_cell


def test_the_keywords_are_the_commands_options_and_the_table_is_its_file(tmp_path, capsys):
    table = profile(
        [PROBLEM, "N=1 C=4 K=8 input=6x6 filter=1 name=line", PROBLEM],
        device=torch.device("cpu"),
        dtype=[torch.float32, "fp16"],
        layout="NCHW",
        batch=2,
        exclude=["cpu_taps*", "cpu_pointwise*"],
        vendor=False,
        cache="hot",
        label="--a label",
        csv=tmp_path / "all.csv",
    )
    assert sorted(zip(table.name, table.dtype, table["count"], strict=True)) == [
        (name, dtype, count)
        for name, count in (("=first", 2), ("line", 1))
        for dtype in ("fp16", "fp32")
    ]
    shared = table[["N", "layout", "family", "status", "best", "cache", "label"]].drop_duplicates()
    assert shared.values.tolist() == [[2, "NGCHW_GKCYX", "cpu_im2col", "ok", 1, "hot", "--a label"]]
    assert table.vendor_us.isna().all()
    pandas.testing.assert_frame_equal(table, read_results(tmp_path / "all.csv"), rtol=1e-4)
    assert capsys.readouterr().out == ""


def test_the_documented_keywords_are_those_of_profile_and_of_the_command():
    keywords = set(inspect.signature(profile).parameters) - {"problems"}
    options = {parameter.name for parameter in main.commands["sweep"].params}
    assert keywords == options - {"sources", "lines", "list_instances"}
    table = (ROOT / "docs/python.md").read_text().partition("| what | keywords |")[2]
    assert keywords == set(re.findall(r"`(\w+)[`=]", table.partition("\n\n")[0]))
    with pytest.raises(TypeError, match="dtypes"):
        profile(PROBLEM, dtypes="fp16")


def test_a_notebooks_triton_kernel_competes_as_it_was_last_edited(notebook):
    for product in ("a + b", "a * b"):
        notebook(HELPER_CELL.format(product))
        notebook(KERNEL_CELL)
    shape = "N=1 C=1 K=1 input=2x3 filter=1 dtype=fp32"
    table = profile(shape, device="interpreter", family="plugin")
    assert table[["instance", "status", "reason"]].values.tolist() == [["mine", "ok", ""]]


def test_a_kernel_that_cannot_travel_is_refused_with_the_way_out(notebook):
    notebook(
        "import threading, ckprof.instances\nlock = threading.Lock()\n"
        "ckprof.instances.register('locked')(lambda *operands: lock)"
    )
    with pytest.raises(InputError, match=r"\(locked\) cannot be sent .*plugin="):
        profile(PROBLEM)


@pytest.mark.parametrize(
    ("problems", "options", "message"),
    [
        ([], {}, "no problems"),
        ("retinanett", {}, "no such file: retinanett"),
        ("N=1 C=4", {}, "K, filter, input must be given"),
        (torch.nn.Conv2d(1, 1, 1), {}, "not Conv2d; trace gives"),
        (pandas.DataFrame({"N": [1]}), {}, "takes no table"),
        (PROBLEM, {"device": "gpu"}, "unknown device 'gpu'"),
        (PROBLEM, {"dtype": torch.float64}, "unknown data type 'float64'"),
        (PROBLEM, {"cache": "warm"}, "cache.*'warm' is not one of"),
        (PROBLEM, {"batch": 0}, "batch.*0 is not in the range"),
        (PROBLEM, {"batch": 2.5}, "batch.*2.5 is not a whole number"),
        (PROBLEM, {"timeout": float("nan")}, "timeout must be a positive"),
        (PROBLEM, {"plugin": "absent.py"}, "absent.py.* does not exist"),
        (PROBLEM, {"split_k": 4}, "split-k is for gradients"),
        (PROBLEM, {"csv": __file__}, "exists"),
        (PROBLEM, {"devices": [0, 0]}, "names a GPU twice"),
        (PROBLEM, {"device": "interpreter"}, "interpreter gets bf16 wrong"),
    ],
)
def test_a_bad_argument_raises_before_any_work(problems, options, message):
    with pytest.raises(InputError, match=message):
        profile(problems, **options)


C_SOURCE = """
struct Sizes { int pixels; float unit[1]; };
int scale(const float *x, const float *w, float *y, struct Sizes *sizes) {
    for (int i = 0; i < sizes->pixels; i++) y[i] = x[i] * w[0] * sizes->unit[0] * %d;
    return 0;
}
"""
CTYPES_CELL = """
import ctypes
from ckprof.instances import register

class Sizes(ctypes.Structure):
    _fields_ = [("pixels", ctypes.c_int), ("unit", ctypes.c_float * 1)]

library = ctypes.CDLL("./scale.so")
scale = library.scale
scale.argtypes = [ctypes.c_void_p] * 3 + [ctypes.POINTER(Sizes)]

@register("by_library")
def by_library(problem, x, w, y):
    library.scale(x.data_ptr(), w.data_ptr(), y.data_ptr(), Sizes(y.numel(), (1,)))

@register("by_function")
def by_function(problem, x, w, y):
    scale(x.data_ptr(), w.data_ptr(), y.data_ptr(), Sizes(y.numel(), (1,)))
"""


@pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")
def test_a_notebooks_ctypes_kernel_competes_and_its_library_counts_as_its_code(
    notebook, tmp_path, monkeypatch
):
    def build(factor):
        done = run("cc", "-shared", "-fPIC", "-xc", "-o", "scale.so", "-", stdin=C_SOURCE % factor)
        assert done.code == 0, done.stderr

    monkeypatch.chdir(tmp_path)
    build(1)
    notebook(CTYPES_CELL)
    shape = "N=1 C=1 K=1 input=2x3 filter=1 dtype=fp32"
    options = {"device": "cpu", "family": "plugin", "cache": "hot", "csv": "all.csv"}
    table = profile(shape, **options)
    assert table[["instance", "status", "reason"]].values.tolist() == [
        ["by_library", "ok", ""],
        ["by_function", "ok", ""],
    ]
    build(2)
    with pytest.raises(InputError, match="a plugin or a file that it uses"):
        profile(shape, resume=True, **options)


def test_an_autotuned_kernel_is_verified_in_the_interpreter_and_says_so_on_a_cpu(notebook):
    notebook(HELPER_CELL.format("a * b"))
    tuned = "@triton.autotune([triton.Config({'step': n}) for n in (1, 0)], key=[])\n@triton.jit"
    notebook(KERNEL_CELL.replace("@triton.jit", tuned))
    shape = "N=1 C=1 K=1 input=2x3 filter=1 dtype=fp32"
    assert profile(shape, device="interpreter", family="plugin").status.tolist() == ["ok"]
    if not torch.cuda.is_available():
        [reason] = profile(shape, device="cpu", family="plugin", cache="hot").reason
        assert reason.startswith("a Triton kernel needs a GPU; --device interpreter")
