"""Lists that went through `sort | uniq -c`."""

import pytest

from support import csv_rows

CALL = "MIOpen(HIP): Command [LogCmdConvolution] ./bin/MIOpenDriver conv -F 1 -n"
BARE = "2 1 0 1 2 0 1 2 1 2 6 4 3 3 8 8 1 1 1 1 0 0 0 0"


@pytest.mark.parametrize("width", [7, 4])
@pytest.mark.parametrize(
    ("line", "own"),
    [
        (f"{CALL} 1", 1),
        ("convfp16 -n 1 -F 1", 1),
        ('ic4oc6ih8kh3n"a*3"', 3),
        ("N=2 C=4 K=6 input=8x8 filter=3 count=2", 2),
        (BARE, 1),
        (f"ckProfiler grouped_conv_fwd {BARE}", 1),
    ],
)
def test_a_count_multiplies_a_line_of_any_format(read, width, line, own):
    text = f"{1:{width}} # a comment\n{1:{width}} \n{40:{width}} {line}\n{2:{width}} {line}\n"
    assert [(p, p.count) for p in read(text)] == [(*read(line), 42 * own)]


def test_a_count_may_fill_its_columns(read):
    assert [p.count for p in read(f"1234567 {CALL} 1\n     12 {CALL} 2\n")] == [1234567, 12]


@pytest.mark.parametrize("count", ["     \x1b[32m40\x1b[0m ", "\xa0" * 5 + "40\xa0"])
def test_a_count_survives_a_terminal_or_a_web_page(read, count):
    assert [problem.count for problem in read(f"{count}{CALL} 1\n")] == [40]


def test_a_process_id_is_no_count(shapes):
    done = shapes("-", stdin=f"     10 epochs\n812 {CALL} 1\n812 {CALL} 1\n")
    assert [row["count"] for row in csv_rows(done.stdout)] == ["2"]
    assert "ignored the numbers that start lines" in done.stderr


def test_indented_arguments_have_no_count(read):
    assert [(p, p.count) for p in read(f"   {BARE}\n      {BARE}\n")] == [(*read(BARE), 2)]
