"""Pointing at the charts, narrow screens, and colours."""

import re
from dataclasses import replace
from itertools import pairwise

import pytest
from browsing import DESKTOP, PHONE, RUN, SMALL, written
from made_up import contest, problem

from ckprof.profiler.compare.runs import Run
from ckprof.profiler.report.charts import roofline
from ckprof.profiler.report.figures import Figures

LONG = "wavelet_fitted-fwd-2d-NHWGC-bf16-128x128x64-s4-persistent-im2col"


@pytest.fixture(scope="module")
def crowded(tmp_path_factory):
    """Two shapes have one dot, and the first of them ties with the baseline."""
    rows = contest(problem("tie"), {LONG: 120}) + contest(
        problem("twin", layout="GNHWC"), {LONG: 120}, vendor_us=130
    )
    for k in range(1, 31):
        name = f"backbone.body.layer{k}.downsample.convolution"
        rows += contest(problem(name, K=1000 * k), {LONG: 3000 * k}, vendor_us=200 * k * k + 4000)
    return written(tmp_path_factory.mktemp("crowded"), rows)


def test_a_bar_of_no_height_is_picked_anywhere_above_it(show, crowded):
    page = show(crowded)
    x, y = page.centre(".speedups [href='#run0-0']")
    page.point(x, y - 60)
    assert page.texts("#tip b") == ["tie"]
    page.click_at(x, y - 60)
    assert page.in_sight(".open button") == ["tie"] and not page.texts("#tip")


def test_dots_on_one_spot_are_all_named_and_can_each_be_opened(show, crowded):
    page = show(crowded)
    x, y = page.centre(".roofline [href='#run0-0']")
    page.point(x - 8, y)
    assert page.texts("#tip b") == ["tie", "twin"]
    page.click_at(x - 8, y)
    assert page.in_sight("#choices b") == ["tie", "twin"] and not page.texts("#tip")
    page.one("#choices a:last-child").click()
    assert page.in_sight(".open button") == ["twin"] and not page.texts("#choices")


def test_a_tap_names_a_mark_before_it_leaves_the_chart(show, usual):
    page = show(usual, PHONE)
    page.tap(".speedups .marks a")
    assert page.in_sight("#choices b") == ["large"] and not page.texts(".ranking, #tip")


def test_marks_lie_where_the_axes_say(show, usual):
    page = show(usual)
    labels = page.texts(".speedups .grid + text")
    levels = dict(zip(labels, page.each(".speedups .grid", "e.y1.baseVal.value"), strict=True))
    one, two = (levels[f"{value}\N{MULTIPLICATION SIGN}"] for value in (1, 2))
    height = page.boxes(".speedups .plot > svg")[0]["height"]
    ends = page.each(
        ".marks rect", "[e.y.baseVal.value, e.y.baseVal.value + e.height.baseVal.value]"
    )
    speedups = [2 ** ((y * height / 100 - one) / (two - one)) for pair in ends for y in pair]
    assert speedups == pytest.approx([1, 0.5, 2, 1, 8, 1], rel=0.01)
    # The ticks and the dot of `small`, which is the first.
    for along, value in (
        ("x", SMALL.flops / SMALL.necessary_bytes),
        ("y", SMALL.flops / 15 / 1e6),
    ):
        (low, a), *_, (high, b) = page.each(
            f".roofline .grid[{along}1]",
            f"[+e.nextElementSibling.textContent.replace(',', ''), e.{along}1.baseVal.value]",
        )
        at = page.each("circle", f"e.c{along}.baseVal.value")[0]
        assert low * (high / low) ** ((at - a) / (b - a)) == pytest.approx(value, rel=0.01)


@pytest.mark.parametrize("width", [DESKTOP, 800, PHONE])
def test_a_name_its_result_and_the_headings_are_on_screen_together(show, crowded, width):
    page = show(crowded, width)
    page.click("#run0-20")
    assert page.in_sight("#run0-20 button") == ["backbone.body.layer19.downsample.convolution"]
    assert page.in_sight("#run0-20 .number:not(.minor)") == ["57,000.0", "1.34"]
    assert {"shape", "time µs", "speed-up"} <= set(page.in_sight(".shapes th"))
    assert page.in_sight(".ranking :is(.instance, [data-label='time µs'])") == [LONG, "57,000.0"]
    assert page.in_sight("input")
    assert page.run("return document.documentElement.scrollWidth") <= width


def test_on_a_phone_the_charts_keep_their_type_size_and_nothing_scrolls_sideways(show, tmp_path):
    old = contest(SMALL, {LONG: 5})
    page = show(written(tmp_path, old, RUN), PHONE)
    labels = page.boxes("svg text")
    assert labels and all(b["height"] >= 12 and 0 <= b["x"] < b["right"] <= PHONE for b in labels)
    across = page.boxes(".roofline .grid[x1] + text")
    assert len(across) > 1 and all(a["right"] < b["left"] for a, b in pairwise(across))
    assert page.in_sight("#comparison tr.bad :is(.lead, [data-label=change])") == [
        "small",
        "+200.0%",
    ]
    assert not any(page.each("html, .short, .panel", "e.scrollWidth > e.clientWidth"))


@pytest.mark.parametrize("span", [1.01, 1.3, 2, 3.5, 9, 40, 1e3, 1e6, 1e12])
def test_an_axis_of_any_span_has_ticks_with_room_for_their_labels(span):
    for least in (0.004, 1.2, 2.9, 5.5, 90):
        rows = [
            row
            for x in (1, span)
            for row in contest(problem(K=round(10 * x**0.5) + (x > 1)), {"k": 9})
        ]
        rows = [replace(row, tflops=least * x) for row, x in zip(rows, (1, span), strict=True)]
        chart = roofline(Figures(Run("run", rows), "run0"))
        for axis, room in ((chart.x, 13), (chart.y, 7)):
            places = [at for _, at in axis.ticks]
            assert len(places) > 1 and all(abs(a - b) >= room for a, b in pairwise(places))


def luminance(colour):
    shares = (int(part) / 255 for part in re.findall(r"\d+", colour)[:3])
    linear = (c / 12.92 if c <= 0.04045 else ((c + 0.055) / 1.055) ** 2.4 for c in shares)
    return sum(w * c for w, c in zip((0.2126, 0.7152, 0.0722), linear, strict=True))


@pytest.mark.parametrize("theme", ["light", "dark"])
def test_the_theme_is_the_systems_until_switched_and_its_text_has_contrast(show, usual, theme):
    page = show(usual, theme=theme)
    paper = luminance(page.styles(".panel", "backgroundColor")[0])
    assert (paper < 0.05) == (theme == "dark")
    for ink in {*page.styles("h2, td, small, td a", "color"), *page.styles("text", "fill")}:
        darker, lighter = sorted((luminance(ink), paper))
        assert (lighter + 0.05) / (darker + 0.05) >= 4.5, ink
    page.one("#theme").click()
    assert (luminance(page.styles(".panel", "backgroundColor")[0]) < 0.05) == (theme == "light")


def test_a_family_has_one_colour_in_every_report(show, tmp_path):
    seen = []
    for winners in (["gemm", "gemm", "mine", "wavelet"], ["direct", "wavelet", "mine", "mine"]):
        rows = [r for k, w in enumerate(winners, 1) for r in contest(problem(K=k), {f"{w}-a": 9})]
        page = show(written(tmp_path, rows))
        seen.append(dict(zip(winners, page.styles("circle", "fill"), strict=True)))
    assert all(seen[0][family] == seen[1][family] for family in ("mine", "wavelet"))
    assert len({*seen[0].values(), *seen[1].values()}) == 4
