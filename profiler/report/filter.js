// What the filter's words mean, and the tables that follow it.

const keywords = new Map(Object.entries(data.keywords));
const BOUNDS = { "<": (a, b) => a < b, "<=": (a, b) => a <= b, ">": (a, b) => a > b, ">=": (a, b) => a >= b };
const LISTED_FAILURES = 3;

const wordsOf = (text) => text.replace(/\s*([!<>]?=|[<>])\s*/g, "$1").match(/(?:[^\s"]|"[^"]*"?)+/g) ?? [];

function haystackOf(shape) {
  const failed = shape.rows.filter((row) => !PASSING.includes(row.status)).map((row) => row.instance);
  const texts = [shape.label, shape.sizes, shape.facts.instance, shape.facts.family, shape.facts.vendor, ...shape.tags, ...failed];
  return texts.join(" ").toLowerCase();
}

// A single number stands for every spatial size, as in --shape: filter=3 is 3x3.
function meets(fact, sign, wanted) {
  const text = String(fact ?? "").toLowerCase();
  const everySize = (test) => text !== "" && text.split("x").every((size) => test(Number(size)));
  if (sign !== "=") return everySize((size) => BOUNDS[sign](size, Number(wanted)));
  return [wanted, ...wanted.split(",")].some((value) =>
    text === value || text === keywords.get(value) || text.startsWith(`${value}:`)
    || everySize((size) => size === Number(value)));
}

// The test of one word, on a shape, its tags, and the text of an entry that is about it.
function testOf(word) {
  const not = (test) => (...entry) => !test(...entry);
  if (/^-./.test(word)) return not(testOf(word.slice(1)));
  const [, column, sign, wanted] = word.match(/^(\w+)([!<>]?=|[<>])(.*)$/) ?? [];
  if (column === "status" || data.columns.includes(column)) {
    if (!wanted) return () => true;
    if (sign === "!=") return not(testOf(`${column}=${wanted}`));
    if (column === "status") return (_, tags) => tags.some((tag) => meets(tag, sign, wanted));
    return ({ facts }) => meets(facts[column], sign, wanted);
  }
  if (!keywords.has(word)) {
    return (shape, _, text = "") => (shape.haystack ??= haystackOf(shape)).includes(word) || text.includes(word);
  }
  return ({ facts }, tags) =>
    [...tags, facts.name, facts.dtype, facts.layout, facts.direction].some((fact) => meets(fact, "=", word));
}

function filterShapes(text) {
  const tests = wordsOf(text).map((word) => testOf(word.toLowerCase().replaceAll('"', "")));
  const holds = (...entry) => tests.every((test) => test(...entry));
  for (const shape of shapes.values()) {
    shape.shown = holds(shape, shape.tags);
    shape.line.hidden = !shape.shown;
    if (shape.ranking) shape.ranking.hidden = !shape.shown;
  }
  // In the comparison's tables, slower and faster are its own verdicts.
  for (const entry of all("#comparison [data-shape]")) {
    const shape = shapes.get(entry.dataset.shape);
    const { verdict, subject } = entry.dataset;
    const others = shape.tags.filter((tag) => tag !== "slower" && tag !== "faster");
    entry.hidden = !holds(shape, verdict ? [...others, verdict] : shape.tags, subject.toLowerCase());
  }
  for (const note of all(".whole-run")) note.hidden = !tests.length;
}

function showFailures(row, most = LISTED_FAILURES) {
  const places = row.dataset.places.split(" ").filter((place) => placeOf(place).shape.shown);
  row.hidden = !places.length;
  if (row.hidden) return;
  const { shape, rank } = placeOf(places[0]);
  one(".reason", row).textContent = shape.rows[rank].notes;
  const cell = one(".links", row);
  cell.replaceChildren();
  places.slice(0, most).forEach((place, n) => {
    if (n) cell.append(", ");
    addLink(cell, place);
  });
  if (places.length <= most) return;
  cell.append(" ");
  add(cell, "button", `and ${whole(places.length - most)} more`).onclick = () => {
    showFailures(row, Infinity);
    cell.children[most].focus();
  };
}

function showFamilies(rows, shown) {
  const won = rows.map((row) => shown.filter(({ facts }) => facts.family === row.cells[0].textContent));
  const most = Math.max(1, ...won.map((wins) => wins.length));
  rows.forEach((row, n) => {
    const [name, bar, wins, entered, lead] = row.cells;
    const family = name.textContent;
    const margins = won[n].map(({ facts }) => facts.margin_pct).filter((m) => m !== null).sort((a, b) => a - b);
    const middle = (margins.length - 1) / 2;
    const median = (margins[Math.floor(middle)] + margins[Math.ceil(middle)]) / 2;
    bar.firstChild.style.width = `${(100 * won[n].length) / most}%`;
    wins.textContent = whole(won[n].length);
    const ran = shown.filter((shape) => shape.rows.some((own) => own.family === family));
    entered.textContent = whole(ran.length);
    row.hidden = !ran.length;
    lead.textContent = margins.length ? `${tenths(median)}%` : "";
  });
}

function showTables(run, shown) {
  for (const row of all(".failures [data-places]", run)) showFailures(row);
  one(".failures", run)?.toggleAttribute("hidden", !one(".failures [data-places]:not([hidden])", run));
  showFamilies(all(".families tbody tr", run), shown);
  let room = Number(one(".gains tbody", run)?.dataset.most);
  for (const row of all(".gains [data-of]", run)) row.hidden = !(shapes.get(row.dataset.of).shown && room-- > 0);
  one(".nothing", run).hidden = shown.length > 0;
}

// Laying out thousands of entries takes seconds, so those past a list's limit wait to be asked for.
function showFirst(list) {
  const entries = all(":is(tr[id], [data-shape]):not([hidden])", list);
  const most = Number(list.dataset.most);
  entries.forEach((entry, n) => entry.classList.toggle("later", n >= most));
  one(".rest", list).hidden = entries.length <= most;
  one(".rest button", list).textContent = `Show all ${whole(entries.length)}`;
}

function showRest(list) {
  const next = one(".later:not([hidden]) :is(a, button)", list);
  list.dataset.most = Infinity;
  showFirst(list);
  next.focus();
}
