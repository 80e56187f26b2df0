"use strict";

const { texts, shapes } = JSON.parse(document.getElementById("rankings").textContent);
const RANKING_HEADERS = ["time µs", "vs best", "± %", "samples", "TFLOP/s", "speed-up", "launches"];
const collator = new Intl.Collator("en", { numeric: true });
const decimals = (digits) =>
  new Intl.NumberFormat("en", { minimumFractionDigits: digits, maximumFractionDigits: digits });
const [WHOLE, TENTHS, HUNDREDTHS] = [0, 1, 2].map(decimals);
const THREE_DIGITS = new Intl.NumberFormat("en", { maximumSignificantDigits: 3 });
// The open ranking of each shape's line. It moves and hides with that line.
const rankings = new Map();

// Text only ever enters the page through here or textContent, so it is never read as markup.
function add(parent, tag, text = "", className = "") {
  const child = Object.assign(document.createElement(tag), { textContent: text, className });
  return parent.appendChild(child);
}

function rankingOf(line) {
  const ranking = Object.assign(document.createElement("tr"), { className: "ranking" });
  const cell = Object.assign(add(ranking, "td"), { colSpan: line.cells.length });
  if (line.dataset.note) add(cell, "p", line.dataset.note, "hint");
  add(cell, "p", "This command repeats the highlighted row; click another for its own.", "hint");
  const code = add(cell, "code");
  const table = add(add(cell, "div", "", "scroll short"), "table");
  const head = add(add(table, "thead"), "tr");
  for (const header of ["instance", "status"]) add(head, "th", header);
  for (const header of RANKING_HEADERS) add(head, "th", header, "number");
  add(head, "th", "notes");
  const body = add(table, "tbody");
  let bestUs = null;
  for (const [instance, status, notes, command, ...figures] of shapes[line.id]) {
    const [timeUs, noisePct, samples, tflops, speedup, launches] = figures;
    const row = add(body, "tr");
    const number = (value, format, unit = "") =>
      add(row, "td", value === null ? "" : format.format(value) + unit, "number");
    bestUs ??= timeUs;
    add(row, "td", texts[instance], "instance");
    add(row, "td", texts[status], ["ok", "unverified"].includes(texts[status]) ? "" : "bad");
    if (timeUs) {
      number(timeUs, TENTHS);
      number(timeUs / bestUs, HUNDREDTHS, "×");
      number(noisePct, TENTHS);
      number(samples, WHOLE);
      number(tflops, THREE_DIGITS);
      number(speedup, HUNDREDTHS);
      number(launches, WHOLE);
    }
    add(row, "td", texts[notes], "text notes").colSpan = timeUs ? 1 : RANKING_HEADERS.length + 1;
    row.tabIndex = 0;
    row.onclick = row.onfocus = () => {
      body.querySelector(".chosen")?.classList.remove("chosen");
      row.classList.add("chosen");
      code.textContent = command.map((part) => texts[part]).join("");
    };
  }
  body.firstChild.onclick();
  return ranking;
}

function toggle(line) {
  if (rankings.has(line)) {
    rankings.get(line).remove();
    rankings.delete(line);
  } else {
    line.after(rankings.set(line, rankingOf(line)).get(line));
  }
  line.querySelector("button").setAttribute("aria-expanded", rankings.has(line));
}

function sortBy(table, lines, header) {
  const sign = header.getAttribute("aria-sort") === "ascending" ? -1 : 1;
  table.tHead.querySelector("[aria-sort]")?.removeAttribute("aria-sort");
  header.setAttribute("aria-sort", sign > 0 ? "ascending" : "descending");
  const order = header.classList.contains("number") ? (a, b) => a - b : collator.compare;
  const keyed = lines.map((line) => {
    const cell = line.cells[header.cellIndex];
    return [cell.dataset.key ?? cell.textContent.trim(), line];
  });
  // An empty cell goes last in either direction.
  keyed.sort(([a], [b]) => (a === "") - (b === "") || sign * order(a, b));
  const sorted = keyed.flatMap(([, line]) => [line, rankings.get(line) ?? []].flat());
  table.tBodies[0].replaceChildren(...sorted);
}

for (const section of document.querySelectorAll(".shapes")) {
  const table = section.querySelector("table");
  const lines = [...table.tBodies[0].rows];
  const haystacks = lines.map(({ cells }) =>
    ` ${cells[0].textContent} ${cells[1].textContent} `.toLowerCase().replace(/\s+/g, " "));
  const input = section.querySelector("input");
  input.oninput = () => {
    // A size matches whole: K=64 must not find K=640.
    const words = input.value.toLowerCase().split(/\s+/)
      .map((word) => (/^[gnkc]=\d+$/.test(word) ? ` ${word} ` : word));
    lines.forEach((line, index) => {
      line.hidden = !words.every((word) => haystacks[index].includes(word));
      if (rankings.has(line)) rankings.get(line).hidden = line.hidden;
    });
    const shown = lines.filter((line) => !line.hidden).length;
    section.querySelector("output").textContent = `${shown} of ${lines.length} shown.`;
  };
  input.oninput();
  for (const header of table.tHead.rows[0].cells) {
    header.onclick = () => sortBy(table, lines, header);
  }
  for (const line of lines) {
    line.onclick = () => {
      // Dragging over a name to copy it is not a click on it.
      const selection = getSelection();
      if (selection.isCollapsed || !line.contains(selection.anchorNode)) toggle(line);
    };
  }
}

const chooser = document.getElementById("run");

function showRun(id) {
  for (const run of document.querySelectorAll("article")) run.hidden = run.id !== id;
  if (chooser) chooser.value = id;
}

function reveal(id) {
  if (!Object.hasOwn(shapes, id)) return;
  const line = document.getElementById(id);
  showRun(line.closest("article").id);
  if (line.hidden) {
    Object.assign(line.closest("section").querySelector("input"), { value: "" }).oninput();
  }
  if (!rankings.has(line)) toggle(line);
  line.scrollIntoView();
}

function linkedId(event) {
  const link = event.target.closest("a");
  return (link?.getAttribute("href") ?? link?.getAttribute("xlink:href"))?.slice(1);
}

chooser?.addEventListener("change", () => showRun(chooser.value));
document.addEventListener("click", (event) => reveal(linkedId(event)));
reveal(location.hash.slice(1));

const tip = document.getElementById("tip");
document.addEventListener("mousemove", (event) => {
  const line = event.target.closest?.("svg") && document.getElementById(linkedId(event));
  tip.hidden = !line;
  if (!line) return;
  const [, instance, , timeUs, , speedup, tflops] = [...line.cells].map((c) => c.textContent.trim());
  const [name, sizes] = [...line.cells[0].children].map((child) => child.textContent);
  const figures = [`${timeUs} µs`, `${tflops} TFLOP/s`, speedup && `speed-up ${speedup}`];
  tip.textContent = [name, sizes, instance.replace(/\s+/g, " "), figures.filter(Boolean).join(" · ")]
    .join("\n");
  const room = document.documentElement.clientWidth - tip.offsetWidth - 8;
  tip.style.left = `${Math.max(0, Math.min(event.clientX + 12, room))}px`;
  tip.style.top = `${event.clientY + 16}px`;
});
