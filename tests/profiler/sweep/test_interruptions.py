"""Whatever stops a sweep, no process stays behind and --resume completes the same files."""

import signal
import sys
from xml.etree import ElementTree

import psutil
import pytest

from support import COMMAND, ckprof, csv_rows, run
from sweeping import ONE_THREAD, assert_all_end, assert_each_once, held_at, shapes_file, sweep

# A write past this limit stops half-way and fails, as it does on a full disk.
LIMITED = """import os, resource, sys
resource.setrlimit(resource.RLIMIT_FSIZE, (int(sys.argv[1]),) * 2)
os.execv(sys.argv[2], sys.argv[2:])"""


def test_one_file_is_completed_across_ctrl_c_kill_9_and_a_full_disk(tmp_path):
    results, best, junit = (tmp_path / name for name in ("all.csv", "best.csv", "junit.xml"))
    arguments = sweep(shapes_file(tmp_path, 6), "--csv", results, "--best-csv", best)
    env = {**ONE_THREAD, "GATES": tmp_path}

    def cases():
        return len(list(ElementTree.parse(junit).iter("testcase")))

    with held_at("p2", tmp_path, [*arguments, "--junit", str(junit)]) as (command, worker):
        assert_each_once(results, 1)
        rival = ckprof(*arguments, "--resume", env=env)
        assert rival.code == 2 and "another ckprof is writing" in rival.stderr
        started = psutil.Process(command.pid).children(recursive=True)
        command.send_signal(signal.SIGINT)
        stderr = command.communicate(timeout=60)[1]
    assert command.returncode == 130 and "Traceback" not in stderr
    assert_all_end([worker, *started])
    assert cases() == 2 + 5 and junit.read_text().count('type="unfinished"') == 5
    first = results.read_bytes()

    arguments.append("--resume")
    with held_at("p4", tmp_path, arguments) as (command, worker):
        started = psutil.Process(command.pid).children(recursive=True)
        command.kill()
        assert_all_end([worker, *started])
    assert_each_once(results, 3)

    # Room for one more problem and a half.
    room = results.stat().st_size * 3 // 2 - 200
    full = run(sys.executable, "-c", LIMITED, room, *COMMAND, *arguments, env=env)
    assert full.code == 2 and f"cannot write {results}" in full.stderr
    assert_each_once(results, 4)

    last = ckprof(*arguments, "--junit", junit, env=env)
    assert last.code == 0, last.stderr
    assert_each_once(results, 6)
    assert results.read_bytes().startswith(first)
    assert csv_rows(best) == [row for row in csv_rows(results) if row["best"] == "1"]
    assert "6 problems" in last.stdout and cases() == 12


def test_overwrite_neither_loses_nor_shows_old_rows_after_kill_9_or_a_full_disk(tmp_path):
    results = tmp_path / "all.csv"
    arguments = sweep(shapes_file(tmp_path, 1), "--csv", results, "--overwrite")
    results.write_text("first")
    with held_at("p1", tmp_path, arguments) as (command, _):
        command.kill()
    assert (results.read_text(), (tmp_path / "all.csv.old").read_text()) == ("", "first")
    results.write_text("second")
    env = {**ONE_THREAD, "GATES": tmp_path}
    full = run(sys.executable, "-c", LIMITED, 100, *COMMAND, *arguments, env=env)
    assert full.code == 2 and f"cannot write {results}" in full.stderr
    assert not results.exists() and (tmp_path / "all.csv.old1").read_text() == "second"


@pytest.mark.parametrize("option", ["--csv", "--best-csv", "--junit"])
class TestBeforeAnyWork:
    """The plugin cannot load without $GATES, so its error would show that a worker had started."""

    def test_an_existing_file_is_not_overwritten_unasked(self, tmp_path, option):
        path = tmp_path / "precious"
        path.write_text("mine")
        refused = ckprof(*sweep("retinanet", option, path))
        assert refused.code == 2 and f"{path} exists; pass --overwrite" in refused.stderr
        assert path.read_text() == "mine"

    def test_an_unwritable_path_fails_and_leaves_no_other_file(self, tmp_path, option):
        other = "--csv" if option != "--csv" else "--junit"
        path = tmp_path / "no such folder" / "out"
        refused = ckprof(*sweep("retinanet", other, tmp_path / "other", option, path))
        assert refused.code == 2 and f"cannot write {path}" in refused.stderr
        assert not list(tmp_path.iterdir())
