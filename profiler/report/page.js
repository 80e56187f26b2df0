// The view, and its history. The address is #RUN or #PLACE, then ?FILTER.

const [input, chooser, root] = [one("#filter"), one("#run"), document.documentElement];
// The links that were followed. An entry of the history holds its link's number.
const origins = [];
let run = all("article").at(-1);
let drawn = "";

function draw() {
  if (drawn === addressOf(run.id)) return;
  drawn = addressOf(run.id);
  for (const article of all("article")) article.hidden = article !== run;
  if (chooser) chooser.value = run.id;
  filterShapes(input.value);
  const own = [...shapes.values()].filter((shape) => shape.run === run);
  const shown = own.filter((shape) => shape.shown);
  showTables(run, shown);
  all(".limited").forEach(showFirst);
  showCharts(run, shown);
  const words = wordsOf(input.value);
  for (const button of all("[data-word]")) button.ariaPressed = words.includes(wordOf(button));
  const logs = shown.flatMap(({ facts }) => (facts.speedup ? Math.log(facts.speedup) : []));
  const mean = Math.exp(logs.reduce((a, b) => a + b, 0) / logs.length);
  const speedup = logs.length ? ` · speed-up ${ratio(mean, 3)}×` : "";
  one("output").textContent = words.length ? `${whole(shown.length)} of ${whole(own.length)} shown${speedup}` : "";
}

const addressOf = (target) => `#${target}${input.value && `?${encodeURIComponent(input.value)}`}`;
const wordOf = (button) => button.dataset.word.replace(/"([\w.-]*)"$/, "$1");

function change() {
  const table = one(".shapes > table", run);
  const inTable = table.getBoundingClientRect().top < one("header").offsetHeight + 1;
  draw();
  if (inTable) table.scrollIntoView();
  history.replaceState({}, "", addressOf(run.id));
}

function setFilter(text) {
  input.value = text;
  change();
}

function toggleWord(word) {
  const words = wordsOf(input.value);
  // A shape has one winner, so a second family would leave nothing.
  const rivals = (other) => other.split("=")[0] === word.split("=")[0];
  setFilter([...words.filter((other) => !rivals(other)), ...(words.includes(word) ? [] : [word])].join(" "));
}

function reveal({ shape, rank }) {
  run = shape.run;
  draw();
  if (!shape.shown) input.value = "";
  draw();
  setOpen(shape, true);
  const row = shape.choose(shape.rows[rank] ? rank : 0);
  shape.line.scrollIntoView();
  row.focus({ preventScroll: true });
}

function follow(place, link) {
  choices.hidePopover();
  history.replaceState({ top: scrollY, origin: origins.push(link) - 1 }, "");
  history.pushState({}, "");
  reveal(placeOf(place));
  history.replaceState({}, "", addressOf(place));
}

function restore() {
  const [target, query = ""] = location.hash.slice(1).split(/\?(.*)/s);
  const place = placeOf(target);
  const { top, origin } = history.state ?? {};
  run = place.shape?.run ?? all("article").find(({ id }) => id === target) ?? all("article").at(-1);
  input.value = new URLSearchParams(`q=${query}`).get("q");
  draw();
  if (place.shape) reveal(place);
  if (top === undefined) return;
  // The browser goes to the address's own target after this, and takes the focus along.
  requestAnimationFrame(() => {
    origins[origin]?.focus({ preventScroll: true });
    scrollTo(0, top);
  });
}

document.addEventListener("click", (event) => {
  const control = event.target.closest("a, button");
  if (!control) return;
  if (control.matches(".command button")) copy(control);
  else if (control.matches("[data-word]")) toggleWord(wordOf(control));
  else if (control.matches(".clear")) setFilter("");
  else if (control.matches(".rest button")) showRest(control.closest(".limited"));
  else if (control.matches("a") && !(event.ctrlKey || event.metaKey || event.shiftKey)) {
    event.preventDefault();
    follow(control.hash.slice(1), control);
  }
});
document.addEventListener("keydown", (event) => {
  if (event.key !== "/" || event.target === input || event.ctrlKey || event.metaKey) return;
  event.preventDefault();
  input.select();
  input.focus();
});

function goToShapes() {
  const heading = one(".shapes h2", run);
  heading.scrollIntoView();
  heading.focus();
}

input.oninput = change;
input.addEventListener("keydown", (event) => event.key === "Enter" && goToShapes());
one("#jump").onclick = goToShapes;
one("#theme").onclick = () => {
  const dark = (root.style.colorScheme || (matchMedia("(prefers-color-scheme: dark)").matches && "dark")) === "dark";
  root.style.colorScheme = dark ? "light" : "dark";
};
chooser?.addEventListener("change", () => {
  run = document.getElementById(chooser.value);
  change();
});
for (const link of all("[data-place]")) link.href = `#${link.dataset.place}`;
addEventListener("popstate", restore);
restore();
