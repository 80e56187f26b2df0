"""Run a command in the checkout's .venv, which is made or brought up to date first.

Usage: python3 environment.py EXTRA[,EXTRA]|- COMMAND...

Nothing that is installed is ever deleted, and a torch or Triton that is there is never replaced:
a ROCm or CUDA build is its owner's choice, and goes with the Triton that came with it.
"""

# An old Python must get as far as finding a newer one.
from __future__ import annotations

import configparser
import fcntl
import importlib.util
import json
import os
import re
import shutil
import site
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
VENV = ROOT / ".venv"
PYTHON = VENV / "bin" / "python"
# Written last, so that it is absent after an interrupted attempt.
STAMP = VENV / "ckprof-ready.json"
OLDEST_PYTHON = (3, 11)
# torch 2.16 brings Triton 3.9, the newest that the kernels are tested on.
TORCH_WITH_TESTED_TRITON = "torch<2.17"
# The pair that the tests are run with on a machine that has no GPU.
TORCH_WITHOUT_GPU = "torch==2.13.0"
TRITON_WITHOUT_GPU = "triton==3.6.0"


def say(text: str) -> None:
    print(f"ckprof set-up: {text}", file=sys.stderr)


def python(*arguments: str | Path) -> None:
    """Run .venv's Python. Stdin and stdout belong to the command that comes after the set-up."""
    command = [PYTHON, "-P", *arguments]
    if subprocess.run(command, stdin=subprocess.DEVNULL, stdout=sys.stderr).returncode:
        say("failed, as shown above; the next run will try again")
        sys.exit(1)


def install(*arguments: str | Path) -> None:
    # Byte-compiling all of torch takes longer than installing it, and little of it is imported.
    options = ("--quiet", "--disable-pip-version-check", "--no-compile")
    python("-m", "pip", "install", *options, *arguments)


def has(module: str) -> bool:
    probe = f"import importlib.util, sys; sys.exit(not importlib.util.find_spec({module!r}))"
    return subprocess.run([PYTHON, "-P", "-c", probe]).returncode == 0


def has_nvidia_gpu() -> bool:
    return Path("/dev/nvidiactl").exists() or bool(shutil.which("nvidia-smi"))


def requirements(extras: list[str]) -> dict[str, list[str]]:
    """What setup.cfg asks for, by distribution."""
    config = configparser.ConfigParser(interpolation=None)
    config.read(ROOT / "setup.cfg")
    lists = [config["options"]["install_requires"]]
    lists += [config["options.extras_require"].get(extra, "") for extra in extras]
    wanted: dict[str, list[str]] = {}
    for line in filter(None, "\n".join(lists).splitlines()):
        wanted.setdefault(re.split(r"[^\w.-]", line)[0], []).append(line)
    return wanted


def sites_with_torch() -> list[str]:
    """This Python's package directories, if it has a torch and is not .venv's own."""
    if Path(sys.prefix).resolve() == VENV.resolve() or not importlib.util.find_spec("torch"):
        return []
    sites = {*site.getsitepackages(), site.getusersitepackages()}
    return [path for path in sys.path if path in sites]


def torch_is_recent() -> bool:
    from importlib.metadata import version

    found, (needed, *_) = version("torch"), requirements([])["torch"]
    have, need = ([int(n) for n in re.findall(r"\d+", text)[:2]] for text in (found, needed))
    if have < need:
        say(f"leaving this Python's torch {found} alone, because ckprof needs {needed}")
    return have >= need


def make_venv(sites: list[str]) -> Path:
    """Returns its package directory, which sees `sites` too unless it holds a torch itself."""
    import venv

    if sites and (own := next(VENV.glob("lib/*/site-packages/torch"), None)):
        say(f"using the torch in {own}; delete {VENV} to use this Python's instead")
        sites = []
    elif sites and not torch_is_recent():
        sites = []
    if sites or not PYTHON.exists():
        # Borrowed packages were built for this interpreter.
        for link in VENV.glob("bin/python*"):
            link.unlink()
        venv.create(VENV, symlinks=True)
    probe = "import sysconfig; print(sysconfig.get_path('purelib'))"
    packages = Path(subprocess.check_output([PYTHON, "-P", "-c", probe], text=True).strip())
    if sites:
        say(f"using the torch of {sys.executable}")
        # --system-site-packages would not see into another virtual environment.
        lines = (f"import site; site.addsitedir({path!a})\n" for path in sites)
        (packages / "ckprof-borrowed.pth").write_text("".join(lines))
    # pip writes INSTALLER once a package is whole, but trusts a record that lacks it.
    for record in packages.glob("*.dist-info"):
        if not (record / "INSTALLER").exists():
            shutil.rmtree(record)
    if not has("pip"):
        python("-m", "ensurepip")
    return packages


def install_requirements(extras: list[str]) -> None:
    wanted = requirements(extras)
    torch, triton = wanted.pop("torch"), wanted.pop("triton", None)
    others = [line for lines in wanted.values() for line in lines]
    if not has("torch"):
        if Path("/dev/kfd").exists():
            say(f"for an AMD GPU, install a ROCm build of torch in {VENV}; pip's default has none")
        others += [*torch, TORCH_WITH_TESTED_TRITON] if has_nvidia_gpu() else [TORCH_WITHOUT_GPU]
    say("installing the requirements, which can take a few minutes")
    install(*others)
    # By module, because ROCm's Triton has another distribution name.
    if triton and sys.platform == "linux" and not has("triton"):
        install(TRITON_WITHOUT_GPU)


def install_checkout(packages: Path) -> None:
    # An isolated build would download setuptools again, and a GPU machine may have no network.
    install("setuptools>=70.1")
    install("--no-deps", "--no-build-isolation", "--editable", ROOT)
    # An editable install's import hook is invisible to mypy, and loses to a borrowed ckprof.
    (packages / "ckprof").mkdir(exist_ok=True)
    for name in ("ops", "instances", "profiler"):
        link = packages / "ckprof" / name
        link.unlink(missing_ok=True)
        link.symlink_to(ROOT / name)


def ensure(extras: list[str]) -> None:
    with (ROOT / "setup.cfg").open(encoding="utf-8") as config:
        # Two first uses at once must not both install.
        fcntl.flock(config, fcntl.LOCK_EX)
        try:
            done = json.loads(STAMP.read_text())
        except (OSError, ValueError):
            done = {"extras": [], "sites": []}
        sites = sites_with_torch()
        # Leaving an environment does not take away the torch that was borrowed from it.
        still_there = any(next(Path(path).glob("torch[-.]*"), None) for path in done["sites"])
        wanted = {
            "root": str(ROOT),
            "setup.cfg": config.read(),
            "extras": sorted({*done["extras"], *extras}),
            "sites": sites or (done["sites"] if still_there else []),
        }
        if done != wanted or not PYTHON.exists():
            say(f"preparing {VENV}")
            STAMP.unlink(missing_ok=True)
            packages = make_venv(sites)
            install_requirements(wanted["extras"])
            install_checkout(packages)
            STAMP.write_text(json.dumps(wanted))


def main() -> None:
    if sys.version_info < OLDEST_PYTHON:
        for minor in range(OLDEST_PYTHON[1], 20):
            newer = shutil.which(f"python3.{minor}")
            if newer:
                os.execv(newer, [newer, *sys.argv])
        sys.exit(f"ckprof needs Python 3.11 or later, and python3 is {sys.version.split()[0]}")
    extras, *command = sys.argv[1:]
    # pip compiled nothing, so without a cache every worker process would compile torch again.
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    try:
        ensure([] if extras == "-" else extras.split(","))
    except KeyboardInterrupt:
        say("interrupted; the next run will finish it")
        sys.exit(130)
    os.environ["PATH"] = f"{PYTHON.parent}{os.pathsep}{os.environ['PATH']}"
    os.execvp(command[0], command)


if __name__ == "__main__":
    main()
