import pytest
from browsing import LARGE, NASTY, ODD, RUN, SMALL, written
from made_up import contest, invoke, problem, saved


def test_the_page_asks_for_nothing_but_itself(show, usual):
    assert show(usual).requests() == [usual.as_uri()]


def test_the_figures_are_those_of_the_rows(show, usual):
    page = show(usual)
    assert page.texts(".card b") == ["4", "2", "2.000\N{MULTIPLICATION SIGN}", "2 of 3", "1.05 ms"]
    assert page.texts(".card span")[-1].endswith("cuDNN takes 6.24 ms")
    assert page.texts(".families td:nth-child(1)")[:2] == ["wavelet", "gemm"]
    assert page.texts(".families td:nth-child(3)") == ["2", "1", "0"]
    # 50 x (15 - 10) is more than 240 - 10.
    assert page.texts(".gains a") == ["small", "large", NASTY]
    assert page.texts(".gains td:nth-child(4)") == ["250 µs", "230 µs", "50.0 µs"]
    assert page.texts(".failures td.bad") == ["wrong", "unsupported"]
    assert len(page.texts(".roofline svg a")) == len(page.texts(".speedups svg a")) == 3


def test_columns_sort_as_numbers_with_empty_cells_last(show, usual):
    page = show(usual)
    assert page.sort("time µs") == ["small", NASTY, "large", "nothing"]
    assert page.sort("time µs") == ["large", NASTY, "small", "nothing"]
    assert page.sort("shape") == [NASTY, "large", "nothing", "small"]


def test_a_shape_opens_into_its_ranking_with_the_command_of_each_row(show, usual):
    page = show(usual)
    page.one("#run0-0 button").click()
    assert page.texts(".ranking .instance") == ["wavelet-b", "gemm-a", "wavelet-c"]
    assert page.texts(".ranking .notes") == ["", "", "first look"]
    assert page.texts(".ranking code") == ["ckprof --instance wavelet-b"]
    page.one(".ranking tbody tr:nth-child(3) .instance").click()
    assert page.texts(".ranking code") == ["ckprof --instance gemm-a"]
    page.sort("shape")
    assert page.texts("#run0-0 + .ranking code")
    page.filter("large")
    assert not page.texts(".ranking")


def test_markup_in_a_name_is_shown_as_text(show, usual):
    page = show(usual)
    page.one("#run0-2").click()
    page.one(".ranking td.bad").click()
    assert page.texts(".ranking .instance") == ["wavelet-b", "<b>k</b>"]
    assert page.texts(".ranking code") == page.texts(".ranking .notes")[1:] == [NASTY]
    assert NASTY in page.names() and NASTY in page.texts(".conditions")[0]
    page.point(*page.centre(".speedups [href='#run0-2']"))
    assert page.texts("#tip b") == [NASTY]
    assert page.texts("img, td b") == []
    assert page.browser.execute_script("return document.scripts.length") == 2


def test_two_files_give_the_comparison_and_either_run(show, tmp_path):
    old = contest(SMALL, {"gemm-a": 14}) + contest(ODD, {"wavelet-b": 30})
    page = show(written(tmp_path, old, RUN, options=["--threshold", 10]))
    assert page.texts("#comparison h2") == [
        "Comparison: FAIL: 1 slower; 1 newly wrong, crashed or timed out"
    ]
    assert page.texts("#comparison tr.bad td") == [
        NASTY,
        "30.00",
        "60.00",
        "+100.0%",
        "10.0%",
        "slower",
    ]
    assert len(page.names()) == 4
    page.one("#run option").click()
    assert page.names() == ["small", NASTY]


def test_a_loss_to_the_baseline_is_marked_and_never_reads_as_a_tie(show, tmp_path):
    times = {"near": 1000, "nearer": 996.004, "tie": 996, "ahead": 995, "far": 996_000}
    rows = [
        row
        for k, (name, time_us) in enumerate(times.items(), 1)
        for row in contest(problem(name, K=k), {"gemm-a": time_us}, vendor_us=996)
    ]
    page = show(written(tmp_path, rows))
    speedups = ["0.996slower", "0.999996slower", "1.00", "1.001", "0.001slower"]
    assert page.texts(".shapes tr[id] td:nth-child(6)") == speedups
    assert page.texts("td.loss") == [text for text in speedups if "slower" in text]
    assert len(page.texts("circle.loss")) == 3
    assert page.texts(".card")[3] == "1 of 5shapes faster than cuDNN; 3 slower"
    page.click("#run0-0")
    assert page.texts(".ranking .number.bad") == ["0.996"]
    page.click(".card button")
    assert page.names() == ["near", "nearer", "far"]


def test_each_shape_names_its_baseline_where_they_differ(show, tmp_path):
    notes = {SMALL: "cuDNN", LARGE: "torch's own kernel; includes a copy"}
    rows = [row for p, note in notes.items() for row in contest(p, {"k": 9}, vendor_note=note)]
    page = show(written(tmp_path, rows))
    assert page.texts(".speedups h2") == ["Speed-up over the baseline"]
    assert page.texts(".minor small") == ["cuDNN", "torch's own kernel"]
    page.click(".vendors button:last-child")
    assert page.names() == ["large"]
    page.click("#run0-1")
    assert page.texts(".ranking p") == ["baseline: torch's own kernel; includes a copy"]


def test_rows_with_waived_checks_are_not_called_verified(show, tmp_path):
    rows = contest(SMALL, {"k": 9}) + contest(LARGE, {"k": 9}, waived="rounding,nonfinite")
    page = show(written(tmp_path, rows))
    assert page.texts(".warning") == [
        "2rows passed, with checks waived",
        "Checks waived: rounding, nonfinite.",
        "waived: rounding, nonfinite",
    ]
    assert page.filter("waived") == ["large"]


def test_a_problem_that_was_not_judged_is_no_pass_and_is_listed(show, tmp_path):
    old = contest(SMALL, {"k": 9})
    runs = old, old + contest(LARGE, {"k": 9})
    page = show(written(tmp_path, *runs))
    assert page.texts("#comparison h2 .warning") == ["NOT JUDGED: 1 problem"]
    assert page.texts("#comparison li a") == ["large"]
    page = show(written(tmp_path, *runs, options=["--allow-unjudged"]))
    assert page.texts("#comparison h2 .good") == ["PASS: no regression on 1 of 2 problems"]


def test_by_instance_shows_the_best_time_and_each_instance(show, tmp_path):
    old = contest(SMALL, {"gemm-a": 10, "mine-a": 12})
    new = contest(SMALL, {"gemm-b": 20, "mine-a": 40})
    page = show(written(tmp_path, old, new, options=["--by", "instance"]))
    assert page.texts("#comparison .lead + td") == ["mine-a", "best time", "gemm-a -> gemm-b"]
    page.filter("mine-a")
    assert page.texts("#comparison :is(.lead + td, code)") == ["mine-a", "ckprof --instance mine-a"]


def test_thousands_of_shapes_stay_light_and_all_can_be_reached(show, tmp_path):
    rows = [
        row
        for k in range(1, 2001)
        for row in contest(problem(f"layer{k}", K=k), {f"f{i}-k": 20 + k + i for i in range(2)})
    ]
    page = show(written(tmp_path, rows), fragment="#run0-1500")
    # Only the first lines, and the rankings that are open, are laid out.
    assert len(page.texts("tr")) < 300 and page.in_sight(".open button") == ["layer1501"]
    assert page.sort("speed-up")[:2] == ["layer2000", "layer1999"]
    assert len(page.filter_at_once("K>1700")) == 250 and page.texts(".rest") == ["Show all 300"]
    page.click(".rest button")
    assert len(page.names()) == 300 and page.texts(":focus") == ["layer1750"]


def test_a_long_comparison_shows_its_worst_first_and_the_rest_on_request(show, tmp_path):
    layers = [problem(f"layer{k}", K=k) for k in range(1, 261)]
    old = [row for p in layers for row in contest(p, {"k": 10})]
    new = [row for p in layers for row in contest(p, {"k": 20 + p.K})]
    page = show(written(tmp_path, old, new))
    assert page.texts("#comparison .lead") == [f"layer{k}" for k in range(260, 10, -1)]
    page.one("#comparison .rest button").click()
    assert len(page.texts("#comparison .lead")) == 260 and page.in_sight(":focus") == ["layer10"]


def test_without_scripts_the_charts_and_tables_still_show(show, usual):
    page = show(usual, scripts=False)
    assert len(page.names()) == 4 and len(page.texts(".marks a")) == 6
    assert page.texts(".failures a") == [NASTY, "nothing"] and not page.texts("input")


def test_a_run_without_times_still_has_its_table(show, tmp_path):
    page = show(written(tmp_path, contest(SMALL, {"k": "ok"}, vendor_us=None, floor_us=None)))
    page.one("#run0-0").click()
    assert page.texts(".ranking .instance") == ["k"] and not page.texts("svg")


def test_parts_of_one_sweep_make_one_run(tmp_path):
    bare = {"vendor_us": None, "floor_us": None}
    parts = (contest(each, {"k": 9}, **bare) for each in (SMALL, LARGE))
    text = written(tmp_path, *parts).read_text("utf-8")
    assert text.count("<article") == 1 and "<b>2</b>" in text and 'id="comparison"' not in text


def test_runs_that_cannot_be_compared_are_both_shown_with_the_reason(tmp_path):
    runs = (contest(SMALL, {"k": "ok"}, device=device) for device in ("Card A", "Card B"))
    text = written(tmp_path, *runs).read_text("utf-8")
    assert text.count("<article") == 2 and "different device models" in text


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["-o", "run.csv"], "is an input"),
        (["-o", "other.csv"], "would be lost"),
        (["-o", "x.html", "--relative"], "need two runs"),
        (["-o", "x.html", "absent.csv"], "cannot read absent.csv"),
    ],
)
def test_a_refusal_writes_nothing(tmp_path, monkeypatch, options, cause):
    monkeypatch.chdir(tmp_path)
    before = {saved(tmp_path / name, RUN).read_bytes() for name in ("run.csv", "other.csv")}
    run = invoke("report", "run.csv", *options)
    assert run.code == 2 and cause in run.stderr
    assert {path.read_bytes() for path in tmp_path.iterdir()} == before
