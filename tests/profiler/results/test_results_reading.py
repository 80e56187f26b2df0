import csv
import io
import math
import re
from dataclasses import fields

import pytest
from hypothesis import example, given, strategies
from made_up import as_csv, contest, invoke, problem, unsupported

from ckprof.ops import InputError
from ckprof.profiler import read_results
from ckprof.profiler.core.row import COLUMNS, Result
from ckprof.profiler.results.reading import rows_of
from support import ROOT, csv_rows

NUMERIC_COLUMNS = [spec.name for spec in fields(Result)[1:] if spec.type is not str]
WRONG = {"status": "wrong", "reason": 'got "nan",\nnot 1; see', "max_error": math.inf}
TEXT = as_csv(
    contest(problem("=1+1"), {"gemm": 12.345, "bad": WRONG}, label="1.10", deterministic=True)
    + contest(problem("007", K=8, fused="clamp:floor=-1,ceil=2.5"), {"gemm": 1234.5})
    + unsupported(problem("NA", K=3))
)


def written(rows, delimiter=",", **options):
    text = io.StringIO()
    writer = csv.DictWriter(text, list(rows[0]), delimiter=delimiter, **options)
    writer.writeheader()
    writer.writerows(rows)
    return text.getvalue()


def edited(columns, change):
    return [row | {name: change(row[name]) for name in columns} for row in csv_rows(TEXT)]


def with_cells(**cells):
    first, *rest = csv_rows(TEXT)
    return written([first | cells, *rest])


def without(column, **cells):
    return written([{k: v for k, v in r.items() if k != column} | cells for r in csv_rows(TEXT)])


SAVED_AGAIN = {
    "semicolons and decimal commas": written(
        edited(NUMERIC_COLUMNS, lambda cell: cell.replace(".", ",")), ";"
    ),
    **{
        f"thousands as {form}": TEXT.replace(",1234.5,", f',"{form}",')
        for form in ("1,234.50", "1.234,5", "1\N{NO-BREAK SPACE}234,5")
    },
    "tabs": written(csv_rows(TEXT), "\t"),
    "a byte-order mark": "\ufeff" + TEXT,
    "every cell quoted": written(csv_rows(TEXT), quoting=csv.QUOTE_ALL),
    "other columns": written([{"x": "y"} | dict(reversed(r.items())) for r in csv_rows(TEXT)]),
    "a title and empty rows": f"Tuesday's run,,\n\n{TEXT},,,\n\n",
    "flags as words": written(
        edited(["best", "throttled"], lambda cell: {"0": "FALSE", "1": "TRUE"}.get(cell, ""))
    ),
    "counts with decimals": written(
        edited(["samples", "split_k", "best", "format", "K"], lambda cell: cell and f"{cell}.0")
    ),
    "capitals": written(edited(["status", "dtype", "direction", "cache"], str.upper)),
}


@pytest.mark.parametrize("form", SAVED_AGAIN)
def test_a_file_that_a_spreadsheet_saved_again_reads_the_same(tmp_path, form):
    (tmp_path / "clean.csv").write_bytes(TEXT.encode())
    (tmp_path / "saved.csv").write_bytes(SAVED_AGAIN[form].encode())
    assert read_results(tmp_path / "saved.csv").equals(read_results(tmp_path / "clean.csv"))
    run = invoke("compare", tmp_path / "clean.csv", tmp_path / "saved.csv")
    assert run.code == 0 and "2 the same" in run.stdout


def test_a_loss_is_a_negative_number_however_it_is_saved():
    for cell in ("-1234.5", "-1.234,5"):
        assert next(rows_of(with_cells(saved_us=cell), "run.csv")).saved_us == -1234.5


def test_text_stays_text_and_an_empty_number_is_nan(tmp_path):
    (tmp_path / "run.csv").write_bytes(TEXT.encode())
    table = read_results(tmp_path / "run.csv")
    assert tuple(table.columns) == COLUMNS
    assert list(table.name) == ["=1+1", "=1+1", "007", "NA"] and table.label[0] == "1.10"
    assert list(table.time_us.fillna(-1)) == [12.345, -1, 1234.5, -1]
    assert list(table.best) == [1, 0, 1, 0]
    assert as_csv(rows_of(TEXT, "run.csv")) == TEXT


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (with_cells(format="3"), "run.csv:2: format 3 is newer than format 2"),
        (without("time_us", format="3", time_ns="5"), "format 3 is newer"),
        (without("code"), "run.csv:2: the header lacks the column code of format 2"),
        (without("time_us"), "run.csv:1: the header lacks the column time_us"),
        (TEXT[:-60], "run.csv:6: the row is cut short"),
        (
            TEXT + "Total" + "," * (len(COLUMNS) - 1) + "4",
            "run.csv:7: the row is cut short, or is not a row",
        ),
        (with_cells(floor_us="1.234.5"), "floor_us must be a number"),
        (with_cells(time_us="fast"), "run.csv:2: time_us must be a number"),
        (with_cells(time_us="0"), "time_us must be a positive number"),
        (with_cells(time_us="nan"), "time_us must be a positive number"),
        (with_cells(time_us=""), "the row was timed, but time_us is empty"),
        (with_cells(time_us="12345"), "a decimal mark and a thousands mark"),
        (with_cells(vendor_us="0,12"), "a decimal mark and a thousands mark"),
        (with_cells(noise_pct="-1"), "noise_pct must be a number of 0 or more"),
        (with_cells(noise_pct="inf"), "noise_pct must be a number of 0 or more"),
        (with_cells(saved_us="-inf"), "saved_us must be a finite number"),
        (with_cells(samples="2.5"), "samples must be a whole number"),
        (with_cells(status="fine"), "unknown status 'fine'"),
        (with_cells(status=""), "is not a row of results"),
        (with_cells(best="2"), "best must be 0 or 1"),
        (with_cells(instance=""), "instance is empty"),
        (with_cells(stride=""), "stride is empty"),
        (with_cells(K="0"), "K must be positive"),
        ("name,N,K,C,filter,input\na,1,1,1,1,1\n", "is not a results file"),
        ("", "is not a results file"),
    ],
    ids=lambda value: value if len(value) < 60 and "\n" not in value else "file",
)
def test_a_newer_or_damaged_file_is_refused(text, message):
    with pytest.raises(InputError, match=re.escape(message)):
        list(rows_of(text, "run.csv"))


@given(strategies.text(strategies.sampled_from("\r\n\t\x0c\x85\u2028 ,;\"'#=a1")))
@example("main\r")
def test_any_text_reads_back_but_for_the_spaces_around_it(text):
    rows = contest(problem(), {"k": 1, "m": {"status": "wrong", "reason": text}}, label=text)
    _, wrong = rows_of(as_csv(rows), "run.csv")
    assert wrong.label.strip() == wrong.reason.strip() == text.strip()


def test_the_manual_describes_every_column():
    page = (ROOT / "docs" / "results.md").read_text("utf-8")
    first_cells = " ".join(re.findall(r"^\| (`.*?) \|", page, re.MULTILINE))
    assert set(COLUMNS) <= set(re.findall(r"`(\w+)`", first_cells))
