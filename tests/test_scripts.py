"""scripts/ckprof and scripts/test in a fresh clone, offline, from a Python that has it all."""

import importlib.util
import os
import sys
from pathlib import Path

import pytest

from support import copy_checkout, run

OFFLINE = {
    "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
    "PIP_NO_INDEX": "1",
    # pip reads this one backwards: 0 turns the isolation off.
    "PIP_NO_BUILD_ISOLATION": "0",
}
SHAPE = "N,C,K,filter,input\n1,4,4,3x3,8x8\n"


@pytest.fixture
def environment(tmp_path):
    """The set-up script of a copy of the checkout, as a module."""
    path = copy_checkout(tmp_path) / "scripts" / "environment.py"
    spec = importlib.util.spec_from_file_location("environment", path)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def test_the_first_use_sets_up_and_later_ones_only_run(tmp_path):
    clone = copy_checkout(tmp_path / "a clone")
    (clone / "tests").mkdir()
    (clone / "tests" / "test_two.py").write_text("def test_a(): pass\ndef test_b(): assert False\n")

    def script(name, *arguments, **options):
        return run(clone / "scripts" / name, *arguments, cwd=tmp_path, env=OFFLINE, **options)

    # An attempt that pip cannot finish, with a package left half unpacked.
    config = (clone / "setup.cfg").read_text()
    (clone / "setup.cfg").write_text(config.replace("click>=", "click>=999"))
    failed = script("ckprof", "--version")
    assert (failed.code, failed.stdout) == (1, "")
    assert "the next run will try again" in failed.stderr
    (packages,) = clone.glob(".venv/lib/*/site-packages")
    (packages / "rich-99.dist-info").mkdir()
    (clone / "setup.cfg").write_text(config)

    first = script("ckprof", "shapes", "-", stdin=SHAPE)
    assert first.code == 0, first.stderr
    assert first.stdout.startswith("name,") and first.stdout.count("\n") == 2
    assert "using the torch of" in first.stderr
    assert [path.name[:7] for path in packages.glob("*.dist-info")] == ["ckprof-"]

    (tmp_path / "here.csv").write_text(SHAPE)
    again = script("ckprof", "shapes", "here.csv")
    assert again.code == 0 and "set-up" not in again.stderr
    assert script("ckprof", "shapes", "absent.csv").code == 2

    # The command runs the clone's source, not the ckprof beside the borrowed torch.
    (clone / "instances" / "configs" / "cpu.conf").write_text("cpu_taps\n")
    names = script("ckprof", "instances", "--device", "cpu").stdout.split()
    assert {name.split("-")[0] for name in names} == {"cpu_taps"}

    tested = script("test", "-n0", "-k", "test_a")
    assert tested.code == 0, tested.stdout + tested.stderr
    assert "1 passed, 1 deselected" in tested.stdout


@pytest.mark.parametrize(
    ("present", "nvidia", "expected"),
    [
        ({"torch", "triton"}, True, []),
        ({"torch"}, False, ["triton==3.6.0"]),
        (set(), False, ["torch==2.13.0", "triton==3.6.0"]),
        (set(), True, ["torch>=2.11", "torch<2.17"]),
    ],
)
@pytest.mark.skipif(sys.platform != "linux", reason="Triton is for Linux")
def test_only_a_missing_torch_or_triton_is_installed(
    environment, monkeypatch, present, nvidia, expected
):
    asked = []

    def has(module):
        # A CUDA build of torch brings its Triton.
        return module in present or "torch>=2.11" in asked

    monkeypatch.setattr(environment, "has", has)
    monkeypatch.setattr(environment, "has_nvidia_gpu", lambda: nvidia)
    monkeypatch.setattr(environment, "install", lambda *lines: asked.extend(lines))
    environment.install_requirements(["test"])
    assert [line for line in asked if line.startswith(("torch", "triton"))] == expected
    assert any(line.startswith("pytest") for line in asked)


def test_the_set_up_is_redone_only_when_something_changed(environment, monkeypatch):
    attempts, sites = [], []

    def make_venv(sites):
        environment.PYTHON.parent.mkdir(parents=True, exist_ok=True)
        environment.PYTHON.touch()

    def interrupt(packages):
        raise KeyboardInterrupt

    def installs(*extras):
        attempts.clear()
        environment.ensure(list(extras))
        return attempts

    monkeypatch.setattr(environment, "make_venv", make_venv)
    monkeypatch.setattr(environment, "sites_with_torch", lambda: list(sites))
    monkeypatch.setattr(environment, "install_requirements", attempts.append)
    monkeypatch.setattr(environment, "install_checkout", lambda packages: None)
    assert installs() == [[]]
    assert installs() == []
    assert installs("test") == [["test"]]
    assert installs() == []
    with (environment.ROOT / "setup.cfg").open("a") as config:
        config.write("# changed\n")
    assert installs() == [["test"]]

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(environment, "install_checkout", interrupt)
        installs("lint")
    assert installs() == [[]]

    # An environment with a torch is activated, then left, then its torch is removed.
    record = environment.ROOT / "other" / "torch-2.11.0+rocm.dist-info"
    record.mkdir(parents=True)
    sites.append(str(record.parent))
    assert installs() == [[]]
    sites.clear()
    assert installs() == []
    record.rmdir()
    assert installs() == [[]]


def test_a_torch_that_the_user_put_in_the_venv_is_kept(environment, capsys):
    own = environment.VENV / "lib" / f"python3.{sys.version_info.minor}" / "site-packages"
    for name in ("torch", "pip"):
        (own / name).mkdir(parents=True)
    assert environment.make_venv(["/elsewhere"]) == own
    assert sorted(path.name for path in own.iterdir()) == ["pip", "torch"]
    assert f"using the torch in {own}" in capsys.readouterr().err
