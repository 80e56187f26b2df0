import json
import os
import shutil

import pytest
from made_up import contest, invoke, problem, saved, unsupported

webdriver = pytest.importorskip("selenium.webdriver")
ActionChains, Keys = webdriver.ActionChains, webdriver.Keys

NASTY = "</script><script>alert(1)</script><img src=x onerror=alert(2)> \"'&amp; {{7*7}} $x$ 卷积"
SMALL, LARGE, ODD = problem("small", count=50), problem("large", K=640), problem(NASTY, K=8)
WRONG = {"status": "wrong", "reason": NASTY, "command": NASTY}
RUN = [
    *contest(SMALL, {"gemm-a": 30, "wavelet-b": 15, "wavelet-c": {"time_us": 90, "samples": 3}}),
    *contest(LARGE, {"gemm-a": 240, "wavelet-b": 300}),
    *contest(ODD, {"wavelet-b": 60, "<b>k</b>": WRONG}, label=NASTY, vendor_note=NASTY),
    *unsupported(problem("nothing", K=3)),
]
FLAGS = (
    *("--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync"),
    *("--disable-background-networking", "--disable-component-update", "--window-size=1280,900"),
)


@pytest.fixture(scope="module")
def browser():
    chromium, driver = shutil.which("chromium"), shutil.which("chromedriver")
    if not (chromium and driver):
        pytest.skip("needs chromium and chromedriver on PATH")
    options = webdriver.ChromeOptions()
    options.binary_location = chromium
    for flag in FLAGS:
        options.add_argument(flag)
    if hasattr(os, "geteuid") and os.geteuid() == 0:
        options.add_argument("--no-sandbox")
    options.set_capability("goog:loggingPrefs", {"browser": "ALL", "performance": "ALL"})
    with webdriver.Chrome(options, webdriver.ChromeService(driver)) as opened:
        yield opened


class Page:
    def __init__(self, browser, path):
        self.browser = browser
        browser.get("about:blank")
        browser.get_log("performance")
        browser.get(path.as_uri())

    def one(self, selector):
        return self.browser.find_element("css selector", selector)

    def texts(self, selector):
        """Of the elements that are shown."""
        return self.browser.execute_script(
            "return [...document.querySelectorAll(arguments[0])]"
            ".filter((e) => e.checkVisibility()).map((e) => e.textContent.trim())",
            selector,
        )

    def names(self):
        return self.texts(".shapes [aria-expanded]")

    def sort(self, header):
        self.browser.find_element("xpath", f"//th[button='{header}']").click()
        return self.names()

    def filter(self, text):
        self.one("input").send_keys(Keys.CONTROL + "a" + Keys.NULL + Keys.DELETE + text)
        return self.names()

    def requests(self):
        events = (json.loads(e["message"])["message"] for e in self.browser.get_log("performance"))
        sent = (e["params"] for e in events if e["method"] == "Network.requestWillBeSent")
        return [params["request"]["url"] for params in sent]


def written(folder, *runs, options=()):
    files = [saved(folder / f"run{number}.csv", rows) for number, rows in enumerate(runs)]
    run = invoke("report", *files, "-o", folder / "report.html", *options)
    assert run.code == 0, run.stderr
    return folder / "report.html"


@pytest.fixture(scope="module")
def usual(tmp_path_factory):
    return written(tmp_path_factory.mktemp("report"), RUN)


@pytest.fixture
def show(browser):
    yield lambda path: Page(browser, path)
    assert browser.get_log("browser") == []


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


def test_the_filter_matches_every_word(show, usual):
    page = show(usual)
    assert page.filter("WAVELET") == ["small", NASTY]
    assert page.filter("wavelet wrong") == [NASTY]
    assert page.filter("K=64") == ["small"]
    assert page.texts("output") == ["1 of 4 shown."]
    assert len(page.filter("")) == 4


def test_a_shape_opens_into_its_ranking_with_the_command_of_each_row(show, usual):
    page = show(usual)
    page.one("#run0-0 button").send_keys(Keys.ENTER)
    assert page.texts(".ranking .instance") == ["wavelet-b", "gemm-a", "wavelet-c"]
    assert page.texts(".ranking .notes") == ["", "", "first look"]
    assert page.texts(".ranking code") == ["ckprof --instance wavelet-b"]
    page.one(".ranking tbody tr:nth-child(2) .instance").click()
    assert page.texts(".ranking code") == ["ckprof --instance gemm-a"]
    page.sort("shape")
    assert page.texts("#run0-0 + .ranking code")
    page.filter("large")
    assert not page.texts(".ranking")


def test_a_bar_names_its_shape_and_opens_it(show, usual):
    page = show(usual)
    page.filter("small")
    least = page.one(".speedups svg a")
    page.browser.execute_script("scrollTo(0, 300)")
    ActionChains(page.browser, duration=0).move_to_element(least).perform()
    assert page.texts("#tip")[0].startswith("large\n")
    ActionChains(page.browser, duration=0).click().perform()
    assert page.texts(".ranking .instance") == ["gemm-a", "wavelet-b"]


def test_markup_in_a_name_is_shown_as_text(show, usual):
    page = show(usual)
    page.one("#run0-2").click()
    page.one(".ranking td.bad").click()
    assert page.texts(".ranking .instance") == ["wavelet-b", "<b>k</b>"]
    assert page.texts(".ranking code") == page.texts(".ranking .notes")[1:] == [NASTY]
    assert NASTY in page.names() and NASTY in page.texts(".conditions")[0]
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


def test_a_thousand_shapes_stay_light(show, tmp_path):
    rows = [
        row
        for k in range(1, 1001)
        for row in contest(problem(f"layer{k}", K=k), {f"f{i}-k": 20 + k + i for i in range(3)})
    ]
    page = show(written(tmp_path, rows))
    # Rankings are laid out only when opened, so the number of instances costs the browser nothing.
    assert page.browser.execute_script("return document.querySelectorAll('tr').length") < 1100
    assert page.sort("speed-up")[0] == "layer1000"
    assert page.filter("K=77") == ["layer77"]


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
