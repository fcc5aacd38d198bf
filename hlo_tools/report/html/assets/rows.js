// A list of any length, of which only the rows in sight exist.

const ROW_HEIGHT = 20; // as .row has it in page.css
const SPARE_ROWS = 10; // above and below those in sight
const ARROWS = { ArrowUp: -1, ArrowDown: 1 };

/** Whether a click is meant for the row, and is neither on a link nor the end of selecting text. */
const isPlainClick = (event) => !event.target.closest("a") && getSelection().isCollapsed;

/**
 * Tab stops at the list and at the links of its selected row, so it gets past a list of any length.
 * The arrow keys call `step` with a direction. A row has `panes` side by side, which scroll sideways together.
 */
class Rows {
  constructor(box, { step, panes = 1 }) {
    Object.assign(this, { box, panes, count: 0, first: 0, reach: 0 });
    this.window = html("div", { class: "window" });
    this.sheet = html("div", { class: "sheet" }, this.window);
    fill(box, this.sheet);
    box.addEventListener("scroll", () => this.#update());
    box.addEventListener("focusin", ({ target }) => target.matches("a:focus-visible") && this.#revealSideways(target));
    box.addEventListener("keydown", (event) => {
      if (!ARROWS[event.key] || event.altKey || event.ctrlKey || event.metaKey) return;
      event.preventDefault();
      step(ARROWS[event.key]);
    });
    box.addEventListener("keyup", ({ key }) => ARROWS[key] && recordPlace()); // browsers limit how often one may
    new ResizeObserver(() => (this.columns === this.#columns() ? this.#update() : this.draw())).observe(box);
  }

  /** How many characters of a line are in sight. */
  #columns() {
    const gutter = html("span", { class: "gutter" });
    const ruler = html("span", {}, "0".repeat(100));
    const row = html("div", { class: "row", style: "position: fixed" }, this.panes === 1 && gutter, ruler);
    this.box.append(row);
    const columns = (100 * (this.box.clientWidth / this.panes - gutter.offsetWidth)) / ruler.offsetWidth;
    row.remove();
    return Math.floor(columns) - 2 || 0;
  }

  show(count, makeRow) {
    Object.assign(this, { count, makeRow });
    this.sheet.style.height = `${count * ROW_HEIGHT}px`;
    this.box.scrollTo(0, 0);
    fill(this.window);
  }

  /** Make the rows anew, since what they show has changed. */
  draw() {
    Object.assign(this, { columns: this.#columns(), reach: 0 });
    fill(this.window);
    this.#update();
  }

  /** Rows that stay in sight stay as they are, so that scrolling takes away neither the focus nor selected text. */
  #update() {
    const { box, window } = this;
    const first = Math.max(0, Math.floor(box.scrollTop / ROW_HEIGHT) - SPARE_ROWS);
    const end = Math.min(this.count, first + Math.ceil(box.clientHeight / ROW_HEIGHT) + 2 * SPARE_ROWS);
    const [oldFirst, oldEnd] = [this.first, this.first + window.childElementCount];
    for (const row of [...window.children].filter((_, i) => oldFirst + i < first || oldFirst + i >= end)) {
      keepFocus(row);
      row.remove();
    }
    const made = (start, stop) => Array.from({ length: Math.max(0, stop - start) }, (_, i) => this.#make(start + i));
    window.prepend(...made(first, Math.min(oldFirst, end)));
    window.append(...made(Math.max(first, oldEnd), end));
    this.first = first;
    window.style.top = `${first * ROW_HEIGHT}px`;
    box.style.setProperty("--pane", `${box.clientWidth / this.panes}px`);
    box.style.setProperty("--left", `${box.scrollLeft}px`);
    this.#widen();
  }

  #make(number) {
    const row = this.makeRow(number);
    for (const link of row.querySelectorAll("a")) if (!link.closest(".selected")) link.tabIndex = -1;
    return row;
  }

  /** Let the longest line so far be scrolled to its end. To narrow while scrolling would jerk the text sideways. */
  #widen() {
    const ends = [...this.window.querySelectorAll(".line")].map((line) => this.#extent(line)[1]);
    this.reach = Math.max(this.reach, ...ends);
    this.sheet.style.width = `calc(100% - var(--pane) + ${this.reach}px + 2ch)`;
  }

  /** Where an element starts and ends in its pane, if that is not scrolled. */
  #extent(element) {
    const { left, right } = element.getBoundingClientRect();
    const origin = element.closest(".pane").getBoundingClientRect().left - this.box.scrollLeft;
    return [left - origin, right - origin];
  }

  /** Bring a row into sight, with its first mark. */
  reveal(row) {
    const { scrollTop, clientHeight } = this.box;
    const top = row * ROW_HEIGHT;
    const nearest = Math.min(top, Math.max(scrollTop, top + ROW_HEIGHT - clientHeight));
    if (Math.abs(nearest - scrollTop) > ROW_HEIGHT) this.box.scrollTo(0, top - clientHeight / 3);
    else this.box.scrollTop = nearest;
    this.draw();
    const mark = this.window.children[row - this.first]?.querySelector("mark");
    if (mark) this.#revealSideways(mark);
  }

  #revealSideways(element) {
    const [start, end] = this.#extent(element);
    const width = this.box.clientWidth / this.panes;
    const { scrollLeft } = this.box;
    const gutter = this.window.querySelector(".gutter")?.offsetWidth ?? 0;
    if (start < scrollLeft + gutter || end > scrollLeft + width) {
      this.box.scrollLeft = end <= width ? 0 : start - width / 3;
    }
    this.#update();
  }
}
