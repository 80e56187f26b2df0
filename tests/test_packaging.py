"""The package, installed away from the checkout. Nothing here needs a network."""

import shutil
import sys

import pytest

from support import NO_GPU, PACKAGES, ckprof, copy_checkout, csv_rows, run


def succeed(*command, **options):
    done = run(*command, **options)
    assert done.code == 0, done.stdout + done.stderr
    return done.stdout


def pip(action, *arguments):
    offline = ("--no-deps", "--no-build-isolation", "--no-index")
    succeed(sys.executable, "-m", "pip", action, *offline, *arguments)


def files_in(folder):
    paths = (path for name in PACKAGES for path in (folder / name).rglob("*") if path.is_file())
    return {str(path.relative_to(folder)) for path in paths}


@pytest.fixture(scope="module", params=["wheel", "git"])
def installed(request, tmp_path_factory):
    """The directory that pip filled, and the files of the source, which is gone."""
    folder = tmp_path_factory.mktemp(request.param)
    source = copy_checkout(folder / "source")
    files = files_in(source)
    if request.param == "wheel":
        pip("wheel", "--wheel-dir", folder, source)
        (requirement,) = folder.glob("ckprof-*-py3-none-any.whl")
    else:
        if not shutil.which("git"):
            pytest.skip("needs git")
        git = ("git", "-C", source, "-c", "user.name=test", "-c", "user.email=test@localhost")
        for words in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "-m", "Source"]):
            succeed(*git, *words)
        requirement = f"git+{source.as_uri()}"
    pip("install", "--no-compile", "--target", folder / "site", requirement)
    shutil.rmtree(source)
    return folder / "site", files


def test_every_module_and_data_file_is_installed(installed):
    site, files = installed
    assert {"instances/configs/tile.conf", "profiler/shapes/suites/retinanet.csv"} < files
    assert {name for name in files_in(site / "ckprof") if "__pycache__" not in name} == files


def test_the_installed_command_has_the_suites_and_configs_and_profiles(installed, tmp_path):
    site, _ = installed
    # A user's own packages of the same names must not get in the way.
    for name in PACKAGES:
        (tmp_path / f"{name}.py").write_text("raise SystemExit('not ckprof')")
    options = {"cwd": tmp_path, "env": {"PYTHONPATH": site, **NO_GPU}}
    where = succeed(sys.executable, "-c", "import ckprof.ops as o; print(o.__file__)", **options)
    assert where.startswith(str(site))
    command = site / "bin" / "ckprof"
    assert len(csv_rows(succeed(command, "shapes", "retinanet", **options))) == 40
    assert succeed(command, "instances", **options) == ckprof("instances").stdout
    profile = ("--shape", "N=1 C=4 K=4 input=6x6 filter=3x3", "--cache", "hot", "--no-vendor")
    rows = csv_rows(succeed(command, "grouped_conv_fwd", *profile, "--csv", "-", **options))
    assert {row["status"] for row in rows} == {"ok"}
