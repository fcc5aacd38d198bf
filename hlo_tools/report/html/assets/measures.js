// The memory tab and the cost tab.

const CHART = { height: 230, left: 76, right: 16, top: 24, bottom: 26 };
const PEAK_PARTS = {
  peak: "at the peak",
  argument: "arguments",
  result: "results",
  constant: "constants",
  temp: "temporaries",
};
const PHASES = ["Forward", "Backward", "Recomputed"];
const MEMORY_BASES = {
  arena: "This is what the platform allocates.",
  xla: "The totals are what XLA allocates on each device. The curve and the lists are estimates from its schedule.",
  schedule: "An estimate from the module's schedule.",
  order: "An estimate: the module has no schedule, so it is taken as listed, with no fusion or sharding.",
};

const sourceColumn = { title: "Source", key: "source", show: pathText, least: "min-content" };
const layerColumn = { title: "Layer", key: "layer", show: pathText, least: "min-content" };
const instructionColumns = [
  { title: "Instruction", key: "name", show: (name) => nameLink(name, ""), least: "16ch" },
  { title: "Opcode", key: "opcode", least: "12ch", isMinor: true },
  { title: "Shape", key: "shape", show: (shape) => clip(shape, LONGEST_SHAPE), least: "12ch", isMinor: true },
];

/** A record for each layer and each that it is inside, with the sums of all within. */
function withOuterLayers(records) {
  const totals = new Map();
  for (const { layer, ...amounts } of records) {
    const path = (layer ?? "(none)").split("/");
    for (const name of path.map((_, depth) => path.slice(0, depth + 1).join("/"))) {
      if (!totals.has(name)) totals.set(name, { layer: name });
      const total = totals.get(name);
      for (const [key, amount] of Object.entries(amounts)) total[key] = (total[key] ?? 0) + amount;
    }
  }
  return [...totals.values()];
}

/** Columns for the parts of an amount that belong to each phase of a gradient, if any do. */
function phaseColumns(records, amount) {
  const column = (title) => ({ ...amount, title, key: `${title.toLowerCase()}_${amount.key}`, isMinor: true });
  return PHASES.map(column).filter(({ key }) => records.some((record) => record[key]));
}

/** Buttons that choose which of several tables is shown, and a box that keeps only the rows with some text. */
function tableChooser(choices) {
  const box = html("div");
  const filter = html("input", { type: "search", placeholder: "Filter", "aria-label": "Filter", input: () => draw() });
  let chosen = choices[0];
  const button = (choice) => html("button", { click: () => ((chosen = choice), draw()) }, choice.title);
  const buttons = choices.map(button);

  function draw() {
    buttons.forEach((x, i) => x.setAttribute("aria-pressed", choices[i] === chosen));
    const query = filter.value.toLowerCase();
    const holds = (record) => chosen.columns.some(({ key }) => `${record[key] ?? ""}`.toLowerCase().includes(query));
    const records = chosen.records.filter(holds);
    fill(box, records.length ? table(chosen.columns, records, chosen.sortKey) : note("Nothing to list."));
  }

  draw();
  return [html("div", { class: "bar" }, html("span", { class: "choices" }, buttons), filter), box];
}

class CostTab {
  constructor({ cost }) {
    const amounts = [
      { title: "Flops", key: "flops", show: countText, whole: cost.flops },
      { title: "Transcendentals", key: "transcendentals", show: countText, whole: cost.transcendentals },
      { title: "Bytes moved", key: "bytes", show: bytesText, whole: cost.bytes },
    ];
    const count = (title, key) => ({ title, key, show: grouped, whole: Infinity });
    const runs = { ...count("Runs", "executions"), isMinor: true };
    const choice = (title, records, ...columns) => ({ title, records, columns: columns.flat(), sortKey: "flops" });
    const phases = phaseColumns(cost.layers, amounts[0]);
    const totals = amounts.map(({ title, whole, show }) => [show(whole), title.toLowerCase()]);
    fill(
      byId("cost"),
      html("div", { class: "figures" }, figures(...totals)),
      cost.is_lower_bound && note("A loop of unknown length counts once, so these are lower bounds."),
      tableChooser([
        choice("By instruction", cost.instructions, instructionColumns, runs, amounts, sourceColumn),
        choice("By opcode", cost.opcodes, { title: "Opcode", key: "opcode" }, count("Instructions", "count"), amounts),
        choice("By source line", cost.sources, sourceColumn, count("Instructions", "count"), amounts),
        choice("By layer", withOuterLayers(cost.layers), layerColumn, amounts[0], phases, amounts.slice(1)),
      ]),
    );
  }

  open() {}
}

class MemoryTab {
  constructor({ memory }) {
    const totals = Object.entries(PEAK_PARTS).map(([key, label]) => [bytesText(memory[`${key}_bytes`]), label]);
    const size = { title: "Size", key: "bytes", show: bytesText, whole: memory.peak_bytes };
    const padding = { title: "Tile padding", key: "padding_bytes", show: bytesText, whole: memory.peak_bytes };
    const sizes = memory.live.some((buffer) => buffer.padding_bytes) ? [size, padding] : [size];
    const columns = [...instructionColumns, { title: "Kind", key: "kind", isMinor: true }, ...sizes, sourceColumn];
    const layerColumns = [layerColumn, size, ...phaseColumns(memory.layers, size)];
    const chart = html("div", { id: "curve" });
    fill(
      byId("memory"),
      html("div", { class: "figures" }, figures(...totals)),
      note(MEMORY_BASES[memory.basis]),
      chart,
      html("h2", {}, "Live at the peak", memory.peak_at.map((name, i) => [i ? " › " : ", in ", nameLink(name, "")])),
      tableChooser([
        { title: "By buffer", records: memory.live, columns, sortKey: "bytes" },
        { title: "By source line", records: memory.sources, columns: [sourceColumn, size], sortKey: "bytes" },
        { title: "By layer", records: withOuterLayers(memory.layers), columns: layerColumns, sortKey: "bytes" },
      ]),
    );
    this.open = () => chart.clientWidth && fill(chart, drawCurve(memory.curve, chart.clientWidth));
    new ResizeObserver(this.open).observe(chart);
  }
}

/** Bytes in use at each step of the schedule. Where steps share a pixel, it stands for the highest of them. */
function drawCurve(curve, width) {
  const { height, left, right, top, bottom } = CHART;
  const count = Math.min(curve.length, Math.max(1, width - left - right));
  const highest = (points) => points.reduce((best, point) => (point.bytes > best.bytes ? point : best));
  const edge = (i) => Math.floor((i * curve.length) / count);
  const columns = Array.from({ length: count }, (_, i) => highest(curve.slice(edge(i), edge(i + 1))));
  const peak = highest(columns);
  const x = (column) => left + (column * (width - left - right)) / count;
  const y = (bytes) => height - bottom - (bytes / (peak.bytes || 1)) * (height - top - bottom);
  const tick = 2 ** Math.ceil(Math.log2(Math.max(peak.bytes, 5) / 5));
  const grid = Array.from({ length: Math.floor(peak.bytes / tick) + 1 }, (_, i) => [
    svg("path", { class: "grid", d: `M${left} ${y(i * tick)}H${width - right}` }),
    svg("text", { x: left - 8, y: y(i * tick) + 4, "text-anchor": "end" }, bytesText(i * tick)),
  ]);
  const steps = columns.map((point, i) => `V${y(point.bytes)}H${x(i + 1)}`).join("");
  const cursor = svg("g", { class: "cursor" });

  function point(column) {
    const { name, bytes } = columns[column];
    const label = `${bytesText(bytes)} at ${name}`;
    const [at, isLeft] = [x(column + 0.5), column < count / 2];
    fill(
      cursor,
      svg("path", { d: `M${at} ${top - 18}V${y(0)}` }),
      svg("circle", { cx: at, cy: y(bytes), r: 3.5 }),
      svg("text", { x: at + (isLeft ? 7 : -7), y: 15, "text-anchor": !isLeft && "end" }, label),
    );
  }

  const under = (event) => Math.max(0, Math.min(count - 1, Math.floor((event.offsetX - left) / (x(1) - x(0)))));
  const mouseleave = () => point(columns.indexOf(peak));
  const click = (event) => go("text", "", columns[under(event)].name);
  const caption = `The entry's ${grouped(curve.length)} instructions, as they run`;
  mouseleave();
  return svg(
    "svg",
    { width, height, click, mouseleave, mousemove: (event) => point(under(event)) },
    svg("path", { class: "area", d: `M${left} ${y(0)}${steps}V${y(0)}` }),
    grid,
    svg("text", { x: x(count / 2), y: height - 6, "text-anchor": "middle" }, caption),
    cursor,
  );
}
