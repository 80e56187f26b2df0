"""The baseline and the floor: right under any switch, named, and never lost silently."""

import json
from dataclasses import replace
from types import SimpleNamespace

import pynvml
import pytest
import torch
from made_up import as_csv, contest, invoke, problem
from torch.utils._python_dispatch import TorchDispatchMode

from ckprof.instances import Target
from ckprof.instances.kernels.vendor import Vendor
from ckprof.instances.library.registry import CPU_POOL, registered
from ckprof.ops import Problem
from ckprof.ops.gradients import gradient
from ckprof.ops.reference import convolve
from ckprof.profiler.cli.tables import print_ranking, print_winners
from ckprof.profiler.core.offers import Report
from ckprof.profiler.measure.device import Device
from definition import each_direction, operands
from support import COMMAND, ckprof, csv_rows, run

SHAPE = "N=2 C=32 K=32 input=12x12 filter=3x3"
SWITCHES = [
    "pass",
    "b.fp32_precision = 'tf32'",
    "b.fp32_precision = 'bf16'",
    "b.fp32_precision = 'ieee'; b.cudnn.conv.fp32_precision = 'tf32'",
    "b.cudnn.conv.fp32_precision = 'ieee'",
    "b.cudnn.fp32_precision = 'tf32'; b.mkldnn.conv.fp32_precision = 'bf16'",
    "b.cudnn.allow_tf32 = False; b.cuda.matmul.allow_tf32 = True",
    "torch.set_float32_matmul_precision('medium')",
]
# Each starts from torch's defaults, which no setter can bring back.
UNDER_EACH = """
import json, os, sys, torch
from ckprof.ops.precision import fp32_precision
b = torch.backends
def read():
    return [s.fp32_precision for s in (b.cudnn.conv, b.cuda.matmul, b.mkldnn.conv, b.mkldnn.matmul)]
def state():
    found = read()
    for old in ("b.cudnn.allow_tf32", "b.cuda.matmul.allow_tf32"):
        try:
            found.append(eval(old))
        except RuntimeError:
            found.append("raises")
    before = b.fp32_precision
    for b.fp32_precision in ("ieee", "tf32", before):
        found += read()
    return found
for line in sys.argv[1:]:
    if not os.fork():
        exec(line)
        seen = [state()]
        for tf32 in (False, True):
            with fp32_precision(tf32):
                seen.append(read())
        print(json.dumps([*seen, state()]), flush=True)
        os._exit(0)
    os.wait()
"""
PLUGIN = """
import os, torch
from ckprof.instances import register
b = torch.backends
{}
register("idle", supports=lambda problem: False)(print)
"""


def profiled(folder, code, *options):
    (folder / "mine.py").write_text(PLUGIN.format(code))
    done = ckprof(
        *("sweep", "--plugin", folder / "mine.py", "--csv", "-", *options),
        env={"XDG_CACHE_HOME": folder, "PYTORCH_MIOPEN_SUGGEST_NHWC": None},
    )
    assert done.code == 0, done.stderr
    return done, csv_rows(done.stdout)


def test_precision_is_set_whatever_was_switched_and_is_put_back():
    done = run(COMMAND[0], "-c", UNDER_EACH, *SWITCHES)
    assert len(done.stdout.splitlines()) == len(SWITCHES), done.stderr
    for before, full, tf32, after in map(json.loads, done.stdout.splitlines()):
        assert (full, tf32) == (["ieee"] * 4, ["tf32", "tf32", "ieee", "ieee"])
        assert after == before


@each_direction
def test_the_reference_the_baseline_and_cpu_instances_multiply_in_all_of_fp32(direction):
    # Only some CPUs act on the switch, so this looks at what the operations are told.
    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            if "convolution" in str(func) or "bmm" in str(func):
                seen.append({onednn.conv.fp32_precision, onednn.matmul.fp32_precision})
            return func(*args, **kwargs or {})

    onednn = torch.backends.mkldnn
    sizes = Problem(N=2, C=4, K=4, input=(6, 6), filter=3, dtype="fp32", direction=direction)
    x, w, y = operands(sizes)
    a, b, _ = sizes.signature.by_role((x, w, y))
    pool = registered(CPU_POOL, sizes.signature)
    instance = next(each for each in pool if not each.why_not(sizes, Target("cpu", "CPU")))
    for work in (
        lambda: convolve(sizes, x, w, y) if direction == "fwd" else gradient(sizes, a, b),
        Vendor().prepare(sizes, x, w, y),
        instance.prepare(sizes, x, w, y),
    ):
        seen = []
        with torch.backends.flags(fp32_precision="bf16"), Watch():
            work()
            assert onednn.conv.fp32_precision == "bf16"
        assert seen and all(told == {"ieee"} for told in seen)


def test_a_plugins_switches_cost_neither_the_baseline_nor_the_floor(tmp_path):
    code = """b.fp32_precision = 'bf16'; b.cuda.matmul.fp32_precision = 'tf32'
b.mkldnn.enabled = False
assert os.environ['PYTORCH_MIOPEN_SUGGEST_NHWC'] == '1'"""
    done, rows = profiled(tmp_path, code, "--shape", SHAPE, "--dtype", "fp32", "--device", "cpu")
    assert "warning" not in done.stderr
    assert all(row["vendor_us"] and row["floor_us"] for row in rows)
    if torch.backends.mkldnn.is_available():
        assert rows[0]["vendor_note"] == "oneDNN"


def test_a_baseline_and_a_floor_that_fail_are_reported(tmp_path):
    code = """from ckprof.instances.kernels.vendor import Vendor
Vendor.prepare = lambda *_, **__: {}['no plan']
torch.mm = lambda *_: 1 / 0"""
    done, rows = profiled(tmp_path, code, "--shape", SHAPE, "--dtype", "fp32", "--device", "cpu")
    assert "has no baseline: crashed: KeyError: 'no plan'" in done.stderr
    assert "has no floor: ZeroDivisionError" in done.stderr
    assert rows[0]["vendor_note"].startswith("crashed: KeyError")
    assert "; no floor: ZeroDivisionError" in rows[0]["vendor_note"]


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")
@each_direction
@pytest.mark.parametrize("sizes", [{"N": 1, "input": (4, 4)}, {"N": 4, "input": (40, 40)}])
def test_the_library_that_is_named_is_the_one_that_runs(sizes, direction, capfd):
    sizes = Problem(C=8, K=8, filter=3, dtype="fp32", direction=direction, **sizes)
    with torch.backends.mkldnn.verbose(torch.backends.mkldnn.VERBOSE_ON):
        Vendor().prepare(sizes, *operands(sizes))()
    ran = "oneDNN" if ",convolution," in capfd.readouterr().out else "torch's own kernel"
    assert Vendor().library(sizes, torch.device("cpu")) == ran
    assert (ran == "oneDNN") == (sizes.N > 1)


def test_tables_and_the_report_name_each_baseline(tmp_path, capsys):
    dense = contest(problem("dense"), {"k": 60}, vendor_note="cuDNN")
    own = contest(problem("own", N=2), {"k": 60}, vendor_note="torch's own kernel; a remark")
    reports = [Report(rows[0].problem, [], rows) for rows in (dense, own)]
    print_ranking(reports[1], Target("cuda", "Card A"))
    assert "\ntorch's own kernel: 120.0 us; a remark\n" in capsys.readouterr().out
    print_winners(reports, Target("cuda", "Card A"))
    text = capsys.readouterr().out
    assert "speed-up over cuDNN and torch's own kernel: " in text
    lines = {line.split()[0]: line.split() for line in text.splitlines() if line.split()}
    assert "cuDNN" in lines["dense"] and "torch" in lines["own"]
    (tmp_path / "own.csv").write_text(as_csv(own))
    page = invoke("report", tmp_path / "own.csv", "-o", "-").stdout
    assert "s own kernel" in page and "over cuDNN" not in page


@pytest.mark.parametrize("offered", [["Event"], ["Throttle"], []])
def test_throttling_is_read_by_whichever_call_nvml_has(offered, monkeypatch):
    for word in ("Event", "Throttle"):
        name = f"nvmlDeviceGetCurrentClocks{word}Reasons"
        monkeypatch.delattr(pynvml, name, raising=False)
        if word in offered:
            monkeypatch.setattr(pynvml, name, lambda handle: 0x04, raising=False)
    assert Device.throttled(SimpleNamespace(_nvml="a handle")) == bool(offered)


@pytest.mark.gpu
def test_on_the_card_nvml_answers_under_the_new_name():
    assert pynvml.nvmlDeviceGetCurrentClocksEventReasons(Device("cuda")._nvml) >= 0


@pytest.mark.gpu
@each_direction
def test_on_the_card_the_library_that_is_named_is_the_one_that_runs(direction):
    depthwise = Problem(G=32, N=4, C=1, K=1, input=(28, 28), filter=3, direction=direction)
    named = set()
    for layout in ("NHWGC", "NGCHW_GKCYX"):
        for dtype in ("fp16", "fp32"):
            sizes = replace(depthwise, layout=layout, dtype=dtype)
            launch = Vendor().prepare(sizes, *(tensor.cuda() for tensor in operands(sizes)))
            launch()
            with torch.profiler.profile() as trace:
                launch()
                torch.cuda.synchronize()
            own = any("native::" in e.name and "conv_depthwise" in e.name for e in trace.events())
            library = Vendor().library(sizes, torch.device("cuda"))
            assert (library == "torch's own kernel") == own, sizes
            named.add(library)
    assert len(named) == 2


@pytest.mark.gpu
@pytest.mark.parametrize("asked", ["tf32", "ieee"])
def test_on_the_card_only_the_type_decides_on_tf32(asked, tmp_path):
    code = f"b.fp32_precision = b.cudnn.conv.fp32_precision = '{asked}'"
    done, rows = profiled(
        *(tmp_path, code, "--shape", "N=32 C=256 K=256 input=32x32 filter=3x3", "--no-verify"),
        *("--dtype", "fp32,tf32", "--device", "cuda", "--family", "gemm"),
    )
    assert "warning" not in done.stderr
    fp32, tf32 = (next(row for row in rows if row["dtype"] == name) for name in ("fp32", "tf32"))
    for column in ("vendor_us", "floor_us"):
        assert float(fp32[column]) > 1.5 * float(tf32[column]), column
