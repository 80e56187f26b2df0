"""docs/support.md says what the registry holds."""

import itertools
import runpy

import pytest

from support import ROOT


@pytest.fixture(scope="module")
def script():
    return runpy.run_path(str(ROOT / "scripts" / "support_table.py"))


def test_the_page_is_current(script):
    stored = script["PAGE"].read_text("utf-8")
    assert stored == script["current_page"](), "run scripts/support_table.py"


def test_merging_neither_adds_nor_loses_a_combination(script):
    def combinations(boxes):
        return sorted(point for box in boxes for point in itertools.product(*box))

    for points in script["registered_points"]("fwd").values():
        assert combinations(script["merged"](points)) == combinations(points)
