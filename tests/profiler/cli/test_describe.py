"""`ckprof instances` and `ckprof device`."""

import re

import pytest

from ckprof.instances import by_name
from ckprof.instances.library.registry import registered
from ckprof.ops import Signature
from support import ckprof

ONE_SIGNATURE = ("--direction", "fwd", "--rank", "2", "--dtype", "fp16", "--layout", "nhwc")


def listed(*options):
    run = ckprof("instances", *options)
    assert run.code == 0, run.stderr
    return run.stdout.splitlines()


@pytest.mark.parametrize(
    ("option", "pool"),
    [*((f"--pool={p}", p) for p in ("classic", "tile", "tests")), ("--device=cpu", "cpu")],
)
def test_a_pool_is_listed_one_name_a_line(option, pool):
    wanted = [instance.name for instance in registered(pool, Signature(dtype="fp16"))]
    plain = [name for name in listed(*ONE_SIGNATURE, option) if not by_name(name).signature.fused]
    assert plain == wanted != []


def test_the_list_takes_the_filters_and_the_users_own_instances(tmp_path):
    (tmp_path / "mine.conf").write_text("gemm tile=16x16x16 stages=7\n")
    (tmp_path / "mine.py").write_text(
        "from ckprof.instances import register\nprint('loading')\n"
        "register('mine')(print)\nregister('backward', direction='bwd_data')(print)\n"
    )
    names = listed(
        *(*ONE_SIGNATURE, "--config", tmp_path / "mine.conf", "--plugin", tmp_path / "mine.py"),
        *("--family", "gemm", "--family", "plugin", "--exclude", "*-v*"),
    )
    assert names[-1] == "mine" and "gemm-fwd-2d-NHWGC-fp16-16x16x16-s7" in names
    assert all(name.startswith("gemm-") and "-v" not in name for name in names[:-1])


def test_device_shows_the_cpus_ceilings_and_checks_its_timer():
    run = ckprof("device", "--device", "cpu")
    assert run.stdout.startswith("device: CPU"), run.stderr
    assert float(re.search(r"matrix ceiling, fp32: (\S+) TFLOP/s", run.stdout)[1]) > 0
    verdicts = dict(re.findall(r"^(\w+).*? (ok|FAILED|skipped) ", run.stdout, re.MULTILINE))
    # On a busy machine the two clocks may well disagree about the copy.
    copy = verdicts.pop("copy")
    assert verdicts == {"empty": "ok", "cold": "ok", "CUPTI": "skipped"}
    assert run.code == (copy == "FAILED")
