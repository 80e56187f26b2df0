"""Links, the history, commands and the keyboard."""

import pytest
from browsing import DESKTOP, LARGE, NASTY, PHONE, SMALL, written
from made_up import contest, problem
from selenium.webdriver import Keys

LAYERS = [f"layer{k}" for k in range(1, 9)]


@pytest.fixture(scope="module")
def failing(tmp_path_factory):
    """The failed row is far down each ranking."""
    passing = {f"gemm-{n}": 20 + n for n in range(40)}
    rows = [
        row
        for k, name in enumerate(LAYERS, 1)
        for row in contest(
            problem(name, K=k), passing | {"mine": {"status": "wrong", "reason": f"off by {k}"}}
        )
    ]
    return written(tmp_path_factory.mktemp("failing"), rows)


@pytest.fixture(scope="module")
def compared(tmp_path_factory):
    gone = contest(problem("gone", K=5), {"gemm-a": 9})
    old = contest(SMALL, {"gemm-a": 10, "mine": 12}) + contest(LARGE, {"gemm-a": 400}) + gone
    new = contest(SMALL, {"gemm-b": 20, "mine": "crashed"}) + contest(LARGE, {"gemm-a": 200})
    return written(tmp_path_factory.mktemp("compared"), old, new)


@pytest.mark.parametrize("link", [".speedups .marks a", ".roofline [href='#run0-1']", ".gains a"])
def test_a_link_stays_in_its_tab_and_back_returns_to_it(show, usual, link):
    page = show(usual)
    page.filter("large")
    spot = page.centre(link)
    top = page.run("return scrollY")
    page.click_at(*spot)
    assert len(page.browser.window_handles) == 1
    assert page.in_sight(".ranking .instance") == ["gemm-a", "wavelet-b"]
    assert page.run("return scrollY") > top
    page.back()
    assert (page.run("return scrollY"), page.typed()) == (top, "large")
    page.browser.forward()
    page.settle()
    assert page.in_sight(".ranking .instance") == ["gemm-a", "wavelet-b"]


@pytest.mark.parametrize("width", [DESKTOP, PHONE])
def test_a_failure_leads_to_the_failed_row_and_its_command(show, failing, width):
    page = show(failing, width)
    page.click(".failures a:nth-child(2)")
    assert page.in_sight(".open button") == ["layer2"]
    assert page.in_sight(".chosen .notes") == ["off by 2"]
    assert page.in_sight(".ranking code") == ["ckprof --instance mine"]
    page.back()
    assert page.in_sight(".failures a:focus") == ["layer2"]


def test_every_shape_of_a_failure_can_be_listed(show, failing):
    page = show(failing)
    assert page.texts(".links") == ["layer1, layer2, layer3 and 5 more"]
    page.click(".links button")
    assert page.texts(".links a") == LAYERS
    page.filter("K=7")
    assert page.texts(".links, .reason") == ["layer7", "off by 7"]


def test_the_address_holds_the_row_and_the_filter(show, failing):
    page = show(failing)
    page.filter("K>=2 -100%&+")
    page.click(".failures a")
    page = show(failing, fragment="#" + page.browser.current_url.partition("#")[2])
    assert page.typed() == "K>=2 -100%&+" and page.in_sight(".chosen .notes") == ["off by 2"]


@pytest.mark.parametrize("fragment", ["#run9", "#run0-0.99", "#%?%", "#constructor"])
def test_an_address_that_names_nothing_still_shows_the_page(show, usual, fragment):
    assert len(show(usual, fragment=fragment).texts(".card")) == 5


def test_the_comparison_links_to_both_runs_and_has_commands(show, compared):
    page = show(compared)
    assert page.texts("#comparison code") == ["ckprof --instance gemm-b", "ckprof --instance mine"]
    page.click("#comparison .command button")
    assert page.pasted() == "ckprof --instance gemm-b"
    page.filter("")
    for link, run, instance in (
        ("tr.bad .lead a", "run1", "gemm-b"),
        ("tr.bad .number a", "run0", "gemm-a"),
        ("li:has(code) a", "run1", "mine"),
        ("li[data-shape='run0-2'] a", "run0", "gemm-a"),
    ):
        page.click(f"#comparison {link}")
        assert page.each("article", "e.id") == [run]
        assert page.in_sight(":focus .instance") == [instance]
        page.back()
        assert page.each("article", "e.id") == ["run1"] and page.in_sight("#comparison a:focus")


def test_the_comparison_follows_the_filter_by_its_own_verdicts(show, compared):
    page = show(compared)
    # `small` got slower than it was, and `large` is slower than the baseline.
    assert page.filter("slower") == ["large"]
    assert page.texts("#comparison .lead") == ["small"]
    page.click("#comparison .lead a")
    assert page.in_sight(".open button") == ["small"]
    page.back()
    assert page.typed() == "slower"


def test_the_keyboard_alone_finds_a_row_and_copies_its_command(show, usual):
    page = show(usual)
    page.press(Keys.TAB, "wrong", Keys.ENTER)
    assert page.names() == [NASTY]
    page.press(Keys.TAB * len(page.texts(".shapes button")), Keys.ENTER, Keys.TAB, Keys.DOWN)
    page.press(Keys.TAB, Keys.ENTER)
    assert page.texts(":focus") == ["Copied"]
    page.press("/")
    assert page.each(":focus", "e.id") == ["filter"] and page.typed() == "wrong"
    assert page.pasted() == NASTY


def test_without_scripts_a_link_still_leads_to_its_line_in_the_other_run(show, compared):
    page = show(compared, scripts=False)
    page.one("#comparison li[data-shape='run0-2'] a").click()
    assert page.in_sight(":target button") == ["gone"]
