// The charts follow the filter, and the pointer picks the nearest mark, however small.

// Marks this close to the nearest one, in pixels, cannot be told from it by aim.
const CROWD = { circle: 5, rect: 1, finger: 10 };
const MOST_IN_TIP = 4;
const [tip, choices] = [one("#tip"), one("#choices")];

const charts = all(".plot").map((plot) => {
  const marks = all(".marks a", plot).map((link) => {
    const shape = shapes.get(link.getAttribute("href").slice(1));
    return { link, shape, figure: link.firstChild };
  });
  return { plot, marks, shown: [] };
});

// Each shown mark gets its x and y as shares of the plot. Bars close ranks, and have no y.
function showCharts(run, shown) {
  for (const chart of charts.filter(({ plot }) => run.contains(plot))) {
    for (const { link, shape } of chart.marks) link.toggleAttribute("hidden", !shape.shown);
    chart.shown = chart.marks.filter(({ shape }) => shape.shown);
    const bars = one("svg.marks", chart.plot);
    const slots = bars && Math.max(chart.shown.length, bars.dataset.leastSlots);
    bars?.setAttribute("viewBox", `0 0 ${slots} 100`);
    chart.shown.forEach((mark, n) => {
      if (bars) mark.figure.setAttribute("x", `${n}.15`);
      const share = (name) => parseFloat(mark.figure.getAttribute(name)) / 100;
      [mark.x, mark.y] = bars ? [(n + 0.5) / slots, 0] : [share("cx"), share("cy")];
    });
  }
  const dtypes = new Set(shown.map(({ facts }) => facts.dtype));
  for (const roof of all(".roof", run)) {
    roof.toggleAttribute("hidden", !roof.dataset.dtypes.split(" ").some((dtype) => dtypes.has(dtype)));
  }
}

// The nearest mark first, and then those that crowd it.
function marksAt({ plot, shown }, event) {
  if (!shown.length) return [];
  const kind = shown[0].figure.tagName;
  const { left, top, width, height } = one("svg", plot).getBoundingClientRect();
  const pointer = { x: (event.clientX - left) / width, y: kind === "rect" ? 0 : (event.clientY - top) / height };
  const apart = (a, b) => Math.hypot((a.x - b.x) * width, (a.y - b.y) * height);
  const nearer = (a, b) => apart(a, pointer) - apart(b, pointer);
  const nearest = shown.reduce((a, b) => (nearer(a, b) <= 0 ? a : b));
  if (apart(nearest, pointer) > 40) return [];
  const crowd = CROWD[event.pointerType === "touch" ? "finger" : kind];
  return shown.filter((mark) => apart(mark, nearest) <= crowd).sort(nearer);
}

function describe(parent, { label, sizes, facts, tags }, inFull) {
  add(parent, "b", label);
  if (inFull) for (const text of [sizes, facts.instance]) add(parent, "small", text);
  const figures = add(parent, "small", `${tenths(facts.time_us)} µs`);
  if (facts.tflops) figures.append(` · ${threeDigits(facts.tflops)} TFLOP/s`);
  if (!facts.speedup) return;
  figures.append(" · ");
  add(figures, "span", `speed-up ${ratio(facts.speedup)} over ${facts.vendor}`, tags.includes("slower") ? "bad" : "");
}

function putBeside(box, { clientX, clientY }) {
  const { clientWidth, clientHeight } = document.documentElement;
  box.style.left = "0";
  const { offsetWidth: width, offsetHeight: height } = box;
  const top = clientY + 16 + height < clientHeight ? clientY + 16 : clientY - 16 - height;
  box.style.left = `${Math.max(8, Math.min(clientX + 12, clientWidth - width - 8))}px`;
  box.style.top = `${Math.max(8, top)}px`;
}

function hideTip() {
  tip.hidden = true;
  for (const link of all(".pointed")) link.classList.remove("pointed");
}

function point(chart, event) {
  hideTip();
  if (event.pointerType === "touch" || choices.matches(":popover-open")) return;
  const marks = marksAt(chart, event);
  chart.plot.style.cursor = marks.length ? "pointer" : "";
  if (!marks.length) return;
  marks[0].link.classList.add("pointed");
  tip.replaceChildren();
  for (const { shape } of marks.slice(0, MOST_IN_TIP)) describe(add(tip, "p"), shape, marks.length === 1);
  if (marks.length > 1) add(tip, "p", `${whole(marks.length)} shapes here: click to choose`, "hint");
  tip.hidden = false;
  putBeside(tip, event);
}

// A finger has seen no tooltip, so it gets the list even for one mark.
function pick(chart, event) {
  hideTip();
  const marks = marksAt(chart, event);
  if (!marks.length) return;
  if (marks.length === 1 && event.pointerType !== "touch") return follow(marks[0].shape.id);
  choices.replaceChildren();
  for (const { shape } of marks) {
    describe(Object.assign(add(choices, "a"), { href: `#${shape.id}` }), shape, marks.length === 1);
  }
  choices.showPopover();
  putBeside(choices, event);
  choices.firstChild.focus({ preventScroll: true });
}

for (const chart of charts) {
  // A click's own position is rounded, and not every browser tells what made it.
  let pressed;
  chart.plot.onpointerdown = (event) => (pressed = event);
  chart.plot.onclick = () => pick(chart, pressed);
  chart.plot.onpointermove = (event) => point(chart, event);
  chart.plot.onpointerleave = hideTip;
}
addEventListener("scroll", () => {
  hideTip();
  choices.hidePopover();
});
