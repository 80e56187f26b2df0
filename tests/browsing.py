"""A report, and what a reader does with it in a browser."""

import json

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
DESKTOP, PHONE = 1280, 390


def written(folder, *runs, options=()):
    files = [saved(folder / f"run{number}.csv", rows) for number, rows in enumerate(runs)]
    run = invoke("report", *files, "-o", folder / "report.html", *options)
    assert run.code == 0, run.stderr
    return folder / "report.html"


class Page:
    def __init__(self, browser, path, width=DESKTOP, theme="light", fragment="", scripts=True):
        self.browser, self.run = browser, browser.execute_script
        self.send = send = browser.execute_cdp_cmd
        browser.get("about:blank")
        screen = {"width": width, "height": 844, "deviceScaleFactor": 1, "mobile": width == PHONE}
        send("Emulation.setDeviceMetricsOverride", screen)
        scheme = {"name": "prefers-color-scheme", "value": theme}
        send("Emulation.setEmulatedMedia", {"features": [scheme]})
        send("Emulation.setScriptExecutionDisabled", {"value": not scripts})
        browser.get_log("performance")
        browser.get(path.as_uri() + fragment)

    def one(self, selector):
        return self.browser.find_element("css selector", selector)

    def each(self, selector, expression):
        """The expression of each element `e` that is shown."""
        return self.run(
            "return [...document.querySelectorAll(arguments[0])]"
            ".filter((e) => e.checkVisibility() && !e.closest('svg [hidden]'))"
            f".map((e) => {expression})",
            selector,
        )

    def texts(self, selector):
        return self.each(selector, "e.textContent.trim()")

    def styles(self, selector, name):
        return self.each(selector, f"getComputedStyle(e).{name}")

    def boxes(self, selector):
        return self.each(selector, "e.getBoundingClientRect().toJSON()")

    def in_sight(self, selector):
        """The texts of the elements that are on the screen with nothing over them."""
        seen = self.each(
            selector,
            "[e.getBoundingClientRect()].every((r) => r.left >= 0 && r.right <= innerWidth"
            " && [r.top + 4, r.bottom - 4].every((y) =>"
            " e.contains(document.elementFromPoint(r.left + r.width / 2, y))))",
        )
        return [text for text, visible in zip(self.texts(selector), seen, strict=True) if visible]

    def names(self):
        return self.texts(".shapes [aria-expanded]")

    def centre(self, selector):
        """Scroll to the first that is shown, and return where its middle then is."""
        box = self.boxes(selector)[0]
        self.run("scrollBy(0, arguments[0] - 400)", box["top"])
        self.settle()
        box = self.boxes(selector)[0]
        return box["x"] + box["width"] / 2, box["y"] + box["height"] / 2

    def settle(self):
        self.browser.execute_async_script(
            "requestAnimationFrame(() => requestAnimationFrame(arguments[0]))"
        )

    def point(self, x, y):
        self.send("Input.dispatchMouseEvent", {"type": "mouseMoved", "x": x, "y": y})

    def click_at(self, x, y):
        self.point(x, y)
        for kind in ("mousePressed", "mouseReleased"):
            event = {"type": kind, "x": x, "y": y, "button": "left", "clickCount": 1}
            self.send("Input.dispatchMouseEvent", event)

    def click(self, selector):
        self.click_at(*self.centre(selector))

    def tap(self, selector):
        x, y = self.centre(selector)
        for kind, points in (("touchStart", [{"x": x, "y": y}]), ("touchEnd", [])):
            self.send("Input.dispatchTouchEvent", {"type": kind, "touchPoints": points})
        self.settle()

    def press(self, *keys):
        ActionChains(self.browser, duration=0).send_keys(*keys).perform()

    def back(self):
        self.browser.back()
        self.settle()

    def sort(self, header):
        self.browser.find_element("xpath", f"//th[button='{header}']").click()
        return self.names()

    def filter(self, text):
        self.one("input").send_keys(Keys.CONTROL + "a" + Keys.NULL + Keys.DELETE + text)
        return self.names()

    def filter_at_once(self, text):
        """As a paste does it, which is quicker than key by key."""
        self.run("filter.value = arguments[0]; filter.dispatchEvent(new Event('input'))", text)
        return self.names()

    def typed(self):
        return self.one("input").get_property("value")

    def pasted(self):
        self.filter(Keys.CONTROL + "v")
        return self.typed()

    def requests(self):
        events = (json.loads(e["message"])["message"] for e in self.browser.get_log("performance"))
        sent = (e["params"] for e in events if e["method"] == "Network.requestWillBeSent")
        return [params["request"]["url"] for params in sent]
