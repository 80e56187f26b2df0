"""Rows of one file come from one version of the code."""

import importlib
import shutil
import sys

import pytest

from ckprof.profiler.core.settings import Selection
from ckprof.profiler.selection import fingerprint as module
from ckprof.profiler.selection.fingerprint import changed_code, fingerprint
from support import NO_GPU, PLUGINS, ckprof, csv_rows, run
from sweeping import ONE_THREAD, assert_each_once, shapes_file, sweep

FILES = {
    "mine.py": "import far, packaged\nSOURCE = 'csrc/conv.cu'\ndef late():\n    import beside\n",
    "beside.py": "",
    "csrc/conv.cu": "",
    "own.conf": "",
    "notes.py": "",
    "src/far.py": "import farther\n",
    "src/farther.py": "",
    "site-packages/packaged.py": "import its_dependency\n",
    "site-packages/its_dependency.py": "",
}


def checkout(folder):
    for name, text in FILES.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    return folder


def code_of(folder):
    loaded = ("far", "farther", "packaged", "its_dependency")
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(folder / "src")
        patch.syspath_prepend(folder / "site-packages")
        for name in loaded:
            importlib.import_module(name)
    chosen = Selection((), plugins=(folder / "mine.py",), configs=(folder / "own.conf",))
    code = fingerprint(chosen, loaded)
    for name in loaded:
        del sys.modules[name]
    return code


@pytest.mark.parametrize("name", FILES)
def test_an_edit_changes_the_code_if_the_kernels_use_the_file(tmp_path, name):
    original, edited = checkout(tmp_path / "a"), checkout(tmp_path / "b")
    (edited / name).write_text(FILES[name] + "# edited\n")
    expected = {"own.conf": "a config file", "notes.py": "", "site-packages/its_dependency.py": ""}
    changed = changed_code(code_of(original), code_of(edited))
    assert changed == expected.get(name, "a plugin or a file that it uses")


@pytest.mark.parametrize("name", ["gemm/kernel.py", "configs/tile.conf"])
def test_an_edit_to_a_built_in_kernel_or_pool_changes_the_code(tmp_path, monkeypatch, name):
    copy = shutil.copytree(module.instances.__path__[0], tmp_path / "instances")
    before = fingerprint(Selection(()), ())
    monkeypatch.setattr(module.instances, "__path__", [str(copy)])
    assert fingerprint(Selection(()), ()) == before
    (copy / name).parent.mkdir(exist_ok=True)
    (copy / name).write_text("# edited\n")
    assert "ckprof's own kernels" in changed_code(before, fingerprint(Selection(()), ()))


def test_an_edited_module_stops_a_restarted_worker_and_cannot_be_resumed(tmp_path):
    (tmp_path / "far").mkdir()
    (tmp_path / "mine.py").write_text("import gated\n")
    kernel = tmp_path / "far" / "gated.py"
    edit = "        Path(__file__).write_text(Path(__file__).read_text() + '# edited')\n"
    crash = "        os._exit(1)\n"
    kernel.write_text((PLUGINS / "gated.py").read_text().replace(crash, edit + crash))
    (tmp_path / "p2.crash").touch()
    results = tmp_path / "all.csv"
    arguments = sweep(shapes_file(tmp_path, 3), "--csv", results, plugin=tmp_path / "mine.py")
    env = {**ONE_THREAD, "GATES": tmp_path, "PYTHONPATH": kernel.parent}
    stopped = ckprof(*arguments, env=env)
    assert stopped.code == 1 and "a new worker would run other code" in stopped.stderr
    assert_each_once(results, 1)
    refused = ckprof(*arguments, "--resume", env=env)
    assert refused.code == 2 and "before a change in a plugin" in refused.stderr
    assert_each_once(results, 1)


SCRIPT = """
from ckprof.instances import Instance, register
from ckprof.profiler import profile

class Mine(Instance):
    name = "mine"

    def prepare(self, problem, x, w, y, **more):
        return lambda: y.copy_((x[:, :, None] * w).sum(3) * FACTOR)

register(Mine())
options = dict(dtype="fp32", family="plugin", cache="hot", vendor=False)
profile("N=1 C=4 K=4 input=8 filter=1", csv="all.csv", resume=True, **options)
"""


def test_a_scripts_own_kernels_resume_until_they_are_edited(tmp_path):
    def script(factor):
        (tmp_path / "script.py").write_text(SCRIPT.replace("FACTOR", factor))
        return run(sys.executable, "script.py", cwd=tmp_path, env=ONE_THREAD | NO_GPU)

    first, again, edited = script("1"), script("1"), script("2")
    assert (first.code, again.code) == (0, 0), first.stderr + again.stderr
    assert "1 problems are done" in again.stderr
    assert edited.code == 1 and "before a change in a plugin" in edited.stderr
    assert [row["status"] for row in csv_rows(tmp_path / "all.csv")] == ["ok"]
