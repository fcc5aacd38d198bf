// The text tab: the lines, the search, and the graph and details of the selection.

const MOST_LINKS = 30;
const MOST_FRAMES = 2;
const GUESS = "This is a neighbour's line, since the compiler gave it none.";

class TextTab {
  constructor(report) {
    this.report = report;
    this.rows = new Rows(byId("lines"), { step: (by) => this.#select(this.listing.lines[this.selected.row + by]) });
    this.costs = new Map(report.cost.instructions.map((record) => [record.name, record]));
    this.stacks = new Map(report.stacks.flatMap((stack) => stack.names.map((name) => [name, stack])));
    this.matches = [];
    this.query = "";
    byId("search").addEventListener("focus", () => (this.isNewSearch = this.isUnconfirmed = true));
    byId("search").addEventListener("input", () => (this.#search(), this.#next(0)));
    byId("search").addEventListener("keydown", (event) => event.key === "Enter" && this.#enter(event.shiftKey));
    byId("previous-match").addEventListener("click", () => this.#next(-1));
    byId("next-match").addEventListener("click", () => this.#next(1));
    byId("full").addEventListener("change", () => this.rows.reveal(this.selected.row));
    byId("depth").addEventListener("input", () => this.#select(this.selected));
    byId("version").addEventListener("change", (event) => go("text", event.target.value, this.selected.name));
    const options = report.steps.map((step, number) => html("option", { value: number }, stepTitle(step, number)));
    fill(byId("version"), html("option", { value: "" }, "This module"), options).hidden = options.length < 2;
  }

  linkTo = (line) => address("text", this.step, lineId(line));

  get place() {
    return [this.step, lineId(this.selected)];
  }

  open(step, name) {
    if (step !== this.step) {
      this.step = byId("version").value = step;
      this.listing = this.report.listing(step);
      this.#search();
      this.rows.show(this.listing.lines.length, (row) => this.#row(this.listing.lines[row]));
    }
    const line = this.listing.find(name);
    const where = step === "" ? "in this module" : `at step ${step}`;
    if (name && !line) notify(`There is no “${name}” ${where}, so the root is shown.`);
    this.isNewSearch = true;
    this.#select(line ?? this.listing.entry.root);
  }

  #select(line) {
    if (!line) return;
    this.selected = line;
    this.rows.reveal(line.row);
    const at = this.matches.indexOf(line) + 1;
    const count = `${at ? `${grouped(at)} of ` : ""}${grouped(this.matches.length)}${at ? "" : " found"}`;
    fill(byId("match-count"), this.query && count);
    fill(byId("details"), line.opcode ? this.#instructionDetails(line) : line.body && this.#computationDetails(line));
    byId("details").scrollTo(0, 0);
    const centre = line.opcode ? line : line.root;
    if (centre) drawGraph(byId("graph"), centre, { depth: +byId("depth").value, linkTo: this.linkTo });
    else fill(byId("graph"), note("Select an instruction to see the graph round it."));
  }

  #search() {
    this.query = byId("search").value;
    this.pattern = new RegExp(this.query.replace(/[^\w]/g, "\\$&"), "gi");
    this.matches = this.query ? this.listing.lines.filter((line) => line.text.search(this.pattern) >= 0) : [];
  }

  /** The line of just the name that was typed, in any case. */
  #named() {
    const bare = (name) => name?.replace(/^%/, "").toLowerCase();
    const name = this.query.trim();
    const instruction = this.listing.instructions.get(name.replace(/^%/, ""));
    return instruction ?? this.matches.find((line) => bare(line.name) === bare(name));
  }

  /** People end a name with Enter, so the first Enter stays on it. */
  #enter(isBackwards) {
    this.#next(isBackwards ? -1 : this.isUnconfirmed && this.#named() ? 0 : 1);
    this.isUnconfirmed = false;
  }

  /** Select the next match in a direction. With 0, the line of just that name, or else the selection if it matches. */
  #next(direction) {
    const { matches, selected } = this;
    const before = () => matches.findLast((line) => line.row < selected.row) ?? matches.at(-1);
    const after = () => matches.find((line) => line.row >= selected.row + direction) ?? matches[0];
    this.#select((!direction && this.#named()) || (direction < 0 ? before() : after()) || selected);
    recordPlace({ isNew: this.isNewSearch }); // a whole search is one move
    this.isNewSearch &&= this.selected === selected;
    this.isUnconfirmed = !direction;
  }

  #row(line) {
    const { selected, linkTo, rows } = this;
    const found = this.query ? line.text.matchAll(this.pattern) : [];
    const marks = Array.from(found, ({ 0: match, index }) => [index, index + match.length]);
    const style = { linkTo, full: byId("full").checked, marks, needed: marks.slice(0, 1), columns: rows.columns };
    const text = coloured(this.listing, line, style);
    const click = (event) => {
      if (isPlainClick(event)) location.hash = linkTo(line);
    };
    const roles = { selected: [selected], operand: selected?.operands, user: selected?.users };
    const role = Object.keys(roles).find((name) => roles[name]?.includes(line)) ?? "";
    return html("div", { class: `row pane ${role}`, click }, html("span", { class: "gutter" }, line.row + 1), text);
  }

  #links(lines) {
    return abridged(lines, MOST_LINKS, (line) => [html("a", { href: this.linkTo(line) }, line.name), " "]);
  }

  /**
   * The call stack from the line that the tables show outwards, and the libraries' frames inside it. Only the module
   * itself was analysed, so an instruction that exists only at some step has all its frames as they are written.
   */
  #frames(line) {
    const namesake = this.report.listing("").instructions.get(line.name);
    const isSame = namesake?.opcode === line.opcode && metadataText(namesake) === metadataText(line);
    const stack = isSame && this.stacks.get(line.name);
    if (!stack) return { all: isSame ? [] : this.listing.callStack(line) };
    const frames = stack.frames.map((number) => this.report.frames[number]);
    return { own: frames.slice(stack.own), library: frames.slice(0, stack.own), isGuess: stack.is_guess };
  }

  #instructionDetails(line) {
    const cost = this.step === "" && this.costs.get(line.name);
    const { own = [], library = [], all = [], isGuess } = this.#frames(line);
    const frames = (stack, most) => abridged(stack, most, (frame) => html("div", {}, pathText(frame)));
    const callers = this.#links(line.parent.callers);
    return definitions(line.name, {
      Source: own.length > 0 && [frames(own, MOST_FRAMES), isGuess && html("small", {}, GUESS)],
      Cost: cost && costText(cost),
      Operands: this.#links(line.operands),
      Users: this.#links(line.users),
      Calls: this.#links(line.callees),
      In: [this.#links([line.parent]), callers && ["called by ", callers]],
      Layer: cost?.layer,
      "In library": frames(library, 1),
      "Call stack": frames(all, Infinity),
      "Op name": metadata(line, "op_name"),
      Text: coloured(this.listing, line, { linkTo: this.linkTo, full: true }),
    });
  }

  #computationDetails(line) {
    return definitions(line.name, {
      Instructions: grouped(line.body.length),
      Root: line.root && this.#links([line.root]),
      "Called by": this.#links(line.callers),
    });
  }
}

function definitions(title, facts) {
  const known = Object.entries(facts).filter(([, value]) => value);
  const entries = known.map(([term, value]) => [html("dt", {}, term), html("dd", { "data-term": term }, value)]);
  return [html("h2", {}, title), html("dl", {}, entries)];
}

function costText({ flops, transcendentals, bytes, executions }) {
  const parts = [`${countText(flops)} flops`, transcendentals && `${countText(transcendentals)} transcendentals`];
  const times = executions > 1 ? ` in ${grouped(executions)} runs` : "";
  return `${[...parts.filter(Boolean), `${bytesText(bytes)} moved`].join(", ")}${times}`;
}
