// The passes tab: the text before and after each pass, side by side, and both graphs round a change.

const CONTEXT_LINES = 2;
const SIDES = ["removed", "added"];

const stepTitle = (step, number) => (number ? `${number}. after ${step.name}` : "0. before any pass");

class PassesTab {
  constructor(report) {
    this.report = report;
    if (report.steps.length < 2) {
      fill(byId("passes"), note(report.remark || "No pass changed this module."));
      return;
    }
    this.rows = new Rows(byId("changes"), { step: (by) => this.#step(by, Array.isArray), panes: 2 });
    const startsChange = (pair, row) => isChange(pair) && !(row && isChange(this.pairs[row - 1]));
    for (const [id, by] of [["previous-change", -1], ["next-change", 1]]) {
      byId(id).addEventListener("click", () => (this.#step(by, startsChange), recordPlace({ isNew: true })));
    }
    byId("full-changes").addEventListener("change", () => this.#select(this.name));
    this.items = report.steps.map((step, number) => {
      const growth = number && step.instructions - report.steps[number - 1].instructions;
      const change = growth ? `${growth > 0 ? "+" : "−"}${grouped(Math.abs(growth))}` : "";
      const title = [step.name, step.pipeline].filter(Boolean).join(" in ");
      const attributes = { href: address(number ? "passes" : "text", number), title };
      const size = html("small", {}, number ? change : `${grouped(step.instructions)} instructions`);
      return html("a", attributes, html("small", {}, number), html("span", {}, number ? step.name : "input"), size);
    });
    fill(byId("steps"), this.items, report.remark && note(report.remark));
  }

  get place() {
    return [this.number, this.name];
  }

  open(step, name) {
    if (!this.rows) return;
    const number = +step || Math.max(1, this.report.steps.findIndex((x) => x.name === "fusion"));
    if (number !== this.number) this.#compare(number);
    const line = this.listings.map((listing) => listing.find(name)).findLast(Boolean);
    if (name && !line) notify(`There is no “${name}” before or after step ${number}, so a change is shown.`);
    this.#select(line ? lineId(line) : this.#firstChange());
  }

  #compare(number) {
    this.number = number;
    this.items.forEach((item, i) => item.setAttribute("aria-current", i === number));
    this.items[number].scrollIntoView({ block: "nearest", inline: "nearest" });
    this.listings = [number - 1, number].map((step) => this.report.listing(step));
    this.twins = matchLines(...this.listings);
    this.pairs = folded(align(...this.listings, this.twins));
    const { name } = this.report.steps[number];
    const counts = changeCounts(this.pairs, this.twins);
    ["Before", "After"].forEach((word, side) => {
      const link = html("a", { href: address("text", number - 1 + side) }, `${word} ${name}`);
      fill(byId(`${word.toLowerCase()}-title`), link, html("small", {}, counts[side]));
    });
    this.rows.show(this.pairs.length, (row) => this.#row(row));
  }

  /** What to show first: a new instruction in an old computation, such as a fusion rather than its body. */
  #firstChange() {
    const lines = this.pairs.filter(isChange).flatMap(([a, b]) => [b, a]).filter(Boolean);
    const changed = lines.filter((line) => line.opcode);
    const [before, after] = this.listings;
    const isNew = (line) => !before.instructions.has(line.name) && this.twins.has(line.parent);
    const weight = (line) => line.callees[0]?.body.length ?? 0;
    const heaviest = changed.filter(isNew).reduce((a, b) => (!a || weight(b) > weight(a) ? b : a), null);
    return lineId(heaviest ?? changed[0] ?? lines[0] ?? after.entry);
  }

  /** Select the nearest row in a direction that passes a test. */
  #step(by, isWanted) {
    let row = this.row + by;
    while (this.pairs[row] && !isWanted(this.pairs[row], row)) row += by;
    if (!this.pairs[row]) return;
    this.row = row;
    this.#select(lineId(this.pairs[row].findLast(Boolean)));
  }

  #select(name) {
    this.name = name;
    const holds = (pair) => Array.isArray(pair) && pair.some((line) => line && lineId(line) === name);
    if (!holds(this.pairs[this.row])) this.row = this.pairs.findIndex(holds); // a line that has moved has two rows
    if (this.row < 0) this.rows.draw();
    else this.rows.reveal(this.row);
    const found = this.listings.map((listing) => listing.find(name)).map((line) => (line?.opcode ? line : line?.root));
    ["before", "after"].forEach((id, side) => {
      const box = byId(`${id}-graph`);
      const newFusion = side && found[0] && found[1] && !this.twins.has(found[1]) && fusionOf(found[1]);
      const centre = newFusion || found[side] || (found[1 - side] && counterpart(found[1 - side], this.listings[side]));
      const mark = (line) => (isEdited(line, this.twins) ? "changed" : this.twins.has(line) ? "" : SIDES[side]);
      if (centre) drawGraph(box, centre, { depth: 2, linkTo: this.linkTo, mark });
      else if (found[1 - side]) fill(box, note(`There is no ${name} ${id} this pass.`));
      else fill(box, note("Select an instruction to see the graph round it."));
    });
  }

  linkTo = (line) => address("passes", this.number, lineId(line));

  #row(row) {
    const pair = this.pairs[row];
    if (typeof pair === "number") return html("div", { class: "row fold" }, `${grouped(pair)} unchanged lines`);
    const cells = pair.map((line, side) => {
      if (!line) return html("div", { class: "absent" });
      const kind = `pane ${isChange(pair) ? SIDES[side] : ""} ${lineId(line) === this.name ? "selected" : ""}`;
      const click = (event) => {
        if (!isPlainClick(event)) return;
        this.row = row;
        location.hash = this.linkTo(line);
      };
      const marks = isEdited(line, this.twins) ? changedRanges(line.text, this.twins.get(line).text) : [];
      const style = { linkTo: this.linkTo, full: byId("full-changes").checked, marks, columns: this.rows.columns };
      const text = coloured(this.listings[side], line, style);
      return html("div", { class: kind, title: clip(line.text.trim(), 2000), click }, text);
    });
    return html("div", { class: "row pair" }, cells);
  }
}

const isChange = (pair) => typeof pair !== "number" && pair[0]?.text !== pair[1]?.text;
const isEdited = (line, twins) => twins.has(line) && twins.get(line).text !== line.text;

/** What a pass did, in words for each side. The numbers are of instructions. */
function changeCounts(pairs, twins) {
  const [old, fresh] = [0, 1].map((side) => pairs.filter(isChange).map((pair) => pair[side]).filter(Boolean));
  const counted = (lines, word, test) => {
    const count = lines.filter((line) => line.opcode && test(line)).length;
    return count > 0 && `${grouped(count)} ${word}`;
  };
  const removed = counted(old, "removed or moved", (line) => !twins.has(line));
  const others = [
    counted(fresh, "added or moved", (line) => !twins.has(line)),
    counted(fresh, "changed", (line) => isEdited(line, twins)),
    counted(fresh, "reordered", (line) => twins.get(line)?.text === line.text),
    fresh[0]?.row === 0 && "header changed",
  ];
  const rest = old.length + fresh.length ? "no instruction changed" : "nothing changed";
  return [removed, others.filter(Boolean).join(", ") || (!removed && rest)];
}

/** The pairs near a change, with the length of each run of the others in its place. */
function folded(pairs) {
  const kept = [];
  pairs.forEach((pair, i) => {
    if (pairs.slice(Math.max(0, i - CONTEXT_LINES), i + CONTEXT_LINES + 1).some(isChange)) kept.push(pair);
    else kept.push(typeof kept.at(-1) === "number" ? kept.pop() + 1 : 1);
  });
  return kept;
}

const fusionOf = (line) => line.parent.callers.find((caller) => caller.opcode === "fusion");

/** What stands for `line` in another listing: a fusion's root, or the same operand of the nearest shared user. */
function counterpart(line, listing) {
  const root = line.opcode === "fusion" && listing.find(line.callees[0]?.root?.name);
  if (root) return root;
  const reached = new Set([line]); // a set's iterator also visits what is added meanwhile
  for (const current of reached) {
    const isRoot = current === current.parent.root;
    if (isRoot && listing.find(current.parent.name)) return listing.find(current.parent.name).root;
    for (const user of isRoot ? current.parent.callers : current.users) {
      const other = listing.find(user.name);
      if (other) return other.operands[user.operands.indexOf(current)] ?? other;
      reached.add(user);
    }
  }
  return null;
}
