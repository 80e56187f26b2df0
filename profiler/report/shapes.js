// The shapes, as the other scripts see them. All the scripts are joined into one.

const one = (selector, parent = document) => parent.querySelector(selector);
const all = (selector, parent = document) => [...parent.querySelectorAll(selector)];
const data = JSON.parse(one("#data").textContent);
const PASSING = ["ok", "unverified"];

const decimals = (digits) =>
  new Intl.NumberFormat("en", { minimumFractionDigits: digits, maximumFractionDigits: digits }).format;
const [whole, tenths] = [0, 1].map(decimals);
const threeDigits = new Intl.NumberFormat("en", { maximumSignificantDigits: 3 }).format;

// With more digits where it would read as 1 or 0 without being so.
function ratio(value, digits = 2) {
  const isRound = (number) => number === 0 || number === 1;
  while (isRound(Number(value.toFixed(digits))) && !isRound(value) && digits < 20) digits++;
  return value.toFixed(digits);
}

// Text only ever enters the page through here or textContent, so it is never read as markup.
function add(parent, tag, text = "", className = "") {
  const child = Object.assign(document.createElement(tag), { textContent: text, className });
  return parent.appendChild(child);
}

function rowOf([instance, family, status, notes, command, ...figures]) {
  [instance, family, status, notes] = [instance, family, status, notes].map((n) => data.texts[n]);
  return { instance, family, status, notes, command, figures };
}

const shapes = new Map(Object.entries(data.shapes).map(([id, [values, tags, lines]]) => {
  const line = document.getElementById(id);
  const [label, sizes] = [...line.cells[0].children].map((child) => child.textContent);
  const facts = Object.fromEntries(data.columns.map((column, n) => [column, values[n]]));
  const run = line.closest("article");
  return [id, { id, run, line, label, sizes, facts, tags, rows: lines.map(rowOf), shown: true }];
}));

// A place is a shape's id, and after a point the number of a row in its ranking.
function placeOf(text) {
  const [id, rank = 0] = text.split(".");
  return { shape: shapes.get(id), rank: Number(rank) };
}

function addLink(parent, place) {
  return Object.assign(add(parent, "a", placeOf(place).shape.label), { href: `#${place}` });
}
