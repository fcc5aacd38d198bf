// Reads the report's data, and shows the place that the address names: #tab/step/name.

const TABS = { text: TextTab, memory: MemoryTab, cost: CostTab, passes: PassesTab };
const KEPT_LISTINGS = 4;

const report = JSON.parse(byId("data").textContent);
const listings = new Map();
const openTabs = {};
let shownTab;

/** The text after a step, or with no step that of the module itself. */
report.listing = (step) => {
  const runs = report.steps[step]?.runs ?? report.runs;
  const listing = listings.get(runs) ?? new Listing(report.lines, runs);
  listings.delete(runs); // to come last, as the most recently used
  listings.set(runs, listing);
  if (listings.size > KEPT_LISTINGS) listings.delete(listings.keys().next().value);
  return listing;
};

function navigate() {
  const { tab, step, name, problem } = readAddress(location.hash, Object.keys(TABS), report.steps);
  const focused = document.activeElement.closest("section");
  for (const id in TABS) {
    byId(id).hidden = id !== tab;
    byId(`${id}-link`).setAttribute("aria-current", id === tab);
  }
  if (focused?.hidden) byId(tab).focus();
  notify(problem);
  shownTab = tab;
  (openTabs[tab] ??= new TABS[tab](report)).open(step, name);
  if (byId("notice").hidden) recordPlace(); // an address at fault stays, to be corrected
}

/** Write the whole place into the address, so that Back comes to just this. The tab's link leads to it too. */
function recordPlace({ isNew = false } = {}) {
  const place = address(shownTab, ...(openTabs[shownTab].place ?? []));
  if (place !== location.hash) history[isNew ? "pushState" : "replaceState"](null, "", place);
  byId(`${shownTab}-link`).href = place;
  notify();
}

function focusSearch(event) {
  const isFind = event.key === "f" && (event.ctrlKey || event.metaKey); // the browser's own would miss undrawn lines
  if (byId("text").hidden || !(isFind || (event.key === "/" && event.target.type !== "search"))) return;
  event.preventDefault();
  byId("search").focus();
  byId("search").select();
}

document.title = `${report.name} · HLO`;
fill(byId("name"), report.name);
fill(
  byId("totals"),
  figures(
    [grouped(report.instructions), "instructions"],
    [countText(report.cost.flops), "flops"],
    [bytesText(report.memory.peak_bytes), "peak"],
  ),
);
addEventListener("hashchange", navigate);
addEventListener("keydown", focusSearch);
navigate();
