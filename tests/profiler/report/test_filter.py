import pytest
from browsing import written
from made_up import contest, problem

WON = {"time_us": 30, "margin_pct": 10}
ROWS = [
    *contest(problem("stem", filter=7, stride=2), {"wavelet-a": WON, "gemm-b": 33}),
    *contest(problem("block", K=640, dtype="tf32"), {"gemm-b": 240, "mine": "wrong"}),
    *contest(problem("look up", layout="GNHWC"), {"wavelet_fitted-c": 60, "gemm-b": 70}),
    *contest(
        problem("head", layout="NCHW", dtype="fp16", fused="leaky_relu:alpha=0.1"),
        {"wavelet-a": WON | {"margin_pct": 20}},
    ),
]
EVERY = ["stem", "block", "look up", "head"]
FOUND = {
    "": EVERY,
    "WAVELET": ["stem", "look up", "head"],
    "family=wavelet": ["stem", "head"],
    "ok": ["stem", "look up", "head"],
    "failed": ["block"],
    "gemm wrong": ["block"],
    "status=wrong,crashed": ["block"],
    "mine": ["block"],
    "slower": ["block"],
    "faster -fp16": ["stem", "look up"],
    "NHWC": ["stem", "block"],
    "layout=nchw": ["head"],
    "dtype=tf32": ["block"],
    "dtype = half,tf32": ["block", "head"],
    "dtype!=bf16": ["block", "head"],
    "K=64": ["stem", "look up", "head"],
    "K=": EVERY,
    "filter=3 stride=1 pad=1": ["block", "look up", "head"],
    "filter=7x7": ["stem"],
    "fused=leaky_relu": ["head"],
    "speedup<=2 K<100": ["look up"],
    'name="look up"': ["look up"],
    "colour=red": [],
    "constructor (": [],
}


@pytest.fixture(scope="module")
def varied(tmp_path_factory):
    return written(tmp_path_factory.mktemp("varied"), ROWS)


def test_each_kind_of_word_finds_its_shapes(show, varied):
    page = show(varied)
    assert {text: page.filter_at_once(text) for text in FOUND} == FOUND
    page.click(".nothing button")
    assert page.names() == EVERY


def test_the_charts_and_the_summaries_follow_the_filter(show, varied):
    page = show(varied)
    families = ["wavelet", "", "2", "2", "15.0%"]
    assert page.texts(".families tr:first-child td") == families
    first_bar = page.boxes(".speedups .marks a")[0]["x"]
    page.filter("bf16")
    for chart in (".roofline", ".speedups"):
        assert sorted(page.each(f"{chart} .marks a", "e.href.baseVal")) == ["#run0-0", "#run0-2"]
    assert page.boxes(".speedups .marks a")[0]["x"] == first_bar
    assert page.texts(".families tr:first-child td") == ["wavelet", "", "1", "1", "10.0%"]
    assert page.texts(".gains a") == ["look up", "stem"] and not page.texts(".failures")
    # The geometric mean of 4 and 2.
    assert page.texts("output") == ["2 of 4 shown · speed-up 2.828\N{MULTIPLICATION SIGN}"]
    assert page.texts(".card b")[0] == "4" and page.texts(".whole-run")
    page.filter("")
    assert page.texts(".families tr:first-child td") == families and page.texts(".failures")


def test_the_legend_chooses_a_family_and_lets_it_go(show, varied):
    page = show(varied)
    page.click(".legend button")
    assert (page.typed(), page.names()) == ("family=wavelet", ["stem", "head"])
    page.click(".legend button:nth-child(2)")
    assert (page.typed(), page.names()) == ("family=gemm", ["block"])
    page.click(".legend [aria-pressed=true]")
    assert page.names() == EVERY
