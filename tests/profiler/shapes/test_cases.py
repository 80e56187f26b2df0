"""Small inputs as their tools write them, each beside its right problems."""

import pytest

from ckprof.instances.library.config import statements_of
from ckprof.profiler import read_shapes
from ckprof.profiler.core.row import SHAPE_COLUMNS, cells_of
from support import ROOT

CASES = ROOT / "tests" / "shapes" / "cases"
ANSWERS = (".expected", ".counts", ".ported")
COLUMNS = "direction dtype layout G N K C filter input stride dilation left_pad"


@pytest.mark.parametrize(
    "name", sorted(path.name for path in CASES.iterdir() if path.suffix not in ANSWERS)
)
def test_a_case_gives_its_problems(name):
    path = CASES / name
    rows = [dict(zip(SHAPE_COLUMNS, cells_of(p), strict=True)) for p in read_shapes(path)]
    found = [" ".join(str(row[column]) for column in COLUMNS.split()) for row in rows]
    assert found == path.with_suffix(".expected").read_text().splitlines()
    counts = path.with_suffix(".counts")
    expected = counts.read_text().split() if counts.exists() else ["1"] * len(rows)
    assert [str(row["count"]) for row in rows] == expected


def test_the_table_of_best_instances_is_ported():
    path = CASES / "port_best_table.csv"
    lines = [str(statement.line) for statement in statements_of(path.read_text(), path.name)]
    assert lines == path.with_suffix(".ported").read_text().splitlines()
