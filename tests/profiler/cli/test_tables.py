"""A real run's tables, on terminals of several widths."""

import re
import sys
from fnmatch import fnmatchcase
from itertools import groupby

import pytest

from ckprof.instances import Target
from ckprof.profiler.cli.tables import print_ranking, print_winners
from ckprof.profiler.core.offers import Report
from ckprof.profiler.results.reading import read_rows
from support import ROOT

ROWS = read_rows(ROOT / "tests" / "results" / "format1.csv")
REPORTS = [Report(key, [], list(rows)) for key, rows in groupby(ROWS, lambda row: row.problem)]


@pytest.fixture
def shown(capsys, monkeypatch):
    def show(width, printer, subject):
        monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
        monkeypatch.setenv("COLUMNS", str(width))
        monkeypatch.setenv("TERM", "xterm")
        printer(subject, Target("cuda", "NVIDIA H200"))
        _, header, _, *lines = re.sub(r"\x1b\[[0-9;]*m", "", capsys.readouterr().out).splitlines()
        assert len(header) <= width
        return header, lines

    return show


@pytest.mark.parametrize("width", range(95, 200, 7))
def test_columns_give_way_so_that_a_winner_takes_one_line(shown, width):
    _, lines = shown(width, print_winners, REPORTS)
    assert [line.split()[0] for line in lines[:3]] == [report.problem.name for report in REPORTS]


def test_a_wide_terminal_has_the_sizes_and_a_wider_one_whole_names(shown):
    assert "input=800x800" in shown(160, print_winners, REPORTS)[1][0]
    header, lines = shown(200, print_winners, REPORTS)
    assert "floor us" in header and REPORTS[0].best.instance in lines[0]


def test_a_name_folds_only_after_a_hyphen(shown):
    _, lines = shown(80, print_winners, REPORTS)
    pieces = [line[len("retinanet.00") :].split()[0] for line in lines[:-2]]
    assert len(pieces) > len(REPORTS) == sum(not piece.endswith("-") for piece in pieces)


def test_a_shortened_name_is_a_glob_for_that_instance_alone(shown):
    report = REPORTS[1]
    _, lines = shown(80, print_ranking, report)
    ranked = [row.instance for row in sorted(report.rows, key=lambda row: row.time_us)]
    for name, line in zip(ranked, lines, strict=False):
        glob = line.split()[0]
        assert "*" in glob and [other for other in ranked if fnmatchcase(other, glob)] == [name]
