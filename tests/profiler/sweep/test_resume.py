"""--resume on files that are torn, edited or from another run. One real worker serves them all."""

import contextlib
import csv
import functools
import io
import itertools
import os
from types import SimpleNamespace

import pytest

from ckprof.profiler.run.session import Session
from ckprof.profiler.sweep import devices
from support import PLUGINS, ROOT, csv_rows
from sweeping import ONE_THREAD, assert_each_once, in_process, shapes_file, sweep

# A row of two lines, with characters of several bytes, has more places to be torn.
LABEL = '=a "b",\n\N{GREEK SMALL LETTER MU}\rs'


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    """A whole run's files. From here on, runs with equal settings share their session."""
    folder = tmp_path_factory.mktemp("finished")
    with pytest.MonkeyPatch.context() as patch, contextlib.ExitStack() as sessions:
        for name, value in {**ONE_THREAD, "GATES": str(folder)}.items():
            patch.setenv(name, value)
        shared = functools.cache(lambda settings: sessions.enter_context(Session(settings)))
        patch.setattr(devices, "Session", lambda given, **_: contextlib.nullcontext(shared(given)))
        shapes, results, best = shapes_file(folder, 3), folder / "all.csv", folder / "best.csv"
        run = in_process(sweep(shapes, "--label", LABEL, "--csv", results, "--best-csv", best))
        assert run.code == 0, run.stderr
        yield SimpleNamespace(shapes=shapes, all=results.read_bytes(), best=best.read_bytes())


@pytest.fixture
def resume(finished, tmp_path):
    """Resume files with these contents. None leaves the option out."""

    def resume(full, best=None, *more, shapes=finished.shapes):
        arguments = sweep(shapes, "--label", LABEL, "--resume", *more)
        for option, name, content in (("--csv", "all.csv", full), ("--best-csv", "best.csv", best)):
            if content is not None:
                (tmp_path / name).write_bytes(content)
                arguments += [option, str(tmp_path / name)]
        return in_process(arguments)

    return resume


def records(content):
    """The header, then each row."""
    header, _, body = content.partition(b"\n")
    return [header + b"\n", *(row + b",2\n" for row in body.split(b",2\n")[:-1])]


def edited(content, edit, **dialect):
    rows = edit(list(csv.reader(io.StringIO(content.decode(), newline=""))))
    text = io.StringIO()
    csv.writer(text, **{"lineterminator": "\n", **dialect}).writerows(rows)
    return text.getvalue().encode()


def changed(content, column, value, row=1):
    def edit(rows):
        rows[row][rows[0].index(column)] = value
        return rows

    return edited(content, edit)


def tears(content):
    """Every row's end, and in the last row one of each other kind of place."""
    inside = (content.rindex(b'"b"') + 1, content.rindex(b",\n") + 2, content.rindex(b"\xbc"))
    ends = itertools.accumulate(map(len, records(content)))
    return [0, 10, *ends, *inside, len(content) - 2, len(content) - 1]


def winners(path):
    return [row for row in csv_rows(path) if row["best"] == "1"]


def test_a_file_torn_anywhere_is_completed_and_keeps_its_whole_problems(finished, resume, tmp_path):
    whole = list(itertools.accumulate(map(len, records(finished.all))))[::2]
    for size in tears(finished.all):
        run = resume(finished.all[:size], finished.best)
        assert run.code == 0, (size, run.stderr)
        assert_each_once(tmp_path / "all.csv", 3)
        kept = max((end for end in whole if end <= size), default=0)
        assert (tmp_path / "all.csv").read_bytes().startswith(finished.all[:kept])
        assert csv_rows(tmp_path / "best.csv") == winners(tmp_path / "all.csv")
        assert "3 problems" in run.stdout


def test_a_torn_best_file_is_made_again_from_the_full_one(finished, resume, tmp_path):
    for size in tears(finished.best):
        assert resume(finished.all, finished.best[:size]).code == 0
        assert (tmp_path / "all.csv").read_bytes() == finished.all
        assert (tmp_path / "best.csv").read_bytes() == finished.best


def test_a_best_file_alone_is_completed(finished, resume, tmp_path):
    run = resume(None, finished.best[:-5])
    assert run.code == 0 and "2 problems are done, and 1 to measure" in run.stderr
    assert [row["name"] for row in csv_rows(tmp_path / "best.csv")] == ["p1", "p2", "p3"]
    assert (tmp_path / "best.csv").read_bytes().startswith(b"".join(records(finished.best)[:3]))


def test_a_file_that_does_not_exist_yet_is_started(finished, resume, tmp_path):
    assert resume(None, None, "--csv", tmp_path / "new.csv").code == 0
    assert_each_once(tmp_path / "new.csv", 3)


def test_a_failure_from_before_decides_the_exit_code_and_is_not_retried(finished, resume, tmp_path):
    loser = next(
        n for n, row in enumerate(csv_rows(finished.all.decode()), 1) if row["best"] == "0"
    )
    content = changed(finished.all, "status", "wrong", loser)
    run = resume(content, None, "--junit", tmp_path / "junit.xml")
    assert run.code == 1 and "1 of the earlier rows are failures" in run.stderr
    assert (tmp_path / "all.csv").read_bytes() == content
    assert 'tests="6" failures="1"' in (tmp_path / "junit.xml").read_text()


def test_problems_that_the_list_no_longer_has_stay_and_are_completed(finished, resume, tmp_path):
    run = resume(b"".join(records(finished.all)[:-1]), shapes=shapes_file(tmp_path, 1))
    assert run.code == 0 and "3 problems" in run.stdout
    assert_each_once(tmp_path / "all.csv", 3)


def test_a_problem_whose_rows_were_deleted_is_measured_again(finished, resume, tmp_path):
    assert resume(edited(finished.all, lambda rows: [rows[0], *rows[3:]])).code == 0
    assert_each_once(tmp_path / "all.csv", 3)


def test_a_file_that_was_only_sorted_is_completed(finished, resume, tmp_path):
    content = edited(finished.all, lambda rows: [rows[n] for n in (0, 4, 1, 3, 2)])
    assert resume(content).code == 0
    assert (tmp_path / "all.csv").read_bytes().startswith(content)
    assert [row["name"] for row in csv_rows(tmp_path / "all.csv")[4:]] == ["p3", "p3"]


def test_rows_from_other_versions_stay_with_a_warning(finished, resume):
    run = resume(changed(finished.all, "versions", "torch=1.0"))
    assert run.code == 0 and "earlier rows have versions 'torch=1.0'" in run.stderr


REFUSED = {
    "another device": (lambda c: changed(c, "device", "Abacus"), "another device: Abacus, not CPU"),
    "other settings": (lambda c: c.replace(b"seed=0", b"seed=7"), "seed=7 there, seed=0 here"),
    "a waiver": (lambda c: c.replace(b"seed=0", b"seed=0 waive=real"), "waive=real there"),
    "other kernels": (lambda c: c.replace(b"builtin=", b"builtin=0"), "in ckprof's own kernels"),
    "format 1": (lambda c: (ROOT / "tests/results/format1.csv").read_bytes(), "it has format 1"),
    "semicolons": (lambda c: edited(c, list, delimiter=";"), "a spreadsheet has saved it"),
    "CRLF": (lambda c: edited(c, list, lineterminator="\r\n"), "a spreadsheet has saved it"),
    "a byte-order mark": (lambda c: b"\xef\xbb\xbf" + c, "a spreadsheet has saved it"),
    "another encoding": (lambda c: c.decode().encode("cp1253"), "not UTF-8"),
    "a shape file": (lambda c: b"name,N,K,C,filter,input\n", "holds no results"),
    "a removed row": (lambda c: edited(c, lambda r: r[:2] + r[3:]), "p1 has no row for gated"),
    "a torn problem sorted upwards": (
        lambda c: edited(c, lambda rows: [rows[0], rows[5], *rows[1:5]]),
        "p3 has no row for gated",
    ),
    "a stray quote": (lambda c: c.replace(b"\np2,", b'\n"p2,', 1), "all.csv"),
    "a row of totals": (lambda c: c + b"total,,,,12\n", "all.csv:20"),
}


@pytest.mark.parametrize("case", REFUSED)
def test_a_file_that_cannot_be_resumed_is_refused_by_name_and_untouched(
    finished, resume, tmp_path, case
):
    change, cause = REFUSED[case]
    content, best = change(finished.all) + b"p4,1,", finished.best[:-5]
    run = resume(content, best, "--junit", tmp_path / "junit.xml")
    assert run.code == 2 and cause in run.stderr and "all.csv" in run.stderr
    assert (tmp_path / "all.csv").read_bytes() == content
    assert (tmp_path / "best.csv").read_bytes() == best
    assert not (tmp_path / "junit.xml").exists()


def test_files_that_do_not_belong_together_are_refused(finished, resume, tmp_path):
    other_run = changed(finished.best, "timestamp", "2020-01-01T00:00:00Z")
    for full, best, more, cause in (
        (finished.best, None, (), "has no row for"),
        (None, finished.all, (), "p1 has more than its best row"),
        (finished.all, other_run, (), "its row for p1 is not in"),
        (None, finished.best, ("--csv", tmp_path / "new.csv"), "best rows cannot make it"),
        (None, None, ("--csv", os.devnull), "not a regular file"),
    ):
        run = resume(full, best, *more)
        assert run.code == 2 and cause in run.stderr
        for name, content in (("all.csv", full), ("best.csv", best)):
            assert content is None or (tmp_path / name).read_bytes() == content
    assert not (tmp_path / "new.csv").exists()


def test_overwrite_sets_the_old_files_aside_until_there_are_rows(finished, tmp_path):
    def files():
        return {path.name: path.read_bytes() for path in tmp_path.iterdir()}

    old = {"all.csv": finished.all, "best.csv": finished.best, "junit.xml": b"<old/>"}
    arguments = sweep(finished.shapes, "--label", LABEL)
    for option, name in zip(("--csv", "--best-csv", "--junit"), old, strict=True):
        (tmp_path / name).write_bytes(old[name])
        arguments += [option, str(tmp_path / name)]
    (tmp_path / "all.csv.old").write_bytes(b"older")
    failed = in_process([*arguments, "--overwrite", "--instance", "no_such_one"])
    assert failed.code == 2 and f"old contents are in {tmp_path}/all.csv.old1" in failed.stderr
    aside = {"all.csv.old": b"older", "all.csv.old1": finished.all}
    aside |= {"best.csv.old": finished.best, "junit.xml.old": b"<old/>"}
    assert files() == aside
    resumed = in_process([*arguments, "--resume"])
    assert resumed.code == 0 and "are done" not in resumed.stderr
    assert in_process([*arguments, "--overwrite"]).code == 0
    assert_each_once(tmp_path / "all.csv", 3)
    assert files().keys() == {*old, *aside} and files().items() >= aside.items()


def test_overwrite_keeps_a_link_and_the_files_permissions(finished, tmp_path):
    target, link = tmp_path / "private.csv", tmp_path / "latest.csv"
    target.write_text("old")
    target.chmod(0o600)
    link.symlink_to(target)
    assert (
        in_process(sweep(finished.shapes, "--label", LABEL, "--csv", link, "--overwrite")).code == 0
    )
    assert link.is_symlink() and target.stat().st_mode & 0o777 == 0o600
    assert_each_once(target, 3)


@pytest.mark.parametrize("content", [None, b"<testsuites name='pytest'/>", b"notes"])
def test_resume_replaces_no_file_but_its_own_junit(finished, resume, tmp_path, content):
    other = tmp_path / "other"
    other.write_bytes(content or finished.all)
    run = resume(finished.all, None, "--junit", other)
    assert run.code == 2 and "is not the JUnit file of an earlier run" in run.stderr
    assert other.read_bytes() == (content or finished.all)


def test_a_full_disk_is_named(finished):
    run = in_process(sweep(finished.shapes, "--label", LABEL, "--csv", "/dev/full"))
    assert run.code == 2 and "cannot write /dev/full: No space left" in run.stderr


def test_positional_commands_gather_in_one_file_and_none_runs_twice(finished, tmp_path):
    def positional(batch):
        numbers = f"0 1 0 1 2 0 1 1 1 {batch} 4 4 1 6 1 1 0 0".split()
        options = ["--device", "cpu", "--cache", "hot", "--plugin", str(PLUGINS / "gated.py")]
        options += ["--family", "plugin", "--csv", str(tmp_path / "all.csv"), "--resume"]
        return in_process(["grouped_conv_fwd", *numbers, *options])

    runs = [positional(batch) for batch in (1, 2, 1)]
    assert [(run.code, "Best" in run.stdout) for run in runs] == [(0, True), (0, True), (0, False)]
    assert [row["N"] for row in csv_rows(tmp_path / "all.csv")] == ["1", "1", "2", "2"]
