"""Every version must open tests/results/format1.csv. Never edit or regenerate that file.

It holds three whole problems of a RetinaNet sweep on an H200, as ckprof 0.1.0 wrote them.
"""

import hashlib
import shlex
from dataclasses import replace

import pandas
import pytest
from made_up import as_csv, invoke

from ckprof.instances import Target, by_name
from ckprof.ops import InputError
from ckprof.profiler import best_instance, read_results, read_shapes
from ckprof.profiler.core.row import FORMAT
from ckprof.profiler.results.reading import read_rows, rows_of
from support import ROOT, csv_rows

PATH = ROOT / "tests" / "results" / "format1.csv"
NAMES = ["retinanet.00", "retinanet.21", "retinanet.39"]


def test_the_file_is_as_it_was_written():
    assert (
        hashlib.sha256(PATH.read_text("utf-8").encode()).hexdigest().startswith("f0d59cd6e8bec366")
    )


def test_it_reads_as_a_table():
    table = read_results(PATH)
    assert len(table) == 79 and set(table.status) == {"ok"} and set(table.device) == {"NVIDIA H200"}
    best = table[table.best == 1]
    assert list(best["name"]) == NAMES
    assert list(best.time_us) == pytest.approx([178.7, 25.5, 8.1], abs=0.05)
    assert list(best.vendor_us) == pytest.approx([720.5, 18.5, 19.6], abs=0.05)


@pytest.mark.parametrize("by", ["problem", "instance"])
def test_it_compares_with_itself(by):
    run = invoke("compare", PATH, PATH, "--by", by)
    assert run.code == 0 and "0 faster, 0 slower" in run.stdout


def test_it_compares_and_joins_with_a_file_of_todays_format():
    today = as_csv(replace(row, code="builtin=1", format=FORMAT) for row in read_rows(PATH))
    assert invoke("compare", PATH, "-", stdin=today).code == 0
    joined = rows_of(PATH.read_text("utf-8") + today + PATH.read_text("utf-8"), "all.csv")
    assert [row.code for row in joined] == [""] * 79 + ["builtin=1"] * 79 + [""] * 79


def test_a_label_with_a_bare_carriage_return_opens():
    text = PATH.read_text("utf-8").replace(",,2026-", ",main\r,2026-")
    assert [row.label for row in rows_of(text, "old.csv")] == ["main"] * 79


@pytest.mark.parametrize("label", ["main\r", "a\rb\r", '"a,\rb"'])
def test_such_a_file_gives_its_shapes_and_a_cut_one_is_refused(label, tmp_path):
    text = PATH.read_text("utf-8").replace(",,2026-", f",{label},2026-")
    (path := tmp_path / "old.csv").write_bytes(text.encode())
    assert read_shapes(path) == read_shapes(PATH)
    path.write_bytes(text[: text.rindex(",2026-")].encode())
    with pytest.raises(InputError, match="cut short"):
        read_shapes(path)


@pytest.mark.filterwarnings("ignore:the results came from another device")
@pytest.mark.parametrize("read", [str, read_results, pandas.read_csv])
def test_it_gives_its_winners(read):
    row = next(row for row in read_rows(PATH) if row.best)
    assert best_instance(row.problem, read(PATH)).name == row.instance


def test_it_makes_a_shortlist():
    run = invoke("shortlist", PATH)
    assert run.code == 0 and "wavelet" in run.stdout


def test_its_slices_compare():
    run = invoke("compare", PATH, "--old", "family=wavelet", "--new", "family=gemm")
    assert run.code == 1 and "3 problems: 1 faster, 2 slower" in run.stdout


def test_it_makes_a_report():
    run = invoke("report", PATH, "-o", "-")
    assert run.code == 0
    assert all(text in run.stdout for text in (*NAMES, "2 of 3", "cuDNN", "bf16 roof"))
    # The loss on retinanet.21 can be read off the scale.
    assert ">0.75\N{MULTIPLICATION SIGN}<" in run.stdout


def test_it_is_a_source_of_shapes():
    assert list(read_shapes(PATH)) == [p for p in read_shapes("retinanet") if p.name in NAMES]
    assert [row["name"] for row in csv_rows(invoke("shapes", PATH).stdout)] == NAMES


def test_its_instances_still_build_and_accept_their_problems():
    card = Target("cuda", "NVIDIA H200", "sm_90", 132, 232_448)
    for row in read_rows(PATH):
        instance = by_name(row.instance)
        assert (instance.name, instance.family) == (row.instance, row.family)
        assert instance.why_not(row.problem, card) is None


def test_its_commands_still_name_their_problems():
    for row in read_rows(PATH):
        if row.best:
            words = shlex.split(row.command)
            (line,) = csv_rows(invoke("shapes", *words[2 : words.index("--device")]).stdout)
            (stored,) = (s for s in csv_rows(PATH) if s["best"] == "1" and s["K"] == line["K"])
            assert all(stored[key] == cell for key, cell in line.items() if key != "name")
