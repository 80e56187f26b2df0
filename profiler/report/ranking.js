// The table of shapes: its order, each line's ranking, and the commands.

const RANKING_COLUMNS = {
  "time µs": tenths, "vs best": (value) => `${value.toFixed(2)}×`, "± %": tenths, samples: whole,
  "TFLOP/s": threeDigits, "speed-up": ratio, launches: whole,
};
const collator = new Intl.Collator("en", { numeric: true });

function addRankingRow(body, { instance, status, notes, figures: [timeUs, ...figures] }, bestUs) {
  const row = Object.assign(add(body, "tr"), { tabIndex: -1 });
  add(row, "td", instance || "no instance", "lead instance");
  add(row, "td", status, PASSING.includes(status) ? "status" : "status bad");
  const columns = Object.entries(RANKING_COLUMNS);
  for (const [n, value] of (timeUs ? [timeUs, timeUs / bestUs, ...figures] : []).entries()) {
    const [label, format] = columns[n];
    const cell = add(row, "td", value === null ? "" : format(value), "number");
    cell.dataset.label = label;
    cell.classList.toggle("bad", label === "speed-up" && value < 1);
  }
  add(row, "td", notes, "wide notes").colSpan = timeUs ? 1 : columns.length + 1;
  return row;
}

function addRanking(shape) {
  const { line } = shape;
  shape.ranking = Object.assign(document.createElement("tr"), { className: "ranking" });
  line.after(shape.ranking);
  const cell = Object.assign(add(shape.ranking, "td"), { colSpan: line.cells.length });
  if (line.dataset.note) add(cell, "p", line.dataset.note, "hint");
  const box = add(cell, "div", "", "short");
  const table = add(box, "table", "", "stack");
  const head = add(add(table, "thead"), "tr");
  for (const header of ["instance", "status"]) add(head, "th", header);
  for (const header of Object.keys(RANKING_COLUMNS)) add(head, "th", header, "number");
  add(head, "th", "notes");
  const body = add(table, "tbody");
  const rows = shape.rows.map((row) => addRankingRow(body, row, shape.rows[0].figures[0]));
  const below = add(body, "tr", "", "chosen");
  const holder = Object.assign(add(below, "td", "", "wide"), { colSpan: head.cells.length });

  // The chosen row is the ranking's one Tab stop, and the Copy button under it is the next.
  shape.choose = (rank) => {
    rows.forEach((row, n) => {
      row.classList.toggle("chosen", n === rank);
      row.tabIndex = n === rank ? 0 : -1;
    });
    const command = shape.rows[rank].command.map((part) => data.texts[part]).join("");
    holder.replaceChildren(one("#command").content.cloneNode(true));
    one("code", holder).textContent = command;
    below.hidden = !command;
    rows[rank].after(below);
    const top = rows[rank].offsetTop;
    const least = top + rows[rank].offsetHeight + below.offsetHeight - box.clientHeight + 1;
    box.scrollTop = Math.min(Math.max(box.scrollTop, least), top - head.offsetHeight);
    return rows[rank];
  };
  rows.forEach((row, rank) => {
    row.onclick = () => isDragged(row) || shape.choose(rank);
    row.onkeydown = (event) => {
      const next = { ArrowUp: rank - 1, ArrowDown: rank + 1, Home: 0, End: rows.length - 1 }[event.key];
      if (!rows[next]) return;
      event.preventDefault();
      shape.choose(next).focus();
    };
  });
  shape.choose(0);
}

function setOpen(shape, open) {
  one("button", shape.line).ariaExpanded = open;
  shape.line.classList.toggle("open", open);
  if (open && !shape.ranking) addRanking(shape);
  if (open) return;
  shape.ranking.remove();
  shape.ranking = null;
}

// Dragging over a name to copy it is not a click on it.
function isDragged(row) {
  const selection = getSelection();
  return !selection.isCollapsed && row.contains(selection.anchorNode);
}

function sortBy(header) {
  const table = header.closest("table");
  const sign = header.ariaSort === "ascending" ? -1 : 1;
  one("[aria-sort]", table)?.removeAttribute("aria-sort");
  header.ariaSort = sign > 0 ? "ascending" : "descending";
  const order = header.classList.contains("number") ? (a, b) => a - b : collator.compare;
  const keyed = all("tr[id]", table).map((line) => {
    const cell = line.cells[header.cellIndex];
    return [cell.dataset.key ?? cell.textContent.trim(), shapes.get(line.id)];
  });
  // An empty cell goes last in either direction.
  keyed.sort(([a], [b]) => (a === "") - (b === "") || sign * order(a, b));
  table.tBodies[0].replaceChildren(...keyed.flatMap(([, { line, ranking }]) => (ranking ? [line, ranking] : line)));
  showFirst(table.closest(".limited"));
  if (table.getBoundingClientRect().top < 0) table.scrollIntoView();
}

// navigator.clipboard does not exist on plain http, where CI servers often keep artifacts.
function copy(button) {
  getSelection().selectAllChildren(button.previousElementSibling);
  button.textContent = document.execCommand("copy") ? "Copied" : "Press Ctrl+C";
  setTimeout(() => (button.textContent = "Copy"), 2000);
}

for (const header of all(".shapes th")) header.onclick = () => sortBy(header);
for (const shape of shapes.values()) {
  shape.line.onclick = () => isDragged(shape.line) || setOpen(shape, !shape.ranking);
}
